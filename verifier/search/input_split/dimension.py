"""Whether halving the input box is likely to pay."""

import numpy as np

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.evaluation import evaluate_pre_activations

MAX_SPLIT_INPUTS = 16
_MAX_EXAMINED_INPUTS, _DOMINANT_COUNT, _DOMINANT_SHARE = 256, 6, 0.85


def has_few_inputs(network: BoundedNetwork, limit: int) -> bool:
    """At most `limit`, or a few that dominate, as a loop's first state does its disturbances."""
    count = network.input_count
    if not limit < count <= _MAX_EXAMINED_INPUTS:
        return 0 < count <= limit
    lower, upper = network.box
    offsets = np.diag(upper - lower) / 2
    points = (lower + upper) / 2 + np.r_[offsets, -offsets]
    z = evaluate_pre_activations(network, points)[network.unstable]
    effects = np.abs(z[:, :count] - z[:, count:])
    shares = (effects / (effects.sum(axis=1, keepdims=True) + 1e-30)).sum(axis=0)
    return bool(np.sort(shares)[-_DOMINANT_COUNT:].sum() > _DOMINANT_SHARE * shares.sum())
