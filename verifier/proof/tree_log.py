"""Keeps the splits and multipliers of search trees, and builds the step that a bound needs."""

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.packing import pack, unpack
from verifier.proof.goals import Goal
from verifier.proof.steps import TreeStep

REFUTATION_CLAIM = 1e-100  # of a tree that only has to get above 0
_NO_MULTIPLIERS = -1
_BLOCK_BYTES = 2**22

type _MultiplierRows = dict[str, Array]


class TreeLog:
    """Node k < len(targets) is the root of tree k. Each split adds the next two nodes."""

    def __init__(self, slots: Ints, targets: Ints, signs: Ints) -> None:
        self._slots = slots
        self._targets = targets
        self._signs = signs
        self._node_count = len(targets)
        self._splits: list[tuple[Ints, Ints]] = []  # nodes, and slots
        self._bounds: list[tuple[Ints, Floats]] = []
        self._choices: list[tuple[Ints, Ints]] = []  # nodes, and their rows of multipliers
        self._row_count = 0
        self._blocks: list[bytes] = []
        self._unpacked_rows: list[_MultiplierRows] = []
        self._unpacked_bytes = 0
        self.subgoals: dict[int, Goal] = {}  # by the leaf that each one proves

    def add_splits(self, nodes: Ints, slots: Ints) -> Ints:
        """Return the children: for each node, z >= 0 and then z <= 0."""
        self._splits.append((nodes, slots))
        self._node_count += 2 * len(nodes)
        return np.arange(self._node_count - 2 * len(nodes), self._node_count)

    def add_bounds(self, nodes: Ints, bounds: Floats) -> None:
        """A child's bound must be at least its parent's."""
        self._bounds.append((nodes, bounds))

    def add_multipliers(
        self, nodes: Ints, alpha: Array | None, beta: Array, choices: Ints | None = None
    ) -> None:
        """Store a back end's `alpha` in one byte and `beta` in two, or an LP's `beta` in full.

        `choices` gives each node its row, where some nodes share one.
        """
        rows = {"beta": beta}
        if alpha is not None:
            high_bits = (beta.view(np.uint32) >> 16).astype(np.uint16)
            rows = {"alpha": np.rint(alpha * 255).astype(np.uint8), "beta": high_bits}
        choices = np.arange(len(nodes)) if choices is None else choices
        self._choices.append((nodes, self._row_count + choices))
        self._row_count += len(beta)
        self._unpacked_rows.append(rows)
        self._unpacked_bytes += beta.nbytes
        if self._unpacked_bytes > _BLOCK_BYTES:
            self._blocks.append(pack(_concatenate_rows(self._unpacked_rows)))
            self._unpacked_rows = []
            self._unpacked_bytes = 0

    def build_refutation_step(self, tree_index: int) -> tuple[TreeStep, list[Goal]]:
        return self.build_step(np.array([tree_index]), np.array([REFUTATION_CLAIM]))

    def build_step(self, trees: Ints, claims: Floats) -> tuple[TreeStep, list[Goal]]:
        """The `trees` as deep as their `claims` need them, and the subgoals of their leaves.

        A node with no multipliers uses its root's.
        """
        root_count = len(self._targets)
        tree_claims = np.full(root_count, -np.inf)
        tree_claims[trees] = claims
        node_bounds = np.full(self._node_count, -np.inf)
        for nodes, bounds in self._bounds:
            node_bounds[nodes] = bounds
        parents, slots = np.concatenate([np.empty((2, 0), int), *self._splits], axis=1)
        # Pointer jumping: each node points to its parent, and in the end to its root.
        roots = np.r_[:root_count, np.repeat(parents, 2)]
        while (roots >= root_count).any():
            roots = roots[roots]
        kept = np.flatnonzero(node_bounds[parents] < tree_claims[roots[parents]])
        nodes = np.r_[trees, (root_count + 2 * kept[:, None] + [0, 1]).ravel()]
        new_indices = np.full(self._node_count, -1)
        new_indices[nodes] = np.arange(len(nodes))
        choices = np.full(self._node_count, _NO_MULTIPLIERS)
        for owners, rows in self._choices:
            choices[owners] = rows
        choices = np.where(choices >= 0, choices, choices[roots])
        choices[np.array([*self.subgoals, *parents[kept]], int)] = _NO_MULTIPLIERS
        used_rows, choices = np.unique(np.r_[_NO_MULTIPLIERS, choices[nodes]], return_inverse=True)
        step = TreeStep(
            slots=self._slots.astype(np.int32),
            targets=self._targets[trees].astype(np.int32),
            signs=self._signs[trees].astype(np.int32),
            claims=claims,
            parents=new_indices[parents[kept]].astype(np.int32),
            splits=slots[kept].astype(np.int32),
            choices=(choices[1:] - 1).astype(np.int32),
            multipliers=self._pack_rows(used_rows[1:]),
        )
        leaves = [leaf for leaf in sorted(self.subgoals) if new_indices[leaf] >= 0]
        return step, [self.subgoals[leaf] for leaf in leaves]

    def _pack_rows(self, used_rows: Ints) -> list[bytes]:
        result = []
        start = 0
        blocks: list[bytes | None] = (
            [*self._blocks, None] if self._unpacked_rows else [*self._blocks]
        )
        for block in blocks:
            rows = unpack(block) if block else _concatenate_rows(self._unpacked_rows)
            stop = start + len(rows["beta"])
            selected = used_rows[(used_rows >= start) & (used_rows < stop)] - start
            if block and len(selected) == stop - start:
                result.append(block)
            elif len(selected):
                result.append(pack({name: values[selected] for name, values in rows.items()}))
            start = stop
        return result


def _concatenate_rows(groups: list[_MultiplierRows]) -> _MultiplierRows:
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}
