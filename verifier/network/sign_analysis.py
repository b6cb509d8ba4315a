"""Finds the variables that are non-negative by construction, in real and in runtime arithmetic.

A floating-point sum or product of non-negative values is non-negative. Bound propagation loses
that fact, as its allowance for rounding is proportional to the terms' upper bounds.
"""

import numpy as np

from verifier.arrays import Floats
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.graph import TensorLayer
from verifier.network.nonlinear_operators import (
    EXP,
    LINEAR,
    PRODUCT,
    RECIPROCAL,
    RELU,
    RSQRT,
    SELECT,
    SOFTPLUS,
    SQRT,
    SQUARE,
    STEP,
)
from verifier.numerics.runtime_errors import STORED_ROUNDINGS

UNKNOWN = -np.inf
_MAX_MINIMUM = 1.0  # a larger minimum is far from every domain's limit, and its square may overflow


def compute_minima(layer: TensorLayer, minima: Floats) -> Floats:
    """Return a lower bound of each variable of `layer`, which is at least 0 or else UNKNOWN.

    `minima` has the same for the earlier variables.
    """
    kind = layer.kind
    if kind in (STEP, EXP, RSQRT, SOFTPLUS):
        return np.zeros(layer.size)
    if kind == SELECT:
        return np.where((minima[layer.gate_operands[1:]] >= 0).all(axis=0), 0, UNKNOWN)
    if kind == PRODUCT:
        return np.where((minima[layer.factors] >= 0).all(axis=0), 0, UNKNOWN)
    if kind not in (LINEAR, RELU, SQUARE, SQRT, RECIPROCAL):
        return np.full(layer.size, UNKNOWN)
    argument = _bound_argument(layer, minima[layer.operands, None])
    if kind == LINEAR:
        return argument
    if kind == RECIPROCAL:
        return np.minimum(argument, 0)
    exponent = {RELU: 1, SQUARE: 2, SQRT: 0.5}[kind]
    return np.maximum(argument, 0) ** exponent * (1 - 2.0**-50)


def _bound_argument(layer: TensorLayer, operands: Floats) -> Floats:
    """With n roundings, a sum s of non-negative terms is at least (1 - n u) s - n underflow."""
    affine = layer.affine
    rounding = layer.rounding
    is_unknown = (operands < 0).astype(np.float64)
    if is_unknown.size and is_unknown.all():
        return np.full(layer.size, UNKNOWN)
    negative_part = affine.map_weights(lambda weights: np.minimum(weights, 0))
    may_be_negative = affine.apply_absolute(is_unknown)[:, 0] > 0
    may_be_negative |= negative_part.apply(np.ones(operands.shape))[:, 0] < 0
    may_be_negative |= (layer.bias < 0) | (rounding["base"] + rounding["operand_rate"] > 0)
    total = affine.apply(np.maximum(operands, 0))[:, 0] + layer.bias
    roundoff = float(rounding["roundoff"].max())
    count = 2 * (affine.fan_in + 1 + STORED_ROUNDINGS)
    total *= np.maximum(1 - count * roundoff - 2 * rounding["rate"], 0)
    total -= count * FLOAT_TYPES[roundoff].underflow
    return np.where(may_be_negative | (rounding["rate"] >= 1), UNKNOWN, total.clip(0, _MAX_MINIMUM))
