"""Shrinks the input box to the splits' feasible region, with few LPs (nnenum's single loop).

A split rarely changes many of the input bounds. One LP minimises the sum of all the inputs, and an
input that reaches its bound needs no separate LP. The upper bounds are handled symmetrically.
"""

import numpy as np

from verifier.arrays import Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.encodings.bigm import encode_network
from verifier.search.registry import Tightening
from verifier.solvers.lp import LinearProgram, LpSolution
from verifier.solvers.model import Cut

_MAX_MARGIN = 1e-3  # scaled. It is well above 0, so that the feasible region is not degenerate.


def tighten_inputs_first(
    tightening: Tightening | None, network: BoundedNetwork, context: BoundContext
) -> BoundedNetwork:
    network = tighten_inputs(network, context)
    return tightening(network, context) if tightening and len(network.open_disjuncts) else network


def tighten_inputs(network: BoundedNetwork, context: BoundContext) -> BoundedNetwork:
    """Return `network` with a box that contains every counterexample, but not every input."""
    encoding = encode_network(network, network.splittable)
    model = encoding.model
    program = LinearProgram(model)
    program.add([Cut(np.array([encoding.margin]), np.ones(1), _MAX_MARGIN)])

    def minimise_sum(inputs: Ints, sign: int) -> LpSolution:
        program.set_cost(sign * np.bincount(inputs, minlength=len(model.cost)).astype(float))
        return program.solve(context.budget)

    limits = np.full((2, network.size), np.nan)
    for side, (sign, bounds) in enumerate(((1, model.lower), (-1, model.upper))):
        pending = np.arange(network.input_count)
        while len(pending):
            if (solution := minimise_sum(pending, sign)).values is None:
                return network.select_disjuncts([]) if solution.bound > 0 else network
            if not (is_at_bound := np.abs(solution.values - bounds)[pending] < 1e-9).any():
                break
            pending = pending[~is_at_bound]
        for k in pending:
            bound = solution.bound if len(pending) == 1 else minimise_sum(np.array([k]), sign).bound
            limits[side, k] = sign * bound * encoding.scale[k]
    return network.intersect_bounds(*limits)
