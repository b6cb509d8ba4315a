"""Builds the kernel's rows from a root network, without those that pinned inputs make constant."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints, Mask, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.nonlinear_operators import LINEAR, PRODUCT
from verifier.numerics.rounding import MAX_MAGNITUDE, SINGLE, TERM_ERROR, UNDERFLOW_ERROR
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS
from verifier.search.input_split.nonlinear.row_bounds import (
    ACTIVATION_ERROR,
    BASE,
    BIAS,
    CONSTANT_COUNT,
    FAILED_ROW,
    MAGNITUDE,
    MAX_BOUND,
    MIDPOINT,
    OPERAND_RATE,
    RADIUS,
    RATE,
    RowSystem,
)
from verifier.search.input_split.nonlinear.workspace import NonlinearWorkspace, create_root_records
from verifier.search.root_bounds import RootNetwork

_EXTRA_ROUNDINGS = 16  # in any formula of the kernel, besides those of its sums
_MAX_PINNED_WIDTH = 2 * SINGLE  # relative to the input's magnitude


class _Rows(NamedTuple):
    weights: Sparse
    kind: Array
    constants: Floats


def find_free_inputs(network: BoundedNetwork) -> Ints:
    """Among many inputs, one that was only widened to a float32 value counts as pinned."""
    lower, upper = network.box
    if np.count_nonzero(lower < upper) <= MAX_SPLIT_INPUTS:
        return np.flatnonzero(lower < upper)
    return np.flatnonzero(upper - lower > _MAX_PINNED_WIDTH * np.maximum(-lower, upper))


def build_row_system(root: RootNetwork, free_inputs: Ints) -> RowSystem | None:
    """Return None if a constant row may overflow, or may leave its function's domain."""
    network = root.network
    rows = _Rows(network.weights, network.kind, _tabulate_constants(root))
    is_variable = _mark_variable_rows(network, free_inputs)
    is_factor = _mark_factors(rows)
    if not is_variable.all():
        fields = _bound_constant_rows(rows, is_variable, not root.rounding.enclosure)
        if fields is None:
            return None
        rows = _fold_constant_rows(rows, is_variable, fields)
    is_kept = is_variable | is_factor
    is_kept[free_inputs] = False
    return _select_rows(
        rows, np.r_[free_inputs, np.flatnonzero(is_kept)], len(free_inputs), is_factor
    )


def _tabulate_constants(root: RootNetwork) -> Floats:
    """Each input's row gets its midpoint as a bias, and its radius as an error."""
    network = root.network
    constants = np.zeros((network.size, CONSTANT_COUNT))
    constants[:, BIAS] = network.bias
    constants[:, MAX_BOUND] = MAX_MAGNITUDE
    if enclosure := root.rounding.enclosure:
        model_rows = constants[: network.first_atom]
        model_rows[:, BASE] = enclosure.base
        model_rows[:, RATE] = enclosure.rate
        model_rows[:, OPERAND_RATE] = enclosure.operand_rate
        model_rows[:, ACTIVATION_ERROR] = enclosure.activation_error
        model_rows[:, MAX_BOUND] = np.minimum(enclosure.max_bound, MAX_MAGNITUDE)
    lower, upper = network.box
    constants[: network.input_count, BIAS] = (lower + upper) / 2
    constants[: network.input_count, BASE] = (upper - lower) / 2
    return constants


def _mark_variable_rows(network: BoundedNetwork, free_inputs: Ints) -> Mask:
    """Mark the free inputs, the rows that depend on them, and the atoms."""
    indptr, indices, _ = network.system.arrays
    is_variable = np.zeros(network.size, bool)
    is_variable[free_inputs] = True
    for layer in network.layers[:-1]:
        limits = indptr[layer.start : layer.stop + 1]
        counts = np.cumsum(np.append(False, is_variable[indices[limits[0] : limits[-1]]]))
        is_variable[layer] = np.diff(counts[limits - limits[0]]) > 0
    is_variable[network.first_atom :] = True
    return is_variable


def _mark_factors(rows: _Rows) -> Mask:
    is_factor = np.zeros(len(rows.kind), bool)
    is_factor[
        rows.weights.indices[np.repeat(rows.kind == PRODUCT, np.diff(rows.weights.indptr))]
    ] = True
    return is_factor


def _select_rows(rows: _Rows, order: Ints, input_count: int, needs_tight_bounds: Mask) -> RowSystem:
    """The rows in `order` must read only each other."""
    weights = rows.weights[order][:, order]
    weights.sort_indices()
    kind = rows.kind[order].astype(np.int64)
    has_entries = np.diff(weights.indptr) > 0
    return RowSystem(
        indptr=weights.indptr.astype(np.int64),
        indices=weights.indices.astype(np.int64),
        data=weights.data.astype(np.float64),
        kind=kind,
        constants=rows.constants[order],
        needs_tight_bounds=((kind != LINEAR) | needs_tight_bounds[order]) & has_entries,
        input_count=input_count,
        allowance=TERM_ERROR * (len(order) + _EXTRA_ROUNDINGS),
    )


def _bound_constant_rows(rows: _Rows, is_variable: Mask, is_real: bool) -> Floats | None:
    """Return the kernel's fields for each row, which are 0 for the variable ones."""
    order = np.flatnonzero(~is_variable)
    is_read = np.zeros(len(is_variable), bool)  # by a variable row, which inherits its error
    if not is_real:
        is_read[rows.weights.indices[np.repeat(is_variable, np.diff(rows.weights.indptr))]] = True
    system = _select_rows(rows, order, 0, is_read)
    box = np.empty((2, 0))
    workspace = NonlinearWorkspace(system, csr_array((0, 0)), box)
    workspace.visit(create_root_records(box, 0), 0, np.inf)
    if workspace.rows.failure[FAILED_ROW, 0] >= 0:
        return None
    fields = np.zeros((len(is_variable), workspace.rows.stride))
    fields[order] = workspace.rows.fields[:, 0].reshape(len(order), -1)
    return fields


def _fold_constant_rows(rows: _Rows, is_variable: Mask, fields: Floats) -> _Rows:
    """Move constant operands into their readers' biases and errors. A product keeps its factors."""
    weights = rows.weights
    lengths = np.diff(weights.indptr)
    constants = rows.constants.copy()
    radius, magnitude = (abs(weights) @ fields[:, [RADIUS, MAGNITUDE]]).T
    max_operand = np.maximum.reduceat(
        np.append(fields[weights.indices, MAGNITUDE], 0), weights.indptr[:-1]
    )
    error = constants[:, BASE] + radius + constants[:, RATE] * magnitude
    error += constants[:, OPERAND_RATE] * max_operand
    error += TERM_ERROR * (lengths + 4) * (np.abs(constants[:, BIAS]) + magnitude + error)
    constants[:, BASE] = np.where(radius > 0, error + UNDERFLOW_ERROR, constants[:, BASE])
    constants[:, BIAS] += weights @ fields[:, MIDPOINT]
    constants[~is_variable] = 0
    constants[~is_variable, BIAS] = fields[~is_variable, MIDPOINT]
    constants[~is_variable, BASE] = fields[~is_variable, RADIUS]
    constants[~is_variable, MAX_BOUND] = MAX_MAGNITUDE
    kind = np.where(is_variable, rows.kind, LINEAR)
    is_kept = is_variable[weights.indices] | np.repeat(kind == PRODUCT, lengths)
    indptr = np.cumsum(np.append(False, is_kept))[weights.indptr]
    folded = csr_array((weights.data[is_kept], weights.indices[is_kept], indptr), weights.shape)
    return _Rows(folded, kind, constants)
