"""Errors of onnxruntime's kernels for composite layers.

u is the unit roundoff of the element type, s that of its sums, and gamma(k) = exp(k s) - 1.
"""

import math
from typing import NamedTuple

from verifier.numerics.rounding import SINGLE
from verifier.numerics.runtime_errors import MAX_SUM_ROUNDOFF, SOFTMAX_ROUNDOFFS

# The roundings to the element type around a kernel: of its result, and of its stored parameters.
RESULT_ROUNDINGS = 4
# The kernel's exp is clamped at exp(-88.4) < 2^-127, and the sum that divides it is at least 1.
SOFTMAX_UNDERFLOW = 2.0**-120
# The error of a logit plus a mask of over half the type's range, relative to the mask. The logit is
# at most twice the mask, so this covers 170 float16 roundings, or a million in float32.
EXTREME_MASK_ERROR = 0.25
# The attention fusion replaces a divisor by sqrt(head size) if they agree to 1e-5.
ATTENTION_SCALE_ERROR = 1.1e-5
# The layer normalisation fusions use this epsilon, unless the model's is a float32 scalar constant.
FUSED_EPSILON = 1e-5
# The limit of each of the two terms in the relative error of a variance.
MAX_VARIANCE_RATE = 1 / 8
# Resize computes a coordinate with at most 8 float32 roundings, each relative to the axis length.
COORDINATE_ROUNDINGS = 8
# It evaluates a cubic weight by Horner's rule, with 8 roundings of terms that are below 16 |a|.
CUBIC_WEIGHT_ROUNDINGS = 128


def compute_gamma(count: float, roundoff: float) -> float:
    """Return the relative error of `count` roundings in the sums of a type with `roundoff`."""
    return math.expm1(min(count * min(roundoff, MAX_SUM_ROUNDOFF), 100))


def bound_softmax_error(length: int, roundoff: float) -> float:
    """Return the relative error of exp(z - max z) / sum, before it is rounded to its type."""
    return compute_gamma(SOFTMAX_ROUNDOFFS + length, max(roundoff, SINGLE))


class NormalisationErrors(NamedTuple):
    """For y = (x - m) r and t = m r, with the mean m and r = 1 / sqrt(variance + epsilon).

    The runtime's variance + epsilon has a relative error of at most
    `variance_rate` + `mean_square_rate` t^2. While each of these terms is at most
    MAX_VARIANCE_RATE, the error of y is at most
    `relative` |y| + `linear` (1 + |t|) + `quadratic` t^2.
    Without centring, t = 0 and only `relative` applies.
    """

    variance_rate: float
    mean_square_rate: float
    relative: float
    linear: float
    quadratic: float


def bound_normalisation_errors(
    length: int, roundoff: float, is_one_pass: bool
) -> NormalisationErrors:
    """`roundoff` is that of the intermediate values. V is the variance, and n the `length`.

    The mean has an error of e (|m| + sqrt(V)). In a sum, e = gamma(n + 1). Step k of Welford's
    update adds s |m[k]| + 2 s |x[k] - m[k - 1]| / k, of which k / n remains: e = gamma(2 n + 4).
    A second pass has the variance V + 2 e^2 (m^2 + V) at most, before its n + 8 roundings.

    E[x^2] - E[x]^2 is off by gamma(3 n + 8) (V + m^2). In Welford's update the errors of the
    running means contribute at most gamma(6 n + 24) sqrt(V) (|m| + sqrt(V)), by Cauchy-Schwarz,
    where 2 sqrt(V) |m| <= V + m^2. These kernels compute in float32 or finer.

    A relative error p <= 1 / 4 in the variance scales y by at most 1 + 0.62 p < 1.16, and
    |y| <= sqrt(n). The form x r - m r has 4 roundings of |x| + |m| <= |x - m| + 2 |m|.
    """
    mean_error = compute_gamma(2 * length + 4, roundoff) + 3 * roundoff
    mean_square_rate = 2 * mean_error**2
    variance_rate = compute_gamma(length, roundoff) + 8 * roundoff + mean_square_rate
    if is_one_pass:
        variance_rate += compute_gamma(9 * length + 36, min(roundoff, SINGLE))
        mean_square_rate += compute_gamma(3 * length + 12, min(roundoff, SINGLE))
    scale_error = 0.62 * variance_rate if variance_rate <= MAX_VARIANCE_RATE else math.inf
    return NormalisationErrors(
        variance_rate,
        mean_square_rate,
        relative=scale_error + 10 * roundoff,
        linear=1.16 * (mean_error + 8 * roundoff),
        quadratic=0.62 * mean_square_rate * math.sqrt(length),
    )
