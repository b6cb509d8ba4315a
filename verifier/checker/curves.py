"""Replaces a smooth activation by a piecewise-linear function and an error band."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Floats, Ints, Mask
from verifier.checker.curve_table import CURVES, Curve
from verifier.checker.fields import Fields, read_floats, read_integers, require
from verifier.checker.system import BOUND, UNIT, System
from verifier.network.graph import LINEAR, RELU
from verifier.network.nonlinear_operators import OPERATORS

# The error of NumPy's and SciPy's functions, and of a misplaced inflection, relative to 1 + |f|.
_LIBRARY_ERROR = 1e-13
_BISECTION_COUNT = 64
_MAX_PERIODS = 10  # a wider piece of a periodic function is bounded by the function's range
_MAX_PERIODIC_ARGUMENT = 2e6
_POLE_DISTANCE = 8e-10  # the error of a multiple of pi, up to that argument


def add_envelope(system: System, step: Fields, runtime_error: float) -> tuple[System, int]:
    """Add v = bias + slope z + the sum of change * relu(z - knot). Also return the new row count.

    The smooth variables become linear. They are followed by a ReLU for each knot, and then by the
    new values, which replace them in every later row. `runtime_error` is the absolute error of the
    runtime's function.
    """
    start, stop = read_integers(step, "rows", system.input_count, system.size, 2).tolist()
    row_count = stop - start
    curve = get_curve(system, start, stop)
    operands = system.indices[system.indptr[start] : system.indptr[stop]]
    require((operands < start).all(), "the rows read each other")
    owners = read_integers(step, "owners", 0, row_count)
    knot_count = len(owners)
    knots, changes = (read_floats(step, name, knot_count) for name in ("knots", "changes"))
    bias, slopes, fixed_error = (
        read_floats(step, name, row_count) for name in ("bias", "slopes", "band")
    )
    lower = system.lower[start:stop]
    upper = system.upper[start:stop]
    if curve.evaluate is np.sqrt:
        lower = np.where(_is_non_negative(system, start, stop), np.fmax(lower, 0), lower)
    band = _bound_band(curve, lower, np.maximum(lower, upper), bias, slopes, owners, knots, changes)
    require((band + runtime_error <= fixed_error).all(), "a curve leaves its band or its domain")
    knot_indices = np.arange(knot_count)
    first_value = stop + knot_count
    relu_rows = csr_array((np.ones(knot_count), (knot_indices, start + owners)), (knot_count, stop))
    coordinates = np.r_[:row_count, owners], np.r_[start:stop, stop + knot_indices]
    value_rows = csr_array((np.r_[slopes, changes], coordinates), (row_count, first_value))
    result = system.insert_rows(stop, relu_rows, -knots, RELU, np.zeros(knot_count))
    result = result.insert_rows(first_value, value_rows, bias, LINEAR, fixed_error)
    result.kind[start:stop] = LINEAR
    later_operands = result.indices[result.indptr[first_value + row_count] :]
    later_operands[(start <= later_operands) & (later_operands < stop)] += first_value - start
    low, high = bound_deviation(curve, lower, np.maximum(lower, upper), np.zeros(row_count))
    low = np.maximum(low, curve.minimum) - runtime_error
    high = np.minimum(high, curve.maximum) + runtime_error
    if runtime_error:
        low = np.nextafter(low, -np.inf)
        high = np.nextafter(high, np.inf)
    values = slice(first_value, first_value + row_count)
    return result.restrict_rows(values, low, high), knot_count + row_count


def _is_non_negative(system: System, start: int, stop: int) -> Mask:
    """Whether each row reads only ReLUs, and has no negative weight or bias, and no error."""
    block = system.weights[start:stop].tocoo()
    has_error = system.fixed_error[start:stop] + system.rounding_error[BOUND, start:stop] != 0
    result: Mask = (system.bias[start:stop] >= 0) & ~has_error
    result[block.row[~(block.data >= 0) | (system.kind[block.col] != RELU)]] = False
    return result


def get_curve(system: System, start: int, stop: int) -> Curve:
    kind = int(system.kind[start])
    is_uniform = start < stop and (system.kind[start:stop] == kind).all()
    require(is_uniform and kind in OPERATORS, f"rows {start} to {stop} are not one smooth function")
    name = OPERATORS[kind].name
    require(name in CURVES, f"the checker has no entry for {name}")
    return CURVES[name]


def _bound_band(
    curve: Curve,
    lower: Floats,
    upper: Floats,
    bias: Floats,
    slopes: Floats,
    owners: Ints,
    knots: Floats,
    changes: Floats,
) -> Floats:
    """Return each row's largest distance between the curve and the broken line."""
    order = np.lexsort((knots, owners))
    owners, knots, changes = owners[order], knots[order], changes[order]
    ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
    # Each row's line is offsets + slopes z from `starts` on, and passes one knot at a time.
    starts, offsets, slopes = lower.copy(), bias.copy(), slopes.copy()
    max_argument = np.maximum(np.abs(lower), np.abs(upper))
    rounding = np.zeros(len(lower))  # of `offsets` and `slopes`
    pieces = []
    for rank in range(ranks.max(initial=-1) + 1):
        rows, knot, change = (array[ranks == rank] for array in (owners, knots, changes))
        stops = knot.clip(lower[rows], upper[rows])
        piece = rows, starts[rows], stops, offsets[rows], slopes[rows]
        pieces.append([array[starts[rows] < stops] for array in piece])
        starts[rows] = stops
        change = np.where(knot < upper[rows], change, 0)
        offsets[rows] -= change * knot
        slopes[rows] += change
        magnitude = np.abs(offsets[rows]) + np.abs(change * knot)
        rounding[rows] += UNIT * (magnitude + np.abs(slopes[rows]) * max_argument[rows])
    pieces.append([np.arange(len(lower)), starts, upper, offsets, slopes])
    rows, starts, stops, offsets, slopes = map(np.concatenate, zip(*pieces, strict=True))
    low, high = bound_deviation(curve, starts, stops, slopes)
    distances = np.zeros(len(lower))
    np.maximum.at(distances, rows, np.maximum(high - offsets, offsets - low))
    return np.asarray((distances + rounding) * (1 + 2 * UNIT))


def bound_deviation(
    curve: Curve,
    lower: Floats,
    upper: Floats,
    slopes: Floats,
    bisection_count: int = _BISECTION_COUNT,
) -> tuple[Floats, Floats]:
    """Enclose f(z) - slope z on each interval. Both limits are NaN outside the domain."""
    values = curve.evaluate(np.array([lower, upper]))
    lines = slopes * np.array([lower, upper])
    candidates = [*(values - lines)]
    if curve.evaluate is np.floor:  # the first and the last jump, from both sides
        for jump in (np.floor(lower) + 1, np.floor(upper)):
            has_jump = np.floor(lower) < np.floor(upper)
            for value in (jump, jump - 1):
                candidates.append(np.where(has_jump, value - slopes * jump, candidates[0]))
    else:
        ends = [lower, *_list_inflections(curve, lower, upper), upper]
        for start, stop in pairwise(ends):
            candidates.append(curve.evaluate(stop) - slopes * stop)
            candidates.append(_bound_extrema(curve, start, stop, slopes, bisection_count))
    low = np.min(candidates, axis=0)
    high = np.max(candidates, axis=0)
    is_defined = np.isfinite(values).all(axis=0)
    max_argument = np.maximum(np.abs(lower), np.abs(upper))
    if curve.is_periodic:
        is_wide = (upper - lower > _MAX_PERIODS * np.pi) | (max_argument > _MAX_PERIODIC_ARGUMENT)
        low = np.where(is_wide, curve.minimum - lines.max(axis=0), low)
        high = np.where(is_wide, curve.maximum - lines.min(axis=0), high)
        for pole in curve.poles:
            next_pole = pole + np.pi * np.ceil((lower - _POLE_DISTANCE - pole) / np.pi)
            is_defined &= ~is_wide & (next_pole > upper + _POLE_DISTANCE)
    for pole in () if curve.is_periodic else curve.poles:
        is_defined &= (pole < lower) | (upper < pole)
    error = _LIBRARY_ERROR * (1 + np.abs(values).max(axis=0)) + 4 * UNIT * np.abs(lines).max(axis=0)
    error = np.where(is_defined, error + curve.tolerance, np.nan)
    return low - error, high + error


def _list_inflections(curve: Curve, lower: Floats, upper: Floats) -> list[Floats]:
    """Return the inflections in ascending order, each clipped to every interval."""
    if not curve.is_periodic:
        return [np.clip(point, lower, upper) for point in curve.inflections]
    (offset,) = curve.inflections
    first = np.floor((lower - offset) / np.pi)
    count = int(np.fmin((upper - lower) / np.pi, _MAX_PERIODS).max()) + 3
    return [np.clip(offset + (first + k) * np.pi, lower, upper) for k in range(count)]


def _bound_extrema(
    curve: Curve, start: Floats, stop: Floats, slopes: Floats, bisection_count: int
) -> Floats:
    """Bound from outside the extremum of f(z) - slope z on segments where f' is monotonic.

    Bisection brackets it, and the tangent bounds it there. With none, the value at `start` serves.
    """
    result = curve.evaluate(start) - slopes * start
    signs = np.sign(curve.differentiate(start) - slopes)  # 1 before a maximum
    rows = np.flatnonzero(signs * (curve.differentiate(stop) - slopes) < 0)
    start, stop, slopes, signs = start[rows], stop[rows], slopes[rows], signs[rows]
    for _ in range(bisection_count if len(rows) else 0):
        point = (start + stop) / 2
        is_before = signs * (curve.differentiate(point) - slopes) > 0
        start = np.where(is_before, point, start)
        stop = np.where(is_before, stop, point)
    point = (start + stop) / 2
    excess = np.abs(curve.differentiate(point) - slopes) * (stop - start)
    result[rows] = curve.evaluate(point) - slopes * point + signs * excess
    return np.asarray(result)
