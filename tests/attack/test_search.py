"""The attack's candidates, evaluated independently of its kernel."""

import numpy as np
import pytest
from support.oracle import build_unreduced_network, compute_pre_activations, enumerate_network

from verifier.attack.search import Attack
from verifier.budget import Budget


def attack_threshold(seed, relative_offset):
    """Attack y[0] >= maximum + `relative_offset` * range. Return the network and candidates."""
    enumeration = enumerate_network(seed)
    outputs = enumeration.outputs[:, 0]
    threshold = outputs.max() + relative_offset * np.ptp(outputs)
    query = enumeration.build_query(f"(>= Y_0 {threshold})")
    network = build_unreduced_network(enumeration.model, query)
    return network, Attack(network, np.random.default_rng(0)).explore_box(5000, Budget())


@pytest.mark.parametrize("seed", range(4))
def test_best_candidate_is_a_violation_inside_the_box(seed):
    network, candidates = attack_threshold(seed, -0.01)
    assert candidates
    assert np.abs(candidates).max() <= 1
    assert compute_pre_activations(network, np.array(candidates))[0, -1] <= 0


@pytest.mark.parametrize("seed", range(4))
def test_unreachable_threshold_gives_no_candidates(seed):
    assert attack_threshold(seed, 0.1)[1] == []


def test_candidates_are_determined_by_the_seed():
    assert np.array_equal(attack_threshold(0, -0.01)[1], attack_threshold(0, -0.01)[1])
