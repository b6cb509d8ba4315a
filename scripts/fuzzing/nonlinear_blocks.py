"""Final blocks with products, smooth functions, Softmax, attention and Resize.

Each takes a vector `x` of magnitude about 1, and returns a tensor.
"""

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax

from fuzzing.blocks import add_dense, draw_offset
from fuzzing.graphs import round_to_type
from fuzzing.normalisation import add_normalisation_block
from fuzzing.operators import add_activation, add_power, add_reduction, add_transpose, add_unary
from fuzzing.recurrence import add_recurrent_block
from fuzzing.sampling import choose_item, draw_weights

_OPSETS = 17, 18, 20, 21, 23, 24
_SCALES = 1e-3, 0.3, 1, 1, 1, 3, 10, 100


def add_activation_block(graph, rng, x):
    """One or two activations, on arguments that may saturate them."""
    for _ in range(choose_item(rng, (1, 1, 1, 2))):
        z = add_dense(graph, rng, x, int(rng.integers(1, 3)), choose_item(rng, _SCALES))
        x = add_activation(graph, rng, z)
    return x


def _add_positive(graph, rng, x, distance):
    """Add values whose minimum is about `distance`, which is exact for some of the forms."""
    match rng.integers(5):
        case 0:
            x = graph.add_abs(x)
        case 1:
            x = graph.add_relu(x)
        case 2:
            x = graph.add_product(x, x)
        case _:
            distance = distance - graph.samples[x].min(axis=0) * choose_item(rng, (1, 1.5, 3))
    return graph.apply_constant("Add", x, distance) if np.any(distance) else x


def add_product_block(graph, rng, x):
    """Products, quotients and integer powers of activations, which may underflow or overflow."""
    width = int(rng.integers(1, 3))
    max_exponent = min(np.finfo(graph.dtypes[x]).maxexp, 128)
    scale = 2.0 ** (choose_item(rng, (0, 0, 0, 0, -0.55, 0.3, 0.5)) * max_exponent)
    a = add_dense(graph, rng, x, width, scale)
    b = add_dense(graph, rng, x, choose_item(rng, (1, width)), choose_item(rng, (1, scale)))
    match rng.integers(10):
        case 0:
            return graph.add_product(a, choose_item(rng, (a, graph.add_relu(a))))
        case 1:
            return add_power(graph, a, choose_item(rng, (2, 2, 3, 4, 5, 1, 0)))
        case 2:
            return graph.add_binary("Div", a, _add_positive(graph, rng, b, 0.5))
        case 3:
            return graph.add_product(a, add_activation(graph, rng, b))
        case 4:
            matrices = [graph.add_reshape(add_dense(graph, rng, x, 4), 2, 2) for _ in range(2)]
            right = choose_item(rng, (*matrices, add_transpose(graph, matrices[0])))
            if rng.random() < 0.5:
                return graph.add_node("MatMul", (matrices[0], right), np.matmul)
            equation = choose_item(rng, ("bij,bjk->bik", "bij,bij->bi", "bij,bkj->bk"))
            return graph.add_node(
                "Einsum",
                (matrices[0], right),
                lambda *v: np.einsum(equation, *v),
                equation=equation,
            )
        case 5:
            operator = choose_item(rng, ("ReduceProd", "ReduceL1", "ReduceSumSquare", "ReduceL2"))
            return add_reduction(graph, operator, add_dense(graph, rng, x, 3, scale))
        case 6:
            return graph.add_node("PRelu", (a, b), lambda v, slope: np.where(v > 0, v, slope * v))
        case 7:
            products = graph.add_product(*(add_dense(graph, rng, x, 3) for _ in range(2)))
            return graph.add_node("CumSum", (products,), lambda v: v.cumsum(axis=1), constants=[1])
    product = graph.add_product(a, b)
    return graph.add_product(product, b) if rng.random() < 0.3 else product


def add_singular_block(graph, rng, x):
    """Functions with arguments near a pole, a limit of their domain, or overflow."""
    limits = np.finfo(graph.dtypes[x])
    z = add_dense(graph, rng, x, 1, choose_item(rng, (1e-3, 1, 1, 1, 30)))
    distance = choose_item(rng, (1, 1, 0.1, 0.1, 1e-3, float(limits.eps), float(limits.tiny), 0))
    operator = choose_item(rng, ("Sqrt", "Log", "Reciprocal", "Pow", "Div", "Exp", "Tan", "Sin"))
    if operator == "Exp":
        limit = min(np.log(float(limits.max)), 220) * choose_item(rng, (1, 1, 0.8, 0, -1, -1.2))
        offset = limit - distance - graph.samples[z].max()
        return add_unary(graph, operator, graph.apply_constant("Add", z, offset))
    if operator == "Sin":
        shifted = graph.apply_constant("Add", z, choose_item(rng, (np.pi, 100, 1e4)))
        return add_unary(graph, choose_item(rng, ("Sin", "Cos")), shifted)
    if operator == "Tan":
        z = graph.apply_constant("Mul", z, 0.3)
    z = _add_positive(graph, rng, z, distance)
    if operator == "Tan":
        pole = np.pi * choose_item(rng, (-0.5, 0.5, 10.5))
        return add_unary(graph, operator, graph.apply_constant("Add", z, pole))
    if operator == "Pow" and rng.random() < 0.3:
        return graph.add_node("Pow", (z, add_dense(graph, rng, x, 1)), np.power)
    if operator == "Log" and rng.random() < 0.3:
        return add_reduction(graph, "ReduceLogSum", graph.add_concat(z, graph.add_abs(x)))
    if operator == "Pow":
        return add_power(graph, z, choose_item(rng, (0.5, -0.5, -1, -2, 1.5, 0.3, -1.7)))
    if operator == "Div":
        z = add_unary(graph, choose_item(rng, ("Sqrt", "Neg")), z)
        return graph.add_binary("Div", add_dense(graph, rng, x, 2), z)
    return add_unary(graph, operator, z)


def add_softmax_block(graph, rng, x):
    """A Softmax that later nodes read, on logits that may saturate it or share a large offset."""
    width = choose_item(rng, (2, 3, 3, 4, 4, 22))
    z = add_dense(graph, rng, x, width, choose_item(rng, _SCALES))
    if rng.random() < 0.3:
        z = graph.apply_constant("Add", z, min(draw_offset(graph, rng, z), 2.0**17))
    match rng.integers(6):
        case 0:
            y = add_reduction(graph, "ReduceLogSumExp", z)
        case 1 if width < 5:
            shifted = graph.add_binary("Sub", z, add_reduction(graph, "ReduceMax", z))
            powers = add_unary(graph, "Exp", shifted)
            y = graph.add_binary("Div", powers, add_reduction(graph, "ReduceSum", powers))
        case 2:
            y = add_unary(graph, "LogSoftmax", z, axis=-1)
        case _:
            y = add_unary(graph, "Softmax", z, axis=-1)
    if width < 5 and rng.random() < 0.5:  # each value keeps its own error
        return graph.apply_constant("Mul", y, 2)
    return graph.add_dense(y, draw_weights(rng, 1, graph.samples[y].shape[1]), [0])


def _add_rotation(graph, rng, tokens):
    """RotaryEmbedding on `tokens` of shape heads x tokens x 2."""
    angles = rng.uniform(0, 6, (1, graph.samples[tokens].shape[2], 1))
    cosines, sines = round_to_type([np.cos(angles), np.sin(angles)], graph.dtypes[tokens])

    def compute(values):
        return cosines * values + sines * values[..., ::-1] * [-1, 1]

    return graph.add_node("RotaryEmbedding", (tokens,), compute, constants=[cosines, sines])


def add_attention_block(graph, rng, x):
    """One head on two or three tokens, decomposed or as the Attention operator."""
    token_count = choose_item(rng, (2, 2, 3))
    width = choose_item(rng, (1, 2))
    scale = choose_item(rng, (0.3, 1, 1, 3))
    query, key, value = (
        graph.add_reshape(add_dense(graph, rng, x, token_count * width, scale), 1, -1, width)
        for _ in range(3)
    )
    if graph.opset >= 23 and width == 2 and rng.random() < 0.5:
        query = _add_rotation(graph, rng, query)
    is_causal = rng.random() < 0.4
    is_future = np.triu(np.ones((token_count, token_count), bool), 1) & is_causal
    if graph.opset >= 23 and rng.random() < 0.7:

        def compute(q, k, v):
            scores = q @ k.swapaxes(-1, -2) / np.sqrt(width)
            return softmax(np.where(is_future, -np.inf, scores), axis=-1) @ v

        return graph.add_node("Attention", (query, key, value), compute, is_causal=int(is_causal))
    scores = graph.add_node("MatMul", (query, add_transpose(graph, key)), np.matmul)
    scores = graph.apply_constant(choose_item(rng, ("Mul", "Div")), scores, 2**0.5)
    if is_causal:
        fill = choose_item(rng, (-1e4, float(np.finfo(graph.dtypes[x]).min), -np.inf))
        mask = np.where(is_future, graph.dtypes[x](fill), 0).astype(float)
        scores = graph.add_node("Add", (scores,), lambda v: v + mask, constants=[mask])
    weights = add_unary(graph, "Softmax", scores, axis=-1)
    return graph.add_node("MatMul", (weights, value), np.matmul)


def add_resize_block(graph, rng, x):
    """Resize is linear, so ONNX's reference implementation gives its matrix."""
    shape = 1, 1, int(rng.integers(2, 4)), int(rng.integers(2, 5))
    size = int(np.prod(shape))
    z = add_dense(graph, rng, x, size)
    if rng.random() < 0.3:
        z = graph.apply_constant("Add", z, min(draw_offset(graph, rng, z), 2.0**17))
    modes = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    attributes = {
        "mode": choose_item(rng, ("linear", "linear", "cubic", "nearest")),
        "coordinate_transformation_mode": choose_item(rng, modes),
    }
    sizes = np.array([1, 1, *rng.integers(2, 6, 2)])
    if attributes["mode"] == "nearest":  # at a tie, the float32 coordinate would select the pixel
        sizes[2:] = 2 * np.array(shape[2:])
        attributes["coordinate_transformation_mode"] = "half_pixel"
    node = helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **attributes)
    evaluator = ReferenceEvaluator(node)
    feeds = ({"x": image.reshape(shape), "sizes": sizes} for image in np.eye(size))
    matrix = np.array([evaluator.run(None, feed)[0].ravel() for feed in feeds])
    return graph.add_node(
        "Resize",
        (graph.add_reshape(z, *shape[1:]),),
        lambda v: (v.reshape(len(v), -1) @ matrix).reshape(len(v), *sizes[1:]),
        constants=[None, None, sizes],
        **attributes,
    )


NONLINEAR_BLOCKS = {
    "activation": add_activation_block,
    "product": add_product_block,
    "singular": add_singular_block,
    "softmax": add_softmax_block,
    "normalised": add_normalisation_block,
    "attention": add_attention_block,
    "recurrent": add_recurrent_block,
    "resize": add_resize_block,
}


def add_nonlinear_block(graph, rng, x, kind):
    """End `graph` with a block of `kind`. Its values are mostly the outputs themselves."""
    graph.opset = choose_item(rng, _OPSETS)
    y = NONLINEAR_BLOCKS[kind](graph, rng, x)
    y = graph.add_reshape(y, -1)
    if rng.random() < 0.25:
        weights = draw_weights(rng, 2, graph.samples[y].shape[1])
        graph.add_dense(y, weights, rng.normal(size=2))
