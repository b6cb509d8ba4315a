"""Batches of queries."""
