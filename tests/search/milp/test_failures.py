"""Solver failures, timeouts and invalid options never cause a false `unsat`."""

import threading

import pytest
from support.oracle import enumerate_network

import verifier
from verifier import Settings
from verifier.encodings.bigm import Encoding
from verifier.search.milp import callbacks, solving, splitting
from verifier.solvers import highs
from verifier.solvers.model import SolverResult, Status


def solve_by_milp(offset, timeout=10, **changes):
    enumeration = enumerate_network(4, (3, 12, 12, 12, 1))
    settings = Settings(strategy="milp", bounds="symbolic", attack=False, split_depth=0, **changes)
    query = enumeration.build_query(f"(>= Y_0 {enumeration.outputs.max() + offset})")
    return verifier.verify(enumeration.model, query, timeout, settings)


@pytest.mark.parametrize("solver", ["highs", "scip"])
def test_exception_in_a_callback_is_an_error(solver, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("injected")

    monkeypatch.setattr(callbacks.MilpCallbacks, "try_solution", raise_error)
    result = solve_by_milp(-0.01, solver=solver)
    assert (result.verdict, result.reason) == ("error", "RuntimeError: injected")


@pytest.mark.parametrize("status", [Status.FAILED, Status.OPTIMAL])
def test_lp_tree_decides_when_the_solver_does_not(status, monkeypatch):
    monkeypatch.setattr(solving, "load_solver", lambda _: lambda *_: SolverResult(status))
    assert solve_by_milp(-0.01).verdict == "sat"
    assert solve_by_milp(0.01).verdict == "unsat"


def test_badly_scaled_subproblem_falls_back_to_the_lp_tree(monkeypatch):
    class BadlyScaled(Encoding):
        is_well_scaled = False

    statuses = [Status.NODE_LIMIT]  # for the root; a second call fails
    original = splitting.encode_network
    monkeypatch.setattr(highs, "solve", lambda *_: SolverResult(statuses.pop()))
    monkeypatch.setattr(
        splitting, "encode_network", lambda *arguments: BadlyScaled(**vars(original(*arguments)))
    )
    assert (solve_by_milp(0.5, timeout=300).verdict, statuses) == ("unsat", [])


def test_timeout_does_not_wait_for_a_hanging_solver(monkeypatch):
    released = threading.Event()
    returned = threading.Event()

    def block_solver(*_):
        released.wait(60)
        returned.set()
        return SolverResult(Status.INFEASIBLE)

    monkeypatch.setattr(highs, "solve", block_solver)
    result = solve_by_milp(0.01, timeout=1)
    assert (result.verdict, returned.is_set()) == ("timed-out", False)
    released.set()


@pytest.mark.parametrize("solver", ["highs", "scip", "pyomo:highs"])
def test_unknown_solver_option_is_named(solver):
    with pytest.raises(verifier.InputError, match="no_such_option"):
        solve_by_milp(0.01, solver=solver, solver_options={"no_such_option": 1})
