"""The arrays of the dual kernel, and how 16 problems are loaded into its lanes and out again."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.bounds.backends.formulas import score_split
from verifier.bounds.backends.protocol import DEAD, DualSolution, Multipliers, ProblemBatch
from verifier.bounds.blocked_matrix import PANEL_ROWS, BlockedSparseMatrix
from verifier.bounds.splits import SplitTable
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import FLOAT32_LANES as LANES
from verifier.numerics.simd import allocate_lanes, fill, if_greater, load, maximum, minimum, store

# The fields of a slot's state. IS_FIXED is 1 where a split has fixed the sign of z.
LOWER, UPPER, IS_FIXED, ALPHA, BETA, LAM, SLOPE, INTERCEPT, BEST_ALPHA, BEST_BETA = range(10)
ALPHA_MOMENTS, BETA_MOMENTS = 10, 12  # each is Adam's mean, followed by its mean square
FIELD_COUNT = 14
# The fields of each lane's objective: its range, how far below 0 it could go before any search,
# whether the last step was its best, and the share of a full step that it takes.
RANGE, GAP, IS_BEST, STEP_SHARE = range(4)
_BLOCK_SLOTS = 32  # whose state stays in the first-level cache while each lane is copied


class Relaxation(NamedTuple):
    """A SlotLayout in float32."""

    forward: BlockedSparseMatrix
    backward: BlockedSparseMatrix
    bias: Array
    lower: Array
    upper: Array
    slack: Array  # what each unit of a row's |mu| costs: its error, and the kernel's rounding
    slot: Array
    rows: Array
    relu_count: int
    is_enforced: Array
    step_sizes: Array
    underflow_error: float


class KernelWorkspace(NamedTuple):
    mu: Array
    values: Array
    state: Array  # (slots * FIELD_COUNT) x lanes
    seeds: Array  # for each distinct target, its sign in the lanes that have it
    seed_of: Array
    has_beta: Array  # of each slot: whether some lane starts with a beta there
    is_needed: Array  # of each variable
    forward_needed: Array  # of each panel
    backward_needed: Array
    mean_values: Array
    sums: Array
    totals: Array  # the bound, and its allowance for rounding, in float64
    objective: Array


@kernel
def allocate_workspace(relaxation: Relaxation, solution: DualSolution) -> KernelWorkspace:
    size = len(relaxation.bias)
    slot_count = len(relaxation.rows)
    return KernelWorkspace(
        allocate_lanes(size, np.float32),
        allocate_lanes(size, np.float32),
        allocate_lanes(slot_count * FIELD_COUNT, np.float32),
        allocate_lanes(LANES + 1, np.float32),
        np.zeros(size, np.int8),
        np.zeros(slot_count, np.bool_),
        np.zeros(size, np.bool_),
        np.zeros(len(relaxation.forward.rows), np.bool_),
        np.zeros(len(relaxation.backward.rows), np.bool_),
        allocate_lanes(solution.values.shape[1], np.float32),
        allocate_lanes(PANEL_ROWS + 2 * solution.branches.shape[1], np.float32),
        np.zeros((2, LANES)),
        allocate_lanes(STEP_SHARE + 1, np.float32),
    )


@inner
def load_problems(
    relaxation: Relaxation,
    splits: SplitTable,
    multipliers: Multipliers,
    problems: ProblemBatch,
    workspace: KernelWorkspace,
    first: int,
    count: int,
) -> None:
    """Load `count` problems from index `first`, and mark the variables that they depend on."""
    for lane in range(count):
        _load_objective(relaxation, problems, workspace, first + lane, lane)
        parent = problems.parent[first + lane]
        if parent >= 0 and (lane == 0 or parent != problems.parent[first + lane - 1]):
            beta = multipliers.beta[parent]
            for slot in range(len(beta)):
                workspace.has_beta[slot] |= beta[slot] != 0
            for entry in range(splits.counts[parent]):
                _mark_needed(relaxation, workspace, relaxation.rows[splits.slots[parent, entry]])
    _mark_dependency_cone(relaxation, workspace)
    for start in range(0, len(relaxation.rows), _BLOCK_SLOTS):
        for slot in range(start, min(start + _BLOCK_SLOTS, len(relaxation.rows))):
            if workspace.is_needed[relaxation.rows[slot]] or problems.child[first] >= 0:
                _initialise_slot(relaxation, workspace.state, slot)
        for lane in range(count):
            parent = problems.parent[first + lane]
            if parent >= 0:
                _load_multipliers(multipliers, parent, workspace.state, lane, start)
    for lane in range(count):
        k = first + lane
        parent = problems.parent[k]
        for entry in range(splits.counts[parent] if parent >= 0 else 0):
            low, high = splits.lower[parent, entry], splits.upper[parent, entry]
            _apply_split(workspace.state, splits.slots[parent, entry], lane, low, high)
        if problems.slot[k] >= 0:
            low, high = problems.lower[k], problems.upper[k]
            _apply_split(workspace.state, problems.slot[k], lane, low, high)


@inner
def _load_objective(
    relaxation: Relaxation, problems: ProblemBatch, workspace: KernelWorkspace, k: int, lane: int
) -> None:
    target = problems.target[k]
    low, high = relaxation.lower[target], relaxation.upper[target]
    if workspace.seed_of[target] == 0:
        workspace.seed_of[target] = lane + 1
        store(workspace.seeds, lane + 1, 0)
    workspace.seeds[workspace.seed_of[target], lane] = problems.sign[k]
    workspace.objective[RANGE, lane] = high - low
    workspace.objective[GAP, lane] = -low if problems.sign[k] > 0 else high
    _mark_needed(relaxation, workspace, target)
    if problems.slot[k] >= 0:
        _mark_needed(relaxation, workspace, relaxation.rows[problems.slot[k]])


@inner
def _mark_needed(relaxation: Relaxation, workspace: KernelWorkspace, row: int) -> None:
    workspace.is_needed[row] = True
    workspace.forward_needed[relaxation.forward.row_panels[row]] = True
    workspace.backward_needed[relaxation.backward.row_panels[row]] = True


@inner
def _mark_dependency_cone(relaxation: Relaxation, workspace: KernelWorkspace) -> None:
    for slot in range(len(relaxation.rows)):
        if workspace.has_beta[slot] or relaxation.is_enforced[slot]:
            _mark_needed(relaxation, workspace, relaxation.rows[slot])
            workspace.has_beta[slot] = False
    panels = relaxation.forward
    is_covered = False
    for panel in range(len(panels.rows) - 1, -1, -1):
        is_covered = is_covered and panels.is_covered_by_next[panel]
        if workspace.forward_needed[panel] and not is_covered:
            is_covered = True
            for entry in range(panels.indptr[panel], panels.indptr[panel + 1]):
                column = panels.columns[entry]
                if not workspace.is_needed[column] and relaxation.slot[column] != DEAD:
                    _mark_needed(relaxation, workspace, column)


@inner
def _initialise_slot(relaxation: Relaxation, state: Array, slot: int) -> None:
    base = slot * FIELD_COUNT
    low = relaxation.lower[relaxation.rows[slot]]
    high = relaxation.upper[relaxation.rows[slot]]
    for field in range(BETA, FIELD_COUNT):
        store(state, base + field, 0)
    store(state, base + LOWER, low)
    store(state, base + UPPER, min(high, 0) if relaxation.is_enforced[slot] else high)
    store(state, base + IS_FIXED, relaxation.is_enforced[slot])
    store(state, base + ALPHA, high > -low)


@inner
def _apply_split(state: Array, slot: int, lane: int, low: float, high: float) -> None:
    base = slot * FIELD_COUNT
    state[base + LOWER, lane] = max(state[base + LOWER, lane], low)
    state[base + UPPER, lane] = min(state[base + UPPER, lane], high)
    if low >= 0 or high <= 0:
        state[base + IS_FIXED, lane] = 1


@inner
def _load_multipliers(
    multipliers: Multipliers, node: int, state: Array, lane: int, start: int
) -> None:
    alpha, beta = multipliers.alpha[node], multipliers.beta[node]
    column = state[start * FIELD_COUNT :, lane]
    for k in range(min(_BLOCK_SLOTS, len(alpha) - start)):
        slot = np.uint64(start + k)
        column[k * FIELD_COUNT + ALPHA] = alpha[slot]
        column[k * FIELD_COUNT + BETA] = beta[slot]


@inner
def _save_multipliers(
    multipliers: Multipliers, node: int, state: Array, lane: int, start: int
) -> None:
    alpha, beta = multipliers.alpha[node], multipliers.beta[node]
    column = state[start * FIELD_COUNT :, lane]
    for k in range(min(_BLOCK_SLOTS, len(alpha) - start)):
        slot = np.uint64(start + k)
        alpha[slot] = column[k * FIELD_COUNT + BEST_ALPHA]
        beta[slot] = column[k * FIELD_COUNT + BEST_BETA]


@inner
def keep_best_multipliers(workspace: KernelWorkspace, base: int) -> None:
    """For the slot whose fields start at `base`, in the lanes whose last step was their best."""
    is_best = load(workspace.objective, IS_BEST)
    state = workspace.state
    for current, best in ((base + ALPHA, base + BEST_ALPHA), (base + BETA, base + BEST_BETA)):
        store(state, best, if_greater(is_best, 0, load(state, current), load(state, best)))


@inner
def save_solutions(
    relaxation: Relaxation,
    multipliers: Multipliers,
    problems: ProblemBatch,
    solution: DualSolution,
    workspace: KernelWorkspace,
    first: int,
    count: int,
    has_no_steps: bool,
) -> None:
    """Save the children's multipliers, rank the slots to split, and clear the workspace."""
    rank_count = solution.branches.shape[1]
    state = workspace.state
    has_children = problems.child[first] >= 0
    for index in range(PANEL_ROWS, PANEL_ROWS + 2 * rank_count):
        store(workspace.sums, index, -1)
    for start in range(0, len(relaxation.rows), _BLOCK_SLOTS):
        for slot in range(start, min(start + _BLOCK_SLOTS, len(relaxation.rows))):
            base = slot * FIELD_COUNT
            if workspace.is_needed[relaxation.rows[slot]]:
                keep_best_multipliers(workspace, base)
                if rank_count and slot < relaxation.relu_count:
                    _rank_slot(relaxation, workspace, slot, rank_count)
            elif has_children:
                store(state, base + BEST_ALPHA, load(state, base + ALPHA))
        for lane in range(count if has_children else 0):
            _save_multipliers(multipliers, problems.child[first + lane], state, lane, start)
    values = workspace.values if has_no_steps else workspace.mean_values
    for lane in range(count):
        k = first + lane
        workspace.seed_of[problems.target[k]] = 0
        for rank in range(rank_count):
            solution.branches[k, rank] = workspace.sums[PANEL_ROWS + 2 * rank + 1, lane]
        for slot in range(solution.coefficients.shape[1]):
            if workspace.is_needed[relaxation.rows[slot]]:
                solution.coefficients[k, slot] = state[slot * FIELD_COUNT + LAM, lane]
        for row in range(len(workspace.mean_values)):
            solution.values[k, row] = values[row, lane]
    _clear_dependency_cone(relaxation, workspace)


@inner
def _clear_dependency_cone(relaxation: Relaxation, workspace: KernelWorkspace) -> None:
    for panel in range(len(relaxation.backward.rows)):
        workspace.forward_needed[panel] = False
        if workspace.backward_needed[panel]:
            workspace.backward_needed[panel] = False
            for r in range(PANEL_ROWS):
                row = relaxation.backward.rows[panel, r]
                if row >= 0:
                    workspace.is_needed[row] = False
                    store(workspace.mu, row, 0)


@inner
def _rank_slot(
    relaxation: Relaxation, workspace: KernelWorkspace, slot: int, rank_count: int
) -> None:
    """The best scores so far, each followed by its slot, are kept after the sums of a panel."""
    base = slot * FIELD_COUNT
    row = relaxation.rows[slot]
    lam = load(workspace.state, base + LAM)
    is_fixed = load(workspace.state, base + IS_FIXED)
    score = score_split(lam, relaxation.lower[row], relaxation.upper[row], is_fixed)
    choice = fill(score, slot)
    for index in range(PANEL_ROWS, PANEL_ROWS + 2 * rank_count, 2):
        ranked_score = load(workspace.sums, index)
        ranked_choice = load(workspace.sums, index + 1)
        store(workspace.sums, index, maximum(score, ranked_score))
        store(workspace.sums, index + 1, if_greater(score, ranked_score, choice, ranked_choice))
        choice = if_greater(score, ranked_score, ranked_choice, choice)
        score = minimum(score, ranked_score)
