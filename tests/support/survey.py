"""Cases that the tests of the survey's techniques share."""

import numpy as np

from support.oracle import enumerate_network
from verifier import Settings
from verifier.search.context import SearchContext

SEEDS = range(6)


def build_reduced_case(seed, sizes=(3, 6, 6, 5, 2)):
    return enumerate_network(seed, sizes, integer=seed % 2 == 1).build_reduced()


def create_search_context(**changes):
    return SearchContext(settings=Settings(), rng=np.random.default_rng(0), **changes)


def propagate_errors_forward(network):
    """Error-based propagation as the survey gives it. Columns: 1, the inputs, then the errors."""
    inputs = network.input_count
    z = np.zeros((network.size, 1 + network.size))
    z[:inputs, 1 : 1 + inputs] = np.eye(inputs)
    v = z.copy()
    for row in range(inputs, network.size):
        z[row] = network.weights[[row]].toarray()[0] @ v
        z[row, 0] += network.bias[row]
        low = network.lower[row]
        high = network.upper[row]
        v[row] = z[row]
        if row in network.unstable:
            v[row] *= high / (high - low)
            v[row, 1 + row] = -low * high / (high - low)
    return z
