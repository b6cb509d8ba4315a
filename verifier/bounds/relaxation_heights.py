"""The size of a ReLU's relaxation."""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork


def compute_relaxation_heights(network: BoundedNetwork, relus: Ints) -> Floats:
    """How far each ReLU's upper line is above it at z = 0: -l u / (u - l)."""
    above = np.maximum(network.upper[relus], 0)
    below = np.maximum(-network.lower[relus], 0)
    return np.asarray(above * below / np.maximum(above + below, 1e-300))
