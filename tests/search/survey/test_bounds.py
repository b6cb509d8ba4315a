"""The survey's bounding methods against the linear regions of small networks."""

from itertools import product

import numpy as np
import pytest
from support.survey import SEEDS, build_reduced_case, propagate_errors_forward

from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.search.survey.error_intervals import bound_by_error_intervals, compute_error_matrix
from verifier.search.survey.fixed_point import tighten_to_fixed_point
from verifier.search.survey.single_loop import tighten_inputs
from verifier.search.survey.star_sets import tighten_by_stars
from verifier.solvers.lp import LinearProgram


def assert_within_bounds(network, z):
    assert (network.lower - 1e-7 <= z).all() and (z <= network.upper + 1e-7).all()


def iterate_splits(network, z):
    """Yield `network` with one ReLU fixed, and the rows of `z` that have that phase."""
    for relu, phase in product(network.unstable[::2], (-1, 1)):
        if (is_inside := phase * z[:, relu] >= 0).any():
            yield network.with_phases(np.array([relu]), np.array([phase])), z[is_inside]


@pytest.mark.parametrize("seed", SEEDS)
def test_error_intervals_equal_the_forward_propagation(seed, monkeypatch):
    network, z = build_reduced_case(seed)
    rows = np.arange(network.input_count, network.size)
    forms = propagate_errors_forward(network)[network.input_count :]
    ends = np.zeros((2, network.size))
    ends[1] = 1
    ends[:, : network.input_count] = network.box
    terms = forms[:, 1:] * ends[:, None]
    # The method intersects its result with the known bounds, which would hide a looser one.
    monkeypatch.setattr(type(network), "restrict_rows", lambda _, __, *limits: limits)
    lower, upper = bound_by_error_intervals(network, rows, network.size, BoundContext())
    monkeypatch.undo()
    assert lower == pytest.approx(forms[:, 0] + terms.min(axis=0).sum(axis=1), rel=1e-3, abs=1e-3)
    assert upper == pytest.approx(forms[:, 0] + terms.max(axis=0).sum(axis=1), rel=1e-3, abs=1e-3)
    assert_within_bounds(network.restrict_rows(rows, lower, upper), z)
    free = np.zeros((1, len(network.unstable)), int)
    errors = compute_error_matrix(network, rows[-1:], network.unstable, free, BoundContext())
    assert errors[0] == pytest.approx(forms[-1, 1 + network.unstable], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("seed", [0, 2])
def test_star_sets_are_sound_and_tighter_than_zonotopes(seed):
    gain = 0
    for network, z in iterate_splits(*build_reduced_case(seed)):
        stars = tighten_by_stars(network, BoundContext())
        zonotopes = bound_layers(network, bound_by_error_intervals, BoundContext())
        assert_within_bounds(stars, z)
        gain += len(zonotopes.unstable) - len(stars.unstable)
    assert gain > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_single_loop_keeps_every_counterexample(seed, monkeypatch):
    solve_calls = []
    solve = LinearProgram.solve
    shrunk_count = 0
    boxes = 0
    monkeypatch.setattr(
        LinearProgram, "solve", lambda *arguments: solve_calls.append(1) or solve(*arguments)
    )
    for network, z in iterate_splits(*build_reduced_case(seed)):
        smaller = tighten_inputs(network, BoundContext())
        assert_within_bounds(smaller, z[z[:, -1] <= 0])
        assert len(smaller.open_disjuncts) or (z[:, -1] > 0).all()
        shrunk_count = shrunk_count + (np.ptp(smaller.box, axis=0) < 1.9).sum()
        boxes = boxes + 1
    assert shrunk_count > 0
    assert len(solve_calls) < 8 * boxes


def test_fixed_point_is_tighter_than_one_pass():
    def run_one_pass(network, _=None):
        return bound_layers(network, Symbolic(), BoundContext())

    gain = 0
    for seed in SEEDS:
        for network, z in iterate_splits(*build_reduced_case(seed)):
            assert_within_bounds(
                repeated := tighten_to_fixed_point(run_one_pass, network, BoundContext()), z
            )
            gain += len(run_one_pass(network).unstable) - len(repeated.unstable)
    assert gain > 0
