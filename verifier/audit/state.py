"""Resolves the user's names and expressions at one state of the system, and steps the plant."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from verifier.audit.controller import Controller
from verifier.audit.expression_graph import (
    ExpressionGraph,
    build_interval_condition,
    evaluate_term,
    is_column,
    list_atoms,
    subtract_terms,
)
from verifier.audit.signals import ACTION, ConstantGrammar
from verifier.errors import InputError, format_suggestion
from verifier.spec import formula as f
from verifier.spec.parsers.expressions import parse_expression

MAX_COMPARISONS = 10_000  # in a definition; nested definitions can double the count at each level
_INEQUALITIES = ast.Lt, ast.LtE, ast.Gt, ast.GtE


@dataclass(frozen=True)
class Snapshot:
    """One state's signals, in physical units."""

    label: str
    inputs: Mapping[str, float]  # with the states that the network does not see
    outputs: Mapping[str, float]
    others: Mapping[str, float]  # the disturbances and definitions that were used
    action: str | None = None


class SymbolicState(ConstantGrammar):
    """Outputs and definitions are added to the graph when an expression first uses them."""

    expected = "made of names, numbers, + - * /, abs, min, max and clip"

    def __init__(
        self,
        graph: ExpressionGraph,
        controller: Controller,
        variables: dict[str, f.Linear],
        label: str,
    ) -> None:
        self.graph = graph
        self.controller = controller
        self.system = controller.system
        self.variables = variables
        self.label = label
        self._suffix = f" ({label})" if label else ""
        self._disturbances: dict[str, f.Linear] = {}
        self._defined: dict[tuple[str, str], Any] = {}  # None while it is being parsed
        self._is_stepping = False

    @classmethod
    def create_unconstrained(cls, controller: Controller, label: str = "") -> SymbolicState:
        """Create a graph whose inputs are the state variables, limited only by their ranges."""
        graph = ExpressionGraph()
        signals = controller.system.variables
        variables = {name: graph.add_input(name, *signal.range) for name, signal in signals.items()}
        return cls(graph, controller, variables, label)

    def create_perturbed(
        self, changes: Mapping[str, tuple[float, float]], label: str
    ) -> SymbolicState:
        """Create a state whose variables differ from this one's by amounts within `changes`."""
        variables = dict(self.variables)
        for name, limits in changes.items():
            change = self.graph.add_input(f"change in {name}", *limits)
            variables[name] = f.add_terms([variables[name], change])
        return SymbolicState(self.graph, self.controller, variables, label)

    def create_successor(self, label: str, is_last: bool = False) -> SymbolicState:
        """Create the state one step later. With `is_last`, its variables stay exact terms."""
        if not self.system.plant:
            raise InputError("a closed-loop requirement needs a 'plant'")
        self._is_stepping = True
        variables = {
            n: self.parse_term(self.system.plant[n], f"plant: {n}") for n in self.variables
        }
        self._is_stepping = False
        if names := [name for name, term in variables.items() if not (is_last or is_column(term))]:
            stored = self.graph.store_terms(
                {f"{name} ({label})": variables[name] for name in names}
            )
            variables.update(zip(names, stored, strict=True))
        return SymbolicState(self.graph, self.controller, variables, label)

    @cached_property
    def outputs(self) -> dict[str, f.Linear]:
        inputs = [self.variables[name] for name in self.system.inputs]
        return self.graph.apply_controller(self.controller, inputs, self._suffix)

    def parse_condition(self, text: str | None, role: str) -> f.Formula:
        """Parse `text`; None is true. `role` names the expression in error messages."""
        return f.All(()) if text is None else parse_expression(text, self.convert_condition, role)

    def parse_term(self, text: str, role: str) -> f.Linear:
        return parse_expression(
            text, lambda node: self.graph.require_numeric(self.convert_term(node)), role
        )

    def build_range_condition(self, names: Iterable[str]) -> f.Formula:
        ranges = {name: self.system.variables[name].range for name in names}
        return f.All(
            tuple(build_interval_condition(a, self.variables[n], b) for n, (a, b) in ranges.items())
        )

    def build_action_condition(self, action: str) -> f.Formula:
        """As with argmax, the first output listed wins a tie."""
        names = self.system.action_names
        action_index = names.index(action)
        comparison = ">" if self.system.choose == "highest" else "<"
        score = self.outputs[action]
        conditions = []
        for index, other in enumerate(names):
            if index != action_index:
                operator = comparison if index < action_index else f"{comparison}="
                conditions.append(f.build_comparison(operator, score, self.outputs[other]))
        return f.All(tuple(conditions))

    def take_snapshot(self, values: Sequence[float]) -> Snapshot:
        """Evaluate the signals. `values` come from a run of the graph after `outputs` was added."""
        defined = {n: term for (n, _), term in self._defined.items() if isinstance(term, f.Linear)}
        others = self._disturbances | {name: term for name, term in defined.items() if term.terms}
        inputs, outputs, other_values = (
            {name: evaluate_term(term, values) for name, term in group.items()}
            for group in (self.variables, self.outputs, others)
        )
        actions = self.system.action_names
        scores = np.array([outputs[name] for name in actions])
        best = scores.argmax() if self.system.choose == "highest" else scores.argmin()
        action = actions[best] if self.system.choose else None
        return Snapshot(self.label, inputs, outputs, other_values, action)

    def convert_condition(self, node: ast.expr, depth: int = 0) -> f.Formula:
        match node:
            case ast.Name(name) if name in self.system.definitions:
                formula = self._resolve_definition(
                    name, "condition", lambda n: self.convert_condition(n, depth + 1)
                )
                if len(list_atoms(formula)) > MAX_COMPARISONS:
                    raise InputError(
                        f"'{name}' exceeds the limit of {MAX_COMPARISONS:,} comparisons"
                    )
                return formula
            case ast.Compare(ast.Name(name), [sign], [right]) if self._is_action(name):
                return self._parse_action_comparison(sign, right)
            case ast.Compare(left, signs, rest) if all(isinstance(s, _INEQUALITIES) for s in signs):
                pairs = zip(signs, pairwise((left, *rest)), strict=True)
                return f.All(tuple(self._parse_inequality(sign, *pair) for sign, pair in pairs))
        return super().convert_condition(node, depth)

    def convert_term(self, node: ast.expr) -> f.Linear:
        match node:
            case ast.Name() | ast.Subscript():
                return self._resolve_name(node)
            case ast.Call(ast.Name(function), arguments, []):
                return self._apply_function(
                    function, [self.convert_term(argument) for argument in arguments]
                )
        return super().convert_term(node)

    def _parse_inequality(self, sign: ast.cmpop, left: ast.expr, right: ast.expr) -> f.Formula:
        """Expand abs, min and max without a ReLU: abs(x) <= 1 becomes -1 <= x <= 1."""
        is_less = isinstance(sign, ast.Lt | ast.LtE)
        is_left_max, left_terms = self._parse_extremum(left)
        is_right_max, right_terms = self._parse_extremum(right)
        operator = "<" if is_less else ">"
        if isinstance(sign, ast.LtE | ast.GtE):
            operator += "="
        outer = f.All if is_left_max == is_less else f.AnyOf
        inner = f.AnyOf if is_right_max == is_less else f.All
        return outer(
            tuple(
                inner(tuple(f.build_comparison(operator, a, b) for b in right_terms))
                for a in left_terms
            )
        )

    def _parse_extremum(self, node: ast.expr) -> tuple[bool, list[f.Linear]]:
        """Return whether `node` is a maximum, as opposed to a minimum, and its operands."""
        match node:
            case ast.Call(ast.Name("abs"), [argument], []):
                return True, [term := self.convert_term(argument), f.negate_term(term)]
            case ast.Call(ast.Name("max" | "min" as function), [_, _, *_] as arguments, []):
                return function == "max", [self.convert_term(argument) for argument in arguments]
        return True, [self.convert_term(node)]

    def _resolve_name(self, node: ast.expr) -> f.Linear:
        name = ast.unparse(node)
        system = self.system
        if name in self.variables:
            return self.variables[name]
        if name in system.outputs:
            placeholder = self.controller.output_placeholders[name]
            if placeholder and placeholder.refusal:
                raise InputError(f"'{name}' cannot be verified, because of {placeholder.refusal}")
            return self.outputs[name]
        if name in system.definitions:
            return self._resolve_definition(name, "term", self.convert_term)
        if name in system.disturbances:
            if not self._is_stepping:
                raise InputError(f"the disturbance '{name}' can only be used by the plant")
            if name not in self._disturbances:
                limits = system.disturbances[name].range
                self._disturbances[name] = self.graph.add_input(name + self._suffix, *limits)
            return self._disturbances[name]
        if name in ("pi", "π"):
            return super().convert_term(node)
        if name == ACTION:
            raise InputError(f"'{ACTION}' is not a number; write '{ACTION} == NAME' as a condition")
        known_names = [*self.variables, *system.outputs, *system.definitions, *system.disturbances]
        raise build_unknown_name_error(name, known_names)

    def _resolve_definition[Parsed](
        self, name: str, usage: str, parse_node: Callable[[ast.expr], Parsed]
    ) -> Parsed:
        if (name, usage) not in self._defined:
            self._defined[name, usage] = None
            self._defined[name, usage] = parse_expression(
                self.system.definitions[name], parse_node, f"{name} ="
            )
        result: Parsed | None = self._defined[name, usage]
        if result is None:
            raise InputError(f"'{name}' is defined in terms of itself")
        return result

    def _apply_function(self, function: str, arguments: list[f.Linear]) -> f.Linear:
        graph = self.graph
        match function, arguments:
            case "abs", [x]:
                return graph.add_maximum(x, f.negate_term(x))
            case "max" | "min", [_, _, *_]:
                return reduce(
                    graph.add_maximum if function == "max" else graph.add_minimum, arguments
                )
            case "clip", [x, low, high]:
                if not (width := subtract_terms(high, low)).terms and width.constant < 0:
                    raise InputError("clip(x, low, high) has its low limit above its high one")
                return graph.add_minimum(graph.add_maximum(x, low), high)
        raise InputError("the functions are abs(x), min(a, b), max(a, b) and clip(x, low, high)")

    def _is_action(self, name: str) -> bool:
        system = self.system
        is_signal = name in self.variables or name in system.outputs or name in system.definitions
        return name == ACTION and not is_signal

    def _parse_action_comparison(self, sign: ast.cmpop, right: ast.expr) -> f.Formula:
        if not self.system.choose:
            raise InputError(f"'{ACTION}' needs 'choose: highest' or 'choose: lowest' in the file")
        if not isinstance(sign, ast.Eq | ast.Is | ast.In | ast.NotEq | ast.IsNot | ast.NotIn):
            raise InputError(f"compare '{ACTION}' with ==, !=, in or not in")
        elements = right.elts if isinstance(right, ast.Tuple | ast.List | ast.Set) else [right]
        names = [str(n.value) if isinstance(n, ast.Constant) else ast.unparse(n) for n in elements]
        for name in names:
            if name not in self.system.action_names:
                raise build_unknown_name_error(name, self.system.action_names)
        formula = self._build_action_set_condition(names)
        return formula if isinstance(sign, ast.Eq | ast.Is | ast.In) else f.negate_formula(formula)

    def _build_action_set_condition(self, names: list[str]) -> f.Formula:
        """The action is in `names`. This form has a short negation, which the search expands."""
        if len(names) == 1:
            return self.build_action_condition(names[0])
        others = (
            self.build_action_condition(name)
            for name in self.system.action_names
            if name not in names
        )
        return f.negate_formula(f.AnyOf(tuple(others)))


def build_unknown_name_error(name: str, known_names: Iterable[str]) -> InputError:
    return InputError(f"unknown name '{name[:60]}'{format_suggestion(name, known_names)}")
