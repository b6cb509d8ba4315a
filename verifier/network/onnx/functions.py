"""Inlines a model's local functions as onnxruntime does.

`onnx.inliner` differs from onnxruntime: it drops default attribute values, it reads a body in the
function's opset and not the model's, and it lets a function replace a built-in operator.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from verifier.errors import InputError
from verifier.network.onnx.traversal import get_subgraphs, iterate_subgraphs, list_defined_names

MAX_CALL_DEPTH = 100
MAX_GRAPH_DEPTH = 32  # protobuf parses 100 levels of messages, and a subgraph takes three
MAX_INLINED_NODES = 1_000_000

# onnxruntime runs its own operator even where the model defines a function of the same name.
_BUILT_IN_DOMAINS = (
    "",
    "ai.onnx",
    "ai.onnx.ml",
    "ai.onnx.preview",
    "ai.onnx.preview.training",
    "ai.onnx.training",
    "com.microsoft",
    "com.microsoft.experimental",
    "com.microsoft.nchwc",
    "com.ms.internal.nhwc",
    "org.pytorch.aten",
)

type _FunctionKey = tuple[str, str, str]  # domain, name and overload


@dataclass(frozen=True)
class _Expansion:
    """What inlining adds to the model."""

    node_count: int = 0
    byte_count: int = 0
    call_depth: int = 0


@dataclass(frozen=True)
class _Frame:
    """The bindings of one call. The main graph has none, and keeps its names."""

    names: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] | None = None
    suffix: str = ""

    def rename(self, name: str) -> str:
        return self.names.get(name, name + self.suffix) if name else ""


def inline_functions(model: onnx.ModelProto, max_bytes: int) -> None:
    """Replace each call in `model` by the function's body, which may add up to `max_bytes`."""
    inliner = _Inliner(model, max_bytes)
    inliner.check_expansion(model.graph.node)
    nodes = list(model.graph.node)
    model.graph.ClearField("node")
    inliner.copy_nodes(nodes, model.graph, _Frame(), graph_depth=0)
    model.ClearField("functions")


def _get_callee_key(node: onnx.NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload


class _Inliner:
    def __init__(self, model: onnx.ModelProto, max_bytes: int) -> None:
        self._functions = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
            if function.domain not in _BUILT_IN_DOMAINS
        }
        self._expansions: dict[_FunctionKey, _Expansion] = {}
        self._remaining_bytes = max_bytes
        self._call_count = 0
        # No name in the main graph has this separator, so a name that has it is unique to its call.
        graphs = [model.graph, *iterate_subgraphs(model.graph.node)]
        names = "\n".join(name for graph in graphs for name in list_defined_names(graph))
        self._separator = "__"
        while self._separator in names:
            self._separator *= 2

    def check_expansion(self, nodes: Iterable[onnx.NodeProto]) -> None:
        """Refuse recursion and exponential growth before any node is copied."""
        self._remaining_bytes -= self._measure_calls(nodes, ()).byte_count

    def _measure_calls(
        self, nodes: Iterable[onnx.NodeProto], stack: tuple[_FunctionKey, ...]
    ) -> _Expansion:
        nodes = list(nodes)
        nodes += [node for graph in iterate_subgraphs(nodes) for node in graph.node]
        node_count = len(nodes) if stack else 0
        byte_count = call_depth = 0
        for key in filter(self._functions.__contains__, map(_get_callee_key, nodes)):
            callee = self._measure_function(key, stack)
            node_count += callee.node_count
            byte_count += callee.byte_count
            call_depth = max(call_depth, callee.call_depth)
            if node_count > MAX_INLINED_NODES or byte_count > self._remaining_bytes:
                raise InputError(
                    f"inlining function '{key[1]}' is past the limit of {MAX_INLINED_NODES:,} "
                    f"nodes, or of {self._remaining_bytes:,} bytes"
                )
        return _Expansion(node_count, byte_count, call_depth)

    def _measure_function(self, key: _FunctionKey, stack: tuple[_FunctionKey, ...]) -> _Expansion:
        if key in stack:
            raise InputError(f"function '{key[1]}' is recursive")
        call_depth = self._expansions[key].call_depth if key in self._expansions else 1
        if len(stack) + call_depth > MAX_CALL_DEPTH:
            raise InputError(
                f"function '{key[1]}' is past the limit of {MAX_CALL_DEPTH} nested calls"
            )
        if key not in self._expansions:
            function = self._functions[key]
            body = self._measure_calls(function.node, (*stack, key))
            byte_count = body.byte_count + function.ByteSize()
            self._expansions[key] = _Expansion(body.node_count, byte_count, body.call_depth + 1)
        return self._expansions[key]

    def copy_nodes(
        self,
        nodes: Iterable[onnx.NodeProto],
        target: onnx.GraphProto,
        frame: _Frame,
        graph_depth: int,
    ) -> None:
        """Append `nodes` to `target`, with the bindings of `frame` applied and calls inlined."""
        for node in nodes:
            attributes = self._bind_attributes(node, frame)
            if (function := self._functions.get(_get_callee_key(node))) is not None:
                callee_frame = self._bind_call(node, function, attributes, frame)
                self.copy_nodes(function.node, target, callee_frame, graph_depth)
                continue
            copy = target.node.add(
                name=node.name and node.name + frame.suffix,
                op_type=node.op_type,
                domain=node.domain,
                input=map(frame.rename, node.input),
                output=map(frame.rename, node.output),
            )
            for name, attribute in attributes.items():
                attribute_copy = copy.attribute.add()
                attribute_copy.CopyFrom(attribute)
                attribute_copy.name = name
            for graph in get_subgraphs(copy):
                if graph_depth == MAX_GRAPH_DEPTH:
                    raise InputError(
                        f"node '{copy.name}' ({copy.op_type}) is past the limit of "
                        f"{MAX_GRAPH_DEPTH} nested subgraphs"
                    )
                self._rewrite_subgraph(graph, frame, graph_depth + 1)

    def _bind_attributes(
        self, node: onnx.NodeProto, frame: _Frame
    ) -> dict[str, onnx.AttributeProto]:
        """Resolve references. One with no value is dropped, so the callee's default applies."""
        attributes = {}
        for attribute in node.attribute:
            if frame.attributes is None or not attribute.ref_attr_name:
                attributes[attribute.name] = attribute
            elif (value := frame.attributes.get(attribute.ref_attr_name)) is not None:
                if value.HasField("g"):  # the scope of the names that it captures is ambiguous
                    raise InputError(
                        f"function attribute '{attribute.ref_attr_name}' is a graph, "
                        "which is not supported"
                    )
                if _get_callee_key(node) not in self._functions:
                    self._remaining_bytes -= value.ByteSize()
                if self._remaining_bytes < 0:
                    raise InputError(
                        f"inlining attribute '{attribute.ref_attr_name}' is past the limit "
                        "of a model's size"
                    )
                attributes[attribute.name] = value
        return attributes

    def _bind_call(
        self,
        call: onnx.NodeProto,
        function: onnx.FunctionProto,
        attributes: dict[str, onnx.AttributeProto],
        caller: _Frame,
    ) -> _Frame:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise InputError(
                f"node '{call.name}' has more inputs or outputs than function '{function.name}'"
            )
        # An omitted input stays omitted. An omitted output is a local tensor of the body.
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, map(caller.rename, call.input), strict=False))
        outputs = zip(function.output, map(caller.rename, call.output), strict=False)
        names.update((formal, actual) for formal, actual in outputs if actual)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        self._call_count += 1
        return _Frame(names, defaults | attributes, f"{self._separator}{self._call_count}")

    def _rewrite_subgraph(self, graph: onnx.GraphProto, outer: _Frame, graph_depth: int) -> None:
        shadowed = set(list_defined_names(graph))
        names = {formal: actual for formal, actual in outer.names.items() if formal not in shadowed}
        frame = _Frame(names, outer.attributes, outer.suffix)
        sparse_values = (tensor.values for tensor in graph.sparse_initializer)
        infos = (*graph.input, *graph.output, *graph.value_info)
        for named in (*infos, *graph.initializer, *sparse_values):
            named.name = frame.rename(named.name)
        nodes = list(graph.node)
        graph.ClearField("node")
        self.copy_nodes(nodes, graph, frame, graph_depth)
