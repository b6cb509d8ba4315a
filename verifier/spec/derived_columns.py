"""A linear relaxation of a property's operations, for the detection of vacuous properties."""

import math

from verifier.numerics.property_errors import RELAXATION_MARGIN
from verifier.spec import formula as f
from verifier.spec.balls import find_ball

# limits[column, is_upper] is the minimum c in sign * x <= c.
type Limits = dict[tuple[int, bool], float]

_MAX_MODERATE_VALUE = 1e6  # an LP solver misjudges coefficients far from 1
_MIN_CUT_VIOLATION = 1e-6


class DerivedColumns:
    """Gives each distinct operation of a formula one column."""

    def __init__(self) -> None:
        self.operations: dict[f.Operation, int] = {}

    def convert_atom(self, condition: f.NonlinearAtom) -> f.Formula:
        """Return `condition` as a linear atom on the shared columns, with the box of its ball."""
        columns: dict[int, int] = {}
        for column, original in enumerate(condition.operations, f.FIRST_DERIVED_COLUMN):
            operation = original.rename_columns(columns)
            next_column = f.FIRST_DERIVED_COLUMN + len(self.operations)
            columns[column] = self.operations.setdefault(operation, next_column)
        ball = find_ball(condition, range(f.FIRST_DERIVED_COLUMN))
        return f.All(
            (condition.atom.rename_columns(columns), *(ball.list_limits() if ball else ()))
        )

    def list_columns(self) -> list[int]:
        """Return the columns that the operations read or define."""
        operands = (term for operation in self.operations for term in operation.operands)
        return [*self.operations.values(), *(c for term in operands for c in term.columns)]

    def add_limits(self, limits: Limits) -> None:
        """Limit the derived columns by interval arithmetic, in place."""
        for operation, column in self.operations.items():
            lower, upper = _bound_operation(operation, limits)
            limits[column, False] = min(-lower, limits.get((column, False), math.inf))
            limits[column, True] = min(upper, limits.get((column, True), math.inf))

    def has_moderate_values(self, limits: Limits) -> bool:
        return all(abs(c) < _MAX_MODERATE_VALUE or abs(c) == math.inf for c in limits.values())

    def list_cuts(self, point: dict[int, float]) -> list[f.Atom]:
        """Return the tangents of squares and ReLUs that `point` violates."""
        cuts = []
        for (name, operands), column in self.operations.items() if point else ():
            term = operands[0]
            if term != operands[-1]:
                continue
            pairs = zip(term.columns, term.coefficients, strict=True)
            z = sum(float(c) * point[v] for v, c in pairs) + float(term.constant)
            slope, offset = (2 * z, -z * z) if name == "product" else (float(z > 0), 0.0)
            is_violated = slope * z + offset > point[column] + _MIN_CUT_VIOLATION
            if is_violated and abs(z) < _MAX_MODERATE_VALUE:
                coefficients = (*(slope * float(c) for c in term.coefficients), -1.0)
                constant = slope * float(term.constant) + offset
                cuts.append(f.Atom((*term.columns, column), coefficients, constant))
        return cuts


def bound_term(term: f.Atom, limits: Limits) -> tuple[float, float]:
    """Return bounds on the left-hand side of `term`, widened by more than their rounding."""
    bounds = []
    for sign in (-1, 1):
        pairs = zip(term.columns, map(float, term.coefficients), strict=True)
        maxima = [abs(c) * limits.get((v, sign * c > 0), math.inf) for v, c in pairs if c]
        maxima.append(sign * float(term.constant))
        total = sum(maxima) + RELAXATION_MARGIN * sum(map(abs, maxima))
        bounds.append(sign * (math.inf if math.isnan(total) else total))
    return bounds[0], bounds[1]


def _bound_operation(operation: f.Operation, limits: Limits) -> tuple[float, float]:
    first = bound_term(operation.operands[0], limits)
    if operation.operator == "relu":
        return max(first[0], 0), max(first[1], 0)
    second = bound_term(operation.operands[1], limits)
    corners = [a * b if a and b else 0.0 for a in first for b in second]
    is_square = operation.operands[0] == operation.operands[1]
    return max(min(corners), 0 if is_square else -math.inf), max(corners)
