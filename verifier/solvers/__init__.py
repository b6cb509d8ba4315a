"""Adapters that solve a sparse LP or MILP with callbacks. They do not depend on networks."""
