"""Runs the MILP solver concurrently with the search on ReLUs, to collect its cuts (GCP-CROWN)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.budget import DeadlineExceeded, WorkCounter
from verifier.dependency.graph import Dependencies
from verifier.encodings.rows import Rows
from verifier.encodings.solver_cuts import build_solver_rows, update_row_gains
from verifier.search.branching.rule import choose_target_atoms
from verifier.search.context import SearchContext
from verifier.search.neuron_split.engine import ReluSplitSearch

_INITIAL_WORK, _SLICE_WORK = 0.2, 0.05
_SOLVER_TIME_FRACTION, _MAX_SOLVER_SECONDS = 0.25, 60.0


def search_with_solver_cuts(
    create_search: Callable[..., ReluSplitSearch],
    network: BoundedNetwork,
    context: SearchContext,
    dependencies: Dependencies | None,
) -> ReluSplitSearch:
    """Start a search, and restart it with the solver's cuts if there are any."""
    search = create_search(network, context, dependencies)
    with context.measure_stage("solver-cuts"):
        rows = _collect_cuts(search, context)
    if not rows:
        return search
    return create_search(
        network, context, dependencies, {"solver_cuts": partial(update_row_gains, rows)}
    )


def _collect_cuts(search: ReluSplitSearch, context: SearchContext) -> Rows | None:
    """Run `search` until the solver has finished its root node. On one core, it is paused."""
    search.run(_INITIAL_WORK)
    if not search.leaf_count:
        return None
    budget = context.budget
    finished = Event()
    seconds = min(_SOLVER_TIME_FRACTION * budget.get_remaining_seconds(), _MAX_SOLVER_SECONDS)
    solver_budget = replace(
        budget.with_one_core().with_time_limit(seconds),
        cancel_events=(*budget.cancel_events, finished),
        work_counter=WorkCounter(),
    )

    def run_solver() -> Rows | None:
        target = choose_target_atoms(search.network)[0]
        with suppress(DeadlineExceeded):
            return build_solver_rows(search.network, target, context.with_budget(solver_budget))
        return None

    if budget.cores() == 1:
        return run_solver()
    future = budget.thread_pool.submit(run_solver)
    try:
        while search.leaf_count and not future.done():
            search.run(_SLICE_WORK)
    finally:
        finished.set()
    return future.result() if search.leaf_count else None
