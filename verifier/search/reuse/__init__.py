"""Starts a search from an earlier one."""
