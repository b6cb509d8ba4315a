"""Search trees over neurons, many of them advanced together on the dual bound."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints, Mask
from verifier.bounds.backends.protocol import Multipliers, SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.splits import convert_phases
from verifier.proof.recorder import ProofRecorder
from verifier.proof.steps import TreeStep
from verifier.proof.tree_log import TreeLog

_FREE = -1  # in place of a tree, for a node that is not in use
_BATCH_WORK, _NODE_WORK = 1.5e-4, 2e-7  # of the bookkeeping


@dataclass(frozen=True)
class SearchParameters:
    root_steps: int
    child_steps: int
    candidate_count: int = 1  # above 1, filtered strong branching tries this many splits
    trial_steps: int = 0
    goal: float = 0.0  # a leaf is closed once its bound is above this


class SavedLeaves(NamedTuple):
    """Leaves of earlier trees."""

    log_nodes: Ints
    trees: Ints
    phases: Array  # leaves x slots
    multipliers: Multipliers
    choices: Ints  # each leaf's row of `multipliers`


class SearchTreeBatch:
    """Tree k seeks to show that signs[k] * z[targets[k]] > 0. Only its open leaves are stored."""

    def __init__(
        self,
        dual: DualBound,
        targets: Ints,
        signs: Ints,
        capacity: int,
        parameters: SearchParameters,
        context: BoundContext,
        is_refutation: bool = False,
    ) -> None:
        """Call `initialise_roots` or `restore_trees` next.

        With `is_refutation`, an open tree is of no use, so only closed leaves are logged.
        """
        self.dual = dual
        self.targets = targets
        self.signs = signs
        self._parameters = parameters
        self._budget = context.budget
        self._is_refutation = is_refutation
        self.nodes = dual.allocate_nodes(capacity)
        self.tree = np.full(capacity, _FREE)
        self.bound = np.full(capacity, -np.inf)
        self.depth = np.zeros(capacity, np.int64)
        self.branches = np.full((capacity, parameters.candidate_count), -1)
        self._closed_bounds = np.full(
            len(targets), np.inf
        )  # the least over each tree's closed leaves
        self._used_count = 0
        is_recording = context.recorder.is_recording(dual.network)
        self.log = TreeLog(dual.rows, targets, signs) if is_recording else None
        self.log_node = np.arange(capacity)

    @property
    def capacity(self) -> int:
        return len(self.tree)

    @property
    def leaves(self) -> Ints:
        return np.flatnonzero(self.tree[: self._used_count] != _FREE)

    def get_phases(self, nodes: Ints) -> Array:
        """Nodes x ReLU slots."""
        return self.nodes.splits.get_phases(nodes, len(self.dual.rows))[:, : len(self.dual.relus)]

    def initialise_roots(self, phases: Array | None = None) -> None:
        """`phases` are what the roots assume, as trees x slots."""
        roots = self._allocate_nodes(len(self.targets))
        parents = np.full(len(roots), -1)
        if phases is not None and phases.any():
            self.nodes.splits.set_phases(roots, phases)
            self.nodes.multipliers.write(roots, self.dual.default_multipliers)
            parents = roots
        self._bound_nodes(roots, parents, roots, self._parameters.root_steps)
        self._log_multipliers(roots)

    def restore_trees(self, parents: Ints, slots: Ints, groups: Iterable[SavedLeaves]) -> None:
        """Bound the leaves of earlier trees. Only a refutation keeps those that stay open."""
        if self.log:
            self.log.add_splits(parents, slots)
        for log_nodes, trees, phases, (alpha, beta), choices in groups:
            nodes = self._allocate_nodes(len(log_nodes))
            self.log_node[nodes] = log_nodes
            self.bound[nodes] = -np.inf
            self.nodes.splits.set_phases(nodes, phases)
            self.nodes.multipliers.write(nodes, Multipliers(alpha[choices], beta[choices]))
            self._bound_nodes(trees, nodes, nodes, 0)
            if self._is_refutation:
                self._log_multipliers(nodes)
                open_nodes = nodes[self.tree[nodes] != _FREE]
                self.improve_leaves(open_nodes, 2 * self._parameters.child_steps)
                continue
            np.minimum.at(self._closed_bounds, trees, self.bound[nodes])
            self.remove_leaves(nodes)
            if self.log:
                used, choices = np.unique(choices, return_inverse=True)
                self.log.add_multipliers(log_nodes, alpha[used], beta[used], choices)

    def compute_tree_bounds(self) -> Floats:
        bounds = self._closed_bounds.copy()
        leaves = self.leaves
        np.minimum.at(bounds, self.tree[leaves], self.bound[leaves])
        return bounds

    def select_worst_leaves(self, counts: Ints) -> Ints:
        """Up to counts[k] leaves of tree k, the lowest first, that can still be split."""
        leaves = self.leaves
        leaves = leaves[self.branches[leaves, 0] >= 0]
        # One key sorts many times faster than two.
        leaves = leaves[np.argsort(4 * self.tree[leaves] + np.arctan(self.bound[leaves]))]
        trees = self.tree[leaves]
        stops = np.searchsorted(trees, np.arange(len(counts))) + counts
        return np.compress(np.arange(len(leaves)) < stops[trees], leaves)

    def improve_leaves(self, leaves: Ints, steps: int) -> None:
        if len(leaves):
            self._bound_nodes(self.tree[leaves], leaves, leaves, steps)
            self._log_multipliers(leaves)

    def find_minimisers(self, leaves: Ints) -> Floats:
        """Inputs near where each leaf's relaxation is least."""
        trees = self.tree[leaves]
        problems = build_problems(self.targets[trees], self.signs[trees], leaves)
        parameters = self._parameters
        steps = parameters.child_steps if self.depth[leaves].any() else parameters.root_steps
        options = SolveOptions(steps, value_count=self.dual.network.input_count)
        return self.dual.solve(problems, options, self._budget, self.nodes).values

    def remove_leaves(self, leaves: Ints | Mask) -> None:
        self.tree[leaves] = _FREE

    def split_leaves(self, leaves: Ints) -> tuple[Ints, Ints, Ints]:
        """Replace each leaf by its two children. Returns them, with the slot and phase of each."""
        chosen_slots = self._choose_slots(leaves)
        parents = np.repeat(leaves, 2)
        children = self._allocate_nodes(len(parents))
        self.bound[children] = self.bound[parents]
        self.depth[children] = self.depth[parents] + 1
        if self.log:
            self.log_node[children] = self.log.add_splits(self.log_node[leaves], chosen_slots)
        slots = np.repeat(chosen_slots, 2)
        phases = np.tile([1, -1], len(leaves))  # a ReLU's split point is 0
        steps = self._parameters.child_steps
        split = slots, *convert_phases(phases)
        self._bound_nodes(self.tree[parents], parents, children, steps, split)
        if steps:  # with none, a child has its root's multipliers
            self._log_multipliers(children)
        self.remove_leaves(leaves)
        return children, slots, phases

    def _allocate_nodes(self, count: int) -> Ints:
        nodes = np.flatnonzero(self.tree[: self._used_count + count] == _FREE)[:count]
        self._used_count = max(self._used_count, int(nodes.max(initial=-1)) + 1)
        return nodes

    def _log_multipliers(self, nodes: Ints) -> None:
        if self.log:
            nodes = nodes[self.tree[nodes] == _FREE] if self._is_refutation else nodes
            self.log.add_multipliers(self.log_node[nodes], *self.nodes.multipliers.read(nodes))

    def _choose_slots(self, leaves: Ints) -> Ints:
        """For each leaf, the candidate whose children rise most in a short trial."""
        candidates = self.branches[leaves]
        if candidates.shape[1] == 1:
            return np.asarray(candidates[:, 0])
        candidates = np.where(candidates < 0, candidates[:, :1], candidates)
        parents = np.repeat(leaves, 2 * candidates.shape[1])
        trees = self.tree[parents]
        split = np.repeat(candidates, 2), *convert_phases(np.tile([1, -1], candidates.size))
        trials = build_problems(self.targets[trees], self.signs[trees], parents, split=split)
        options = SolveOptions(self._parameters.trial_steps)
        bounds = self.dual.solve(trials, options, self._budget, self.nodes).bound
        scores = np.minimum(bounds, 0).reshape(*candidates.shape, 2).sum(axis=2)
        return np.asarray(candidates[np.arange(len(leaves)), scores.argmax(axis=1)])

    def _bound_nodes(
        self,
        trees: Ints,
        parents: Ints,
        children: Ints,
        steps: int,
        split: tuple[Ints, Floats, Floats] | None = None,
    ) -> None:
        problems = build_problems(self.targets[trees], self.signs[trees], parents, children, split)
        goal = self._parameters.goal
        options = SolveOptions(steps, goal, self._parameters.candidate_count)
        solution = self.dual.solve(problems, options, self._budget, self.nodes)
        bounds = np.maximum(self.bound[children], solution.bound)
        is_closed = bounds > goal
        np.minimum.at(self._closed_bounds, trees[is_closed], bounds[is_closed])
        self.bound[children] = bounds
        self.branches[children] = solution.branches
        self.tree[children] = np.where(is_closed, _FREE, trees)
        if self.log:
            self.log.add_bounds(self.log_node[children], bounds)
        self._budget.charge(_BATCH_WORK + _NODE_WORK * (len(children) + self._used_count / 16))


class TightenedBounds(NamedTuple):
    """signs * z[targets] >= bounds"""

    targets: Ints
    signs: Ints
    bounds: Floats
    step: TreeStep | None  # that proves those which are new, if they are recorded

    def apply(self, network: BoundedNetwork, recorder: ProofRecorder) -> BoundedNetwork:
        limits = np.full((2, network.size), np.nan)
        limits[np.where(self.signs > 0, 0, 1), self.targets] = self.signs * self.bounds
        result = network.intersect_bounds(*limits)
        if self.step and len(self.step.targets):
            recorder.record_step(network, result, self.step)
        elif self.step:
            recorder.set_node(result, recorder.get_node(network))  # no bound is new
        return result


def collect_bounds(
    network: BoundedNetwork, targets: Ints, signs: Ints, bounds: Floats, log: TreeLog | None
) -> TightenedBounds:
    if not log:
        return TightenedBounds(targets, signs, bounds, None)
    known = np.where(signs > 0, network.lower[targets], -network.upper[targets])
    improved = np.flatnonzero(bounds > known)
    return TightenedBounds(targets, signs, bounds, log.build_step(improved, bounds[improved])[0])


def bound_by_branching(
    dual: DualBound,
    targets: Ints,
    signs: Ints,
    quotas: Ints,
    parameters: SearchParameters,
    context: BoundContext,
) -> TightenedBounds:
    """Each tree's bound after its quota of splits. It stops once its neuron's sign is known."""
    capacity = int((2 * quotas + 1).sum()) + 1
    trees = SearchTreeBatch(dual, targets, signs, capacity, parameters, context)
    trees.initialise_roots()
    split_counts = np.zeros_like(quotas)
    is_open = np.ones(dual.network.size, bool)
    while True:
        bounds = trees.compute_tree_bounds()
        is_open[targets[bounds > parameters.goal]] = False
        counts = np.where(
            is_open[targets], np.minimum(1 + split_counts // 6, quotas - split_counts), 0
        )
        leaves = trees.select_worst_leaves(counts)
        if not len(leaves):
            return collect_bounds(dual.network, targets, signs, bounds, trees.log)
        trees.split_leaves(leaves)
        split_counts += counts
