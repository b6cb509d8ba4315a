"""A product with a mask is lowered as a SELECT, which is valid only if its operand is finite."""

import numpy as np

from verifier.arrays import Floats
from verifier.network.enclosure import bound_operand_error, compute_enclosure
from verifier.network.float_types import EXACT
from verifier.network.graph import LINEAR, RELU, SELECT, STEP, Network, get_factors
from verifier.network.nonlinear_operators import PRODUCT, is_smooth
from verifier.network.smooth_bounds import compute_interval
from verifier.numerics.rounding import FORMULA_ERROR

MASKED_OVERFLOW = "a value that a mask multiplies by 0 may overflow, which gives NaN"


def may_overflow_behind_mask(network: Network, lower: Floats, upper: Floats) -> bool:
    """Whether intervals on the input box, over all gate decisions, allow such an overflow."""
    is_mask = (network.kind == SELECT) & (network.rounding["model"] != EXACT)
    if not is_mask.any():
        return False
    enclosure = compute_enclosure(network)
    low, high = np.zeros((2, network.size))
    low[: network.input_count] = lower
    high[: network.input_count] = upper
    # 1 where a value may be infinite or NaN. Its interval is then a placeholder.
    overflows = np.zeros(network.size)
    for rows, kind, block in network.iterate_layers():
        if kind == STEP:
            high[rows] = 1
            continue
        if kind == SELECT:
            operands = network.sources[rows.start][1:]
            low[rows] = low[operands].min(axis=0)
            high[rows] = high[operands].max(axis=0)
            overflows[rows] = overflows[operands].max(axis=0)
            continue
        magnitudes = np.maximum(-low, high)
        absolute = abs(block)
        radius = absolute @ ((high - low) / 2) + enclosure.base[rows]
        radius += (enclosure.rate[rows] + FORMULA_ERROR) * (absolute @ magnitudes)
        radius += bound_operand_error(
            enclosure.operand_rate[rows], block.indptr, block.indices, magnitudes
        )
        centre = block @ ((low + high) / 2) + network.bias[rows]
        is_finite = np.abs(centre) + radius < enclosure.max_bound[rows]
        overflows[rows] = ~is_finite | (absolute @ overflows > 0)
        low[rows], high[rows] = np.where(is_finite, [centre - radius, centre + radius], 0)
        if kind == PRODUCT:
            high[rows] = magnitudes[get_factors(network.weights, rows)].prod(axis=0)
            high[rows] *= 1 + FORMULA_ERROR
            low[rows] = -high[rows]
        elif kind == RELU:
            low[rows], high[rows] = np.maximum([low[rows], high[rows]], 0)
        elif kind != LINEAR:
            low[rows], high[rows] = compute_interval(kind, low[rows], high[rows])
        if is_smooth(kind):
            is_finite = np.maximum(-low[rows], high[rows]) < enclosure.max_bound[rows]
            overflows[rows] = np.maximum(overflows[rows], ~is_finite)
            low[rows], high[rows] = np.where(is_finite, [low[rows], high[rows]], 0)
            low[rows] -= enclosure.activation_error[rows]
            high[rows] += enclosure.activation_error[rows]
    return bool(overflows[is_mask].any())
