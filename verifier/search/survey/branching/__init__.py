"""The branching rules of other verifiers."""
