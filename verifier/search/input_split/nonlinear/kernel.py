"""Depth-first splitting of the input box, with one box in each SIMD lane."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.network.nonlinear_operators import LINEAR, PRODUCT, RELU, evaluate_scalar
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import fill, load, maximum, minimum, multiply_add, store
from verifier.search.input_split.nonlinear.refutation import DisjunctState, refute_disjuncts
from verifier.search.input_split.nonlinear.row_bounds import (
    BIAS,
    FAILED_ROW,
    SMOOTH_RELAXATIONS,
    SUBSTITUTED_ENTRIES,
    RowState,
    RowSystem,
    bound_rows,
)

# A pending box is a record: its parent's bound, its depth, 2 * its parent's number + its side (or
# -1 for the root), the lower and the upper limits, and then 1 for each open disjunct.
BOUND, DEPTH, LINK, LIMITS = range(4)
# A log record has the split in place of the first two. Its limits and its open disjuncts are those
# that remain, and the atoms' weights follow. The axis of a refuted box is -1.
AXIS, SPLIT_VALUE = BOUND, DEPTH
PAUSED, CANDIDATE, STALLED = range(3)
_BATCH_WORK, _ROW_WORK, _FORM_WORK, _ENTRY_WORK, _SMOOTH_WORK = 5e-6, 3e-8, 5e-10, 2e-9, 2.5e-7
_RANDOM_MULTIPLIER, _RANDOM_MODULUS = 48271, 2**31 - 1  # the Park-Miller generator


class SearchState(NamedTuple):
    stack: Array  # records of pending boxes
    batch: Array  # the record in each lane
    log: Array  # a record for each visited box, if the search is recorded
    min_widths: Array  # below which an input is not split
    values: Array  # rows x lanes, at the probed points; then their margins
    point: Array  # the best probed point, followed by its margin
    stalled_failure: Array  # with STALLED, that box's lane of `RowState.failure`
    random_state: Array


@kernel
def search_boxes(
    system: RowSystem,
    state: RowState,
    disjuncts: DisjunctState,
    search: SearchState,
    pending_count: int,
    first_number: int,
    max_boxes: int,
    work_limit: float,
    threshold: float,
) -> tuple[int, int, int, float]:
    """Search the boxes on the stack. Return the status, the visited and pending counts, and work.

    The visited boxes are numbered from `first_number`. With CANDIDATE, `search.point` has a margin
    below `threshold`. With STALLED, an open box was too small to split, and has been dropped.
    """
    status = PAUSED
    visited_count = 0
    work = 0.0
    batch_work = _BATCH_WORK + _ROW_WORK * len(system.kind)
    batch_work += _FORM_WORK * state.stride * len(system.data)
    while status == PAUSED and 0 < pending_count <= len(search.stack) - LANES:
        if work >= work_limit or visited_count + LANES > max_boxes:
            break
        lane_count = min(pending_count, LANES)
        pending_count -= lane_count
        _load_batch(state, disjuncts, search, pending_count, lane_count)
        state.counts[SUBSTITUTED_ENTRIES] = state.counts[SMOOTH_RELAXATIONS] = 0
        bound_rows(system, state)
        refute_disjuncts(system, state, disjuncts)
        work += batch_work + _ENTRY_WORK * state.counts[SUBSTITUTED_ENTRIES]
        work += _SMOOTH_WORK * state.counts[SMOOTH_RELAXATIONS]
        has_open_box = False
        for lane in range(lane_count):
            axis = -1
            if disjuncts.worst_form[0, lane] <= 0:
                has_open_box = True
                axis = _choose_axis(state, disjuncts, search, lane)
                if axis < 0:
                    status = STALLED
                    for k in range(len(state.failure)):
                        search.stalled_failure[k] = state.failure[k, lane]
                else:
                    number = first_number + visited_count
                    _push_halves(disjuncts, search, lane, axis, number, pending_count)
                    pending_count += 2
            if len(search.log):
                _log_box(disjuncts, search, lane, axis, visited_count)
            visited_count += 1
        if has_open_box and _probe_points(system, disjuncts, search) < threshold:
            status = STALLED if status == STALLED else CANDIDATE
    return status, visited_count, pending_count, work


@inner
def _load_batch(
    state: RowState, disjuncts: DisjunctState, search: SearchState, start: int, lane_count: int
) -> None:
    """Copy the records from `start` on into the lanes. Spare lanes repeat the last record."""
    limit_count = len(state.box)
    for lane in range(LANES):
        index = start + min(lane, lane_count - 1)
        for field in range(LIMITS):
            search.batch[lane, field] = search.stack[index, field]
        for limit in range(limit_count):
            state.box[limit, lane] = search.stack[index, LIMITS + limit]
        for disjunct in range(len(disjuncts.is_open)):
            disjuncts.is_open[disjunct, lane] = search.stack[index, LIMITS + limit_count + disjunct]
    input_count = len(search.min_widths)
    total = fill(load(state.failure, 0), 0)
    for axis in range(input_count):
        width = load(state.box, input_count + axis) - load(state.box, axis)
        store(state.width_shares, axis, width / search.min_widths[axis] + 1)
        total += load(state.width_shares, axis)
    for axis in range(input_count):
        store(state.width_shares, axis, load(state.width_shares, axis) / total)


@inner
def _choose_axis(state: RowState, disjuncts: DisjunctState, search: SearchState, lane: int) -> int:
    """Return the input with the best score, or -1 if each is too narrow to split."""
    input_count = len(search.min_widths)
    failed_row = int(state.failure[FAILED_ROW, lane])
    best_axis = -1
    best_score = -1.0
    for axis in range(input_count):
        lower, upper = disjuncts.hull[axis, lane], disjuncts.hull[input_count + axis, lane]
        if not (upper - lower > search.min_widths[axis] and lower < (lower + upper) / 2 < upper):
            continue
        score = disjuncts.worst_scores[axis, lane]
        if failed_row >= 0:
            score = state.shares[failed_row * input_count + axis, lane]
        tie_break = 1e-150 * state.width_shares[axis, lane]
        score = tie_break + (score if score > 0 else 0.0)
        if score > best_score:
            best_axis = axis
            best_score = score
    return best_axis


@inner
def _write_remainder(disjuncts: DisjunctState, lane: int, records: Array, index: int) -> None:
    limit_count = len(disjuncts.hull)
    for limit in range(limit_count):
        records[index, LIMITS + limit] = disjuncts.hull[limit, lane]
    for disjunct in range(len(disjuncts.is_open)):
        records[index, LIMITS + limit_count + disjunct] = disjuncts.is_open[disjunct, lane]


@inner
def _compute_split_value(disjuncts: DisjunctState, lane: int, axis: int) -> float:
    hull = disjuncts.hull
    return float(hull[axis, lane] + hull[len(hull) // 2 + axis, lane]) / 2


@inner
def _push_halves(
    disjuncts: DisjunctState, search: SearchState, lane: int, axis: int, number: int, top: int
) -> None:
    """The half that contains the minimising corner goes on top. Side 0 is the lower half."""
    input_count = len(search.min_widths)
    stack = search.stack
    for side in range(2):
        index = top + (1 - side if disjuncts.worst_form[1 + axis, lane] > 0 else side)
        _write_remainder(disjuncts, lane, stack, index)
        limit = LIMITS + (1 - side) * input_count + axis
        stack[index, limit] = _compute_split_value(disjuncts, lane, axis)
        stack[index, BOUND] = disjuncts.worst_form[0, lane]
        stack[index, DEPTH] = search.batch[lane, DEPTH] + 1
        stack[index, LINK] = 2 * number + side


@inner
def _log_box(
    disjuncts: DisjunctState, search: SearchState, lane: int, axis: int, index: int
) -> None:
    log = search.log
    _write_remainder(disjuncts, lane, log, index)
    log[index, AXIS] = axis
    log[index, SPLIT_VALUE] = _compute_split_value(disjuncts, lane, axis) if axis >= 0 else 0.0
    log[index, LINK] = search.batch[lane, LINK]
    for entry in range(len(disjuncts.weights)):
        log[index, search.stack.shape[1] + entry] = disjuncts.weights[entry, lane]


@inner
def _draw_fraction(search: SearchState) -> float:
    search.random_state[0] = search.random_state[0] * _RANDOM_MULTIPLIER % _RANDOM_MODULUS
    return float(search.random_state[0] / _RANDOM_MODULUS)


@inner
def _probe_points(system: RowSystem, disjuncts: DisjunctState, search: SearchState) -> float:
    """Evaluate a point in each open box, between its centre and its minimising corner.

    Write the best one to `search.point`, and return its margin.
    """
    input_count = system.input_count
    values = search.values
    for lane in range(LANES):
        fraction = max(_draw_fraction(search) * 0.75 - 0.25, 0.0)
        for axis in range(input_count):
            lower, upper = disjuncts.hull[axis, lane], disjuncts.hull[input_count + axis, lane]
            offset = fraction * (upper - lower)
            is_rising = disjuncts.worst_form[1 + axis, lane] > 0
            values[axis, lane] = lower + offset if is_rising else upper - offset
    row_count = len(system.kind)
    for row in range(input_count, row_count):
        _evaluate_row(system, values, row)
    first_atom = row_count - len(disjuncts.has_form)
    margin = fill(load(values, 0), np.inf)
    for disjunct in range(len(disjuncts.is_open)):
        max_atom = fill(margin, -np.inf)
        for entry in range(disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]):
            max_atom = maximum(max_atom, load(values, first_atom + disjuncts.atoms[entry]))
        margin = minimum(max_atom, margin)
    store(values, row_count, margin)
    search.point[input_count] = np.inf
    for lane in range(LANES):
        is_open = disjuncts.worst_form[0, lane] <= 0
        if is_open and values[row_count, lane] < search.point[input_count]:
            for axis in range(input_count):
                search.point[axis] = values[axis, lane]
            search.point[input_count] = values[row_count, lane]
    return float(search.point[input_count])


@inner
def _evaluate_row(system: RowSystem, values: Array, row: int) -> None:
    start, stop = system.indptr[row], system.indptr[row + 1]
    kind = system.kind[row]
    if kind == PRODUCT:
        product = load(values, system.indices[start]) * load(values, system.indices[stop - 1])
        store(values, row, product)
        return
    z = fill(load(values, 0), system.constants[row, BIAS])
    for entry in range(start, stop):
        z = multiply_add(load(values, system.indices[entry]), system.data[entry], z)
    store(values, row, maximum(z, 0) if kind == RELU else z)
    for lane in range(0 if kind in (LINEAR, RELU) else LANES):
        values[row, lane] = evaluate_scalar(kind, values[row, lane])[0]
