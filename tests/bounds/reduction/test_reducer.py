"""A reduced network computes the same atoms as the original."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bounds import build_problem_and_network
from support.models import build_dense_model, draw_layers, format_vnnlib
from support.oracle import compute_pre_activations

from verifier.bounds.context import BoundContext
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers


@given(st.integers(0, 10**6), st.integers(-20, 20), st.floats(-7, 0))
def test_reduction_preserves_the_function_at_any_scale(seed, exponent, log_radius):
    rng = np.random.default_rng(seed)
    layers = draw_layers(seed, (4, 9, 9, 9, 1))
    scales = 2.0 ** rng.integers(min(exponent, 0), max(exponent, 0) + 1, 9)
    layers[1] = layers[1][0] * scales[:, None], layers[1][1] * scales
    layers[2] = layers[2][0] / scales, layers[2][1]
    centre = rng.normal(size=4)
    radii = 10**log_radius * rng.integers(0, 2, 4)
    box = np.c_[centre - radii, centre + radii]
    _, unreduced = build_problem_and_network(
        build_dense_model(layers), format_vnnlib(box, 1, "(<= (+ Y_0 X_0) 1000)")
    )
    network = reduce_network(bound_layers(unreduced, Symbolic(3), BoundContext()), BoundContext())
    points = np.where(rng.random((64, 4)) < 0.5, *box.T)
    z = compute_pre_activations(network, points)
    expected = compute_pre_activations(unreduced, points)[:, -1]
    assert z[:, -1] == pytest.approx(expected, abs=1e-4)
    assert network.lower[-1] <= expected.min()
    assert expected.max() <= network.upper[-1]
    assert network.input_count <= np.count_nonzero(radii)


def test_mirrored_and_duplicate_neurons_are_merged():
    hidden = [[1, 2], [-1, -2], [1, 2], [3, 1]], [0.5, -0.5, 0.5, 0]
    model = build_dense_model(
        [hidden, ([[2, -1, -1, 1]], [0])]
    )  # = (x0 + 2 x1 + 0.5) + relu(3 x0 + x1)
    _, unreduced = build_problem_and_network(model, format_vnnlib([(-1, 1)] * 2, 1, "(<= Y_0 0)"))
    network = reduce_network(bound_layers(unreduced, Symbolic(), BoundContext()), BoundContext())
    points = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    assert len(network.unstable) == 1
    assert compute_pre_activations(network, points)[:, -1] == pytest.approx(
        compute_pre_activations(unreduced, points)[:, -1]
    )
