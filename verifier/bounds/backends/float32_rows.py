"""A network's rows in float32, with a slack that covers the rounding of a back end's bound.

bound = total - FLOAT32_ALLOWANCE_FACTOR * (sum of |mu| * slack) - underflow_error
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.bounds.backends.protocol import SlotLayout
from verifier.bounds.value_range import get_value_range
from verifier.numerics.jit import kernel
from verifier.numerics.rounding import FLOAT32_SUMMED_TERMS, SINGLE, SINGLE_UNDERFLOW


class Float32Rows(NamedTuple):
    bias: Array
    lower: Array
    upper: Array
    slack: Array  # what each unit of a row's |mu| costs: its error, and the back end's rounding
    underflow_error: float


def round_rows(layout: SlotLayout, fan_out: Array) -> Float32Rows:
    """`fan_out` is at least the number of non-zero terms in each variable's lam."""
    network = layout.network
    rows = *network.system.arrays, network.bias, network.error, network.kind
    (bias, lower, upper, slack), underflow_error = _round_to_float32(
        *rows, network.lower, network.upper, fan_out, layout.stop, network.first_atom
    )
    return Float32Rows(bias, lower, upper, slack, underflow_error)


@kernel
def _round_to_float32(
    indptr: Array,
    indices: Array,
    data: Array,
    bias: Array,
    error: Array,
    kind: Array,
    lower: Array,
    upper: Array,
    fan_out: Array,
    stop: int,
    first_atom: int,
) -> tuple[Array, float]:
    """Return the bias, the bounds and the slack in float32, and the error due to underflow.

    A sum of n terms is off by at most n * 2^-24 of their magnitudes. lam[j] sums fan_out[j] terms
    mu[i] W[i, j] and multiplies a value of at most |v[j]|. So each unit of |mu[i]| costs that for
    each entry of row i, and the rounding of the row's own terms in the bound. Each term of lam[j]
    may also underflow, whatever mu is.
    """
    rounded = np.zeros((4, len(bias)), np.float32)
    column_error = np.zeros(len(bias))
    underflow_error = 1e-30  # of the terms of the bound itself
    for i in range(len(bias)):
        if stop <= i < first_atom:
            continue
        max_magnitude = max(abs(lower[i]), abs(upper[i]))
        slack = error[i] + FLOAT32_SUMMED_TERMS * SINGLE * (abs(bias[i]) + max_magnitude)
        for entry in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            slack += (abs(data[entry]) + 1e-37) * column_error[np.uint32(indices[entry])]
        low, high = get_value_range(kind[i], lower[i], upper[i])
        term_count = fan_out[i] + FLOAT32_SUMMED_TERMS
        column_error[i] = term_count * SINGLE / max(1 - term_count * SINGLE, 0.0) * max(-low, high)
        if max_magnitude < np.inf:  # otherwise the slack is infinite, and no bound reads the row
            underflow_error += term_count * SINGLE_UNDERFLOW * max_magnitude
        rounded[0, i] = bias[i]
        rounded[1, i] = lower[i] - 2 * SINGLE * abs(lower[i]) - (1e-37 if lower[i] else 0)
        rounded[2, i] = upper[i] + 2 * SINGLE * abs(upper[i]) + (1e-37 if upper[i] else 0)
        rounded[3, i] = slack + 1e-37
    return rounded, underflow_error
