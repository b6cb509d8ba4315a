"""Cuts without binaries, as rows for the dual bound: matrix @ v + constants <= 0."""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.dependency.graph import Dependencies
from verifier.numerics.rounding import FORMULA_ERROR
from verifier.proof.steps import CutStep


class Rows(NamedTuple):
    matrix: Sparse
    constants: Floats
    initial_multipliers: Floats  # an estimate of each row's optimal multiplier
    gains: Floats  # an estimate of the amount by which each row raises the bound


class RelaxedPoint(NamedTuple):
    """The minimiser of the relaxation, which a cut should separate."""

    network: BoundedNetwork
    values: Floats  # of v
    upper_multipliers: Floats  # for each variable, the multiplier of its ReLU's upper line
    round: int  # the number of earlier rounds of cuts


class RowSource(Protocol):
    def __call__(self, point: RelaxedPoint, context: BoundContext) -> Rows | None: ...


def build_single_neuron_rows(point: RelaxedPoint, context: BoundContext) -> Rows:
    return build_facet_rows(point.network, point.values, point.upper_multipliers)


def build_dependency_rows(
    dependencies: Dependencies, point: RelaxedPoint, context: BoundContext
) -> Rows | None:
    """Return a row for each clause, in the first round only."""
    if point.round:
        return None
    return build_clause_rows(point.network, *dependencies.clauses, point.upper_multipliers)


def build_clause_rows(
    network: BoundedNetwork, premises: Ints, conclusions: Ints, upper_multipliers: Floats
) -> Rows:
    """Return value(premise) + value(not conclusion) <= 1, for literals over `network.unstable`.

    The value of an active literal is at least v / upper, and that of an inactive one is at least
    (v - z) / -lower.
    """
    matrices = []
    costs = []
    constants = -np.ones(len(premises))
    for literals in (premises, conclusions ^ 1):
        relus = network.unstable[literals // 2]
        is_active = literals % 2 == 1
        lower, upper = network.lower[relus], network.upper[relus]
        scale = 1 / np.where(is_active, upper, -lower)
        z_factors = np.where(is_active, 0.0, 1.0)
        v_rows = eye_array(network.size, format="csr")[relus]
        z_rows = diags_array(z_factors) @ network.weights[relus]
        matrices.append(diags_array(scale) @ (v_rows - z_rows))
        error = network.error[relus] + FORMULA_ERROR * (upper - lower + np.abs(network.bias[relus]))
        constants -= scale * (z_factors * network.bias[relus] + error)
        costs.append(upper_multipliers[relus] * -lower * upper / (upper - lower))
    min_costs = np.minimum(*costs)
    return Rows((matrices[0] + matrices[1]).tocsr(), constants, min_costs, min_costs)


def compute_facet_constants(network: BoundedNetwork, relus: Ints, other_terms: Sparse) -> Floats:
    """Return the largest constants with v[relu] + other_terms @ v + constant <= 0."""
    lower, upper = network.value_bounds
    weights = network.weights[relus]
    bias = network.bias[relus]
    error = network.error[relus]
    max_inactive, max_active = (
        forms.maximum(0) @ upper + forms.minimum(0) @ lower
        for forms in (other_terms, other_terms + weights)
    )
    max_values = np.maximum(max_inactive, max_active + bias + error)
    absolute_sums = (abs(other_terms) + abs(weights)) @ (np.abs(lower) + np.abs(upper))
    return np.asarray(
        -max_values - FORMULA_ERROR * (absolute_sums + np.abs(bias) + upper[relus] + error)
    )


def build_cut_step(matrix: Sparse, constants: Floats, multipliers: Floats) -> CutStep:
    """Return the proof step for single-neuron facets. The ReLU of a row is its last variable."""
    matrix = matrix.copy()
    matrix.eliminate_zeros()
    return CutStep(
        relus=np.maximum.reduceat(matrix.indices, matrix.indptr[:-1]),
        lengths=np.diff(matrix.indptr),
        columns=matrix.indices,
        values=matrix.data,
        constants=constants,
        initial_multipliers=multipliers.astype(np.float32),
    )


def build_facet_rows(network: BoundedNetwork, point: Floats, upper_multipliers: Floats) -> Rows:
    """For each ReLU with a positive multiplier, return its hull's lowest facet at `point`.

    Let t be the term w x minus its minimum, and d the width of its range. Then v <= sum of theta t
    for any theta in [0, 1] whose sum of theta d reaches the upper bound (Tjandraatmadja et al.,
    2020). The terms with the smallest t / d are taken first.
    """
    relus = network.unstable[upper_multipliers[network.unstable] > 0]
    bias = network.bias[relus]
    entries = network.weights[relus].tocoo()
    endpoints = [entries.data * bounds[entries.col] for bounds in network.value_bounds]
    min_terms = np.minimum(*endpoints)
    widths = np.abs(endpoints[0] - endpoints[1]) + 1e-300
    order = np.lexsort(((entries.data * point[entries.col] - min_terms) / widths, entries.row))
    rows, columns, weights = entries.row[order], entries.col[order], entries.data[order]
    min_terms, widths = min_terms[order], widths[order]

    def sum_rows(terms: Floats) -> Floats:
        return np.asarray(np.bincount(rows, terms, len(relus)))

    absolute_sums = sum_rows(np.abs(min_terms) + widths) + np.abs(bias)
    max_z = sum_rows(min_terms + widths) + bias
    # One cumulative sum serves all rows. It is of relative widths, so no row absorbs another's.
    relative_widths = widths / absolute_sums[rows]
    prefix_sums = np.cumsum(relative_widths) - relative_widths
    prefix_sums = (prefix_sums - prefix_sums[np.searchsorted(rows, rows)]) * absolute_sums[rows]
    theta = np.clip((max_z[rows] - prefix_sums) / widths, 0, 1)
    shortfalls = np.maximum(max_z - sum_rows(theta * widths), 0)
    facet_terms = csr_array((theta * weights, (rows, columns)), entries.shape)
    matrix = eye_array(network.size, format="csr")[relus] - facet_terms
    constants = sum_rows(theta * min_terms) - shortfalls - network.error[relus]
    constants -= FORMULA_ERROR * absolute_sums

    lower, upper = network.lower[relus], network.upper[relus]
    z = sum_rows(weights * point[columns]) + bias
    chord_values = upper * (z - lower) / (upper - lower)
    facet_values = sum_rows(theta * weights * point[columns]) - constants
    multipliers = upper_multipliers[relus]
    return Rows(matrix, constants, multipliers, multipliers * (chord_values - facet_values))
