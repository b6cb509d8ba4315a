"""The exact range of a row that is a piecewise-linear function of one variable.

Models approximate curves by sums of relu(x - knot). Relaxing those ReLUs one by one loses the
curve's range, which is attained at a knot or at an end. These bounds have no proof step.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.rounding import FORMULA_ERROR, UNDERFLOW_ERROR

_MIN_KNOTS, _MAX_KNOTS = 4, 512
_CHUNK_VALUES = 2**22


class _AffineCopies(NamedTuple):
    """z = slopes * z[sources] + offsets, to within `errors`."""

    sources: Ints
    slopes: Floats
    offsets: Floats
    errors: Floats


def bound_broken_lines(network: BoundedNetwork, layer: slice) -> BoundedNetwork:
    """Narrow `layer` if each of its rows reads as many ReLUs, all of one variable."""
    indptr, indices, data = network.system.arrays
    lengths = np.diff(indptr[layer.start : layer.stop + 1])
    length = int(lengths[0])
    if not _MIN_KNOTS <= length <= _MAX_KNOTS or (lengths != length).any():
        return network
    entries = slice(indptr[layer.start], indptr[layer.stop])
    relus = indices[entries].reshape(-1, length)
    if not _is_broken_line(network, relus[:1]) or not _is_broken_line(network, relus):
        return network
    weights = data[entries].reshape(relus.shape)
    chunk_count = min(relus.size * length // _CHUNK_VALUES + 1, len(relus))
    chunks = zip(*(np.array_split(part, chunk_count) for part in (relus, weights)), strict=True)
    low, high = np.hstack([_bound_sums(network, *chunk) for chunk in chunks])
    bias = network.bias[layer]
    error = network.error[layer] + FORMULA_ERROR * (np.abs(bias) + network.error[layer])
    return network.restrict_rows(layer, bias + low - error, bias + high + error)


def _is_broken_line(network: BoundedNetwork, relus: Ints) -> bool:
    if (network.kind[relus] != RELU).any():
        return False
    sources = _trace_copies(network, relus).sources
    return bool((sources == sources[:, :1]).all())


def _trace_copies(network: BoundedNetwork, rows: Ints) -> _AffineCopies:
    """Follow each of `rows` back, for as long as it reads one linear variable."""
    indptr, indices, data = network.system.arrays
    sources = rows.copy()
    slopes = np.ones(rows.shape)
    offsets, errors = np.zeros((2, *rows.shape))
    while True:
        is_copy = indptr[sources + 1] - indptr[sources] == 1
        is_copy[is_copy] = network.kind[indices[indptr[sources[is_copy]]]] == LINEAR
        if not is_copy.any():
            return _AffineCopies(sources, slopes, offsets, errors)
        copies = sources[is_copy]
        shifts = slopes[is_copy] * network.bias[copies]
        offsets[is_copy] += shifts
        errors[is_copy] += np.abs(slopes[is_copy]) * network.error[copies]
        errors[is_copy] += FORMULA_ERROR * np.abs(shifts)
        slopes[is_copy] *= data[indptr[copies]]
        sources[is_copy] = indices[indptr[copies]]


def _bound_sums(network: BoundedNetwork, relus: Ints, weights: Floats) -> Floats:
    """Return the minimum and the maximum of each row of sum(`weights` * v[`relus`])."""
    sources, slopes, offsets, errors = _trace_copies(network, relus)
    lower = network.lower[sources[:, :1]]
    upper = network.upper[sources[:, :1]]
    knots = np.where(slopes != 0, -offsets / slopes, lower)
    points = np.hstack([lower, upper, knots.clip(lower, upper)])
    values = np.maximum(points[:, :, None] * slopes[:, None] + offsets[:, None], 0)
    sums = (values * weights[:, None]).sum(axis=2)
    magnitudes = np.abs(slopes) * np.maximum(-lower, upper) + np.abs(offsets) + errors
    error = (np.abs(weights) * (errors + FORMULA_ERROR * magnitudes)).sum(axis=1) + UNDERFLOW_ERROR
    return np.array([sums.min(axis=1) - error, sums.max(axis=1) + error])
