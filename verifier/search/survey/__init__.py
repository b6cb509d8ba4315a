"""Techniques that only the survey's settings select."""
