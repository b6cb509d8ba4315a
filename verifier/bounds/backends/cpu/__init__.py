"""The dual bound as a Numba kernel."""
