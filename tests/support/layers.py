"""Compares a model's enclosure with onnxruntime's values, at every optimisation level."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import verifier
from support.models import format_vnnlib
from verifier.network.enclosure import compute_enclosure
from verifier.network.graph import LINEAR, RELU
from verifier.network.model import flatten_variables
from verifier.network.nonlinear_operators import PRODUCT, evaluate_operator, is_smooth

_LEVELS = onnxruntime.GraphOptimizationLevel
LEVELS = _LEVELS.ORT_DISABLE_ALL, _LEVELS.ORT_ENABLE_BASIC, _LEVELS.ORT_ENABLE_ALL


def build_layer_model(nodes, shape, dtype=np.float32, opset=21, outputs=("y",), **constants):
    """The input is `x`. Constants that are float64 arrays or Python floats get the type `dtype`."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    with np.errstate(over="ignore"):
        stored = [
            numpy_helper.from_array(array.astype(dtype) if array.dtype == float else array, name)
            for name, array in arrays.items()
        ]
    inputs = [helper.make_tensor_value_info("x", element_type, shape)]
    results = [helper.make_tensor_value_info(name, element_type, None) for name in outputs]
    graph = helper.make_graph(nodes, "layer", inputs, results, stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def bound_output_errors(loaded, points):
    """Return the real outputs (points x outputs), and the first-order bound of their errors.

    That is the sum over the rows of |d output / d row| times the row's error bound.
    """
    network = loaded.network
    enclosure = compute_enclosure(network)
    outputs = flatten_variables(loaded.outputs)
    all_values = network.evaluate(points)
    bounds = []
    for values in all_values.T:
        adjoints = np.zeros((network.size, len(outputs)))
        adjoints[outputs, np.arange(len(outputs))] = 1
        bound = np.zeros(len(outputs))
        for rows, kind, block in reversed(list(network.iterate_layers())):
            adjoint = adjoints[rows]
            z = block @ values + network.bias[rows]
            if kind == PRODUCT:
                first, second = block.indices.reshape(-1, 2).T
                np.add.at(adjoints, first, adjoint * values[second, None])
                np.add.at(adjoints, second, adjoint * values[first, None])
                continue
            if is_smooth(kind):
                bound += enclosure.activation_error[rows] @ np.abs(adjoint)
            if kind != LINEAR:
                slopes = z > -1e-12 if kind == RELU else evaluate_operator(kind, z)[1]
                adjoint = adjoint * slopes[:, None]
            error = enclosure.base[rows] + enclosure.rate[rows] * (abs(block) @ np.abs(values))
            for row in np.flatnonzero(enclosure.operand_rate[rows]):
                operands = block.indices[block.indptr[row] : block.indptr[row + 1]]
                error[row] += enclosure.operand_rate[rows][row] * np.abs(values[operands]).max()
            bound += error @ np.abs(adjoint)
            adjoints += block.T @ adjoint
        bounds.append(bound)
    return all_values[outputs].T, np.array(bounds)


def run_levels(model, points):
    """Return the flat outputs, as levels x points x outputs."""
    results = []
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        runs = (session.run(None, {"x": point}) for point in points)
        results.append([np.concatenate([array.ravel() for array in run]) for run in runs])
    return np.array(results, float)


def assert_encloses_runtime(model, points, max_error=np.inf):
    """onnxruntime's errors must be at most half of the bound, and the bound at most `max_error`."""
    loaded = verifier.load_model(model)
    points = np.asarray(points).astype(loaded.inputs[0].dtype)
    expected, bounds = bound_output_errors(loaded, points.reshape(len(points), -1).astype(float))
    errors = np.abs(run_levels(model, points) - expected)
    assert (errors <= bounds / 2).all(), f"ratio {np.nanmax(errors / (bounds + 1e-300))}"
    assert bounds.max() <= max_error


def verify_threshold(model, point, radius, threshold, settings=None, **options):
    """Search the box of `radius` around `point` for a first output of at least `threshold`."""
    loaded = verifier.load_model(model)
    box = [(x - radius, x + radius) for x in np.ravel(point).tolist()]
    output_count = len(flatten_variables(loaded.outputs))
    query = verifier.parse_vnnlib(format_vnnlib(box, output_count, f"(>= Y_0 {threshold})"))
    return verifier.verify(loaded, query, 60, settings, **options)


def assert_certified_verdicts(model, point, directory, radius=0.01, margin=0.1):
    """A threshold `margin` above the first output has a checked proof, and one below it fails."""
    value = verifier.load_model(model).run(np.ravel(point))[0]
    result = verify_threshold(model, point, radius, value + margin, certificate=directory / "proof")
    assert (result.verdict, result.warnings) == ("unsat", ())
    assert result.certificate
    assert verify_threshold(model, point, radius, value - margin).verdict == "sat"
