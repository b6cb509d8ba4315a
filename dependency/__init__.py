"""Implications between ReLU phases, and their graph."""
