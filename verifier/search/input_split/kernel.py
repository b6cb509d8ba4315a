"""Depth-first splitting of the input box, in float64.

Each box reduces its parent's network to z = M [1, x, v] over the neurons that are not inactive,
and bounds only the unstable ones again. The work for a box therefore decreases with its depth.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.numerics.jit import inner, kernel
from verifier.search.input_split.box_bounds import (
    FIRST_COLUMN,
    INTERCEPT,
    STOP_COLUMN,
    Scratch,
    reduce_on_box,
)
from verifier.search.input_split.box_log import DEFERRED_TO_SUBGOAL, EMPTY, is_full, log_box
from verifier.search.input_split.box_refutation import (
    DisjunctWorkspace,
    bound_atoms,
    choose_axis,
    probe_points,
    refute_disjuncts,
)

_BOX_WORK, _ENTRY_WORK, _NEURON_WORK = 2e-6, 1.2e-9, 1e-7
MAX_DEPTH = 160
DONE, PAUSED, CANDIDATE, STALLED = range(4)


class BoxStack(NamedTuple):
    """Level 0 is the full network, and level d + 1 is level d reduced on the box at depth d."""

    arena: Array  # the levels' matrices, concatenated
    neurons: Array  # levels x fields x rows
    is_open: Array  # levels x disjuncts
    boxes: Array  # pending boxes x (lower, upper) x inputs
    depths: Array  # of each pending box
    bounds: Array  # of each pending box's parent


@kernel
def search_boxes(
    stack: BoxStack,
    scratch: Scratch,
    disjuncts: DisjunctWorkspace,
    neuron_count: int,
    max_boxes: int,
    threshold: float,
) -> tuple[int, int, int, float]:
    """Search `stack.boxes[0]`. Return the status, the visited and pending counts, and the work.

    With CANDIDATE, `scratch.point` has a margin below `threshold`. With STALLED, splitting makes
    no progress on the last pending box.
    """
    input_count = stack.boxes.shape[2]
    atom_count = len(disjuncts.atom_forms)
    # For each level: its neuron count, and the offset and row stride of its matrix in the arena.
    counts = np.empty(MAX_DEPTH + 2, np.int64)
    offsets = np.zeros(MAX_DEPTH + 3, np.int64)
    strides = np.empty(MAX_DEPTH + 2, np.int64)
    stall_counts = np.zeros(MAX_DEPTH + 2, np.int64)  # consecutive levels without progress
    counts[0] = neuron_count
    strides[0] = 1 + input_count + neuron_count
    offsets[1] = (neuron_count + atom_count) * strides[0]
    stack.depths[0] = 0
    pending_count = 1
    work = 0.0
    for visited_count in range(max_boxes):
        if pending_count == 0:
            return DONE, visited_count, 0, work
        top = pending_count - 1
        box = stack.boxes[top]
        depth = stack.depths[top]
        level = depth + 1
        parent_count = counts[depth]
        strides[level] = 1 + input_count + parent_count
        offsets[level + 1] = offsets[level] + (parent_count + atom_count) * strides[level]
        if offsets[level + 1] > len(stack.arena) or is_full(disjuncts.log):
            return PAUSED, visited_count, pending_count, work
        parent = stack.arena[offsets[depth] : offsets[level]].reshape(-1, strides[depth])
        matrix = stack.arena[offsets[level] : offsets[level + 1]].reshape(-1, strides[level])
        neurons = stack.neurons[level]
        is_open = stack.is_open[level]
        for disjunct in range(len(is_open)):
            is_open[disjunct] = stack.is_open[depth, disjunct]
        kept_count = reduce_on_box(
            parent, stack.neurons[depth], parent_count, atom_count, box, matrix, neurons, scratch
        )
        counts[level] = kept_count
        work += _estimate_box_work(neurons, parent_count, kept_count, atom_count, input_count)
        bound = np.inf
        if kept_count >= 0:
            bound_atoms(matrix, neurons, kept_count, box, disjuncts, scratch)
            bound = refute_disjuncts(matrix, neurons, kept_count, box, is_open, disjuncts, scratch)
        if bound > 0:
            log_box(disjuncts.log, box, EMPTY, 0, 0.0)
            pending_count -= 1
            continue
        margin = probe_points(matrix, neurons, kept_count, box, is_open, disjuncts, scratch)
        is_candidate = margin < threshold
        axis = choose_axis(kept_count, box, scratch)
        midpoint = (box[0, axis] + box[1, axis]) / 2
        # Where splitting no longer raises the bound, an LP or a finer envelope is needed.
        is_stalled = bound <= 0.99 * stack.bounds[top]
        stall_counts[level] = stall_counts[depth] + 1 if is_stalled else 0
        is_exhausted = depth == MAX_DEPTH or not box[0, axis] < midpoint < box[1, axis]
        if not is_candidate and (is_exhausted or stall_counts[level] > 8 + 3 * input_count):
            log_box(disjuncts.log, box, DEFERRED_TO_SUBGOAL, 0, 0.0)
            return STALLED, visited_count + 1, pending_count, work
        if depth == MAX_DEPTH:
            log_box(disjuncts.log, box, DEFERRED_TO_SUBGOAL, 0, 0.0)
        else:
            # The half that contains the minimising corner is searched first.
            side = 1 if scratch.worst_form[1 + axis] > 0 else 0
            log_box(disjuncts.log, box, axis, side, midpoint)
            for k in range(input_count):
                stack.boxes[top + 1, 0, k] = box[0, k]
                stack.boxes[top + 1, 1, k] = box[1, k]
            stack.boxes[top + 1, side, axis] = box[1 - side, axis] = midpoint
            stack.depths[top + 1] = stack.depths[top] = depth + 1
            stack.bounds[top + 1] = stack.bounds[top] = bound
            pending_count += 1
        if is_candidate:
            return CANDIDATE, visited_count + 1, pending_count, work
    return PAUSED, max_boxes, pending_count, work


@inner
def _estimate_box_work(
    neurons: Array, parent_count: int, kept_count: int, atom_count: int, input_count: int
) -> float:
    """Four unstable ReLUs share a pass over the earlier rows, and the atoms need a few more."""
    entry_count = unstable_entries = 0.0
    for k in range(kept_count):
        if neurons[INTERCEPT, k]:
            unstable_entries += entry_count
        entry_count += neurons[STOP_COLUMN, k] - neurons[FIRST_COLUMN, k]
    entries = unstable_entries / 4 + (8 + atom_count / 4) * entry_count
    neuron_count = parent_count + atom_count * input_count
    return float(_BOX_WORK + _ENTRY_WORK * entries + _NEURON_WORK * neuron_count)
