"""VeriNet's impact and split scores, from the errors of error-based symbolic intervals."""

import numpy as np

from verifier.arrays import Floats
from verifier.search.branching.rule import Leaves, find_splittable
from verifier.search.survey.error_intervals import compute_error_matrix

_MAX_INTERMEDIATES = 128  # indirect effects are traced through the ReLUs of highest impact


def compute_impact_scores(leaves: Leaves) -> Floats:
    """Return the amount by which each ReLU's error lowers the target's lower bound."""
    errors = compute_error_matrix(
        leaves.network, leaves.targets, leaves.relus, leaves.phases, leaves.context
    )
    return np.maximum(-errors, 0)


def compute_split_scores(leaves: Leaves) -> Floats:
    """Return each ReLU's impact, plus a fraction of each later ReLU's score.

    That fraction is the part of the later ReLU's bound that is due to this one's error.
    """
    network = leaves.network
    relus = leaves.relus
    scores = compute_impact_scores(leaves)
    is_splittable = find_splittable(leaves)
    intermediates = np.sort(np.argsort(-scores.sum(axis=0))[:_MAX_INTERMEDIATES])
    rows = relus[intermediates]
    free_phases = np.zeros((len(rows), len(relus)), np.int8)
    errors = compute_error_matrix(network, rows, relus, free_phases, leaves.context)
    distances = np.where(errors > 0, network.upper[rows, None], -network.lower[rows, None])
    # A relaxation is exact once either bound reaches 0, and a split removes half of an error.
    fractions = np.minimum(np.abs(errors) / np.maximum(distances, 1e-300), 1) / 2
    for layer in reversed(network.layers):
        is_in_layer = (rows >= layer.start) & (rows < layer.stop)
        layer_scores = (scores * is_splittable)[:, intermediates[is_in_layer]]
        scores = scores + layer_scores @ fractions[is_in_layer]
    return scores
