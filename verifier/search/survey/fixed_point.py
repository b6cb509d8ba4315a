"""Repeats bound tightening until no further ReLU becomes stable (Marabou).

A second forward pass alone would add nothing. Each round therefore first propagates the bounds
backwards, as a simplex tableau's rows do: a split constrains the neurons that its row reads.
"""

import numpy as np

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.network.graph import RELU
from verifier.numerics.rounding import FORMULA_ERROR
from verifier.search.registry import Tightening


def tighten_to_fixed_point(
    tightening: Tightening | None, network: BoundedNetwork, context: BoundContext
) -> BoundedNetwork:
    while len(network.open_disjuncts):
        previous_count = len(network.unstable)
        for layer in reversed(network.layers):
            network = _propagate_backwards(network, layer)
        if tightening and len(network.open_disjuncts):
            network = tightening(network, context)
        if len(network.unstable) == previous_count:
            break
    return network


def _propagate_backwards(network: BoundedNetwork, layer: slice) -> BoundedNetwork:
    """Bound the variables that `layer` reads.

    A term w v exceeds its minimum by at most the row's upper bound minus the row's minimum, and
    symmetrically for its maximum.
    """
    lower, upper = network.value_bounds
    bias = network.bias[layer]
    entries = network.weights[layer].tocoo()
    entries.eliminate_zeros()
    rows, columns, weights = entries.row, entries.col, entries.data
    row_count = entries.shape[0]
    endpoints = weights * lower[columns], weights * upper[columns]
    min_terms, max_terms = np.minimum(*endpoints), np.maximum(*endpoints)
    absolute_sums = np.bincount(rows, np.abs(min_terms) + np.abs(max_terms), row_count)
    error = network.error[layer] + FORMULA_ERROR * (absolute_sums + np.abs(bias))
    max_increase = network.upper[layer] - bias - np.bincount(rows, min_terms, row_count) + error
    max_decrease = np.bincount(rows, max_terms, row_count) + bias - network.lower[layer] + error
    limits = (min_terms + max_increase[rows]) / weights, (max_terms - max_decrease[rows]) / weights
    new_lower, new_upper = np.full(network.size, -np.inf), np.full(network.size, np.inf)
    np.fmin.at(new_upper, columns, np.where(weights > 0, *limits))
    np.fmax.at(new_lower, columns, np.where(weights < 0, *limits))
    # Only a positive lower bound on a ReLU's value is also one on its z.
    new_lower[(network.kind == RELU) & (new_lower <= 0)] = -np.inf
    return network.intersect_bounds(new_lower, new_upper)
