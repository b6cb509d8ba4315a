"""Symbolic bounds against intervals and against enumeration."""

import pytest
from support.bounds import NETWORKS, assert_encloses, build_problem_and_network
from support.models import build_dense_model, format_vnnlib
from support.oracle import compute_pre_activations, enumerate_network

from verifier.bounds.bounded_network import build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
@pytest.mark.parametrize("many_rows", [1, 1000])
def test_symbolic_bounds_are_sound_and_tighter_than_intervals(
    seed, integer, many_rows, monkeypatch
):
    monkeypatch.setattr("verifier.bounds.symbolic._MANY_ROWS", many_rows)
    enumeration = enumerate_network(seed, integer=integer)
    problem = build_problem(bind_query(enumeration.build_query("(>= Y_0 0.1)"), enumeration.model))
    unreduced = build_bounded_network(problem, *problem.box)
    intervals = propagate_intervals(unreduced, BoundContext())
    symbolic = bound_layers(unreduced, Symbolic(), BoundContext())
    for network in (intervals, symbolic):
        assert_encloses(network, compute_pre_activations(unreduced, enumeration.vertices))
    assert (symbolic.upper - symbolic.lower).sum() < (intervals.upper - intervals.lower).sum()


def test_input_constraints_tighten_neurons():
    model = build_dense_model([([[1, -1]], [-0.5]), ([[1]], [0])])
    _, unreduced = build_problem_and_network(
        model, format_vnnlib([(0, 1)] * 2, 1, "(<= X_0 X_1)", "(>= Y_0 0.1)")
    )
    assert len(bound_layers(unreduced, Symbolic(), BoundContext()).unstable) == 1
    assert len(bound_layers(unreduced, Symbolic(30), BoundContext()).unstable) == 0
