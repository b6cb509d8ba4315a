"""Adds the operations of nonlinear atoms to a network, as exact rows, so that the atoms are linear.

Operations are first collected as nodes, numbered from FIRST_DERIVED_COLUMN. The nodes of one kind
and depth then become one layer.
"""

import math
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from verifier.arrays import Ints
from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.graph import LINEAR, RELU, Network
from verifier.network.nonlinear_operators import PRODUCT
from verifier.spec import formula as f
from verifier.spec.probabilities import add_probability_rows
from verifier.spec.problem import build_atom_rows

_MAX_FLOAT_PARTS = 20  # a sum of more float64 numbers would span more than their range
_INEXACT_OPERAND = (
    "the numbers in a factor or in an argument cannot be represented exactly in float64; "
    "multiply by reciprocals instead of dividing, and avoid magnitudes below 1e-290"
)


class _Node(NamedTuple):
    """A LINEAR node is the left-hand side of `term`. The other kinds read only its columns."""

    kind: int
    term: f.Atom


class NonlinearEncoder:
    def __init__(self, network: Network) -> None:
        self._builder = Builder(network.input_count)
        self._builder.include(network, self._builder.inputs)
        self._read_variables: set[int] = set()
        self._columns: dict[_Node, int] = {}
        self._depths: dict[int, int] = {}  # by node; the network's variables have depth 0
        self._non_negative: set[int] = set()
        # By a term whose first coefficient is 1: the multiple of a node that equals it.
        self._normalised_terms: dict[f.Atom, tuple[Fraction, int]] = {}

    def add_atom(self, condition: f.NonlinearAtom, variables: list[int]) -> f.Formula:
        """Return `condition` as a linear formula over the nodes and over `variables[column]`."""
        terms = {column: f.Linear({variables[column]: 1.0}) for column in condition.list_columns()}
        self._read_variables.update(variables[column] for column in terms)
        for column, operation in enumerate(condition.operations, f.FIRST_DERIVED_COLUMN):
            operands = [
                f.substitute_columns(term, terms.__getitem__) for term in operation.operands
            ]
            add = self._add_product if operation.operator == "product" else self._add_relu
            terms[column] = add(*operands)
        atom = f.substitute_columns(condition.atom, terms.__getitem__)
        if self._non_negative.issuperset(atom.columns):  # outward rounding would leave a tie at 0
            holds_at_zero = atom.constant < 0 if atom.strict else atom.constant <= 0
            if all(c < 0 if holds_at_zero else c > 0 for c in atom.coefficients):
                return f.All(()) if holds_at_zero else f.AnyOf(())
        return atom

    def build_network(self, formula: f.Formula) -> tuple[Network, f.Formula]:
        """Return the extended network, and `formula` with its variables in place of the nodes."""
        groups: dict[tuple[int, int], dict[int, f.Atom]] = defaultdict(dict)
        for node, column in self._columns.items():
            groups[self._depths[column], node.kind][column] = node.term
        variables = add_probability_rows(self._builder, self._read_variables)
        with self._builder.use_exact_rows():
            for (_, kind), group in sorted(groups.items()):
                terms = [term.rename_columns(variables) for term in group.values()]
                variables.update(zip(group, self._add_layer(kind, terms).tolist(), strict=True))
        formula = f.map_atoms(formula, lambda atom: atom.rename_columns(variables))
        return self._builder.build(), formula

    def _add_layer(self, kind: int, terms: list[f.Atom]) -> Ints:
        builder = self._builder
        if kind == LINEAR:
            matrix, constants = build_atom_rows(terms, builder.size)
            builder.reserve(len(terms), matrix.nnz)
            return builder.add_linear_map(matrix, np.arange(builder.size), constants)
        operands = np.array([term.columns for term in terms]).T
        if kind == PRODUCT:
            return builder.multiply(operands[0], operands[1])
        return builder.combine([operands[0]], [1], kind=RELU)

    def _add_product(self, first: f.Atom, second: f.Atom) -> f.Linear:
        if not (first.columns and second.columns):
            return f.multiply_terms(_convert_to_linear(first), _convert_to_linear(second))
        first_scale, first_column = self._add_term(first)
        second_scale, second_column = self._add_term(second)
        factors = tuple(sorted((first_column, second_column)))
        column = self._add_node(PRODUCT, f.Atom(factors, (), 0.0))
        if first_column == second_column:
            self._non_negative.add(column)
        return f.multiply_terms(f.Linear({column: first_scale}), f.Linear({}, second_scale))

    def _add_relu(self, operand: f.Atom) -> f.Linear:
        """relu(s v) is s relu(v) if s > 0, and otherwise s (v - relu(v))."""
        if not operand.columns:
            return f.Linear({}, max(operand.constant, 0.0))
        scale, argument = self._add_term(operand)
        column = self._add_node(RELU, f.Atom((argument,), (), 0.0))
        self._non_negative.add(column)
        return f.Linear({column: scale} if scale > 0 else {argument: scale, column: -scale})

    def _add_term(self, term: f.Atom) -> tuple[f.Number, int]:
        """Return (scale, column), whose product is `term`. Proportional terms share the column."""
        if len(term.columns) == 1 and not term.constant:
            return term.coefficients[0], term.columns[0]
        leading = Fraction(term.coefficients[0])
        normalised = _scale_term(term, 1 / leading)
        if normalised not in self._normalised_terms:
            factor = _find_dyadic_factor(term)
            parts = _split_into_floats(_scale_term(term, factor))
            columns = tuple(self._add_node(LINEAR, part) for part in parts)
            total = f.Atom(columns, (1.0,) * len(columns), 0.0)
            column = self._add_node(LINEAR, total) if len(columns) > 1 else columns[0]
            self._normalised_terms[normalised] = 1 / (factor * leading), column
        scale, column = self._normalised_terms[normalised]
        return scale * leading, column

    def _add_node(self, kind: int, term: f.Atom) -> int:
        next_column = f.FIRST_DERIVED_COLUMN + len(self._columns)
        column = self._columns.setdefault(_Node(kind, term), next_column)
        self._depths[column] = 1 + max((self._depths.get(c, 0) for c in term.columns), default=0)
        return column


def _convert_to_linear(term: f.Atom) -> f.Linear:
    return f.Linear(dict(zip(term.columns, term.coefficients, strict=True)), term.constant)


def _scale_term(term: f.Atom, factor: Fraction) -> f.Atom:
    if factor == 1:
        return term
    *coefficients, constant = (Fraction(c) * factor for c in (*term.coefficients, term.constant))
    return f.Atom(term.columns, tuple(coefficients), constant)


def _find_dyadic_factor(term: f.Atom) -> Fraction:
    """Return a factor in (1/2, 1] that makes each denominator in `term` a power of two."""
    denominators = (value.as_integer_ratio()[1] for value in (*term.coefficients, term.constant))
    odd_multiple = 1
    for value in denominators:
        odd_multiple = math.lcm(odd_multiple, value // (value & -value))
        if odd_multiple.bit_length() > 53 * _MAX_FLOAT_PARTS:
            raise InputError(_INEXACT_OPERAND)
    return Fraction(odd_multiple, 2 ** (odd_multiple - 1).bit_length())


def _split_into_floats(term: f.Atom) -> list[f.Atom]:
    """Return terms with float64 numbers whose sum is exactly `term`."""
    remainders = [*term.coefficients, term.constant]
    parts = []
    for _ in range(_MAX_FLOAT_PARTS):
        *coefficients, constant = rounded = [float(value) for value in remainders]
        entries = dict(zip(term.columns, coefficients, strict=True))
        parts.append(f.convert_to_atom(f.Linear({**entries}, constant)))
        if rounded == remainders:
            return parts
        remainders = [Fraction(a) - Fraction(b) for a, b in zip(remainders, rounded, strict=True)]
    raise InputError(_INEXACT_OPERAND)
