"""The arrays that the kernel works on, for one thread and one network."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Floats, Sparse
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import allocate_lanes
from verifier.search.input_split.nonlinear.kernel import (
    BOUND,
    LIMITS,
    LINK,
    SearchState,
    search_boxes,
)
from verifier.search.input_split.nonlinear.refutation import allocate_disjunct_state
from verifier.search.input_split.nonlinear.row_bounds import (
    CONSTANT_COUNT,
    RowSystem,
    allocate_row_state,
)

MAX_VISIT_BOXES = 8192
_STACK_CAPACITY = 2048
_MIN_RELATIVE_WIDTH = 2.0**-40


class NonlinearVisit(NamedTuple):
    status: int  # why the kernel stopped
    box_count: int
    pending: Floats  # the records of the boxes that are left
    work: float


def create_root_records(box: Floats, disjunct_count: int) -> Floats:
    record = np.concatenate([np.zeros(LIMITS), box.ravel(), np.ones(disjunct_count)])
    record[BOUND] = -np.inf
    record[LINK] = -1
    return record[None]


class NonlinearWorkspace:
    def __init__(
        self, system: RowSystem, disjuncts: Sparse, box: Floats, is_recording: bool = False
    ) -> None:
        record_length = LIMITS + box.size + disjuncts.shape[0]
        self.system = system
        self.candidate_threshold = 0.0  # a point whose margin is below this is a candidate
        self.rows = allocate_row_state(system)
        self.disjuncts = allocate_disjunct_state(system, disjuncts)
        self.search = SearchState(
            stack=np.empty((_STACK_CAPACITY, record_length)),
            batch=np.empty((LANES, LIMITS)),
            log=np.empty((MAX_VISIT_BOXES * is_recording, record_length + disjuncts.nnz)),
            min_widths=_MIN_RELATIVE_WIDTH * (box[1] - box[0]),
            values=allocate_lanes(len(system.kind) + 1, np.float64),
            point=np.empty(system.input_count + 1),
            stalled_failure=np.empty(len(self.rows.failure)),
            random_state=np.ones(1, np.int64),
        )

    def visit(self, records: Floats, first_number: int, work_limit: float) -> NonlinearVisit:
        """Search the boxes of `records`, the last one first, for about `work_limit`."""
        stack = self.search.stack
        stack[: len(records)] = records
        arrays = self.system, self.rows, self.disjuncts, self.search
        limits = MAX_VISIT_BOXES, float(work_limit), float(self.candidate_threshold)
        status, box_count, pending_count, work = search_boxes(
            *arrays, len(records), first_number, *limits
        )
        return NonlinearVisit(status, box_count, stack[:pending_count].copy(), work)


def warm_up_nonlinear_kernel() -> None:
    """Call the kernel with no rows and no boxes."""
    integers = np.zeros(0, np.int64)
    system = RowSystem(
        indptr=np.zeros(1, np.int64),
        indices=integers,
        data=np.zeros(0),
        kind=integers,
        constants=np.zeros((0, CONSTANT_COUNT)),
        needs_tight_bounds=np.zeros(0, bool),
        input_count=0,
        allowance=0.0,
    )
    workspace = NonlinearWorkspace(system, csr_array((0, 0)), np.empty((2, 0)))
    workspace.visit(np.empty((0, LIMITS)), 0, 0.0)
