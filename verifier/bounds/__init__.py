"""The reduced network, and interval, symbolic and dual bounds on it."""
