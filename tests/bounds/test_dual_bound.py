"""The dual bound under splits, against enumeration."""

import numpy as np
import pytest
from support.bounds import NETWORKS
from support.oracle import enumerate_network

from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.budget import Budget


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
def test_bounds_hold_under_fixed_phases(seed, integer):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    dual = DualBound(network, BoundContext())
    rng = np.random.default_rng(seed)
    table = np.zeros((200, len(dual.rows)), int)
    for phases in table[1:]:
        fixed = rng.choice(len(dual.relus), rng.integers(1, 8), replace=False)
        phases[fixed] = np.where(z[rng.integers(len(z)), dual.relus[fixed]] > 0, 1, -1)
    targets = rng.choice(dual.rows, 200)
    signs = rng.choice([-1, 1], 200)
    nodes = dual.allocate_nodes(200)
    indices = np.arange(200)
    nodes.splits.set_phases(indices, table)
    nodes.multipliers.write(indices, dual.default_multipliers)
    bounds = dual.solve(
        build_problems(targets, signs, indices), SolveOptions(20), Budget(), nodes
    ).bound
    is_inside = (table[:, None, :] * z[:, dual.rows] >= -1e-9).all(axis=2)
    minima = np.where(is_inside, signs[:, None] * z[:, targets].T, np.inf).min(axis=1)
    assert (bounds <= minima + 1e-7).all()
    assert (
        bounds > np.where(signs > 0, network.lower[targets], -network.upper[targets]) + 0.01
    ).any()
