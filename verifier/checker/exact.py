"""Rational arithmetic for strict atoms whose minimum is exactly 0.

Outward-rounded bounds cannot refute such an atom.
"""

from fractions import Fraction

from verifier.arrays import Floats
from verifier.checker.system import is_linear_or_relu
from verifier.network.graph import LINEAR, RELU, Network
from verifier.spec.formula import Atom

MAX_EXACT_WEIGHTS = 3000
_LOWER_SLOPES = Fraction(0), Fraction(1, 2), Fraction(1)  # tried for all unstable ReLUs at once

type _Interval = tuple[Fraction, Fraction]
type _Row = list[tuple[int, Fraction]]


class ExactBounds:
    """Exact intervals and back-substitution, on a network that `applies_to` accepts."""

    def __init__(self, network: Network, lower: Floats, upper: Floats) -> None:
        """`lower` and `upper` are the input box."""
        self._network = network
        self._rows = _convert_rows(network)
        self._bias = [Fraction(bias) for bias in network.bias]
        self._bounds = [(Fraction(a), Fraction(b)) for a, b in zip(lower, upper, strict=True)]
        for i in range(network.input_count, network.size):
            term_ranges = [
                sorted(weight * limit for limit in self._get_value_range(j))
                for j, weight in self._rows[i]
            ]
            row_lower = sum((limits[0] for limits in term_ranges), self._bias[i])
            row_upper = sum((limits[1] for limits in term_ranges), self._bias[i])
            self._bounds.append((row_lower, row_upper))

    @staticmethod
    def applies_to(network: Network) -> bool:
        is_small = network.weights.nnz <= MAX_EXACT_WEIGHTS
        return is_small and bool(is_linear_or_relu(network.kind).all())

    def is_refuted(self, atom: Atom) -> bool:
        if not atom.strict:
            return False
        # A positive bound is left to the float64 bounds, which include the model's rounding error.
        return max(self._compute_lower_bound(atom, slope) for slope in _LOWER_SLOPES) == 0

    def _get_value_range(self, i: int) -> _Interval:
        lower, upper = self._bounds[i]
        kind = self._network.kind[i]
        if kind == LINEAR:
            return lower, upper
        if kind == RELU:
            return max(lower, Fraction(0)), max(upper, Fraction(0))
        raise ValueError(f"variable {i} has kind {kind}, which has no exact bounds")

    def _compute_lower_bound(self, atom: Atom, lower_slope: Fraction) -> Fraction:
        terms = dict(zip(atom.columns, map(Fraction, atom.coefficients), strict=True))
        total = Fraction(atom.constant)
        for i in range(max(terms, default=-1), -1, -1):
            if not (lam := terms.get(i)):
                continue
            lower, upper = self._bounds[i]
            if i < self._network.input_count:
                total += min(lam * lower, lam * upper)
                continue
            if self._network.kind[i] not in (LINEAR, RELU):
                raise ValueError(f"variable {i} is neither linear nor a ReLU")
            if self._network.kind[i] == RELU and lower < 0:
                if upper <= 0:
                    continue
                if lam > 0:
                    lam *= lower_slope
                else:  # v <= upper / (upper - lower) * (z - lower)
                    lam *= upper / (upper - lower)
                    total -= lam * lower
            total += lam * self._bias[i]
            for j, weight in self._rows[i]:
                terms[j] = terms.get(j, 0) + lam * weight
        return total


def _convert_rows(network: Network) -> list[_Row]:
    rows = network.weights.tolil()
    return [
        list(zip(columns, map(Fraction, data), strict=True))
        for columns, data in zip(rows.rows, rows.data, strict=True)
    ]
