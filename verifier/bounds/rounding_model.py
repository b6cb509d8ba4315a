"""The runtime's rounding errors, as error terms on a network's rows."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.row_errors import BOUND, FACTOR, OFFSET, RowErrors
from verifier.network.enclosure import Enclosure, bound_operand_error
from verifier.network.graph import RELU
from verifier.numerics.rounding import MAX_MAGNITUDE


@dataclass(frozen=True)
class RoundingModel:
    """For a network that is not reduced yet, whose `origin` gives each row's enclosure."""

    enclosure: Enclosure | None  # None for a proof over the real numbers

    def apply(self, network: BoundedNetwork) -> BoundedNetwork:
        """Add the error terms to `network`, which has no bounds yet."""
        if not self.enclosure:
            return network
        base, rate, operand_rate = (
            self.enclosure.base,
            self.enclosure.rate,
            self.enclosure.operand_rate,
        )
        rounding = np.zeros((3, network.size))
        rows = slice(len(base))
        rounding[BOUND, rows] = np.where(base + rate + operand_rate != 0, np.inf, 0)
        rounding[OFFSET, rows] = np.where(operand_rate != 0, np.inf, base)  # see add_operand_error
        rounding[FACTOR, rows] = rate
        return replace(network, errors=RowErrors(network.errors.fixed, rounding))

    def add_operand_error(self, network: BoundedNetwork, layer: slice) -> BoundedNetwork:
        """Complete the error terms of `layer`, once the layers before it have bounds."""
        origin = network.origin[layer]
        if (origin < 0).any() or not (self.enclosure and self.enclosure.operand_rate[origin].any()):
            return network
        indptr, indices, _ = network.system.arrays
        magnitudes = np.fmax(network.upper, np.where(network.kind == RELU, 0, -network.lower))
        rows = indptr[layer.start : layer.stop + 1], indices
        error = bound_operand_error(self.enclosure.operand_rate[origin], *rows, magnitudes)
        rounding = network.errors.rounding.copy()
        rounding[OFFSET, layer] = self.enclosure.base[origin] + error
        return replace(network, errors=RowErrors(network.errors.fixed, rounding))

    def get_activation_error(self, network: BoundedNetwork, layer: slice) -> float:
        """The absolute error of the runtime's smooth activation in `layer`."""
        if not self.enclosure:
            return 0.0
        origin = network.origin[layer]
        return float(self.enclosure.activation_error[origin[origin >= 0]].max(initial=0))

    @property
    def max_activation_error(self) -> float:
        return float(self.enclosure.activation_error.max()) if self.enclosure else 0.0

    def may_overflow(self, network: BoundedNetwork, layer: slice | None = None) -> bool:
        """Whether a value may leave the range of the model's type, or that of the search.

        That is tested for the rows of `layer`, or by default for all.
        """
        layer = layer or slice(0, network.size)
        rows = layer.start + np.flatnonzero(network.origin[layer] >= 0)
        magnitudes = np.maximum(-network.lower[rows], network.upper[rows])
        limits = self.enclosure.max_bound[network.origin[rows]] if self.enclosure else np.inf
        return not (magnitudes < np.minimum(limits, MAX_MAGNITUDE)).all()
