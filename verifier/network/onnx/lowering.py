"""Lowers an ONNX graph to a Network, and folds the nodes whose inputs are all constant."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from verifier.arrays import Array, Ints
from verifier.errors import InputError
from verifier.network.builder import Builder, LayerSource
from verifier.network.float_types import ROUNDOFF
from verifier.network.graph import Network, OutputPlaceholder
from verifier.network.onnx.activation_patterns import GATES, Match, PatternMatcher, list_products
from verifier.network.onnx.basic_operators import is_basic, require_basic
from verifier.network.onnx.branches import FlatGraph, ScopedNode
from verifier.network.onnx.constant_errors import ConstantErrors, ConstantRowErrors
from verifier.network.onnx.fused_constants import FUSED_GATES, ScalarFusions
from verifier.network.onnx.graph_index import GraphIndex
from verifier.network.onnx.patterns import ABSORBED, replace_patterns
from verifier.network.onnx.rules import ERROR_MODELS, PLACEHOLDER_READERS, RULES
from verifier.network.onnx.rules.call import Call, SymbolicTensor, UnsupportedTensor, Value
from verifier.network.onnx.rules.classifiers import remove_softmax_normaliser
from verifier.network.onnx.rules.gates import rewrite_gate_idiom
from verifier.network.onnx.rules.self_gated import add_activation
from verifier.network.onnx.rules.softmax import compute_placeholders
from verifier.network.onnx.static_shapes import StaticShapes
from verifier.network.runtime import run_node

_SUPPORTED_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_QUANTISING_PREFIXES = (
    "QuantizeLinear",
    "DynamicQuantizeLinear",
    "QLinear",
    "MatMulInteger",
    "ConvInteger",
)


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output tensor of the model."""

    name: str
    variables: Ints
    element_type: int  # an onnx.TensorProto.DataType; undefined where the model declares none
    class_names: tuple[str, ...] = ()

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.element_type)


type LoweredModel = tuple[Network, list[Port], list[Port]]


def lower_model(model: onnx.ModelProto) -> LoweredModel:
    """Return the network of `model`, its input ports and its output ports."""
    return _build_network(GraphLowering(model), model)


def lower_model_variants(model: onnx.ModelProto) -> tuple[LoweredModel, LoweredModel | None]:
    """Also lower the basic operators alone, if they compute some outputs and leave out nodes."""
    lowering = GraphLowering(model)
    complete = _build_network(lowering, model)
    others = lowering.non_basic_tensors
    if others and not others.issuperset(info.name for info in model.graph.output):
        with suppress(InputError):
            return complete, _build_network(GraphLowering(model, basic_only=True), model)
    return complete, None


def _build_network(lowering: GraphLowering, model: onnx.ModelProto) -> LoweredModel:
    results = [lowering.get_value(info.name) for info in model.graph.output]
    causes = [result.cause for result in results if isinstance(result, UnsupportedTensor)]
    if len(causes) == len(results):
        raise InputError(causes[0])
    outputs = list(map(lowering.build_port, model.graph.output, results, strict=True))
    return lowering.builder.build(), lowering.inputs, outputs


class GraphLowering:
    """Lowers the nodes that the model's outputs and `extra_tensors` need."""

    def __init__(
        self, model: onnx.ModelProto, extra_tensors: Sequence[str] = (), basic_only: bool = False
    ) -> None:
        self.non_basic_tensors: set[str] = set()  # whose values need a node that is not basic
        self._basic_only = basic_only
        self._model = model
        self.graph = FlatGraph(model.graph)
        self._initializers = self.graph.initializers
        self.builder, self.inputs = _declare_inputs(
            [info for info in model.graph.input if info.name not in self._initializers]
        )
        self._values: dict[str, Value] = {
            port.name: SymbolicTensor(port.variables, port.element_type) for port in self.inputs
        }
        self._constant_errors = ConstantErrors()
        input_shapes = {port.name: port.variables.shape for port in self.inputs}
        self._shapes = StaticShapes(model, input_shapes)
        output_names = [info.name for info in model.graph.output]
        input_names = [info.name for info in model.graph.input]
        needed_names = [*output_names, *extra_tensors]
        if basic_only:
            nodes = self.graph.select_needed_nodes(needed_names)
        else:
            nodes = replace_patterns(self.graph, input_names, needed_names)
        operators = {scoped_node.node.op_type for scoped_node in nodes}
        self._fusions = ScalarFusions(has_gated_product=False, has_matmul="MatMul" in operators)
        self._matches: dict[str, Match] = {}  # by the output of their product
        # The inner nodes of the matches, by output. Each is lowered only if it has another reader.
        self._deferred: dict[str, ScopedNode] = {}
        if "Mul" in operators and operators & GATES and not basic_only:
            index = GraphIndex([item.node for item in nodes], self._initializers, input_names)
            if products := list_products(index):
                self._fusions = replace(
                    self._fusions, has_gated_product=bool(operators & FUSED_GATES)
                )
                nodes = self._fold_constants(nodes)
                self._match_activations(PatternMatcher(index, self._find_scalar), products)
        inner_tensors = {name for match in self._matches.values() for name in match.inner_tensors}
        inner_tensors.difference_update(needed_names)
        for scoped_node in nodes:
            if inner_tensors and scoped_node.node.output[0] in inner_tensors:
                self._deferred[scoped_node.node.output[0]] = scoped_node
            else:
                self._visit_node(scoped_node.node, scoped_node.label)

    def _fold_constants(self, nodes: Sequence[ScopedNode]) -> list[ScopedNode]:
        """Visit the nodes that read only constants, which adds no rows. Return the others."""
        constants = {"", *self._initializers}
        remaining = []
        for scoped_node in nodes:
            if constants.issuperset(scoped_node.node.input):
                self._visit_node(scoped_node.node, scoped_node.label)
                constants.update(scoped_node.node.output)
            else:
                remaining.append(scoped_node)
        return remaining

    def _find_scalar(self, name: str) -> Array | None:
        """Return the tensor `name` if it is an exact constant with one element."""
        is_stored = name in self._initializers and math.prod(self._initializers[name].dims) == 1
        value = self.get_value(name) if is_stored else self._values.get(name)
        if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "fi":
            return None
        return value if self._constant_errors.is_exact(name) else None

    def _match_activations(self, matcher: PatternMatcher, products: list[onnx.NodeProto]) -> None:
        with np.errstate(all="ignore"):  # a pattern with a NaN or an infinity does not match
            for node in products:
                if match := matcher.match_product(node):
                    self._matches[node.output[0]] = match

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        value = self.get_value(name)
        if isinstance(value, UnsupportedTensor):
            return self._shapes.get(name)
        return np.shape(value.variables if isinstance(value, SymbolicTensor) else np.asarray(value))

    def get_value(self, name: str) -> Value:
        if deferred := self._deferred.pop(name, None):
            self._visit_node(deferred.node, deferred.label)
        if name in self._values:
            return self._values[name]
        if name not in self._initializers:
            raise InputError(f"no node computes the tensor '{name}' before it is needed")
        try:
            return numpy_helper.to_array(self._initializers[name])
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"the weights '{name}' are damaged: {error}") from error

    def _visit_node(self, node: onnx.NodeProto, label: str) -> None:
        match = self._get_match(node)
        names = [match.source] if match else node.input
        arguments = [self.get_value(name) if name else None for name in names]
        call = Call(self.builder, self._model, node, arguments)
        cause = "only its first output is supported"
        first_layer_index = self.builder.layer_count
        try:
            with np.errstate(all="ignore"):  # the builder reports a NaN or an infinity
                results = _lower_match(call, match) if match else self._lower_call(call)
        except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
            results = []
            cause = str(error)
        new_layers = range(first_layer_index, self.builder.layer_count)
        is_inherited = node.op_type != "Shape" and not self.non_basic_tensors.isdisjoint(names)
        if is_inherited or any(map(self.builder.is_exact_layer, new_layers)):  # as in a pattern
            self.non_basic_tensors.update(node.output)
        unsupported = UnsupportedTensor(f"node '{label}' ({node.op_type}): {cause}", call)
        self._values |= dict.fromkeys(node.output[len(results) :], unsupported)
        self._values.update(zip(node.output, results, strict=False))

    def _get_match(self, node: onnx.NodeProto) -> Match | None:
        """Return the activation that `node` completes, if its argument holds ordinary variables."""
        if not self._matches or (match := self._matches.get(node.output[0])) is None:
            return None
        call = Call(self.builder, self._model, node, [self.get_value(match.source)])
        is_ordinary = call.is_symbolic(0) and not (
            call.is_decision(0) or call.reads_placeholders(0)
        )
        return match if is_ordinary else None

    def _lower_call(self, call: Call) -> list[Value]:
        call = rewrite_gate_idiom(remove_softmax_normaliser(call))
        unsupported = next(
            (value for value in call.inputs if isinstance(value, UnsupportedTensor)), None
        )
        if unsupported is None:
            if self._basic_only:
                require_basic(call)
            elif not is_basic(call):
                self.non_basic_tensors.update(call.node.output)
            return _lower_node(call, self._constant_errors, self._fusions)
        if call.node.op_type == "Shape":
            shape = self._shapes.get(call.node.input[0])
            if shape is not None:
                axes = slice(call.get_attribute("start"), call.get_attribute("end"))
                return [np.array(shape, np.int64)[axes]]
        return [UnsupportedTensor(unsupported.cause, call)] * len(call.node.output)

    def build_port(self, info: onnx.ValueInfoProto, value: Value) -> Port:
        if isinstance(value, UnsupportedTensor):
            # Its elements are still counted in the numbering of the outputs.
            if (shape := self._shapes.get(info.name)) is None:
                raise InputError(value.cause)
            self.builder.reserve(math.prod(shape), 0)
            placeholders = [OutputPlaceholder((), refusal=value.cause)] * math.prod(shape)
            variables = self.builder.add_placeholders(placeholders).reshape(shape)
        elif isinstance(value, SymbolicTensor):
            variables = value.variables
        elif np.asarray(value).dtype.kind == "O":
            raise InputError(f"output '{info.name}' is text")
        else:
            variables = self.builder.add_constants(value)
        element_type = info.type.tensor_type.elem_type
        return Port(info.name, variables, element_type, self.builder.class_names)


def _declare_inputs(declared: list[onnx.ValueInfoProto]) -> tuple[Builder, list[Port]]:
    # A symbolic dimension is a batch, of which one sample is verified.
    shapes = [
        [max(dim.dim_value, 1) for dim in info.type.tensor_type.shape.dim] for info in declared
    ]
    sizes = [math.prod(shape) for shape in shapes]
    if not declared:
        raise InputError("the model has no input")
    element_types = {info.type.tensor_type.elem_type for info in declared}
    common_type = element_types.pop() if len(element_types) == 1 else onnx.TensorProto.UNDEFINED
    builder = Builder(tuple(shapes[0]) if len(shapes) == 1 else sum(sizes), common_type)
    ports = []
    input_variables = np.split(builder.inputs, np.cumsum(sizes)[:-1])
    for info, shape, variables in zip(declared, shapes, input_variables, strict=True):
        element_type = info.type.tensor_type.elem_type
        if element_type not in ROUNDOFF:
            raise InputError(f"input '{info.name}' is not float16, float32 or float64")
        builder.get_rounding(0)["roundoff"][variables] = ROUNDOFF[element_type]
        ports.append(Port(info.name, variables.reshape(shape), element_type))
    return builder, ports


def _lower_match(call: Call, match: Match) -> list[Value]:
    with call.builder.use_source(LayerSource("Mul", call.output_type, roundoff=call.roundoff)):
        result = add_activation(call, match.activation)
    shape = (1,) * (match.rank - result.ndim) + result.shape
    return [SymbolicTensor(result.reshape(shape), call.output_type)]


def _lower_node(call: Call, constant_errors: ConstantErrors, fusions: ScalarFusions) -> list[Value]:
    operator = call.node.op_type
    if call.node.domain not in _SUPPORTED_DOMAINS or operator.startswith(_RANDOM_PREFIXES):
        raise InputError("this operator is not supported")
    if operator == "Constant" and (tensor := call.get_attribute("value")) is not None:
        return [numpy_helper.to_array(tensor)]
    if not any(isinstance(value, SymbolicTensor) for value in call.inputs):
        results = run_node(call.node, call.list_constants(), call.model)
        constant_errors.record_folding(call, results)
        return [*results]
    if call.node.doc_string == ABSORBED:
        raise InputError(ABSORBED)
    if operator.startswith(_QUANTISING_PREFIXES):
        raise InputError("quantised activations are not supported; quantised weights are")
    if operator not in RULES or operator not in ERROR_MODELS:
        raise InputError("this operator is not supported")
    input_indices = range(len(call.inputs))
    if operator not in PLACEHOLDER_READERS and any(map(call.reads_placeholders, input_indices)):
        call = compute_placeholders(call)
    call = replace(call, inexact_constants=constant_errors.list_inexact_inputs(call))
    return _apply_rule(call, constant_errors.get_row_errors(call), fusions)


def _apply_rule(call: Call, errors: ConstantRowErrors, fusions: ScalarFusions) -> list[Value]:
    """Lower `call`, and give its rows the operator's element type and error model."""
    builder = call.builder
    operator = call.node.op_type
    first_layer_index = builder.layer_count
    # The layers of a comparison compute its score, in the type of its operands.
    element_type = call.output_type if call.output_type in ROUNDOFF else call.get_input_type(0)
    source = LayerSource(operator, element_type, any(errors), call.roundoff, ERROR_MODELS[operator])
    with builder.use_source(source):
        result = RULES[operator](call)
    relative_error, absolute_error = fusions.bound_error(call)
    has_errors = any(errors) or relative_error or absolute_error
    for layer_index in range(first_layer_index, builder.layer_count) if has_errors else ():
        if not builder.is_exact_layer(layer_index):
            base, operand_rate = errors.compute_terms(*builder.measure_rows(layer_index))
            rounding = builder.get_rounding(layer_index)
            rounding["base"] += base + absolute_error
            rounding["rate"] += relative_error
            rounding["operand_rate"] += operand_rate
    values = result if isinstance(result, list) else [SymbolicTensor(np.asarray(result))]
    return [
        SymbolicTensor(value.variables, call.output_type)
        if isinstance(value, SymbolicTensor)
        else value
        for value in values
    ]
