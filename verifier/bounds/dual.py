"""Batches of dual bounds on one network, on any back end. backends/protocol.py has the formula."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from verifier.arrays import Floats, Ints
from verifier.bounds.backends.protocol import (
    DEAD,
    INPUT,
    MIN_RELATIVE_STEP,
    MIN_STEP,
    PASSING,
    UNSPLIT_SHARE,
    DualSolution,
    Multipliers,
    MultiplierStore,
    ProblemBatch,
    SlotLayout,
    SolveOptions,
)
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.splits import NodeSplits, round_outward
from verifier.budget import Budget
from verifier.network.graph import RELU

_MIN_RELU_STEP = 0.01  # beta must move even where the neuron's coefficient is 0
_UNSPLIT_SHARE = 0.6
_SPLIT_BYTES = 12 * 64  # of a node, at a typical depth


class Nodes(NamedTuple):
    """Storage for the nodes of search trees. A node's handle is its index."""

    splits: NodeSplits
    multipliers: MultiplierStore


def build_problems(
    target: Ints,
    sign: ArrayLike,
    parent: ArrayLike = -1,
    child: ArrayLike = -1,
    split: tuple[Ints, Floats, Floats] | None = None,
) -> ProblemBatch:
    """Each argument is broadcast to `target`. `split` is (slot, lower, upper)."""
    indices = np.empty((5, len(target)), np.int64)
    for row, values in zip(indices, (target, sign, parent, -1, child), strict=True):
        row[:] = values
    limits = np.zeros((2, len(target)), np.float32)
    if split:
        indices[3] = split[0]
        limits[:] = split[1:] if split[1].dtype == np.float32 else round_outward(*split[1:])
    target, signs, parents, slots, children = indices
    return ProblemBatch(target, signs, parents, slots, limits[0], limits[1], children)


def bound_constraints(
    network: BoundedNetwork, constraints: Ints, context: BoundContext
) -> BoundedNetwork:
    """The multipliers of input `constraints` need bounds on them, before their layer's turn."""
    if np.isfinite(network.lower[constraints]).all():
        return network
    return propagate_intervals(network, context, network.layers[-1])


class DualBound:
    """Bounds on the rows of a network before `stop`, by default all: linear rows and ReLUs."""

    def __init__(
        self,
        network: BoundedNetwork,
        context: BoundContext,
        stop: int | None = None,
        cut_multipliers: Floats | None = None,
        unsplit_share: float = _UNSPLIT_SHARE,
    ) -> None:
        """`cut_multipliers` are the likely multipliers of the last atoms, which are cuts.

        `unsplit_share` of a step goes to the betas of ReLUs that have not been split.
        """
        stop = network.size if stop is None else stop
        constraints = network.input_constraints
        self.network = network = bound_constraints(network, constraints, context)
        # A bound of exactly 0 is a split, whose constraint needs a slot for its multiplier.
        self.relus = network.splittable
        self.relus = self.relus[self.relus < stop]
        has_property = stop == network.size and len(network.labels)
        atoms = np.arange(network.first_atom, network.size) if has_property else constraints
        self.rows = np.r_[self.relus, atoms]
        is_dead = (network.kind == RELU) & (network.upper <= 0)
        self.slot = np.where(is_dead, DEAD, PASSING).astype(np.int32)
        self.slot[: network.input_count] = INPUT
        self.slot[self.rows] = np.arange(len(self.rows))
        is_enforced = (self.rows >= network.first_atom) & (network.upper[self.rows] <= 0)
        is_enforced[: len(self.relus)] = False
        is_enforced[self.slot[constraints]] = True
        step_sizes = self._compute_step_sizes(cut_multipliers, unsplit_share)
        layout = SlotLayout(
            network, stop, self.rows, len(self.relus), self.slot, is_enforced, step_sizes
        )
        self.solver = context.backend.prepare_solver(layout)
        self.pass_operations = layout.pass_operations

    def _compute_step_sizes(self, cut_multipliers: Floats | None, unsplit_share: float) -> Floats:
        network = self.network
        sizes = np.zeros((3, len(self.rows)), np.float32)
        sizes[MIN_RELATIVE_STEP] = np.where(self.rows < network.first_atom, _MIN_RELU_STEP, 1)
        is_split = (network.lower[self.rows] == 0) | (network.upper[self.rows] == 0)
        sizes[UNSPLIT_SHARE] = np.where(is_split, _UNSPLIT_SHARE, unsplit_share)
        if cut_multipliers is not None:
            cuts = slice(len(self.rows) - len(cut_multipliers), None)
            sizes[MIN_STEP, cuts] = cut_multipliers
            sizes[MIN_RELATIVE_STEP, cuts] = 0
        return sizes

    @property
    def node_bytes(self) -> int:
        return self.solver.node_bytes + _SPLIT_BYTES

    @property
    def default_multipliers(self) -> Multipliers:
        """One row: what a problem with no parent starts from."""
        lower, upper = round_outward(self.network.lower[self.rows], self.network.upper[self.rows])
        alpha = (upper > -lower).astype(np.float32)[None]
        return Multipliers(alpha, np.zeros_like(alpha))

    def allocate_nodes(self, count: int) -> Nodes:
        """Nodes with no splits. Their multipliers must be written before they are read."""
        return Nodes(NodeSplits(count), self.solver.allocate_multipliers(count))

    @cached_property
    def _no_nodes(self) -> Nodes:
        return self.allocate_nodes(1)

    def solve(
        self,
        problems: ProblemBatch,
        options: SolveOptions,
        budget: Budget,
        nodes: Nodes | None = None,
    ) -> DualSolution:
        """Bound `problems`. Each child gets its problem's splits and best multipliers."""
        splits, multipliers = nodes or self._no_nodes
        solution = self.solver.solve(problems, splits.table, multipliers, options, budget)
        if len(problems.child) and problems.child[0] >= 0:
            split = problems.slot, problems.lower, problems.upper
            splits.derive(problems.parent, problems.child, *split)
        return solution
