"""Builds an ONNX model together with a NumPy reference and the reference's kink functions."""

from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper
from scipy.special import expit, log_softmax, softmax

_BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_SMOOTH = {
    "Sigmoid": expit,
    "Tanh": np.tanh,
    "Softmax": partial(softmax, axis=1),
    "LogSoftmax": partial(log_softmax, axis=1),
}


class ReferenceStep(NamedTuple):
    sources: tuple[int, ...]
    compute: Callable
    kinks: Callable | None  # the step is linear wherever none of these changes sign


class QuantisedWeights(NamedTuple):
    """The inputs and attributes of a DequantizeLinear node, and its output."""

    inputs: list[np.ndarray]
    attributes: dict[str, int]
    values: np.ndarray


def round_to_type(values, dtype):
    """Round `values` to the nearest finite numbers of `dtype`, and return them as float64."""
    largest = float(np.finfo(dtype).max)
    return np.clip(np.asarray(values, float), -largest, largest).astype(dtype).astype(float)


class ReferenceGraph:
    """A tensor is identified by its index, with 0 for the input. In NumPy, axis 0 is the batch.

    The NumPy function is the model over the reals: constants are as stored, and Cast is exact.
    """

    def __init__(self, samples, dtype):
        self.dtypes = [dtype]
        self.opset = 17
        self.steps = []
        self.samples = [samples]  # each tensor's values at some inputs
        self._nodes = []
        self._constants = []

    def evaluate(self, inputs, tensor=-1):
        return self._evaluate_tensors(inputs, len(self.steps))[tensor]

    def compute_kinks(self, step_index, inputs):
        step = self.steps[step_index]
        values = self._evaluate_tensors(inputs, step_index)
        kink_values = step.kinks(*(values[source] for source in step.sources))
        columns = np.concatenate([array.reshape(len(inputs), -1) for array in kink_values], axis=1)
        return columns.clip(-1e300, 1e300)

    def _evaluate_tensors(self, inputs, count):
        values = [inputs]
        with np.errstate(all="ignore"):  # outside a function's domain, a value is NaN
            for step in self.steps[:count]:
                values.append(step.compute(*(values[source] for source in step.sources)))
        return values

    def has_infinite_constant(self):
        arrays = map(numpy_helper.to_array, self._constants)
        return any(np.isinf(array.astype(float)).any() for array in arrays)

    def build_model(self):
        input_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtypes[0]))
        inputs = [helper.make_tensor_value_info("t0", input_type, self.samples[0][:1].shape)]
        outputs = [helper.make_empty_tensor_value_info(f"t{len(self.steps)}")]
        graph = helper.make_graph(self._nodes, "fuzzed", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def add_node(
        self, operator, sources, compute, kinks=None, constants=(), dtype=None, **attributes
    ):
        """The result has the type of the last source, unless `dtype` is given."""
        source_type = self.dtypes[sources[-1]]
        self.steps.append(ReferenceStep(sources, compute, kinks))
        self.samples.append(compute(*(self.samples[source] for source in sources)))
        self.dtypes.append(dtype or source_type)
        names = [f"t{source}" for source in sources]
        names += [self._add_constant(value, source_type) for value in constants]
        self._nodes.append(helper.make_node(operator, names, [f"t{len(self.steps)}"], **attributes))
        return len(self.steps)

    def _add_constant(self, value, dtype):
        if value is None:  # an omitted optional input
            return ""
        if isinstance(value, QuantisedWeights):
            self.opset = 21
            inputs = [self._add_constant(array, dtype) for array in value.inputs]
            name = f"q{len(self._constants)}"
            node = helper.make_node("DequantizeLinear", inputs, [name], **value.attributes)
            self._nodes.append(node)
            return name
        value = np.asarray(value)
        name = f"c{len(self._constants)}"
        stored = value.astype(dtype) if value.dtype == float else value
        self._constants.append(numpy_helper.from_array(stored, name))
        return name

    def _round_weights(self, x, weights):
        """Return the initialiser of `weights` in the type of tensor `x`, and its values."""
        if isinstance(weights, QuantisedWeights):
            return weights, weights.values
        rounded = round_to_type(weights, self.dtypes[x])
        return rounded, rounded

    def add_dense(self, x, weights, bias, alpha=1.0, beta=1.0):
        stored, w = self._round_weights(x, weights)
        b = round_to_type(bias, self.dtypes[x])
        add_node = partial(self.add_node, transB=1, alpha=alpha, beta=beta)
        return add_node("Gemm", (x,), lambda v: alpha * (v @ w.T) + beta * b, None, (stored, b))

    def add_gemm(self, x, weights, bias):
        """As `add_dense`, with `weights` stored as inputs x outputs."""
        stored, w = self._round_weights(x, weights)
        b = round_to_type(bias, self.dtypes[x])
        return self.add_node("Gemm", (x,), lambda v: v @ w + b, None, (stored, b))

    def add_matmul(self, x, weights):
        stored, w = self._round_weights(x, weights)
        return self.add_node("MatMul", (x,), lambda v: v @ w, None, [stored])

    def apply_constant(self, operator, x, constant):
        """Add the node `x` `operator` `constant`, for Add, Sub, Mul, Div, Max or Min."""
        c = round_to_type(constant, self.dtypes[x])
        compute = _BINARY[operator]
        kinks = (lambda v: [v - c]) if operator in ("Max", "Min") else None
        return self.add_node(operator, (x,), lambda v: compute(v, c), kinks, [c])

    def add_batch_normalisation(self, x, scale, bias, mean, variance):
        constants = [
            round_to_type(array, self.dtypes[x]) for array in (scale, bias, mean, variance)
        ]
        s, b, m, var = (c.reshape(-1, *[1] * (self.samples[x].ndim - 2)) for c in constants)
        factor = s / np.sqrt(var + float(np.float32(1e-5)))
        return self.add_node(
            "BatchNormalization", (x,), lambda v: (v - m) * factor + b, None, constants
        )

    def add_cast(self, x, dtype):
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.add_node("Cast", (x,), lambda v: v, dtype=dtype, to=to)

    def reduce_copies(self, operator, x, copy_count, axis):
        """Reduce `copy_count` copies of the vector `x`, which lie along `axis` (1 or 2)."""
        width = self.samples[x].shape[1]
        axis = 2 if operator == "GlobalAveragePool" else axis
        column = self.add_reshape(x, *np.insert([width], axis - 1, 1))
        shape = np.insert([1, width], axis, copy_count)
        copies = self.add_node("Expand", (column,), lambda v: v, None, [shape])  # one copy in NumPy
        if operator == "ReduceSum":
            total = self.add_node(operator, (copies,), lambda v: v * copy_count, None, [[axis]])
        else:
            attributes = {"axes": [axis]} if operator == "ReduceMean" else {}
            total = self.add_node(operator, (copies,), lambda v: v, **attributes)
        return self.add_reshape(total, width)

    def add_comparison(self, operator, x, threshold):
        c = round_to_type(threshold, self.dtypes[x])
        compute = _BINARY[operator]
        return self.add_node(
            operator, (x,), lambda v: compute(v, c), lambda v: [v - c], [c], np.bool
        )

    def add_not(self, condition):
        return self.add_node("Not", (condition,), np.logical_not)

    def add_where(self, condition, then, otherwise):
        return self.add_node("Where", (condition, then, otherwise), np.where)

    def add_fill(self, condition, then, constant):
        """Where with a `constant`, which may be infinite, on the false side."""
        constant = float(self.dtypes[then](constant))
        sources = condition, then
        return self.add_node(
            "Where", sources, lambda c, v: np.where(c, v, constant), None, [constant]
        )

    def add_if(self, condition, then, otherwise):
        result = self.add_node("If", (condition, then, otherwise), np.where)
        node = self._nodes[-1]
        del node.input[1:]
        for name, tensor in (("then_branch", then), ("else_branch", otherwise)):
            output = helper.make_empty_tensor_value_info(f"{name}{result}")
            identity = helper.make_node("Identity", [f"t{tensor}"], [output.name])
            body = helper.make_graph([identity], name, [], [output])
            node.attribute.append(helper.make_attribute(name, body))
        return result

    def add_binary(self, operator, x, y):
        return self.add_node(operator, (x, y), _BINARY[operator])

    def add_product(self, x, y):
        return self.add_node("Mul", (x, y), np.multiply)

    def add_argmax(self, x):
        def compute_differences(v):
            return [a - b for a, b in combinations(v.T, 2)]

        add_node = partial(self.add_node, dtype=np.int64, axis=1)
        return add_node(
            "ArgMax", (x,), lambda v: v.argmax(axis=1, keepdims=True), compute_differences
        )

    def add_relu(self, x):
        return self.add_node("Relu", (x,), lambda v: np.maximum(v, 0), lambda v: [v])

    def add_abs(self, x):
        return self.add_node("Abs", (x,), np.abs, lambda v: [v])

    def add_leaky_relu(self, x, slope):
        return self.add_node(
            "LeakyRelu", (x,), lambda v: np.where(v > 0, v, slope * v), lambda v: [v], alpha=slope
        )

    def add_clip(self, x, low, high):
        low, high = round_to_type([low, high], self.dtypes[x])
        return self.add_node(
            "Clip", (x,), lambda v: v.clip(low, high), lambda v: [v - low, v - high], (low, high)
        )

    def add_smooth(self, operator, x):
        return self.add_node(operator, (x,), _SMOOTH[operator])

    def add_sum(self, x, y):
        return self.add_node("Add", (x, y), np.add)

    def add_extremum(self, operator, x, y):
        return self.add_node(operator, (x, y), _BINARY[operator], lambda v, w: [v - w])

    def add_concat(self, *parts):
        return self.add_node("Concat", parts, lambda *v: np.concatenate(v, axis=1), axis=1)

    def add_reshape(self, x, *shape):
        return self.add_node(
            "Reshape", (x,), lambda v: v.reshape(len(v), *shape), constants=[(1, *shape)]
        )

    def add_conv(self, x, weights, bias, stride, pad):
        stored, w = self._round_weights(x, weights)
        b = round_to_type(bias, self.dtypes[x])

        def compute(v):
            padded = np.pad(v, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
            windows = _extract_windows(padded, w.shape[-1], stride)
            return np.einsum("nchwij,ocij->nohw", windows, w) + b[:, None, None]

        return self.add_node(
            "Conv", (x,), compute, None, (stored, b), strides=[stride] * 2, pads=[pad] * 4
        )

    def add_pool(self, operator, x):
        def list_corners(v):
            return [_extract_windows(v, 2, 2)[..., i, j] for i in range(2) for j in range(2)]

        def compute_differences(v):
            return [a - b for a, b in combinations(list_corners(v), 2)]

        reduce, kinks = (np.max, compute_differences) if operator == "MaxPool" else (np.mean, None)
        add_node = partial(self.add_node, kernel_shape=[2, 2], strides=[2, 2])
        return add_node(operator, (x,), lambda v: reduce(list_corners(v), axis=0), kinks)

    def declare_equal(self, tensor, earlier):
        """Evaluate `tensor` as `earlier`. They differ by terms too large for float64 to cancel."""
        self.steps[tensor - 1] = ReferenceStep((earlier,), lambda v: v, None)
        self.samples[tensor] = self.samples[earlier]


def _extract_windows(images, size, stride):
    return sliding_window_view(images, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]
