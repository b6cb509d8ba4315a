"""Safety audits: a controller's requirements, in named signals and physical units."""
