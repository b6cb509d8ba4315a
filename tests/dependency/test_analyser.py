"""Dependencies against the linear regions of small networks."""

import numpy as np
import pytest
from support.dependencies import NETWORKS, find_dependencies
from support.milp import assert_cuts_valid, compute_columns, iterate_relaxed_nodes
from support.oracle import enumerate_network

from verifier.bounds.context import BoundContext
from verifier.bounds.tightening import tighten_by_trees
from verifier.budget import Budget
from verifier.dependency.analyser import DependencyAnalyser
from verifier.encodings.bigm import encode_network
from verifier.encodings.cuts import separate_bound_cuts


def assert_dependencies_hold(dependencies, network, z):
    """At z = 0 both phases are valid, so premises are non-strict and conclusions are strict."""
    signed = np.stack([-z[:, network.unstable], z[:, network.unstable]], axis=2).reshape(len(z), -1)
    assert (signed[:, dependencies.conclusion][signed[:, dependencies.premise] >= -1e-9] > 0).all()


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
def test_dependencies_hold_in_every_region(seed, integer):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    assert_dependencies_hold(find_dependencies(network), network, z)


def test_dependencies_are_found_within_and_between_layers():
    network, _ = enumerate_network(0).build_reduced()
    layers = np.searchsorted(network.system.starts, network.unstable, side="right")
    first, second = (layers[literals // 2] for literals in find_dependencies(network).clauses)
    assert (first == second).any()
    assert (first != second).any()


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
def test_local_dependencies_and_bounds_hold_under_their_phases(seed, integer):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    rng = np.random.default_rng(seed)
    count = len(network.unstable)
    encoding = encode_network(network)
    for node in iterate_relaxed_nodes(encoding, 4):
        phases = np.where(z[rng.integers(len(z)), network.unstable] > 0, 1, -1) * (
            rng.random(count) < 0.3
        )
        feasible_z = z[(z[:, network.unstable] * phases >= -1e-9).all(axis=1)]
        dependencies = DependencyAnalyser(network, BoundContext(), rng).find_dependencies(
            phases, np.flatnonzero(phases == 0), 10_000, Budget()
        )
        assert_dependencies_hold(dependencies, network, feasible_z)
        narrower = tighten_by_trees(
            network.with_phases(network.unstable, phases), BoundContext(), 10, 0
        )
        cuts = separate_bound_cuts(encoding, node, narrower)
        assert cuts
        for tie_phase in (0, 1):
            columns = compute_columns(encoding, feasible_z, tie_phase)
            assert_cuts_valid(cuts, columns[columns[:, encoding.margin] <= 0])
