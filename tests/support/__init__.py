"""Models, oracles and processes that several test modules use."""
