"""An ONNX graph with the branches of its If nodes inlined, so that one pass can traverse it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from verifier.errors import InputError


@dataclass(frozen=True, eq=False)
class Branch:
    owner: onnx.NodeProto  # the If node, in the model itself
    graph: onnx.GraphProto
    sibling: onnx.GraphProto
    condition: str
    runs_if: bool


type Scope = tuple[Branch, ...]  # the outermost first


@dataclass(frozen=True, eq=False)
class ScopedNode:
    """An If becomes one node for each output, with the inputs condition, then and otherwise."""

    node: onnx.NodeProto
    label: str
    scope: Scope
    branches: tuple[Branch, ...] = ()  # the two branches of an If


class FlatGraph:
    """A branch's tensors keep their names unless those are already in use."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        # The scope of each tensor, and its name in that scope.
        self.tensor_scopes: dict[str, tuple[Scope, str]] = {}
        self._nodes: list[ScopedNode] = []
        for name in (*(info.name for info in graph.input), *_list_computed_names(graph)):
            self.tensor_scopes[name] = (), name
        self._add_graph(graph, (), {})

    def select_needed_nodes(self, outputs: Iterable[str]) -> list[ScopedNode]:
        return select_sources(self._nodes, outputs)

    def _add_graph(self, graph: onnx.GraphProto, scope: Scope, names: dict[str, str]) -> None:
        for index, node in enumerate(graph.node):
            label = node.name or str(index)
            if node.op_type == "If":
                self._add_if(node, label, scope, names)
                continue
            if names:
                original = node
                node = onnx.NodeProto()
                node.CopyFrom(original)
                node.input[:] = [names.get(name, name) for name in original.input]
                node.output[:] = [names.get(name, name) for name in original.output]
            self._nodes.append(ScopedNode(node, label, scope))

    def _add_if(
        self, node: onnx.NodeProto, label: str, scope: Scope, names: dict[str, str]
    ) -> None:
        graphs = {attribute.name: attribute.g for attribute in node.attribute}
        then, otherwise = (graphs.get(f"{k}_branch", onnx.GraphProto()) for k in ("then", "else"))
        if len(node.input) != 1 or {len(then.output), len(otherwise.output)} != {len(node.output)}:
            raise InputError(f"node '{label}' (If): its branches do not match its outputs")
        condition = names.get(node.input[0], node.input[0])
        branches = (
            Branch(node, then, otherwise, condition, True),
            Branch(node, otherwise, then, condition, False),
        )
        results = [self._add_branch((*scope, branch), names) for branch in branches]
        for output, *choices in zip(node.output, *results, strict=True):
            merge = helper.make_node("If", [condition, *choices], [names.get(output, output)])
            self._nodes.append(ScopedNode(merge, label, scope, branches))

    def _add_branch(self, scope: Scope, outer: dict[str, str]) -> list[str]:
        graph = scope[-1].graph
        names = dict(outer)
        for name in _list_computed_names(graph):
            flat_name = name
            while flat_name in self.tensor_scopes:
                flat_name = f"{name}'{len(self.tensor_scopes)}'{len(flat_name)}"
            names[name] = flat_name
            self.tensor_scopes[flat_name] = scope, name
        self.initializers.update({names[tensor.name]: tensor for tensor in graph.initializer})
        self._add_graph(graph, scope, names)
        return [names.get(info.name, info.name) for info in graph.output]


def select_sources(nodes: Sequence[ScopedNode], outputs: Iterable[str]) -> list[ScopedNode]:
    """Select the nodes that the tensors named in `outputs` need."""
    needed_names = set(outputs)
    selected = []
    for scoped_node in reversed(nodes):
        if needed_names.intersection(scoped_node.node.output):
            needed_names.update(filter(None, scoped_node.node.input))
            selected.append(scoped_node)
    return selected[::-1]


def _list_computed_names(graph: onnx.GraphProto) -> list[str]:
    results = [name for node in graph.node for name in node.output if name]
    return [*(tensor.name for tensor in graph.initializer), *results]
