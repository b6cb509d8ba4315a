"""Networks with too many gate paths to unfold at once."""
