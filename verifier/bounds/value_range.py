"""The range of a variable's value, for compiled kernels."""

import numpy as np

from verifier.network.graph import LINEAR, RELU
from verifier.numerics.jit import inner


@inner
def get_value_range(kind: int, lower: float, upper: float) -> tuple[float, float]:
    """Bounds on v, from those on z. Any other operator is unbounded until it has an envelope."""
    if kind == RELU:
        return max(lower, 0.0), max(upper, 0.0)
    if kind == LINEAR:
        return lower, upper
    return -np.inf, np.inf
