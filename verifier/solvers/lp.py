"""A model's LP relaxation, with rigorous bounds that are rebuilt from the solver's duals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.budget import Budget
from verifier.numerics.solver_tolerances import DUAL_BOUND_ROUNDOFF, LP_FEASIBILITY_TOLERANCE
from verifier.solvers import highs
from verifier.solvers.model import Cut, SparseModel, build_cut_matrix

_ITERATION_WORK, _ENTRY_WORK, _SETUP_ITERATIONS = 2e-5, 2e-9, 15


@dataclass(frozen=True)
class LpSolution:
    bound: float  # a proved lower bound: inf if the LP is infeasible, and -inf if there is none
    values: Floats | None
    duals: Floats | None = None
    iteration_count: int = 0  # simplex iterations of this solve


def compute_dual_bound(model: SparseModel, duals: Floats) -> float:
    """Return a lower bound on the objective that is valid for any `duals` y, despite rounding.

    cost @ x >= y @ (the rows' limits) + min over the box of (cost - y A) @ x
    """
    limits = np.where(duals > 0, model.row_lower, model.row_upper)
    duals = np.where(np.isfinite(limits), duals, 0)
    row_terms = duals * np.where(duals != 0, limits, 0)
    # y A is computed directly, because SciPy's transposes cost more than solving a small LP.
    matrix = model.matrix
    terms = np.repeat(duals, np.diff(matrix.indptr)) * matrix.data
    reduced_costs = model.cost - np.bincount(matrix.indices, terms, len(model.cost))
    bound = (
        row_terms.sum() + np.minimum(reduced_costs * model.lower, reduced_costs * model.upper).sum()
    )
    max_magnitudes = np.maximum(np.abs(model.lower), np.abs(model.upper))
    absolute_sums = np.abs(model.cost) + np.bincount(matrix.indices, np.abs(terms), len(model.cost))
    rounding = (
        sum(matrix.shape)
        * DUAL_BOUND_ROUNDOFF
        * (np.abs(row_terms).sum() + absolute_sums @ max_magnitudes)
    )
    return float(bound - rounding) if np.isfinite(bound - rounding) else -np.inf


def estimate_iteration_work(model: SparseModel) -> float:
    """The work of one simplex iteration, in the units of `Budget.charge`."""
    return float(_ITERATION_WORK + _ENTRY_WORK * model.matrix.nnz)


class LinearProgram:
    """An LP that is solved repeatedly, each time from the previous basis."""

    def __init__(self, model: SparseModel, basis: object = None) -> None:
        """`basis` is an optional initial basis, from a program of the same shape."""
        self.model = model
        tolerances = {
            "primal_feasibility_tolerance": LP_FEASIBILITY_TOLERANCE,
            "dual_feasibility_tolerance": LP_FEASIBILITY_TOLERANCE,
        }
        # A badly scaled model is accepted, since no result of the solver is trusted.
        self._highs = highs.load_model(model, False, tolerances | {"large_matrix_value": np.inf})
        if basis:
            self._highs.setBasis(basis)

    @property
    def basis(self) -> object:
        return self._highs.getBasis()

    def fix_binaries(self, fixed: Ints, original: SparseModel) -> None:
        """Reset the binaries to `original`, then fix them: 1 where `fixed` is 1, 0 where -1."""
        lower, upper = original.lower.copy(), original.upper.copy()
        columns = original.binaries
        lower[columns[fixed > 0]] = 1
        upper[columns[fixed < 0]] = 0
        self.model = replace(self.model, lower=lower, upper=upper)
        self._highs.changeColsBounds(len(columns), columns, lower[columns], upper[columns])

    def set_cost(self, cost: Floats) -> None:
        self.model = replace(self.model, cost=cost)
        self._highs.changeColsCost(len(cost), np.arange(len(cost)), cost)

    def add(self, cuts: Sequence[Cut]) -> None:
        rows = build_cut_matrix(cuts, len(self.model.cost))
        self.model = self.model.with_cuts(cuts)
        limits = self.model.row_lower[-len(cuts) :], self.model.row_upper[-len(cuts) :]
        self._highs.addRows(len(cuts), *limits, rows.nnz, rows.indptr, rows.indices, rows.data)

    def solve(self, budget: Budget) -> LpSolution:
        # HiGHS's time limit includes all the earlier runs.
        self._highs.setOptionValue(
            "time_limit", self._highs.getRunTime() + budget.get_remaining_seconds()
        )
        self._highs.run()
        iteration_count = highs.get_iteration_count(self._highs)
        budget.charge((iteration_count + _SETUP_ITERATIONS) * estimate_iteration_work(self.model))
        budget.check()
        no_bound = LpSolution(-np.inf, None, None, iteration_count)
        if self._highs.getModelStatus().name == "kInfeasible":
            _, has_ray, ray = self._highs.getDualRay()
            feasibility_model = replace(self.model, cost=np.zeros_like(self.model.cost))
            if has_ray and compute_dual_bound(feasibility_model, np.asarray(ray)) > 0:
                return LpSolution(np.inf, None, np.asarray(ray), iteration_count)
            return no_bound
        solution = self._highs.getSolution()
        if not (solution.value_valid and solution.dual_valid):
            return no_bound
        duals = np.array(solution.row_dual)
        bound = compute_dual_bound(self.model, duals)
        return LpSolution(bound, np.array(solution.col_value), duals, iteration_count)
