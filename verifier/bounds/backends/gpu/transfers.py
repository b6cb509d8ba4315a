"""Kernels that move a batch of problems from the node store into a workspace, and back."""

import triton
import triton.language as tl

from verifier.bounds.backends.gpu.buffers import (
    ALPHA,
    BETA,
    CHILD,
    GAP,
    GOAL,
    IS_BEST,
    IS_ENFORCED,
    IS_FIXED,
    LAM,
    LOWER,
    NEW_LOWER,
    NEW_SLOT,
    NEW_UPPER,
    OBJECTIVE_FIELDS,
    PANEL,
    PARENT,
    PROBLEM_FIELDS,
    RANGE,
    ROW_FIELDS,
    ROW_LOWER,
    ROW_UPPER,
    SIGN,
    SLOT_FIELDS,
    SLOT_LOWER,
    SLOT_UPPER,
    SPLIT_ROW,
    STATE_FIELDS,
    STEP,
    TARGET,
    TARGET_SIGN,
    TILE,
    UPPER,
)
from verifier.bounds.backends.gpu.translation import Block, maximum, minimum, score_split

RANKED_LANES = tl.constexpr(16)  # problems that one program ranks the splits of
_RANKED_SLOTS = tl.constexpr(128)
# Triton would compile a kernel again for each integer that is 1 or a multiple of 16.
_SIZES = ("slot_count", "relu_count", "branch_count", "width")


@triton.jit(do_not_specialize=_SIZES)
def load_problems(
    relaxation: Block,
    workspace: Block,
    problems: Block,
    store: Block,
    slot_count: Block,
    goal: Block,
) -> None:
    """Fill in PANEL slots of one tile, with the parent's multipliers and the one new split."""
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)[None, :]
    problem = problems + (tile * TILE + lanes) * PROBLEM_FIELDS
    slots = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[:, None]
    is_slot = slots < slot_count
    fields = relaxation.slots + slots * SLOT_FIELDS
    low = tl.load(fields + SLOT_LOWER, is_slot, 0.0)
    high = tl.load(fields + SLOT_UPPER, is_slot, 0.0)
    is_enforced = tl.load(fields + IS_ENFORCED, is_slot, 0.0) > 0
    parent = tl.load(problem + PARENT).to(tl.int64)
    has_parent = is_slot & (parent >= 0)
    multipliers = store + parent * 2 * slot_count + slots
    alpha = tl.load(multipliers, has_parent, 0.0)
    alpha = tl.where(has_parent, alpha, (high > -low).to(tl.float32))
    high = tl.where(is_enforced, minimum(high, 0.0), high)
    is_split = slots == tl.load(problem + NEW_SLOT)
    new_low = tl.load(problem + NEW_LOWER).to(tl.float32, bitcast=True)
    new_high = tl.load(problem + NEW_UPPER).to(tl.float32, bitcast=True)
    is_fixed = is_enforced | (is_split & ((new_low >= 0) | (new_high <= 0)))
    state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE + lanes
    tl.store(state + LOWER * TILE, tl.where(is_split, maximum(new_low, low), low), is_slot)
    tl.store(state + UPPER * TILE, tl.where(is_split, minimum(new_high, high), high), is_slot)
    tl.store(state + IS_FIXED * TILE, is_fixed.to(tl.float32), is_slot)
    tl.store(state + ALPHA * TILE, alpha, is_slot)
    tl.store(state + BETA * TILE, tl.load(multipliers + slot_count, has_parent, 0.0), is_slot)
    if tl.program_id(0) == 0:
        _load_objectives(relaxation, workspace, problems, tile, goal)


@triton.jit
def _load_objectives(
    relaxation: Block, workspace: Block, problems: Block, tile: Block, goal: Block
) -> None:
    lanes = tl.arange(0, TILE)
    problem = problems + (tile * TILE + lanes) * PROBLEM_FIELDS
    target = tl.load(problem + TARGET)
    sign = tl.load(problem + TARGET_SIGN).to(tl.float32)
    low = tl.load(relaxation.rows + target * ROW_FIELDS + ROW_LOWER, target >= 0, 0.0)
    high = tl.load(relaxation.rows + target * ROW_FIELDS + ROW_UPPER, target >= 0, 0.0)
    tl.store(workspace.target + tile * TILE + lanes, target)
    objective = workspace.objective + tile * OBJECTIVE_FIELDS * TILE + lanes
    tl.store(objective + SIGN * TILE, sign)
    tl.store(objective + RANGE * TILE, high - low)
    tl.store(objective + GAP * TILE, tl.where(sign > 0, -low, high))
    tl.store(objective + GOAL * TILE, goal)
    tl.store(objective + IS_BEST * TILE, 1.0)
    tl.store(objective + STEP * TILE, -1.0)


@triton.jit(do_not_specialize=_SIZES)
def apply_splits(
    workspace: Block, problems: Block, splits: Block, slot_count: Block, width: Block
) -> None:
    """Apply one split of each parent in one tile. `splits` is (slot, lower, upper) x `width`."""
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)
    row = tl.load(problems + (tile * TILE + lanes) * PROBLEM_FIELDS + SPLIT_ROW).to(tl.int64)
    split = splits + row * 3 * width + tl.program_id(0)
    slots = tl.load(split, row >= 0, -1)
    is_split = slots >= 0
    low = tl.load(split + width, is_split, 0).to(tl.float32, bitcast=True)
    high = tl.load(split + 2 * width, is_split, 0).to(tl.float32, bitcast=True)
    state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE + lanes
    # A node may split one slot several times.
    tl.atomic_max(state + LOWER * TILE, low, is_split, sem="relaxed")
    tl.atomic_min(state + UPPER * TILE, high, is_split, sem="relaxed")
    tl.store(state + IS_FIXED * TILE, 1.0, is_split & ((low >= 0) | (high <= 0)))


@triton.jit(do_not_specialize=_SIZES)
def save_multipliers(workspace: Block, problems: Block, store: Block, slot_count: Block) -> None:
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)[None, :]
    child = tl.load(problems + (tile * TILE + lanes) * PROBLEM_FIELDS + CHILD).to(tl.int64)
    slots = tl.program_id(0) * PANEL + tl.arange(0, PANEL)[:, None]
    is_saved = (slots < slot_count) & (child >= 0)
    state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE + lanes
    multipliers = store + child * 2 * slot_count + slots
    tl.store(multipliers, tl.load(state + ALPHA * TILE, slots < slot_count), is_saved)
    tl.store(multipliers + slot_count, tl.load(state + BETA * TILE, slots < slot_count), is_saved)


@triton.jit(do_not_specialize=_SIZES)
def rank_splits(
    relaxation: Block,
    workspace: Block,
    branches: Block,
    slot_count: Block,
    relu_count: Block,
    branch_count: Block,
) -> None:
    """Write each problem's `branch_count` best slots, or -1 where it has no more."""
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.program_id(0) * RANKED_LANES + tl.arange(0, RANKED_LANES)
    # A key is the bits of a non-negative score, and then of the slot counted from the last.
    previous_key = tl.full((RANKED_LANES,), 2**63 - 1, tl.int64)
    for rank in range(branch_count):
        best_keys = tl.full((_RANKED_SLOTS, RANKED_LANES), -1, tl.int64)
        for first in range(0, relu_count, _RANKED_SLOTS):
            slots = first + tl.arange(0, _RANKED_SLOTS)[:, None]
            is_relu = slots < relu_count
            state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE
            score = score_split(
                tl.load(state + LAM * TILE + lanes[None, :], is_relu, 0.0),
                tl.load(relaxation.slots + slots * SLOT_FIELDS + SLOT_LOWER, is_relu, -1.0),
                tl.load(relaxation.slots + slots * SLOT_FIELDS + SLOT_UPPER, is_relu, 1.0),
                tl.load(state + IS_FIXED * TILE + lanes[None, :], is_relu, 1.0),
            )
            bits = tl.abs(score).to(tl.int32, bitcast=True).to(tl.int64)
            keys = (bits << 32) | (relu_count - slots).to(tl.int64)
            is_candidate = (score >= 0) & (keys < previous_key[None, :])
            best_keys = tl.maximum(best_keys, tl.where(is_candidate, keys, -1))
        previous_key = tl.max(best_keys, 0)
        slot = tl.where(previous_key >= 0, relu_count - previous_key.to(tl.int32), -1)
        tl.store(branches + (tile * TILE + lanes) * branch_count + rank, slot)
