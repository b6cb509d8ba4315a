"""Solver options, the solvers' logs, and when a solver's "infeasible" counts as a proof."""

from dataclasses import replace

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers, format_vnnlib

from verifier import InputError, Settings, parse_vnnlib, verify
from verifier.bounds.row_errors import BOUND
from verifier.budget import Budget
from verifier.encodings.bigm import Encoding, encode_network
from verifier.search.context import create_context
from verifier.search.milp import solving
from verifier.search.root_bounds import build_root, compute_root_bounds
from verifier.solvers import pyomo_bridge
from verifier.solvers.model import Callbacks, Limits, SolverResult, Status
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

MODEL = build_dense_model(draw_layers(1, [3, 12, 12, 1]))
UNSAT_QUERY = parse_vnnlib(format_vnnlib([(-1, 1)] * 3, 1, "(>= Y_0 -0.2)"))
MILP_ONLY = Settings(
    strategy="milp", bounds="interval", attack=False, split_depth=0, ideal_cuts=False, threads=1
)


def verify_by_milp(solver, options, **changes):
    settings = replace(MILP_ONLY, solver=solver, solver_options=options, **changes)
    return verify(MODEL, UNSAT_QUERY, 60, settings)


@pytest.mark.parametrize("solver", ["highs", "scip"])
def test_propagation_follows_dependency_cuts(solver):
    changes = {"split_depth": 12, "node_budget": 1, "local_dependencies": False}
    enabled = verify_by_milp(solver, {}, **changes)
    disabled = verify_by_milp(solver, {}, dependency_cuts=False, **changes)
    assert (enabled.verdict, disabled.verdict) == ("unsat", "unsat")
    assert enabled.stats.dependency_propagations > 0
    assert disabled.stats.dependency_propagations == 0


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        ("highs", {"presolve": "off", "mip_max_nodes": 1e6, "mip_allow_restart": "no"}),
        ("pyomo:highs", {"presolve": "off", "mip_max_nodes": 1e6}),
        ("scip", {"limits/nodes": 1e6, "lp/presolving": "off", "limits/gap": 0}),
    ],
)
def test_values_are_converted_and_nothing_is_logged(solver, options, capfd):
    assert verify_by_milp(solver, options).verdict == "unsat"
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("solver", "name", "value"),
    [
        ("highs", "threads", 2),
        ("pyomo:highs", "threads", 2),
        ("highs", "read_solution_file", "missing.sol"),
        ("highs", "mip_max_nodes", 2.5),
        ("highs", "mip_max_nodes", 10**30),
        ("highs", "no_such_option", 1),
        ("highs", "small_matrix_value", 0.1),
        ("scip", "limits/nodes", 2.5),
        ("scip", "lp/presolving", "perhaps"),
        ("scip", "no/such/option", 1),
    ],
)
def test_error_names_invalid_option(solver, name, value, capfd):
    with pytest.raises(InputError, match=name):
        verify_by_milp(solver, {name: value})
    assert capfd.readouterr().out == ""


def test_pyomo_solver_failure_is_reported(monkeypatch):
    def raise_error(*arguments):
        raise OSError("the licence has expired")

    monkeypatch.setattr(pyomo_bridge, "_run_solver", raise_error)
    result = verify_by_milp("pyomo:highs", {})
    assert result.verdict == "error"
    assert "highs failed: the licence has expired" in result.reason


@pytest.mark.parametrize(
    ("solver", "options", "expected"),
    [
        ("scip", {"display/verblevel": 4}, "SCIP Status"),
        ("highs", {"output_flag": True}, "Solving report"),
        ("highs", {"output_flag": "on", "log_to_console": True}, "Solving report"),
    ],
)
def test_log_goes_to_stderr(solver, options, expected, capfd):
    assert verify_by_milp(solver, options).verdict == "unsat"
    captured = capfd.readouterr()
    assert captured.out == ""
    assert expected in captured.err


def test_margin_is_ten_times_largest_tolerance():
    assert solving.compute_margin({"limits/nodes": 5, "numerics/feastol": 1e-9}) == 1e-5
    assert solving.compute_margin({"dual_feasibility_tolerance": 1e-3}) == pytest.approx(1e-2)


@pytest.mark.parametrize("solver", ["highs", "scip"])
def test_infeasible_is_ignored_on_badly_scaled_model(solver, monkeypatch):
    monkeypatch.setattr(
        solving, "load_solver", lambda _: lambda *_: SolverResult(Status.INFEASIBLE)
    )
    monkeypatch.setattr(Encoding, "is_well_scaled", False)
    query = parse_vnnlib(format_vnnlib([(-1, 1)] * 3, 1, "(>= Y_0 -0.3)"))
    assert verify(MODEL, query, 60, replace(MILP_ONLY, solver=solver)).verdict == "sat"


def bound_constant_network(condition):
    """Y_0 = relu(x) - relu(x) is 0, but its bounds are wider."""
    model = build_dense_model([([[1], [1]], [0, 0]), ([[1, -1]], [0])])
    problem = build_problem(bind_query(parse_vnnlib(format_vnnlib([(-1, 1)], 1, condition)), model))
    context = create_context(Settings(arithmetic="real"), Budget())
    return compute_root_bounds(build_root(problem, problem.box, context), context).network


def solve_model(solver, model):
    limits = Limits(Budget(), solving.MARGIN)
    return solving.load_solver(solver)(model, Callbacks(lambda _: None), limits).status


@pytest.mark.parametrize("solver", ["highs", "scip"])
@pytest.mark.parametrize(("error", "expected"), [(0.05, Status.INFEASIBLE), (0.2, Status.OPTIMAL)])
def test_milp_includes_rounding_error_of_rows(solver, error, expected):
    network = bound_constant_network("(>= Y_0 0.1)")
    rounding = network.errors.rounding.copy()
    rounding[BOUND, network.unstable[0]] = error
    network = replace(network, errors=replace(network.errors, rounding=rounding))
    assert solve_model(solver, encode_network(network).model) is expected


@pytest.mark.parametrize("solver", ["highs", "scip"])
def test_equality_is_infeasible_only_beyond_margin(solver):
    encoding = encode_network(bound_constant_network("(= Y_0 0.01)"))
    assert solve_model(solver, encoding.relax_equalities(encoding.model, 1e-3)) is Status.INFEASIBLE
    assert solve_model(solver, encoding.relax_equalities(encoding.model, 0.1)) is Status.OPTIMAL


@pytest.mark.parametrize(("field", "value"), [("upper", 1e9), ("row_upper", np.nan)])
def test_large_bounds_and_nan_limits_are_badly_scaled(field, value):
    encoding = encode_network(bound_constant_network("(>= Y_0 0.1)"))
    assert encoding.is_well_scaled
    getattr(encoding.model, field)[0] = value
    assert not encoding.is_well_scaled
