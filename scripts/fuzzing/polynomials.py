"""Random polynomial conditions, with their own evaluation. Shares no code with the verifier."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fuzzing.sampling import choose_item

_EVALUATION_ERROR = 1e-12  # relative to the magnitude of the terms


class Factor(NamedTuple):
    """(sum(weights[column] * values[column]) + constant) / divisor"""

    weights: dict[int, float]
    constant: float = 0.0
    divisor: float = 1.0

    def evaluate(self, columns, convert):
        total = sum(convert(weight) * columns[k] for k, weight in self.weights.items())
        return (total + convert(self.constant)) / convert(self.divisor)

    def format_term(self, names):
        terms = [names[k] if w == 1 else f"(* {w} {names[k]})" for k, w in self.weights.items()]
        terms += [str(self.constant)] if self.constant else []
        total = f"(+ {' '.join(terms)})" if terms[1:] else terms[0]
        return total if self.divisor == 1 else f"(/ {total} {self.divisor})"


class PolynomialAtom(NamedTuple):
    """sum(coefficient * product(factors)) >= limit, over pairs (coefficient, factors)."""

    monomials: list[tuple[float, list[Factor]]]
    limit: float = 0.0
    is_strict: bool = False

    def _evaluate(self, columns, convert):
        return sum(
            convert(coefficient) * math.prod(f.evaluate(columns, convert) for f in factors)
            for coefficient, factors in self.monomials
        )

    def compute_totals(self, values):
        with np.errstate(all="ignore"):
            return self._evaluate(values.T, float)

    def compute_magnitudes(self, values):
        with np.errstate(all="ignore"):
            return self._evaluate(np.abs(values).T, abs)

    def compute_exact_total(self, point):
        finite_values = np.nan_to_num(point, posinf=0, neginf=0).tolist()
        return self._evaluate([Fraction(value) for value in finite_values], Fraction)

    def may_hold(self, values):
        slack = _EVALUATION_ERROR * np.nan_to_num(self.compute_magnitudes(values), posinf=0)
        return self.compute_totals(values) + slack + 1e-300 >= self.limit

    def holds_clearly(self, values):
        slack = _EVALUATION_ERROR * self.compute_magnitudes(values)
        return self.compute_totals(values) > self.limit + slack + 1e-300

    def holds_exactly(self, point):
        total = self.compute_totals(point[None])[0]
        total = self.compute_exact_total(point) if np.isfinite(total) else total
        return total > self.limit if self.is_strict else total >= self.limit

    def format_untyped(self, names):
        terms = []
        for coefficient, factors in self.monomials:
            texts = [factor.format_term(names) for factor in factors]
            if len(texts) > 1 and len(set(texts)) == 1 and coefficient > 0:
                texts = [f"(^ {texts[0]} {len(texts)})"]
            terms.append(f"(* {coefficient} {' '.join(texts)})")
        return f"({'>' if self.is_strict else '>='} (+ {' '.join(terms)}) {self.limit})"


def _draw_factor(rng, columns, centre):
    chosen = rng.permutation(columns)[: choose_item(rng, (1, 1, 2))].tolist()
    weights = {column: choose_item(rng, (1.0, 1.0, -1.0, 0.3)) for column in chosen}
    value = sum(weight * centre[column] for column, weight in weights.items())
    constant = float(choose_item(rng, (0.0, 0.1, -value if abs(value) < 1e30 else 0.0)))
    return Factor(weights, constant, choose_item(rng, (1.0, 1.0, 1.0, 3.0, 0.7)))


def draw_polynomial(rng, input_count, centre):
    """Draw a sum of products. Some factors are 0 at `centre`, a row of inputs and outputs."""
    outputs = np.arange(input_count, len(centre))
    monomials = []
    for _ in range(choose_item(rng, (1, 1, 2))):
        factors = [_draw_factor(rng, outputs, centre)]
        for _ in range(choose_item(rng, (0, 1, 1, 1, 1, 2)) if monomials else rng.integers(1, 3)):
            columns = choose_item(rng, (outputs, outputs, np.arange(input_count)))
            factors.append(choose_item(rng, (factors[0], _draw_factor(rng, columns, centre))))
        monomials.append((choose_item(rng, (1.0, -1.0, 0.3, -2.0)), factors))
    return PolynomialAtom(monomials)


def draw_ball(rng, inputs):
    """Draw an ellipsoid about one row of `inputs` that has another near its surface.

    Sometimes the condition is its complement.
    """
    centre, boundary = inputs[rng.integers(len(inputs), size=2)]
    columns = rng.permutation(len(centre))[: choose_item(rng, (1, 2, 2, 4, len(centre)))].tolist()
    sign = choose_item(rng, (-1.0, -1.0, -1.0, 1.0))
    factors = [Factor({k: 1.0}, -float(centre[k]), choose_item(rng, (1.0, 0.7))) for k in columns]
    atom = PolynomialAtom([(sign, [factor, factor]) for factor in factors])
    total = float(atom.compute_totals(boundary[None])[0])
    return atom._replace(limit=total - abs(total) * choose_item(rng, (1e-9, 1e-3, 0.1)))
