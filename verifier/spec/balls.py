"""L2 balls in the inputs. A ball may have a different radius along each axis."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.numerics.property_errors import BALL_LIMIT_ULPS, MIN_SQUARED_RADIUS
from verifier.spec import formula as f
from verifier.spec.nonlinear_terms import TermBuilder

_MAX_MAGNITUDE = 1e300  # of a centre and of a squared radius


@dataclass(frozen=True, eq=False)
class Ball:
    """sum(((x[columns] - centre) / radii)^2) <= 1. The numbers are rounded to float64."""

    columns: Ints
    centre: Floats
    radii: Floats

    def list_limits(self) -> list[f.Atom]:
        """Return the atoms of a box that contains the ball before rounding."""
        reach = self.radii + BALL_LIMIT_ULPS * np.spacing(np.abs(self.centre) + self.radii)
        return [
            f.Atom((column,), (sign,), -limit)
            for sign in (-1.0, 1.0)
            for column, limit in zip(
                self.columns.tolist(), (sign * self.centre + reach).tolist(), strict=True
            )
        ]

    def project_points(self, points: Floats, fraction: float = 1.0) -> Floats:
        """Move `points` (on the last axis) towards the centre, to `fraction` of the radii."""
        offsets = points[..., self.columns] - self.centre
        with np.errstate(all="ignore"):
            distances = np.linalg.norm(offsets / self.radii, axis=-1, keepdims=True)
            scales = np.fmin(fraction / distances, 1)
        projected = points.copy()
        projected[..., self.columns] = self.centre + scales * offsets
        return projected


def build_ball_condition(centre: Floats, radius: float) -> f.Formula:
    """Return sum((x - centre)^2) <= radius^2."""
    builder = TermBuilder()
    offsets = (f.Linear({column: 1.0}, -value) for column, value in enumerate(centre.tolist()))
    total = f.add_terms(builder.multiply(offset, offset) for offset in offsets)
    limit = f.multiply_terms(f.build_constant(radius), f.build_constant(radius))
    return builder.attach_operations(f.build_comparison("<=", total, limit))


def find_ball(condition: f.NonlinearAtom, variables: Sequence[int]) -> Ball | None:
    """Return the ball that `condition` states, if it is one, on `variables[column]` of its inputs.

    sum(a x^2 + b x) + c <= 0 with all a > 0 is sum(a (x + b / 2a)^2) <= sum(b^2 / 4a) - c.
    A condition that no input meets gets a ball of the least radius.
    """
    if min(condition.list_columns(), default=-1) < 0:
        return None
    quadratic: dict[int, Fraction] = defaultdict(Fraction)
    linear: dict[int, Fraction] = defaultdict(Fraction)
    constants: dict[int, Fraction] = defaultdict(Fraction)
    for column, coefficient in zip(*condition.atom[:2], strict=True):
        weight = Fraction(coefficient)
        if column < f.FIRST_DERIVED_COLUMN:
            linear[variables[column]] += weight
            continue
        operator, operands = condition.operations[column - f.FIRST_DERIVED_COLUMN]
        read = operands[0].columns
        if operator != "product" or len(read) != 1 or operands[1].columns != read:
            return None
        if read[0] >= f.FIRST_DERIVED_COLUMN:
            return None
        p, r = (Fraction(operand.coefficients[0]) for operand in operands)
        q, s = (Fraction(operand.constant) for operand in operands)
        quadratic[variables[read[0]]] += weight * p * r  # of (p x + q) (r x + s)
        linear[variables[read[0]]] += weight * (p * s + q * r)
        constants[variables[read[0]]] += weight * q * s
    if any(quadratic[variable] <= 0 for variable in linear):
        return None
    centre = [-b / (2 * quadratic[variable]) for variable, b in linear.items()]
    scales = [quadratic[variable] for variable in linear]
    # A complete square leaves no remainder, so the sum's denominator does not grow.
    remainders = (a * x**2 - constants[v] for v, a, x in zip(linear, scales, centre, strict=True))
    limit = sum(remainders, -Fraction(condition.atom.constant))
    squared_radii = [max(limit / a, Fraction(MIN_SQUARED_RADIUS)) for a in scales]
    if max(*squared_radii, *centre, -min(centre)) > _MAX_MAGNITUDE:
        return None
    radii = [math.sqrt(value) for value in squared_radii]
    return Ball(np.array(list(linear)), np.array(centre, float), np.array(radii))
