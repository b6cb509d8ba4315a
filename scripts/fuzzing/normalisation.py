"""Normalisation layers, as operators and decomposed, with large means and tiny variances."""

from functools import partial

import numpy as np

from fuzzing.blocks import add_dense, draw_offset
from fuzzing.graphs import round_to_type
from fuzzing.operators import add_power, add_reduction, add_unary
from fuzzing.sampling import choose_item

_MAX_OFFSET = 2.0**17  # the float64 reference cancels it too


def _normalise(values, epsilon, is_centred=True):
    centred = values - is_centred * values.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + epsilon)


def add_normalisation_block(graph, rng, x):
    width = choose_item(rng, (2, 3, 4, 4))
    z = add_dense(graph, rng, x, width, choose_item(rng, (1e-3, 0.1, 1, 1, 1, 100)))
    if rng.random() < 0.6:  # so that the variance stays away from 0
        z = graph.apply_constant("Add", z, 3 * graph.samples[z].std() * rng.normal(size=width))
    if rng.random() < 0.35:
        offset = min(draw_offset(graph, rng, z), _MAX_OFFSET) * choose_item(rng, (0.1, 1))
        z = graph.apply_constant("Add", z, offset)
    epsilon = float(np.float32(choose_item(rng, (1e-5, 1e-5, 1e-12, 1e-3, 0.1))))
    add_layer = choose_item(rng, (_add_operator, _add_operator, _add_decomposed, _add_lp_form))
    return add_layer(graph, rng, z, epsilon)


def _add_operator(graph, rng, z, epsilon):
    width = graph.samples[z].shape[1]
    scale, bias = round_to_type(rng.normal(size=(2, width)), graph.dtypes[z])
    operators = ["LayerNormalization", "InstanceNormalization"]
    operators += ["GroupNormalization"] * (graph.opset >= 21)
    operators += ["RMSNormalization"] * 3 * (graph.opset >= 23)
    operator = choose_item(rng, operators)
    attributes = {"epsilon": epsilon}
    if operator == "LayerNormalization" and rng.random() < 0.3:  # fused with its residual sum
        z = graph.add_sum(graph.add_reshape(z, 1, -1), graph.add_reshape(graph.add_relu(z), 1, -1))
    elif operator == "InstanceNormalization":
        z = graph.add_reshape(z, 1, -1)
        scale, bias = scale[:1], bias[:1]
    elif operator == "GroupNormalization":
        z = graph.add_reshape(z, -1, 1)
        attributes["num_groups"] = 1
    is_centred = operator != "RMSNormalization"

    def compute(values):
        normalised = _normalise(values.reshape(len(values), -1), epsilon, is_centred)
        return (normalised * scale + is_centred * bias).reshape(values.shape)

    constants = [scale, bias] if is_centred else [scale]
    return graph.add_node(operator, (z,), compute, constants=constants, **attributes)


def _add_decomposed(graph, rng, z, epsilon):
    """Layer or RMS normalisation, which onnxruntime may fuse into a kernel with other errors."""
    width = graph.samples[z].shape[1]
    is_centred = rng.random() < 0.7
    if is_centred:
        z = graph.add_binary("Sub", z, add_reduction(graph, "ReduceMean", z))
    squares = add_power(graph, z, 2) if rng.random() < 0.8 else graph.add_product(z, z)
    variance = graph.apply_constant("Add", add_reduction(graph, "ReduceMean", squares), epsilon)
    deviation = add_unary(graph, "Sqrt", variance)
    if rng.random() < 0.7:
        y = graph.add_binary("Div", z, deviation)
    else:
        y = graph.add_product(z, add_unary(graph, "Reciprocal", deviation))
    if rng.random() < 0.8:
        y = graph.apply_constant("Mul", y, rng.normal(size=width))
        y = graph.apply_constant("Add", y, rng.normal(size=width)) if is_centred else y
    return y


def _add_lp_form(graph, rng, z, epsilon):
    """A division by a norm or by a standard deviation, with no epsilon under the root."""
    if graph.dtypes[z] is np.float32 and rng.random() < 0.2:
        return graph.add_node(
            "MeanVarianceNormalization", (z,), partial(_normalise, epsilon=0), axes=[1]
        )
    if rng.random() < 0.5:
        order = int(rng.integers(1, 3))

        def compute(values):  # ONNX defines the result as 0 where the norm is 0
            norms = np.linalg.norm(values, order, axis=-1, keepdims=True)
            return values / np.where(norms > 0, norms, 1)

        return graph.add_node("LpNormalization", (z,), compute, p=order, axis=-1)
    norm = add_reduction(graph, "ReduceL2", z)
    if rng.random() < 0.3:
        norm = add_unary(graph, "Sqrt", add_reduction(graph, "ReduceSumSquare", z))
    floor = round_to_type(epsilon, graph.dtypes[z])
    clipped = graph.add_node("Clip", (norm,), lambda v: np.maximum(v, floor), constants=[floor])
    return graph.add_binary("Div", z, clipped)
