"""Upper bounds on any linear functions of a network's values."""

import numpy as np

from verifier.arrays import Floats, Sparse
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.search_trees import SearchParameters, bound_by_branching

_PARAMETERS = SearchParameters(root_steps=20, child_steps=8)


def maximise_linear_forms(
    network: BoundedNetwork, rows: Sparse, steps: int, context: BoundContext
) -> Floats:
    """Upper bounds on rows @ v, which must not read the atoms."""
    dual = _append_forms(network, rows, np.zeros(rows.shape[0]), context)
    problems = build_problems(np.arange(network.size, dual.network.size), -1)
    return -dual.solve(problems, SolveOptions(steps), context.budget).bound


def maximise_by_branching(
    network: BoundedNetwork, rows: Sparse, constants: Floats, splits: int, context: BoundContext
) -> Floats:
    """Upper bounds on rows @ v + constants. Each has a tree, which stops once it is below 0."""
    dual = _append_forms(network, rows, constants, context)
    targets = np.arange(network.size, dual.network.size)
    signs = np.full(len(targets), -1)
    quotas = np.full(len(targets), splits)
    return -bound_by_branching(dual, targets, signs, quotas, _PARAMETERS, context).bounds


def _append_forms(
    network: BoundedNetwork, rows: Sparse, constants: Floats, context: BoundContext
) -> DualBound:
    extended = network.with_cuts(rows, constants, limit=np.inf)
    return DualBound(propagate_intervals(extended, context, extended.layers[-1]), context)
