"""The GPU's descent against the CPU's, and against an independent evaluation."""

import numpy as np
import pytest
from support.interpreted_device import create_gpu_backend, needs_triton
from support.oracle import build_unreduced_network, compute_pre_activations, enumerate_network

from verifier.attack.descent import StepSchedule
from verifier.attack.search import Attack
from verifier.budget import Budget

pytestmark = needs_triton


@pytest.mark.parametrize("schedule", [StepSchedule(0), StepSchedule(4, 0.2, 0.05, 0.1)])
def test_gpu_descent_follows_the_cpu(schedule):
    enumeration = enumerate_network(0)
    query = enumeration.build_query("(or (and (>= Y_0 3) (<= Y_1 0)) (and (<= Y_0 -3) (<= Y_1 1)))")
    network = build_unreduced_network(enumeration.model, query)
    rng = np.random.default_rng(0)
    expected_points = rng.uniform(-1, 1, (70, 3)).astype(np.float32)
    points = expected_points.copy()
    targets = np.arange(70) % 2
    gpu_descent = Attack(network, rng, create_gpu_backend()).gpu_descent
    margins = gpu_descent.descend_points(points, targets, schedule, Budget())
    Attack(network, rng)._run_descent(expected_points, targets, schedule, Budget())
    assert np.isclose(points, expected_points, atol=1e-5).all(axis=1).mean() > 0.9
    atoms = compute_pre_activations(network, points)[:, network.first_atom :]
    disjuncts = [atoms[:, network.disjuncts[[k]].indices].max(axis=1) for k in range(2)]
    assert margins == pytest.approx(np.minimum(*disjuncts), abs=1e-5)
