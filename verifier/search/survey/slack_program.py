"""A node's LP with the constraint margin <= 0, so that it can have another objective."""

from typing import Protocol

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.encodings.bigm import Encoding
from verifier.search.context import SearchContext
from verifier.solvers.lp import LinearProgram
from verifier.solvers.model import Cut

VIOLATION_TOLERANCE = 1e-7  # a ReLU is violated if its gap is above this
_MARGIN_WEIGHT = 1e-4  # a point with a negative margin is more likely to replay


class SlackProgram:
    """It proposes points and splits, and proves nothing. Each solve starts from the last basis."""

    def __init__(
        self, encoding: Encoding, program: LinearProgram, values: Floats, context: SearchContext
    ) -> None:
        self.encoding = encoding
        self.values = values
        self.context = context
        self._program = program
        self._negative_parts = encoding.network.size + np.arange(len(encoding.relus))
        program.add([Cut(np.array([encoding.margin]), np.ones(1), 0.0)])

    @property
    def gaps(self) -> Floats:
        return self.encoding.compute_gaps(self.values)

    @property
    def pattern(self) -> Ints:
        """The phase that each ReLU is nearest to."""
        return np.where(self.values[self.encoding.relus] > self.values[self._negative_parts], 1, -1)

    def compute_slacks(self, pattern: Ints) -> Floats:
        """Return each ReLU's slack: v - z where `pattern` is 1, v where it is -1, and else 0."""
        columns = np.where(pattern > 0, self._negative_parts, self.encoding.relus)
        return np.asarray(self.values[columns] * (pattern != 0))

    def minimise_slacks(self, pattern: Ints, weights: Floats | float = 1.0) -> float:
        """Set `values` to a minimiser of the weighted sum of slacks, and return that sum."""
        cost = _MARGIN_WEIGHT * self.encoding.model.cost
        cost[np.where(pattern > 0, self._negative_parts, self.encoding.relus)] = weights * (
            pattern != 0
        )
        self._program.set_cost(cost)
        if (values := self._program.solve(self.context.budget).values) is not None:
            self.values = values
        if not (self.gaps > VIOLATION_TOLERANCE).any():
            self.context.try_points([self.encoding.decode_input(self.values)], "milp")
        return float((weights * self.compute_slacks(pattern)).sum())


class PointSearch(Protocol):
    def __call__(self, program: SlackProgram) -> int | None:
        """Update `program.values`, and optionally return the binary to split."""
