"""The floating-point types that a model may compute in, and how each row of a network rounds."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from verifier.numerics.rounding import DOUBLE, HALF, SINGLE

ROUNDOFF: dict[int, float] = {
    TensorProto.FLOAT16: HALF,
    TensorProto.FLOAT: SINGLE,
    TensorProto.DOUBLE: DOUBLE,
}


class FloatType(NamedTuple):
    name: str
    underflow: float  # the absolute error of one operation whose result is below `min_normal`
    min_normal: float
    max_finite: float
    # A row's error bound is at least 8 u times its terms' magnitudes, and its bounds include that
    # error. So no partial sum has overflowed if the bounds stay below about 8 u max_finite.
    # float16 is summed in float32, where it cannot overflow.
    max_bound: float


FLOAT_TYPES = {
    HALF: FloatType("float16", 2.0**-24, 2.0**-14, 65504.0, 65504.0),
    SINGLE: FloatType("float32", 2.0**-126, 2.0**-126, 3.4e38, 1e32),
    DOUBLE: FloatType("float64", 2.0**-1022, 2.0**-1022, 1.7e308, 1e292),
}

# The error models of operators. Plain integers, because compiled kernels read them.
EXACT = 0  # the result is one of the operands, or its negative
SUM = 1  # a sum of products, in any order
MATRIX_PRODUCT = 2  # a SUM into whose weights the runtime may fold later scales and shifts
CAST = 3  # one rounding to the row's type

# The error model that a row's operator declares. enclosure.py adds the errors of `model`.
ROW_ROUNDING = np.dtype(
    [
        ("roundoff", np.float64),
        ("model", np.int8),
        ("base", np.float64),
        ("rate", np.float64),
        ("operand_rate", np.float64),
        # Terms that read the same variable share one entry, but the runtime sums them one by one.
        ("merged_count", np.int32),  # the terms beyond the row's entries
        ("cancelled_weight", np.float64),  # by how much their sum of |w| exceeds the entries'
    ]
)
