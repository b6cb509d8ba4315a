"""Parses properties, binds them to networks, and validates counterexamples."""
