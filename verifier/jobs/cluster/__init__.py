"""Solves instances on a Dask cluster."""
