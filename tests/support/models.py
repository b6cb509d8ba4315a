"""Small ONNX models and queries for the tests."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parents[2]
VESPER = str(Path(sys.executable).with_name("vesper"))


def build_graph_model(nodes, inputs, outputs=("y",), constants=None, opset=17):
    """`inputs` maps names to shapes. Floating-point constants become float32."""
    arrays = {name: np.asarray(value) for name, value in (constants or {}).items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [
            numpy_helper.from_array(a.astype(np.float32) if a.dtype == np.float64 else a, name)
            for name, a in arrays.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def build_dense_model(layers, activation="Relu", last_activation=None):
    """Build Gemm nodes from `layers`, (weights, bias) pairs, with `activation` between them."""
    nodes = []
    constants = {}
    current = "x"
    for k, (weights, bias) in enumerate(layers):
        constants |= {f"w{k}": np.array(weights, float), f"b{k}": np.array(bias, float)}
        nodes.append(helper.make_node("Gemm", [current, f"w{k}", f"b{k}"], [f"z{k}"], transB=1))
        current = f"z{k}"
        if operator := activation if k < len(layers) - 1 else last_activation:
            nodes.append(helper.make_node(operator, [current], [f"v{k}"]))
            current = f"v{k}"
    nodes.append(helper.make_node("Identity", [current], ["y"]))
    return build_graph_model(nodes, {"x": [1, np.shape(layers[0][0])[1]]}, constants=constants)


def draw_layers(seed, sizes, integer=False):
    """Draw (weights, bias) pairs. With `integer`, many neurons are exactly 0 at the same input."""
    rng = np.random.default_rng(seed)
    shapes = list(zip(sizes[1:], sizes, strict=False))
    if integer:
        return [(rng.integers(-2, 3, shape).astype(float), np.zeros(shape[0])) for shape in shapes]
    layers = [(rng.normal(size=s) / np.sqrt(s[1] / 2), 0.3 * rng.normal(size=s[0])) for s in shapes]
    return [tuple(a.astype(np.float32).astype(float) for a in layer) for layer in layers]


def format_vnnlib(box, output_count, *assertions):
    lines = [f"(declare-const X_{i} Real)" for i in range(len(box))]
    lines += [f"(declare-const Y_{k} Real)" for k in range(output_count)]
    for i, (low, high) in enumerate(box):
        lines += [f"(assert (>= X_{i} {low}))", f"(assert (<= X_{i} {high}))"]
    return "\n".join(lines + [f"(assert {assertion})" for assertion in assertions]) + "\n"


def run_vesper(*arguments, **options):
    return subprocess.run([VESPER, *map(str, arguments)], capture_output=True, text=True, **options)
