"""A model that reports its gates' decisions, and the cost that follows from them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from verifier.adaptive.blocks import ALWAYS, Block, find_blocks
from verifier.adaptive.gate_file import Gates, add_gates
from verifier.arrays import Array, Floats, Ints
from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.gates.paths import build_undecided_path, propagate_decisions
from verifier.network.graph import Network
from verifier.network.model import Model, ModelSource, flatten_variables, load_model, load_proto
from verifier.network.onnx.lowering import GraphLowering
from verifier.network.onnx.rules.call import SymbolicTensor, UnsupportedTensor
from verifier.validation import read_yaml, validate

type GateSource = str | os.PathLike[str] | Mapping[str, Any] | Gates | None


@dataclass(frozen=True, eq=False)
class CostModel:
    """The cost is `base`, plus the unit cost of each variable in `conditional_costs` that is 1."""

    model: Model  # its hidden ports are the decisions
    network: Network  # the model's network, extended by the blocks' conditions
    base: Fraction
    conditional_costs: tuple[tuple[Fraction, Ints], ...]

    @cached_property
    def variable_costs(self) -> Floats:
        """For each variable of `network`, the cost that is added if it is 1."""
        result = np.zeros(self.network.size)
        for unit_cost, variables in self.conditional_costs:
            np.add.at(result, variables, float(unit_cost))
        return result

    @cached_property
    def cost_resolution(self) -> Fraction:
        """The difference of any two costs is a multiple of this."""
        denominator = math.lcm(*(unit_cost.denominator for unit_cost, _ in self.conditional_costs))
        return Fraction(
            math.gcd(*(int(p * denominator) for p, _ in self.conditional_costs)), denominator
        )

    @cached_property
    def undecided_path(self) -> Array:
        return build_undecided_path(self.network)

    def bound_cost(self, known: Array) -> Fraction:
        """Bound the cost under the decisions `known`, by executing every undecided block."""
        return self.base + sum(
            p * int(np.count_nonzero(known[v])) for p, v in self.conditional_costs
        )

    def measure_cost(self, point: Floats) -> Fraction:
        """Return the cost of the decisions that onnxruntime takes at `point`."""
        known = self.undecided_path.copy()
        known[flatten_variables(self.model.hidden), 0] = self.model.run(point, self.model.hidden)
        return self.bound_cost(propagate_decisions(self.network, known))


def load_cost_model(source: ModelSource, gates: GateSource = None) -> CostModel:
    """Without `gates`, they are detected in the model, and blocks cost their multiply-adds."""
    if isinstance(gates, Mapping):
        gates = validate(Gates, gates, lambda _: "gates: ")
    elif not isinstance(gates, Gates | None):
        gates = read_yaml(Gates, Path(gates))
    name, proto = load_proto(source)
    try:
        blocks, decision_outputs = _instrument_model(proto, gates)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    proto.graph.name = name
    model = load_model(proto, list(decision_outputs.values()))
    ports = {port.name: port.variables for port in model.hidden}
    builder = Builder(model.network.input_count)
    builder.include(model.network, builder.inputs)
    false, true = builder.get_truth_constants([False, True])

    def get_decision_variables(decision: tuple[str, bool]) -> Ints:
        variables = ports[decision_outputs[decision[0]]]
        return variables if decision[1] else builder.negate_decisions(variables)

    conditional_costs = []
    for block in (block for block in blocks if block.cost and block.condition != ALWAYS):
        terms = sorted(sorted((d.tensor, d.value) for d in term) for term in block.condition)
        conjunctions = [
            reduce(lambda a, b: builder.select(a, b, false), map(get_decision_variables, t))
            for t in terms
        ]
        is_executed = reduce(lambda a, b: builder.select(a, true, b), conjunctions)
        conditional_costs.append((block.cost / is_executed.size, is_executed.ravel()))
    base = sum((block.cost for block in blocks if block.condition == ALWAYS), Fraction())
    return CostModel(model, builder.build(), base, tuple(conditional_costs))


def _instrument_model(
    proto: onnx.ModelProto, gates: Gates | None
) -> tuple[list[Block], dict[str, str]]:
    """Modify `proto` to output the decisions. Return the blocks, and each decision's output."""
    lowering = GraphLowering(proto)
    outputs = [info.name for info in proto.graph.output]
    blocks = add_gates(gates, proto, lowering) if gates else find_blocks(lowering, outputs)
    tensors = sorted({d.tensor for b in blocks if b.cost for term in b.condition for d in term})
    if not tensors:
        causes = [
            v.cause for v in map(lowering.get_value, outputs) if isinstance(v, UnsupportedTensor)
        ]
        hint = f"it cannot be read from {causes[0]}" if causes else "a gates file can name them"
        raise InputError(f"no gate in it skips any computation; {hint}")
    if gates:
        lowering = GraphLowering(proto, tensors)
    decision_outputs = {
        tensor: _export_decision(tensor, f"vesper decision {k}", proto, lowering)
        for k, tensor in enumerate(tensors)
    }
    # The supported outputs are kept, for the check against onnxruntime.
    supported_outputs = [
        info
        for info in proto.graph.output
        if isinstance(lowering.get_value(info.name), SymbolicTensor)
    ]
    supported_outputs.append(helper.make_empty_tensor_value_info(decision_outputs[tensors[0]]))
    proto.graph.ClearField("output")
    proto.graph.output.extend(supported_outputs)
    return blocks, decision_outputs


def _export_decision(
    tensor: str, name: str, proto: onnx.ModelProto, lowering: GraphLowering
) -> str:
    """Pass the decision `tensor` out through its enclosing Ifs, and return its final name.

    It is false where its branch is not taken.
    """
    value = lowering.get_value(tensor)
    if isinstance(value, UnsupportedTensor):
        raise InputError(f"the gate '{tensor}' cannot be read, because of {value.cause}")
    if not (isinstance(value, SymbolicTensor) and lowering.builder.are_decisions(value.variables)):
        raise InputError(
            f"'{tensor}' is not a decision that depends on the input; is a threshold missing?"
        )
    scope, local = lowering.graph.tensor_scopes[tensor]
    graph = scope[-1].graph if scope else proto.graph
    graph.node.append(helper.make_node("Cast", [local], [name], to=TensorProto.BOOL))
    zeros = numpy_helper.from_array(np.zeros(value.variables.shape, bool))
    for branch in reversed(scope):
        branch.sibling.node.append(helper.make_node("Constant", [], [f"{name} 0"], value=zeros))
        for side, result in (branch.graph, name), (branch.sibling, f"{name} 0"):
            side.output.append(helper.make_tensor_value_info(result, TensorProto.BOOL, None))
        branch.owner.output.append(name := f"{name}'")
    return name
