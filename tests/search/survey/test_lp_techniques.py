"""Conflict analysis and point searches on a node's LP."""

import numpy as np
import pytest
from support.oracle import compute_pre_activations, enumerate_network
from support.survey import build_reduced_case, create_search_context

from verifier.bounds.context import BoundContext
from verifier.budget import Budget
from verifier.encodings.bigm import encode_network
from verifier.search.context import CounterexampleFound
from verifier.search.survey.conflict_analysis import backjump, minimise_conflict
from verifier.search.survey.execution_guided import find_execution_path
from verifier.search.survey.layer_slack import minimise_layer_slack
from verifier.search.survey.point_descent import descend_from_point
from verifier.search.survey.slack_program import SlackProgram
from verifier.solvers.lp import LinearProgram


def test_backjump_removes_irrelevant_levels():
    leaf = (0, 3, 5, 6)
    pending = [(1,), (0, 2), (0, 3, 4), (0, 3, 5, 7)]
    assert backjump(pending, leaf, (0, 6)) == [(1,), (0,)]
    assert backjump(pending, leaf, (6,)) == [()]
    assert backjump(pending, leaf, (5, 6)) == pending


def build_slack_program(network, relus=None, **changes):
    encoding = encode_network(network, relus)
    relaxed = (program := LinearProgram(encoding.model)).solve(Budget())
    if relaxed.bound > 0:
        return None
    return SlackProgram(encoding, program, relaxed.values, create_search_context(**changes))


def test_elastic_filtering_gives_shorter_valid_conflicts():
    network, z = build_reduced_case(0)
    rng = np.random.default_rng(0)
    removed_count = 0
    signed = np.stack([-z[:, network.unstable], z[:, network.unstable]], axis=2).reshape(len(z), -1)

    def solve_relaxation(literals):
        arguments = np.array(literals)
        return build_slack_program(
            network.with_phases(network.unstable[arguments // 2], 2 * (arguments % 2) - 1),
            network.unstable,
        )

    for _ in range(10):
        leaf = tuple(2 * rng.permutation(len(network.unstable))[:8] + rng.integers(2, size=8))
        if not solve_relaxation(leaf):
            conflict = minimise_conflict(leaf, solve_relaxation)
            assert not ((signed[:, conflict] >= 0).all(axis=1) & (z[:, -1] <= 0)).any()
            removed_count += len(leaf) - len(conflict)
    assert removed_count > 10


def test_weighted_objective_reduces_slack_in_the_last_layer():
    network, _ = build_reduced_case(0)
    program = build_slack_program(network)
    is_last = network.unstable >= network.get_layer(network.unstable[-1]).start
    active = np.ones(len(is_last), int)
    program.minimise_slacks(active)
    before = program.compute_slacks(active)[is_last].sum()
    minimise_layer_slack(program)
    assert program.compute_slacks(active)[is_last].sum() < before - 1e-3


def test_descent_finds_a_counterexample_that_the_lp_solution_misses():
    enumeration = enumerate_network(0)
    network, _ = enumeration.build_reduced(f"(>= Y_0 {enumeration.outputs[:, 0].max() - 0.01})")
    program = build_slack_program(
        network, confirm=lambda x: compute_pre_activations(network, x[None])[0, -1] <= 0
    )
    program.context.try_points([program.encoding.decode_input(program.values)], "milp")
    with pytest.raises(CounterexampleFound):
        descend_from_point(program)


def test_execution_path_matches_the_phases_of_its_input():
    program = build_slack_program(network := build_reduced_case(0)[0])
    order = np.arange(len(network.unstable))
    path = np.array(
        find_execution_path(program.encoding, program.values, order, False, BoundContext())
    )
    z = compute_pre_activations(network, program.encoding.decode_input(program.values)[None])[0]
    assert len(path) > 3 and (np.diff(path) > 0).all()
    assert (z[network.unstable[path // 2]] * (2 * (path % 2) - 1) >= -1e-6).all()
