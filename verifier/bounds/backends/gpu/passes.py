"""The dual bound of backends/protocol.py. One launch takes one layer through one pass.

A program multiplies one panel by one tile of problems, and does all the element-wise work on the
product. The search for multipliers uses TF32. Only the final pass, in IEEE float32, gives a bound.
"""

import math

import triton
import triton.language as tl

from verifier.bounds.backends import formulas
from verifier.bounds.backends.gpu.buffers import (
    ALPHA,
    ALPHA_MOMENTS,
    BEST_ALPHA,
    BEST_BETA,
    BETA,
    BETA_MOMENTS,
    BIAS,
    DEAD,
    GAP,
    GOAL,
    INPUT,
    IS_BEST,
    IS_FIXED,
    LAM,
    LOWER,
    MIN_RELATIVE_STEP,
    MIN_STEP,
    OBJECTIVE_FIELDS,
    PANEL,
    PASSING,
    RANGE,
    ROW_FIELDS,
    ROW_LOWER,
    ROW_UPPER,
    SIGN,
    SLACK,
    SLOT_FIELDS,
    STATE_FIELDS,
    STEP,
    STEP_SHARE,
    TILE,
    UNSPLIT_SHARE,
    UPPER,
)
from verifier.bounds.backends.gpu.translation import (
    Block,
    compute_adam_step,
    compute_alpha_gradient,
    compute_excess,
    compute_step_share,
    maximum,
    move_alpha,
    move_beta,
    relax_relu,
)
from verifier.numerics import rounding

_COLUMNS = tl.constexpr(32)  # of a panel, in one matrix product
_PANELS = tl.constexpr(32)  # whose totals are added at once
_LOG_RATE_DECAY = tl.constexpr(math.log(formulas.RATE_DECAY))
_LOG_SQUARE_DECAY = tl.constexpr(math.log(formulas.SQUARE_DECAY))
_ALLOWANCE_FACTOR = tl.constexpr(rounding.FLOAT32_ALLOWANCE_FACTOR)
_MAX_ALLOWANCE = tl.constexpr(rounding.MAX_FLOAT32_ALLOWANCE)
_INFINITY = tl.constexpr(math.inf)
# Triton would compile a kernel again for each integer that is 1 or a multiple of 16.
_SIZES = ("first_panel", "size", "slot_count", "panel_count", "has_columns", "value_count")


@triton.jit
def multiply_panel(
    panels: Block, panel: Block, source: Block, has_columns: Block, precision: tl.constexpr
) -> Block:
    """Return PANEL x TILE. `source` points at the tile's first variable."""
    start = tl.load(panels.indptr + panel)
    stop = tl.where(has_columns > 0, tl.load(panels.indptr + panel + 1), start)
    product = tl.zeros((PANEL, TILE), tl.float32)
    for first in range(start, stop, _COLUMNS):
        entries = first + tl.arange(0, _COLUMNS)
        is_entry = entries < stop
        columns = tl.load(panels.columns + entries, is_entry, 0)
        weight_offsets = entries[None, :].to(tl.int64) * PANEL + tl.arange(0, PANEL)[:, None]
        weights = tl.load(panels.weights + weight_offsets, is_entry[None, :], 0.0)
        source_offsets = columns[:, None] * TILE + tl.arange(0, TILE)[None, :]
        operands = tl.load(source + source_offsets, is_entry[:, None], 0.0)
        product = tl.dot(weights, operands, product, input_precision=precision)
    return product


@triton.jit(do_not_specialize=_SIZES)
def run_backward_layer(
    panels: Block,
    relaxation: Block,
    workspace: Block,
    first_panel: Block,
    size: Block,
    slot_count: Block,
    panel_count: Block,
    has_columns: Block,
    is_final: tl.constexpr,
) -> None:
    """With `is_final`, use each problem's best multipliers, and leave them in ALPHA and BETA."""
    panel = first_panel + tl.program_id(0)
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)[None, :]
    mu_source = workspace.mu + tile * size * TILE
    lam = multiply_panel(panels, panel, mu_source, has_columns, "ieee" if is_final else "tf32")
    rows = tl.load(panels.rows + panel * PANEL + tl.arange(0, PANEL))[:, None]
    is_row = rows >= 0
    slots = tl.load(relaxation.slot_of + rows, is_row, DEAD)
    is_slot = slots >= 0
    objective = workspace.objective + tile * OBJECTIVE_FIELDS * TILE + lanes
    state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE + lanes
    alpha = tl.load(state + ALPHA * TILE, is_slot, 0.0)
    beta = tl.load(state + BETA * TILE, is_slot, 0.0)
    if is_final:
        is_stale = is_slot & (tl.load(objective + IS_BEST * TILE) == 0)
        alpha = tl.where(is_stale, tl.load(state + BEST_ALPHA * TILE, is_stale, 0.0), alpha)
        beta = tl.where(is_stale, tl.load(state + BEST_BETA * TILE, is_stale, 0.0), beta)
        tl.store(state + ALPHA * TILE, alpha, is_stale)
        tl.store(state + BETA * TILE, beta, is_stale)
    low = tl.load(state + LOWER * TILE, is_slot, 0.0)
    high = tl.load(state + UPPER * TILE, is_slot, 0.0)
    is_fixed = tl.load(state + IS_FIXED * TILE, is_slot, 0.0)
    tl.store(state + LAM * TILE, lam, is_slot)
    mu, total, _slope, _intercept = relax_relu(lam, low, high, is_fixed, alpha, beta)
    # A row that the objective does not read adds nothing, even if its bounds are infinite.
    is_used = is_slot & ~((lam == 0) & (beta == 0))
    mu = tl.where(is_used, mu, tl.where(slots == PASSING, lam, 0.0))
    total = tl.where(is_used, total, 0.0)

    fields = relaxation.rows + rows * ROW_FIELDS
    is_input = slots == INPUT
    input_lower = tl.load(fields + ROW_LOWER, is_input, 0.0)
    corner = tl.where(lam > 0, input_lower, tl.load(fields + ROW_UPPER, is_input, 0.0))
    offsets = (tile * size + rows) * TILE + lanes
    tl.store(workspace.activations + offsets, corner, is_input)
    total = tl.where(is_input, lam * corner, total)

    is_target = is_row & (tl.load(workspace.target + tile * TILE + lanes) == rows)
    seed = tl.where(is_target, tl.load(objective + SIGN * TILE), 0.0)
    magnitude = tl.abs(mu) + tl.abs(seed)
    mu += seed
    tl.store(workspace.mu + offsets, mu, is_row & ~is_input)
    is_unread = magnitude == 0
    total += tl.where(is_unread, 0.0, mu * tl.load(fields + BIAS, is_row, 0.0))
    allowance = tl.where(is_unread, 0.0, magnitude * tl.load(fields + SLACK, is_row, 0.0))
    totals = workspace.totals + (tile * panel_count + panel) * 2 * TILE + tl.arange(0, TILE)
    tl.store(totals, tl.sum(total, 0))
    tl.store(totals + TILE, tl.sum(allowance, 0))


@triton.jit(do_not_specialize=_SIZES)
def update_bounds(
    relaxation: Block, workspace: Block, panel_count: Block, is_final: tl.constexpr
) -> None:
    """Add up the panels' totals. With `is_final`, the result replaces the search's estimates."""
    tile = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    totals = tl.zeros((_PANELS, TILE), tl.float64)
    allowances = tl.zeros((_PANELS, TILE), tl.float64)
    for first in range(0, panel_count, _PANELS):
        panels = first + tl.arange(0, _PANELS)[:, None]
        parts = workspace.totals + (tile * panel_count + panels) * 2 * TILE + lanes[None, :]
        totals += tl.load(parts, panels < panel_count, 0.0).to(tl.float64)
        allowances += tl.load(parts + TILE, panels < panel_count, 0.0).to(tl.float64)
    allowance = tl.sum(allowances, 0)
    bound = tl.sum(totals, 0) - allowance * _ALLOWANCE_FACTOR - tl.load(relaxation.underflow_error)
    bound = tl.where((allowance < _MAX_ALLOWANCE) & (bound < _INFINITY), bound, -_INFINITY)
    bounds = workspace.bound + tile * TILE + lanes
    if not is_final:
        objective = workspace.objective + tile * OBJECTIVE_FIELDS * TILE + lanes
        step = tl.load(objective + STEP * TILE) + 1
        best_bound = tl.load(bounds)
        is_best = (bound > best_bound) | (step == 0)
        bound = tl.where(is_best, bound, best_bound)
        distance = tl.load(objective + GOAL * TILE) - bound.to(tl.float32)
        share = compute_step_share(distance, tl.load(objective + GAP * TILE))
        tl.debug_barrier()  # several threads read each of the values that one of them replaces
        tl.store(objective + STEP * TILE, step)
        tl.store(objective + IS_BEST * TILE, is_best.to(tl.float32))
        tl.store(objective + STEP_SHARE * TILE, share)
    tl.store(bounds, bound)


@triton.jit(do_not_specialize=_SIZES)
def run_forward_layer(
    panels: Block,
    relaxation: Block,
    workspace: Block,
    first_panel: Block,
    size: Block,
    slot_count: Block,
    value_count: Block,
) -> None:
    """Evaluate the relaxed layer at the corner, and move each slot's alpha and beta."""
    panel = first_panel + tl.program_id(0)
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)[None, :]
    z = multiply_panel(panels, panel, workspace.activations + tile * size * TILE, 1, "tf32")
    rows = tl.load(panels.rows + panel * PANEL + tl.arange(0, PANEL))[:, None]
    is_row = rows >= 0
    z += tl.load(relaxation.rows + rows * ROW_FIELDS + BIAS, is_row, 0.0)
    slots = tl.load(relaxation.slot_of + rows, is_row, DEAD)
    is_slot = slots >= 0
    objective = workspace.objective + tile * OBJECTIVE_FIELDS * TILE + lanes
    state = workspace.state + (tile * slot_count + slots) * STATE_FIELDS * TILE + lanes
    lam = tl.load(state + LAM * TILE, is_slot, 0.0)
    low = tl.load(state + LOWER * TILE, is_slot, 0.0)
    high = tl.load(state + UPPER * TILE, is_slot, 0.0)
    is_fixed = tl.load(state + IS_FIXED * TILE, is_slot, 0.0)
    alpha = tl.load(state + ALPHA * TILE, is_slot, 0.0)
    beta = tl.load(state + BETA * TILE, is_slot, 0.0)
    _mu, _term, slope, intercept = relax_relu(lam, low, high, is_fixed, alpha, beta)
    offsets = (tile * size + rows) * TILE + lanes
    is_input = slots == INPUT
    value = tl.where(is_slot, slope * z + intercept, tl.where(slots == PASSING, z, 0.0))
    value = tl.where(is_input, tl.load(workspace.activations + offsets, is_input, 0.0), value)
    tl.store(workspace.activations + offsets, value, is_row & ~is_input)
    step = tl.load(objective + STEP * TILE)
    is_averaged = is_row & (rows < value_count)
    means = workspace.mean_values + (tile * value_count + rows) * TILE + lanes
    mean = tl.load(means, is_averaged & (step > 0), 0.0)
    tl.store(means, mean + (value - mean) * 2 / (step + 2), is_averaged)  # later corners count more

    is_best = is_slot & (tl.load(objective + IS_BEST * TILE) > 0)
    tl.store(state + BEST_ALPHA * TILE, alpha, is_best)
    tl.store(state + BEST_BETA * TILE, beta, is_best)
    rate = tl.load(objective + STEP_SHARE * TILE) * tl.exp(step * _LOG_RATE_DECAY)
    fields = relaxation.rows + rows * ROW_FIELDS
    width = tl.load(fields + ROW_UPPER, is_slot, 1.0) - tl.load(fields + ROW_LOWER, is_slot, 0.0)
    inverse_width = 1.0 / maximum(width, 1e-30)
    gradient = compute_alpha_gradient(lam, z, inverse_width)
    direction = _advance_moments(state + ALPHA_MOMENTS * TILE, is_slot, gradient, step)
    tl.store(state + ALPHA * TILE, _round_alpha(move_alpha(alpha, direction * rate)), is_slot)
    excess = compute_excess(beta, z, low, high)
    direction = _advance_moments(state + BETA_MOMENTS * TILE, is_slot, excess * inverse_width, step)
    step_sizes = relaxation.slots + slots * SLOT_FIELDS
    relative_step = tl.load(step_sizes + MIN_RELATIVE_STEP, is_slot, 0.0) * inverse_width
    min_size = tl.load(objective + RANGE * TILE) * relative_step
    min_size += tl.load(step_sizes + MIN_STEP, is_slot, 0.0)
    unsplit_share = tl.load(step_sizes + UNSPLIT_SHARE, is_slot, 0.0)
    beta = move_beta(beta, direction * rate, excess, lam, min_size, is_fixed, unsplit_share)
    tl.store(state + BETA * TILE, _round_beta(beta), is_slot)


@triton.jit
def _advance_moments(moments: Block, is_slot: Block, gradient: Block, step: Block) -> Block:
    """Return Adam's direction. The moments count as 0 at the first step."""
    has_moments = is_slot & (step > 0)
    direction, mean, square = compute_adam_step(
        gradient,
        tl.load(moments, has_moments, 0.0),
        tl.load(moments + TILE, has_moments, 0.0),
        1.0 / (1.0 - tl.exp((step + 1) * _LOG_SQUARE_DECAY)),
    )
    tl.store(moments, mean, is_slot)
    tl.store(moments + TILE, square, is_slot)
    return direction


@triton.jit
def _round_alpha(alpha: Block) -> Block:
    """The nearest multiple of 1 / 255."""
    return tl.floor(alpha * 255 + 0.5) * (1 / 255)


@triton.jit
def _round_beta(beta: Block) -> Block:
    """The nearest number of 8 significant bits."""
    bits = (beta.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    return bits.to(tl.float32, bitcast=True)
