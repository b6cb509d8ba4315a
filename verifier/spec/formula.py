"""Comparisons joined by `and` and `or`.

Variables are numbered columns: input i is column i, and output k is column ~k, so that neither
count needs to be known beforehand. A number is the nearest float64; arithmetic on them is exact.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.numerics.property_errors import ATOM_ROUNDOFF, ATOM_UNDERFLOW

type Number = float | Fraction
MAX_NESTING = 200
FIRST_DERIVED_COLUMN = 2**40  # beyond every input and every variable of a network


class Atom(NamedTuple):
    """sum(coefficient * column) + constant <= 0, or < 0 if strict."""

    columns: tuple[int, ...]
    coefficients: tuple[Number, ...]
    constant: Number
    strict: bool = False

    def get_opposite(self, strict: bool) -> Atom:
        return Atom(self.columns, tuple(-c for c in self.coefficients), -self.constant, strict)

    def rename_columns(self, new_columns: Mapping[int, int]) -> Atom:
        """Replace the columns that are keys of `new_columns`. The results must be distinct."""
        return self._replace(columns=tuple(new_columns.get(c, c) for c in self.columns))


TRUE = Atom((), (), -1.0)  # keeps a conjunction from being empty


class Operation(NamedTuple):
    """A function of linear terms. Each operand is the left-hand side of an Atom."""

    operator: Literal["product", "relu"]
    operands: tuple[Atom, ...]

    def rename_columns(self, new_columns: Mapping[int, int]) -> Operation:
        return Operation(self.operator, tuple(t.rename_columns(new_columns) for t in self.operands))


@dataclass(frozen=True)
class NonlinearAtom:
    """`atom`, in which column FIRST_DERIVED_COLUMN + k is the result of `operations[k]`.

    An operation may read the results of earlier ones.
    """

    atom: Atom
    operations: tuple[Operation, ...]

    def list_columns(self) -> list[int]:
        """Return the columns that it reads, other than the derived ones."""
        terms = [self.atom, *(term for _, operands in self.operations for term in operands)]
        return sorted({c for term in terms for c in term.columns if c < FIRST_DERIVED_COLUMN})

    def evaluate[Value: (float, Fraction)](
        self, values: Sequence[float] | Floats, number_type: type[Value]
    ) -> Value:
        """Return the left-hand side, computed in `number_type`. `values[~k]` is output k."""
        known = {column: number_type(float(values[column])) for column in self.list_columns()}

        def evaluate_term(term: Atom) -> Value:
            pairs = zip(term.columns, term.coefficients, strict=True)
            return sum((number_type(c) * known[v] for v, c in pairs), number_type(term.constant))

        for column, (operator, operands) in enumerate(self.operations, FIRST_DERIVED_COLUMN):
            first = evaluate_term(operands[0])
            if operator == "product":
                known[column] = first * evaluate_term(operands[1])
            else:
                known[column] = max(first, number_type(0))
        return evaluate_term(self.atom)


@dataclass(frozen=True)
class All:
    parts: tuple[Formula, ...]


@dataclass(frozen=True)
class AnyOf:
    parts: tuple[Formula, ...]


type Formula = Atom | NonlinearAtom | All | AnyOf


class Linear(NamedTuple):
    """sum(terms[column] * column) + constant."""

    terms: dict[int, Number]
    constant: Number = 0.0


def build_constant(text: str | float) -> Linear:
    value = float(text)
    if not math.isfinite(value):
        raise InputError(f"'{text}' is not a finite number")
    return Linear({}, value)


def add_terms(parts: Iterable[Linear]) -> Linear:
    terms: dict[int, Number] = {}
    constant: Number = 0.0
    for part in parts:
        constant = _add_numbers(constant, part.constant)
        for column, coefficient in part.terms.items():
            terms[column] = _add_numbers(terms.get(column, 0.0), coefficient)
    return Linear(terms, constant)


def negate_term(term: Linear) -> Linear:
    return Linear({column: -c for column, c in term.terms.items()}, -term.constant)


def multiply_terms(left: Linear, right: Linear) -> Linear:
    if left.terms and right.terms:
        raise InputError("a product of variables is not linear")
    term, factor = (left, right.constant) if left.terms else (right, left.constant)
    terms = {column: _multiply_numbers(c, factor) for column, c in term.terms.items()}
    return Linear(terms, _multiply_numbers(term.constant, factor))


def divide_terms(left: Linear, right: Linear) -> Linear:
    if right.terms or not right.constant:
        raise InputError("a divisor must be a constant other than 0")
    return multiply_terms(left, Linear({}, _check_range(1 / Fraction(right.constant))))


def _add_numbers(a: Number, b: Number) -> Number:
    return _check_range(Fraction(a) + Fraction(b)) if a and b else a or b


def _multiply_numbers(a: Number, b: Number) -> Number:
    if a == 1:
        return b
    if a == 0:
        return 0.0
    return _check_range(Fraction(a) * Fraction(b))


def _check_range(value: Fraction) -> Fraction:
    if abs(value) > 1e308 or value.denominator.bit_length() > 20_000:
        raise InputError("a constant expression is beyond the range of float64")
    return value


def convert_to_atom(term: Linear, strict: bool = False) -> Atom:
    """Return the atom whose left-hand side is `term`, with sorted columns and no zero entry."""
    columns = tuple(sorted(column for column, c in term.terms.items() if c))
    return Atom(columns, tuple(term.terms[c] for c in columns), term.constant, strict)


def substitute_columns(atom: Atom, get_term: Callable[[int], Linear]) -> Atom:
    """Return `atom` with `get_term(column)` in place of each column."""
    pairs = zip(atom.columns, atom.coefficients, strict=True)
    terms = (multiply_terms(Linear({}, c), get_term(column)) for column, c in pairs)
    return convert_to_atom(add_terms([*terms, Linear({}, atom.constant)]), atom.strict)


def build_comparison(operator: str, left: Linear, right: Linear) -> Formula:
    if operator in (">=", ">"):
        left, right = right, left
    atom = convert_to_atom(add_terms((left, negate_term(right))), operator in ("<", ">", "!="))
    if operator in ("=", "=="):
        return All((atom, atom.get_opposite(strict=False)))
    return AnyOf((atom, atom.get_opposite(strict=True))) if operator == "!=" else atom


def build_ordering_atom(left: int, right: int, slack: float = 0.0) -> Atom:
    """Return the atom: column `left` <= column `right` + `slack`."""
    return Atom((left, right), (1.0, -1.0), -slack)


def remap_columns(atom: Atom, columns: Sequence[int]) -> Formula:
    """Return `atom` on `columns`, which may repeat. If all cancel, return a constant formula."""
    remapped: Formula = Atom(tuple(columns), *atom[1:])
    if len(set(columns)) < len(columns):
        terms = (Linear({v: c}) for v, c in zip(columns, atom.coefficients, strict=True))
        remapped = build_comparison(
            "<" if atom.strict else "<=", add_terms(terms), Linear({}, -atom.constant)
        )
    assert isinstance(remapped, Atom)
    if not remapped.columns:
        return All(()) if is_satisfied(remapped, []) else AnyOf(())
    return remapped


def negate_formula(formula: Formula) -> Formula:
    if isinstance(formula, Atom):
        return formula.get_opposite(not formula.strict)
    if isinstance(formula, NonlinearAtom):
        return NonlinearAtom(formula.atom.get_opposite(not formula.atom.strict), formula.operations)
    return (AnyOf if isinstance(formula, All) else All)(
        tuple([negate_formula(p) for p in formula.parts])
    )


def map_atoms(
    formula: Formula,
    transform: Callable[[Atom], Formula],
    transform_nonlinear: Callable[[NonlinearAtom], Formula] = lambda atom: atom,
) -> Formula:
    if isinstance(formula, Atom):
        return transform(formula)
    if isinstance(formula, NonlinearAtom):
        return transform_nonlinear(formula)
    parts = [map_atoms(part, transform, transform_nonlinear) for part in formula.parts]
    return type(formula)(tuple(parts))


def has_nonlinear_atom(formula: Formula) -> bool:
    if isinstance(formula, Atom | NonlinearAtom):
        return isinstance(formula, NonlinearAtom)
    return any(has_nonlinear_atom(part) for part in formula.parts if not isinstance(part, Atom))


def list_columns(formula: Formula) -> list[int]:
    """Return the inputs and outputs that `formula` reads. They may repeat."""
    if isinstance(formula, Atom):
        return list(formula.columns)
    if isinstance(formula, NonlinearAtom):
        return formula.list_columns()
    return [column for part in formula.parts for column in list_columns(part)]


def list_conjuncts(formula: Formula) -> list[Formula]:
    """Return the conjuncts of `formula`, flattening nested `and`s and single-part `or`s."""
    if isinstance(formula, Atom | NonlinearAtom):
        return [formula]
    if isinstance(formula, AnyOf) and len(formula.parts) != 1:
        return [formula]
    result: list[Formula] = []
    for part in formula.parts:
        if isinstance(part, Atom):
            result.append(part)
        else:
            result += list_conjuncts(part)
    return result


def compute_margin(formula: Formula, values: Floats) -> float:
    """Return the minimum over disjuncts of the maximum atom. `values[~k]` is output k."""
    if isinstance(formula, Atom):
        terms = zip(formula.columns, formula.coefficients, strict=True)
        return sum(float(c) * float(values[v]) for v, c in terms) + float(formula.constant)
    if isinstance(formula, NonlinearAtom):
        return formula.evaluate(values, float)
    margins = (compute_margin(part, values) for part in formula.parts)
    if isinstance(formula, All):
        return max(margins, default=-math.inf)
    return min(margins, default=math.inf)


def is_satisfied(formula: Formula, values: Sequence[float]) -> bool:
    """Return whether `formula` holds exactly, and its linear atoms in float64 too.

    `values[~k]` is output k.
    """
    if not isinstance(formula, Atom):
        if isinstance(formula, NonlinearAtom):
            return _is_nonlinear_satisfied(formula, values)
        return (all if isinstance(formula, All) else any)(
            is_satisfied(p, values) for p in formula.parts
        )
    pairs = [(c, values[v]) for v, c in zip(formula.columns, formula.coefficients, strict=True)]
    rounded = sum(float(c) * value for c, value in pairs) + float(formula.constant)
    if not (rounded < 0 if formula.strict else rounded <= 0):
        return False
    # A limit on one variable is compared without rounding, unless the limit was itself rounded.
    is_limit = len(pairs) == 1 and abs(pairs[0][0]) == 1
    if rounded == -math.inf or (is_limit and (rounded < 0 or isinstance(formula.constant, float))):
        return True
    # Fractions are slow, and are needed only within the rounding error of 0.
    absolute_sum = sum((abs(float(c)) + ATOM_UNDERFLOW) * abs(value) for c, value in pairs)
    absolute_sum = absolute_sum + abs(rounded) + ATOM_UNDERFLOW
    if rounded < -(len(pairs) + 4) * ATOM_ROUNDOFF * absolute_sum:
        return True
    exact = sum(Fraction(c) * Fraction(value) for c, value in pairs) + Fraction(formula.constant)
    return exact < 0 if formula.strict else exact <= 0


def _is_nonlinear_satisfied(formula: NonlinearAtom, values: Sequence[float]) -> bool:
    is_finite = all(math.isfinite(values[column]) for column in formula.list_columns())
    total = formula.evaluate(values, Fraction) if is_finite else formula.evaluate(values, float)
    return total < 0 if formula.atom.strict else total <= 0
