"""Small networks with smooth functions and products, for input splitting and its checker."""

import numpy as np
from onnx import helper

import verifier
from support.models import build_graph_model, draw_layers, format_vnnlib
from verifier.network import nonlinear_operators as operators
from verifier.network.builder import Builder
from verifier.spec.formula import Atom
from verifier.spec.problem import build_box_problem

_POSITIVE_KINDS = operators.SQRT, operators.RSQRT, operators.RECIPROCAL, operators.LOG
INPUT_COUNT = 3


def build_mixed_problem(kind, seed=0):
    """ReLUs, `kind`, products and tanh in turn, under a conjunction and one more disjunct."""
    rng = np.random.default_rng(seed)
    builder = Builder(INPUT_COUNT)

    def add_layer(operands, layer_kind, bias=0.0):
        weights = rng.normal(size=(5, len(operands))) / np.sqrt(len(operands))
        return builder.add_weighted_sum(
            operands, weights, bias + rng.normal(size=5) / 4, layer_kind
        )

    hidden = add_layer(add_layer(builder.inputs, operators.RELU), operators.RELU)
    curves = add_layer(np.r_[hidden, builder.inputs], kind, 2.0 * (kind in _POSITIVE_KINDS))
    products = builder.multiply(add_layer(curves, operators.LINEAR), np.r_[curves[:3], hidden[:2]])
    outputs = add_layer(np.r_[products, hidden], operators.TANH)
    atoms = tuple(
        Atom(tuple(outputs.tolist()), tuple(rng.normal(size=5).tolist()), 0.0) for _ in range(3)
    )
    limit = np.ones(INPUT_COUNT)
    return build_box_problem(builder.build(), atoms, [[0, 1], [2]], -limit, limit)


def draw_boxes(count, rng):
    """Return boxes x (lower, upper) x inputs, with widths from 1e-4 to 2."""
    radii = np.geomspace(5e-5, 1, count)[:, None] * rng.uniform(0.3, 1, (count, INPUT_COUNT))
    centres = rng.uniform(radii - 1, 1 - radii)
    return np.stack([centres - radii, centres + radii], axis=1)


def sample_box(problem, box, rng):
    """Return points, many on the faces of `box`, and then rows x points of values and of atoms."""
    fractions = rng.uniform(-0.3, 1.3, (400, INPUT_COUNT)).clip(0, 1)
    points = (box[0] + fractions * (box[1] - box[0])).clip(*box)
    values = problem.network.evaluate(points)
    rows, constants = problem.rows
    return points, values, rows @ values + constants[:, None]


def build_gated_model(activation="Tanh"):
    """A dense layer with `activation`, times a sigmoid gate, and then a dense layer."""
    first, last = draw_layers(3, (2, 6, 2))
    gate, _ = draw_layers(4, (2, 6, 2))
    constants = dict(zip("abcdef", [*first, *gate, *last], strict=True))
    nodes = [
        helper.make_node("Gemm", ["x", "a", "b"], ["z"], transB=1),
        helper.make_node(activation, ["z"], ["value"]),
        helper.make_node("Gemm", ["x", "c", "d"], ["score"], transB=1),
        helper.make_node("Sigmoid", ["score"], ["gate"]),
        helper.make_node("Mul", ["value", "gate"], ["product"]),
        helper.make_node("Gemm", ["product", "e", "f"], ["y"], transB=1),
    ]
    return build_graph_model(nodes, {"x": [1, 2]}, constants=constants)


def evaluate_on_grid(model):
    """Return onnxruntime's outputs on a grid over [-1, 1]^2."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 61)] * 2), -1).reshape(-1, 2)
    return np.array(list(map(verifier.load_model(model).run, grid)), float)


def build_square_query(*assertions):
    return verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 2, *assertions))
