"""Error-based symbolic intervals (VeriNet), which are also the zonotope of minimum area.

Each unstable ReLU is slope * z + e, with slope = u / (u - l) and an error e in [0, height]. A
neuron is then one linear function of the inputs, plus a row of errors: its bounds add the negative
errors on one side and the positive ones on the other. The rows are multiplied out from the last
layer backwards on the dual bound's kernel, which gives the same result as a forward pass.
"""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, Nodes, build_problems
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.bounds.symbolic import list_both_sides


def bound_by_error_intervals(
    network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
) -> BoundedNetwork:
    dual = DualBound(network, context, stop)
    problems = build_problems(*list_both_sides(rows), parent=0)
    nodes = _allocate_parallel_nodes(dual, 1)
    bounds = dual.solve(problems, SolveOptions(0), context.budget, nodes).bound
    return network.restrict_rows(rows, bounds[::2], -bounds[1::2])


def compute_error_matrix(
    network: BoundedNetwork, rows: Ints, relus: Ints, phases: Ints, context: BoundContext
) -> Floats:
    """Return each ReLU's maximum effect on each row, as `rows` x `relus` like `phases`."""
    dual = DualBound(network, context)
    nodes = _allocate_parallel_nodes(dual, len(rows))
    has_slot = dual.slot[relus] >= 0
    indices, columns = np.nonzero(phases * has_slot)
    nodes.splits.add_phases(indices, dual.slot[relus[columns]], phases[indices, columns])
    problems = build_problems(rows, 1, parent=np.arange(len(rows)))
    solution = dual.solve(problems, SolveOptions(0, needs_coefficients=True), context.budget, nodes)
    errors = np.zeros(phases.shape)
    errors[:, has_slot] = solution.coefficients[:, dual.slot[relus[has_slot]]]
    return np.asarray(errors * compute_relaxation_heights(network, relus) * (phases == 0))


def _allocate_parallel_nodes(dual: DualBound, count: int) -> Nodes:
    """Return `count` nodes in which each ReLU's lower line has the slope of its chord."""
    multipliers = dual.default_multipliers
    lower, upper = dual.network.lower[dual.relus], dual.network.upper[dual.relus]
    multipliers.alpha[:, : len(upper)] = np.nan_to_num(upper / np.maximum(upper - lower, 1e-300))
    nodes = dual.allocate_nodes(count)
    nodes.multipliers.write(np.arange(count), multipliers)
    return nodes
