"""Solves instances in worker processes on this machine."""
