"""The baseline branching rules."""

from verifier.arrays import Floats
from verifier.search.branching.rule import Leaves


def score_randomly(leaves: Leaves) -> Floats:
    return leaves.context.rng.random(leaves.phases.shape)


def score_by_cost(leaves: Leaves) -> Floats:
    """Return BaBSR's intercept score."""
    return leaves.compute_costs()
