"""LP bounds that are rebuilt from duals."""

import numpy as np
from support.oracle import enumerate_network

from verifier.budget import Budget
from verifier.encodings.bigm import encode_network
from verifier.solvers.lp import LinearProgram, compute_dual_bound


def test_bound_is_valid_for_any_duals_and_tight_for_optimal_duals():
    network, _ = enumerate_network(0).build_reduced()
    model = encode_network(network).model
    rng = np.random.default_rng(0)
    relaxed = LinearProgram(model).solve(Budget())
    optimum = relaxed.values @ model.cost
    assert optimum - 1e-7 < relaxed.bound <= optimum
    for size in (1e-6, 1e-2, 10):
        assert (
            compute_dual_bound(model, relaxed.duals + size * rng.normal(size=len(relaxed.duals)))
            <= optimum
        )
