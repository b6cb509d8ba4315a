"""Merging and refining neurons."""

import pytest
from support.oracle import compute_pre_activations, enumerate_network
from support.survey import SEEDS, build_reduced_case

from verifier.search.survey.network_abstraction import NetworkAbstraction


@pytest.mark.parametrize("seed", SEEDS)
def test_abstraction_is_a_lower_bound_and_converges_to_the_original(seed):
    network, z = build_reduced_case(seed)
    inputs = enumerate_network(seed, (3, 6, 6, 5, 2), integer=seed % 2 == 1).vertices
    abstraction = NetworkAbstraction.create_coarsest(network)
    count = 0
    assert abstraction.neuron_count <= 2 * (len(network.layers) - 1)
    while abstraction.neuron_count > count:
        merged = abstraction.build_network()
        count = abstraction.neuron_count
        atom = compute_pre_activations(merged, inputs)[:, -1]
        assert (atom <= z[:, -1] + 1e-9).all()
        abstraction = abstraction.refine_groups(merged, z[count, : network.input_count])
    # The rows' allowances, FORMULA_ERROR of their terms, grow through the later layers.
    assert atom == pytest.approx(z[:, -1], abs=1e-5)
