"""Inserts new layers in the middle of a network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Sparse
from verifier.bounds.bounded_network import BoundedNetwork, Bounds
from verifier.bounds.row_errors import RowErrors


@dataclass(frozen=True)
class InsertedLayer:
    weights: Sparse  # over the variables' new indices
    bias: Floats
    kind: int
    fixed_error: Floats | float = 0.0
    lower: Floats | float = -np.inf
    upper: Floats | float = np.inf


def insert_layers(
    network: BoundedNetwork, layer: slice, added: Sequence[InsertedLayer]
) -> BoundedNetwork:
    """Insert `added` after `layer`. Whatever read `layer` now reads the last of them instead."""
    sizes = [len(new.bias) for new in added]
    position = layer.stop
    added_count = sum(sizes)

    def insert_values(values: Array, field: str) -> Array:
        parts = (np.broadcast_to(getattr(new, field), len(new.bias)) for new in added)
        return np.concatenate([values[:position], *parts, values[position:]]).astype(values.dtype)

    starts = network.system.starts
    earlier, later = starts[starts <= position], starts[starts > position]
    system = replace(
        network.system,
        weights=_insert_rows(network, layer, [new.weights for new in added]),
        starts=np.unique(np.r_[earlier, position + np.cumsum(sizes), later + added_count]),
        bias=insert_values(network.bias, "bias"),
        kind=insert_values(network.kind, "kind"),
        origin=np.insert(network.origin, [layer.start] * added_count, -1),
    )
    bounds = Bounds(insert_values(network.lower, "lower"), insert_values(network.upper, "upper"))
    rounding = np.insert(network.errors.rounding, [position] * added_count, 0, axis=1)
    fixed_error = insert_values(network.errors.fixed, "fixed_error")
    errors = RowErrors(fixed_error, np.ascontiguousarray(rounding))
    return BoundedNetwork(system, bounds, errors, network.disjunction)


def _insert_rows(network: BoundedNetwork, layer: slice, blocks: Sequence[Sparse]) -> Sparse:
    indptr, indices, data = network.system.arrays
    added_count = sum(block.shape[0] for block in blocks)
    entry = indptr[layer.stop]
    lengths = np.diff(indptr)
    added_lengths = (np.diff(block.indptr) for block in blocks)
    lengths = np.r_[0, lengths[: layer.stop], *added_lengths, lengths[layer.stop :]]
    later = np.where(indices[entry:] >= layer.start, indices[entry:] + added_count, indices[entry:])
    parts = (
        np.r_[data[:entry], *(block.data for block in blocks), data[entry:]],
        np.r_[indices[:entry], *(block.indices for block in blocks), later].astype(np.int32),
        np.cumsum(lengths, dtype=np.int32),
    )
    return csr_array(parts, shape=(network.size + added_count,) * 2)
