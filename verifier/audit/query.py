"""A query about an expression graph, and its export as a property and as VNN-LIB."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from verifier.arrays import Floats
from verifier.audit.expression_graph import (
    ExpressionGraph,
    build_interval_condition,
    evaluate_term,
    list_atoms,
)
from verifier.audit.state import Snapshot, SymbolicState
from verifier.spec import formula as f
from verifier.spec.property import Property, declare_flat_network

_CONSTRAINT_SCALE_BITS = 14


@dataclass(frozen=True)
class Trace:
    """An input of an expression graph, and the states that onnxruntime computes from it."""

    point: tuple[float, ...]
    states: tuple[Snapshot, ...]


@dataclass(frozen=True, eq=False)
class AuditQuery:
    """Asks for an input of the graph of `states`, within its limits, that satisfies `condition`."""

    states: Sequence[SymbolicState]
    condition: f.Formula

    def __post_init__(self) -> None:
        for state in self.states:
            state.outputs  # noqa: B018 - adds them to the graph, as traces report all outputs

    @property
    def graph(self) -> ExpressionGraph:
        return self.states[0].graph

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """The columns of the composed model's Y: those that `condition` reads, or else input 0."""
        read_columns = {
            column for atom in list_atoms(self.condition) for column in atom.columns if column < 0
        }
        return tuple(sorted(read_columns, reverse=True)) or (0,)

    @cached_property
    def formula(self) -> f.Formula:
        limits = enumerate(self.graph.limits)
        box = (build_interval_condition(low, f.Linear({i: 1.0}), high) for i, (low, high) in limits)
        return f.All((*box, self.condition))

    def add_conditions(self, *conditions: f.Formula) -> AuditQuery:
        return AuditQuery(self.states, f.All((self.condition, *conditions)))

    def add_lower_limit(self, term: f.Linear, limit: float) -> AuditQuery:
        return self.add_conditions(f.build_comparison(">", term, f.build_constant(limit)))

    def evaluate_term(self, term: f.Linear, trace: Trace) -> float:
        return evaluate_term(term, self.graph.run(np.array(trace.point)))

    def build_property(self) -> Property:
        """Build the property of the composed model whose counterexamples satisfy this query."""
        output_columns = {column: ~k for k, column in enumerate(self.outputs) if column < 0}
        widths = [high - low for low, high in self.graph.limits]

        def convert_atom(atom: f.Atom) -> f.Atom:
            columns = tuple(output_columns.get(column, column) for column in atom.columns)
            return _scale_input_constraint(_normalise_atom(atom._replace(columns=columns)), widths)

        unsafe = f.map_atoms(self.formula, convert_atom)
        return Property(unsafe, declare_flat_network(len(self.graph.names), len(self.outputs)))

    def format_vnnlib(self) -> str:
        graph = self.graph
        labels = [graph.labels.get(column, "not used") for column in self.outputs]
        lines = ["; The claim holds if this query is unsat."]
        for prefix, names in (("X", graph.names), ("Y", labels)):
            lines += [f"(declare-const {prefix}_{i} Real) ; {n}" for i, n in enumerate(names)]
        lines += [
            f"(assert {_format_formula(part)})"
            for part in f.list_conjuncts(self.build_property().unsafe)
        ]
        return "\n".join(lines) + "\n"

    def replay(self, point: Floats) -> Trace | None:
        """Evaluate the user's models at `point`. Return None unless it satisfies this query."""
        if len(point) != len(self.graph.names):
            return None
        values = self.graph.run(point)
        if not f.is_satisfied(self.formula, values):
            return None
        return Trace(tuple(map(float, point)), tuple(s.take_snapshot(values) for s in self.states))


def _normalise_atom(atom: f.Atom) -> f.Atom:
    """Scale coefficients of equal magnitude to 1, the form that every verifier reads."""
    if len(magnitudes := {max(c, -c) for c in atom.coefficients}) != 1:
        return atom
    constant = Fraction(atom.constant) / Fraction(magnitudes.pop())
    signs = tuple(1.0 if c > 0 else -1.0 for c in atom.coefficients)
    is_float = abs(constant) < 1e308 and constant == float(constant)
    return atom._replace(coefficients=signs, constant=float(constant) if is_float else constant)


def _scale_input_constraint(atom: f.Atom, widths: Sequence[float]) -> f.Atom:
    """Multiply a constraint on the inputs, other than a bound, by a large power of two.

    The search follows the largest atom of a conjunction, which is then the network's wherever the
    input constraints are satisfied. The factor is part of the evidence format: `vesper check`
    compares stored queries as text.
    """
    is_input_bound = len(atom.columns) == 1 and isinstance(atom.constant, float)
    if is_input_bound or min(atom.columns, default=-1) < 0:
        return atom
    value_range = sum(
        abs(float(c)) * widths[i] for i, c in zip(atom.columns, atom.coefficients, strict=True)
    )
    factor = 2 ** min(
        max(_CONSTRAINT_SCALE_BITS - math.frexp(value_range)[1], 0), 2 * _CONSTRAINT_SCALE_BITS
    )
    coefficients = tuple(Fraction(c) * factor for c in atom.coefficients)
    return atom._replace(coefficients=coefficients, constant=Fraction(atom.constant) * factor)


def _format_formula(formula: f.Formula) -> str:
    assert not isinstance(formula, f.NonlinearAtom)  # an audit's grammar has none
    if not isinstance(formula, f.Atom):
        is_all = isinstance(formula, f.All)
        empty_formula = "(<= 0 1)" if is_all else "(<= 1 0)"
        parts = [_format_formula(part) for part in formula.parts] or [empty_formula]
        return _format_application("and" if is_all else "or", parts)
    left: list[str] = []
    right: list[str] = []
    for column, coefficient in zip(formula.columns, formula.coefficients, strict=True):
        name = f"X_{column}" if column >= 0 else f"Y_{~column}"
        magnitude = max(coefficient, -coefficient)
        side = left if coefficient > 0 else right
        side.append(name if magnitude == 1 else f"(* {_format_number(magnitude)} {name})")
    equals = "" if formula.strict else "="
    if not left:
        total = _format_application("+", right or ["0"])
        return f"(>{equals} {total} {_format_number(formula.constant)})"
    if formula.constant or not right:
        right.append(_format_number(-formula.constant))
    return f"(<{equals} {_format_application('+', left)} {_format_application('+', right)})"


def _format_application(operator: str, arguments: Sequence[str]) -> str:
    return arguments[0] if len(arguments) == 1 else f"({operator} {' '.join(arguments)})"


def _format_number(value: f.Number) -> str:
    """Format `value` exactly. Readers round literals to float64, but not arithmetic on them."""
    value = Fraction(value)
    power_of_two = value.denominator & -value.denominator
    if (odd_factor := value.denominator // power_of_two) > 1:
        fits_float64 = max(abs(value.numerator), value.denominator) < 2**53
        scale = (
            Fraction(power_of_two) if fits_float64 else Fraction(1, 2 ** odd_factor.bit_length())
        )
        return (
            f"(/ {_format_number(value * odd_factor * scale)} {_format_number(odd_factor * scale)})"
        )
    parts = [float(value)]
    while remainder := float(value - sum(map(Fraction, parts))):
        parts.append(remainder)
    return _format_application("+", [repr(part) for part in parts])
