"""The computation of a requirement: copies of a controller, and the arithmetic around them.

A value is a `Linear` over columns, numbered as in a formula: input i is i, and the k-th computed
value is ~k. Linear arithmetic stays exact and symbolic until a node has to compute it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from verifier.arrays import Floats
from verifier.audit.controller import Controller
from verifier.errors import InputError
from verifier.spec import formula as f

MAX_NODES = 20_000


@dataclass(frozen=True)
class ExpressionNode:
    """Computes `terms` in float64, then applies `controller` or a ReLU, if there is one."""

    terms: tuple[f.Linear, ...]
    columns: tuple[int, ...]  # of its results
    controller: Controller | None
    is_relu: bool


class ExpressionGraph:
    def __init__(self) -> None:
        self.names: list[str] = []  # of the inputs
        self.limits: list[tuple[float, float]] = []
        self.nodes: list[ExpressionNode] = []
        self.labels: dict[int, str] = {}  # of computed columns, for the comments in a query file
        self._placeholder_names: dict[int, str] = {}  # the names of class labels
        self._relus: dict[object, f.Linear] = {}
        self._computed_count = 0

    def add_input(self, name: str, lower: float, upper: float) -> f.Linear:
        self.names.append(name)
        self.limits.append((lower, upper))
        return f.Linear({len(self.names) - 1: 1.0})

    def store_terms(self, terms: Mapping[str, f.Linear]) -> list[f.Linear]:
        """Assign a column to each of `terms`, keyed by label, so that later terms stay short."""
        return self._add_node(list(terms.values()), list(terms))

    def apply_controller(
        self, controller: Controller, inputs: Sequence[f.Linear], suffix: str
    ) -> dict[str, f.Linear]:
        """Add a copy of `controller` on `inputs`, and return its outputs in physical units.

        The new columns hold the model's unscaled outputs. `suffix` is appended to their labels.
        """
        outputs = controller.system.outputs
        model_outputs = self._add_node(
            inputs, [f"the model's {name}{suffix}" for name in outputs], controller
        )
        for name, term in zip(outputs, model_outputs, strict=True):
            placeholder = controller.output_placeholders[name]
            if placeholder and placeholder.position is None:
                self._placeholder_names |= dict.fromkeys(term.terms, name)
        return {
            name: f.add_terms([scale_term(signal.scale, term), f.build_constant(signal.mean)])
            for (name, signal), term in zip(outputs.items(), model_outputs, strict=True)
        }

    def add_maximum(self, a: f.Linear, b: f.Linear) -> f.Linear:
        """Return b + relu(a - b). A constant becomes b, so that the lower bound is exact."""
        if not a.terms:
            a, b = b, a
        difference = subtract_terms(a, b)
        if not difference.terms:
            return a if difference.constant > 0 else b
        key = frozenset(difference.terms.items()), difference.constant
        if key not in self._relus:
            (self._relus[key],) = self._add_node(
                [difference], ["a ReLU of min, max or clip"], is_relu=True
            )
        return f.add_terms([b, self._relus[key]])

    def add_minimum(self, a: f.Linear, b: f.Linear) -> f.Linear:
        return f.negate_term(self.add_maximum(f.negate_term(a), f.negate_term(b)))

    def require_numeric(self, term: f.Linear) -> f.Linear:
        """Return `term`. Raise InputError if it reads a class label."""
        placeholders = self._placeholder_names
        names = [placeholders[column] for column in term.terms if column in placeholders]
        if names:
            raise InputError(
                f"'{names[0]}' comes from an ArgMax, so it can only be compared in a "
                "condition; export the scores to use it as a number"
            )
        return term

    def run(self, point: Floats) -> list[float]:
        """Evaluate the graph at `point` with onnxruntime. The result is indexed by column."""
        values = [*map(float, point), *[0.0] * self._computed_count]
        with np.errstate(all="ignore"):
            for node in self.nodes:
                results = np.array([evaluate_term(term, values) for term in node.terms])
                if node.controller:
                    results = node.controller.run(results)
                if node.is_relu:
                    results = np.maximum(results, 0)
                for column, result in zip(node.columns, results.tolist(), strict=True):
                    values[column] = result
        return values

    def _add_node(
        self,
        terms: Sequence[f.Linear],
        labels: Sequence[str],
        controller: Controller | None = None,
        is_relu: bool = False,
    ) -> list[f.Linear]:
        if len(self.nodes) >= MAX_NODES:
            raise InputError(f"it exceeds the limit of {MAX_NODES:,} operations")
        columns = tuple(~(self._computed_count + k) for k in range(len(labels)))
        self.nodes.append(
            ExpressionNode(tuple(map(self.require_numeric, terms)), columns, controller, is_relu)
        )
        self.labels.update(zip(columns, labels, strict=True))
        self._computed_count += len(columns)
        return [f.Linear({column: 1.0}) for column in columns]


def evaluate_term(term: f.Linear, values: Sequence[float]) -> float:
    return sum(float(c) * values[column] for column, c in term.terms.items()) + float(term.constant)


def is_column(term: f.Linear) -> bool:
    return [*term.terms.values()] == [1] and not term.constant


def subtract_terms(a: f.Linear, b: f.Linear) -> f.Linear:
    terms, constant = f.add_terms([a, f.negate_term(b)])
    return f.Linear({column: c for column, c in terms.items() if c}, constant)


def scale_term(factor: float, term: f.Linear) -> f.Linear:
    return f.multiply_terms(term, f.build_constant(factor))


def build_interval_condition(lower: float, term: f.Linear, upper: float) -> f.Formula:
    return f.All(
        (
            f.build_comparison(">=", term, f.build_constant(lower)),
            f.build_comparison("<=", term, f.build_constant(upper)),
        )
    )


def list_atoms(formula: f.Formula) -> list[f.Atom]:
    if isinstance(formula, f.Atom):
        return [formula]
    assert not isinstance(formula, f.NonlinearAtom)  # an audit's grammar has none
    return [atom for part in formula.parts for atom in list_atoms(part)]
