"""Trains the quickstart's cruise controller, configs/cruise/controller.onnx.

A copy with its weights rounded to float16 is saved beside it, for the audit's equivalence.

Inputs: the gap to the car ahead (m) and the closing speed (m/s). Output: acceleration (m/s^2).
The network imitates a saturated linear law that holds a gap of 40 m.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

LAYER_SIZES = 2, 32, 32, 1
MEAN = np.array([50.0, 0.0])
SCALE = np.array([50.0, 10.0])
STEP_COUNT = 6000
BATCH_SIZE = 256
Layers = list[list[np.ndarray]]


def compute_target_acceleration(states: np.ndarray) -> np.ndarray:
    gap, closing = states.T
    return np.clip(0.1 * (gap - 40) - 0.6 * closing, -3, 2)[:, None]


def compute_gradients(layers: Layers, x: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """Return the gradients of the mean squared error, for each weight and bias in order."""
    values = [x]
    for weights, bias in layers[:-1]:
        values.append(np.maximum(values[-1] @ weights + bias, 0))
    error = (values[-1] @ layers[-1][0] + layers[-1][1] - targets) / len(x)
    result: list[np.ndarray] = []
    for (weights, _), value in zip(layers[::-1], values[::-1], strict=True):
        result[:0] = value.T @ error, error.sum(axis=0)
        error = (error @ weights.T) * (value > 0)
    return result


def train_network(seed: int) -> Layers:
    rng = np.random.default_rng(seed)
    shapes = pairwise(LAYER_SIZES)
    layers = [[rng.normal(size=(m, n)) * np.sqrt(2 / m), rng.normal(size=n) / 4] for m, n in shapes]
    parameters = [array for layer in layers for array in layer]
    moments = [np.zeros((2, *array.shape)) for array in parameters]
    for step in range(STEP_COUNT):
        x = rng.uniform(-1.1, 1.1, (BATCH_SIZE, 2))
        parameter_gradients = compute_gradients(
            layers, x, compute_target_acceleration(x * SCALE + MEAN)
        )
        for array, (mean, square), gradient in zip(
            parameters, moments, parameter_gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)  # Adam
            square += 0.01 * (gradient**2 - square)
            array -= 0.005 * (1 - step / STEP_COUNT) * mean / (np.sqrt(square) + 1e-8)
    return layers


def build_onnx_model(layers: Layers) -> onnx.ModelProto:
    constants = {"mean": MEAN, "scale": SCALE}
    nodes = [
        helper.make_node("Sub", ["state", "mean"], ["centred"]),
        helper.make_node("Div", ["centred", "scale"], ["v0"]),
    ]
    for k, (weights, bias) in enumerate(layers):
        constants |= {f"w{k}": weights, f"b{k}": bias}
        result = "accel" if k == len(layers) - 1 else f"z{k}"
        nodes.append(helper.make_node("Gemm", [f"v{k}", f"w{k}", f"b{k}"], [result]))
        if result != "accel":
            nodes.append(helper.make_node("Relu", [result], [f"v{k + 1}"]))
    graph = helper.make_graph(
        nodes,
        "cruise controller",
        [helper.make_tensor_value_info("state", TensorProto.FLOAT, ["batch", 2])],
        [helper.make_tensor_value_info("accel", TensorProto.FLOAT, ["batch", 1])],
        [numpy_helper.from_array(a.astype(np.float32), name) for name, a in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    output_directory = Path(__file__).parent.parent / "configs/cruise"
    trained = train_network(seed=0)
    onnx.save(build_onnx_model(trained), output_directory / "controller.onnx")
    rounded = [[array.astype(np.float16) for array in layer] for layer in trained]
    onnx.save(build_onnx_model(rounded), output_directory / "controller-float16.onnx")
