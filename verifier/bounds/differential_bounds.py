"""Bounds on two networks of the same shape through their differences, which stay small.

For corresponding variables a and b, let d = b - a. Their pre-activations differ, but for rounding,
by delta = Wb d + (Wb - Wa) a + (bias b - bias a), and d lies between the activation's least and
greatest slope times delta (Paulsen et al., ReluDiff, 2020).
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.rounding_model import RoundingModel
from verifier.bounds.row_errors import BOUND, RowErrors
from verifier.bounds.splicing import InsertedLayer, insert_layers
from verifier.bounds.symbolic import Symbolic, bound_layer
from verifier.network.graph import LINEAR, RELU, Network
from verifier.network.nonlinear_operators import GELU_TANH, OPERATORS, is_smooth
from verifier.numerics.rounding import GELU_TANH_TOLERANCE, TERM_ERROR
from verifier.spec.query import Query


def bound_by_differences(
    network: BoundedNetwork, query: Query, rounding: RoundingModel, context: BoundContext
) -> BoundedNetwork:
    """Narrow the atoms of `network`, the query's whole network, if it has two like models."""
    if len(query.models) != 2 or query.network.is_gated:  # unfolding renumbers the variables
        return network
    first, second = (model.network for model in query.models)
    if not (
        np.array_equal(first.starts, second.starts) and np.array_equal(first.kind, second.kind)
    ):
        return network
    if not all(map(_has_bounded_slope, set(first.kind.tolist()) - {LINEAR})):
        return network
    a, b = (np.flatnonzero(network.origin >= 0)[copy] for copy in query.copies)
    min_slope, max_slope = _bound_slopes(network, first, a, b)
    joint, deltas, differences = _add_differences(
        network, first, second, a, b, (min_slope + max_slope) / 2
    )
    for start, stop in pairwise(first.starts):
        delta_rows = slice(deltas[start], deltas[stop - 1] + 1)
        difference_rows = slice(differences[start], differences[stop - 1] + 1)
        joint = propagate_intervals(joint, context, delta_rows)
        slope_radius = (max_slope - min_slope)[start:stop] / 2
        if len(nonlinear := deltas[start:stop][slope_radius > 0]):
            joint = Symbolic()(joint, nonlinear, delta_rows.stop, context)
        max_delta = np.maximum(-joint.lower[delta_rows], joint.upper[delta_rows])
        fixed_error = joint.errors.fixed.copy()
        fixed_error[difference_rows] = slope_radius * max_delta * (1 + TERM_ERROR)
        if is_smooth(int(first.kind[start])):
            fixed_error[difference_rows] += 2 * rounding.max_activation_error
        if first.kind[start] == GELU_TANH:
            fixed_error[difference_rows] += 2 * GELU_TANH_TOLERANCE
        joint = replace(joint, errors=RowErrors(fixed_error, joint.errors.rounding))
        joint = propagate_intervals(joint, context, difference_rows)
    joint = bound_layer(joint, joint.layers[-1], Symbolic(10), context)
    return network.restrict_rows(network.layers[-1], joint.lower[joint.first_atom :], np.inf)


def _has_bounded_slope(kind: int) -> bool:
    return kind in OPERATORS and bool(np.isfinite(OPERATORS[kind].slope_range).all())


def _bound_slopes(
    network: BoundedNetwork, first: Network, a: Ints, b: Ints
) -> tuple[Floats, Floats]:
    """The least and the greatest slope of each activation between its two arguments."""
    slopes = np.ones((2, first.size))
    for kind in set(first.kind.tolist()) - {LINEAR}:
        slopes[:, first.kind == kind] = np.array(OPERATORS[kind].slope_range)[:, None]
    is_relu = first.kind == RELU
    slopes[:, is_relu & (np.minimum(network.lower[a], network.lower[b]) >= 0)] = 1
    slopes[:, is_relu & (np.maximum(network.upper[a], network.upper[b]) <= 0)] = 0
    return slopes[0], slopes[1]


def _add_differences(
    network: BoundedNetwork, first: Network, second: Network, a: Ints, b: Ints, slopes: Floats
) -> tuple[BoundedNetwork, Ints, Ints]:
    """Add layers of delta and of d, and let the atoms read a + d for b. Returns the rows too."""
    count = first.size
    widths = np.diff(first.starts)
    deltas = network.first_atom + np.arange(count) + np.repeat(first.starts[:-1], widths)
    differences = deltas + np.repeat(widths, widths)
    size = network.first_atom + 2 * count

    def select_columns(columns: Ints) -> Sparse:
        return csr_array((np.ones(count), (np.arange(count), columns)), shape=(count, size))

    select_a, select_b, select_d = map(select_columns, (a, b, differences))
    is_input = diags_array((np.arange(count) < first.input_count).astype(float))
    weight_changes = second.weights - first.weights
    delta_rows = second.weights @ select_d + weight_changes @ select_a
    delta_rows += is_input @ (select_b - select_a)
    difference_rows = diags_array(slopes) @ select_columns(deltas)
    bias_changes = second.bias - first.bias
    rounding_error = network.errors.rounding[BOUND, a] + network.errors.rounding[BOUND, b]
    layers = []
    for start, stop in pairwise(first.starts):
        rows = slice(start, stop)
        layers.append(
            InsertedLayer(delta_rows[rows], bias_changes[rows], LINEAR, rounding_error[rows])
        )
        layers.append(InsertedLayer(difference_rows[rows], np.zeros(stop - start), LINEAR))
    joint = insert_layers(network, slice(network.first_atom, network.first_atom), layers)
    atoms = joint.weights[size:, :size]
    atoms = atoms + atoms[:, b] @ (select_a + select_d - select_b)
    weights = vstack([joint.weights[:size, :size], atoms], format="csr")
    weights.resize(joint.size, joint.size)
    return replace(joint, system=replace(joint.system, weights=weights)), deltas, differences
