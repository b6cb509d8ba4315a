"""Softmax and LogSoftmax whose values the model reads, with the runtime's errors."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from verifier.arrays import Floats, Ints, Mask
from verifier.network.builder import Builder, LayerSource
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.onnx.rules.call import Call, SymbolicTensor, Value
from verifier.network.softmax import (
    DROPPED_OFFSET,
    SUPPRESSED_OFFSET,
    add_log_softmax,
    add_log_sum_exp,
    add_softmax,
    restore_unit_sum,
)
from verifier.numerics.layer_errors import (
    ATTENTION_SCALE_ERROR,
    EXTREME_MASK_ERROR,
    RESULT_ROUNDINGS,
    SOFTMAX_UNDERFLOW,
    bound_softmax_error,
    compute_gamma,
)
from verifier.numerics.rounding import HALF


def get_softmax_axis(call: Call) -> int:
    return int(call.get_attribute("axis", 1 if call.opset < 13 else -1))


def group_distributions(call: Call, shape: tuple[int, ...]) -> Ints:
    """Return the flat indices of a tensor of `shape`, with each distribution in the last axis."""
    axis = get_softmax_axis(call)
    indices = np.arange(math.prod(shape))
    if call.opset < 13:  # every axis from `axis` on belongs to one distribution
        return indices.reshape(*shape[:axis], math.prod(shape[axis:]))
    return np.moveaxis(indices.reshape(shape), axis, -1)


def lower_hidden_softmax(call: Call, logarithmic: bool) -> Ints:
    """Lower a node that patterns.py has marked, with the masks that it has attached."""
    builder = call.builder
    logits = call.get_variables(0)
    if call.get_attribute("has_divisor"):
        logits = builder.add_rounding(logits, ATTENTION_SCALE_ERROR)
    offsets = np.zeros(())
    for index, polarity in enumerate(call.get_attribute("mask_polarities", [])):
        values = call.get_floats(2 * index + 1)
        builder.reserve(np.broadcast(logits, values).size, 0)
        if call.has_input(2 * index + 2):
            is_filled = call.get_constant(2 * index + 2) == polarity
            fill = builder.add_constants(np.where(values > DROPPED_OFFSET, values, 0))
            logits = np.where(is_filled, fill, logits)
            offsets = np.where(is_filled, values, offsets)
        else:
            offsets = offsets + values
            logits = add_mask(call, logits, values, offsets)
    logits, offsets = np.broadcast_arrays(logits, offsets)
    if call.roundoff == HALF:  # the kernel may read a value from before its rounding
        logits = logits.copy()
        is_ordinary = ~_mark_extreme_offsets(offsets, HALF)
        logits[is_ordinary] = builder.add_rounding(logits[is_ordinary])
    indices = group_distributions(call, logits.shape)
    grouped_offsets = offsets.ravel()[indices]
    check_offsets(grouped_offsets, call.roundoff)
    grouped = logits.ravel()[indices]
    result = np.empty(logits.size, np.int64)
    if logarithmic:
        result[indices] = add_rounded_log_softmax(builder, grouped, call.roundoff, grouped_offsets)
    else:
        is_summed = bool(call.get_attribute("has_linear_readers"))
        result[indices] = add_rounded_softmax(
            builder, grouped, call.roundoff, grouped_offsets, is_summed
        )
    return result.reshape(logits.shape)


def _mark_extreme_offsets(offsets: Floats, roundoff: float) -> Mask:
    """Mark the masks that may make a logit overflow."""
    return ~(np.abs(offsets) < FLOAT_TYPES[roundoff].max_bound / 2)


def check_offsets(offsets: Floats, roundoff: float) -> None:
    """Refuse a distribution whose logits may all overflow, which gives NaN."""
    largest = offsets.max(axis=-1)
    if (is_extreme := _mark_extreme_offsets(largest, roundoff)).any():
        raise ValueError(
            f"the largest mask value of a distribution is {largest[is_extreme].flat[0]:g}, "
            "so its logits may overflow"
        )


def add_mask(call: Call, logits: Ints, values: Floats, offsets: Floats) -> Ints:
    """Add `logits` + `values`. `offsets` is the sum of all their masks, with this one.

    An ordinary sum gets the rows of an Add, which the runtime may fuse into the sum before it. An
    extreme one is float64, as it may overflow the model's type without any effect.
    """
    builder = call.builder
    logits, values, offsets = np.broadcast_arrays(logits, values, offsets)
    result = logits.copy()
    is_extreme = _mark_extreme_offsets(offsets, call.roundoff)
    is_ordinary = ~is_extreme & (values != 0)
    is_extreme &= offsets > DROPPED_OFFSET
    with builder.use_source(LayerSource("Add", call.output_type, roundoff=call.roundoff)):
        result[is_ordinary] = builder.combine([logits[is_ordinary]], [1], values[is_ordinary])
    if is_extreme.any():
        with builder.use_exact_rows():
            result[is_extreme] = builder.combine([logits[is_extreme]], [1], values[is_extreme])
        error = EXTREME_MASK_ERROR * np.abs(offsets[is_extreme])
        builder.get_rounding(builder.layer_count - 1)["base"] = error
    return result


def add_rounded_softmax(
    builder: Builder,
    logits: Ints,
    roundoff: float,
    offsets: Floats | float = 0.0,
    is_summed: bool = False,
) -> Ints:
    """Add the runtime's probabilities over the last axis, in the type of the current node.

    `is_summed` trades the bounds of each probability for those of their weighted sums.
    """
    exact = add_softmax(builder, logits, offsets)
    # The probability of a masked term keeps its own bounds, which are far tighter.
    if is_summed and logits.shape[-1] > 2 and np.all(offsets > SUPPRESSED_OFFSET / 2):
        exact = restore_unit_sum(builder, exact)
    rate = bound_softmax_error(logits.shape[-1], roundoff) + RESULT_ROUNDINGS * roundoff
    return builder.mark_non_negative(builder.add_rounding(exact, rate, SOFTMAX_UNDERFLOW))


def add_rounded_log_softmax(
    builder: Builder, logits: Ints, roundoff: float, offsets: Floats | float = 0.0
) -> Ints:
    """The runtime adds z - max z and -log(sum). Both are negative, so they do not cancel."""
    exact = add_log_softmax(builder, logits, offsets)
    rate = compute_gamma(8, roundoff) + RESULT_ROUNDINGS * roundoff
    return builder.add_rounding(exact, rate, bound_softmax_error(logits.shape[-1], roundoff))


def add_rounded_log_sum_exp(builder: Builder, logits: Ints, roundoff: float) -> Ints:
    """The runtime adds max z and log(sum), where the logarithm is at most log n."""
    length = logits.shape[-1]
    error = bound_softmax_error(length, roundoff) + RESULT_ROUNDINGS * roundoff * math.log(length)
    if roundoff == HALF:  # the kernel may read a value from before its rounding
        logits = builder.add_rounding(logits)
    return builder.add_rounding(add_log_sum_exp(builder, logits), roundoff, error)


def compute_placeholders(call: Call) -> Call:
    """Replace the probabilities' placeholders among the inputs by rows that compute them."""
    return replace(
        call,
        inputs=[
            _compute_tensor(call.builder, value) if call.reads_placeholders(index) else value
            for index, value in enumerate(call.inputs)
        ],
    )


def _compute_tensor(builder: Builder, tensor: Value) -> SymbolicTensor:
    assert isinstance(tensor, SymbolicTensor)
    variables = compute_probabilities(builder, tensor.variables, tensor.element_type)
    return replace(tensor, variables=variables)


def compute_probabilities(builder: Builder, tensor: Ints, element_type: int = 0) -> Ints:
    """Return `tensor` with a new row for each placeholder, in the builder's coarsest type."""
    variables = tensor.flatten()
    # By the length and the form of a distribution: each element's index, logits and position.
    groups = defaultdict(list)
    for index, variable in enumerate(variables.tolist()):
        if (placeholder := builder.output_placeholders.get(variable)) is None:
            continue
        if placeholder.position is None:
            raise ValueError(
                "a label, or the largest probability of a final Softmax, "
                "is supported only at the model's end"
            )
        key = len(placeholder.logits), placeholder.logarithmic
        groups[key].append((index, placeholder.logits, placeholder.position))
    roundoff = builder.max_roundoff
    with builder.use_source(LayerSource("Softmax", element_type, roundoff=roundoff)):
        for (_, logarithmic), elements in groups.items():
            indices, logits, positions = map(np.array, zip(*elements, strict=True))
            distinct, inverse = np.unique(logits, axis=0, return_inverse=True)
            add_values = add_rounded_log_softmax if logarithmic else add_rounded_softmax
            values = add_values(builder, builder.add_rounding(distinct), roundoff)
            variables[indices] = values[inverse.ravel(), positions]
    return variables.reshape(tensor.shape)
