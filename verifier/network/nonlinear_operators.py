"""The table of nonlinear operators: functions of one variable, and the product of two.

An entry gives the function and its derivative, from which smooth_bounds.py derives intervals and
envelopes. The certificate checker has its own table, in checker/curves.py.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numba import extending

from verifier.arrays import Array, Floats, Mask
from verifier.numerics.jit import inner, kernel, subroutine
from verifier.numerics.rounding import DOUBLE, HALF, SINGLE
from verifier.numerics.runtime_errors import ACTIVATION_ROUNDOFFS, MAX_SUM_ROUNDOFF

# Kinds of variable. Plain integers, because compiled kernels read them. Their order has no meaning.
LINEAR, RELU, SIGMOID, TANH = range(4)
STEP, SELECT = 4, 5  # gates, which graph.py describes
SOFTPLUS = 6
PRODUCT = 7  # v is the product of the variables in the row's first and last entries
SQUARE, SQRT, RSQRT, RECIPROCAL, EXP, LOG, ERF, SIN, COS, TAN, ATAN = range(8, 19)
GELU, GELU_TANH, SILU, ELU, MISH, SOFTSIGN, FLOOR = range(19, 26)

type ScalarFunction = Callable[[float], tuple[float, float]]  # from z to f(z) and f'(z)


class ActivationError(NamedTuple):
    """onnxruntime computes f(z + d) + e, where u is the unit roundoff of the element type and

    |d| <= `argument_roundoffs` u |z|,    |e| <= `absolute_roundoffs` max(u, 2^-24).

    An unbounded function has a relative error, which d expresses as an error of its argument.
    """

    absolute_roundoffs: float = 0.0
    argument_roundoffs: float = 0.0
    # Pairs of a unit roundoff and the |z| from which that type's kernel may overflow.
    max_arguments: tuple[tuple[float, float], ...] = ()

    def bound_absolute_error(self, roundoff: Floats | float) -> Floats:
        return np.asarray(self.absolute_roundoffs * np.maximum(roundoff, SINGLE))


@dataclass(frozen=True, kw_only=True)
class NonlinearOperator:
    """A function of one variable. Outside its domain, `evaluate` returns NaN or an infinity.

    Between neighbouring `inflections`, the derivative must be monotonic.
    """

    name: str
    evaluate: ScalarFunction  # Numba compiles it
    inflections: tuple[float, ...] = ()  # in ascending order
    pole: float = math.nan  # where it is unbounded, inside its domain
    period: float = 0.0  # if not 0, the one inflection and the pole repeat at this distance
    value_range: tuple[float, float] = (-math.inf, math.inf)
    slope_range: tuple[float, float] = (-math.inf, math.inf)
    # Of the ONNX operator `name`. None if no such operator is lowered to this entry alone.
    runtime_error: ActivationError | None = None


def _evaluate_sigmoid(z: float) -> tuple[float, float]:
    value = 1 / (1 + math.exp(-z))
    return value, value * (1 - value)


def _evaluate_tanh(z: float) -> tuple[float, float]:
    value = 2 / (1 + math.exp(-2 * z)) - 1
    return value, 1 - value * value


def _evaluate_softplus(z: float) -> tuple[float, float]:
    return max(z, 0.0) + math.log1p(math.exp(-abs(z))), 1 / (1 + math.exp(-z))


def _evaluate_gelu(z: float) -> tuple[float, float]:
    probability = math.erfc(-z / math.sqrt(2)) / 2
    return z * probability, probability + z * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _evaluate_gelu_tanh(z: float) -> tuple[float, float]:
    """z (1 + tanh(c (z + 0.044715 z^3))) / 2, with c = sqrt(2 / pi)."""
    x = min(max(z, -30.0), 30.0)  # beyond this, the gate is 0 or 1 in float64
    scale = 2 * math.sqrt(2 / math.pi)
    gate = 1 / (1 + math.exp(-scale * (x + 0.044715 * x * x * x)))
    return z * gate, gate + x * gate * (1 - gate) * scale * (1 + 3 * 0.044715 * x * x)


def _evaluate_silu(z: float) -> tuple[float, float]:
    gate = 1 / (1 + math.exp(-z))
    return z * gate, gate + z * gate * (1 - gate)


def _evaluate_mish(z: float) -> tuple[float, float]:
    """z tanh(softplus(z)) = z n / (n + 2), with n = e^z (e^z + 2)."""
    power = math.exp(min(z, 50.0))
    n = power * (power + 2)
    gate = n / (n + 2)
    return z * gate, gate + min(z, 50.0) * 4 * power * (power + 1) / ((n + 2) * (n + 2))


_BOUNDED_ERROR = ActivationError(absolute_roundoffs=ACTIVATION_ROUNDOFFS)
_NON_NEGATIVE = 0.0, math.inf

OPERATORS: dict[int, NonlinearOperator] = {
    RELU: NonlinearOperator(
        name="Relu",
        evaluate=lambda z: (0.0, 0.0) if z <= 0 else (z, 1.0),
        value_range=_NON_NEGATIVE,
        slope_range=(0.0, 1.0),
        runtime_error=ActivationError(),
    ),
    SIGMOID: NonlinearOperator(
        name="Sigmoid",
        evaluate=_evaluate_sigmoid,
        inflections=(0.0,),
        value_range=(0.0, 1.0),
        slope_range=(0.0, 0.25),
        runtime_error=_BOUNDED_ERROR,
    ),
    TANH: NonlinearOperator(
        name="Tanh",
        evaluate=_evaluate_tanh,
        inflections=(0.0,),
        value_range=(-1.0, 1.0),
        slope_range=(0.0, 1.0),
        runtime_error=_BOUNDED_ERROR,
    ),
    SOFTPLUS: NonlinearOperator(
        name="Softplus",
        evaluate=_evaluate_softplus,
        value_range=_NON_NEGATIVE,
        slope_range=(0.0, 1.0),
        # The float32 kernel is max(z, 0) + log1p(exp(-|z|)). The logarithm is at most log 2, so its
        # error is absolute, and the sum adds u z. Under opset 18, float16 and float64 use
        # log(exp(z) + 1), with up to 2 u z from the logarithm. As f' >= 1/2 for z > 0, an error of
        # 2 u z is an argument error of 4 u z, which is doubled here. That exp overflows above 709
        # in float64, and in float16 above 88, or above 11 where the processor adds in float16.
        runtime_error=ActivationError(
            absolute_roundoffs=ACTIVATION_ROUNDOFFS,
            argument_roundoffs=8,
            max_arguments=((DOUBLE, 709), (HALF, 88 if MAX_SUM_ROUNDOFF == SINGLE else 11)),
        ),
    ),
    SQUARE: NonlinearOperator(
        name="Square", evaluate=lambda z: (z * z, 2 * z), value_range=_NON_NEGATIVE
    ),
    SQRT: NonlinearOperator(
        name="Sqrt",
        evaluate=lambda z: (math.sqrt(z), 0.5 / math.sqrt(abs(z))),
        value_range=_NON_NEGATIVE,
    ),
    RSQRT: NonlinearOperator(
        name="Rsqrt",
        evaluate=lambda z: (1 / math.sqrt(z), -0.5 / (z * math.sqrt(z))),
        value_range=_NON_NEGATIVE,
    ),
    RECIPROCAL: NonlinearOperator(
        name="Reciprocal", evaluate=lambda z: (1 / z, -1 / (z * z)), pole=0.0
    ),
    EXP: NonlinearOperator(
        name="Exp", evaluate=lambda z: (math.exp(z), math.exp(z)), value_range=_NON_NEGATIVE
    ),
    LOG: NonlinearOperator(name="Log", evaluate=lambda z: (math.log(z), 1 / z)),
    ERF: NonlinearOperator(
        name="Erf",
        evaluate=lambda z: (math.erf(z), 2 / math.sqrt(math.pi) * math.exp(-z * z)),
        inflections=(0.0,),
        value_range=(-1.0, 1.0),
        slope_range=(0.0, 1.13),
    ),
    SIN: NonlinearOperator(
        name="Sin",
        evaluate=lambda z: (math.sin(z), math.cos(z)),
        inflections=(0.0,),
        period=math.pi,
        value_range=(-1.0, 1.0),
        slope_range=(-1.0, 1.0),
    ),
    COS: NonlinearOperator(
        name="Cos",
        evaluate=lambda z: (math.cos(z), -math.sin(z)),
        inflections=(math.pi / 2,),
        period=math.pi,
        value_range=(-1.0, 1.0),
        slope_range=(-1.0, 1.0),
    ),
    TAN: NonlinearOperator(
        name="Tan",
        evaluate=lambda z: (math.tan(z), 1 / math.cos(z) ** 2),
        inflections=(0.0,),
        pole=math.pi / 2,
        period=math.pi,
    ),
    ATAN: NonlinearOperator(
        name="Atan",
        evaluate=lambda z: (math.atan(z), 1 / (1 + z * z)),
        inflections=(0.0,),
        slope_range=(0.0, 1.0),
    ),
    GELU: NonlinearOperator(
        name="Gelu",
        evaluate=_evaluate_gelu,
        inflections=(-math.sqrt(2), math.sqrt(2)),
        slope_range=(-0.13, 1.13),
    ),
    GELU_TANH: NonlinearOperator(
        name="GeluTanh",
        evaluate=_evaluate_gelu_tanh,
        inflections=(-1.4185040087908285, 1.4185040087908285),
        slope_range=(-0.13, 1.13),
    ),
    SILU: NonlinearOperator(
        name="Silu",
        evaluate=_evaluate_silu,
        inflections=(-2.3993572805154675, 2.3993572805154675),
        slope_range=(-0.1, 1.1),
    ),
    ELU: NonlinearOperator(  # with alpha = 1
        name="Elu",
        evaluate=lambda z: (z, 1.0) if z > 0 else (math.expm1(z), math.exp(z)),
        value_range=(-1.0, math.inf),
        slope_range=(0.0, 1.0),
    ),
    MISH: NonlinearOperator(
        name="Mish",
        evaluate=_evaluate_mish,
        inflections=(-2.2563763963607935, 1.4905711794854284),
        slope_range=(-0.12, 1.09),
    ),
    SOFTSIGN: NonlinearOperator(
        name="Softsign",
        evaluate=lambda z: (z / (1 + abs(z)), 1 / (1 + abs(z)) ** 2),
        inflections=(0.0,),
        value_range=(-1.0, 1.0),
        slope_range=(0.0, 1.0),
    ),
    # The one function that jumps. smooth_bounds.py bounds it separately.
    FLOOR: NonlinearOperator(name="Floor", evaluate=lambda z: (np.floor(z), 0.0)),
}


def get_operator(kind: int) -> NonlinearOperator:
    """Raise ValueError unless `kind` is a function of one variable."""
    if kind not in OPERATORS:
        raise ValueError(f"kind {kind} is not a nonlinear operator")
    return OPERATORS[kind]


@overload
def is_smooth(kind: int) -> bool: ...
@overload
def is_smooth(kind: Array) -> Mask: ...
def is_smooth(kind: int | Array) -> bool | Mask:
    """Whether `kind`, or each of its elements, needs an envelope. An unknown kind raises."""
    if not isinstance(kind, np.ndarray):
        if kind not in (LINEAR, STEP, SELECT, PRODUCT):
            get_operator(kind)
        return kind not in (LINEAR, RELU, STEP, SELECT)
    mask: Mask = (kind != LINEAR) & (kind != RELU)
    if mask.any():
        for value in np.unique(kind[mask]).tolist():
            if not is_smooth(value):
                mask &= kind != value
    return mask


def evaluate_scalar(kind: int, z: float) -> tuple[float, float]:
    """Return f(z) and f'(z) inside a kernel. They are NaN if `kind` is not in the table."""
    raise TypeError("only compiled code can call evaluate_scalar")


@extending.overload(evaluate_scalar, jit_options={"error_model": "numpy"})  # type: ignore[untyped-decorator]
def _compile_table(kind: Any, z: Any) -> Any:
    """Chain the entries' functions. This runs only when a kernel is compiled."""

    def add_entry(entry_kind: int, function: ScalarFunction, others: Any) -> Any:
        return inner(lambda kind, z: function(z) if kind == entry_kind else others(kind, z))

    table: Any = inner(lambda kind, z: (math.nan, math.nan))
    for entry_kind, operator in reversed(OPERATORS.items()):
        table = add_entry(entry_kind, subroutine(operator.evaluate), table)

    def evaluate_entry(kind: Any, z: Any) -> Any:
        return table(np.int64(kind), np.float64(z))

    return evaluate_entry


def evaluate_operator(kind: int, z: Floats) -> tuple[Floats, Floats]:
    """Return f(z) and f'(z), in float64."""
    get_operator(kind)
    values, slopes = _evaluate_array(int(kind), np.array(z, np.float64).ravel())
    return values.reshape(np.shape(z)), slopes.reshape(np.shape(z))


@kernel
def _evaluate_array(kind: int, z: Array) -> Array:
    result = np.empty((2, len(z)))
    for i in range(len(z)):
        result[0, i], result[1, i] = evaluate_scalar(kind, z[i])
    return result
