"""Convolution and pooling, in any number of dimensions."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from verifier.arrays import Ints
from verifier.network.affine_operators import ConvolutionOperator
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.windows import ABSENT, WindowAxis, gather_windows

_AMBIGUOUS_PADDING = "onnxruntime and ONNX disagree on auto_pad for this window; give explicit pads"


@dataclass(frozen=True)
class _AxisAttributes:
    input_size: int
    kernel_size: int
    stride: int
    dilation: int
    start_padding: int
    end_padding: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    def build_axis(self, output_size: int, padding: int, is_transposed: bool) -> WindowAxis:
        if output_size < 1:
            raise ValueError(f"its output has size {output_size} along an axis")
        sizes = self.input_size, output_size, self.kernel_size
        return WindowAxis(*sizes, self.stride, self.dilation, padding, is_transposed)


def _read_attributes(call: Call, kernel_shape: tuple[int, ...]) -> list[_AxisAttributes]:
    rank = len(kernel_shape)
    input_sizes = call.get_variables(0).shape[2:]
    pads = call.get_attribute("pads", [0] * 2 * rank)
    strides = call.get_attribute("strides", [1] * rank)
    dilations = call.get_attribute("dilations", [1] * rank)
    if min(*strides, *dilations) < 1:
        raise ValueError(f"strides={strides} and dilations={dilations} must be positive")
    columns = input_sizes, kernel_shape, strides, dilations, pads[:rank], pads[rank:]
    return [_AxisAttributes(*fields) for fields in zip(*columns, strict=True)]


def _split_padding(call: Call, total: int) -> tuple[int, int]:
    start = total // 2 if call.get_attribute("auto_pad") == "SAME_UPPER" else total - total // 2
    return start, total - start


def _has_same_padding(call: Call) -> bool:
    return bool(call.get_attribute("auto_pad", "").startswith("SAME"))


def _resolve_padding(call: Call, axis: _AxisAttributes) -> tuple[int, int]:
    if not _has_same_padding(call):
        return axis.start_padding, axis.end_padding
    covered_size = (math.ceil(axis.input_size / axis.stride) - 1) * axis.stride + axis.span
    is_irregular = axis.span > axis.kernel_size or covered_size < axis.input_size - 1
    if is_irregular and call.node.op_type != "Conv":
        raise ValueError(_AMBIGUOUS_PADDING)
    return _split_padding(call, max(covered_size - axis.input_size, 0))


def _resolve_axis(call: Call, axis: _AxisAttributes) -> WindowAxis:
    start_padding, end_padding = _resolve_padding(call, axis)
    step_count = (axis.input_size + start_padding + end_padding - axis.span) / axis.stride
    output_size = 1 + math.floor(step_count)
    if call.get_attribute("ceil_mode"):
        output_size = 1 + math.ceil(step_count)
        if (output_size - 1) * axis.stride >= axis.input_size + start_padding:
            output_size -= 1  # a window may not start in the padding at the end
    return axis.build_axis(output_size, start_padding, is_transposed=False)


def _resolve_transposed_axis(
    call: Call, axis: _AxisAttributes, output_padding: int, requested_size: int | None
) -> WindowAxis:
    unpadded_size = axis.stride * (axis.input_size - 1) + output_padding + axis.span
    padding = axis.start_padding
    output_size = unpadded_size - axis.start_padding - axis.end_padding
    if requested_size or _has_same_padding(call):
        output_size = requested_size or axis.input_size * axis.stride
        if not requested_size and output_size > unpadded_size:
            raise ValueError(_AMBIGUOUS_PADDING)
        padding, _ = _split_padding(call, max(unpadded_size - output_size, 0))
    return axis.build_axis(output_size, padding, is_transposed=True)


def _lower_convolution(call: Call, is_transposed: bool) -> Ints:
    kernel = call.get_floats(1)
    attributes = _read_attributes(call, kernel.shape[2:])
    kernel = kernel.reshape(call.get_attribute("group", 1), -1, *kernel.shape[1:])
    if is_transposed:
        kernel = kernel.swapaxes(1, 2)
        rank = len(attributes)
        paddings = call.get_attribute("output_padding", [0] * rank)
        sizes = call.get_attribute("output_shape", [None] * rank)[-rank:]
        settings = zip(attributes, paddings, sizes, strict=True)
        axes = tuple(_resolve_transposed_axis(call, *setting) for setting in settings)
    else:
        axes = tuple(_resolve_axis(call, axis) for axis in attributes)
    x = call.get_variables(0)
    operator = ConvolutionOperator(kernel, axes, image_count=len(x))
    if x.shape != operator.input_shape or not x.size:
        raise ValueError(f"its input has shape {x.shape}; expected {operator.input_shape}")
    bias = call.get_floats(2, 0).reshape(-1, *[1] * len(axes))
    return call.builder.add_layer(operator, x, bias, operator.output_shape)


def _read_pool_attributes(call: Call) -> list[_AxisAttributes]:
    kernel_shape = call.get_attribute("kernel_shape", call.get_variables(0).shape[2:])
    return _read_attributes(call, tuple(kernel_shape))


def _gather_pool_windows(call: Call) -> Ints:
    x = call.get_variables(0)
    axes = [_resolve_axis(call, axis) for axis in _read_pool_attributes(call)]
    term_count = math.prod(axis.output_size * axis.kernel_size for axis in axes)
    call.builder.reserve(
        max(axis.output_size for axis in axes), math.prod(x.shape[:2]) * term_count
    )
    return gather_windows(x, axes)


def _count_padded_positions(call: Call, axis: _AxisAttributes) -> Ints:
    """Count the positions of each window that lie in the input or in its padding."""
    _, end_padding = _resolve_padding(call, axis)
    positions = _resolve_axis(call, axis).compute_positions()
    return np.asarray((positions < axis.input_size + end_padding).sum(axis=1))


def _lower_average_pool(call: Call) -> Ints:
    windows = _gather_pool_windows(call)
    counts = (windows != ABSENT).sum(axis=-1)
    if call.get_attribute("count_include_pad"):
        axis_counts = [_count_padded_positions(call, axis) for axis in _read_pool_attributes(call)]
        counts = math.prod(np.ix_(*axis_counts))
    return call.builder.add_weighted_sum(windows, 1 / np.maximum(counts, 1)[..., None])


def _lower_max_pool(call: Call) -> Ints:
    windows = _gather_pool_windows(call)
    # Padding repeats a value of its window, which does not change the maximum.
    filled = np.where(windows == ABSENT, windows.max(axis=-1, keepdims=True), windows)
    return call.builder.reduce_maximum(filled)


RULES: dict[str, Rule] = {
    "Conv": partial(_lower_convolution, is_transposed=False),
    "ConvTranspose": partial(_lower_convolution, is_transposed=True),
    "AveragePool": _lower_average_pool,
    "GlobalAveragePool": _lower_average_pool,
    "MaxPool": _lower_max_pool,
    "GlobalMaxPool": _lower_max_pool,
}
