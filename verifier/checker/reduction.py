"""Rewrites a system over fewer variables. Errors are tracked, so any selection is sound."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Ints
from verifier.checker.fields import Fields, read_floats, read_integers, require
from verifier.checker.system import (
    BOUND,
    FACTOR,
    MAX_MAGNITUDE,
    OFFSET,
    UNDERFLOW_ERROR,
    UNIT,
    System,
    compute_radius,
    get_value_range,
    is_linear_or_relu,
)
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.jit import inner, kernel

# A variable is kept, minus a shift; becomes a constant with an error; or is replaced by its row.
KEPT, CONSTANT, SUBSTITUTED = 0, -1, -2
_MAX_ENTRIES = 400_000_000


class _AffineForms(NamedTuple):
    """Affine forms over the kept variables. Form i is z[i], and form size + i is v[i]."""

    start: Array  # of the form's entries in `columns` and `values`
    stop: Array
    constant: Array
    fixed_error: Array
    rounding_error: Array
    max_magnitude: Array  # |coefficients| @ |kept variables|
    column_magnitude: Array  # for each kept variable, its maximum magnitude
    last_entry: Array  # for each kept variable, the index of its most recent entry


def reduce_system(system: System, step: Fields) -> tuple[System, Ints]:
    """Return the reduced system, and each variable's index in it, or -1."""
    size = system.size
    action = read_integers(step, "fate", SUBSTITUTED, KEPT + 1, size)
    shift = read_floats(step, "shift", size)
    duplicate_of = read_integers(step, "twin", -size, size + 1, size)  # +-(j + 1) if z = +-z[j]
    require(is_linear_or_relu(system.kind).all(), "a variable is neither linear nor a ReLU")
    kind = np.where(system.lower >= 0, LINEAR, system.kind).astype(np.int8)
    is_input = np.arange(size) < system.input_count
    is_kept = action == KEPT
    action[is_input & ~is_kept] = CONSTANT
    require(not shift[is_kept & (kind == RELU)].any(), "'shift' is nonzero for a ReLU")
    is_inlined = (action == SUBSTITUTED) & (duplicate_of == 0)
    require((kind[is_inlined] == LINEAR).all(), "'fate' substitutes a ReLU by its row")
    duplicates = np.flatnonzero(duplicate_of)
    originals = np.abs(duplicate_of[duplicates]) - 1
    is_valid = (originals < duplicates) & is_kept[originals] & ~is_input[originals]
    is_valid &= kind[originals] == kind[duplicates]
    require(is_valid.all(), "'twin' must name an earlier kept neuron of the same kind")
    new_index = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
    forms, columns, values = _rewrite_rows(
        system._replace(kind=kind), action, duplicate_of, shift, new_index
    )
    require(len(values) < _MAX_ENTRIES, f"the reduced rows exceed {_MAX_ENTRIES:,} entries")
    kept = np.flatnonzero(is_kept)
    lengths = (forms.stop - forms.start)[kept]
    indptr = np.r_[0, np.cumsum(lengths)].astype(np.int32)
    entries = np.arange(indptr[-1]) + np.repeat(forms.start[kept] - indptr[:-1], lengths)
    lower = np.where(shift != 0, np.nextafter(system.lower - shift, -np.inf), system.lower)
    upper = np.where(shift != 0, np.nextafter(system.upper - shift, np.inf), system.upper)
    reduced_system = System(
        indptr=indptr,
        indices=columns[entries],
        data=values[entries],
        bias=forms.constant[kept] - shift[kept],
        kind=kind[kept],
        fixed_error=forms.fixed_error[kept],
        rounding_error=forms.rounding_error.take(kept, axis=1),
        lower=lower[kept],
        upper=upper[kept],
        input_count=int(is_kept[is_input].sum()),
    )
    return reduced_system, new_index


@kernel
def _rewrite_rows(
    system: System, action: Array, duplicate_of: Array, shift: Array, new_index: Array
) -> tuple[_AffineForms, Array, Array]:
    """Return the forms, and their entries' columns and values. Stop early at `_MAX_ENTRIES`."""
    size = len(action)
    start, stop = np.zeros((2, 2 * size), np.int64)
    constant, fixed_error, max_magnitude = np.zeros((3, 2 * size))
    rounding_error = np.zeros((3, 2 * size))
    column_magnitude = np.zeros(size)
    last_entry = np.full(size, -1)
    errors = fixed_error, rounding_error
    forms = _AffineForms(
        start, stop, constant, *errors, max_magnitude, column_magnitude, last_entry
    )
    columns = np.empty(len(system.data), np.int32)
    values = np.empty(len(system.data))
    entry_count = 0
    for i in range(size):
        while entry_count + 3 * size > len(values):
            if len(values) >= _MAX_ENTRIES:
                return forms, columns, values
            columns = np.append(columns, np.empty(entry_count + size, np.int32))
            values = np.append(values, np.empty(entry_count + size))
        lower, upper = get_value_range(system, i)
        value_form = size + i
        if action[i] == CONSTANT:
            constant[value_form] = (lower + upper) / 2
            fixed_error[value_form] = compute_radius(lower, upper) + UNIT * (
                abs(lower) + abs(upper)
            )
            continue
        start[i] = stop[i] = entry_count
        if i >= system.input_count:
            _expand_row(system, forms, i, abs(shift[i]), columns, values)
        start[value_form] = stop[value_form] = stop[i]
        if action[i] == KEPT:
            columns[stop[i]] = new_index[i]
            values[stop[i]] = 1.0
            stop[value_form] = stop[i] + 1
            constant[value_form] = shift[i]
            magnitude = max(abs(lower - shift[i]), abs(upper - shift[i]))
            if magnitude > MAX_MAGNITUDE:
                magnitude = np.inf
            max_magnitude[value_form] = column_magnitude[new_index[i]] = magnitude
        elif duplicate_of[i]:
            original = abs(duplicate_of[i]) - 1
            sign = np.sign(duplicate_of[i])
            _merge_duplicate(forms, i, original, sign, system.kind[i], columns, values)
        else:
            start[value_form] = start[i]
            constant[value_form] = constant[i]
            fixed_error[value_form] = fixed_error[i]
            max_magnitude[value_form] = max_magnitude[i]
            for field in range(3):
                rounding_error[field, value_form] = rounding_error[field, i]
        entry_count = stop[value_form]
    return forms, columns, values


@inner
def _add_form(
    forms: _AffineForms, target: int, weight: float, source: int, columns: Array, values: Array
) -> None:
    """Add `weight` times form `source`, but not its rounding error, to the last form, `target`."""
    for entry in range(forms.start[source], forms.stop[source]):
        column = columns[entry]
        index = forms.last_entry[column]
        if not (forms.start[target] <= index < forms.stop[target] and columns[index] == column):
            index = forms.last_entry[column] = forms.stop[target]
            columns[index] = column
            values[index] = 0.0
            forms.stop[target] = index + 1
        values[index] += weight * values[entry]
    forms.constant[target] += weight * forms.constant[source]
    forms.fixed_error[target] += abs(weight) * forms.fixed_error[source]


@inner
def _compute_max_magnitude(forms: _AffineForms, form: int, columns: Array, values: Array) -> float:
    total = 0.0
    for entry in range(forms.start[form], forms.stop[form]):
        total += abs(values[entry]) * forms.column_magnitude[columns[entry]]
    return total


@inner
def _expand_row(
    system: System, forms: _AffineForms, i: int, shift: float, columns: Array, values: Array
) -> None:
    """Write form `i`: row `i` over the kept variables. `shift` is the magnitude of its shift.

    The row's rounding error grows with the magnitudes of its original terms. Those exceed the new
    terms' by at most absolute_sum - max_magnitude, so that difference is added to OFFSET.
    A row with one term also inherits that term's rounding error.
    """
    entry_count = system.indptr[i + 1] - system.indptr[i]
    rounding_error = forms.rounding_error
    forms.constant[i] = system.bias[i]
    forms.fixed_error[i] = system.fixed_error[i]
    if system.rounding_error[BOUND, i]:
        for field in range(3):
            rounding_error[field, i] = system.rounding_error[field, i]
    factor = rounding_error[FACTOR, i]
    absolute_sum = 0.0
    has_nonzero_term = False
    for entry in range(system.indptr[i], system.indptr[i + 1]):
        weight = system.data[entry]
        j = len(system.bias) + system.indices[entry]
        _add_form(forms, i, weight, j, columns, values)
        magnitude = forms.max_magnitude[j] + abs(forms.constant[j])
        magnitude = magnitude + forms.fixed_error[j] + rounding_error[BOUND, j]
        absolute_sum += abs(weight) * magnitude
        has_nonzero_term |= weight != 0 and magnitude != 0
        if entry_count > 1:
            forms.fixed_error[i] += abs(weight) * rounding_error[BOUND, j]
        else:
            rounding_error[BOUND, i] += abs(weight) * rounding_error[BOUND, j]
            rounding_error[OFFSET, i] += abs(weight) * rounding_error[OFFSET, j]
            rounding_error[FACTOR, i] += rounding_error[FACTOR, j]
    forms.max_magnitude[i] = _compute_max_magnitude(forms, i, columns, values)
    rounding_error[OFFSET, i] += factor * abs(absolute_sum - forms.max_magnitude[i])
    absolute_sum += abs(system.bias[i]) + shift + forms.fixed_error[i]
    underflow_error = UNDERFLOW_ERROR if absolute_sum > 0 or has_nonzero_term else 0.0
    forms.fixed_error[i] += (entry_count + 4) * UNIT * absolute_sum + underflow_error


@inner
def _merge_duplicate(
    forms: _AffineForms, i: int, j: int, sign: int, kind: int, columns: Array, values: Array
) -> None:
    """Write v[i] as sign * v[j], or as z[i] + v[j] for a ReLU whose `sign` is negative.

    The error is at most |z[i] - sign * z[j]|.
    """
    size = len(forms.column_magnitude)
    form = size + i
    _add_form(forms, form, 1.0, i, columns, values)
    _add_form(forms, form, -sign, j, columns, values)
    distance = _compute_max_magnitude(forms, form, columns, values) + abs(forms.constant[form])
    distance += forms.fixed_error[form]
    distance += forms.rounding_error[BOUND, i] + forms.rounding_error[BOUND, j]
    forms.stop[form] = forms.start[form]
    forms.constant[form] = 0.0
    _add_form(forms, form, 1.0 if kind == RELU else 1.0 * sign, size + j, columns, values)
    if kind == RELU and sign < 0:
        _add_form(forms, form, 1.0, i, columns, values)
    forms.max_magnitude[form] = _compute_max_magnitude(forms, form, columns, values)
    absolute_sum = forms.max_magnitude[form] + abs(forms.constant[form]) + distance
    forms.fixed_error[form] = distance * (1 + size * UNIT) + 4 * UNIT * absolute_sum
