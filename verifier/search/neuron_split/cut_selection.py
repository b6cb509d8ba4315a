"""Chooses the cuts that join the dual bound in the search on ReLUs."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import vstack

from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.encodings.rows import RelaxedPoint, Rows, RowSource, build_cut_step
from verifier.search.context import SearchContext

_STEPS, _ROUND_COUNT = 20, 2
_MAX_EXTRA_SHARE = 1.0  # of a pass's operations, that one round may add
_MIN_GAIN = 0.1  # of the gap, for each such share
_ROUND_WORK, _ENTRY_WORK = 1.5e-3, 1.5e-7


def add_cuts(
    network: BoundedNetwork, target: int, sources: Mapping[str, RowSource], context: SearchContext
) -> DualBound:
    """The dual bound, with the further rows that promise to repay their cost on atom `target`.

    `sources` are keyed by the statistic that counts their rows.
    """
    dual = DualBound(network, context)
    multipliers = np.empty(0)
    options = SolveOptions(_STEPS, goal=0.0, value_count=network.size, needs_coefficients=True)
    for round_index in range(_ROUND_COUNT if sources else 0):
        solution = dual.solve(build_problems(np.array([target]), 1), options, context.budget)
        gap = -solution.bound[0]
        if not 0 <= gap < np.inf:
            break
        upper_multipliers = np.zeros(network.size)
        upper_multipliers[dual.relus] = np.maximum(-solution.coefficients[0, : len(dual.relus)], 0)
        point = RelaxedPoint(network, solution.values[0], upper_multipliers, round_index)
        context.budget.charge(_ROUND_WORK + _ENTRY_WORK * network.weights.nnz)
        selected = {
            name: _select_rows(rows, dual.pass_operations, gap)
            for name, source in sources.items()
            if (rows := source(point, context))
        }
        selected = {name: rows for name, rows in selected.items() if len(rows.constants)}
        if not selected:
            break
        context.add_counts(**{name: len(rows.constants) for name, rows in selected.items()})
        matrix = vstack([rows.matrix for rows in selected.values()], format="csr")
        constants = np.concatenate([rows.constants for rows in selected.values()])
        added_multipliers = np.concatenate([rows.initial_multipliers for rows in selected.values()])
        extended = dual.network.with_cuts(matrix, constants)
        # The checker knows the facets of single neurons only.
        if selected.keys() == {"ideal_cuts"} and context.recorder.is_recording(dual.network):
            step = build_cut_step(matrix, constants, added_multipliers)
            context.recorder.record_step(dual.network, extended, step)
        multipliers = np.r_[multipliers, added_multipliers]
        extended = propagate_intervals(extended, context, extended.layers[-1])
        dual = DualBound(extended, context, cut_multipliers=multipliers)
    return dual


def _select_rows(rows: Rows, pass_operations: int, gap: float) -> Rows:
    shares = (np.diff(rows.matrix.indptr) + 20) / pass_operations
    order = np.argsort(-rows.gains / shares)
    is_profitable = rows.gains[order] > _MIN_GAIN * gap * shares[order]
    chosen = order[is_profitable & (np.cumsum(shares[order]) <= _MAX_EXTRA_SHARE)]
    chosen = np.r_[chosen, np.setdiff1d(np.flatnonzero(rows.gains == np.inf), chosen)]  # mandatory
    return Rows(*(field[chosen] for field in rows))
