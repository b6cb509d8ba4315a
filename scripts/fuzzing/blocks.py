"""Final blocks of a network that each exercise one part of the rounding-error model.

Each takes a vector `x` of magnitude about 1, and ends the graph with a vector. Few other layers
surround a block, because their error bounds would hide a term that is missing from its own.
"""

import numpy as np
from onnx import TensorProto, helper

from fuzzing.graphs import QuantisedWeights, round_to_type
from fuzzing.sampling import choose_item, draw_weights

_FLOAT_TYPES = (np.float16, np.float16, np.float32, np.float64)
_INTEGER_RANGES = {
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
}


def _get_width(graph, x):
    return graph.samples[x].shape[1]


def add_dense(graph, rng, x, width, scale=1.0):
    """Add a dense layer of `width` outputs, each of which is near 0 at one sample."""
    weights = scale * draw_weights(rng, width, _get_width(graph, x))
    samples = graph.samples[x][rng.integers(len(graph.samples[x]), size=width)]
    return graph.add_dense(x, weights, -(weights * samples).sum(axis=1))


def _add_output(graph, rng, x):
    """Flatten `x`, and sometimes add a ReLU or a dense layer."""
    x = graph.add_reshape(x, -1) if graph.samples[x].ndim > 2 else x
    if _get_width(graph, x) <= 4 and rng.random() < 0.25:
        x = graph.add_relu(x)
    if _get_width(graph, x) > 4 or rng.random() < 0.25:
        add_dense(graph, rng, x, int(rng.integers(1, 3)))


def _add_product(graph, rng, x, scale, bias):
    """Conv, Gemm or MatMul, with weights of magnitude `scale` and a channel for each bias."""
    weights = scale * draw_weights(rng, len(bias), _get_width(graph, x))
    has_conv_kernel = graph.dtypes[x] is not np.float64
    operators = ("Gemm", "MatMul", "Conv", "Conv") if has_conv_kernel else ("Gemm", "MatMul")
    match choose_item(rng, operators):
        case "Conv":
            return graph.add_conv(
                graph.add_reshape(x, -1, 1, 1), weights[..., None, None], bias, 1, 0
            )
        case "Gemm":
            alpha, beta = rng.choice(np.float32([1, 1, 1, 0.3, -3]), 2).tolist()
            return graph.add_dense(x, weights, bias, alpha, beta)
    product = graph.add_matmul(x, weights.T)
    return graph.apply_constant("Add", product, bias) if rng.random() < 0.5 else product


def _add_elementwise(graph, rng, x, scale):
    """An operator with constants, which multiplies by about `scale` or adds an offset."""
    channel_count = _get_width(graph, x)
    rank = graph.samples[x].ndim
    magnitude = np.abs(graph.samples[x]).max()
    operator = choose_item(rng, ("Mul", "Mul", "Div", "Add", "Sub", "BatchNormalization"))
    if operator == "BatchNormalization":
        factor, variance = rng.uniform(0.5, 2, (2, channel_count))
        variance *= choose_item(rng, (1, 1, 2.0**-12, 2.0**12))
        bias, mean = magnitude * rng.normal(size=(2, channel_count)) * choose_item(rng, (0, 1))
        return graph.add_batch_normalisation(
            x, scale * factor * variance**0.5, scale * bias, mean, variance
        )
    shape = choose_item(rng, ((), (channel_count, *[1] * (rank - 2))))
    factor = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape)
    size = {"Mul": scale, "Div": 1 / scale}.get(operator, magnitude * choose_item(rng, (1, 1, 100)))
    return graph.apply_constant(operator, x, size * factor)


def add_folded_block(graph, rng, x):
    """Constants that onnxruntime may fold together, whose product may be subnormal or overflow."""
    direction = choose_item(rng, (-1, -1, 0, 1))
    # For float64, the range of float32, in which the verifier computes some bounds.
    max_exponent = min(np.finfo(graph.dtypes[x]).maxexp, 128)
    exponents = direction * rng.uniform(0.45, 0.75, 3) * max_exponent
    input_scale, weight_scale, scale = 2.0 ** (exponents.round() * [-1, 1, 1])
    if direction:
        x = graph.apply_constant("Mul", x, input_scale)
    if rng.random() < 0.8:
        bias = (
            rng.normal(size=rng.integers(1, 4))
            * input_scale
            * weight_scale
            * choose_item(rng, (0, 1))
        )
        x = _add_product(graph, rng, x, weight_scale, bias)
    else:
        x = _add_elementwise(graph, rng, x, weight_scale)
    x = _add_elementwise(graph, rng, x, scale)
    for _ in range(choose_item(rng, (0, 0, 1, 2))):
        x = _add_elementwise(graph, rng, x, choose_item(rng, (1, 1, 1 / scale)))
    _add_output(graph, rng, x)


def add_cast_block(graph, rng, x):
    """Branches that each pass through their own types, and are then joined."""
    output_type = choose_item(rng, _FLOAT_TYPES)
    branches = []
    for _ in range(rng.integers(1, 4)):
        y = add_dense(graph, rng, x, 1) if _get_width(graph, x) > 2 or rng.random() < 0.5 else x
        if scale := choose_item(
            rng, (0, 0, 0, 0, 2.0**-18, 2.0**14)
        ):  # float16 underflow and overflow
            y = graph.apply_constant("Mul", y, scale)
        for _ in range(rng.integers(1, 3)):
            y = graph.add_cast(y, choose_item(rng, _FLOAT_TYPES))
            match rng.integers(6):
                case 0:
                    y = graph.add_relu(y)
                case 1:
                    y = graph.apply_constant(choose_item(rng, ("Add", "Mul")), y, rng.normal())
                case 2 if not scale:
                    y = add_dense(graph, rng, y, 1)
        branches.append(graph.add_cast(y, output_type))
    _add_output(graph, rng, graph.add_concat(*branches))


def _draw_quantised_weights(rng, shape, input_axis, dtype):
    """Random weights of `shape`: per tensor, per axis, or in blocks along `input_axis`."""
    integer_type = choose_item(rng, list(_INTEGER_RANGES))
    low, high = _INTEGER_RANGES[integer_type]
    block_size = choose_item(rng, (16, 32))
    attributes = {}
    scale_shape = []
    granularity = choose_item(rng, ("tensor", "axis", "block"))
    axis = input_axis if granularity == "block" or rng.random() < 0.2 else 1 - input_axis
    if granularity == "axis":
        attributes = {"axis": axis}
        scale_shape = [shape[axis]]
    elif granularity == "block":
        attributes = {"axis": axis, "block_size": block_size}
        scale_shape = list(shape)
        scale_shape[axis] = -(-shape[axis] // block_size)

    def broadcast_parameter(values):
        if granularity == "block":
            return values.take(np.arange(shape[axis]) // block_size, axis)
        return values.reshape(-1, *[1] * (len(shape) - axis - 1))

    step = 3 / (high - low) / np.sqrt(shape[input_axis])
    scale = round_to_type(step * rng.uniform(0.5, 2, scale_shape), dtype)
    integers = rng.integers(low, high + 1, shape)
    has_zero_point = rng.random() < 0.5
    zero_point = np.asarray(rng.integers(low, high + 1, scale_shape) * has_zero_point)
    values = (integers - broadcast_parameter(zero_point)) * broadcast_parameter(scale)
    storage = helper.tensor_dtype_to_np_dtype(integer_type)
    inputs = [integers.astype(storage), scale, zero_point.astype(storage)]
    return QuantisedWeights(
        inputs if has_zero_point else inputs[:2], attributes, round_to_type(values, dtype)
    )


def add_quantised_block(graph, rng, x):
    """Weights behind DequantizeLinear. onnxruntime may also quantise their input."""
    if rng.random() < 0.6:
        x = add_dense(graph, rng, x, choose_item(rng, (4, 16, 32, 40)))
    if rng.random() < 0.3:  # activations of different magnitudes share one scale
        x = graph.apply_constant("Mul", x, 10 ** rng.uniform(-2, 1, _get_width(graph, x)))
    width = _get_width(graph, x)
    dtype = graph.dtypes[x]
    bias = rng.normal(size=rng.integers(1, 5))
    match choose_item(rng, ("MatMul", "MatMul", "MatMul", "Gemm", "Conv")):
        case "MatMul":
            x = graph.add_matmul(x, _draw_quantised_weights(rng, (width, len(bias)), 0, dtype))
            x = graph.apply_constant("Add", x, bias) if rng.random() < 0.5 else x
        case "Gemm" if rng.random() < 0.5:
            x = graph.add_dense(x, _draw_quantised_weights(rng, (len(bias), width), 1, dtype), bias)
        case "Gemm":
            x = graph.add_gemm(x, _draw_quantised_weights(rng, (width, len(bias)), 0, dtype), bias)
        case "Conv":
            weights = _draw_quantised_weights(rng, (len(bias), width, 1, 1), 1, dtype)
            x = graph.add_conv(graph.add_reshape(x, -1, 1, 1), weights, bias, 1, 0)
    _add_output(graph, rng, x)


def draw_offset(graph, rng, x):
    """Return an offset whose addition removes 1/3 to 2/3 of the significand of `x`."""
    dtype = graph.dtypes[x]
    return float(round_to_type(2 ** (np.finfo(dtype).nmant * rng.uniform(0.33, 0.67)), dtype))


def add_gated_block(graph, rng, x):
    """Add a gate that rounding may flip. One branch may be very large or infinite."""
    dtype = graph.dtypes[x]
    width = int(rng.integers(1, 3))
    score = add_dense(graph, rng, x, 1)
    threshold = choose_item(rng, (0.0, 0.1))
    if rng.random() < 0.6:
        offset = draw_offset(graph, rng, x)
        score = graph.apply_constant("Sub", graph.apply_constant("Add", score, offset), offset)
    if rng.random() < 0.2:  # the score equals the threshold on a whole region
        score = graph.apply_constant(choose_item(rng, ("Max", "Min")), score, threshold)
    comparison = choose_item(rng, ("Greater", "GreaterOrEqual", "Less", "LessOrEqual"))
    condition = graph.add_comparison(comparison, score, threshold)
    then = add_dense(graph, rng, x, width)
    otherwise = add_dense(graph, rng, x, width)
    form = choose_item(rng, ("Where", "If", "mask", "mask", "fill"))
    largest = float(np.finfo(dtype).max)
    scale = choose_item(rng, (1, 1, 1, largest**0.5, largest))
    otherwise = otherwise if scale == 1 else graph.apply_constant("Mul", otherwise, scale)
    if form == "fill":
        y = graph.add_fill(condition, then, choose_item(rng, (0, -1e4, largest, -largest, -np.inf)))
    elif form == "mask":  # 0 * inf is NaN
        masks = graph.add_cast(condition, dtype), graph.add_cast(graph.add_not(condition), dtype)
        y = graph.add_sum(*map(graph.add_product, masks, (then, otherwise), strict=True))
    else:
        y = (graph.add_where if form == "Where" else graph.add_if)(condition, then, otherwise)
    if form == "fill" or (scale > 1 and rng.random() < 0.7):
        graph.add_clip(y, -4, 4)


def add_offset_block(graph, rng, x):
    """A large offset that a later layer cancels, or a long sum of equal terms."""
    offset = draw_offset(graph, rng, x)
    form = choose_item(rng, ("pool", "conv", "mean", "normalise"))
    if form == "mean":
        offset *= choose_item(rng, (0, 0, 1))
        x = graph.apply_constant("Add", x, offset) if offset else x
        operator = choose_item(rng, ("ReduceMean", "ReduceSum", "GlobalAveragePool"))
        copy_count = choose_item(rng, (7, 100, 1000, 3000))
        x = graph.reduce_copies(operator, x, copy_count, choose_item(rng, (1, 2)))
        x = graph.apply_constant("Div", x, copy_count) if operator == "ReduceSum" else x
        x = graph.apply_constant("Sub", x, offset) if offset else x
    elif form == "normalise":
        mean = np.full(rng.integers(1, 4), offset)
        x = _add_product(graph, rng, x, 1.0, mean)
        scale, bias, variance = rng.uniform(0.5, 2, (3, len(mean)))
        x = graph.add_batch_normalisation(x, scale, bias, graph.samples[x][0].ravel(), variance)
    else:
        x = graph.apply_constant("Add", add_dense(graph, rng, x, 9), offset)
        x = graph.add_reshape(x, 1, 3, 3)
        if form == "conv":
            kernel = round_to_type(rng.uniform(0, 0.5, (1, 1, 2, 2)), graph.dtypes[x])
            x = graph.add_relu(graph.add_conv(x, kernel, [-offset * kernel.sum()], 1, 0))
        x = graph.add_pool("AveragePool", x)
        x = graph.apply_constant("Sub", x, offset) if form == "pool" else x
    _add_output(graph, rng, x)


def add_tie_block(graph, rng, x):
    """Piecewise-linear operators in sequence, whose outputs equal a limit on whole regions."""
    x = add_dense(graph, rng, x, 2) if x or rng.random() < 0.5 else x
    for _ in range(rng.integers(1, 4)):
        limit = choose_item(rng, (0.0, 0.1, 0.7, -0.3, 0.25))
        match rng.integers(7):
            case 0:
                x = graph.add_clip(x, limit, limit + choose_item(rng, (0.0, 0.3, 1.0)))
            case 1:
                x = graph.apply_constant(choose_item(rng, ("Max", "Min")), x, limit)
            case 2:
                x = graph.add_abs(x)
            case 3:
                x = graph.add_relu(x)
            case 4:
                x = graph.add_leaky_relu(
                    x, float(np.float32(choose_item(rng, (0.01, 0.3, -0.7, 1.1))))
                )
            case 5:
                other = graph.apply_constant("Mul", x, choose_item(rng, (1.0, -1.0, 0.3)))
                x = graph.add_extremum(choose_item(rng, ("Max", "Min")), x, other)
            case 6:
                window = graph.add_reshape(graph.add_concat(x, x, graph.add_relu(x), x), -1, 2, 2)
                x = graph.add_reshape(graph.add_pool("MaxPool", window), -1)


def add_output_activation_block(graph, rng, x):
    """Softmax, ArgMax or a smooth activation, on logits that may saturate it or tie by rounding."""
    operator = choose_item(rng, ("Softmax", "Softmax", "LogSoftmax", "ArgMax", "Sigmoid", "Tanh"))
    is_elementwise = operator in ("Sigmoid", "Tanh")
    width = 1 if is_elementwise else choose_item(rng, (2, 2, 3))
    x = add_dense(graph, rng, x, width, choose_item(rng, (1e-3, 1, 1, 10, 100)))
    if not is_elementwise and rng.random() < 0.3:
        x = graph.apply_constant("Add", x, draw_offset(graph, rng, x))
    if operator == "ArgMax":
        graph.add_argmax(x)
    else:
        graph.add_smooth(operator, x)


BLOCKS = {
    "folded": add_folded_block,
    "casts": add_cast_block,
    "quantised": add_quantised_block,
    "gated": add_gated_block,
    "offset": add_offset_block,
    "ties": add_tie_block,
    "closing": add_output_activation_block,
}
