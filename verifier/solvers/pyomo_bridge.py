"""Converts a sparse model to a Pyomo block, and adapts any solver that Pyomo supports."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.base.var import IndexedVar
from pyomo.core.expr import LinearExpression

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.solvers import highs
from verifier.solvers.model import Callbacks, Limits, Solver, SolverResult, SparseModel, Status
from verifier.solvers.options import OptionValue, build_solver_error

_STATUS = {
    pyo.TerminationCondition.optimal: Status.OPTIMAL,
    pyo.TerminationCondition.infeasible: Status.INFEASIBLE,
    pyo.TerminationCondition.maxTimeLimit: Status.TIME_LIMIT,
}
_ERROR_CONDITIONS = (
    pyo.TerminationCondition.error,
    pyo.TerminationCondition.invalidProblem,
    pyo.TerminationCondition.licensingProblems,
)
# Presolve is where false infeasibility arises: CBC's reports it when it is merely interrupted.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "cbc": {"preprocess": "off"},
    "highs": {"presolve": "off"},
    "appsi_highs": {"presolve": "off"},
}
_SEED_OPTIONS = {
    "cbc": "randomCbcSeed",
    "glpk": "seed",
    "highs": "random_seed",
    "appsi_highs": "random_seed",
}
# CBC ignores an invalid option, and reports it only in its log.
_CBC_OPTION_ERROR = re.compile(
    "(match|matches) for|is illegal for|Possible options for|valid range is"
)
_pyomo_lock = Lock()  # Pyomo keeps its temporary files and its output capture in globals


def build_block(model: SparseModel) -> Any:
    """Return a block with the variables `x` and the constraints `rows`, and no objective."""
    block = pyo.Block(concrete=True)
    block.x = pyo.Var(range(len(model.cost)))
    for column in model.binaries.tolist():
        block.x[column].domain = pyo.Binary
    for variable, lower, upper in zip(block.x.values(), model.lower, model.upper, strict=True):
        variable.bounds = float(lower), float(upper)
    block.rows = pyo.ConstraintList()
    variables = [block.x[j] for j in model.matrix.indices.tolist()]
    data = model.matrix.data.tolist()
    rows = zip(pairwise(model.matrix.indptr), model.row_lower, model.row_upper, strict=True)
    for (start, stop), lower, upper in rows:
        body = LinearExpression(linear_coefs=data[start:stop], linear_vars=variables[start:stop])
        sides = [float(side) if np.isfinite(side) else None for side in (lower, upper)]
        block.rows.add(body == sides[0] if lower == upper else (sides[0], body, sides[1]))
    return block


class _PartialVar(IndexedVar):  # type: ignore[misc]
    """An indexed variable whose missing indices raise an error that gives the reason."""

    missing: Mapping[int, str]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer) and int(index) in self.missing:
            raise InputError(self.missing[int(index)])
        return super().__getitem__(index)


def add_variables(
    block: Any, name: str, columns: Mapping[int, int], missing: Mapping[int, str]
) -> None:
    """Add `block.<name>[k]`, equal to `block.x[columns[k]]`. `missing` has errors for other k."""
    bounds = {index: block.x[column].bounds for index, column in columns.items()}
    variables = _PartialVar(list(columns), bounds=bounds)
    variables.missing = missing
    block.add_component(name, variables)
    for index, column in columns.items():
        block.rows.add(variables[index] == block.x[column])


@cache
def load_pyomo_solver(name: str) -> Solver:
    with _lock_and_silence_pyomo(), suppress(Exception):  # the exception type depends on the plugin
        if pyo.SolverFactory(name).available(exception_flag=False):
            return partial(_solve_model, name)
    raise InputError(f"Pyomo cannot find the solver '{name}'; is it installed, and on the PATH?")


@contextmanager
def _lock_and_silence_pyomo() -> Iterator[None]:
    """Serialise the use of Pyomo, and disable its log: stdout is reserved for verdicts."""
    log = logging.getLogger("pyomo")
    with _pyomo_lock:
        level = log.level
        log.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            log.setLevel(level)


def _solve_model(
    name: str, model: SparseModel, callbacks: Callbacks, limits: Limits
) -> SolverResult:
    """Pyomo has no common node limit, so the solver runs until it finishes or times out."""
    with _lock_and_silence_pyomo():
        if not limits.budget.get_remaining_seconds():
            return SolverResult(Status.TIME_LIMIT)
        options = {key: _check_option(name, key, value) for key, value in limits.options.items()}
        try:
            result, point = _run_solver(name, model, replace(limits, options=options))
        except Exception as error:  # the exception type depends on the plugin
            if limits.budget.get_remaining_seconds():
                raise build_solver_error(name, options, str(error)) from error
            return SolverResult(Status.TIME_LIMIT)
    if point is not None:
        callbacks.solution(point)
    if not limits.budget.get_remaining_seconds():  # an interrupted solver's status is unreliable
        return SolverResult(Status.TIME_LIMIT, result.nodes)
    return result


@lru_cache(typed=True)
def _check_option(name: str, option: str, value: OptionValue) -> OptionValue:
    """Return the value to pass. Pyomo does not validate options, so each is tested first."""
    if name.endswith("highs"):  # its plugins ignore an invalid option
        return highs.check_option(option, value)
    if not _accepts_options(name, {option: value}) and _accepts_options(name, {}):
        raise InputError(f"{name} has no option '{option}' that takes {value!r}")
    return value


def _accepts_options(name: str, options: dict[str, Any]) -> bool:
    """Return whether the solver `name` solves a trivial problem with `options`."""
    solver = pyo.SolverFactory(name)
    problem = pyo.ConcreteModel()
    problem.x = pyo.Var(domain=pyo.Binary)
    problem.cost = pyo.Objective(expr=problem.x)
    problem.row = pyo.Constraint(expr=problem.x <= 1)
    with TemporaryDirectory() as log_directory:
        log_path = Path(log_directory, "solver.log")
        log_arguments = {"logfile": str(log_path)} if name == "cbc" else {}
        try:
            solver.solve(problem, load_solutions=False, options=options, **log_arguments)
        except Exception:  # the exception type depends on the plugin
            return False
        return not (name == "cbc" and _CBC_OPTION_ERROR.search(log_path.read_text()))


def _run_solver(
    name: str, model: SparseModel, limits: Limits
) -> tuple[SolverResult, Floats | None]:
    problem = pyo.ConcreteModel()
    problem.milp = block = build_block(model)
    cost = sum(float(model.cost[j]) * block.x[j] for j in np.flatnonzero(model.cost).tolist())
    problem.cost = pyo.Objective(expr=cost)
    problem.cutoff = pyo.Constraint(expr=problem.cost.expr <= limits.cutoff)
    solver = pyo.SolverFactory(name)
    seconds = limits.budget.get_remaining_seconds()
    # To CBC, a seed of 0 means the time of day.
    seed = {_SEED_OPTIONS[name]: limits.seed + 1} if name in _SEED_OPTIONS else {}
    for option, value in (_DEFAULTS.get(name, {}) | seed | dict(limits.options)).items():
        solver.options[option] = value
    # GLPK accepts only an integer time limit.
    limit = {"timelimit": max(math.ceil(seconds), 1)} if seconds < 1e6 else {}
    results = solver.solve(problem, load_solutions=False, **limit)
    if results.solver.termination_condition in _ERROR_CONDITIONS:
        raise RuntimeError(f"its termination condition is '{results.solver.termination_condition}'")
    status = _STATUS.get(results.solver.termination_condition, Status.FAILED)
    if status is Status.INFEASIBLE:
        # Pyomo's newer interfaces flag even a proof of infeasibility as an error.
        is_complete = results.solver.status != pyo.SolverStatus.aborted
        return SolverResult(
            status if is_complete else Status.FAILED, _get_node_count(results)
        ), None
    if not len(results.solution):
        return SolverResult(status, _get_node_count(results)), None
    with suppress(ValueError):  # a status under which Pyomo loads nothing
        problem.solutions.load_from(results)
    values = [variable.value or 0.0 for variable in block.x.values()]
    return SolverResult(status, _get_node_count(results)), np.clip(values, model.lower, model.upper)


def _get_node_count(results: Any) -> int:
    with suppress(AttributeError, TypeError, ValueError):
        return int(results.solver.statistics.branch_and_bound.number_of_created_subproblems)
    return 0
