"""A property bound to its models: one combined network, and replay in onnxruntime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto

from verifier.arrays import Floats, Ints
from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.gates.paths import GateAssignment
from verifier.network.graph import Network
from verifier.network.model import Model, ModelSource, flatten_variables, load_model
from verifier.network.onnx.loading import read_model
from verifier.network.onnx.lowering import Port
from verifier.result import Assignment, Counterexample
from verifier.spec.balls import Ball, find_ball
from verifier.spec.formula import (
    All,
    AnyOf,
    Atom,
    Formula,
    Linear,
    NonlinearAtom,
    build_comparison,
    build_constant,
    build_ordering_atom,
    compute_margin,
    has_nonlinear_atom,
    is_satisfied,
    list_columns,
    list_conjuncts,
)
from verifier.spec.property import ClassRanking, Declaration, Property, Tensor

type Networks = ModelSource | Mapping[str, ModelSource]


@dataclass(frozen=True, eq=False)
class Query:
    source: str
    unsafe: Formula
    declarations: tuple[Declaration, ...]
    models: tuple[Model, ...]
    network: Network  # all the models; inputs that the property equates are one input
    inputs: Ints  # the variable of each input column
    outputs: Ints  # the variable of each hidden or output column
    copies: tuple[Ints, ...]  # for each model, its variables' indices in `network`
    decided: GateAssignment | None = field(default=None, kw_only=True)  # fixed gate decisions
    # Whether a condition on probabilities gets rows for them even if it has a form on the logits.
    computes_probabilities: bool = field(default=False, kw_only=True)

    @cached_property
    def ball(self) -> Ball | None:
        """The L2 ball on the most inputs that every counterexample lies in."""
        conditions = [c for c in list_conjuncts(self.unsafe) if isinstance(c, NonlinearAtom)]
        variables = self.inputs.tolist() if conditions else []
        balls = filter(None, (find_ball(condition, variables) for condition in conditions))
        return max(balls, key=lambda ball: len(ball.columns), default=None)

    @property
    def declares_floats(self) -> bool:
        tensors = (
            tensor for network in self.declarations for tensor in network.inputs + network.outputs
        )
        return any(tensor.element_type.lower().startswith("float") for tensor in tensors)

    def get_input_name(self, variable: int) -> str:
        index = int(np.argmax(self.inputs == variable))
        for declaration in self.declarations:
            for tensor in declaration.inputs:
                if index < tensor.size:
                    position = ",".join(map(str, np.unravel_index(index, tensor.shape or (1,))))
                    return f"{tensor.name}[{position}]" if declaration.name else f"X_{index}"
                index -= tensor.size
        raise IndexError(variable)

    def replay(self, point: Floats) -> Counterexample | None:
        """Run the original models on `point`. Return a counterexample if the property fails."""
        inputs, results = self._run_models(point)
        if not is_satisfied(
            self._replayed_condition, np.r_[*inputs, np.concatenate(results)[::-1]].tolist()
        ):
            return None
        assignments, outputs = [], []
        for declaration, x, y in zip(self.declarations, inputs, results, strict=True):
            assignments += _build_assignments(declaration.inputs, x)
            assignments += _build_assignments(declaration.hidden + declaration.outputs, y)
            outputs += y[sum(tensor.size for tensor in declaration.hidden) :].tolist()
        return Counterexample(tuple(np.r_[*inputs].tolist()), tuple(outputs), tuple(assignments))

    def compute_margin(self, point: Floats) -> float:
        """Return the unsafe condition's margin at `point`. It is at most 0 at a violation."""
        inputs, results = self._run_models(point)
        values = np.r_[*inputs, np.concatenate(results)[::-1]]
        return compute_margin(self._non_box_conditions, values)

    @cached_property
    def _replayed_condition(self) -> Formula:
        """`unsafe` with its nonlinear conjuncts last, as their rational arithmetic is slow."""
        if not has_nonlinear_atom(self.unsafe):
            return self.unsafe
        return All(tuple(sorted(list_conjuncts(self.unsafe), key=has_nonlinear_atom)))

    @cached_property
    def _non_box_conditions(self) -> Formula:
        def is_limit(part: Formula) -> bool:
            return isinstance(part, Atom) and len(part.columns) == 1 and part.columns[0] >= 0

        return All(tuple(part for part in list_conjuncts(self.unsafe) if not is_limit(part)))

    def _run_models(self, point: Floats) -> tuple[list[Floats], list[Floats]]:
        """Return each model's inputs, and each model's hidden values followed by its outputs."""
        copies = zip(self.models, self.copies, strict=True)
        inputs = [point[copy[: model.network.input_count]] for model, copy in copies]
        results = [
            model.run(x, _get_observed_ports(declaration, model))
            for declaration, model, x in zip(self.declarations, self.models, inputs, strict=True)
        ]
        return inputs, results


def bind_query(prop: Property, sources: Networks) -> Query:
    models = _load_models(prop, sources)
    for declaration, model in zip(prop.networks, models, strict=True):
        try:
            _check_tensors(declaration.inputs, model.inputs, "input")
            _check_tensors(declaration.outputs, model.outputs, "output")
            hidden = _get_observed_ports(declaration, model)[: len(declaration.hidden)]
            _check_tensors(declaration.hidden, hidden, "hidden")
        except InputError as error:
            raise InputError(f"{prop.source}: {error} in {model.name}") from error
    unsafe = prop.unsafe
    if prop.ranking:
        unsafe = All(
            (unsafe, _build_misclassification_condition(prop.ranking, models[0], prop.source))
        )
    models = _select_variants(prop, models, unsafe)
    counts = [model.network.input_count for model in models]
    inputs = _merge_equal_inputs(unsafe, sum(counts))
    network, copies = _join_networks(models, np.split(inputs, np.cumsum(counts)[:-1]))
    observed = [
        flatten_variables(_get_observed_ports(d, m))
        for d, m in zip(prop.networks, models, strict=True)
    ]
    outputs = np.concatenate(
        [copy[variables] for copy, variables in zip(copies, observed, strict=True)]
    )
    return Query(prop.source, unsafe, prop.networks, models, network, inputs, outputs, copies)


def _select_variants(
    prop: Property, models: tuple[Model, ...], unsafe: Formula
) -> tuple[Model, ...]:
    """Return the models' basic variants, if those compute every output that `unsafe` reads."""
    if not any(model.basic_variant for model in models):
        return models
    variants = tuple(model.basic_variant or model for model in models)
    placeholders = [
        model.network.output_placeholders.get(variable)
        for declaration, model in zip(prop.networks, variants, strict=True)
        for variable in flatten_variables(_get_observed_ports(declaration, model)).tolist()
    ]
    read = (placeholders[~column] for column in list_columns(unsafe) if column < 0)
    return models if any(output and output.refusal for output in read) else variants


def _load_models(prop: Property, sources: Networks) -> tuple[Model, ...]:
    names = [network.name for network in prop.networks if not network.equal_to]
    named_sources = dict(sources) if isinstance(sources, Mapping) else {"": sources}
    if len(named_sources) == len(names) == 1 and "" in (*named_sources, *names):
        named_sources = dict(zip(names, named_sources.values(), strict=True))
    aliases = {network.name: network.equal_to for network in prop.networks if network.equal_to}
    if set(named_sources) - set(aliases) != set(names):
        expected = ", ".join(f"{name}=MODEL" if name else "MODEL" for name in names)
        raise InputError(f"{prop.source}: needs exactly these networks: {expected}")
    for alias, name in aliases.items():
        if alias in named_sources and not _have_same_contents(
            named_sources[alias], named_sources[name]
        ):
            cause = f"'{alias}' is declared equal-to '{name}', but their models differ"
            raise InputError(f"{prop.source}: {cause}")
    models = {}
    for name in names:
        declarations = [n for n in prop.networks if name in (n.name, n.equal_to)]
        models[name] = load_model(
            named_sources[name], [t.onnx_name or "" for n in declarations for t in n.hidden]
        )
    for network in prop.networks:
        other = network.isomorphic_to
        if other and not np.array_equal(
            models[network.name].network.kind, models[other].network.kind
        ):
            cause = f"'{network.name}' does not have the same graph as '{other}'"
            raise InputError(f"{prop.source}: {cause}")
    return tuple(models[network.equal_to or network.name] for network in prop.networks)


def _have_same_contents(first: ModelSource, second: ModelSource) -> bool:
    """Return whether the two models are identical, including their external data."""
    sources = [source.source if isinstance(source, Model) else source for source in (first, second)]
    one, other = (source if isinstance(source, ModelProto) else Path(source) for source in sources)
    return one == other or read_model(one).serialised == read_model(other).serialised


def _get_observed_ports(declaration: Declaration, model: Model) -> tuple[Port, ...]:
    by_name: dict[str | None, Port] = {port.name: port for port in model.hidden}
    return (*(by_name[tensor.onnx_name] for tensor in declaration.hidden), *model.outputs)


def _check_tensors(tensors: Sequence[Tensor], ports: Sequence[Port], role: str) -> None:
    """Tensors match ports by position. A single tensor may match all the ports, flattened."""
    if len(tensors) not in (1, len(ports)):
        raise InputError(f"declares {len(tensors)} {role} tensors, but there are {len(ports)}")
    groups = [ports] if len(tensors) == 1 else [[port] for port in ports]
    for tensor, group in zip(tensors, groups, strict=True):
        size = sum(port.variables.size for port in group)
        if tensor.shape is not None and tensor.size != size:
            raise InputError(
                f"declares {tensor.size} {role} elements for {tensor.name}, but there are {size}"
            )
        # Either side may be flat, but channels first against channels last would be misread.
        shapes = list(tensor.shape or ()), list(group[0].variables.shape)
        declared, actual = ([size for size in shape if size > 1] for shape in shapes)
        if len(group) == 1 and min(len(declared), len(actual)) > 1 and declared != actual:
            raise InputError(f"declares {tensor.name} as {shapes[0]}, but it is {shapes[1]}")
        for port in group:
            has_type = port.element_type != TensorProto.UNDEFINED
            if has_type and tensor.element_type.lower() not in ("real", port.dtype.name):
                raise InputError(
                    f"declares {tensor.name} as {tensor.element_type}, but it is {port.dtype.name}"
                )


def _build_misclassification_condition(ranking: ClassRanking, model: Model, source: str) -> Formula:
    sizes = [port.variables.size for port in model.outputs]
    placeholder = model.network.output_placeholders.get(int(flatten_variables(model.outputs)[0]))
    if (
        max(sizes) == 1 and placeholder and placeholder.labels
    ):  # a policy that outputs only its action
        action = model.run(np.array(ranking.point))[0] if ranking.label is None else ranking.label
        return build_comparison("!=", Linear({~0: 1.0}), build_constant(action))
    if sum(size > 1 for size in sizes) != 1:
        raise InputError(f"{source}: robustness needs one output of class scores in {model.name}")
    count = max(sizes)
    first = sizes.index(count)  # each earlier output has one element
    label = ranking.label
    if label is None:
        label = int(model.run(np.array(ranking.point))[first : first + count].argmax())
    if not 0 <= label < count:
        raise InputError(
            f"{source}: label {label} is not among the {count} classes of {model.name}"
        )
    return AnyOf(
        tuple(
            build_ordering_atom(~(first + label), ~(first + k)) for k in range(count) if k != label
        )
    )


def _merge_equal_inputs(unsafe: Formula, count: int) -> Ints:
    """Return an index for each input. Inputs that `unsafe` asserts to be equal share one."""
    ordered = {
        atom.columns if atom.coefficients[0] > 0 else atom.columns[::-1]
        for atom in list_conjuncts(unsafe)
        if isinstance(atom, Atom) and len(atom.columns) == 2 and min(atom.columns) >= 0
        if not atom.constant and atom.coefficients[0] == -atom.coefficients[1]
    }
    representative = np.arange(count)
    for a, b in sorted(pair for pair in ordered if pair[0] < pair[1] and pair[::-1] in ordered):
        representative[b] = representative[a]
    return np.unique(representative, return_inverse=True)[1]


def _join_networks(models: Sequence[Model], inputs: list[Ints]) -> tuple[Network, tuple[Ints, ...]]:
    """Return one network for all `models`, and the indices of each model's variables in it."""
    count = int(max(indices.max() for indices in inputs)) + 1
    first = models[0].network
    if len(models) == 1 and count == first.input_count:
        return first, (np.arange(first.size),)
    builder = Builder(count)
    copies = tuple(builder.include(m.network, x) for m, x in zip(models, inputs, strict=True))
    return builder.build(), copies


def _build_assignments(tensors: Sequence[Tensor], values: Floats) -> list[Assignment]:
    pieces = np.split(values, np.cumsum([tensor.size for tensor in tensors])[:-1])
    return [
        Assignment(t.name, t.element_type, v.shape if t.shape is None else t.shape, (*v.tolist(),))
        for t, v in zip(tensors, pieces, strict=True)
    ]
