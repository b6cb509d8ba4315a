"""Solvers that raise or return wrong results. They must never cause a wrong verdict.

A MILP solver's status "infeasible" is never injected, since it is trusted without a certificate.
"""

from dataclasses import fields, replace
from types import SimpleNamespace
from unittest.mock import patch

import highspy
import numpy as np

from fuzzing.sampling import choose_item
from verifier.search.milp import solving
from verifier.solvers import highs
from verifier.solvers.model import SolverResult, Status

_LP_STATUSES = list(highspy.HighsModelStatus.__members__.values())


class InjectedError(Exception):
    pass


def _corrupt_values(rng, values):
    values = np.array(values, float)
    corrupted = choose_item(
        rng, (np.nan, np.inf, -np.inf, 1e300, 0.0, -values, rng.normal(size=len(values)))
    )
    return np.where(rng.random(len(values)) < choose_item(rng, (0.1, 1)), corrupted, values)


class _FaultyLpSolver:
    """A proxy of a HiGHS instance. `should_fail(kind)` decides whether a call is corrupted."""

    def __init__(self, original, should_fail, rng):
        self._solver = original
        self._should_fail = should_fail
        self._rng = rng

    def __getattr__(self, name):
        return getattr(self._solver, name)

    def run(self):
        if self._should_fail("LP exception"):
            raise InjectedError
        return self._solver.run()

    def getModelStatus(self):
        if self._should_fail("LP infeasible"):
            return highspy.HighsModelStatus.kInfeasible
        is_faulty = self._should_fail("LP status")
        return choose_item(self._rng, _LP_STATUSES) if is_faulty else self._solver.getModelStatus()

    def getDualRay(self):
        status, is_found, ray = self._solver.getDualRay()
        if is_found and not self._should_fail("LP duals"):
            return status, is_found, ray
        return status, True, _corrupt_values(self._rng, self._solver.getSolution().row_dual)

    def getSolution(self):
        original = self._solver.getSolution()
        names = "value_valid", "dual_valid", "col_value", "row_dual"
        solution = SimpleNamespace(**{name: getattr(original, name) for name in names})
        if self._should_fail("LP duals"):
            solution.row_dual = _corrupt_values(self._rng, solution.row_dual)
        if self._should_fail("LP values"):
            solution.col_value = _corrupt_values(self._rng, solution.col_value)
        return solution


def _wrap_milp_solver(original, should_fail, rng):
    def wrap_callback(callback):
        def call_or_raise(*arguments):
            if should_fail("callback exception"):
                raise InjectedError
            return callback(*arguments)

        return callback and call_or_raise

    def solve(model, callbacks, limits):
        if should_fail("MILP exception"):
            raise InjectedError
        if should_fail("MILP values"):
            callbacks.solution(_corrupt_values(rng, model.upper))
        if should_fail("MILP status") or should_fail("MILP values"):
            return SolverResult(
                choose_item(rng, [status for status in Status if status is not Status.INFEASIBLE])
            )
        hooks = {
            field.name: wrap_callback(getattr(callbacks, field.name)) for field in fields(callbacks)
        }
        return original(model, replace(callbacks, **hooks), limits)

    return solve


FAILURES = (
    *("LP exception", "LP infeasible", "LP status", "LP duals", "LP values"),
    *("MILP exception", "MILP status", "MILP values", "callback exception"),
)


def inject_failure(stack, failure, rng):
    """Inject `failure` until the ExitStack `stack` closes. Return a list of its occurrences."""
    load = highs.load_model
    load_solver = solving.load_solver
    rate = choose_item(rng, (0.3, 0.7))
    occurrences = []

    def should_fail(kind):
        if is_triggered := kind == failure and rng.random() < rate:
            occurrences.append(kind)
        return is_triggered

    def load_faulty_model(model, integral, options):
        original = load(model, integral, options)
        return original if integral else _FaultyLpSolver(original, should_fail, rng)

    def load_faulty_solver(name):
        return _wrap_milp_solver(load_solver(name), should_fail, rng)

    stack.enter_context(patch.object(highs, "load_model", load_faulty_model))
    stack.enter_context(patch.object(solving, "load_solver", load_faulty_solver))
    return occurrences
