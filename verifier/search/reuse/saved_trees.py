"""Adapts the trees of an earlier search to a network whose weights have changed."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Ints
from verifier.bounds.backends.protocol import Multipliers
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound
from verifier.bounds.search_trees import SavedLeaves, SearchParameters, SearchTreeBatch
from verifier.checker.trees import (
    DEFERRED_TO_SUBGOAL,
    Trees,
    iterate_leaf_multipliers,
    read_trees,
    write_node_phases,
)
from verifier.numerics.jit import kernel
from verifier.proof.steps import StoredStep

_BATCH_LEAVES = 2048


class VariableMapping(NamedTuple):
    """Each array has one entry for each variable of the earlier network."""

    new_index: Ints  # its index in the current network, or -1
    phase: Ints  # 1 or -1 if it is stably active or inactive in the current network, else 0


class SavedTrees:
    """The trees of `step`, without those whose target is gone, and without infeasible branches."""

    def __init__(self, step: StoredStep, mapping: VariableMapping, dual: DualBound) -> None:
        self._step = step
        self.dual = dual
        old = read_trees(step, 0, len(mapping.new_index))
        slot_variables = mapping.new_index[old.slots]
        self._new_slots = np.where(slot_variables >= 0, dual.slot[slot_variables], -1)
        roots = np.flatnonzero(mapping.new_index[old.targets] >= dual.network.input_count)
        # If a split's ReLU is no longer unstable, one child replaces the node.
        is_splittable = (self._new_slots >= 0) & (self._new_slots < len(dual.relus))
        splits = np.where(is_splittable, self._new_slots, -1)[old.splits]
        sides = np.where(mapping.phase[old.slots][old.splits] < 0, 1, 0)
        parents, splits, old_nodes = _prune_trees(
            roots, len(old.targets), old.parents, splits, sides
        )
        self.targets = mapping.new_index[old.targets[roots]]
        self.signs = old.signs[roots]
        choices = old.choices[old_nodes]
        self._trees = Trees(
            dual.rows, self.targets, self.signs, old.claims, parents, splits, choices
        )

    @property
    def leaf_count(self) -> int:
        return len(self._trees.targets) + len(self._trees.parents)

    def restore_trees(
        self,
        free_count: int,
        parameters: SearchParameters,
        context: BoundContext,
        assumed_phases: Array | None = None,
    ) -> SearchTreeBatch:
        """Bound each leaf with its saved multipliers, and leave `free_count` nodes for splitting.

        If `free_count` is 0, only the trees' bounds are kept, and not their open leaves.
        """
        is_refutation = free_count > 0
        kept_count = self.leaf_count if is_refutation else 0
        capacity = min(self.leaf_count, _BATCH_LEAVES) + free_count + kept_count
        trees = SearchTreeBatch(
            self.dual, self.targets, self.signs, capacity, parameters, context, is_refutation
        )
        if assumed_phases is None:
            assumed_phases = np.zeros((1, len(self.dual.rows)), np.int8)
        trees.restore_trees(
            self._trees.parents, self._trees.splits, self._iterate_leaves(assumed_phases)
        )
        return trees

    def _iterate_leaves(self, assumed_phases: Array) -> Iterator[SavedLeaves]:
        trees = self._trees
        defaults = self.dual.default_multipliers
        old_slots = np.full(len(self.dual.rows), -1)  # for each current slot
        old_slots[self._new_slots[self._new_slots >= 0]] = np.flatnonzero(self._new_slots >= 0)
        is_new = old_slots < 0
        all_leaves = trees.list_leaves()
        deferred = all_leaves[trees.choices[all_leaves] == DEFERRED_TO_SUBGOAL]
        deferred_group = deferred, np.zeros_like(deferred), np.empty((1, 0)), np.empty((1, 0))
        saved_groups = iterate_leaf_multipliers(self._step, trees._replace(slots=self._new_slots))
        for leaves, choices, saved_alpha, saved_beta in chain([deferred_group], saved_groups):
            if saved_alpha.size:
                alpha = saved_alpha.take(old_slots, axis=1) / np.float32(255)
                alpha[:, is_new] = defaults.alpha[:, is_new]
                beta = saved_beta.astype(np.float32).take(old_slots, axis=1)
                beta[:, is_new] = 0
            else:  # an LP's duals do not convert to alpha and beta
                alpha = np.repeat(defaults.alpha, len(saved_beta), axis=0)
                beta = np.repeat(defaults.beta, len(saved_beta), axis=0)
            for first in range(0, len(leaves), _BATCH_LEAVES):
                batch = slice(first, first + _BATCH_LEAVES)
                nodes = leaves[batch]
                phases = np.repeat(assumed_phases, len(nodes), axis=0)
                roots = _write_phases(trees, nodes, phases)
                yield SavedLeaves(nodes, roots, phases, Multipliers(alpha, beta), choices[batch])


@kernel
def _prune_trees(
    roots: Array, root_count: int, parents: Array, splits: Array, sides: Array
) -> tuple[Array, Array, Array]:
    """Keep the trees of `roots`, and replace each split of slot -1 by its child in `sides`.

    Return the parent and the slot of each remaining split, and the old index of each node.
    """
    new_nodes = np.full(root_count + 2 * len(parents), -1)
    old_nodes = np.empty(len(new_nodes), np.int64)
    new_parents = np.empty(len(parents), np.int64)
    new_splits = np.empty(len(parents), np.int64)
    for new_root, old_root in enumerate(roots):
        new_nodes[old_root] = new_root
        old_nodes[new_root] = old_root
    split_count = 0
    for split, parent in enumerate(parents):
        if new_nodes[parent] < 0:
            continue
        first_child = root_count + 2 * split
        if splits[split] < 0:
            new_nodes[first_child + sides[split]] = new_nodes[parent]
            old_nodes[new_nodes[parent]] = first_child + sides[split]
            continue
        new_parents[split_count] = new_nodes[parent]
        new_splits[split_count] = splits[split]
        for side in range(2):
            new_child = len(roots) + 2 * split_count + side
            new_nodes[first_child + side] = new_child
            old_nodes[new_child] = first_child + side
        split_count += 1
    node_count = len(roots) + 2 * split_count
    return new_parents[:split_count].copy(), new_splits[:split_count].copy(), old_nodes[:node_count]


@kernel
def _write_phases(trees: Trees, nodes: Array, phases: Array) -> Array:
    """Write the splits above `nodes` to `phases`, which is nodes x slots. Return their roots."""
    roots = np.empty(len(nodes), np.int64)
    for k, node in enumerate(nodes):
        roots[k] = write_node_phases(trees, node, phases.T, k)
    return roots


def warm_up_saved_trees() -> None:
    empty = np.empty(0, np.int64)
    _prune_trees(empty, 0, empty, empty, empty)
    trees = Trees(empty, empty, empty, np.empty(0), empty, empty, empty)
    _write_phases(trees, empty, np.empty((2, 2), np.int8))
