"""The contract between the search and an implementation of the batched dual bound.

Give each equation z = W v + b a multiplier mu, and let lam = W' mu be the coefficient that this
leaves on v. Then for any mu whatever, with L and U the bounds on z under a node's splits,

    objective >= sum of  mu b + min over z in [L, U] of (lam * activate(z) - mu z).

A back end chooses mu = slope * lam + beta. The slope is that of a ReLU's relaxation: alpha below
it, and the chord above it or where a split has fixed its phase. beta is the multiplier of the
bounds. It may search for alpha and beta in any precision, but each bound that it returns must allow
for the rows' errors and for all its own rounding, and must be that of the multipliers that it
saves. A certificate stores alpha as a multiple of 1 / 255 and beta as a bfloat16, so both must be
on those grids.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from verifier.arrays import Array, Floats, Ints, Mask
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.splits import SplitTable
from verifier.budget import Budget

if TYPE_CHECKING:
    from verifier.bounds.backends.gpu.backend import GpuBackend

INPUT, DEAD, PASSING = -1, -2, -3  # in place of a slot, for variables without multipliers
# The rows of `SlotLayout.step_sizes`: the least step on beta as a constant and as a share of the
# objective's range, and the share of a step that a slot takes while it is not split.
MIN_STEP, MIN_RELATIVE_STEP, UNSPLIT_SHARE = range(3)


@dataclass(frozen=True, eq=False)
class SlotLayout:
    """The variables that have an alpha and a beta. Each has a slot: ReLUs first, then atoms."""

    network: BoundedNetwork
    stop: int  # only rows before this, and atoms, are read
    rows: Ints  # the variable of each slot
    relu_count: int
    slot: Ints  # the slot of each variable
    is_enforced: Mask  # of each slot: an atom that is at most 0 in every problem
    step_sizes: Array

    @property
    def pass_operations(self) -> int:
        """The multiply-adds of one pass of one problem, with 20 for each row's own work."""
        return int(self.network.weights.indptr[self.stop]) + 20 * self.stop


class Multipliers(NamedTuple):
    """Nodes x slots, in float32."""

    alpha: Array
    beta: Array


class MultiplierStore(Protocol):
    """The multipliers of a fixed number of nodes, wherever the back end keeps them."""

    def read(self, nodes: Ints) -> Multipliers: ...

    def write(self, nodes: Ints, multipliers: Multipliers) -> None: ...


class ProblemBatch(NamedTuple):
    """Problems: the least value of sign * z[target]."""

    target: Array
    sign: Array
    parent: Array  # the node whose splits and multipliers it starts from, or -1 for the defaults
    slot: Array  # of one more split, or -1
    lower: Array  # that split's limits
    upper: Array
    child: Array  # the node that gets its best multipliers; -1 for all problems or for none


class SolveOptions(NamedTuple):
    steps: int
    goal: float = math.inf  # a problem may stop once its bound is above this
    branch_count: int = 0
    value_count: int = 0
    needs_coefficients: bool = False


class DualSolution(NamedTuple):
    bound: Floats
    branches: Array  # problems x branch_count: the best slots to split, by BaBSR's score, or -1
    values: Array  # problems x value_count: v of the first variables, averaged over the minimisers
    coefficients: Array  # problems x slots: lam, if it was asked for


def allocate_solution(count: int, slot_count: int, options: SolveOptions) -> DualSolution:
    """For `count` problems, with bounds of minus infinity."""
    return DualSolution(
        np.full(count, -np.inf),
        np.empty((count, options.branch_count), np.int64),
        np.zeros((count, options.value_count), np.float32),
        np.zeros((count, slot_count if options.needs_coefficients else 0), np.float32),
    )


class BatchLimits(NamedTuple):
    min_leaves: int  # splitting fewer at once takes no less time
    max_leaves: int  # splitting more at once takes no less time for each
    thread_count: int  # that should each grow their own trees


class DualSolver(Protocol):
    """For one SlotLayout. Several threads may solve at once, each with its own store."""

    node_bytes: int
    max_store_bytes: int  # for all the nodes of one search

    def get_batch_limits(self, cores: int) -> BatchLimits: ...

    def allocate_multipliers(self, node_count: int) -> MultiplierStore: ...

    def solve(
        self,
        problems: ProblemBatch,
        splits: SplitTable,
        store: MultiplierStore,
        options: SolveOptions,
        budget: Budget,
    ) -> DualSolution:
        """Charges `budget` for its work, and raises if that runs out."""


class BoundBackend(Protocol):
    def prepare_solver(self, layout: SlotLayout) -> DualSolver: ...

    def get_gpu(self) -> GpuBackend | None:
        """Itself if it runs on a GPU, which the attack may then share, and otherwise None."""
