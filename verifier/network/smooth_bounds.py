"""Bounds on the table's functions over an interval, in float64 with allowances for its rounding.

Let g(z) = f(z) - slope z. Between two inflections g' is monotonic, so g has at most one extremum
there. At any t on such a segment, g is at least its tangent if it is convex, and otherwise at most
that. A bracket [a, b] around the extremum thus gives g(t) +- |g'(t)| (b - a) as a bound.
"""

import math
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.network.nonlinear_operators import (
    FLOOR,
    GELU_TANH,
    OPERATORS,
    evaluate_scalar,
    get_operator,
)
from verifier.numerics.jit import inner, kernel, subroutine
from verifier.numerics.rounding import EVALUATION_ERROR, GELU_TANH_TOLERANCE, TERM_ERROR

_MAX_ITERATIONS = 200
_PRECISION = 1e-3  # of an extremum, relative to its distance from the segment's ends
_MAX_PERIODS = 8  # on a wider interval, a periodic function is bounded by its range
_MAX_PERIODIC_ARGUMENT = 1e6  # below this, a multiple of the period has an error under 1e-9
_POLE_DISTANCE = 1e-9
_MIN_CELL_COUNT, _REGRID_COUNT = 8, 2
_MIN_CHORD_ERROR = 1e-9  # relative to max(1, |f|)
_POLE, _PERIOD, _MIN_VALUE, _MAX_VALUE, _INFLECTIONS = range(5)


def _tabulate_operators() -> Floats:
    """Kinds x fields. The inflections are followed by infinities."""
    width = _INFLECTIONS + 1 + max(len(entry.inflections) for entry in OPERATORS.values())
    table = np.full((max(OPERATORS) + 1, width), np.inf)
    for kind, entry in OPERATORS.items():
        fields = entry.pole, entry.period, *entry.value_range, *entry.inflections
        table[kind, : len(fields)] = fields
    return table


_TABLE = _tabulate_operators()


class Envelope(NamedTuple):
    """The relaxation of a layer, and its MILP form, in which each ReLU has one binary variable:

    |f(z[i]) - bias[i] - slopes[i] z[i] - sum of changes[k] relu(z[i] - knots[k])| <= error[i],

    where k runs over the knots with owners[k] = i. The error is infinite where the interval may
    leave the function's domain.
    """

    bias: Floats
    slopes: Floats
    error: Floats
    owners: Ints
    knots: Floats
    changes: Floats


def compute_interval(kind: int, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Enclose the real function. The result is infinite where it may leave its domain."""
    get_operator(kind)
    low, high = _bound_ranges(int(kind), *_copy_limits(lower, upper))
    return low, high


def build_envelope(kind: int, lower: Floats, upper: Floats, max_pieces: int) -> Envelope:
    """Use `max_pieces` chords for the interval with the most curvature, and fewer elsewhere."""
    get_operator(kind)
    return Envelope(*_build_envelope(int(kind), *_copy_limits(lower, upper), int(max_pieces)))


def _copy_limits(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Crossed limits enclose nothing, so any interval serves for them."""
    return np.array(lower, np.float64), np.maximum(lower, upper, dtype=np.float64)


@subroutine
def bound_range(kind: int, low: float, high: float) -> tuple[float, float]:
    """Enclose f on [`low`, `high`]. Both limits are infinite if it may leave its domain."""
    minimum, maximum = bound_deviation(kind, low, high, 0.0)
    if maximum == np.inf:
        return minimum, maximum
    return max(minimum, _TABLE[kind, _MIN_VALUE]), min(maximum, _TABLE[kind, _MAX_VALUE])


@subroutine
def compute_chord_slope(kind: int, low: float, high: float) -> float:
    """The slope of a narrow band around f on [`low`, `high`]. It is always finite."""
    low_value, _ = evaluate_scalar(kind, low)
    high_value, slope = evaluate_scalar(kind, high)
    if kind == FLOOR:
        return 1.0 if high - low > 1 else 0.0
    if high - low > 1e-9 * abs(high):  # otherwise the quotient would be mostly rounding error
        slope = (high_value - low_value) / (high - low)
    return slope if abs(slope) < np.inf else 0.0


@subroutine
def bound_deviation(kind: int, low: float, high: float, slope: float) -> tuple[float, float]:
    """Enclose f(z) - `slope` z on [`low`, `high`], or return infinities outside f's domain."""
    low_value, low_slope = evaluate_scalar(kind, low)
    high_value, high_slope = evaluate_scalar(kind, high)
    max_argument = max(abs(low), abs(high))
    magnitude = abs(low_value) + abs(high_value) + abs(slope) * max_argument
    if not (magnitude < np.inf and low <= high) or _may_contain_pole(kind, low, high):
        return -np.inf, np.inf
    period = _TABLE[kind, _PERIOD]
    if kind == FLOOR:
        minimum, maximum = _bound_floor_deviation(low, high, slope)
    elif period and (high - low > _MAX_PERIODS * period or max_argument > _MAX_PERIODIC_ARGUMENT):
        minimum = _TABLE[kind, _MIN_VALUE] - max(slope * low, slope * high)
        maximum = _TABLE[kind, _MAX_VALUE] - min(slope * low, slope * high)
    else:
        minimum = maximum = low_value - slope * low
        start = low
        start_value = minimum
        start_slope = low_slope - slope
        while start < high:
            stop = min(_find_next_inflection(kind, start), high)
            value, derivative = high_value, high_slope
            if stop < high:
                value, derivative = evaluate_scalar(kind, stop)
            stop_value = value - slope * stop
            stop_slope = derivative - slope
            extremum = stop_value
            if start_slope < 0 < stop_slope or stop_slope < 0 < start_slope:
                segment = start, stop, start_slope, stop_slope
                extremum = _bound_extremum(kind, segment, slope, start_value, stop_value)
            minimum = min(minimum, stop_value, extremum)
            maximum = max(maximum, stop_value, extremum)
            start = stop
            start_value = stop_value
            start_slope = stop_slope
    error = EVALUATION_ERROR * (1 + magnitude) + (kind == GELU_TANH) * GELU_TANH_TOLERANCE
    if not maximum - minimum + error < np.inf:
        return -np.inf, np.inf
    return minimum - error, maximum + error


@inner
def _may_contain_pole(kind: int, low: float, high: float) -> bool:
    pole = _TABLE[kind, _POLE]
    period = _TABLE[kind, _PERIOD]
    if not period or math.isnan(pole):
        return bool(low <= pole <= high)
    next_pole = pole + period * np.ceil((low - _POLE_DISTANCE - pole) / period)
    is_inexact = max(abs(low), abs(high)) > _MAX_PERIODIC_ARGUMENT
    return bool(is_inexact or next_pole <= high + _POLE_DISTANCE)


@inner
def _find_next_inflection(kind: int, z: float) -> float:
    """Return the first inflection above `z`, or infinity. Rounding may need the third one."""
    period = _TABLE[kind, _PERIOD]
    first = _TABLE[kind, _INFLECTIONS]
    periods_before = np.floor((z - first) / period)
    for k in range(_TABLE.shape[1] - _INFLECTIONS):
        point = first + (periods_before + k) * period if period else _TABLE[kind, _INFLECTIONS + k]
        if point > z:
            return float(point)
    return np.inf


@subroutine
def _bound_extremum(
    kind: int,
    segment: tuple[float, float, float, float],
    slope: float,
    start_value: float,
    stop_value: float,
) -> float:
    """Bound g's extremum from outside. `segment` is its ends, and then g' there, of two signs."""
    start, stop, start_slope, stop_slope = segment
    sign = 1.0 if start_slope > 0 else -1.0  # 1 for a maximum
    end_value = max(sign * start_value, sign * stop_value)
    bound = np.inf
    for iteration in range(_MAX_ITERATIONS):
        point = start + (stop - start) * start_slope / (start_slope - stop_slope)
        if iteration % 2 or not start < point < stop:
            point = (start + stop) / 2
        value, derivative = evaluate_scalar(kind, point)
        value = sign * (value - slope * point)
        derivative -= slope
        if sign * derivative > 0:
            start = point
            start_slope = derivative
        else:
            stop = point
            stop_slope = derivative
        excess = abs(derivative) * (stop - start)
        if value + excess < bound:  # false for a NaN
            bound = value + excess
        if excess <= _PRECISION * (value - end_value) + EVALUATION_ERROR:
            break
    return sign * bound


@inner
def _bound_floor_deviation(low: float, high: float, slope: float) -> tuple[float, float]:
    """It is extreme at an end, or on either side of the first or the last jump."""
    minimum = min(np.floor(low) - slope * low, np.floor(high) - slope * high)
    maximum = max(np.floor(low) - slope * low, np.floor(high) - slope * high)
    if np.floor(low) < np.floor(high):
        for jump in (np.floor(low) + 1, np.floor(high)):
            minimum = min(minimum, jump - slope * jump - 1)
            maximum = max(maximum, jump - slope * jump)
    return minimum, maximum


@kernel
def _bound_ranges(kind: int, lower: Array, upper: Array) -> Array:
    result = np.empty((2, len(lower)))
    for i in range(len(lower)):
        result[0, i], result[1, i] = bound_range(kind, lower[i], upper[i])
    return result


@kernel
def _build_envelope(
    kind: int, lower: Array, upper: Array, max_pieces: int
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Return the fields of an Envelope."""
    count = len(lower)
    cell_count = max(2 * max_pieces, _MIN_CELL_COUNT)
    grids = np.empty((count, cell_count + 1))
    measures = np.zeros((count, cell_count + 1))
    scales = np.ones(count)
    scratch = np.empty(cell_count + 1)
    for i in range(count if max_pieces > 1 and kind != FLOOR else 0):
        low, high = bound_range(kind, lower[i], upper[i])
        if high < np.inf:
            scales[i] = max(1.0, -low, high)
            _measure_curvature(kind, lower[i], upper[i], grids[i], measures[i], scratch)
    # Loops replace NumPy's reductions here, whose cached code would import scipy.linalg.
    piece_measure = 0.0
    for i in range(count):
        piece_measure = max(piece_measure, measures[i, -1] / max_pieces)
    knot_count = 0
    piece_counts = np.empty(count, np.int64)
    for i in range(count):
        measure = max(piece_measure, math.sqrt(_MIN_CHORD_ERROR * scales[i]))
        piece_counts[i] = max(math.ceil(measures[i, -1] / measure - 1e-9), 1)
        # A bound starts from the piece at the midpoint, so a knot there would make it loose.
        if piece_counts[i] % 2 == 0 and _TABLE[kind, _INFLECTIONS] == np.inf:
            piece_counts[i] -= 1
        knot_count += piece_counts[i] - 1
    rows = np.empty((3, count))
    owners = np.empty(knot_count, np.int64)
    knots = np.empty(len(owners))
    changes = np.empty(len(owners))
    first = 0
    for i in range(count):
        stop = first + piece_counts[i] - 1
        for k in range(first, stop):
            owners[k] = i
            level = measures[i, -1] * (k - first + 1) / piece_counts[i]
            knots[k] = _interpolate_grid(grids[i], measures[i], level)
        rows[0, i], rows[1, i], rows[2, i] = _fit_chords(
            kind, lower[i], upper[i], knots[first:stop], changes[first:stop]
        )
        first = stop
    return rows[0], rows[1], rows[2], owners, knots, changes


@subroutine
def _measure_curvature(
    kind: int, low: float, high: float, grid: Array, measure: Array, scratch: Array
) -> None:
    """Fill in `grid`, and in `measure` the running sum of the roots of its chords' errors.

    A chord's error is about the square of its part of that sum, so knots divide the sum evenly.
    """
    cell_count = len(grid) - 1
    for k in range(len(grid)):
        grid[k] = min(low + (high - low) * k / cell_count, high)
    for iteration in range(_REGRID_COUNT + 1):
        start_value, _ = evaluate_scalar(kind, low)
        for k in range(cell_count):
            stop_value, _ = evaluate_scalar(kind, grid[k + 1])
            error = 0.0
            for share in (0.25, 0.75):  # the midpoint would miss an inflection
                value, _ = evaluate_scalar(kind, grid[k] + share * (grid[k + 1] - grid[k]))
                error += abs(value - start_value - share * (stop_value - start_value)) * 2 / 3
            measure[k + 1] = measure[k] + math.sqrt(error)
            start_value = stop_value
        if iteration == _REGRID_COUNT or not measure[-1] > 0:
            return
        for k in range(1, cell_count):
            scratch[k] = _interpolate_grid(grid, measure, measure[-1] * k / cell_count)
        for k in range(1, cell_count):
            grid[k] = scratch[k]


@inner
def _interpolate_grid(grid: Array, measure: Array, level: float) -> float:
    k = 0
    while k < len(grid) - 2 and measure[k + 1] <= level:
        k += 1
    share = (level - measure[k]) / max(measure[k + 1] - measure[k], 1e-300)
    return float(min(grid[k] + share * (grid[k + 1] - grid[k]), grid[k + 1]))


@subroutine
def _fit_chords(
    kind: int, low: float, high: float, knots: Array, changes: Array
) -> tuple[float, float, float]:
    """Fill in `changes`, and return the bias, the first slope and the error."""
    first_slope = slope = offset = max_slope = 0.0  # the line of a piece is offset + slope z
    minimum = np.inf
    maximum = -np.inf
    for k in range(len(knots) + 1):
        start = knots[k - 1] if k else low
        stop = knots[k] if k < len(knots) else high
        piece_slope = compute_chord_slope(kind, start, stop)
        if k:
            changes[k - 1] = piece_slope - slope
            offset -= changes[k - 1] * start
        else:
            first_slope = piece_slope
        slope = piece_slope
        max_slope = max(max_slope, abs(slope))
        piece_minimum, piece_maximum = bound_deviation(kind, start, stop, slope)
        minimum = min(minimum, piece_minimum - offset)
        maximum = max(maximum, piece_maximum - offset)
    # Each change, and each term of the offset, is rounded. A slope changes by at most 2 max_slope.
    magnitude = max_slope * max(abs(low), abs(high)) + abs(minimum) + abs(maximum)
    error = (maximum - minimum) / 2 + 16 * (len(knots) + 1) * TERM_ERROR * magnitude
    if not error < np.inf:
        return 0.0, 0.0, np.inf
    return (minimum + maximum) / 2, first_slope, error
