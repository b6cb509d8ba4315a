"""Facets of the joint convex hull of two or three ReLUs of one layer (PRIMA).

The group's z lie in an octahedron: bounds on each sum with coefficients -1, 0 or 1. The ReLUs are
linear in each orthant, so the hull is that of the vertices of the orthants' pieces, lifted to
(z, v). It has many facets, so v is first projected onto the direction of its multipliers. Qhull
only proposes the facets' normals. Each limit is the maximum over the vertices.
"""

from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.linear_form_bounds import maximise_linear_forms
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.encodings.rows import RelaxedPoint, Rows
from verifier.numerics.rounding import FORMULA_ERROR, HULL_ERROR

_SEED_COUNT, _PARTNERS_PER_SEED, _FACETS_PER_GROUP = 40, 2, 2
_STEPS = 8
_MIN_VIOLATION = 1e-3


class Facets(NamedTuple):
    """z_matrix @ z + v_matrix @ v <= limits"""

    z_matrix: Sparse
    v_matrix: Sparse
    limits: Floats


def build_hull_rows(group_size: int, point: RelaxedPoint, context: BoundContext) -> Rows | None:
    """Return the facets that `point` violates, in the first round only."""
    network = point.network
    if point.round or not (facets := find_violated_facets(point, group_size, context)):
        return None
    z_matrix, v_matrix, limits = facets
    matrix = (z_matrix @ network.weights + v_matrix).tocsr()
    error = abs(z_matrix) @ network.compute_padded_error(FORMULA_ERROR)
    constants = z_matrix @ network.bias - error - limits
    # A facet replaces its ReLUs' upper lines, until the multiplier of one of them reaches 0.
    entries = v_matrix.tocoo()
    is_upper = entries.data > 0
    ratios = point.upper_multipliers[entries.col[is_upper]] / entries.data[is_upper]
    multipliers = np.full(len(limits), np.inf)
    np.minimum.at(multipliers, entries.row[is_upper], ratios)
    multipliers = np.nan_to_num(multipliers, posinf=0)
    return Rows(matrix, constants, multipliers, multipliers * (matrix @ point.values + constants))


def find_violated_facets(
    point: RelaxedPoint, group_size: int, context: BoundContext
) -> Facets | None:
    """Return the facets that `point` violates most, for groups of the costliest ReLUs."""
    network = point.network
    groups = _choose_groups(point, group_size)
    if not len(groups):
        return None
    z = network.weights @ point.values + network.bias
    v = np.maximum(point.values, z.clip(0))
    widths = network.upper - network.lower
    facet_groups = []
    facets = []
    for group, limits in zip(groups, _bound_octahedra(network, groups, context), strict=True):
        context.budget.check()
        scale = widths[group]
        weights = point.upper_multipliers[group] * scale
        vertices = _compute_vertices(group_size, limits)
        for facet in _separate_point(
            vertices, weights / weights.max(), z[group] / scale, v[group] / scale
        ):
            facet_groups.append(group)
            facets.append(facet / np.r_[scale, scale, 1])
    if not facets:
        return None
    table = np.array(facets)
    columns = np.array(facet_groups)
    z_matrix = _build_sparse_rows(table[:, :group_size], columns, network.size)
    v_matrix = _build_sparse_rows(table[:, group_size:-1], columns, network.size)
    return Facets(z_matrix, v_matrix, table[:, -1])


def _choose_groups(point: RelaxedPoint, group_size: int) -> Ints:
    """Group each costly ReLU with the costly ones of its layer whose rows are most parallel."""
    network = point.network
    relus = network.unstable[point.upper_multipliers[network.unstable] > 0]
    costs = point.upper_multipliers[relus] * compute_relaxation_heights(network, relus)
    seeds = np.argsort(-costs)[:_SEED_COUNT]
    lower, upper = network.value_bounds
    rows = network.weights[relus] @ diags_array(upper - lower)
    rows = diags_array(1 / np.sqrt((rows * rows).sum(axis=1) + 1e-300)) @ rows
    layers = network.get_layer_indices(relus)
    scores = (np.abs((rows[seeds] @ rows.T).toarray()) + 1e-6) * np.sqrt(costs)
    scores *= (layers[seeds, None] == layers) & (seeds[:, None] != np.arange(len(relus)))
    groups = set()
    for seed, seed_scores in zip(seeds, scores, strict=True):
        partner_count = min(_PARTNERS_PER_SEED, int(np.count_nonzero(seed_scores > 0)))
        partners = np.argsort(-seed_scores)[:partner_count]
        for others in combinations(partners, group_size - 1):
            groups.add(tuple(sorted((seed, *others))))
    return np.asarray(relus[np.array(sorted(groups), int).reshape(-1, group_size)])


@cache
def _list_directions(group_size: int) -> Floats:
    return np.array([signs for signs in product((-1.0, 0.0, 1.0), repeat=group_size) if any(signs)])


def _bound_octahedra(network: BoundedNetwork, groups: Ints, context: BoundContext) -> Floats:
    """Return upper bounds on direction @ (z / (upper - lower)), as groups x directions."""
    directions = _list_directions(groups.shape[1])
    members = np.repeat(groups, len(directions), axis=0)
    factors = np.tile(directions, (len(groups), 1)) / (network.upper - network.lower)[members]
    max_terms = np.maximum(factors * network.lower[members], factors * network.upper[members])
    limits = max_terms.sum(axis=1)
    is_sum = np.count_nonzero(factors, axis=1) > 1
    sums = _build_sparse_rows(factors[is_sum], members[is_sum], network.size)
    error = network.compute_padded_error(FORMULA_ERROR)
    max_values = maximise_linear_forms(network, sums @ network.weights, _STEPS, context)
    limits[is_sum] = np.fmin(limits[is_sum], max_values + sums @ network.bias + abs(sums) @ error)
    return np.asarray(limits.reshape(len(groups), -1) + HULL_ERROR)


@cache
def _list_bases(group_size: int) -> tuple[Ints, Floats]:
    """Return the sets of planes that meet in one point, and the inverse of each set's normals.

    The planes are the faces of the octahedron, and then z[k] = 0 for each k.
    """
    normals = np.r_[_list_directions(group_size), np.eye(group_size)]
    bases = np.array(list(combinations(range(len(normals)), group_size)))
    bases = bases[np.abs(np.linalg.det(normals[bases])) > 0.5]  # the determinant is an integer
    return bases, np.linalg.inv(normals[bases])


def _compute_vertices(group_size: int, limits: Floats) -> Floats:
    """Return the vertices of the octahedron's piece in each orthant, up to rounding."""
    bases, inverses = _list_bases(group_size)
    z = np.einsum("kij,kj->ki", inverses, np.r_[limits, np.zeros(group_size)][bases])
    is_feasible = (z @ _list_directions(group_size).T <= limits + HULL_ERROR).all(axis=1)
    return np.unique(z[is_feasible].round(12), axis=0)


def _separate_point(vertices: Floats, weights: Floats, z: Floats, v: Floats) -> Floats:
    """Return the upper facets for `weights` @ v that the point (`z`, `v`) violates most.

    Each row has the coefficients of z, those of v, and the limit.
    """
    from scipy.spatial import ConvexHull, QhullError  # slow to import

    lifted = np.c_[vertices, vertices.clip(0) @ weights]
    try:
        normals = ConvexHull(lifted, qhull_options="QJ").equations[:, :-1]
    except QhullError, ValueError:  # too few vertices for a hull
        return np.empty((0, 2 * len(z) + 1))
    normals = normals[normals[:, -1] > 0.1]
    normals = np.unique((normals / normals[:, -1:]).round(4), axis=0)
    limits = (normals @ lifted.T).max(axis=1) + HULL_ERROR
    violations = normals @ np.r_[z, weights @ v] - limits
    selected = np.argsort(-violations)[
        : min(_FACETS_PER_GROUP, (violations > _MIN_VIOLATION).sum())
    ]
    return np.asarray(np.c_[normals[:, :-1], normals[:, -1:] * weights, limits][selected])


def _build_sparse_rows(values: Floats, columns: Ints, column_count: int) -> Sparse:
    """Return the matrix whose row i has values[i] in columns[i]."""
    indptr = values.shape[1] * np.arange(len(values) + 1)
    shape = len(values), column_count
    matrix = csr_array((values.flatten(), columns.flatten(), indptr), shape=shape)
    matrix.eliminate_zeros()
    return matrix
