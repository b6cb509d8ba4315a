"""The splits that define the nodes of search trees: for each, a list of (slot, lower, upper)."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.numerics.jit import kernel

_INITIAL_WIDTH = 8


class SplitTable(NamedTuple):
    """Node n holds lower[n, k] <= z <= upper[n, k] at slots[n, k], for each k < counts[n]."""

    counts: Array
    slots: Array
    lower: Array  # float32, rounded outward; infinite on a side that the split leaves
    upper: Array


class NodeSplits:
    """A table that grows wider as its nodes get deeper."""

    def __init__(self, capacity: int) -> None:
        self.table = _allocate_table(np.zeros(capacity, np.int32), _INITIAL_WIDTH)

    def clear(self, nodes: Ints) -> None:
        self.table.counts[nodes] = 0

    def add(self, nodes: Ints, slots: Ints, lower: Floats, upper: Floats) -> None:
        """Append one split for each entry. A node may occur several times."""
        if len(nodes):
            _, counts = np.unique(nodes, return_counts=True)
            self._reserve(int(self.table.counts[nodes].max() + counts.max()))
            nodes = nodes.astype(np.int64)
            lower, upper = round_outward(lower, upper)
            _copy_and_append(self.table, nodes, nodes, slots.astype(np.int64), lower, upper)

    def derive(
        self, parents: Ints, children: Ints, slots: Ints, lower: Array, upper: Array
    ) -> None:
        """Give each child its parent's splits and one more. -1 is no parent, or no new split."""
        self._reserve(int(self.table.counts[parents].max(initial=0)) + 1)
        _copy_and_append(self.table, parents, children, slots, lower, upper)

    def add_phases(self, nodes: Ints, slots: Ints, phases: Ints) -> None:
        """Append splits at 0: z >= 0 where the phase is 1, and z <= 0 where it is -1."""
        self.add(nodes, slots, *convert_phases(phases))

    def set_phases(self, nodes: Ints, phases: Ints) -> None:
        """Replace all the splits of `nodes` by a table of nodes x slots, with 0 for no split."""
        rows, slots = np.nonzero(phases)
        self.clear(nodes)
        self.add_phases(nodes[rows], slots, phases[rows, slots])

    def get_phases(self, nodes: Ints, slot_count: int) -> Array:
        """Nodes x slots: 1 where the splits imply z >= 0, -1 where z <= 0, and otherwise 0."""
        counts, slots, lower, upper = self.table
        rows, columns = np.nonzero(np.arange(slots.shape[1]) < counts[nodes, None])
        entries = nodes[rows], columns
        phases = np.zeros((len(nodes), slot_count), np.int8)
        for phase, is_implied in ((1, lower[entries] >= 0), (-1, upper[entries] <= 0)):
            phases[rows[is_implied], slots[entries][is_implied]] = phase
        return phases

    def _reserve(self, width: int) -> None:
        old = self.table
        if width > old.slots.shape[1]:
            self.table = _allocate_table(old.counts, 3 * width // 2)
            used = np.flatnonzero(old.counts)
            for source, target in zip(old[1:], self.table[1:], strict=True):
                target[used, : source.shape[1]] = source[used]


def convert_phases(phases: Ints) -> tuple[Array, Array]:
    """The lower and upper limits of splits at 0."""
    zero, infinity = np.float32(0), np.float32(np.inf)
    return np.where(phases > 0, zero, -infinity), np.where(phases < 0, zero, infinity)


def round_outward(lower: Floats, upper: Floats) -> tuple[Array, Array]:
    low = np.asarray(lower, np.float32)
    high = np.asarray(upper, np.float32)
    low = np.where(low > lower, np.nextafter(low, np.float32(-np.inf)), low)
    high = np.where(high < upper, np.nextafter(high, np.float32(np.inf)), high)
    return low, high


def _allocate_table(counts: Array, width: int) -> SplitTable:
    shape = len(counts), width
    limits = np.empty((2, *shape), np.float32)
    return SplitTable(counts, np.empty(shape, np.int32), *limits)


@kernel
def _copy_and_append(
    table: SplitTable, parents: Array, children: Array, slots: Array, lower: Array, upper: Array
) -> None:
    for k in range(len(children)):
        parent = parents[k]
        child = children[k]
        count = table.counts[parent] if parent >= 0 else 0
        if child != parent:
            for entry in range(count):
                table.slots[child, entry] = table.slots[parent, entry]
                table.lower[child, entry] = table.lower[parent, entry]
                table.upper[child, entry] = table.upper[parent, entry]
        table.counts[child] = count
        if slots[k] >= 0:
            table.slots[child, count] = slots[k]
            table.lower[child, count] = lower[k]
            table.upper[child, count] = upper[k]
            table.counts[child] = count + 1
