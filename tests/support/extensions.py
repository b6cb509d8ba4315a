"""Extensions for the tests, and queries whose exact verdicts are known."""

import numpy as np
from scipy.sparse import eye_array

import verifier
from support.oracle import enumerate_network

STRATEGIES = {
    "auto": {},
    "phases": {"strategy": "phases"},
    "highs": {"strategy": "milp"},
    "scip": {"strategy": "milp", "solver": "scip"},
    "lp": {"strategy": "lp"},
}


def verify_near_maximum(seed, offset, certificate=None, **changes):
    """Verify y[0] < its exact maximum + `offset`, which holds if `offset` is positive."""
    exact = enumerate_network(seed)
    query = exact.build_query(f"(>= Y_0 {exact.outputs[:, 0].max() + offset})")
    settings = verifier.Settings(**{"attack": False, "threads": 1} | changes)
    return verifier.verify(exact.model, query, 120, settings, certificate=certificate)


class RandomRule:
    def select_relus(self, leaves):
        return (leaves.is_splittable * (1 + leaves.rng.random(leaves.phases.shape))).argmax(axis=1)


class WorstRule:
    """Selects the least useful ReLU, and overwrites whatever its view lets it replace."""

    def select_relus(self, leaves):
        scores = leaves.compute_costs() + leaves.compute_slacks()
        indices = np.where(leaves.is_splittable, np.nan_to_num(scores), np.inf).argmin(axis=1)
        leaves.network.weights.data = np.zeros(leaves.network.weights.nnz)
        object.__setattr__(leaves.network, "lower", np.ones(leaves.network.variable_count))
        object.__setattr__(leaves, "is_splittable", np.ones_like(leaves.is_splittable))
        return indices


class ValidCuts:
    """v <= upper for each variable, the comparisons included."""

    def generate_cuts(self, network, point):
        assert point.shape == (network.variable_count,)
        limits = np.where(network.is_relu, np.maximum(network.upper, 0), network.upper)
        return eye_array(network.variable_count), limits


class InvalidCuts:
    """Claims that every comparison is well above 0, which refutes any property."""

    def generate_cuts(self, network, point):
        comparisons = np.unique(network.disjuncts.indices)
        return -np.eye(network.variable_count)[comparisons], -network.upper[comparisons] / 2


class InvalidBounds:
    def compute_bounds(self, network):
        lower = network.lower.copy()
        lower[network.disjuncts.indices] = 1e-6
        return lower, np.full(network.variable_count, np.inf)


class UnchangedBounds:
    def compute_bounds(self, network):
        return network.lower, network.upper
