"""Simplex iteration counts, and the iteration limit of SCIP."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from verifier.budget import Budget
from verifier.solvers import highs, scip
from verifier.solvers.lp import LinearProgram
from verifier.solvers.model import Callbacks, Limits, SparseModel, Status


def build_knapsack_model(item_count=20, row_count=4):
    rng = np.random.default_rng(0)
    weights = rng.uniform(1, 2, (row_count, item_count))
    return SparseModel(
        matrix=csr_array(weights),
        row_lower=np.full(row_count, -np.inf),
        row_upper=weights.sum(axis=1) / 2,
        lower=np.zeros(item_count),
        upper=np.ones(item_count),
        cost=-weights.mean(axis=0) - rng.uniform(0, 0.3, item_count),
        binaries=np.arange(item_count),
    )


def solve_knapsack(solver, iteration_limit=None):
    limits = Limits(Budget(), cutoff=0.0, iteration_limit=iteration_limit)
    return solver.solve(build_knapsack_model(), Callbacks(lambda values: None), limits)


def test_lp_iteration_count_covers_only_last_solve():
    program = LinearProgram(build_knapsack_model())
    assert program.solve(Budget()).iteration_count > 0
    assert program.solve(Budget()).iteration_count == 0


@pytest.mark.parametrize("solver", [highs, scip])
def test_milp_iteration_count_is_reproducible(solver):
    result = solve_knapsack(solver)
    assert result.status is Status.OPTIMAL
    assert result.iteration_count > 0
    assert solve_knapsack(solver) == result


def test_scip_stops_reproducibly_after_iteration_limit():
    total_count = solve_knapsack(scip).iteration_count
    result = solve_knapsack(scip, total_count // 4)
    assert result.status is Status.NODE_LIMIT
    assert total_count // 4 < result.iteration_count < total_count
    assert solve_knapsack(scip, total_count // 4) == result
    assert solve_knapsack(scip, total_count).status is Status.OPTIMAL
