"""Piecewise-linear envelopes of smooth activations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bounds import build_problem_and_network
from support.models import build_dense_model, format_vnnlib
from support.oracle import compute_pre_activations

import verifier
from verifier.bounds.symbolic import Symbolic
from verifier.budget import Budget
from verifier.search.context import create_context
from verifier.search.root_bounds import build_root, compute_root_bounds


@pytest.mark.parametrize("activation", ["Sigmoid", "Tanh"])
@given(st.floats(-30, 30), st.floats(-9, 2), st.sampled_from([1, 4, 32]))
def test_envelopes_enclose_the_activation(activation, low, log_width, pieces):
    high = low + 10**log_width
    model = build_dense_model([([[1]], [0]), ([[1]], [0])], activation)
    problem, _ = build_problem_and_network(model, format_vnnlib([(low, high)], 1, "(<= Y_0 5)"))
    context = create_context(verifier.Settings(arithmetic="real"), Budget())
    root = build_root(problem, problem.box, context)
    network = compute_root_bounds(root, context, Symbolic(), pieces).network
    x = np.linspace(low, high, 2001)
    curve = np.tanh(x) if activation == "Tanh" else 1 / (1 + np.exp(-x))
    distance = np.abs(compute_pre_activations(network, x[:, None])[:, -1] + 5 - curve)
    assert distance.max() <= network.error.sum() < 2.5 / pieces**2
