"""Typed proof steps, their recorder, and saved searches."""
