"""Bounds on a whole network, one layer after another."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from verifier.arrays import Floats, Ints, Mask
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, bound_constraints, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.search_trees import collect_bounds
from verifier.network.graph import LINEAR, RELU
from verifier.proof.tree_log import TreeLog

_MANY_ROWS = 1000  # bounding this many repays reducing the layers before them


class BoundingMethod(Protocol):
    def __call__(
        self, network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
    ) -> BoundedNetwork:
        """Narrow the bounds of `rows`, which lie in the layer that ends at row `stop`."""


def list_both_sides(rows: Ints) -> tuple[Ints, Ints]:
    """The targets and signs of each row's lower bound and negated upper bound, in turn."""
    return np.repeat(rows, 2), np.tile([1, -1], len(rows))


@dataclass(frozen=True)
class Symbolic:
    """Back-substitution, then `steps` steps of slope optimisation."""

    steps: int = 0

    def __call__(
        self, network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
    ) -> BoundedNetwork:
        targets, signs = list_both_sides(rows)
        is_recording = context.recorder.is_recording(network)
        is_large = len(rows) >= _MANY_ROWS and not self.steps
        if is_large:
            network = bound_constraints(network, network.input_constraints, context)
            bounds = _bound_on_reduced_prefix(network, targets, signs, stop, context)
            if not is_recording:
                return network.restrict_rows(rows, bounds[::2], -bounds[1::2])
        # Only the proof needs the layout of a large network, so that is not charged as work.
        dual = DualBound(network, context, stop)
        indices = np.arange(len(targets))
        nodes = dual.allocate_nodes(len(targets)) if is_recording and self.steps else None
        if not is_large:
            problems = build_problems(targets, signs, child=indices if nodes else -1)
            bounds = dual.solve(problems, SolveOptions(self.steps), context.budget, nodes).bound
        log = TreeLog(dual.rows, targets, signs) if is_recording else None
        if log and nodes:
            log.add_multipliers(indices, *nodes.multipliers.read(indices))
        elif log:
            log.add_multipliers(indices, *dual.default_multipliers, np.zeros_like(indices))
        tightened = collect_bounds(dual.network, targets, signs, bounds, log)
        return tightened.apply(dual.network, context.recorder)


def _bound_on_reduced_prefix(
    network: BoundedNetwork, targets: Ints, signs: Ints, stop: int, context: BoundContext
) -> Floats:
    """Dead neurons are most of an unreduced network's weights, so they are removed first."""
    prefix = reduce_network(network.truncate(stop), context, keep_atoms=True, merge=False)
    problems = build_problems(targets + prefix.size - stop, signs)
    return DualBound(prefix, context).solve(problems, SolveOptions(0), context.budget).bound


def bound_layers(
    network: BoundedNetwork, method: BoundingMethod | None, context: BoundContext
) -> BoundedNetwork:
    """Narrow the atoms, and each neuron that is not known to be linear."""
    for layer in network.layers:
        network = bound_layer(network, layer, method, context)
    return network


def bound_layer(
    network: BoundedNetwork,
    layer: slice,
    method: BoundingMethod | None,
    context: BoundContext,
    is_required: Mask | bool = False,
    is_redundant: Mask | bool = False,
) -> BoundedNetwork:
    """`method` bounds the open rows and the required ones, unless they are redundant.

    With no `method`, only intervals are used.
    """
    network = propagate_intervals(network, context, layer)
    kind, lower, upper = network.kind[layer], network.lower[layer], network.upper[layer]
    if layer.stop == network.size:
        is_open = lower <= 0
    else:
        is_open = np.where(kind == RELU, (lower < 0) & (upper > 0), kind != LINEAR)
    rows = layer.start + np.flatnonzero((is_open | is_required) & np.logical_not(is_redundant))
    if method is None or not len(rows):
        return network
    # Neighbours in this order read much the same variables, and so share a kernel's work.
    rows = rows[np.argsort(network.system.forward.row_panels[rows], kind="stable")]
    return method(network, rows, layer.stop, context)
