"""Implementations of the batched dual bound."""
