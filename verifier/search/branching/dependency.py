"""Venus's branching rule for the MILP: split the ReLU that the most others depend on."""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.dependency.graph import Dependencies
from verifier.encodings.bigm import Encoding
from verifier.solvers.model import Node

_INTEGRALITY_TOLERANCE = 1e-4


def compute_open_costs(encoding: Encoding, node: Node) -> Floats:
    """Return the relaxation's cost for each ReLU whose binary is free and fractional, else 0."""
    values = node.values[encoding.model.binaries]
    is_open = (node.fixed == 0) & (np.minimum(values, 1 - values) > _INTEGRALITY_TOLERANCE)
    costs = encoding.compute_gap_costs(node.duals) * np.sqrt(np.abs(values * (1 - values)))
    return np.asarray((costs + 1e-9 * encoding.compute_gaps(node.values)) * is_open)


def rank_by_dependency(
    encoding: Encoding, node: Node, dependencies: Dependencies, max_count: int
) -> Ints:
    """Return up to `max_count` ReLUs, best first. A phase scores the costs of all that it fixes."""
    costs = compute_open_costs(encoding, node)
    scores = (costs[:, None] + dependencies.compute_degrees(costs)).prod(axis=1) * (costs > 0)
    best = np.argsort(-scores)[:max_count]
    return np.compress(scores[best] > 0, best)
