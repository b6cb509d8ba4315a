"""The dual bound of backends/protocol.py, for 16 problems at a time in float32.

The backward pass computes the bound. The forward pass, at the minimising corner, gives
supergradients for alpha and beta, which Adam follows. Each |mu| also pays for its row's `slack`,
which covers all the rounding in this file.
"""

import numpy as np

from verifier.arrays import Array
from verifier.bounds.backends.cpu.workspace import (
    ALPHA,
    ALPHA_MOMENTS,
    BETA,
    BETA_MOMENTS,
    FIELD_COUNT,
    GAP,
    INTERCEPT,
    IS_BEST,
    IS_FIXED,
    LAM,
    LOWER,
    RANGE,
    SLOPE,
    STEP_SHARE,
    UPPER,
    KernelWorkspace,
    Relaxation,
    allocate_workspace,
    keep_best_multipliers,
    load_problems,
    save_solutions,
)
from verifier.bounds.backends.formulas import (
    RATE_DECAY,
    SQUARE_DECAY,
    compute_adam_step,
    compute_alpha_gradient,
    compute_excess,
    compute_step_share,
    move_alpha,
    move_beta,
    relax_relu,
)
from verifier.bounds.backends.protocol import (
    DEAD,
    INPUT,
    MIN_RELATIVE_STEP,
    MIN_STEP,
    PASSING,
    UNSPLIT_SHARE,
    DualSolution,
    Multipliers,
    ProblemBatch,
)
from verifier.bounds.blocked_matrix import PANEL_ROWS, multiply_panel
from verifier.bounds.splits import SplitTable
from verifier.numerics.jit import inner, kernel
from verifier.numerics.rounding import (
    FLOAT32_ALLOWANCE_FACTOR,
    FLOAT32_SUMMED_TERMS,
    MAX_FLOAT32_ALLOWANCE,
)
from verifier.numerics.simd import FLOAT32_LANES as LANES
from verifier.numerics.simd import Lanes, absolute, fill, if_greater, load, store

# Float32 sums move to float64 this often. Each row adds two terms.
_FLUSH_PANELS = (FLOAT32_SUMMED_TERMS - 16) // (2 * PANEL_ROWS)
# The work of a matrix entry and of a panel in one pass, of copying a slot, and of allocating a row.
_ENTRY_WORK, _PANEL_WORK, _SLOT_WORK, _ROW_WORK = 1.5e-9, 6e-8, 6e-8, 1.5e-8


@kernel
def solve_problems(
    relaxation: Relaxation,
    splits: SplitTable,
    multipliers: Multipliers,
    problems: ProblemBatch,
    solution: DualSolution,
    start: int,
    stop: int,
    steps: int,
    goal: float,
) -> float:
    """Fill in `solution` for the problems from `start` to `stop`, and return the work."""
    workspace = allocate_workspace(relaxation, solution)
    work = _ROW_WORK * len(relaxation.bias)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        load_problems(relaxation, splits, multipliers, problems, workspace, first, count)
        for step in range(steps + 1):
            pass_work = _run_backward_pass(relaxation, workspace)
            min_bound = _update_bounds(relaxation, workspace, solution.bound, first, count)
            if min_bound > goal or step == steps:
                break
            _set_step_shares(workspace, solution.bound, first, count, goal)
            _run_forward_pass(relaxation, workspace, step)
        work += (2 * step + 1) * pass_work + _SLOT_WORK * len(relaxation.rows)
        save_solutions(
            relaxation, multipliers, problems, solution, workspace, first, count, step == 0
        )
    return work


@inner
def _run_backward_pass(relaxation: Relaxation, workspace: KernelWorkspace) -> float:
    """Leave the bound and its rounding allowance in workspace.totals, and return the work."""
    panels = relaxation.backward
    total = allowance = zero = fill(load(workspace.sums, 0), 0)
    panel_count = entry_count = 0
    for lane in range(LANES):
        workspace.totals[0, lane] = workspace.totals[1, lane] = 0
    for panel in range(len(panels.rows) - 1, -1, -1):
        if not workspace.backward_needed[panel]:
            continue
        multiply_panel(panels, panel, workspace.mu, workspace.sums)
        for r in range(PANEL_ROWS):
            row = panels.rows[panel, r]
            if row < 0 or not workspace.is_needed[row]:
                continue
            lam = load(workspace.sums, r)
            slot = relaxation.slot[row]
            if slot == INPUT:
                corner = if_greater(lam, 0, relaxation.lower[row], relaxation.upper[row])
                store(workspace.values, row, corner)
                total += lam * corner
                continue
            mu = lam if slot == PASSING else zero
            if slot >= 0:
                mu, term = _relax_slot(workspace.state, slot * FIELD_COUNT, lam)
                total += term
            magnitude = absolute(mu)
            if workspace.seed_of[row]:
                seed = load(workspace.seeds, workspace.seed_of[row])
                mu += seed
                magnitude += absolute(seed)
            store(workspace.mu, row, mu)
            total += mu * relaxation.bias[row]
            allowance += magnitude * relaxation.slack[row]
        panel_count += 1
        entry_count += panels.indptr[panel + 1] - panels.indptr[panel]
        if panel_count % _FLUSH_PANELS == 0:
            _flush_totals(workspace, total, allowance)
            total = allowance = zero
    _flush_totals(workspace, total, allowance)
    return _PANEL_WORK * panel_count + _ENTRY_WORK * entry_count


@inner
def _relax_slot(state: Array, base: int, lam: Lanes) -> tuple[Lanes, Lanes]:
    """Return a slot's mu and its term of the bound, and save its line for the forward pass."""
    mu, term, slope, intercept = relax_relu(
        lam,
        load(state, base + LOWER),
        load(state, base + UPPER),
        load(state, base + IS_FIXED),
        load(state, base + ALPHA),
        load(state, base + BETA),
    )
    store(state, base + LAM, lam)
    store(state, base + SLOPE, slope)
    store(state, base + INTERCEPT, intercept)
    return mu, term


@inner
def _flush_totals(workspace: KernelWorkspace, total: Lanes, allowance: Lanes) -> None:
    store(workspace.sums, 0, total)
    store(workspace.sums, 1, allowance)
    for lane in range(LANES):
        workspace.totals[0, lane] += workspace.sums[0, lane]
        workspace.totals[1, lane] += workspace.sums[1, lane]


@inner
def _update_bounds(
    relaxation: Relaxation, workspace: KernelWorkspace, bounds: Array, first: int, count: int
) -> float:
    """Keep each problem's best bound, and return the least of them."""
    min_bound = np.inf
    for lane in range(count):
        allowance = workspace.totals[1, lane]
        margin = FLOAT32_ALLOWANCE_FACTOR * allowance + relaxation.underflow_error
        bound = workspace.totals[0, lane] - margin
        is_better = allowance < MAX_FLOAT32_ALLOWANCE and bounds[first + lane] < bound < np.inf
        workspace.objective[IS_BEST, lane] = is_better
        if is_better:
            bounds[first + lane] = bound
        min_bound = min(min_bound, bounds[first + lane])
    return min_bound


@inner
def _set_step_shares(
    workspace: KernelWorkspace, bounds: Array, first: int, count: int, goal: float
) -> None:
    for lane in range(count):
        workspace.objective[STEP_SHARE, lane] = goal - bounds[first + lane]
    distance = load(workspace.objective, STEP_SHARE)
    share = compute_step_share(distance, load(workspace.objective, GAP))
    store(workspace.objective, STEP_SHARE, share)


@inner
def _run_forward_pass(relaxation: Relaxation, workspace: KernelWorkspace, step: int) -> None:
    """Evaluate the relaxed network at the corner, and move each slot's alpha and beta."""
    panels = relaxation.forward
    state = workspace.state
    rate = load(workspace.objective, STEP_SHARE) * RATE_DECAY**step
    inverse_correction = 1 / (1 - SQUARE_DECAY ** (step + 1))
    for panel in range(len(panels.rows)):
        if not workspace.forward_needed[panel] or relaxation.slot[panels.rows[panel, 0]] == INPUT:
            continue
        multiply_panel(panels, panel, workspace.values, workspace.sums)
        for r in range(PANEL_ROWS):
            row = panels.rows[panel, r]
            if row < 0 or not workspace.is_needed[row] or relaxation.slot[row] == DEAD:
                continue
            z = load(workspace.sums, r) + relaxation.bias[row]
            if relaxation.slot[row] == PASSING:
                store(workspace.values, row, z)
            else:
                base = relaxation.slot[row] * FIELD_COUNT
                value = load(state, base + SLOPE) * z + load(state, base + INTERCEPT)
                store(workspace.values, row, value)
                keep_best_multipliers(workspace, base)
                _update_multipliers(relaxation, workspace, row, z, rate, inverse_correction)
    weight = 2 / (step + 2)  # later corners count for more in the mean
    for row in range(len(workspace.mean_values)):
        mean = load(workspace.mean_values, row)
        store(workspace.mean_values, row, mean + (load(workspace.values, row) - mean) * weight)


@inner
def _update_multipliers(
    relaxation: Relaxation,
    workspace: KernelWorkspace,
    row: int,
    z: Lanes,
    rate: Lanes,
    inverse_correction: float,
) -> None:
    state = workspace.state
    slot = relaxation.slot[row]
    base = slot * FIELD_COUNT
    lam = load(state, base + LAM)
    inverse_width = 1 / max(relaxation.upper[row] - relaxation.lower[row], 1e-30)
    gradient = compute_alpha_gradient(lam, z, inverse_width)
    step = _advance_moments(state, base + ALPHA_MOMENTS, gradient, inverse_correction) * rate
    store(state, base + ALPHA, _round_alpha(move_alpha(load(state, base + ALPHA), step)))
    beta = load(state, base + BETA)
    excess = compute_excess(beta, z, load(state, base + LOWER), load(state, base + UPPER))
    gradient = excess * inverse_width
    step = _advance_moments(state, base + BETA_MOMENTS, gradient, inverse_correction) * rate
    relative_step = relaxation.step_sizes[MIN_RELATIVE_STEP, slot] * inverse_width
    min_size = load(workspace.objective, RANGE) * relative_step
    min_size += relaxation.step_sizes[MIN_STEP, slot]
    is_fixed = load(state, base + IS_FIXED)
    unsplit_share = relaxation.step_sizes[UNSPLIT_SHARE, slot]
    beta = move_beta(beta, step, excess, lam, min_size, is_fixed, unsplit_share)
    store(state, base + BETA, _round_beta(beta))


@inner
def _round_alpha(alpha: Lanes) -> Lanes:
    """The nearest multiple of 1 / 255."""
    return (alpha * 255 + 1.5 * 2**23 - 1.5 * 2**23) * (1 / 255)


@inner
def _round_beta(beta: Lanes) -> Lanes:
    """The nearest number of 8 significant bits, by Veltkamp's splitting."""
    scaled = beta * (2**16 + 1)
    return scaled - (scaled - beta)


@inner
def _advance_moments(state: Array, index: int, gradient: Lanes, inverse_correction: float) -> Lanes:
    """Return Adam's direction, for the moments that start at field `index`."""
    direction, mean, square = compute_adam_step(
        gradient, load(state, index), load(state, index + 1), inverse_correction
    )
    store(state, index, mean)
    store(state, index + 1, square)
    return direction
