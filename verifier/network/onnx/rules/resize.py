"""Resize and Upsample. Linear and cubic interpolation are linear maps, one axis at a time."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints
from verifier.network.builder import LayerSource
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.onnx.rules.softmax import compute_placeholders
from verifier.network.runtime import run_node
from verifier.numerics.layer_errors import (
    COORDINATE_ROUNDINGS,
    CUBIC_WEIGHT_ROUNDINGS,
    compute_gamma,
)
from verifier.numerics.rounding import SINGLE

_CROP = "tf_crop_and_resize"


class _AxisMap(NamedTuple):
    axis: int
    indices: Ints  # output position x tap
    weights: Floats
    weight_error: float  # a bound of the sum of a row's absolute errors in the runtime's weights


def _run_resize(call: Call, data: Array, extrapolation_value: float) -> Array:
    node = onnx.NodeProto()
    node.CopyFrom(call.node)
    if call.get_attribute("coordinate_transformation_mode") == _CROP:
        node.ClearField("attribute")
        node.attribute.extend(a for a in call.node.attribute if a.name != "extrapolation_value")
        node.attribute.append(helper.make_attribute("extrapolation_value", extrapolation_value))
    indices = range(1, len(call.inputs))
    constants = [call.get_constant(index) if call.has_input(index) else None for index in indices]
    return run_node(node, [data.astype(np.float32), *constants], call.model)[0]


def _lower_resize(call: Call) -> Ints:
    if call.get_attribute("mode", "nearest") == "nearest":
        result: Ints = _run_resize(call, call.get_variables(0), -1.0).astype(np.int64)
    else:
        result = _interpolate(compute_placeholders(call))
    if (result < 0).any():
        result[result < 0] = call.builder.add_constants(
            call.get_attribute("extrapolation_value", 0)
        )
    return result


def _interpolate(call: Call) -> Ints:
    """Return -1 for an element that is extrapolated."""
    if call.inexact_constants:
        raise ValueError("its roi must be a stored constant, and not one computed in float16")
    x = call.get_variables(0)
    is_outside = _run_resize(call, np.zeros(x.shape), 1.0) != 0
    call.builder.reserve(is_outside.size, 0)
    shape = is_outside.shape
    maps = []
    if shape != x.shape:  # otherwise the runtime copies its input, whatever the scales
        for axis, (scale, region) in enumerate(_list_scales_and_regions(call, x.shape, shape)):
            coordinates = _compute_coordinates(call, x.shape[axis], shape[axis], scale, region)
            if not np.array_equal(coordinates, np.arange(x.shape[axis])):
                maps.append(_build_axis_map(call, axis, x.shape[axis], coordinates, scale))
    maps.sort(key=lambda item: shape[item.axis] / x.shape[item.axis])  # no intermediate is larger
    _check_maps(call, maps, x.shape, is_outside)
    # The runtime may add the products of all the axes' weights in one sum.
    term_count = np.prod([item.indices.shape[1] for item in maps])
    roundoff = max(call.roundoff, SINGLE)
    with call.builder.use_source(LayerSource(call.node.op_type, call.output_type, True, roundoff)):
        for axis, indices, weights, weight_error in maps:
            terms = np.moveaxis(x, axis, -1)[..., indices]
            x = np.moveaxis(call.builder.add_weighted_sum(terms, weights), -1, axis)
            rounding = call.builder.get_rounding(call.builder.layer_count - 1)
            rounding["operand_rate"] = weight_error
            rounding["rate"] = compute_gamma(term_count, SINGLE)
    return np.where(is_outside, -1, x)


def _list_scales_and_regions(
    call: Call, input_shape: tuple[int, ...], shape: tuple[int, ...]
) -> list[tuple[float, Floats]]:
    rank = len(shape)
    axes = call.get_attribute("axes", list(range(rank)))
    scales = np.ones(rank)
    regions = np.tile([0.0, 1.0], (rank, 1))
    explicit_scales = call.get_floats(1 if call.opset < 11 else 2, call.get_attribute("scales", []))
    policy = call.get_attribute("keep_aspect_ratio_policy", "stretch")
    if explicit_scales.size:
        scales[axes] = explicit_scales
    else:
        ratios = call.get_floats(3) / np.array(input_shape)[axes]
        scales[axes] = {"not_larger": ratios.min(), "not_smaller": ratios.max()}.get(policy, ratios)
    if call.get_attribute("coordinate_transformation_mode") == _CROP:
        regions[axes] = call.get_floats(1).reshape(2, -1).T
    return list(zip(scales.tolist(), regions, strict=True))


def _compute_coordinates(
    call: Call, input_length: int, length: int, scale: float, region: Floats
) -> Floats:
    """Return the position in the input of each output element."""
    positions = np.arange(length, dtype=np.float64)
    centres = (positions + 0.5) / scale - 0.5
    default = "asymmetric" if call.opset < 11 else "half_pixel"
    match call.get_attribute("coordinate_transformation_mode", default):
        case "asymmetric":
            return positions / scale
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres if length > 1 else positions
        case "half_pixel_symmetric":
            return centres + (input_length - length / scale) / 2
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "align_corners":
            return positions * (input_length - 1) / max(length - 1, 1)
        case "tf_crop_and_resize":
            if length == 1:
                return np.full(1, region.mean() * (input_length - 1))
            start, stop = region * (input_length - 1)
            return np.asarray(start + positions * (stop - start) / (length - 1))
        case mode:
            raise ValueError(f"the coordinate transformation mode {mode} is not supported")


def _build_axis_map(
    call: Call, axis: int, input_length: int, coordinates: Floats, scale: float
) -> _AxisMap:
    """The taps include each element that a rounded coordinate may give a weight."""
    is_cubic = call.get_attribute("mode") == "cubic"
    stretch = max(1 / scale, 1) if call.get_attribute("antialias") else 1
    coordinate_error = COORDINATE_ROUNDINGS * SINGLE * (np.abs(coordinates).max() + input_length)
    radius = (1 + is_cubic) * stretch + coordinate_error
    coordinates = coordinates.clip(-radius, input_length + radius)
    first = np.ceil(coordinates - radius)
    tap_count = int((np.floor(coordinates + radius) - first).max()) + 1
    call.builder.reserve(0, len(coordinates) * tap_count)
    taps = first[:, None] + np.arange(tap_count)
    distances = np.abs(taps - coordinates[:, None]) / stretch
    if is_cubic:  # Keys' kernel, whose slope is at most 1.5 + |a|
        a = call.get_attribute("cubic_coeff_a", -0.75)
        near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
        far = a * (distances - 1) * (distances - 2) ** 2
        weights = np.where(distances <= 1, near, np.where(distances < 2, far, 0))
        tap_error = (1.5 + abs(a)) * (coordinate_error / stretch + CUBIC_WEIGHT_ROUNDINGS * SINGLE)
    else:
        weights = np.maximum(1 - distances, 0)
        tap_error = coordinate_error / stretch + COORDINATE_ROUNDINGS * SINGLE
    error = np.full(len(weights), tap_count * tap_error)
    if call.get_attribute("exclude_outside") or call.get_attribute("antialias"):
        if call.get_attribute("exclude_outside"):
            weights[(taps < 0) | (taps >= input_length)] = 0
        totals = weights.sum(axis=1)
        totals[totals == 0] = 1  # such an element is extrapolated
        weights /= totals[:, None]
        error *= (1 + np.abs(weights).sum(axis=1)) / np.maximum(np.abs(totals) - error, 0)
    indices = taps.clip(0, input_length - 1).astype(np.int64)
    return _AxisMap(axis, indices, weights, float(error.max()))


def _check_maps(
    call: Call, maps: list[_AxisMap], shape: tuple[int, ...], is_outside: Array
) -> None:
    """Refuse a combination of attributes for which onnxruntime departs from ONNX's formula."""
    values = np.random.default_rng(0).integers(-8, 9, shape) / 8
    actual = _run_resize(call, values, 0.0)
    tolerance = 64 * SINGLE
    for axis, indices, weights, weight_error in maps:
        indptr = np.arange(len(indices) + 1) * indices.shape[1]
        matrix = csr_array((weights.ravel(), indices.ravel(), indptr), (len(indices), shape[axis]))
        moved = np.moveaxis(values, axis, 0)
        result = matrix @ moved.reshape(len(moved), -1)
        values = np.moveaxis(result.reshape(-1, *moved.shape[1:]), 0, axis)
        tolerance = 2 * (tolerance + weight_error)
    if not (is_outside | (np.abs(actual - values) <= tolerance)).all():
        raise ValueError("with these attributes, onnxruntime differs from ONNX's definition")


RULES: dict[str, Rule] = {"Resize": _lower_resize, "Upsample": _lower_resize}
