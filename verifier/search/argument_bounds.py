"""Bounding methods for the root of a smooth network.

An envelope stays as loose as the bounds that it was built for, so its arguments repay more effort
than a ReLU's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import BoundingMethod, Symbolic
from verifier.bounds.tightening import tighten_rows
from verifier.network.graph import slice_rows
from verifier.network.smooth_bounds import build_envelope

_MIN_QUOTA = 0.02
# In multiply-adds of one back-substitution of the whole layer. Above these limits it gets less than
# its share of optimisation, and then only intervals.
_MAX_OPTIMISED_OPERATIONS, _MAX_SUBSTITUTED_OPERATIONS = 2e8, 2e10
_MIN_REDUCED_ROWS, _MAX_REDUCED_ROW_LENGTH = 3000, 30


class ArgumentEffort(NamedTuple):
    """What each side of a smooth neuron gets, besides back-substitution."""

    steps: int = 0  # of slope optimisation
    splits: float = 0.0  # in a search tree, on average


@dataclass(frozen=True, eq=False)
class ArgumentBounds:
    """For one smooth layer."""

    kind: int
    reader_weights: Floats  # for each of its rows, the sum of the |weights| that read it
    effort: ArgumentEffort

    @classmethod
    def create(
        cls, network: BoundedNetwork, layer: slice, effort: ArgumentEffort
    ) -> ArgumentBounds:
        later = slice_rows(network.weights, layer.stop, network.size)
        weights = np.bincount(later.indices, np.abs(later.data), network.size)[layer]
        return cls(int(network.kind[layer.start]), weights, effort)

    def __call__(
        self, network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
    ) -> BoundedNetwork:
        start = stop - len(self.reader_weights)
        operations = len(rows) * int(network.weights.indptr[stop])
        if operations > _MAX_SUBSTITUTED_OPERATIONS:
            return network
        share = min(_MAX_OPTIMISED_OPERATIONS / (operations + 1), 1)
        steps = self.effort.steps if share == 1 else 0
        network = Symbolic(steps)(network, rows, stop, context)
        if share * self.effort.splits < 1 or not (network.unstable < start).any():
            return network
        # A neuron's share of the splits follows the effect of its chord's error on later rows.
        errors = build_envelope(self.kind, network.lower[rows], network.upper[rows], 1).error
        errors = np.minimum(errors, errors[np.isfinite(errors)].max(initial=1e-300))
        effects = errors * self.reader_weights[rows - start]
        quotas = share * self.effort.splits * effects / (effects.mean() + 1e-300)
        is_selected = quotas >= _MIN_QUOTA
        if not is_selected.any():
            return network
        return tighten_rows(network, rows[is_selected], stop, quotas[is_selected], context)


@dataclass(frozen=True)
class OnReducedPrefix:
    """Applies `method` after a reduction, where most rows are short. That has no proof step."""

    method: BoundingMethod

    def __call__(
        self, network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
    ) -> BoundedNetwork:
        has_short_rows = network.weights.indptr[stop] < _MAX_REDUCED_ROW_LENGTH * stop
        if stop < _MIN_REDUCED_ROWS or not has_short_rows or len(network.input_constraints):
            return self.method(network, rows, stop, context)
        context = context.without_recording()
        prefix = reduce_network(network.truncate(stop), context, keep_atoms=True)
        new_rows = rows + prefix.size - stop
        prefix = self.method(prefix, new_rows, prefix.size, context)
        return network.restrict_rows(rows, prefix.lower[new_rows], prefix.upper[new_rows])
