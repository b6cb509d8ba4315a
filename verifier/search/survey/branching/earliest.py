"""Branching in the earliest layer with an unstable ReLU (PEREGRiNN, LayerSAR)."""

import numpy as np

from verifier.arrays import Floats
from verifier.search.branching.rule import Leaves, find_splittable


def score_earliest_by_slack(leaves: Leaves) -> Floats:
    """PEREGRiNN: the largest slack in the first layer that has any."""
    return _restrict_to_first_layer(leaves, leaves.compute_slacks())


def score_earliest_by_width(leaves: Leaves) -> Floats:
    """LayerSAR: the widest bounds in the first layer that has an unstable ReLU."""
    return _restrict_to_first_layer(
        leaves, (leaves.network.upper - leaves.network.lower)[leaves.relus]
    )


def _restrict_to_first_layer(leaves: Leaves, scores: Floats) -> Floats:
    """Return `scores`, with 0 outside each leaf's first layer that has a non-negligible score."""
    scores = scores * find_splittable(leaves)
    layers = leaves.network.get_layer_indices(leaves.relus)
    is_significant = scores > 1e-6 * scores.max(axis=1, keepdims=True)
    significant_layers = np.where(is_significant, layers, len(leaves.network.layers))
    return np.asarray(scores * (layers == significant_layers.min(axis=1, keepdims=True)))
