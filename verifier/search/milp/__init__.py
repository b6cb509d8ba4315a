"""The MILP and the trees over its LP relaxation."""
