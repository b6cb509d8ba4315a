"""The worked examples in Liu et al.'s survey (2024), on the first two layers of its figure 4."""

import numpy as np
import pytest
from support.models import build_dense_model, format_vnnlib

import verifier
from verifier.bounds.bounded_network import build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.budget import Budget
from verifier.dependency.analyser import DependencyAnalyser
from verifier.encodings.bigm import encode_network
from verifier.solvers.lp import LinearProgram
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

FIRST = [[1, 0.7], [0.1, 0.8]], [0, -0.1]
SECOND = [[1, -0.5], [1, -1], [-1, 0.7]], [-0.9, -0.7, -0.1]


def build_query(assertion):
    return verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 1, assertion))


@pytest.fixture(scope="module")
def network():
    """Variables 2 and 3 are the first layer, and 4 to 6 the second, once it is reduced."""
    model = build_dense_model([FIRST, SECOND, ([[1, 1, 1]], [0])])
    problem = build_problem(bind_query(build_query("(>= Y_0 0.1)"), model))
    return reduce_network(
        bound_layers(build_bounded_network(problem, *problem.box), Symbolic(), BoundContext()),
        BoundContext(),
    )


def test_back_substitution_matches_section_3_3(network):
    # The survey prints -1.296, having rounded a slope of 4/9 to 0.44.
    assert network.lower[2:5] == pytest.approx([-1.7, -1, -1.3], abs=1e-4)
    assert network.upper[2:6] == pytest.approx([1.7, 0.8, 0.8, 1], abs=1e-4)


def test_reluplex_matches_section_4_2_2():
    model = build_dense_model([FIRST, ([SECOND[0][1]], [SECOND[1][1]])])
    settings = verifier.Settings(preset="sum-of-infeasibilities", attack=False)
    result = verifier.verify(model, build_query("(>= Y_0 0.3)"), 10, settings)
    assert (result.verdict, result.decided_by) == ("sat", "milp")
    assert result.counterexample.inputs[0] == pytest.approx(1)
    assert result.counterexample.outputs[0] == pytest.approx(0.3, abs=1e-6)
    assert verifier.verify(model, build_query("(>= Y_0 0.301)"), 10, settings).verdict == "unsat"


def test_dependencies_match_section_4_3_6(network):
    assert network.unstable.tolist() == [2, 3, 4, 5, 6]
    dependencies = DependencyAnalyser(
        network, BoundContext(), np.random.default_rng(0)
    ).find_global_dependencies(Budget())
    assert (
        dependencies.propagate_phases(np.array([0, 0, 0, 1, 0]))[4] == -1
    )  # within the second layer
    assert dependencies.propagate_phases(np.array([-1, 0, 0, 0, 0]))[2] == -1  # between the layers


@pytest.mark.parametrize(("fixed_row", "bounded_row"), [(6, 5), (5, 6)])
def test_ranges_match_section_4_3_6(network, fixed_row, bounded_row):
    """Where one neuron is 0, the other is in [-1.04, -0.8]. The LP may be tighter."""
    encoding = encode_network(
        network.restrict_rows(np.array([fixed_row]), 0, 0), network.unstable, is_scaled=False
    )
    program = LinearProgram(encoding.model)
    z = np.zeros(len(encoding.model.cost))
    z[[bounded_row, network.size + bounded_row - 2]] = 1, -1
    for sign, limit in ((1, -1.04), (-1, 0.8)):
        program.set_cost(sign * z)
        assert limit - 1e-4 <= program.solve(Budget()).bound < np.inf
