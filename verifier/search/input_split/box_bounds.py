"""Bounds within one box: removes the inactive ReLUs, and back-substitutes on the remainder.

Active ReLUs are kept. Substituting them would make the rows dense, and compound their errors.

`matrix` is rows x columns. Its columns are the constant, the inputs and then the neurons, which
start at `first_neuron`. `neurons` is fields x rows, and `box` is (lower, upper) x inputs.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.numerics.jit import inner
from verifier.numerics.rounding import CHORD_ERROR, TERM_ERROR, UNDERFLOW_ERROR
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import (
    Lanes,
    absolute,
    allocate_lanes,
    fill,
    if_greater,
    load,
    minimum,
    multiply_add,
    store,
)

# The fields of a neuron. Its value is max(z, FLOOR), and VARIABLE is its index in the network.
# Besides the constant, the rows of a layer use the columns from FIRST_COLUMN to STOP_COLUMN.
LOWER, UPPER, FLOOR, LAYER, FIRST_COLUMN, STOP_COLUMN = range(6)
FIXED_ERROR, ERROR_OFFSET, ERROR_FACTOR, VARIABLE = range(6, 10)
# These fields are computed again in each box. INTERCEPT is 0 for a stable neuron.
# ERROR = FIXED_ERROR + max(ERROR_OFFSET + ERROR_FACTOR * |weights| @ |v|, 0).
ERROR, CHORD, INTERCEPT, NEURON_FIELDS = range(10, 14)
# For symmetric bounds, the lower slope must not depend on their rounding.
_TIE_BREAK = 1 + 2.0**-20
_BATCH_ROWS = LANES // 2  # a row takes one lane for its lower bound, and one for its upper bound


class Scratch(NamedTuple):
    parent_columns: Array  # for each column of the child, the parent's column
    child_columns: Array  # for each column of the parent, the number of child columns before it
    ranges: Array  # (midpoint, radius) x columns
    unstable_rows: Array  # of the current layer
    lam: Array  # columns x lanes
    values: Array  # columns x lanes
    alpha: Array  # neurons x lanes
    contributions: Array  # neurons x inputs: the part of a neuron's range that is due to an input
    result: Array  # 2 x lanes
    worst_form: Array  # the linear lower bound of the disjunct with the lowest bound
    worst_gaps: Array  # the amount by which each neuron's relaxation lowers that bound
    point: Array  # the best probed point, followed by its margin
    random_state: Array


def allocate_scratch(input_count: int, row_count: int, column_count: int) -> Scratch:
    return Scratch(
        parent_columns=np.empty(column_count, np.uint32),
        child_columns=np.empty(column_count + 1, np.int64),
        ranges=np.empty((2, column_count)),
        unstable_rows=np.empty(row_count, np.int64),
        lam=allocate_lanes(column_count, np.float64),
        values=allocate_lanes(column_count, np.float64),
        alpha=allocate_lanes(column_count, np.float64),
        contributions=np.zeros((row_count, input_count)),
        result=allocate_lanes(2, np.float64),
        worst_form=np.zeros(1 + input_count),
        worst_gaps=np.zeros(row_count),
        point=np.empty(1 + input_count),
        random_state=np.ones(1, np.int64),
    )


@inner
def reduce_on_box(
    parent_matrix: Array,
    parent_neurons: Array,
    parent_count: int,
    atom_count: int,
    box: Array,
    matrix: Array,
    neurons: Array,
    scratch: Scratch,
) -> int:
    """Write the child's neurons, and then its atoms, to `matrix` and `neurons`.

    The parent has `parent_count` neurons. Return the child's count, or -1 if `box` is infeasible.
    """
    first_neuron = 1 + box.shape[1]
    for column in range(1, first_neuron):
        scratch.parent_columns[column] = scratch.child_columns[column] = column
        _set_range(scratch, column, box[0, column - 1], box[1, column - 1])
    scratch.child_columns[first_neuron] = first_neuron
    start = kept_count = 0
    while start < parent_count:
        stop = start
        offset = kept_count - start
        unstable_count = 0
        while stop < parent_count and parent_neurons[LAYER, stop] == parent_neurons[LAYER, start]:
            row = stop + offset
            _rewrite_row(parent_matrix, parent_neurons, stop, matrix, neurons, row, scratch)
            scratch.unstable_rows[unstable_count] = row
            if neurons[LOWER, row] < neurons[FLOOR, row] < neurons[UPPER, row]:
                unstable_count += 1
            stop += 1
        for first in range(0, unstable_count, _BATCH_ROWS):
            row_count = min(_BATCH_ROWS, unstable_count - first)
            _bound_rows(matrix, neurons, kept_count, first, row_count, box, scratch)
        for parent_row in range(start, stop):
            row = parent_row + offset
            if neurons[LOWER, row] > neurons[UPPER, row]:
                return -1
            if not neurons[UPPER, row] <= neurons[FLOOR, row]:
                _keep_neuron(matrix, neurons, row, kept_count, first_neuron, scratch)
                scratch.parent_columns[first_neuron + kept_count] = first_neuron + parent_row
                kept_count += 1
            scratch.child_columns[first_neuron + parent_row + 1] = first_neuron + kept_count
        start = stop
    for atom in range(atom_count):
        row = kept_count + atom
        parent_row = parent_count + atom
        _rewrite_row(parent_matrix, parent_neurons, parent_row, matrix, neurons, row, scratch)
    return kept_count


@inner
def _set_range(scratch: Scratch, column: int, lower: float, upper: float) -> None:
    scratch.ranges[0, column] = (lower + upper) / 2
    scratch.ranges[1, column] = (upper - lower) / 2


@inner
def get_columns(neurons: Array, row: int) -> range:
    """Return the columns that `row` uses, apart from the constant."""
    return range(np.uint64(neurons[FIRST_COLUMN, row]), np.uint64(neurons[STOP_COLUMN, row]))


@inner
def _rewrite_row(
    parent_matrix: Array,
    parent_neurons: Array,
    parent_row: int,
    matrix: Array,
    neurons: Array,
    row: int,
    scratch: Scratch,
) -> None:
    """Write `parent_row` to `row`, over the child's columns, with its error and interval bounds."""
    for field in range(ERROR):
        neurons[field, row] = parent_neurons[field, parent_row]
    for field in (FIRST_COLUMN, STOP_COLUMN):
        neurons[field, row] = scratch.child_columns[int(parent_neurons[field, parent_row])]
    centre = matrix[row, 0] = parent_matrix[parent_row, 0]
    radius = max_magnitude = 0.0
    for column in get_columns(neurons, row):
        weight = matrix[row, column] = parent_matrix[parent_row, scratch.parent_columns[column]]
        centre += weight * scratch.ranges[0, column]
        radius += abs(weight) * scratch.ranges[1, column]
        max_magnitude += abs(weight * scratch.ranges[0, column])
    max_magnitude += radius
    rounding_error = neurons[ERROR_OFFSET, row] + neurons[ERROR_FACTOR, row] * max_magnitude
    error = neurons[FIXED_ERROR, row] + max(rounding_error, 0.0)
    # This also covers the rounding of the back-substitutions that use the row.
    absolute_sum = max_magnitude + abs(matrix[row, 0]) + error
    error += (len(scratch.parent_columns) + 8) * TERM_ERROR * absolute_sum
    neurons[ERROR, row] = error + UNDERFLOW_ERROR
    _intersect_bounds(neurons, row, centre - radius, centre + radius)


@inner
def _intersect_bounds(neurons: Array, row: int, lower: float, upper: float) -> None:
    """Intersect the bounds of `row` with [`lower`, `upper`], widened by the row's error."""
    if lower - neurons[ERROR, row] > neurons[LOWER, row]:  # false for a NaN
        neurons[LOWER, row] = lower - neurons[ERROR, row]
    if upper + neurons[ERROR, row] < neurons[UPPER, row]:
        neurons[UPPER, row] = upper + neurons[ERROR, row]


@inner
def _bound_rows(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    first: int,
    row_count: int,
    box: Array,
    scratch: Scratch,
) -> None:
    """Bound `row_count` unstable rows from `first`. They read the first `neuron_count` neurons."""
    lam = scratch.lam
    for column in range(1 + box.shape[1] + neuron_count):
        store(lam, column, 0)
    for lane in range(row_count):
        row = scratch.unstable_rows[first + lane]
        lam[0, lane] = matrix[row, 0]
        lam[0, _BATCH_ROWS + lane] = -matrix[row, 0]
        for column in get_columns(neurons, row):
            weight = matrix[row, column]
            lam[column, lane] = weight
            lam[column, _BATCH_ROWS + lane] = -weight
    store(scratch.result, 0, back_substitute(matrix, neurons, neuron_count, box, scratch))
    for lane in range(row_count):
        row = scratch.unstable_rows[first + lane]
        upper_lane = _BATCH_ROWS + lane
        _intersect_bounds(neurons, row, scratch.result[0, lane], -scratch.result[0, upper_lane])
        for axis in range(box.shape[1]):
            slopes = abs(lam[1 + axis, lane]) + abs(lam[1 + axis, upper_lane])
            scratch.contributions[row, axis] = slopes * (box[1, axis] - box[0, axis])


@inner
def _keep_neuron(
    matrix: Array, neurons: Array, row: int, index: int, first_neuron: int, scratch: Scratch
) -> None:
    """Move `row` to the row `index`, and compute its relaxation."""
    if row != index:
        matrix[index, 0] = matrix[row, 0]
        for column in get_columns(neurons, row):
            matrix[index, column] = matrix[row, column]
        for field in range(CHORD):
            neurons[field, index] = neurons[field, row]
        for axis in range(first_neuron - 1):
            scratch.contributions[index, axis] = scratch.contributions[row, axis]
    lower, upper = neurons[LOWER, index], neurons[UPPER, index]
    floor = neurons[FLOOR, index]
    _set_range(scratch, first_neuron + index, max(lower, floor), upper)
    is_linear = lower >= floor
    chord = neurons[CHORD, index] = 1.0 if is_linear else upper / (upper - lower)
    neurons[INTERCEPT, index] = (
        0.0 if is_linear else -chord * lower * (1 + CHORD_ERROR) + upper * CHORD_ERROR
    )
    store(scratch.alpha, index, 1.0 if is_linear or upper > -lower * _TIE_BREAK else 0.0)


@inner
def back_substitute(
    matrix: Array, neurons: Array, neuron_count: int, box: Array, scratch: Scratch
) -> Lanes:
    """Return a lower bound over `box` on each lane's objective, `scratch.lam`.

    The objective reads the first `neuron_count` neurons. On return, the constant and input columns
    of `scratch.lam` are a linear lower bound, and the others are the neurons' coefficients.
    """
    lam = scratch.lam
    first_neuron = 1 + box.shape[1]
    bound = load(lam, 0)
    k = neuron_count - 1
    while k >= 0:
        mu_a, bound = _compute_multiplier(matrix, neurons, k, first_neuron, scratch, bound)
        if k >= 2 and neurons[LAYER, k - 2] == neurons[LAYER, k]:  # three rows share one pass
            mu_b, bound = _compute_multiplier(matrix, neurons, k - 1, first_neuron, scratch, bound)
            mu_c, bound = _compute_multiplier(matrix, neurons, k - 2, first_neuron, scratch, bound)
            for j in get_columns(neurons, k):
                total = multiply_add(mu_a, matrix[k, j], load(lam, j))
                total = multiply_add(mu_b, matrix[k - 1, j], total)
                store(lam, j, multiply_add(mu_c, matrix[k - 2, j], total))
            k -= 3
        else:
            for j in get_columns(neurons, k):
                store(lam, j, multiply_add(mu_a, matrix[k, j], load(lam, j)))
            k -= 1
    store(lam, 0, bound)
    for axis in range(first_neuron - 1):
        slope = load(lam, 1 + axis)
        bound += minimum(slope * box[0, axis], slope * box[1, axis])
    return bound


@inner
def _compute_multiplier(
    matrix: Array, neurons: Array, row: int, first_neuron: int, scratch: Scratch, constant: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the multiplier of `row`, and `constant` plus the row's constant terms."""
    mu = load(scratch.lam, first_neuron + row)
    if neurons[INTERCEPT, row]:
        constant += minimum(mu, 0) * neurons[INTERCEPT, row]
        mu *= if_greater(0, mu, neurons[CHORD, row], load(scratch.alpha, row))
    return mu, constant + (mu * matrix[row, 0] - absolute(mu) * neurons[ERROR, row])


@inner
def evaluate_row(matrix: Array, neurons: Array, row: int, values: Array) -> Lanes:
    """Return the pre-activation of `row` in each lane. `values` is columns x lanes."""
    even = fill(load(values, 0), matrix[row, 0])
    odd = fill(even, 0)
    for column in get_columns(neurons, row):  # two independent sums hide the addition's latency
        even, odd = odd, multiply_add(load(values, column), matrix[row, column], even)
    return even + odd
