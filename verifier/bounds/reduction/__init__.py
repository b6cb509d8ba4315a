"""Makes a bounded network smaller."""
