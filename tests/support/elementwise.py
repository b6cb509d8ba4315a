"""Models of element-wise operators, and their comparison with onnxruntime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from verifier.network.enclosure import bound_operand_error, compute_enclosure
from verifier.network.graph import RELU
from verifier.network.nonlinear_operators import PRODUCT, is_smooth
from verifier.network.onnx.lowering import lower_model
from verifier.network.smooth_bounds import compute_interval

LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())


def build_expression(expression, shape, dtype=np.float32, opset=21):
    """Build a model of "x" from nested tuples (operator, *inputs, optionally attributes).

    Numbers and lists become constants of `dtype`, and equal subexpressions share a node.
    """
    nodes, constants, names = [], [], {}

    def add_tensor(item):
        if isinstance(item, str):
            return item
        if (key := repr(item)) in names:
            return names[key]
        name = names[key] = f"t{len(names)}"
        if not isinstance(item, tuple):
            value = item if isinstance(item, np.ndarray) else np.array(item, dtype)
            constants.append(numpy_helper.from_array(value, name))
            return name
        operator, *inputs = item
        attributes = inputs.pop() if isinstance(inputs[-1], dict) else {}
        inputs = list(map(add_tensor, inputs))
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    nodes.append(helper.make_node("Identity", [add_tensor(expression)], ["y"]))
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info("x", element_type, shape)]
    outputs = [helper.make_empty_tensor_value_info("y")]
    graph = helper.make_graph(nodes, "g", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def open_sessions(model):
    """Return a session for each optimisation level, or none if an operator lacks the type."""
    sessions = []
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        try:
            sessions.append(onnxruntime.InferenceSession(model.SerializeToString(), options))
        except errors.NotImplemented, errors.InvalidGraph:
            continue
    return sessions


class EnclosedModel:
    """A model's network and error model, beside its sessions."""

    def __init__(self, model):
        self.sessions = open_sessions(model)
        self.network, _, (output,) = lower_model(model)
        self.output = output.variables
        self.enclosure = compute_enclosure(self.network)

    def run_levels(self, point):
        return np.array([session.run(None, {"x": point})[0] for session in self.sessions], float)

    def evaluate_real(self, point):
        return self.network.evaluate(point.reshape(1, -1).astype(float))[self.output, 0]

    def enclose_outputs(self, point, error_scale=1.0):
        """Propagate intervals with scaled errors. NaN marks an overflow or a domain error."""
        network, enclosure = self.network, self.enclosure
        bounds = np.zeros((2, network.size))
        inputs = point.ravel().astype(float)
        is_finite = np.abs(inputs) < enclosure.max_bound[: point.size]
        bounds[:, : point.size] = np.where(is_finite, inputs, np.nan)
        for (rows, kind, block), layer in zip(
            network.iterate_layers(), network.tensor_layers[1:], strict=True
        ):
            magnitudes = np.abs(bounds).max(axis=0)
            error = enclosure.base[rows] + enclosure.rate[rows] * (abs(block) @ magnitudes)
            entries = block.indptr, block.indices
            error += bound_operand_error(enclosure.operand_rate[rows], *entries, magnitudes)
            centre = block @ bounds.mean(axis=0) + network.bias[rows]
            radius = abs(block) @ (np.ptp(bounds, axis=0) / 2) + error_scale * error
            values = np.array([centre - radius, centre + radius])
            is_finite = np.abs(values).max(axis=0) < enclosure.max_bound[rows]
            if kind == PRODUCT:
                first, second = layer.factors
                corners = (bounds[:, None, first] * bounds[None, :, second]).reshape(4, -1)
                values = np.array([corners.min(axis=0), corners.max(axis=0)])
            elif kind == RELU:
                values = np.maximum(values, 0)
            elif is_smooth(kind):
                error = error_scale * enclosure.activation_error[rows]
                values = np.array(compute_interval(kind, *values)) + np.array([-error, error])
            bounds[:, rows] = np.where(is_finite & np.isfinite(values).all(axis=0), values, np.nan)
        return bounds[:, self.output]

    def count_enclosed(self, point, error_scale=1.0):
        """Assert that each claimed interval holds the runtime's outputs, and count the claims."""
        with np.errstate(all="ignore"):
            lower, upper = self.enclose_outputs(point, error_scale)
        actual = self.run_levels(point)
        assert actual.shape[1:] == lower.shape
        is_claimed = np.isfinite(lower)
        is_wrong = is_claimed & ~((lower <= actual) & (actual <= upper)).all(axis=0)
        assert not is_wrong.any(), (lower[is_wrong], actual[:, is_wrong], upper[is_wrong])
        return np.count_nonzero(is_claimed)


def draw_arguments(dtype, count, seed=0):
    """Draw a quarter each from small values, large ones, all magnitudes, and special values."""
    rng = np.random.default_rng(seed)
    limits = np.finfo(dtype)
    size = count // 4
    exponents = rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 0.01, size)
    special = np.r_[0, -0.0, 1, -1, 3, -3, limits.tiny, np.arange(1, size - 6) * np.pi / 2]
    parts = rng.uniform(-6, 6, size), rng.uniform(-110, 110, size), special
    return np.concatenate([*parts, rng.choice([-1, 1], size) * 2**exponents]).astype(dtype)
