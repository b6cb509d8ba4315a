"""A classifier's final operators. Their outputs are placeholders that refer to the logits."""

from dataclasses import replace
from functools import partial

import numpy as np

from verifier.arrays import Ints
from verifier.network.graph import OutputPlaceholder
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.onnx.rules.softmax import (
    get_softmax_axis,
    group_distributions,
    lower_hidden_softmax,
)


def remove_softmax_normaliser(call: Call) -> Call:
    """Replace Softmax(z - logsumexp(z)), as torch.distributions exports it, by Softmax(z)."""
    difference = call.find_producer(0, "Sub") if call.node.op_type == "Softmax" else None
    normaliser = difference and difference.find_producer(1, "ReduceLogSumExp")
    if not (difference and normaliser and difference.is_symbolic(0)):
        return call
    last_axis = ([-1], [difference.get_variables(0).ndim - 1])
    if (
        normaliser.inputs[0] is difference.inputs[0]
        and normaliser.get_attribute("keepdims", 1)
        and normaliser.get_constant(1, normaliser.get_attribute("axes", [])).tolist() in last_axis
        and [get_softmax_axis(call)] in last_axis
    ):
        return replace(call, inputs=difference.inputs[:1])
    return call


def _lower_softmax(call: Call, logarithmic: bool) -> Ints:
    if call.get_attribute("is_hidden"):
        return lower_hidden_softmax(call, logarithmic)
    x = call.get_variables(0)
    indices = group_distributions(call, x.shape)
    placeholders = [
        OutputPlaceholder(logits, position, logarithmic=logarithmic)
        for logits in map(tuple, x.ravel()[indices].reshape(-1, indices.shape[-1]).tolist())
        for position in range(len(logits))
    ]
    result = np.empty(x.size, np.int64)
    result[indices.ravel()] = call.builder.add_placeholders(placeholders)
    return result.reshape(x.shape)


def _get_logits(call: Call, group: list[int], sign: int) -> tuple[int, ...]:
    """Return the variables that decide an ArgMax over `group`, or with `sign` -1 an ArgMin.

    Of a Softmax's outputs, only the largest cannot underflow.
    """
    placeholders = list(filter(None, map(call.builder.output_placeholders.get, group)))
    if not placeholders:
        return tuple(group)
    first = placeholders[0]
    positions = [placeholder.position for placeholder in placeholders]
    has_all_classes = set(positions) == set(range(len(first.logits)))
    distributions = {(placeholder.logits, placeholder.logarithmic) for placeholder in placeholders}
    if sign < 0 or len(placeholders) != len(group) or not has_all_classes or len(distributions) > 1:
        raise ValueError(
            "after a Softmax, only an ArgMax or a maximum over all its classes is supported"
        )
    return tuple(first.logits[position or 0] for position in positions)


def add_max_probability(call: Call, groups: Ints) -> Ints:
    """Add placeholders for the maxima over the last axis, which holds a Softmax's outputs."""
    refusal = f"node '{call.node.name}' ({call.node.op_type}): only a gate may read a confidence"
    placeholders = []
    for group in groups.reshape(-1, groups.shape[-1]).tolist():
        logits = _get_logits(call, group, 1)
        if (first := call.builder.output_placeholders.get(group[0])) is None:
            raise ValueError("it mixes a Softmax's outputs with other values")
        placeholders.append(
            replace(first, logits=logits, position=None, refusal=refusal, is_largest=True)
        )
    return call.builder.add_placeholders(placeholders).reshape(groups.shape[:-1])


def _lower_arg_extremum(call: Call, sign: int) -> Ints:
    axis = call.get_attribute("axis", 0)
    grouped = np.moveaxis(call.get_variables(0), axis, -1)
    placeholders = []
    for group in grouped.reshape(-1, grouped.shape[-1]).tolist():
        logits = _get_logits(call, group, sign)
        placeholders.append(OutputPlaceholder(logits, labels=tuple(range(len(group))), sign=sign))
    variables = call.builder.add_placeholders(placeholders).reshape(grouped.shape[:-1])
    return np.expand_dims(variables, axis) if call.get_attribute("keepdims", 1) else variables


def _lower_feature_extractor(call: Call) -> Ints:
    if call.is_symbolic(0):
        return np.atleast_2d(call.get_variables(0)[..., call.get_constant(1).ravel()])
    names = call.get_constant(0).ravel()
    if names.dtype.kind not in "iuf":
        if call.builder.class_names not in ((), tuple(names)) or len(set(names)) < len(names):
            raise ValueError("only one list of distinct text labels is supported")
        call.builder.class_names = tuple(names)
        names = np.arange(len(names))
    variables = call.get_variables(1).ravel().tolist()
    placeholders = [
        replace(placeholder, labels=tuple(names[list(map(int, placeholder.labels))].tolist()))
        for placeholder in map(call.builder.output_placeholders.get, variables)
        if placeholder and placeholder.labels
    ]
    if len(placeholders) < len(variables):
        raise ValueError("its indices must be constants or come from ArgMax")
    return call.builder.add_placeholders(placeholders)[None, :]


def _lower_zip_map(call: Call) -> Ints:
    labels = call.get_attribute("classlabels_int64s") or call.get_attribute("classlabels_strings")
    return call.get_variables(0)[..., np.argsort(labels)]


RULES: dict[str, Rule] = {
    "Softmax": partial(_lower_softmax, logarithmic=False),
    "LogSoftmax": partial(_lower_softmax, logarithmic=True),
    "ArgMax": partial(_lower_arg_extremum, sign=1),
    "ArgMin": partial(_lower_arg_extremum, sign=-1),
    "ArrayFeatureExtractor": _lower_feature_extractor,
    "ZipMap": _lower_zip_map,
}
