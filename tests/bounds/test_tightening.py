"""Tightened bounds against the vertices of all linear regions of small networks."""

import pytest
from support.bounds import NETWORKS, assert_encloses
from support.oracle import enumerate_network

from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.bounds.tightening import tighten_by_trees
from verifier.budget import Budget
from verifier.search.survey.neuron_programs import NeuronPrograms

METHODS = {
    "optimised": lambda network: bound_layers(network, Symbolic(10), BoundContext()),
    "trees": lambda network: tighten_by_trees(network, BoundContext(), 30, 0),
    "trees with steps": lambda network: tighten_by_trees(
        network, BoundContext(budget=Budget(cores=lambda: 2)), 100, 4
    ),
    "lp": lambda network: bound_layers(network, NeuronPrograms(), BoundContext()),
    "milp": lambda network: bound_layers(network, NeuronPrograms(33), BoundContext()),
}


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_tightening_encloses_every_region_and_narrows_bounds(seed, integer, method):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    tightened = METHODS[method](network)
    assert_encloses(network, z)
    assert_encloses(tightened, z)
    assert (tightened.upper - tightened.lower).sum() < 0.99 * (network.upper - network.lower).sum()
