"""Branch and bound on ReLUs, a batch of leaves at a time."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from verifier.arrays import Ints
from verifier.attack.descent import StepSchedule
from verifier.attack.search import Attack
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.search_trees import SearchParameters, SearchTreeBatch
from verifier.dependency.graph import Dependencies
from verifier.encodings.bigm import encode_network
from verifier.encodings.rows import RowSource
from verifier.search.branching.leaves import DualLeaves
from verifier.search.branching.rule import choose_target_atoms, rank_splits
from verifier.search.context import SearchContext
from verifier.search.milp.lp_tree import refute_by_lp_tree
from verifier.search.neuron_split.cut_selection import add_cuts
from verifier.search.registry import list_row_sources, load_branching_rule
from verifier.search.reuse.saved_trees import SavedTrees

# Each batch scans all the nodes, so only a larger batch can afford more of them.
_MAX_NODES, _MAX_NODES_BATCH_SIZE = 200_000, 1024
_MIN_HEAVY_OPERATIONS = 5e4  # in a smaller network, steps cost less than keeping the tree
_LEAVES_PER_ATTACK = 1000
_ROOT_STEPS, _CHILD_STEPS, _STALLED_STEPS = 30, 3, 20
_STALLED_SHARE = 0.96  # of the parent's gap
_BATCH_WORK = 2e-4


class _Progress(NamedTuple):
    work: float
    bound: float  # the worst
    leaf_count: int


class ReluSplitSearch:
    """One tree for each disjunct. It bounds the most promising atom, and assumes the others."""

    stage = "relu-split"

    def __init__(
        self,
        network: BoundedNetwork,
        context: SearchContext,
        dependencies: Dependencies | None = None,
        extra_cuts: Mapping[str, RowSource] | None = None,
        saved: SavedTrees | None = None,
    ) -> None:
        """Cuts suit one disjunct, so they are added only where there is just one."""
        if dependencies:  # a certificate has no step for them
            context = context.without_recording()
        self.network = network
        self._context = context
        self._dependencies = dependencies
        self._attack = Attack(network, context.rng, context.backend, context.ball)
        self._pending_attacks = 1.0
        self._rule = load_branching_rule(context)
        self._progress: list[_Progress] = []
        self._is_recorded = np.zeros(len(network.labels), bool)
        self.work = 0.0
        self.has_used_lp = False  # at some leaf that had no ReLU left to split
        with context.measure_stage(self.stage):
            self._trees = self._initialise_trees(extra_cuts or {}, saved)
            self._record_refutations()
            self._attack_leaves(self._trees.leaves)

    def _initialise_trees(
        self, extra_cuts: Mapping[str, RowSource], saved: SavedTrees | None
    ) -> SearchTreeBatch:
        network, context = self.network, self._context
        targets = saved.targets if saved else choose_target_atoms(network)
        sources = list_row_sources(context, self._dependencies) | dict(extra_cuts)
        sources = sources if len(targets) == 1 else {}
        dual = saved.dual if saved else add_cuts(network, targets[0], sources, context)
        assumed_phases = np.zeros((len(targets), len(dual.rows)), np.int8)
        for disjunct, target in enumerate(targets):
            atoms = network.get_atoms(disjunct)
            assumed_phases[disjunct, dual.slot[atoms[atoms != target]]] = -1
        batch_size = dual.solver.get_batch_limits(1).max_leaves
        max_nodes = _MAX_NODES * max(batch_size // _MAX_NODES_BATCH_SIZE, 1)
        capacity = min(dual.solver.max_store_bytes // dual.node_bytes, max_nodes)
        capacity = max(capacity, len(targets) + 4 * batch_size)
        steps = _CHILD_STEPS if dual.pass_operations > _MIN_HEAVY_OPERATIONS else 2 * _CHILD_STEPS
        parameters = SearchParameters(_ROOT_STEPS, steps, context.settings.split_candidates)
        if saved:
            return saved.restore_trees(capacity, parameters, context, assumed_phases)
        signs = np.ones_like(targets)
        trees = SearchTreeBatch(dual, targets, signs, capacity, parameters, context, True)
        trees.initialise_roots(assumed_phases)
        return trees

    @property
    def refuted_labels(self) -> Ints:
        return np.delete(self.network.labels, self._trees.tree[self._trees.leaves])

    @property
    def leaf_count(self) -> int:
        return len(self._trees.leaves)

    def estimate_remaining_work(self) -> float:
        """The worst bound rises by a like amount each time that the tree doubles."""
        if len(self._progress) < 2:
            return 0.0
        latest = self._progress[-1]
        if latest.leaf_count < 0.8 * self._progress[-2].leaf_count:
            return 0.0
        earlier = self._progress[max(bisect_right(self._progress, (latest.work / 3,)) - 1, 0)]
        periods = min(-latest.bound / max(latest.bound - earlier.bound, 1e-300), 30)
        return latest.work * (math.pow(latest.work / earlier.work, periods) - 1)

    def run(self, work_limit: float) -> Ints:
        trees, budget = self._trees, self._context.budget
        start = budget.work
        budget.charge(_BATCH_WORK)
        while len(leaves := self._select_leaves()):
            # With no memory for children, a leaf is treated as if it had nothing left to split.
            has_no_memory = trees.capacity - self.leaf_count < 2 * len(leaves)
            is_terminal = (trees.branches[leaves, 0] < 0) | has_no_memory
            if is_terminal.any():
                trees.improve_leaves(leaves[is_terminal], _ROOT_STEPS)
                if len(open_leaves := np.intersect1d(leaves[is_terminal], trees.leaves)):
                    self._refute_by_lp(open_leaves[0])
            if not is_terminal.all():
                children = self._split_leaves(leaves[~is_terminal])
                self._pending_attacks += len(leaves) / _LEAVES_PER_ATTACK / budget.cores()
                self._attack_leaves(children)
            budget.charge(_BATCH_WORK)
            if budget.work - start > work_limit:
                break
        self._record_refutations()
        self.work += budget.work - start
        bound = float(trees.bound[trees.leaves].min(initial=np.inf))
        self._progress.append(_Progress(self.work, bound, self.leaf_count))
        return self.refuted_labels

    def _record_refutations(self) -> None:
        if log := self._trees.log:
            is_refuted = np.isin(self.network.labels, self.refuted_labels)
            for tree in np.flatnonzero(is_refuted & ~self._is_recorded).tolist():
                network = self._trees.dual.network.select_disjuncts([tree])
                self._context.recorder.record_refutation(network, *log.build_refutation_step(tree))
            self._is_recorded = is_refuted

    def _select_leaves(self) -> Ints:
        """The worst. As memory fills, the deepest, and fewer, which lets the tree shrink again."""
        trees = self._trees
        leaves = trees.leaves
        limits = trees.dual.solver.get_batch_limits(self._context.budget.cores())
        free_count = trees.capacity - len(leaves)
        reserved_count = min(2 * len(trees.dual.relus), trees.capacity // 8)  # for one deep path
        # Splitting only the worst few keeps the worst bound a true measure of progress.
        count = min(limits.max_leaves, limits.min_leaves + len(leaves) // 4)
        count = max(min(count, (free_count - reserved_count) // 16), 1)
        if len(leaves) <= count:
            return leaves
        keys = -trees.depth[leaves] if free_count < trees.capacity // 4 else trees.bound[leaves]
        return leaves[np.argpartition(keys, count)[:count]]

    def _split_leaves(self, leaves: Ints) -> Ints:
        """Return the children."""
        trees, context = self._trees, self._context
        if self._rule:
            view = DualLeaves(trees, leaves, context)
            ranked = rank_splits(self._rule, view, context.settings.split_candidates)
            trees.branches[leaves] = np.where(ranked[:, :1] >= 0, ranked, trees.branches[leaves])
        parent_bounds = np.repeat(trees.bound[leaves], 2)
        children, slots, phases = trees.split_leaves(leaves)
        # A child that has hardly passed its parent has poor multipliers. They choose poor splits,
        # so its whole subtree would stay at that bound.
        is_stalled = trees.bound[children] <= _STALLED_SHARE * parent_bounds
        trees.improve_leaves(children[is_stalled], _STALLED_STEPS)
        if self._dependencies:
            self._propagate_dependencies(self._dependencies, children, slots, phases)
        context.add_counts(phase_splits=len(leaves))
        return children

    def _propagate_dependencies(
        self, dependencies: Dependencies, children: Ints, slots: Ints, phases: Ints
    ) -> None:
        """Give new leaves the phases that their split implies, and drop those that contradict."""
        trees = self._trees
        relu_slots = trees.dual.slot[self.network.unstable]
        literals = 2 * np.searchsorted(relu_slots, slots) + np.where(phases > 0, 1, 0)
        indices, implied = dependencies.list_implications(literals)
        if not len(implied):
            return
        implied_slots = relu_slots[implied // 2]
        implied_phases = np.where(implied % 2, 1, -1)
        current = trees.get_phases(children)[indices, implied_slots]
        trees.remove_leaves(children[indices[current == -implied_phases]])
        is_new = current == 0
        nodes = children[indices[is_new]]
        trees.nodes.splits.add_phases(nodes, implied_slots[is_new], implied_phases[is_new])
        self._context.add_counts(dependency_propagations=(current != implied_phases).sum())

    def _refute_by_lp(self, leaf: int) -> None:
        trees, dual = self._trees, self._trees.dual
        network = dual.network.with_phases(dual.relus, trees.get_phases(np.array([leaf]))[0])
        network = network.select_disjuncts([int(trees.tree[leaf])])
        subgoals = self._context.recorder.start_subgoals(dual.network, [network])
        if len(network.open_disjuncts):
            refute_by_lp_tree(encode_network(network, dual.relus), self._context)
        if trees.log:
            trees.log.subgoals[int(trees.log_node[leaf])] = subgoals[0]
        trees.remove_leaves(np.array([leaf]))
        self.has_used_lp = True

    def _attack_leaves(self, nodes: Ints) -> None:
        """Descend from the minimisers of some of `nodes`, if an attack is due."""
        trees, context = self._trees, self._context
        if self._pending_attacks < 1 or not len(nodes := np.intersect1d(nodes, trees.leaves)):
            return
        self._pending_attacks = 0.0
        chosen = context.rng.permutation(nodes)[: 16 * context.budget.cores()]
        schedule = StepSchedule(20 if context.settings.attack else 0, 0.15, 0.01)
        starts = trees.find_minimisers(chosen)
        points = self._attack.improve_points(starts, trees.tree[chosen], schedule, context.budget)
        context.try_points(points, self.stage)
