"""The kernel of a reduction: rewrites each row in turn over the variables that are kept."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.bounds.row_errors import BOUND, FACTOR, OFFSET
from verifier.bounds.value_range import get_value_range
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.jit import inner, kernel
from verifier.numerics.rounding import FORMULA_ERROR, TERM_ERROR, UNDERFLOW_ERROR

_DROPPED, _SUBSTITUTED = -1, -2
# An input whose width is at most this fraction of its value becomes a constant with an error.
_MAX_CONSTANT_WIDTH = 2.0**-22
_MAX_COPIED_ERROR = 3e-4  # of a variable's width


class _RewrittenRows(NamedTuple):
    """Rows over the kept variables. The row of a substituted variable gives its value."""

    indptr: Array
    columns: Array
    values: Array
    bias: Array
    fixed_error: Array
    rounding_error: Array  # (BOUND, OFFSET, FACTOR) x variables
    max_magnitude: Array  # of |weights| @ |v| for a substituted variable, and of v for a kept one
    duplicate_of: Array  # +-(j + 1) if z = +-z[j]
    absolute_sum: Array  # of the terms that the variable contributes to its readers
    new_index: Array  # of a kept variable; otherwise _DROPPED or _SUBSTITUTED
    shift: Array  # subtracted from a kept variable to centre it
    column_magnitude: Array  # the `max_magnitude` of each new column
    last_entry: Array  # for each new column, 1 + the index of its most recent entry
    hash_table: Array  # 1 + the index of a kept row, or 0 for an empty bucket


@kernel
def eliminate_variables(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: Array,
    fixed_error: Array,
    rounding_error: Array,
    kind: Array,
    lower: Array,
    upper: Array,
    is_needed: Array,
    input_count: int,
    first_atom: int,
    short_row_length: int,
    may_merge: bool,
) -> tuple[Array, Array, Array, Array, Array, Array, tuple[Array, Array, Array]]:
    """Drop the variables that those in `is_needed` do not depend on, and substitute linear ones.

    A linear row is substituted if that adds few entries, or if it has at most `short_row_length`.
    With `may_merge`, so is a duplicate of an earlier row. Return each variable's new index,
    duplicate, shift, bias, fixed error and rounding error, and the kept rows' CSR arrays.
    """
    size = len(bias)
    reader_counts = np.zeros(size, np.int64)
    is_summed = np.zeros(size, np.bool_)
    _count_readers(indptr, indices, kind, upper, is_needed, reader_counts, is_summed)
    rows = _RewrittenRows(
        indptr=np.zeros(size + 1, np.int64),
        columns=np.empty(len(data) + size, np.int32),
        values=np.empty(len(data) + size),
        bias=np.zeros(size),
        fixed_error=np.zeros(size),
        rounding_error=np.zeros((3, size)),
        max_magnitude=np.zeros(size),
        duplicate_of=np.zeros(size, np.int32),
        absolute_sum=np.zeros(size),
        new_index=np.zeros(size, np.int64),
        shift=np.zeros(size),
        column_magnitude=np.zeros(size),
        last_entry=np.zeros(size, np.int64),
        hash_table=np.zeros(2 * size + 1, np.int64),
    )
    kept_count = 0
    for i in range(size):
        rows.indptr[i + 1] = rows.indptr[i]
        rows.new_index[i] = _DROPPED
        min_value, max_value = get_value_range(kind[i], lower[i], upper[i])
        width = max_value - min_value
        is_hidden_linear = kind[i] == LINEAR and i < first_atom
        if (i < input_count or (is_hidden_linear and min_value * max_value > 0)) and width < np.inf:
            rows.shift[i] = (min_value + max_value) / 2
        if not is_needed[i]:
            continue
        shift = rows.shift[i]
        if rows.indptr[i] + size >= len(rows.values):
            columns = np.concatenate((rows.columns, rows.columns))
            values = np.concatenate((rows.values, rows.values))
            rows = _RewrittenRows(rows.indptr, columns, values, *rows[3:])
        if i < input_count:
            is_substituted = width <= _MAX_CONSTANT_WIDTH * abs(shift)
            rows.bias[i] = shift
            rows.absolute_sum[i] = abs(shift)
            if is_substituted:
                rows.fixed_error[i] = width / 2 + TERM_ERROR * abs(shift)
        else:
            _expand_row(indptr, indices, data, bias[i], fixed_error[i], i, rows)
            _rewrite_rounding_error(indptr, indices, data, rounding_error, i, rows)
            length = rows.indptr[i + 1] - rows.indptr[i]
            is_cheap = length <= short_row_length or (length - 1) * (reader_counts[i] - 1) <= 1
            # In a sum of several terms, its rounding error would become a fixed error.
            has_summed_error = rows.rounding_error[BOUND, i] > 0 and is_summed[i]
            # Several readers would each get an error of their own, which could no longer cancel.
            has_large_error = rows.fixed_error[i] > _MAX_COPIED_ERROR * width > 0
            loses_precision = has_summed_error or (has_large_error and reader_counts[i] > 1)
            is_substituted = is_hidden_linear and is_cheap and not loses_precision
            if not is_substituted and may_merge and i < first_atom:
                is_substituted = _merge_duplicate(i, kind, rows)
        if is_substituted:
            rows.new_index[i] = _SUBSTITUTED
            continue
        rows.new_index[i] = kept_count
        rows.absolute_sum[i] = max(-min_value, max_value) + abs(shift)
        rows.max_magnitude[i] = max(shift - min_value, max_value - shift)
        rows.column_magnitude[kept_count] = rows.max_magnitude[i]
        kept_count += 1
    entries = _compact_rows(rows, kept_count)
    for i in range(size):
        rows.bias[i] -= rows.shift[i]
    return (
        rows.new_index,
        rows.duplicate_of,
        rows.shift,
        rows.bias,
        rows.fixed_error,
        rows.rounding_error,
        entries,
    )


@inner
def _count_readers(
    indptr: Array,
    indices: Array,
    kind: Array,
    upper: Array,
    is_needed: Array,
    reader_counts: Array,
    is_summed: Array,
) -> None:
    """Extend `is_needed` to the variables that needed rows read, and clear it for inactive ReLUs.

    `is_summed` is set for a variable that is read by a row with several terms.
    """
    for i in range(len(is_needed) - 1, -1, -1):
        is_inactive = kind[i] == RELU and upper[i] <= 0
        is_needed[i] = (is_needed[i] or reader_counts[i] > 0) and not is_inactive
        if is_needed[i]:
            for entry in range(indptr[i], indptr[i + 1]):
                reader_counts[indices[entry]] += 1
                is_summed[indices[entry]] |= indptr[i + 1] - indptr[i] > 1


@inner
def _expand_row(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: float,
    error: float,
    i: int,
    rows: _RewrittenRows,
) -> None:
    """Write row `i` over the kept variables. `bias` and the fixed `error` are the original's."""
    term_count = 2
    absolute_sum = abs(bias)
    for entry in range(indptr[i], indptr[i + 1]):
        weight = data[entry]
        j = indices[entry]
        if rows.new_index[j] == _DROPPED:
            continue
        term_count += 1
        absolute_sum += abs(weight) * rows.absolute_sum[j]
        if rows.new_index[j] >= 0:
            bias += weight * rows.shift[j]
            _add_entry(rows, i, rows.new_index[j], weight)
        else:
            bias += weight * rows.bias[j]
            error += abs(weight) * rows.fixed_error[j]
            for k in range(rows.indptr[j], rows.indptr[j + 1]):
                _add_entry(rows, i, rows.columns[k], weight * rows.values[k])
    rows.bias[i] = bias
    rows.absolute_sum[i] = absolute_sum
    allowance = term_count * TERM_ERROR * (absolute_sum + abs(rows.shift[i]) + error)
    rows.fixed_error[i] = error + allowance + UNDERFLOW_ERROR


@inner
def _rewrite_rounding_error(
    indptr: Array, indices: Array, data: Array, rounding_error: Array, i: int, rows: _RewrittenRows
) -> None:
    """Express the rounding error of row `i` in its new terms.

    The amount by which the original terms' magnitudes exceed the new ones' is added to OFFSET.
    A row with one term also inherits that term's rounding error.
    """
    bound = rounding_error[BOUND, i]
    offset = rounding_error[OFFSET, i]
    factor = rounding_error[FACTOR, i]
    if not bound > 0:
        offset = factor = 0.0
    max_magnitude = 0.0
    for k in range(rows.indptr[i], rows.indptr[i + 1]):
        max_magnitude += abs(rows.values[k]) * rows.column_magnitude[rows.columns[k]]
    original_magnitude = 0.0
    original_factor = factor
    for entry in range(indptr[i], indptr[i + 1]):
        weight = abs(data[entry])
        j = indices[entry]
        if rows.new_index[j] >= 0:
            original_magnitude += weight * (rows.max_magnitude[j] + abs(rows.shift[j]))
        elif rows.new_index[j] == _SUBSTITUTED:
            error = rows.fixed_error[j] + rows.rounding_error[BOUND, j]
            original_magnitude += weight * (rows.max_magnitude[j] + abs(rows.bias[j]) + error)
            if indptr[i + 1] - indptr[i] > 1:
                rows.fixed_error[i] += weight * rows.rounding_error[BOUND, j] * (1 + FORMULA_ERROR)
            else:
                bound += weight * rows.rounding_error[BOUND, j]
                offset += weight * rows.rounding_error[OFFSET, j]
                factor += rows.rounding_error[FACTOR, j]
    offset += original_factor * max(original_magnitude - max_magnitude, 0.0)
    rows.max_magnitude[i] = max_magnitude
    rows.rounding_error[BOUND, i] = bound
    rows.rounding_error[OFFSET, i] = offset
    rows.rounding_error[FACTOR, i] = factor


@inner
def _add_entry(rows: _RewrittenRows, i: int, column: int, value: float) -> None:
    """Add `value` to the entry in `column` of the last row, `i`."""
    if rows.last_entry[column] > rows.indptr[i]:
        rows.values[rows.last_entry[column] - 1] += value
    else:
        entry = rows.indptr[i + 1]
        rows.columns[entry] = column
        rows.values[entry] = value
        rows.indptr[i + 1] = rows.last_entry[column] = entry + 1


@inner
def _merge_duplicate(i: int, kind: Array, rows: _RewrittenRows) -> bool:
    """If row `i` equals an earlier kept row or its negation, substitute it and return True."""
    # The hash ignores signs and the order of the entries.
    row_hash = int(min(abs(rows.bias[i]), 1e9) * 2**30)
    for k in range(rows.indptr[i], rows.indptr[i + 1]):
        column_hash = (rows.columns[k] * 2654435761 + 1) ** 2
        row_hash += int(min(abs(rows.values[k]), 1e9) * 2**30) * column_hash
    bucket = row_hash % len(rows.hash_table)
    while rows.hash_table[bucket]:
        j = rows.hash_table[bucket] - 1
        for sign in (1.0, -1.0):
            if kind[i] == kind[j] and kind[i] in (LINEAR, RELU) and _is_multiple(i, j, sign, rows):
                _substitute_duplicate(i, j, sign, kind[i] == RELU, rows)
                return True
        bucket = (bucket + 1) % len(rows.hash_table)
    rows.hash_table[bucket] = i + 1
    return False


@inner
def _is_multiple(i: int, j: int, sign: float, rows: _RewrittenRows) -> bool:
    """Return whether the last row, `i`, equals `sign` times row `j`."""
    if rows.bias[i] != sign * rows.bias[j]:
        return False
    unmatched_count = 0
    for k in range(rows.indptr[j], rows.indptr[j + 1]):
        last_entry = rows.last_entry[rows.columns[k]]
        value = rows.values[last_entry - 1] if last_entry > rows.indptr[i] else 0.0
        if value != sign * rows.values[k]:
            return False
        if value != 0:
            unmatched_count -= 1
    for k in range(rows.indptr[i], rows.indptr[i + 1]):
        if rows.values[k] != 0:
            unmatched_count += 1
    return unmatched_count == 0


@inner
def _substitute_duplicate(i: int, j: int, sign: float, is_relu: bool, rows: _RewrittenRows) -> None:
    """Write v[i] = sign * v[j], or for a ReLU with a negative `sign`, v[i] = z[i] + v[j]."""
    rounding_error = rows.rounding_error
    rows.fixed_error[i] += rows.fixed_error[j] + rounding_error[BOUND, i] + rounding_error[BOUND, j]
    rounding_error[BOUND, i] = rounding_error[OFFSET, i] = rounding_error[FACTOR, i] = 0
    rows.duplicate_of[i] = sign * (j + 1)
    rows.absolute_sum[i] += rows.absolute_sum[j]
    if is_relu and sign < 0:
        rows.max_magnitude[i] += rows.max_magnitude[j]
        _add_entry(rows, i, rows.new_index[j], 1.0)
        return
    rows.max_magnitude[i] = rows.max_magnitude[j]
    for k in range(rows.indptr[i], rows.indptr[i + 1]):
        rows.last_entry[rows.columns[k]] = 0
    rows.indptr[i + 1] = rows.indptr[i]
    rows.bias[i] = sign * rows.shift[j]
    _add_entry(rows, i, rows.new_index[j], sign)


@kernel
def _compact_rows(rows: _RewrittenRows, kept_count: int) -> tuple[Array, Array, Array]:
    """Return the CSR arrays of the kept rows, without zero entries. This overwrites `rows`."""
    indptr = np.zeros(kept_count + 1, np.int32)
    entry_count = 0
    for i in range(len(rows.new_index)):
        if rows.new_index[i] >= 0:
            for k in range(rows.indptr[i], rows.indptr[i + 1]):
                rows.columns[entry_count] = rows.columns[k]
                rows.values[entry_count] = rows.values[k]
                if rows.values[k] != 0:
                    entry_count += 1
            indptr[rows.new_index[i] + 1] = entry_count
    return rows.values[:entry_count].copy(), rows.columns[:entry_count].copy(), indptr
