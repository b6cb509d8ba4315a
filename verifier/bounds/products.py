"""Rewrites a layer of products as squares, which are functions of one variable.

With X = x - cx and Y = y - cy, and for any integer k,

    x y = p^2 - q^2 + cy x + cx y - cx cy,    p = (2^k X + 2^-k Y) / 2,    q = (2^k X - 2^-k Y) / 2.

The squares' chords are closest where 2^k X and 2^-k Y have the same width. All the weights are
exact, and only the biases are rounded.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.splicing import InsertedLayer, insert_layers
from verifier.network.graph import get_factors
from verifier.network.nonlinear_operators import LINEAR, RELU, SQUARE
from verifier.numerics.rounding import TERM_ERROR, UNDERFLOW_ERROR
from verifier.proof.steps import ProductStep

_MAX_EXPONENT = 40
_MIN_RELATIVE_WIDTH = 1e-9  # so that a constant factor does not get an extreme scale


def expand_products(network: BoundedNetwork, layer: slice) -> tuple[BoundedNetwork, ProductStep]:
    """`layer` becomes linear and unread. All the p follow it, then all the q, then the values."""
    factors = get_factors(network.weights, layer)
    floor = np.where(network.kind[factors] == RELU, 0, -np.inf)
    lower = np.maximum(network.lower[factors], floor)
    upper = np.maximum(network.upper[factors], floor)
    centres = np.nan_to_num((lower + upper) / 2, posinf=0, neginf=0)
    widths = np.fmax(upper - lower, _MIN_RELATIVE_WIDTH * np.abs(centres) + 1e-30)
    exponents = np.nan_to_num(np.log2(widths[1] / widths[0]) / 2)
    exponents = np.rint(exponents.clip(-_MAX_EXPONENT, _MAX_EXPONENT)).astype(np.int64)
    count = len(exponents)
    x_scale = np.ldexp(0.5, exponents)
    y_scale = np.ldexp(0.5, -exponents)
    scales = np.array([np.r_[x_scale, x_scale], np.r_[y_scale, -y_scale]])
    shifts = scales * np.tile(centres, 2)
    squares = InsertedLayer(
        _build_rows(np.tile(factors, 2), scales, layer.stop),
        bias=-shifts.sum(axis=0),
        kind=SQUARE,
        fixed_error=TERM_ERROR * np.abs(shifts).sum(axis=0) + UNDERFLOW_ERROR,
    )
    square_rows = layer.stop + np.arange(2 * count).reshape(2, count)
    weights = np.r_[centres[::-1], [np.ones(count), -np.ones(count)]]
    corners = np.array([x * y for x in (lower[0], upper[0]) for y in (lower[1], upper[1])])
    corner_error = TERM_ERROR * np.abs(corners) + UNDERFLOW_ERROR
    values = InsertedLayer(
        _build_rows(np.r_[factors, square_rows], weights, layer.stop + 2 * count),
        bias=-centres.prod(axis=0),
        kind=LINEAR,
        fixed_error=TERM_ERROR * np.abs(centres.prod(axis=0)) + UNDERFLOW_ERROR,
        lower=np.fmax((corners - corner_error).min(axis=0), -np.inf),
        upper=np.fmin((corners + corner_error).max(axis=0), np.inf),
    )
    kinds = network.kind.copy()
    kinds[layer] = LINEAR
    linearised = replace(network, system=replace(network.system, kind=kinds))
    step = ProductStep(np.array([layer.start, layer.stop]), centres.ravel(), exponents)
    return insert_layers(linearised, layer, [squares, values]), step


def _build_rows(columns: Ints, weights: Floats, column_count: int) -> Sparse:
    """`columns` and `weights` are terms x rows. Terms that read one variable are added."""
    rows = np.broadcast_to(np.arange(columns.shape[1]), columns.shape)
    return csr_array(
        (weights.ravel(), (rows.ravel(), columns.ravel())), (len(rows[0]), column_count)
    )
