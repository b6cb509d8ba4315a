"""Cuts for the MILP: rows that hold on every run, but that a relaxed solution violates."""

from typing import Protocol

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.dependency.graph import Dependencies
from verifier.encodings.bigm import MIN_BIG_M, Encoding
from verifier.numerics.rounding import FORMULA_ERROR, MILP_CUT_ERROR
from verifier.solvers.model import Cut, Node

_MIN_VIOLATION = 0.02
_IDEAL_ROUND_COUNT = 2
_MAX_IDEAL_ENTRIES = 2000  # in one round, or 8 for each binary if that is more


class CutSource(Protocol):
    def __call__(self, encoding: Encoding, node: Node, context: BoundContext) -> list[Cut]: ...


def separate_root_ideal_cuts(encoding: Encoding, node: Node, context: BoundContext) -> list[Cut]:
    if node.depth == 0 and node.round < _IDEAL_ROUND_COUNT:
        return separate_ideal_cuts(encoding, node)
    return []


def separate_dependency_cuts(
    encoding: Encoding,
    node: Node,
    dependencies: Dependencies,
    is_local: bool = False,
    max_cuts: int = 30,
) -> list[Cut]:
    """Return the most violated cuts value(premise) <= value(conclusion).

    The value of a literal is d for the active phase, and 1 - d for the inactive one.
    """
    binaries = encoding.model.binaries[: len(encoding.relus)]
    literal_values = np.column_stack([1 - node.values[binaries], node.values[binaries]]).ravel()
    premises, conclusions = dependencies.clauses
    violations = literal_values[premises] - literal_values[conclusions]
    violated = np.flatnonzero(violations > _MIN_VIOLATION)
    cuts = []
    for k in violated[np.argsort(-violations[violated])[:max_cuts]]:
        # ReLU i in phase p implies ReLU j in phase q, where 1 is active and 0 is inactive.
        i, p = divmod(premises[k], 2)
        j, q = divmod(conclusions[k], 2)
        if i == j:  # a failed literal
            cuts.append(Cut(binaries[[i]], np.array([2.0 * p - 1]), p - 1.0, is_local))
        else:
            coefficients = np.array([2.0 * p - 1, 1.0 - 2 * q])
            cuts.append(Cut(binaries[[i, j]], coefficients, float(p - q), is_local))
    return cuts


def separate_bound_cuts(encoding: Encoding, node: Node, tightened: BoundedNetwork) -> list[Cut]:
    """Return local cuts from the bounds of `tightened`, which hold in the subtree of `node`.

    A strict sign fixes a binary. Otherwise, v <= upper * d and s <= -lower * (1 - d).
    """
    relus = encoding.relus
    binaries = encoding.model.binaries[: len(relus)]
    if not len(tightened.open_disjuncts):
        return [Cut(binaries[:1], np.ones(1), -1.0, is_local=True)]  # infeasible
    upper = tightened.upper[relus] / encoding.scale[relus]
    lower = tightened.lower[relus] / encoding.scale[relus]
    cuts = []
    for k in np.flatnonzero((node.fixed == 0) & (np.minimum(upper, -lower) < 0)):
        sign = 1.0 if upper[k] < 0 else -1.0
        cuts.append(Cut(binaries[[k]], np.array([sign]), min(sign, 0), is_local=True))
    positive_big_m = np.maximum(upper, MIN_BIG_M)
    negative_big_m = np.maximum(-lower, MIN_BIG_M)
    negative_parts = encoding.network.size + np.arange(len(relus))
    for parts, slopes, limits in (
        (relus, -positive_big_m, np.zeros(len(relus))),
        (negative_parts, negative_big_m, negative_big_m),
    ):
        violations = node.values[parts] + slopes * node.values[binaries] - limits
        for k in np.flatnonzero(violations > _MIN_VIOLATION / 4):
            columns = np.array([parts[k], binaries[k]])
            cuts.append(Cut(columns, np.array([1, slopes[k]]), limits[k], is_local=True))
    return cuts


def separate_ideal_cuts(encoding: Encoding, node: Node) -> list[Cut]:
    """Return the most violated facets of the convex hulls of single ReLUs (Anderson et al., 2020).

    Let v = relu(w @ x + b), and let L and U be the bounds of x that minimise and maximise each w x.
    For any subset I of the terms,

        v <= sum over I of w (x - L (1 - d)) + (b + sum outside I of w U) d.

    The most violated I has the terms with w x < w (L (1 - d) + U d).
    """
    model = encoding.model
    violated = np.flatnonzero(encoding.compute_gaps(node.values) > _MIN_VIOLATION)
    relus = encoding.relus[violated]
    binaries = model.binaries[violated]
    row_indices = relus - encoding.network.input_count
    entries = model.matrix[row_indices].tocoo()
    is_term = entries.col < relus[entries.row]
    rows, columns, weights = entries.row[is_term], entries.col[is_term], entries.data[is_term]

    def sum_rows(terms: Floats) -> Floats:
        return np.asarray(np.bincount(rows, terms, len(relus)))

    endpoints = weights * model.lower[columns], weights * model.upper[columns]
    min_terms, max_terms = np.minimum(*endpoints), np.maximum(*endpoints)
    d = node.values[binaries]
    terms = weights * node.values[columns]
    is_in_subset = terms < min_terms * (1 - d[rows]) + max_terms * d[rows]
    min_sums = sum_rows(min_terms * is_in_subset)
    slopes = min_sums + sum_rows(max_terms * ~is_in_subset) - model.row_lower[row_indices]
    violations = node.values[relus] - (sum_rows(terms * is_in_subset) - min_sums + slopes * d)
    allowances = MILP_CUT_ERROR + FORMULA_ERROR * sum_rows(np.abs(min_terms) + np.abs(max_terms))

    selected = np.argsort(-violations)[: np.count_nonzero(violations > _MIN_VIOLATION)]
    lengths = np.bincount(rows[is_in_subset], minlength=len(relus))
    max_entries = max(_MAX_IDEAL_ENTRIES, 8 * len(encoding.relus))
    selected = selected[np.cumsum(lengths[selected] + 2) <= max_entries]
    stops = np.cumsum(lengths)
    columns, weights = columns[is_in_subset], weights[is_in_subset]
    cuts = []
    for k in selected:
        subset = slice(stops[k] - lengths[k], stops[k])
        cut_columns = np.append(columns[subset], (relus[k], binaries[k]))
        coefficients = np.append(-weights[subset], (1, -slopes[k]))
        cuts.append(Cut(cut_columns, coefficients, allowances[k] - min_sums[k]))
    return cuts
