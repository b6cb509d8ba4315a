"""Conflicts from the closed leaves of the search on ReLUs.

A leaf's multipliers show which of its phases the bound depends on. The others are dropped, and if
the bound still holds, the remaining phases are a conflict. It closes or constrains leaves anywhere
in the tree, as a backjump does in a depth-first search.
"""

from collections.abc import Mapping

import numpy as np

from verifier.arrays import Array, Ints
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.dual import Nodes, build_problems
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.dependency.conflicts import Conflicts
from verifier.dependency.graph import Dependencies
from verifier.encodings.rows import RowSource
from verifier.search.context import SearchContext
from verifier.search.neuron_split.engine import ReluSplitSearch

_ANALYSED_LEAVES, _STEPS, _ROUND_COUNT, _DROPPED_FRACTION = 16, 6, 2, 0.25
_MAX_CONFLICTS = 2000
_BATCH_WORK = 1e-3


class LearningSearch(ReluSplitSearch):
    """For one disjunct. Literals are indexed over the network's unstable ReLUs."""

    def __init__(
        self,
        network: BoundedNetwork,
        context: SearchContext,
        dependencies: Dependencies | None = None,
        extra_cuts: Mapping[str, RowSource] | None = None,
    ) -> None:
        # A certificate has no step for a learned clause.
        super().__init__(network, context.without_recording(), dependencies, extra_cuts)
        self._relus = network.unstable
        self._slots = self._trees.dual.slot[self._relus]
        self._conflicts = Conflicts.from_dependencies(
            dependencies or Dependencies.create_empty(len(self._relus))
        )

    def _split_leaves(self, leaves: Ints) -> Ints:
        self._context.budget.charge(_BATCH_WORK)
        if not len(leaves := self._prune_leaves(leaves)):
            return leaves
        children = super()._split_leaves(leaves)
        self._learn_conflicts(children)
        return children

    def _prune_leaves(self, leaves: Ints) -> Ints:
        """Run unit propagation on `leaves`, close those with a conflict, and return the others."""
        phases = self._trees.get_phases(leaves)[:, self._slots]
        implied, is_conflict = self._conflicts.propagate_phases(phases)
        rows, columns = np.nonzero((implied != phases) & ~is_conflict[:, None])
        self._context.add_counts(dependency_propagations=len(rows) + int(is_conflict.sum()))
        self._trees.nodes.splits.add_phases(
            leaves[rows], self._slots[columns], implied[rows, columns]
        )
        self._trees.remove_leaves(leaves[is_conflict])
        return np.asarray(leaves[~is_conflict])

    def _learn_conflicts(self, children: Ints) -> None:
        """Learn from the closed `children` with the highest bounds."""
        trees = self._trees
        closed = children[trees.bound[children] > 0]
        closed = closed[np.argsort(-trees.bound[closed])[:_ANALYSED_LEAVES]]
        if not len(closed):
            return
        nodes = trees.dual.allocate_nodes(len(closed))
        nodes.multipliers.write(np.arange(len(closed)), trees.nodes.multipliers.read(closed))
        phases = trees.nodes.splits.get_phases(closed, len(trees.dual.rows))
        conflicts = {}
        for _ in range(_ROUND_COUNT):
            for index in self._drop_phases(nodes, phases):
                relu_phases = phases[index, self._slots]
                relus = np.flatnonzero(relu_phases)
                literals = np.where(relu_phases[relus] > 0, 2 * relus + 1, 2 * relus)
                conflicts[index] = literals.tolist()
        if conflicts:
            learned = self._conflicts.with_conflicts(list(conflicts.values()))
            self._conflicts = learned.select_shortest(_MAX_CONFLICTS)
            self._context.add_counts(learned_clauses=len(conflicts))

    def _drop_phases(self, nodes: Nodes, phases: Array) -> Ints:
        """Clear the least significant `phases` in place. Return the nodes that stay closed."""
        dual = self._trees.dual
        slots = self._slots
        budget = self._context.budget
        indices = np.arange(len(phases))
        targets = np.repeat(self._trees.targets, len(indices))
        nodes.splits.set_phases(indices, phases)
        options = SolveOptions(0, needs_coefficients=True)
        lam = dual.solve(build_problems(targets, 1, indices), options, budget, nodes).coefficients
        multipliers = nodes.multipliers.read(indices)
        alpha, beta = multipliers
        relu_phases = phases[:, slots]
        heights = compute_relaxation_heights(dual.network, self._relus)
        losses = (np.abs(beta[:, slots]) + np.maximum(-lam[:, slots], 0)) * heights
        ranks = np.where(relu_phases, losses, np.inf).argsort(axis=1).argsort(axis=1)
        dropped_counts = np.ceil(_DROPPED_FRACTION * np.count_nonzero(relu_phases, axis=1))
        is_dropped = ranks < dropped_counts[:, None]
        alpha[:, slots] = np.where(is_dropped, relu_phases > 0, alpha[:, slots])
        beta[:, slots] = np.where(is_dropped, 0, beta[:, slots])
        phases[:, slots] = np.where(is_dropped, 0, relu_phases)
        nodes.splits.set_phases(indices, phases)
        nodes.multipliers.write(indices, multipliers)
        problems = build_problems(targets, 1, indices, child=indices)
        solution = dual.solve(problems, SolveOptions(_STEPS, goal=0.0), budget, nodes)
        return np.flatnonzero(solution.bound > 0)
