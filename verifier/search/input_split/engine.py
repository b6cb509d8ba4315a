"""Input splitting: a queue of boxes, worst first, each given to the compiled kernel for a while."""

from dataclasses import dataclass, field

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.budget import Budget
from verifier.proof.goals import ProofNode
from verifier.proof.recorder import ProofRecorder, Purpose
from verifier.proof.steps import SplitStep
from verifier.search.context import NumericalTie, SearchContext
from verifier.search.input_split.bisection import bisect_into_subgoals
from verifier.search.input_split.box_log import build_box_step
from verifier.search.input_split.kernel import CANDIDATE, STALLED
from verifier.search.input_split.work_queue import WorkQueue
from verifier.search.input_split.workspace import InputSplitWorkspace
from verifier.search.milp.engine import refute_by_milp

_MAX_DENSE_NEURONS = 700  # larger networks are split on the sparse form until they are this small
_MAX_TIES = 16
# Short visits keep to the worst boxes. Long ones restart from the whole network less often.
_FIRST_VISIT_BOXES, _MIN_VISIT_BOXES = 64, 16
_MIN_VISIT_WORK, _MAX_VISIT_WORK = 0.03, 0.2
_VISIT_WORK, _OPEN_BOX_WORK = 5e-5, 5e-6


@dataclass(order=True)
class _Box:
    bound: float
    share: float  # of the whole search, if every split were even
    limits: Floats = field(compare=False)
    network: BoundedNetwork = field(compare=False)  # on a box around this one
    proof_node: ProofNode | None = field(compare=False)

    @classmethod
    def wrap_network(
        cls, network: BoundedNetwork, bound: float, share: float, recorder: ProofRecorder
    ) -> _Box:
        return cls(bound, share, np.array(network.box), network, recorder.get_node(network))

    def restrict_network(self, recorder: ProofRecorder) -> BoundedNetwork:
        network = self.network.restrict_box(self.limits)
        recorder.set_node(network, self.proof_node)
        return network


class InputSplitSearch:
    stage = "input-split"

    def __init__(self, network: BoundedNetwork, context: SearchContext) -> None:
        if context.recorder.purpose is Purpose.SAVED_SEARCH:
            context = context.without_recording()
        self._network = network
        self._context = context
        # Its proof is a subgoal until it is complete, since another engine may finish first.
        copy = network.restrict_box(np.array(network.box))
        self._subgoals = context.recorder.start_subgoals(network, [copy])
        self._queue = WorkQueue(_Box.wrap_network(copy, -np.inf, 1.0, context.recorder))
        self._visit_boxes = _FIRST_VISIT_BOXES
        self._workspaces: dict[int, InputSplitWorkspace] = {}  # by thread
        self._tie_count = 0

    @property
    def open_share(self) -> float:
        return self._queue.open_share

    def run(self, work_limit: float) -> Ints:
        budget = self._context.budget
        stop_work = budget.work + work_limit
        self._queue.process_items(self._expand_box, budget, lambda: budget.work < stop_work)
        if self._queue:
            return self._network.labels[:0]
        if self._tie_count:
            raise NumericalTie
        no_split = SplitStep(row=np.zeros(1, int), points=np.empty(0))
        self._context.recorder.record_refutation(self._network, no_split, self._subgoals)
        return self._network.labels

    def _expand_box(self, box: _Box, thread: int, budget: Budget) -> list[_Box]:
        context = self._context.with_budget(budget)
        if _is_small(box.network):
            return self._search_box(box, thread, context)
        return _reduce_or_bisect(box, context)

    def _search_box(self, box: _Box, thread: int, context: SearchContext) -> list[_Box]:
        """Run the kernel on `box` for one visit, and return the parts that stay open."""
        recorder = context.recorder
        workspace = self._workspaces.get(thread)
        if workspace is None or workspace.network is not box.network:
            workspace = InputSplitWorkspace(box.network, is_recording=box.proof_node is not None)
            self._workspaces[thread] = workspace
        status, box_count, open_count, work = workspace.visit(
            box.limits, box.bound, self._visit_boxes
        )
        context.budget.charge(work + _VISIT_WORK + _OPEN_BOX_WORK * open_count)
        context.add_counts(boxes=box_count)
        if box_count == self._visit_boxes and work < _MIN_VISIT_WORK:
            self._visit_boxes *= 2
        elif work > _MAX_VISIT_WORK:
            self._visit_boxes = max(self._visit_boxes // 2, _MIN_VISIT_BOXES)
        stack = workspace.stack
        children = []
        for k in range(open_count):
            node = ProofNode(recorder.create_goal(box.network.labels)) if box.proof_node else None
            share = box.share * 0.5 ** stack.depths[k]
            children.append(_Box(stack.bounds[k], share, stack.boxes[k].copy(), box.network, node))
        if status == CANDIDATE:
            point, margin = workspace.scratch.point[:-1], workspace.scratch.point[-1]
            context.try_points([box.network.to_original_input(point)], self.stage)
            workspace.candidate_threshold = 2 * margin - 1e-12
        elif status == STALLED:
            leaf = bound_layers(children[-1].restrict_network(recorder), Symbolic(), context)
            if len(leaf.open_disjuncts):
                self._refute_leaf(reduce_network(leaf, context), context)
        if box.proof_node:
            step = build_box_step(workspace.disjuncts.log, box.network)
            subgoals = [child.proof_node.goal for child in children if child.proof_node]
            recorder.record_refutation(box.restrict_network(recorder), step, subgoals)
        return children[:-1] if status == STALLED else children

    def _refute_leaf(self, leaf: BoundedNetwork, context: SearchContext) -> None:
        """A tie is often the edge of a violating region, so a few leave the search going."""
        try:
            refute_by_milp(leaf, context)
        except NumericalTie:
            self._tie_count += 1
            if self._tie_count > _MAX_TIES:
                raise


def _is_small(network: BoundedNetwork) -> bool:
    return network.first_atom - network.input_count <= _MAX_DENSE_NEURONS


def _reduce_or_bisect(box: _Box, context: SearchContext) -> list[_Box]:
    """Reduce a network that is too large for the kernel, and split it if that is not enough."""
    recorder = context.recorder
    network = bound_layers(box.restrict_network(recorder), Symbolic(), context)
    context.add_counts(boxes=1)
    if not len(network.open_disjuncts):
        return []
    network = reduce_network(network, context, short_row=network.input_count + 2)
    bound = float(network.lower[network.first_atom :].min())
    if _is_small(network):
        return [_Box.wrap_network(network, bound, box.share, recorder)]
    if not network.input_count:
        refute_by_milp(network, context)
        return []
    lower, upper = network.box
    influence = abs(network.weights[network.layers[0]]).sum(axis=0)[: network.input_count]
    axis = int(np.argmax((influence + 1e-30) * (upper - lower)))
    halves = bisect_into_subgoals(network, axis, recorder)
    return [_Box.wrap_network(half, bound, box.share / 2, recorder) for half in halves]
