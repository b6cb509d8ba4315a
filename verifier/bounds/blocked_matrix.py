"""A float32 matrix format for dense and sparse layers: panels of four rows with shared columns.

Rows with similar columns are grouped, so a dense layer or a convolution stores few zeros, and the
inner loop is that of a dense matrix product.
"""

from typing import Any, NamedTuple

import numpy as np

from verifier.arrays import Array, Ints, Sparse
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import HAS_AVX512, Lanes, fill, load, multiply_add, store

PANEL_ROWS = 4
_ONE = np.uint64(1)  # an unsigned index needs no check for negative values
_Sums = tuple[Lanes, Lanes, Lanes, Lanes]


class BlockedSparseMatrix(NamedTuple):
    rows: Array  # panels x 4, in layer order. A layer's last panel is padded with -1.
    row_panels: Array  # the panel of each row
    indptr: Array
    columns: Array
    values: Array  # entries x 4
    is_covered_by_next: Array  # whether all of a panel's columns are also the next panel's


def pack_matrix(matrix: Sparse, starts: Ints, panel_rows: int = PANEL_ROWS) -> BlockedSparseMatrix:
    """Convert the CSR `matrix`. Layer k has the rows from starts[k] to starts[k + 1]."""
    indptr = matrix.indptr.astype(np.int32, copy=False)
    indices = matrix.indices.astype(np.int32, copy=False)
    layers = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    end_columns = np.r_[indices, 0][np.array([indptr[1:] - 1, indptr[:-1]])]
    last_columns, first_columns = np.where(np.diff(indptr) > 0, end_columns, 0)
    order = np.lexsort((last_columns, first_columns, layers))
    arrays = _pack_panels(indptr, indices, matrix.data, starts.astype(np.int64), order, panel_rows)
    return BlockedSparseMatrix(*arrays)


@kernel
def _pack_panels(
    indptr: Array, indices: Array, data: Array, starts: Array, order: Array, panel_rows: int
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Return the fields of a BlockedSparseMatrix whose panels take the rows in `order`."""
    size = len(order)
    rows = np.empty((size // panel_rows + len(starts), panel_rows), np.int32)
    row_panels = np.empty(size, np.int32)
    panel_count = 0
    for layer in range(len(starts) - 1):
        for first in range(starts[layer], starts[layer + 1], panel_rows):
            for r in range(panel_rows):
                rows[panel_count, r] = order[first + r] if first + r < starts[layer + 1] else -1
                if rows[panel_count, r] >= 0:
                    row_panels[rows[panel_count, r]] = panel_count
            panel_count += 1
    panel_indptr = np.zeros(panel_count + 1, np.int64)
    is_covered_by_next = np.zeros(panel_count, np.bool_)
    columns = np.empty(len(indices), np.uint32)
    values = np.empty((len(indices), panel_rows), np.float32)  # unused pages are never touched
    last_entry = np.zeros(size, np.int64)  # for each column, 1 + the index of its most recent entry
    entry_count = 0
    for panel in range(panel_count):
        shared_count = 0  # of columns that the previous panel has too
        for r in range(panel_rows):
            row = rows[panel, r]
            for entry in range(indptr[row], indptr[row + 1] if row >= 0 else 0):
                column = indices[entry]
                if last_entry[column] <= panel_indptr[panel]:
                    if panel > 0 and last_entry[column] > panel_indptr[panel - 1]:
                        shared_count += 1
                    columns[entry_count] = column
                    for other in range(panel_rows):
                        values[entry_count, other] = 0
                    entry_count += 1
                    last_entry[column] = entry_count
                values[last_entry[column] - 1, r] += data[entry]
        panel_indptr[panel + 1] = entry_count
        if panel > 0:
            previous_count = panel_indptr[panel] - panel_indptr[panel - 1]
            is_covered_by_next[panel - 1] = shared_count == previous_count
    return (
        rows[:panel_count],
        row_panels,
        panel_indptr,
        columns[:entry_count],
        values[:entry_count],
        is_covered_by_next,
    )


@inner
def multiply_panel(matrix: BlockedSparseMatrix, panel: int, source: Array, result: Array) -> None:
    """Compute result[r] = (row r of `panel`) @ `source`, in every lane."""
    zero = fill(load(result, 0), 0)
    even = odd = zero, zero, zero, zero
    entry, stop = np.uint64(matrix.indptr[panel]), np.uint64(matrix.indptr[panel + 1])
    # Eight independent accumulator registers hide the latency of a multiply-add.
    while HAS_AVX512 and entry + _ONE < stop:
        even = _add_column(matrix, entry, source, even)
        odd = _add_column(matrix, entry + _ONE, source, odd)
        entry += _ONE + _ONE
    for remaining_entry in range(entry, stop):
        even = _add_column(matrix, remaining_entry, source, even)
    for r in range(PANEL_ROWS):
        store(result, r, even[r] + odd[r] if HAS_AVX512 else even[r])


@inner
def _add_column(matrix: BlockedSparseMatrix, entry: Any, source: Array, sums: _Sums) -> _Sums:
    x = load(source, matrix.columns[entry])
    values = matrix.values
    return (
        multiply_add(x, values[entry, 0], sums[0]),
        multiply_add(x, values[entry, 1], sums[1]),
        multiply_add(x, values[entry, 2], sums[2]),
        multiply_add(x, values[entry, 3], sums[3]),
    )
