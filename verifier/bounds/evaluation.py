"""A network's values and gradients, for 16 points at a time in float32."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats
from verifier.bounds.blocked_matrix import PANEL_ROWS, BlockedSparseMatrix, multiply_panel
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.graph import LINEAR, RELU, get_factors
from verifier.network.nonlinear_operators import PRODUCT, evaluate_scalar, is_smooth
from verifier.numerics.jit import inner, kernel, subroutine
from verifier.numerics.simd import FLOAT32_LANES as LANES
from verifier.numerics.simd import allocate_lanes, fill, if_greater, load, maximum, store

_MIN_SLOPE = 1e-9


class PackedNetwork(NamedTuple):
    forward: BlockedSparseMatrix
    backward: BlockedSparseMatrix
    bias: Array
    kind: Array
    input_count: int
    first_atom: int
    factors: Array  # 2 x variables, for the products; with no columns if there are none
    is_smooth: bool


class EvaluationScratch(NamedTuple):
    sums: Array
    slopes: Array  # of each smooth variable, at the last forward pass
    pending: Array  # the gradient that products have passed to each variable


def pack_network(network: BoundedNetwork) -> PackedNetwork:
    has_products = (network.kind == PRODUCT).any()
    factors = np.zeros((2, network.size if has_products else 0), np.int32)
    for layer in network.layers if has_products else ():
        if layer.stop > layer.start and network.kind[layer.start] == PRODUCT:
            factors[:, layer] = get_factors(network.weights, layer)
    return PackedNetwork(
        forward=network.system.forward,
        backward=network.system.backward,
        bias=network.bias.astype(np.float32),
        kind=network.kind,
        input_count=network.input_count,
        first_atom=network.first_atom,
        factors=factors,
        is_smooth=bool(is_smooth(network.kind).any()),
    )


@kernel
def allocate_scratch(packed: PackedNetwork) -> EvaluationScratch:
    return EvaluationScratch(
        allocate_lanes(PANEL_ROWS, np.float32),
        allocate_lanes(len(packed.bias) if packed.is_smooth else 0, np.float32),
        allocate_lanes(packed.factors.shape[1], np.float32),
    )


def evaluate_pre_activations(network: BoundedNetwork, points: Floats) -> Floats:
    """Return z for each variable (rows) at each of `points` (columns)."""
    z = np.empty((len(points), network.size), np.float32)
    _evaluate_points(pack_network(network), np.ascontiguousarray(points, np.float32), z)
    return z.T


@kernel
def _evaluate_points(packed: PackedNetwork, points: Array, result: Array) -> None:
    values = allocate_lanes(len(packed.bias), np.float32)
    z = allocate_lanes(len(packed.bias), np.float32)
    scratch = allocate_scratch(packed)
    for first in range(0, len(points), LANES):
        lane_count = min(LANES, len(points) - first)
        for lane in range(lane_count):
            for row in range(packed.input_count):
                values[row, lane] = z[row, lane] = points[first + lane, row]
        run_forward(packed, values, z, scratch)
        for lane in range(lane_count):
            for row in range(len(z)):
                result[first + lane, row] = z[row, lane]


@inner
def run_forward(packed: PackedNetwork, values: Array, z: Array, scratch: EvaluationScratch) -> None:
    """Fill in `values` and `z` from the inputs' values."""
    panels = packed.forward
    sums = scratch.sums
    for panel in range(len(panels.rows)):
        if panels.rows[panel, 0] < packed.input_count:
            continue
        multiply_panel(panels, panel, values, sums)
        for offset in range(PANEL_ROWS):
            row = panels.rows[panel, offset]
            if row >= 0:
                value = load(sums, offset) + packed.bias[row]
                kind = packed.kind[row]
                store(z, row, value)
                if kind == RELU:
                    value = maximum(value, 0)
                elif kind == PRODUCT:
                    value = load(values, packed.factors[0, row])
                    value *= load(values, packed.factors[1, row])
                store(values, row, value)
                if kind != LINEAR and kind != RELU and kind != PRODUCT:
                    _evaluate_lanes(kind, values, scratch.slopes, row)


@subroutine
def _evaluate_lanes(kind: int, values: Array, slopes: Array, row: int) -> None:
    """Replace z by f(z) in `values`. A flat function keeps a slope, so that a gradient passes."""
    for lane in range(LANES):
        value, slope = evaluate_scalar(kind, values[row, lane])
        values[row, lane] = value
        slopes[row, lane] = _MIN_SLOPE if abs(slope) < _MIN_SLOPE else slope


@inner
def run_backward(
    packed: PackedNetwork, values: Array, gradient: Array, scratch: EvaluationScratch, leak: float
) -> None:
    """Fill in `gradient` from the atoms' entries. An inactive ReLU has the slope `leak`."""
    panels = packed.backward
    sums = scratch.sums
    for panel in range(len(panels.rows) - 1, -1, -1):
        if panels.rows[panel, 0] >= packed.first_atom:
            continue
        multiply_panel(panels, panel, gradient, sums)
        for offset in range(PANEL_ROWS):
            row = panels.rows[panel, offset]
            if row >= 0:
                slope = load(sums, offset)
                value = load(values, row)
                kind = packed.kind[row]
                if len(scratch.pending):
                    slope += load(scratch.pending, row)
                    store(scratch.pending, row, 0)
                if kind == RELU:
                    slope = if_greater(value, 0, slope, slope * leak)
                elif kind == PRODUCT:
                    for side in range(2):
                        factor = packed.factors[side, row]
                        share = slope * load(values, packed.factors[1 - side, row])
                        store(scratch.pending, factor, load(scratch.pending, factor) + share)
                    slope = fill(slope, 0)
                elif kind != LINEAR:
                    slope *= load(scratch.slopes, row)
                store(gradient, row, slope)
