"""Replaces products of two variables by squares."""

import numpy as np
from scipy.sparse import csr_array

from verifier.checker.fields import Fields, read_floats, read_integers, require
from verifier.checker.system import UNDERFLOW_ERROR, UNIT, System, is_linear_or_relu
from verifier.network.nonlinear_operators import LINEAR, PRODUCT, RELU, SQUARE

_MAX_EXPONENT = 100


def expand_products(system: System, step: Fields) -> tuple[System, int]:
    """Apply x y = p^2 - q^2 + cy x + cx y - cx cy. Also return the new row count.

    Here p and q are 2^(k - 1) (x - cx) plus and minus 2^(-k - 1) (y - cy). The products' rows
    become linear. They are followed by every p, every q, and the values that replace them.
    """
    start, stop = read_integers(step, "rows", system.input_count, system.size, 2).tolist()
    count = stop - start
    is_product = count > 0 and (system.kind[start:stop] == PRODUCT).all()
    require(is_product, f"rows {start} to {stop} are not products")
    x = system.indices[system.indptr[start:stop]]
    y = system.indices[system.indptr[start + 1 : stop + 1] - 1]
    require(is_linear_or_relu(system.kind[np.r_[x, y]]).all(), "a factor has no envelope yet")
    cx, cy = read_floats(step, "centres", 2 * count).reshape(2, count)
    exponents = read_integers(step, "exponents", -_MAX_EXPONENT, _MAX_EXPONENT, count)
    require((exponents[x == y] == 0).all() and (cx == cy)[x == y].all(), "a square is asymmetric")
    a = 2.0 ** (exponents - 1)
    b = 2.0 ** (-exponents - 1)
    p = np.arange(count)
    q = p + count
    first_value = stop + 2 * count
    square_rows = csr_array(
        (np.r_[a, b, a, -b], (np.r_[p, p, q, q], np.r_[x, y, x, y])), (2 * count, stop)
    )
    square_bias = np.r_[-a * cx - b * cy, -a * cx + b * cy]
    square_error = np.tile(UNIT * (np.abs(a * cx) + np.abs(b * cy)) + UNDERFLOW_ERROR, 2)
    weights = np.r_[cy, cx, np.ones(count), -np.ones(count)]
    value_rows = csr_array(
        (weights, (np.tile(p, 4), np.r_[x, y, stop + p, stop + q])), (count, first_value)
    )
    value_error = UNIT * np.abs(cx * cy) + UNDERFLOW_ERROR
    result = system.insert_rows(stop, square_rows, square_bias, SQUARE, square_error)
    result = result.insert_rows(first_value, value_rows, -cx * cy, LINEAR, value_error)
    result.kind[start:stop] = LINEAR
    later_operands = result.indices[result.indptr[first_value + count] :]
    later_operands[(start <= later_operands) & (later_operands < stop)] += first_value - start
    limits = np.maximum([system.lower, system.upper], np.where(system.kind == RELU, 0, -np.inf))
    corners = (limits[:, None, x] * limits[None, :, y]).reshape(4, count)
    errors = UNIT * np.abs(corners) + UNDERFLOW_ERROR
    values = slice(first_value, first_value + count)
    low = (corners - errors).min(axis=0)
    high = (corners + errors).max(axis=0)
    return result.restrict_rows(values, low, high), 3 * count
