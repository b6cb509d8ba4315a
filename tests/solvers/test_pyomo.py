"""Solvers that Pyomo drives. HiGHS comes with Vesper; CBC and GLPK are used if installed."""

import shutil
import time

import numpy as np
import pytest
from scipy.sparse import csr_array
from support.batches import (
    HARD,
    has_exited,
    start_vesper,
    wait_for_busy_child,
    wait_until,
    write_example_files,
    write_job,
)
from support.models import build_dense_model, draw_layers, format_vnnlib

from verifier import InputError, Settings, parse_vnnlib, verify
from verifier.budget import Budget
from verifier.solvers.model import Callbacks, Limits, SparseModel, Status
from verifier.solvers.pyomo_bridge import load_pyomo_solver


def skip_unless_installed(name, program, *values):
    skip = pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
    return pytest.param(name, *values, marks=skip)


CBC = skip_unless_installed("cbc", "cbc")
parametrize_solvers = pytest.mark.parametrize(
    "name", [CBC, skip_unless_installed("glpk", "glpsol"), "highs"]
)


def build_binary_model(matrix, lower, upper, cost):
    count = len(cost)
    arrays = (np.array(value, float) for value in (lower, upper, [0] * count, [1] * count, cost))
    return SparseModel(csr_array(np.array(matrix, float)), *arrays, np.arange(count))


# Its minimum is -5, at (1, 0, 1); its relaxation's is -6.
KNAPSACK = build_binary_model([[2, 2, 2]], [-np.inf], [5], [-3, -1.9, -2])


def build_market_split_model():
    """Return a feasible model that no solver solves within the tests' limits."""
    rng = np.random.default_rng(0)
    matrix = rng.integers(0, 100, (7, 60))
    sums = matrix @ rng.integers(0, 2, 60)
    return build_binary_model(matrix, sums, sums, [1] * 60)


def solve_model(name, model, cutoff, seconds=60, **options):
    points = []
    limits = Limits(Budget(time.monotonic() + seconds), cutoff, options=options)
    return load_pyomo_solver(name)(model, Callbacks(points.append), limits), points


@parametrize_solvers
def test_solution_below_cutoff_reaches_callback(name):
    result, (point,) = solve_model(name, KNAPSACK, -4)
    assert result.status is Status.OPTIMAL
    assert point == pytest.approx([1, 0, 1])


@parametrize_solvers
@pytest.mark.parametrize("cutoff", [-5.5, -7])
def test_cutoff_below_optimum_is_infeasible(name, cutoff):
    result, points = solve_model(name, KNAPSACK, cutoff)
    assert (result.status, points) == (Status.INFEASIBLE, [])


@parametrize_solvers
def test_timeout_is_never_infeasible(name):
    assert (
        solve_model(name, build_market_split_model(), 60, seconds=0.5)[0].status
        is Status.TIME_LIMIT
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        skip_unless_installed("cbc", "cbc", {"maxNodes": 5}),
        skip_unless_installed("cbc", "cbc", {"maxIterations": 1}),
        ("highs", {"mip_max_nodes": 5}),
    ],
)
def test_native_limit_reports_failure(name, options, capfd):
    assert solve_model(name, build_market_split_model(), 60, **options)[0].status is Status.FAILED
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        skip_unless_installed("cbc", "cbc", "no_such_option", 1),
        skip_unless_installed("cbc", "cbc", "maxNodes", "many"),
        skip_unless_installed("cbc", "cbc", "preprocess", "perhaps"),
        skip_unless_installed("cbc", "cbc", "ratio", -5),
        skip_unless_installed("glpk", "glpsol", "no_such_option", 1),
        skip_unless_installed("glpk", "glpsol", "mipgap", "small"),
        ("highs", "no_such_option", 1),
        ("highs", "presolve", "perhaps"),
    ],
)
def test_error_names_invalid_option(name, option, value, capfd):
    with pytest.raises(InputError, match=f"no option '{option}' that takes {value!r}"):
        solve_model(name, KNAPSACK, -4, **{option: value})
    assert capfd.readouterr().out == ""


def test_missing_solver_raises_input_error(capfd):
    with pytest.raises(InputError, match="cannot find the solver 'no_such_solver'"):
        load_pyomo_solver("no_such_solver")
    assert capfd.readouterr().out == ""


@parametrize_solvers
def test_verdicts_match_scip_on_both_sides_of_maximum(name):
    model = build_dense_model(draw_layers(1, [3, 12, 12, 1]))
    verdicts = {}
    for solver in ("scip", f"pyomo:{name}"):
        settings = Settings(strategy="milp", bounds="interval", attack=False, solver=solver)
        queries = (format_vnnlib([(-1, 1)] * 3, 1, f"(>= Y_0 {limit})") for limit in (-0.3, -0.2))
        results = [verify(model, parse_vnnlib(query), 60, settings) for query in queries]
        verdicts[solver] = [result.verdict for result in results]
    assert list(verdicts.values()) == [["sat", "unsat"]] * 2
    assert results[1].decided_by == "milp"
    assert results[1].stats.milp_nodes or name == "highs"  # whose plugin reports none


@pytest.mark.parametrize("name", [CBC])
def test_solver_process_exits_when_run_is_killed(name, tmp_path):
    job = write_job(write_example_files(tmp_path), HARD)
    arguments = "--out", tmp_path / "out", "--solver", f"pyomo:{name}", "--set", "ideal_cuts=false"
    with start_vesper("run", job, *arguments) as run:
        program = wait_for_busy_child(run, name=name)
        run.kill()
        assert wait_until(lambda: has_exited(program), 30)
