"""The checker's own table of functions, so that an error in the search's is not repeated."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats


class Curve(NamedTuple):
    """A function whose derivative is monotonic between its `inflections`."""

    evaluate: Callable[[Floats], Floats]  # NaN or infinite outside its domain
    differentiate: Callable[[Floats], Floats]
    inflections: tuple[float, ...] = ()
    poles: tuple[float, ...] = ()
    is_periodic: bool = False  # if so, the inflections and the poles repeat at multiples of pi
    minimum: float = -np.inf
    maximum: float = np.inf
    tolerance: float = 0.0  # the entry stands for any function within this distance of it


def _evaluate_logistic(z: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(z / 2))


def _evaluate_erf(z: Floats) -> Floats:
    from scipy.special import erf  # slow to import, and seldom needed

    return np.asarray(erf(z))


def _evaluate_normal_cdf(z: Floats) -> Floats:
    from scipy.special import ndtr

    return np.asarray(ndtr(z))


def _evaluate_cubic(z: Floats) -> Floats:
    return np.asarray(np.sqrt(2 / np.pi) * z * (1 + 0.044715 * z**2))


def _differentiate_gelu_tanh(z: Floats) -> Floats:
    z = z.clip(-15, 15)  # beyond this, the slope is within 1e-100 of 0 or 1
    cubic = _evaluate_cubic(z)
    cubic_slope = np.sqrt(2 / np.pi) * (1 + 0.134145 * z**2)
    return np.asarray((1 + np.tanh(cubic) + z * cubic_slope / np.cosh(cubic) ** 2) / 2)


def _differentiate_mish(z: Floats) -> Floats:
    softplus = np.logaddexp(0, z)
    return np.asarray(np.tanh(softplus) + z * _evaluate_logistic(z) / np.cosh(softplus) ** 2)


CURVES = {
    "Sigmoid": Curve(
        _evaluate_logistic, lambda z: 0.25 / np.cosh(z / 2) ** 2, (0,), minimum=0, maximum=1
    ),
    "Tanh": Curve(np.tanh, lambda z: 1 / np.cosh(z) ** 2, (0,), minimum=-1, maximum=1),
    "Softplus": Curve(lambda z: np.logaddexp(0, z), _evaluate_logistic, minimum=0),
    "Square": Curve(np.square, lambda z: 2 * z, minimum=0),
    "Sqrt": Curve(np.sqrt, lambda z: 0.5 * np.abs(z) ** -0.5, minimum=0),
    "Rsqrt": Curve(lambda z: z**-0.5, lambda z: -0.5 * z**-1.5, minimum=0),
    "Reciprocal": Curve(np.reciprocal, lambda z: -(z**-2.0), poles=(0,)),
    "Exp": Curve(np.exp, np.exp, minimum=0),
    "Log": Curve(np.log, np.reciprocal),
    "Erf": Curve(
        _evaluate_erf, lambda z: 2 * np.exp(-(z**2)) / np.sqrt(np.pi), (0,), minimum=-1, maximum=1
    ),
    "Sin": Curve(np.sin, np.cos, (0,), is_periodic=True, minimum=-1, maximum=1),
    "Cos": Curve(
        np.cos, lambda z: -np.sin(z), (np.pi / 2,), is_periodic=True, minimum=-1, maximum=1
    ),
    "Tan": Curve(np.tan, lambda z: 1 + np.tan(z) ** 2, (0,), (np.pi / 2,), is_periodic=True),
    "Atan": Curve(np.arctan, lambda z: 1 / (1 + z**2), (0,)),
    "Gelu": Curve(
        lambda z: z * _evaluate_normal_cdf(z),
        lambda z: _evaluate_normal_cdf(z) + z * np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi),
        (-np.sqrt(2), np.sqrt(2)),
    ),
    "GeluTanh": Curve(
        lambda z: z * np.exp(-np.logaddexp(0, -2 * _evaluate_cubic(z))),
        _differentiate_gelu_tanh,
        (-1.4185040087908285, 1.4185040087908285),
        tolerance=1e-8,  # for exports with float32 constants
    ),
    "Silu": Curve(
        lambda z: z * np.exp(-np.logaddexp(0, -z)),
        lambda z: _evaluate_logistic(z) + 0.25 * z / np.cosh(z / 2) ** 2,
        (-2.3993572805154675, 2.3993572805154675),
    ),
    "Elu": Curve(
        lambda z: np.maximum(z, 0) + np.expm1(np.minimum(z, 0)),
        lambda z: np.exp(np.minimum(z, 0)),
        minimum=-1,
    ),
    "Mish": Curve(
        lambda z: z * np.tanh(np.logaddexp(0, z)),
        _differentiate_mish,
        (-2.2563763963607935, 1.4905711794854284),
    ),
    "Softsign": Curve(
        lambda z: z / (1 + np.abs(z)), lambda z: (1 + np.abs(z)) ** -2, (0,), minimum=-1, maximum=1
    ),
    "Floor": Curve(np.floor, np.zeros_like),  # curves.py treats its jumps
}
