"""Cases that the tests of dependencies and cuts share."""

import numpy as np
import pytest

from verifier.bounds.context import BoundContext
from verifier.budget import Budget
from verifier.dependency.analyser import DependencyAnalyser

NETWORKS = [pytest.param(seed, seed % 2 == 1, id=f"seed{seed}") for seed in range(10)]


def find_dependencies(network):
    return DependencyAnalyser(
        network, BoundContext(), np.random.default_rng(0)
    ).find_global_dependencies(Budget())
