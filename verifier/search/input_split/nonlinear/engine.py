"""Input splitting on the unrelaxed network: a queue of groups of boxes, the worst first."""

from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.budget import Budget
from verifier.network.nonlinear_operators import is_smooth
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.proof.steps import NonlinearBoxStep
from verifier.search.context import NumericalTie, SearchContext, Undecided
from verifier.search.input_split.nonlinear.box_log import pack_visit
from verifier.search.input_split.nonlinear.kernel import BOUND, DEPTH, STALLED
from verifier.search.input_split.nonlinear.row_bounds import RowSystem
from verifier.search.input_split.nonlinear.row_system import build_row_system, find_free_inputs
from verifier.search.input_split.nonlinear.workspace import (
    MAX_VISIT_BOXES,
    NonlinearVisit,
    NonlinearWorkspace,
    create_root_records,
)
from verifier.search.input_split.work_queue import WorkQueue
from verifier.search.root_bounds import RootNetwork, describe_domain_error, describe_overflow

_MAX_INPUTS, _MAX_ROWS, _MAX_ENTRIES = 64, 20_000, 2_000_000
_MAX_SLOPES = 320_000  # rows x free inputs; each takes 128 bytes for each thread
# Short visits keep to the worst boxes. Long ones spend less time outside the kernel.
_MIN_VISIT_WORK, _MAX_VISIT_WORK, _VISIT_SHARE = 2e-4, 0.02, 0.05
_CALL_WORK, _GROUP_WORK, _REPLAY_WORK = 1e-4, 4e-6, 3e-4
# A stall is often the edge of a violating region, so the work may still double, and grow by this.
_WORK_AFTER_STALL = 0.03


@dataclass(order=True)
class _Group:
    stall_count: int  # among the visits that it comes from, so that other regions go first
    bound: float
    share: float  # of the whole search, if every split were even
    records: Floats = field(compare=False)


def create_nonlinear_search(
    root: RootNetwork, context: SearchContext
) -> NonlinearSplitSearch | None:
    """Return None unless `root` is a small network with smooth rows and few free inputs."""
    network = root.network
    if network.size > _MAX_ROWS or network.weights.nnz > _MAX_ENTRIES:
        return None
    if not is_smooth(network.kind).any():
        return None
    free_inputs = find_free_inputs(network)
    if not 0 < len(free_inputs) <= min(_MAX_INPUTS, _MAX_SLOPES // network.size):
        return None
    system = build_row_system(root, free_inputs)
    return NonlinearSplitSearch(root, free_inputs, system, context) if system else None


class NonlinearSplitSearch:
    stage = "input-split"

    def __init__(
        self, root: RootNetwork, free_inputs: Ints, system: RowSystem, context: SearchContext
    ) -> None:
        self._network = root.network
        self.free_inputs = free_inputs
        self._system = system
        self._context = context
        self._box = np.array(root.network.box)[:, free_inputs]
        records = create_root_records(self._box, len(root.network.labels))
        self._queue = WorkQueue(_Group(0, -np.inf, 1.0, records))
        self._lock = Lock()
        self._workspaces: dict[int, NonlinearWorkspace] = {}  # by thread
        self._is_recording = context.recorder.is_recording(root.network)
        self._blocks: dict[int, bytes] = {}  # by the number of the first box
        self._next_number = 0
        self._failure: Undecided | None = None
        self._failure_work = np.inf  # at which the failure is raised
        self.work = 0.0
        self.box_count = 0

    @property
    def open_share(self) -> float:
        return self._queue.open_share

    def run(self, work_limit: float) -> Ints:
        """Raises Undecided where a box that is too small to split stays open."""
        budget = self._context.budget
        stop_work = budget.work + work_limit

        def should_continue() -> bool:
            return budget.work < stop_work and self.work < self._failure_work

        self._queue.process_items(self._search_group, budget, should_continue)
        if self._failure and (not self._queue or self.work >= self._failure_work):
            raise self._failure.without_traceback()
        if self._queue:
            return self._network.labels[:0]
        blocks = [block for _, block in sorted(self._blocks.items())]
        step = NonlinearBoxStep(self.free_inputs, blocks)
        self._context.recorder.record_refutation(self._network, step)
        return self._network.labels

    def _search_group(self, group: _Group, thread: int, budget: Budget) -> list[_Group]:
        """Run the kernel on `group` for one visit, and return the boxes that stay open."""
        context = self._context.with_budget(budget)
        with self._lock:
            first_number = self._next_number
            self._next_number += MAX_VISIT_BOXES
        if thread not in self._workspaces:
            self._workspaces[thread] = NonlinearWorkspace(
                self._system, self._network.disjuncts, self._box, self._is_recording
            )
        workspace = self._workspaces[thread]
        work_limit = min(max(_VISIT_SHARE * self.work, _MIN_VISIT_WORK), _MAX_VISIT_WORK)
        visit = workspace.visit(group.records, first_number, work_limit)
        children = _group_records(visit, group.stall_count + (visit.status == STALLED))
        work = visit.work + _CALL_WORK + _GROUP_WORK * len(children)
        point, margin = workspace.search.point[:-1], workspace.search.point[-1]
        if margin < workspace.candidate_threshold:
            context.try_points([self._expand_point(point)], self.stage)
            workspace.candidate_threshold = 2 * margin - 1e-12
            work += _REPLAY_WORK
        context.budget.charge(work)
        context.add_counts(boxes=visit.box_count)
        block = pack_visit(workspace, first_number, visit.box_count) if self._is_recording else b""
        with self._lock:
            self.work += work
            self.box_count += visit.box_count
            if block:
                self._blocks[first_number] = block
            if visit.status == STALLED:
                self._report_stall(workspace.search.stalled_failure)
        return children

    def _expand_point(self, point: Floats) -> Floats:
        inputs = np.mean(self._network.box, axis=0)
        inputs[self.free_inputs] = point
        return np.asarray(inputs)

    def _report_stall(self, failure: Floats) -> None:
        """`failure` is the box's lane of `RowState.failure`. Any other cause outranks a tie."""
        row, is_domain_error, lower, upper = failure.tolist()
        self._failure_work = min(self._failure_work, 2 * self.work + _WORK_AFTER_STALL)
        if row < 0:
            self._failure = self._failure or NumericalTie()
        elif is_domain_error:
            kind = int(self._system.kind[int(row)])
            self._failure = Undecided(describe_domain_error(kind, lower, upper))
        else:
            self._failure = Undecided(describe_overflow(self._context))


def _group_records(visit: NonlinearVisit, stall_count: int) -> list[_Group]:
    """Neighbours on the stack are near each other, so they need the same rows and disjuncts."""
    records = visit.pending
    if not len(records):
        return []
    starts = np.arange(0, len(records), LANES)
    bounds = np.minimum.reduceat(records[:, BOUND], starts).tolist()
    shares = np.add.reduceat(0.5 ** records[:, DEPTH], starts).tolist()
    return [
        _Group(stall_count, bound, share, records[start : start + LANES].copy())
        for start, bound, share in zip(starts.tolist(), bounds, shares, strict=True)
    ]
