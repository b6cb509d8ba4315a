"""Branch and bound on neurons, with the dual bound."""
