"""Nonlinear ONNX operators, and the forms that exporters decompose them into, with references."""

from functools import partial

import numpy as np
from scipy.special import erf, expit, log_softmax, logsumexp, softmax

from fuzzing.graphs import round_to_type
from fuzzing.sampling import choose_item

_SELU_ALPHA, _SELU_GAMMA = np.float32([1.67326319217681884765625, 1.05070102214813232421875])
_GELU_SCALE, _GELU_CUBIC = np.sqrt(2 / np.pi), 0.044715


def _compute_elu(z, alpha=1.0):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


def _compute_gelu(z, approximate="none"):
    if approximate == "tanh":
        return z * expit(2 * _GELU_SCALE * (z + _GELU_CUBIC * z**3))
    return z * (1 + erf(z / np.sqrt(2))) / 2


UNARY_FUNCTIONS = {
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Celu": lambda z, alpha: _compute_elu(z / alpha) * alpha,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Elu": _compute_elu,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gelu": _compute_gelu,
    "HardSigmoid": lambda z, alpha, beta: np.clip(alpha * z + beta, 0, 1),
    "HardSwish": lambda z: z * np.clip(z / 6 + 0.5, 0, 1),
    "Log": np.log,
    "LogSoftmax": log_softmax,
    "Mish": lambda z: z * np.tanh(np.logaddexp(0, z)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Selu": lambda z: float(_SELU_GAMMA) * _compute_elu(z, float(_SELU_ALPHA)),
    "Sigmoid": expit,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softmax": softmax,
    "Softplus": partial(np.logaddexp, 0),
    "Softsign": lambda z: z / (1 + np.abs(z)),
    "Sqrt": np.sqrt,
    "Swish": lambda z, alpha: z * expit(alpha * z),
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_MIN_OPSETS = {"Mish": 18, "Gelu": 20, "Swish": 24}
_REDUCTIONS = {
    "ReduceL1": partial(np.linalg.norm, ord=1),
    "ReduceLogSum": lambda v, **options: np.log(np.sum(v, **options)),
    "ReduceL2": np.linalg.norm,
    "ReduceLogSumExp": logsumexp,
    "ReduceMax": np.max,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda v, **options: np.sum(v * v, **options),
}


def add_unary(graph, operator, x, **attributes):
    compute = partial(UNARY_FUNCTIONS[operator], **attributes)
    return graph.add_node(operator, (x,), compute, **attributes)


def add_power(graph, x, exponent):
    exponent = round_to_type(exponent, graph.dtypes[x])
    return graph.add_node("Pow", (x,), lambda v: v**exponent, constants=[exponent])


def add_reduction(graph, operator, x):
    """Reduce the last axis, and keep it."""
    compute = partial(_REDUCTIONS[operator], axis=-1, keepdims=True)
    if graph.opset >= 18 or operator == "ReduceSum":
        return graph.add_node(operator, (x,), compute, constants=[[-1]])
    return graph.add_node(operator, (x,), compute, axes=[-1])


def add_transpose(graph, x):
    """Swap the last two axes."""
    *leading, rows, columns = range(graph.samples[x].ndim)
    permutation = [*leading, columns, rows]
    return graph.add_node("Transpose", (x,), lambda v: v.swapaxes(-1, -2), perm=permutation)


def add_activation(graph, rng, x):
    """Add a function that is defined everywhere, as one operator or decomposed."""
    if rng.random() < 0.45:
        return choose_item(rng, _DECOMPOSITIONS)(graph, rng, x)
    alpha = float(np.float32(choose_item(rng, (1.0, 0.3, 2.5))))
    choices = {
        "Celu": {"alpha": alpha},
        "Elu": {"alpha": alpha},
        "Gelu": {"approximate": choose_item(rng, ("none", "tanh"))},
        "HardSigmoid": {"alpha": float(np.float32(alpha / 6)), "beta": 0.5},
        "Swish": {"alpha": alpha},
    }
    plain = (
        "Atan Ceil Cos Cosh Erf Floor HardSwish Mish Selu Sigmoid Sin Sinh Softplus Softsign Tanh"
    )
    operators = [*choices, "Gelu", *plain.split()]
    operator = choose_item(rng, [o for o in operators if _MIN_OPSETS.get(o, 0) <= graph.opset])
    return add_unary(graph, operator, x, **choices.get(operator, {}))


def _multiply_by_half_gate(graph, rng, x, gate):
    """x (1 + gate) / 2, in one of the three orders that exporters write."""
    gate = graph.apply_constant("Add", gate, 1)
    match rng.integers(3):
        case 0:
            return graph.apply_constant("Mul", graph.add_product(x, gate), 0.5)
        case 1:
            return graph.add_product(graph.apply_constant("Mul", x, 0.5), gate)
    return graph.add_product(x, graph.apply_constant("Mul", gate, 0.5))


def _add_erf_gelu(graph, rng, x):
    operator, constant = choose_item(rng, (("Div", 2**0.5), ("Mul", 0.5**0.5), ("Div", 1.41)))
    gate = add_unary(graph, "Erf", graph.apply_constant(operator, x, constant))
    return _multiply_by_half_gate(graph, rng, x, gate)


def _add_tanh_gelu(graph, rng, x):
    is_power = rng.random() < 0.5
    cube = add_power(graph, x, 3) if is_power else graph.add_product(x, graph.add_product(x, x))
    inner = graph.add_sum(x, graph.apply_constant("Mul", cube, _GELU_CUBIC))
    gate = add_unary(graph, "Tanh", graph.apply_constant("Mul", inner, _GELU_SCALE))
    return _multiply_by_half_gate(graph, rng, x, gate)


def _add_silu(graph, rng, x):
    scale = choose_item(rng, (None, None, 1.702, -0.7))
    gate = add_unary(graph, "Sigmoid", graph.apply_constant("Mul", x, scale) if scale else x)
    return graph.add_product(*rng.permutation([x, gate]).tolist())


def _add_mish(graph, rng, x):
    return graph.add_product(x, add_unary(graph, "Tanh", add_unary(graph, "Softplus", x)))


def _add_hard_swish(graph, rng, x):
    if rng.random() < 0.5:
        gate = add_unary(graph, "HardSigmoid", x, alpha=float(np.float32(1 / 6)), beta=0.5)
        return graph.add_product(x, gate)
    gate = graph.add_clip(graph.apply_constant("Add", x, 3), 0, 6)
    return graph.apply_constant("Div", graph.add_product(x, gate), 6)


def _add_softsign(graph, rng, x):
    return graph.add_binary("Div", x, graph.apply_constant("Add", graph.add_abs(x), 1))


def _add_exponential_form(graph, rng, x):
    """Softplus or Sigmoid, written with an Exp that may overflow."""
    total = graph.apply_constant("Add", add_unary(graph, "Exp", add_unary(graph, "Neg", x)), 1)
    return add_unary(graph, choose_item(rng, ("Log", "Reciprocal")), total)


_DECOMPOSITIONS = (
    _add_erf_gelu,
    _add_erf_gelu,
    _add_tanh_gelu,
    _add_tanh_gelu,
    _add_silu,
    _add_silu,
    _add_mish,
    _add_hard_swish,
    _add_softsign,
    _add_exponential_form,
)
