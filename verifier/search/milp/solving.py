"""Hands a MILP to the solver that the settings name."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

from verifier.budget import DeadlineExceeded, WorkLimitReached, raise_first_failure
from verifier.encodings.bigm import Encoding
from verifier.errors import InputError
from verifier.search.context import SearchContext
from verifier.solvers import highs
from verifier.solvers.lp import estimate_iteration_work
from verifier.solvers.model import Callbacks, Limits, Solver, SparseModel, Status
from verifier.solvers.options import OptionValue

# Infeasibility counts only with this much room, in an atom's scaled units: ten times the
# solvers' tolerances.
MARGIN = 1e-5
_SOLVE_WORK, _MILP_FACTOR, _ITERATIONS_PER_NODE = 5e-3, 2, 30
_TOLERANCE_OPTION = re.compile(r".*(tol|tolerance|epsilon)", re.IGNORECASE)
# These drop coefficients or solutions, so that a feasible MILP could be reported as infeasible.
_UNSOUND_OPTIONS = "small_matrix_value", "objective_bound", "cutoff"


def load_solver(name: str) -> Solver:
    if name.startswith("pyomo:"):
        from verifier.solvers import pyomo_bridge  # slow to import

        return pyomo_bridge.load_pyomo_solver(name.removeprefix("pyomo:"))
    if name == "scip":
        from verifier.solvers import scip

        return scip.solve
    return highs.solve


def compute_margin(options: Mapping[str, OptionValue]) -> float:
    """Return MARGIN, or ten times the largest tolerance in `options` if that is more."""
    margin = MARGIN
    for name, value in options.items():
        if name.lower() in _UNSOUND_OPTIONS:
            raise InputError(f"solver_options.{name} is not supported: it can cause a false proof")
        if _TOLERANCE_OPTION.fullmatch(name):
            with suppress(ValueError):  # the solver's adapter reports it
                margin = max(margin, 10 * float(value))
    return margin


def run_solver(
    encoding: Encoding,
    model: SparseModel,
    callbacks: Callbacks,
    context: SearchContext,
    nodes: int | None,
) -> Status:
    """Solve `model`, which is that of `encoding` with any cuts appended."""
    settings = context.settings
    context.budget.check()
    margin = compute_margin(settings.solver_options)
    model = encoding.relax_equalities(model, margin)
    budget = context.budget
    iteration_work = _MILP_FACTOR * estimate_iteration_work(model)
    iteration_limit = None
    remaining_work = budget.work_limit - budget.work
    if math.isfinite(remaining_work):
        iteration_limit = max(int(remaining_work / iteration_work), 1)
        if settings.solver.startswith("pyomo:"):  # only the clock can stop such a solver
            budget = budget.with_time_limit(remaining_work)
    node_limit = nodes
    if nodes is None and iteration_limit and settings.solver == "highs":
        node_limit = iteration_limit // _ITERATIONS_PER_NODE + 1
    limits = Limits(
        budget, margin, node_limit, settings.seed, settings.solver_options, iteration_limit
    )
    result = load_solver(settings.solver)(model, callbacks, limits)
    context.add_counts(milp_nodes=result.nodes)
    budget.charge(_SOLVE_WORK + iteration_work * (result.iteration_count + _ITERATIONS_PER_NODE))
    raise_first_failure(result.failures)
    if result.status is Status.TIME_LIMIT:
        is_slice_over = budget is not context.budget and context.budget.get_remaining_seconds()
        raise WorkLimitReached if is_slice_over else DeadlineExceeded
    if result.status is Status.NODE_LIMIT and nodes is None and iteration_limit:
        raise WorkLimitReached
    return result.status
