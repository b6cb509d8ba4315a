"""Triton kernels for one step of descent. One launch takes one layer through one pass."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from verifier.attack import descent
from verifier.bounds.backends.gpu.buffers import PANEL, TILE
from verifier.bounds.backends.gpu.device import Buffer
from verifier.bounds.backends.gpu.passes import multiply_panel
from verifier.bounds.backends.gpu.translation import Block, maximum, minimum

_INFINITY = tl.constexpr(math.inf)
_MOMENTUM_DECAY = tl.constexpr(descent.MOMENTUM_DECAY)
# Triton would compile a kernel again for each integer that is 1 or a multiple of 16.
_SIZES = ("first_panel", "size", "input_count", "first_atom", "disjunct_count")


class DeviceObjective(NamedTuple):
    bias: Buffer
    is_relu: Buffer
    lower: Buffer  # of the input box
    upper: Buffer
    indptr: Buffer  # with `atoms`, the CSR structure of disjuncts x variables
    atoms: Buffer


class DescentState(NamedTuple):
    activations: Buffer  # tiles x variables x TILE
    gradient: Buffer  # likewise. At the inputs, it is the momentum.
    best_points: Buffer  # tiles x inputs x TILE
    margins: Buffer  # of each point's best iterate
    is_best: Buffer  # whether each point's present iterate is its best
    target_disjuncts: Buffer


@triton.jit(do_not_specialize=_SIZES)
def evaluate_layer(
    panels: Block, objective: Block, state: Block, first_panel: Block, size: Block
) -> None:
    """In IEEE float32, as TF32 would misjudge a margin that is near 0."""
    panel = first_panel + tl.program_id(0)
    activations = state.activations + tl.program_id(1).to(tl.int64) * size * TILE
    z = multiply_panel(panels, panel, activations, 1, "ieee")
    rows = tl.load(panels.rows + panel * PANEL + tl.arange(0, PANEL))[:, None]
    z += tl.load(objective.bias + rows, rows >= 0, 0.0)
    is_relu = tl.load(objective.is_relu + rows, rows >= 0, 0) != 0
    offsets = rows * TILE + tl.arange(0, TILE)[None, :]
    tl.store(activations + offsets, tl.where(is_relu, maximum(z, 0.0), z), rows >= 0)


@triton.jit(do_not_specialize=_SIZES)
def update_margins(
    objective: Block, state: Block, size: Block, first_atom: Block, disjunct_count: Block
) -> None:
    """Also set the atoms' gradient to 1 for the largest atom of each target, and else to 0."""
    tile = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, TILE)
    points = tile * TILE + lanes
    offsets = tile * size * TILE + lanes
    targets = tl.load(state.target_disjuncts + points)
    margin = tl.full((TILE,), _INFINITY, tl.float32)
    target_atom = tl.full((TILE,), -1, tl.int32)
    for disjunct in range(disjunct_count):
        largest = tl.full((TILE,), -_INFINITY, tl.float32)
        start = tl.load(objective.indptr + disjunct)
        for entry in range(start, tl.load(objective.indptr + disjunct + 1)):
            atom = tl.load(objective.atoms + entry)
            value = tl.load(state.activations + offsets + atom * TILE)
            target_atom = tl.where((targets == disjunct) & (value > largest), atom, target_atom)
            largest = maximum(largest, value)
        margin = minimum(largest, margin)
    for row in range(first_atom, size):
        tl.store(state.gradient + offsets + row * TILE, (target_atom == row).to(tl.float32))
    is_best = margin < tl.load(state.margins + points)
    tl.debug_barrier()  # several threads read each margin that one of them replaces
    tl.store(state.is_best + points, is_best.to(tl.int32))
    tl.store(state.margins + points, margin, is_best)


@triton.jit(do_not_specialize=_SIZES)
def differentiate_layer(
    panels: Block, objective: Block, state: Block, first_panel: Block, size: Block, leak: Block
) -> None:
    """An inactive ReLU has the slope `leak`."""
    panel = first_panel + tl.program_id(0)
    first = tl.program_id(1).to(tl.int64) * size * TILE
    gradient = multiply_panel(panels, panel, state.gradient + first, 1, "tf32")
    rows = tl.load(panels.rows + panel * PANEL + tl.arange(0, PANEL))[:, None]
    offsets = first + rows * TILE + tl.arange(0, TILE)[None, :]
    is_relu = tl.load(objective.is_relu + rows, rows >= 0, 0) != 0
    is_inactive = tl.load(state.activations + offsets, is_relu, 1.0) <= 0
    tl.store(state.gradient + offsets, tl.where(is_inactive, gradient * leak, gradient), rows >= 0)


@triton.jit(do_not_specialize=_SIZES)
def move_inputs(
    panels: Block, objective: Block, state: Block, size: Block, input_count: Block, step_size: Block
) -> None:
    """Save the iterates that are best, and then move against the sign of the momentum."""
    panel = tl.program_id(0)
    tile = tl.program_id(1).to(tl.int64)
    lanes = tl.arange(0, TILE)[None, :]
    gradient = multiply_panel(panels, panel, state.gradient + tile * size * TILE, 1, "tf32")
    rows = tl.load(panels.rows + panel * PANEL + tl.arange(0, PANEL))[:, None]
    is_row = rows >= 0
    offsets = (tile * size + rows) * TILE + lanes
    point = tl.load(state.activations + offsets, is_row, 0.0)
    is_best = is_row & (tl.load(state.is_best + tile * TILE + lanes) != 0)
    tl.store(state.best_points + (tile * input_count + rows) * TILE + lanes, point, is_best)
    momentum = tl.load(state.gradient + offsets, is_row, 0.0) * _MOMENTUM_DECAY + gradient
    tl.store(state.gradient + offsets, momentum, is_row)
    lower = tl.load(objective.lower + rows, is_row, 0.0)
    upper = tl.load(objective.upper + rows, is_row, 0.0)
    step = (upper - lower) * step_size
    point += tl.where(momentum > 0, -step, tl.where(momentum < 0, step, 0.0))
    tl.store(state.activations + offsets, minimum(maximum(point, lower), upper), is_row)
