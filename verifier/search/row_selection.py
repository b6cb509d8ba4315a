"""The rows that the root bounds should back-substitute besides the open neurons, or should not."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Mask
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.graph import LINEAR, get_factors
from verifier.network.nonlinear_operators import PRODUCT, is_smooth

_MIN_ROWS = 5000  # in a smaller network, repeated bounds cost less than finding them
_MIN_COPIES = 4


class RowSelection(NamedTuple):
    """Masks over the rows of a root network."""

    is_required: Mask
    is_redundant: Mask  # no atom reads these, or intervals bound them as tightly
    has_copies: bool = False  # whether many neurons read some one value

    def select_layer(self, network: BoundedNetwork, layer: slice) -> tuple[Mask, Mask]:
        """Return both masks for `layer` of `network`, into which rows may have been inserted."""
        origin = network.origin[layer]
        if origin[0] >= 0:
            return self.is_required[origin], self.is_redundant[origin]
        # These are the two squares of each product, whose values follow them.
        products = network.origin[network.get_layer(layer.stop)]
        return np.zeros(len(origin), bool), np.tile(self.is_redundant[products], 2)


def select_rows(network: BoundedNetwork) -> RowSelection:
    """A product's error is set by its factors' widths. A much-copied value is bounded once."""
    is_required, is_redundant = np.zeros((2, network.size), bool)
    is_product = network.kind == PRODUCT
    for layer in network.layers[:-1] if is_product.any() else ():
        if is_product[layer.start]:
            is_required[get_factors(network.weights, layer)] = True
    if network.size < _MIN_ROWS:
        return RowSelection(is_required, is_redundant)
    indptr, indices, _ = network.system.arrays
    sources = np.arange(network.size)  # the row of which each is a multiple plus a constant
    for layer in network.layers[:-1]:
        rows = layer.start + np.flatnonzero(np.diff(indptr[layer.start : layer.stop + 1]) == 1)
        operands = indices[indptr[rows]]
        is_linear = (network.kind[operands] == LINEAR) & ~is_product[rows]
        sources[rows[is_linear]] = sources[operands[is_linear]]
    is_needed = _mark_needed_rows(network) if is_smooth(network.kind).any() else True
    is_bounded = (is_required | (network.kind != LINEAR)) & is_needed
    is_shared = np.bincount(sources[is_bounded], minlength=network.size) >= _MIN_COPIES
    is_redundant = (is_shared[sources] & ~is_shared) | np.logical_not(is_needed)
    return RowSelection(is_required | is_shared, is_redundant, bool(is_shared.any()))


def _mark_needed_rows(network: BoundedNetwork) -> Mask:
    """Mark the atoms, and the rows that they depend on."""
    indptr, indices, _ = network.system.arrays
    is_needed = np.arange(network.size) >= network.first_atom
    for layer in reversed(network.layers):
        limits = indptr[layer.start : layer.stop + 1]
        is_read = np.repeat(is_needed[layer], np.diff(limits))
        is_needed[indices[limits[0] : limits[-1]][is_read]] = True
    return is_needed
