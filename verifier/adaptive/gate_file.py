"""Gates named in YAML, for a model whose caller decides, or whose blocks have measured costs."""

from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import numpy as np
import onnx
from onnx import helper, numpy_helper
from pydantic import BaseModel, ConfigDict, Field, model_validator

from verifier.adaptive.blocks import ALWAYS, Block, Conjunction, GateDecision, count_multiply_adds
from verifier.errors import InputError, format_suggestion
from verifier.network.onnx.branches import Scope
from verifier.network.onnx.lowering import GraphLowering
from verifier.network.runtime import get_opset

Cost = Annotated[float, Field(ge=0, le=1e30)]
_COMPARISONS = {"Greater": True, "GreaterOrEqual": True, "Less": False, "LessOrEqual": False}
_TOP_K_INPUT_OPSET = 10  # the opset from which k is an input


class Gate(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    tensor: str
    threshold: float | None = Field(None, allow_inf_nan=False, description="None for a Boolean")
    score: Literal["value", "max", "margin", "confidence"] = "value"
    cost: Cost | None = Field(None, description="Of the block; by default its multiply-adds")
    until: str | None = Field(None, description="The block's last tensor, to count those")


class Gates(BaseModel):
    """A gate fires where its score is at least its threshold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    kind: Literal["skip", "exit", "halt"]
    base: Cost | None = Field(None, description="The cost of what always runs")
    gates: list[Gate] = Field(min_length=1, max_length=1000)

    @model_validator(mode="after")
    def _validate_gates(self) -> Self:
        if len({gate.cost is None for gate in self.gates}) > 1:
            raise ValueError("give every gate a 'cost', or none")
        if self.kind == "skip" and any(g.cost is None and not g.until for g in self.gates):
            raise ValueError("a gate that skips needs a 'cost' or an 'until'")
        if self.kind == "halt" and any(gate.threshold is None for gate in self.gates):
            raise ValueError("a gate that halts needs a 'threshold'")
        return self


def add_gates(specification: Gates, model: onnx.ModelProto, lowering: GraphLowering) -> list[Block]:
    """Add the nodes that compute the gates to `model`, and return the blocks that they guard."""
    names = [name for gate in specification.gates for name in (gate.tensor, gate.until) if name]
    for name in names:
        if name not in lowering.graph.tensor_scopes:
            hint = format_suggestion(name, lowering.graph.tensor_scopes)
            raise InputError(f"has no tensor '{name}', which the gates name{hint}")
    base, *costs = _compute_costs(specification, model, lowering)
    writer = _GateNodeWriter(model, lowering)
    blocks = [Block(base, ALWAYS)]
    previous_decisions = Conjunction()
    total = ""
    for gate, cost in zip(specification.gates, costs, strict=True):
        score = writer.add_score(gate)
        if specification.kind == "halt" and total:
            total = writer.add_node("Add", total, score)
        else:
            total = score
        tensor, fires_if = writer.add_decision(total, gate.threshold)
        branch_decisions = [GateDecision(b.condition, b.runs_if) for b in writer.get_scope(tensor)]
        branch_decisions = [
            d for d in branch_decisions if not isinstance(lowering.get_value(d.tensor), np.ndarray)
        ]
        term = previous_decisions | {
            *branch_decisions,
            GateDecision(tensor, fires_if == (specification.kind == "skip")),
        }
        previous_decisions = Conjunction() if specification.kind == "skip" else term
        blocks.append(Block(cost, frozenset([term])))
    return blocks


def _compute_costs(
    specification: Gates, model: onnx.ModelProto, lowering: GraphLowering
) -> list[Fraction]:
    """Return the base cost, followed by the cost of each gate's block."""
    if specification.gates[0].cost is not None:
        return [
            Fraction(str(cost or 0))
            for cost in (specification.base, *(g.cost for g in specification.gates))
        ]
    outputs = [info.name for info in model.graph.output]
    counted = set()
    costs = []
    default_outputs = [*([gate.tensor] for gate in specification.gates[1:]), outputs]
    for gate, block_outputs in zip(specification.gates, default_outputs, strict=True):
        counted.update(lowering.graph.select_needed_nodes([gate.tensor]))
        block_nodes = (
            set(lowering.graph.select_needed_nodes([gate.until] if gate.until else block_outputs))
            - counted
        )
        costs.append(sum(count_multiply_adds(lowering, scoped_node) for scoped_node in block_nodes))
        counted |= block_nodes
    remaining_cost = sum(
        count_multiply_adds(lowering, scoped_node)
        for scoped_node in lowering.graph.select_needed_nodes(outputs)
    ) - sum(costs)
    return [
        Fraction(str(cost))
        for cost in (remaining_cost if specification.base is None else specification.base, *costs)
    ]


class _GateNodeWriter:
    def __init__(self, model: onnx.ModelProto, lowering: GraphLowering) -> None:
        self._model = model
        self._lowering = lowering
        self._dtype = lowering.inputs[0].dtype
        self._model_nodes = lowering.graph.select_needed_nodes(
            [info.name for info in model.graph.output]
        )

    def get_scope(self, tensor: str) -> Scope:
        return self._lowering.graph.tensor_scopes.get(tensor, ((), ""))[0]

    def add_score(self, gate: Gate) -> str:
        if gate.score == "value":
            return gate.tensor
        row = self.add_node("Flatten", gate.tensor, axis=0)
        if gate.score == "confidence":
            row = self.add_node("Softmax", row, axis=1)
        if gate.score != "margin":
            return self.add_node("ReduceMax", row)
        if get_opset(self._model) < _TOP_K_INPUT_OPSET:
            top = self.add_node("TopK", row, k=2)
        else:
            top = self.add_node("TopK", row, self._add_constant([2], np.int64))
        return self.add_node("MatMul", top, self._add_constant([[1], [-1]], self._dtype))

    def add_decision(self, score: str, threshold: float | None) -> tuple[str, bool]:
        """Return a Boolean tensor, and the value that it has where the gate fires."""
        if threshold is None:
            return score, True
        # Reuse the model's comparison: a duplicate could be assumed to differ at the threshold.
        for node in (scoped_node.node for scoped_node in self._model_nodes):
            if node.op_type in _COMPARISONS and node.input[0] == score:
                limit = self._lowering.get_value(node.input[1])
                if isinstance(limit, np.ndarray) and (limit == threshold).all():
                    return node.output[0], _COMPARISONS[node.op_type]
        return self.add_node("Less", score, self._add_constant(threshold, self._dtype)), False

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        if inner := next((name for name in inputs if self.get_scope(name)), None):
            raise InputError(
                f"'{inner}' lies inside an If, where only the model's own gates can be named"
            )
        name = f"vesper gate {len(self._model.graph.node)}"
        outputs = [name, f"{name} indices"] if operator == "TopK" else [name]
        self._model.graph.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return name

    def _add_constant(self, values: Any, dtype: Any) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(values, dtype)))
