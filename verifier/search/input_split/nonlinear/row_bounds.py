"""Bounds on every row of a network, for one box in each SIMD lane.

With x = midpoint + radius t for the inputs, each value has an interval and an affine form
centre + slopes @ t +- error. Each nonlinear row is relaxed on the bounds that these give:

    lower_slope z + lower_offset <= f(z) <= upper_slope z + upper_offset,
    lower_offset <= x y - midpoint(y) x - midpoint(x) y <= upper_offset.

Back-substitution through the relaxations gives the tighter bounds. No sum here has more terms than
there are rows, so `RowSystem.allowance` times the terms' magnitudes covers its float64 rounding.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.network.nonlinear_operators import LINEAR, PRODUCT, RELU, SQRT
from verifier.network.smooth_bounds import bound_deviation, bound_range, compute_chord_slope
from verifier.numerics.jit import inner, subroutine
from verifier.numerics.rounding import MAX_MAGNITUDE, UNDERFLOW_ERROR
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import (
    Lanes,
    absolute,
    allocate_lanes,
    any_nonzero,
    fill,
    if_greater,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
)

# The columns of `RowSystem.constants`. network/enclosure.py defines the error terms.
BIAS, BASE, RATE, OPERAND_RATE, ACTIVATION_ERROR, MAX_BOUND, CONSTANT_COUNT = range(7)
# The fields of a row. MAGNITUDE bounds |v|, and FORM_MAGNITUDE also the sum of its form's terms.
# SLACK bounds |z - weights @ v - bias|, plus the rounding of a bound that substitutes the row.
LOWER, UPPER, SLACK, LOWER_SLOPE, UPPER_SLOPE, LOWER_OFFSET, UPPER_OFFSET = range(7)
ERROR, RADIUS, MAGNITUDE, FORM_MAGNITUDE, CENTRE, MIDPOINT, SLOPES = range(7, 14)
# The rows of `RowState.failure`: the first row that fails, or -1; 1 if it leaves its function's
# domain, or 0 if it overflows; and the bounds of its argument.
FAILED_ROW, IS_DOMAIN_ERROR, FAILED_LOWER, FAILED_UPPER = range(4)
# The counters in `RowState.counts`.
SUBSTITUTED_ENTRIES, SMOOTH_RELAXATIONS = range(2)
_BLOCK_SIZE = 4  # the fields that one pass over a row's entries adds up
_MIN_ERROR_SHARE = 0.25  # of a row's radius, from which it is bounded again by back-substitution
_MAX_SUBSTITUTED_ENTRIES = 100_000_000  # in one batch, so that the deadline is checked in time
# A form's error is attributed to the widest inputs, with this weight beside that of its slopes.
_ERROR_WEIGHT = 0.03
_TIE_BREAK = 1 + 2.0**-20  # for symmetric bounds, a ReLU's slope must not depend on their rounding


class RowSystem(NamedTuple):
    """z = weights @ v + bias. The inputs are the first rows, and the atoms are the last."""

    indptr: Array
    indices: Array
    data: Array
    kind: Array
    constants: Array  # rows x CONSTANT_COUNT
    needs_tight_bounds: Array  # whether a relaxation depends on the bounds of the row's z
    input_count: int
    allowance: float


class RowState(NamedTuple):
    """Each row of these arrays, except in `counts`, has one lane for each box."""

    box: Array  # the lower limits, and then the upper ones
    width_shares: Array  # of the inputs, relative to the root box; they add up to 1
    fields: Array  # `stride` for each row
    shares: Array  # for each nonlinear row, each input's share of the range of its argument
    multipliers: Array  # of the values, during back-substitution
    linear_bounds: Array  # of z and of -z in turn: their constants, and then each input's slopes
    scores: Array  # for each input, its share of the relaxations' gaps in the latest bound
    failure: Array
    counts: Array
    stride: int


def allocate_row_state(system: RowSystem) -> RowState:
    row_count = len(system.kind)
    input_count = system.input_count
    stride = CENTRE + _BLOCK_SIZE * -((CENTRE - SLOPES - input_count) // _BLOCK_SIZE)
    return RowState(
        box=allocate_lanes(2 * input_count, np.float64),
        width_shares=allocate_lanes(input_count, np.float64),
        fields=allocate_lanes(row_count * stride, np.float64),
        shares=allocate_lanes(row_count * input_count, np.float64),
        multipliers=allocate_lanes(row_count, np.float64),
        linear_bounds=allocate_lanes(2 * (1 + input_count), np.float64),
        scores=allocate_lanes(input_count, np.float64),
        failure=allocate_lanes(4, np.float64),
        counts=np.zeros(2, np.int64),
        stride=stride,
    )


@subroutine
def bound_rows(system: RowSystem, state: RowState) -> None:
    """Fill in `state` for its boxes. In a lane with a FAILED_ROW, the later rows are invalid."""
    fields = state.fields
    store(state.failure, FAILED_ROW, -1)
    for row in range(len(system.kind)):
        first = row * state.stride
        kind = system.kind[row]
        if row < system.input_count:
            _bound_input(system, state, row)
        elif kind == PRODUCT:
            _bound_product(system, state, row)
        else:
            _bound_sum(system, state, row)
            if system.needs_tight_bounds[row] and _has_loose_bounds(state, first, kind):
                _tighten_bounds(system, state, row)
        lower = load(fields, first + LOWER)
        upper = load(fields, first + UPPER)
        limit = system.constants[row, MAX_BOUND]
        overflows = if_greater(limit, absolute(lower), if_greater(limit, absolute(upper), 0, 1), 1)
        if any_nonzero(overflows):
            _record_failure(state, row, overflows, 0.0, lower, upper)
        if kind not in (LINEAR, PRODUCT):
            _apply_activation(system, state, row)
        _finish_value(system, state, first)


@inner
def _record_failure(
    state: RowState, row: int, has_failed: Lanes, is_domain_error: float, lower: Lanes, upper: Lanes
) -> None:
    failure = state.failure
    is_first = if_greater(0, load(failure, FAILED_ROW), has_failed, 0)
    store(failure, FAILED_ROW, if_greater(is_first, 0, row, load(failure, FAILED_ROW)))
    previous = load(failure, IS_DOMAIN_ERROR)
    store(failure, IS_DOMAIN_ERROR, if_greater(is_first, 0, is_domain_error, previous))
    store(failure, FAILED_LOWER, if_greater(is_first, 0, lower, load(failure, FAILED_LOWER)))
    store(failure, FAILED_UPPER, if_greater(is_first, 0, upper, load(failure, FAILED_UPPER)))


@inner
def _bound_input(system: RowSystem, state: RowState, row: int) -> None:
    fields = state.fields
    first = row * state.stride
    lower = load(state.box, row)
    upper = load(state.box, system.input_count + row)
    error = maximum(absolute(lower), absolute(upper)) * system.allowance + UNDERFLOW_ERROR
    store(fields, first + LOWER, lower)
    store(fields, first + UPPER, upper)
    store(fields, first + CENTRE, (lower + upper) * 0.5)
    store(fields, first + SLOPES + row, (upper - lower) * 0.5)
    store(fields, first + ERROR, error)


@inner
def _sum_slope_magnitudes(system: RowSystem, fields: Array, first: int) -> Lanes:
    total = fill(load(fields, first), 0)
    for axis in range(system.input_count):
        total += absolute(load(fields, first + SLOPES + axis))
    return total


@inner
def _bound_sum(system: RowSystem, state: RowState, row: int) -> None:
    """Write the form, the bounds and the slack of the row's z."""
    fields = state.fields
    stride = state.stride
    first = row * stride
    start, stop = system.indptr[row], system.indptr[row + 1]
    zero = fill(load(fields, 0), 0)
    for field in range(CENTRE, stride, _BLOCK_SIZE):
        sum0 = sum1 = sum2 = sum3 = zero
        for entry in range(start, stop):
            source = system.indices[entry] * stride + field
            weight = system.data[entry]
            sum0 = multiply_add(load(fields, source), weight, sum0)
            sum1 = multiply_add(load(fields, source + 1), weight, sum1)
            sum2 = multiply_add(load(fields, source + 2), weight, sum2)
            sum3 = multiply_add(load(fields, source + 3), weight, sum3)
        store(fields, first + field, sum0)
        store(fields, first + field + 1, sum1)
        store(fields, first + field + 2, sum2)
        store(fields, first + field + 3, sum3)
    error = radius = magnitude = form_magnitude = max_operand = zero
    for entry in range(start, stop):
        source = system.indices[entry] * stride
        weight = abs(system.data[entry])
        error = multiply_add(load(fields, source + ERROR), weight, error)
        radius = multiply_add(load(fields, source + RADIUS), weight, radius)
        magnitude = multiply_add(load(fields, source + MAGNITUDE), weight, magnitude)
        form_magnitude = multiply_add(load(fields, source + FORM_MAGNITUDE), weight, form_magnitude)
    bias = system.constants[row, BIAS]
    operand_rate = system.constants[row, OPERAND_RATE]
    for entry in range(start, stop if operand_rate else start):
        max_operand = maximum(max_operand, load(fields, system.indices[entry] * stride + MAGNITUDE))
    runtime_error = magnitude * system.constants[row, RATE] + system.constants[row, BASE]
    runtime_error += max_operand * operand_rate
    slack = (form_magnitude + runtime_error + abs(bias)) * system.allowance
    slack += runtime_error + UNDERFLOW_ERROR
    error += slack
    radius += slack
    centre = load(fields, first + CENTRE) + bias
    midpoint = load(fields, first + MIDPOINT) + bias
    form_radius = _sum_slope_magnitudes(system, fields, first) + error
    lower = maximum(centre - form_radius, midpoint - radius)
    upper = minimum(centre + form_radius, midpoint + radius)
    if stop - start == 1 and system.data[start] == 1 and bias == 0:
        # An exact copy keeps its operand's limits, such as the 0 at the end of Sqrt's domain.
        source = system.indices[start] * stride
        lower = if_greater(runtime_error, 0, lower, maximum(load(fields, source + LOWER), lower))
        upper = if_greater(runtime_error, 0, upper, minimum(load(fields, source + UPPER), upper))
    if system.kind[row] == SQRT and bias >= 0:
        # So does an exact sum of non-negative terms.
        min_term = runtime_error * -1
        for entry in range(start, stop):
            operand = load(fields, system.indices[entry] * stride + LOWER)
            min_term = minimum(min_term, operand if system.data[entry] >= 0 else zero - 1)
        lower = if_greater(0, min_term, lower, maximum(zero, lower))
    store(fields, first + LOWER, lower)
    store(fields, first + UPPER, upper)
    store(fields, first + SLACK, slack)
    store(fields, first + ERROR, error)
    store(fields, first + CENTRE, centre)


@inner
def _has_loose_bounds(state: RowState, first: int, kind: int) -> bool:
    lower = load(state.fields, first + LOWER)
    upper = load(state.fields, first + UPPER)
    inherited_error = load(state.fields, first + ERROR) - load(state.fields, first + SLACK) * 2
    is_loose = if_greater(inherited_error, (upper - lower) * (_MIN_ERROR_SHARE / 2), 1, 0)
    if kind == RELU:
        is_loose = if_greater(0, lower * upper, is_loose, 0)
    is_loose = if_greater(0, load(state.failure, FAILED_ROW), is_loose, 0)
    return any_nonzero(is_loose) and state.counts[SUBSTITUTED_ENTRIES] < _MAX_SUBSTITUTED_ENTRIES


@subroutine
def _tighten_bounds(system: RowSystem, state: RowState, row: int) -> None:
    """Bound z and -z by back-substitution. The mean of the two bounds may be a better form."""
    fields = state.fields
    forms = state.linear_bounds
    first = row * state.stride
    input_count = system.input_count
    stop = system.indices[system.indptr[row + 1] - 1] + 1
    zero = fill(load(fields, 0), 0)
    for side in range(2):
        sign = 1.0 - 2 * side
        constant = substitute_row(system, state, row, zero + sign)
        centre = back_substitute(system, state, stop, constant, np.False_)
        magnitude = absolute(centre)
        spread = zero
        for axis in range(input_count):
            slope = load(state.multipliers, axis)
            store(state.multipliers, axis, 0)
            source = axis * state.stride
            centre += slope * load(fields, source + CENTRE)
            magnitude += absolute(slope) * load(fields, source + MAGNITUDE)
            slope *= load(fields, source + SLOPES + axis)
            spread += absolute(slope)
            store(forms, 2 * (1 + axis) + side, slope)
        centre -= magnitude * (2 * system.allowance) + UNDERFLOW_ERROR
        store(forms, side, centre)
        field = first + LOWER + side
        store(fields, field, maximum(centre - spread, load(fields, field) * sign) * sign)
    error = (load(forms, 0) + load(forms, 1)) * -0.5
    magnitude = absolute(load(forms, 0)) + absolute(load(forms, 1))
    for axis in range(1, 1 + input_count):
        error += absolute(load(forms, 2 * axis) + load(forms, 2 * axis + 1)) * 0.5
        magnitude += absolute(load(forms, 2 * axis)) + absolute(load(forms, 2 * axis + 1))
    error += magnitude * system.allowance
    old_error = load(fields, first + ERROR)
    store(fields, first + ERROR, minimum(error, old_error))
    for k in range(1 + input_count):
        field = first + (SLOPES + k - 1 if k else CENTRE)
        term = (load(forms, 2 * k) - load(forms, 2 * k + 1)) * 0.5
        store(fields, field, if_greater(old_error, error, term, load(fields, field)))


@inner
def _bound_product(system: RowSystem, state: RowState, row: int) -> None:
    """Scale each factor to X or Y in [-1, 1]. Then X Y = p^2 - q^2, for p, q = (X +- Y) / 2.

    The factors' forms bound p and q, which is tighter than McCormick's planes if they correlate.
    """
    fields = state.fields
    first = row * state.stride
    x = system.indices[system.indptr[row]] * state.stride
    y = system.indices[system.indptr[row + 1] - 1] * state.stride
    x_midpoint, y_midpoint = load(fields, x + MIDPOINT), load(fields, y + MIDPOINT)
    x_radius, y_radius = load(fields, x + RADIUS), load(fields, y + RADIUS)
    x_magnitude, y_magnitude = load(fields, x + FORM_MAGNITUDE), load(fields, y + FORM_MAGNITUDE)
    x_error, y_error = load(fields, x + ERROR), load(fields, y + ERROR)
    x_scale = fill(x_radius, 0.5) / x_radius
    y_scale = fill(y_radius, 0.5) / y_radius
    x_term = (load(fields, x + CENTRE) - x_midpoint) * x_scale
    y_term = (load(fields, y + CENTRE) - y_midpoint) * y_scale
    error = (x_magnitude * system.allowance + x_error) * x_scale
    error += (y_magnitude * system.allowance + y_error) * y_scale
    p = absolute(x_term + y_term) + error
    q = absolute(x_term - y_term) + error
    spread = _sum_slope_magnitudes(system, fields, x) * x_scale
    spread += _sum_slope_magnitudes(system, fields, y) * y_scale
    unattributed = error * _ERROR_WEIGHT
    scale = fill(spread, 1) / (spread + unattributed)
    for axis in range(system.input_count):
        x_slope, y_slope = load(fields, x + SLOPES + axis), load(fields, y + SLOPES + axis)
        store(fields, first + SLOPES + axis, x_slope * y_midpoint + y_slope * x_midpoint)
        x_term = x_slope * x_scale
        y_term = y_slope * y_scale
        p += absolute(x_term + y_term)
        q += absolute(x_term - y_term)
        share = absolute(x_term) + absolute(y_term) + unattributed * load(state.width_shares, axis)
        store(state.shares, row * system.input_count + axis, share * scale)
    area = x_radius * y_radius
    padding = x_magnitude * y_magnitude * (4 * system.allowance) + UNDERFLOW_ERROR
    offset = x_midpoint * y_midpoint * -1
    lower_offset = offset - area * minimum(q * q, 1) - padding
    upper_offset = offset + area * minimum(p * p, 1) + padding
    centre = load(fields, x + CENTRE) * y_midpoint + load(fields, y + CENTRE) * x_midpoint
    centre += (lower_offset + upper_offset) * 0.5
    error = x_error * absolute(y_midpoint) + y_error * absolute(x_midpoint)
    error += (upper_offset - lower_offset) * 0.5
    form_radius = _sum_slope_magnitudes(system, fields, first) + error
    corner0 = load(fields, x + LOWER) * load(fields, y + LOWER)
    corner1 = load(fields, x + LOWER) * load(fields, y + UPPER)
    corner2 = load(fields, x + UPPER) * load(fields, y + LOWER)
    corner3 = load(fields, x + UPPER) * load(fields, y + UPPER)
    lower = minimum(minimum(corner0, corner1), minimum(corner2, corner3)) - padding
    upper = maximum(maximum(corner0, corner1), maximum(corner2, corner3)) + padding
    store(fields, first + LOWER, maximum(centre - form_radius, lower))
    store(fields, first + UPPER, minimum(centre + form_radius, upper))
    store(fields, first + LOWER_OFFSET, lower_offset)
    store(fields, first + UPPER_OFFSET, upper_offset)
    store(fields, first + CENTRE, centre)
    store(fields, first + ERROR, error)


@inner
def _apply_activation(system: RowSystem, state: RowState, row: int) -> None:
    """Relax the row's function, and replace the form and the bounds of z by those of v."""
    fields = state.fields
    first = row * state.stride
    lower = load(fields, first + LOWER)
    upper = load(fields, first + UPPER)
    if system.kind[row] == RELU:
        height = maximum(upper, 0)
        depth = maximum(lower * -1, 0)
        chord = if_greater(height, 0, height / (height + depth), 0)
        store(fields, first + LOWER_SLOPE, if_greater(height, depth * _TIE_BREAK, 1, 0))
        store(fields, first + UPPER_SLOPE, chord)
        store(fields, first + LOWER_OFFSET, 0)
        store(fields, first + UPPER_OFFSET, chord * depth)
        store(fields, first + LOWER, maximum(lower, 0))
        store(fields, first + UPPER, height)
    else:
        _relax_smooth_row(system, state, row)
        max_value = load(fields, first + UPPER)
        is_undefined = if_greater(np.inf, max_value, 0, 1)
        _record_failure(state, row, is_undefined, 1.0, lower, upper)
        magnitude = maximum(absolute(load(fields, first + LOWER)), absolute(max_value))
        _record_failure(state, row, if_greater(MAX_MAGNITUDE, magnitude, 0, 1), 0.0, lower, upper)
    slope = load(fields, first + UPPER_SLOPE)
    centre = load(fields, first + CENTRE)
    error = load(fields, first + ERROR)
    spread = _sum_slope_magnitudes(system, fields, first)
    unattributed = error * _ERROR_WEIGHT
    scale = fill(spread, 1) / (spread + unattributed)
    for axis in range(system.input_count):
        coefficient = load(fields, first + SLOPES + axis)
        share = absolute(coefficient) + unattributed * load(state.width_shares, axis)
        store(state.shares, row * system.input_count + axis, share * scale)
        store(fields, first + SLOPES + axis, coefficient * slope)
    lower_offset = load(fields, first + LOWER_OFFSET)
    upper_offset = load(fields, first + UPPER_OFFSET)
    magnitude = absolute(slope) * (absolute(centre) + spread + error)
    magnitude += absolute(lower_offset) + absolute(upper_offset)
    padding = magnitude * system.allowance + UNDERFLOW_ERROR
    store(fields, first + LOWER_OFFSET, lower_offset - padding)
    store(fields, first + UPPER_OFFSET, upper_offset + padding)
    store(fields, first + CENTRE, centre * slope + (lower_offset + upper_offset) * 0.5)
    error = error * absolute(slope) + (upper_offset - lower_offset) * 0.5 + padding
    store(fields, first + ERROR, error)


@subroutine
def _relax_smooth_row(system: RowSystem, state: RowState, row: int) -> None:
    """Write a band along the chord, and the range. That is infinite outside the domain."""
    fields = state.fields
    first = row * state.stride
    kind = system.kind[row]
    error = system.constants[row, ACTIVATION_ERROR]
    for lane in range(LANES):
        if state.failure[FAILED_ROW, lane] >= 0:
            continue
        state.counts[SMOOTH_RELAXATIONS] += 1
        lower = fields[first + LOWER, lane]
        upper = fields[first + UPPER, lane]
        slope = compute_chord_slope(kind, lower, upper)
        lower_offset, upper_offset = bound_deviation(kind, lower, upper, slope)
        min_value, max_value = bound_range(kind, lower, upper)
        if not upper_offset - lower_offset < max_value - min_value:
            slope, lower_offset, upper_offset = 0.0, min_value, max_value
        padding = error + system.allowance * (error + abs(min_value) + abs(max_value))
        fields[first + LOWER_SLOPE, lane] = fields[first + UPPER_SLOPE, lane] = slope
        fields[first + LOWER_OFFSET, lane] = lower_offset - error
        fields[first + UPPER_OFFSET, lane] = upper_offset + error
        fields[first + LOWER, lane] = min_value - padding if error else min_value
        fields[first + UPPER, lane] = max_value + padding if error else max_value


@inner
def _finish_value(system: RowSystem, state: RowState, first: int) -> None:
    """Write the fields that later rows read. The interval replaces a form with a larger error."""
    fields = state.fields
    lower = load(fields, first + LOWER)
    upper = load(fields, first + UPPER)
    magnitude = maximum(absolute(lower), absolute(upper))
    midpoint = (lower + upper) * 0.5
    radius = (upper - lower) * 0.5 + magnitude * system.allowance + UNDERFLOW_ERROR
    error = load(fields, first + ERROR)
    centre = load(fields, first + CENTRE)
    is_worse = if_greater(error, radius * 2, 1, 0)
    if any_nonzero(is_worse):
        for field in range(first + SLOPES, first + SLOPES + system.input_count):
            store(fields, field, if_greater(is_worse, 0, 0, load(fields, field)))
        centre = if_greater(is_worse, 0, midpoint, centre)
        error = if_greater(is_worse, 0, radius, error)
        store(fields, first + CENTRE, centre)
        store(fields, first + ERROR, error)
    form_magnitude = absolute(centre) + _sum_slope_magnitudes(system, fields, first) + error
    store(fields, first + MIDPOINT, midpoint)
    store(fields, first + RADIUS, radius)
    store(fields, first + MAGNITUDE, magnitude)
    store(fields, first + FORM_MAGNITUDE, maximum(magnitude, form_magnitude))


@inner
def substitute_row(system: RowSystem, state: RowState, row: int, multiplier: Lanes) -> Lanes:
    """Add `multiplier` times the row's weights to the multipliers, and return the constant."""
    multipliers = state.multipliers
    start, stop = system.indptr[row], system.indptr[row + 1]
    for entry in range(start, stop):
        source = system.indices[entry]
        total = multiply_add(multiplier, system.data[entry], load(multipliers, source))
        store(multipliers, source, total)
    state.counts[SUBSTITUTED_ENTRIES] += stop - start + 4
    slack = load(state.fields, row * state.stride + SLACK)
    return multiplier * system.constants[row, BIAS] - absolute(multiplier) * slack


@inner
def back_substitute(
    system: RowSystem, state: RowState, stop: int, constant: Lanes, adds_scores: np.bool_
) -> Lanes:
    """Bound constant + multipliers @ v from below, by a linear function of the inputs.

    Only the rows before `stop` may have multipliers. Return the new constant. The inputs'
    multipliers are the slopes, which the caller must clear.
    """
    fields = state.fields
    multipliers = state.multipliers
    input_count = system.input_count
    for row in range(stop - 1, input_count - 1, -1):
        multiplier = load(multipliers, row)
        if not any_nonzero(multiplier):
            continue
        store(multipliers, row, 0)
        kind = system.kind[row]
        if kind != LINEAR:
            first = row * state.stride
            lower_offset = load(fields, first + LOWER_OFFSET)
            upper_offset = load(fields, first + UPPER_OFFSET)
            constant += multiplier * if_greater(multiplier, 0, lower_offset, upper_offset)
            gap = absolute(multiplier) * (upper_offset - lower_offset)
            for axis in range(input_count if adds_scores else 0):
                share = load(state.shares, row * input_count + axis)
                store(state.scores, axis, multiply_add(gap, share, load(state.scores, axis)))
            if kind == PRODUCT:
                x = system.indices[system.indptr[row]]
                y = system.indices[system.indptr[row + 1] - 1]
                x_term = multiplier * load(fields, y * state.stride + MIDPOINT)
                y_term = multiplier * load(fields, x * state.stride + MIDPOINT)
                store(multipliers, x, load(multipliers, x) + x_term)
                store(multipliers, y, load(multipliers, y) + y_term)
                continue
            lower_slope = load(fields, first + LOWER_SLOPE)
            multiplier *= if_greater(multiplier, 0, lower_slope, load(fields, first + UPPER_SLOPE))
            if not any_nonzero(multiplier):
                continue
        constant += substitute_row(system, state, row, multiplier)
    return constant - UNDERFLOW_ERROR
