"""Groups a model's multiply-adds by the gate decisions under which they are executed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import combinations

import numpy as np

from verifier.errors import InputError
from verifier.network.onnx.branches import Scope, ScopedNode
from verifier.network.onnx.lowering import GraphLowering
from verifier.network.onnx.rules.call import SymbolicTensor, UnsupportedTensor

_MAX_TERMS = 200
_UNCOUNTED_OPERATORS = {"Loop", "Scan", "RNN", "LSTM", "GRU", "Einsum", "Attention", "DeformConv"}
_UNCOUNTED_OPERATORS |= {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}


@dataclass(frozen=True)
class GateDecision:
    """The elementwise condition that the Boolean `tensor` equals `value`."""

    tensor: str
    value: bool
    scope: Scope = field(default=(), repr=False)  # it guards only the nodes within this scope


Conjunction = frozenset[GateDecision]
Condition = frozenset[Conjunction]  # a disjunction
ALWAYS: Condition = frozenset([Conjunction()])


@dataclass(frozen=True)
class Block:
    """A block costs `cost` times the fraction of elements at which `condition` holds."""

    cost: Fraction
    condition: Condition


def find_blocks(lowering: GraphLowering, outputs: list[str]) -> list[Block]:
    """A node is executed if its branch is taken and some path to `outputs` does not mask it."""
    conditions: dict[str, set[Conjunction]] = defaultdict(
        set, {name: set(ALWAYS) for name in outputs}
    )
    costs: dict[Condition, int] = defaultdict(int)
    nodes = lowering.graph.select_needed_nodes(outputs)
    order = {name: k for k, scoped_node in enumerate(nodes) for name in scoped_node.node.output}
    analyser = _GuardAnalyser(lowering, {name: nodes[k] for name, k in order.items()}, order)
    for scoped_node in reversed(nodes):
        terms = {term for name in scoped_node.node.output for term in conditions[name]}
        condition = analyser.simplify_condition(terms, scoped_node)
        costs[condition] += count_multiply_adds(lowering, scoped_node)
        for name, guard in analyser.list_guarded_inputs(scoped_node):
            conditions[name].update(term | guard for term in condition)
    return [Block(Fraction(cost), condition) for condition, cost in costs.items() if cost]


def count_multiply_adds(lowering: GraphLowering, scoped_node: ScopedNode) -> int:
    """Count the multiply-adds of a Conv, ConvTranspose, Gemm or MatMul. Others count as 0."""
    node = scoped_node.node
    if node.op_type in _UNCOUNTED_OPERATORS:
        raise InputError(
            f"node '{scoped_node.label}' ({node.op_type}): its multiply-adds cannot be counted; "
            "give the costs in a gates file"
        )
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return 0
    if isinstance(lowering.get_value(node.output[0]), np.ndarray):
        return 0
    left, right, result = map(lowering.get_shape, (*node.input[:2], node.output[0]))
    if left is None or right is None or result is None:
        raise InputError(
            f"node '{scoped_node.label}' has no fixed shape; give the costs in a gates file"
        )
    if node.op_type.startswith("Conv"):
        return math.prod(result if node.op_type == "Conv" else left) * math.prod(right[1:])
    depth = math.prod(left) // result[0] if node.op_type == "Gemm" else left[-1]
    return math.prod(result) * depth


@dataclass(frozen=True)
class _GuardAnalyser:
    lowering: GraphLowering
    producers: dict[str, ScopedNode]
    order: dict[str, int]

    def list_guarded_inputs(self, scoped_node: ScopedNode) -> Iterator[tuple[str, Conjunction]]:
        """Return each input of `scoped_node`, with the condition under which it is needed."""
        names = list(scoped_node.node.input)
        operator = scoped_node.node.op_type
        guards: dict[int, Conjunction] = {}
        if operator in ("If", "Where"):
            branch_scopes = [(*scoped_node.scope, branch) for branch in scoped_node.branches]
            scopes = branch_scopes or [scoped_node.scope] * 2
            guards = {k: self._build_guard(names[0], k == 1, scopes[k - 1]) for k in (1, 2)}
            if isinstance(constant := self.lowering.get_value(names[0]), np.ndarray):
                if not constant.any():
                    names[1] = ""
                if constant.all():
                    names[2] = ""
        elif operator in ("And", "Or", "Mul"):
            # Of two masks, the earlier one guards the later one.
            masks = [k for k in (0, 1) if self._is_mask(names[k])]
            if masks:
                first = min(masks, key=lambda k: self.order[names[k]])
                guards[1 - first] = self._build_guard(
                    names[first], operator != "Or", scoped_node.scope
                )
        return ((name, guards.get(k, Conjunction())) for k, name in enumerate(names) if name)

    def _is_mask(self, name: str) -> bool:
        value = self.lowering.get_value(name)
        if isinstance(value, SymbolicTensor):
            return self.lowering.builder.are_decisions(value.variables)
        # An unsupported mask still counts, so that its cause is reported.
        producer = self.producers.get(name) if isinstance(value, UnsupportedTensor) else None
        if producer and producer.node.op_type in ("Cast", "Not"):
            return self._is_mask(producer.node.input[0])
        return bool(producer and producer.node.op_type.startswith(("Greater", "Less", "Equal")))

    def _build_guard(self, name: str, value: bool, scope: Scope) -> Conjunction:
        if isinstance(self.lowering.get_value(name), np.ndarray):
            return Conjunction()
        while (node := self.producers[name].node).op_type in ("Cast", "Identity", "Not", "Sub"):
            source = node.input[-1]
            has_same_shape = self.lowering.get_shape(source) == self.lowering.get_shape(name)
            if not self._is_mask(source) or not has_same_shape:
                break
            name = source
            if node.op_type in ("Not", "Sub"):
                value = not value
        return Conjunction([GateDecision(name, value, scope)])

    def simplify_condition(self, terms: set[Conjunction], scoped_node: ScopedNode) -> Condition:
        terms = {
            Conjunction(d for d in t if scoped_node.scope[: len(d.scope)] == d.scope) for t in terms
        }
        shapes = {d: self.lowering.get_shape(d.tensor) or () for term in terms for d in term}
        if len({shape for shape in shapes.values() if math.prod(shape) > 1}) > 1:
            # Masks of different shapes cannot be combined elementwise, so they are ignored.
            terms = {Conjunction(d for d in term if math.prod(shapes[d]) == 1) for term in terms}
        while True:
            terms = {term for term in terms if not any(other < term for other in terms)}
            if len(terms) > _MAX_TERMS:
                raise InputError(
                    f"node '{scoped_node.label}' is needed in over {_MAX_TERMS} ways; "
                    "give the costs in a gates file"
                )
            merged = {a & b for a, b in combinations(terms, 2) if _are_opposites(a - b, b - a)}
            if not merged:
                return frozenset(terms)
            terms |= merged


def _are_opposites(left: Conjunction, right: Conjunction) -> bool:
    if len(left) != 1 or len(right) != 1:
        return False
    (a,) = left
    (b,) = right
    return a.tensor == b.tensor and a.value != b.value
