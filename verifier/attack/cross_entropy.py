"""The cross-entropy method, for few inputs: samples have the covariance of the best points so far.

It minimises an ill-conditioned margin, on which steps along the gradient's signs stall.
"""

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.evaluation import evaluate_pre_activations
from verifier.budget import Budget

MAX_CROSS_ENTROPY_INPUTS = 16
_GENERATION_COUNT, _POPULATION_SIZE, _ELITE_SIZE = 60, 128, 24
_INITIAL_SPREAD, _MIN_SPREAD = 0.03, 1e-6  # as fractions of the box's width
_SPREAD_FACTOR = 2.0  # the samples' standard deviation, relative to the elite's


def refine_by_cross_entropy(
    network: BoundedNetwork, point: Floats, rng: np.random.Generator, budget: Budget
) -> Floats:
    """Return an input near `point` whose margin is at most that of `point`."""
    lower, upper = network.box
    width = upper - lower
    elite = point[None]
    steps = _INITIAL_SPREAD * width * rng.normal(size=(_POPULATION_SIZE, len(point)))
    for _ in range(_GENERATION_COUNT):
        points = np.r_[elite, (elite[0] + steps).clip(lower, upper)]
        z = evaluate_pre_activations(network, points)
        atoms = z[network.first_atom + network.disjuncts.indices]
        margins = np.maximum.reduceat(atoms, network.disjuncts.indptr[:-1]).min(axis=0)
        elite = points[np.argsort(margins, kind="stable")[:_ELITE_SIZE]]
        has_converged = (np.ptp(elite, axis=0) <= _MIN_SPREAD * width).all()
        if has_converged or not budget.get_remaining_seconds():
            break
        mixtures = (
            rng.normal(size=(_POPULATION_SIZE, _ELITE_SIZE)) * _SPREAD_FACTOR / np.sqrt(_ELITE_SIZE)
        )
        steps = mixtures @ (elite - elite.mean(axis=0))
    return np.asarray(elite[0])
