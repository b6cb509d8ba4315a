"""Rounding allowances for reading, rewriting and evaluating a property.

A roundoff is the unit roundoff u of the model's floating-point type.
"""

import math

# A float64 sum of n products and a constant, with each coefficient converted from a fraction, errs
# by at most (n + 2) * 2^-53 of the terms' absolute sum. The constant's magnitude is at most the
# result's plus the products' absolute sum, which doubles that. (n + 4) times this value covers it.
ATOM_ROUNDOFF = 2.0**-51
# Underflow loses at most 2^-1075 in each coefficient and product. This value is added to each
# coefficient's magnitude and to the absolute sum, and exceeds that after scaling by ATOM_ROUNDOFF.
ATOM_UNDERFLOW = 1e-300

# The limit -constant / coefficient takes two conversions and a division. Each has a relative error
# of at most 2^-53, which is less than one unit in the last place of the result.
INPUT_LIMIT_ULPS = 4

# A ball's limit is centre + sqrt(r2), for exact centre and r2. The two conversions, the root and
# two additions each err by at most one unit in the last place of |centre| + sqrt(r2).
BALL_LIMIT_ULPS = 8
# A smaller r2 is raised to this, so that its conversion has a relative error.
MIN_SQUARED_RADIUS = 1e-300
# A candidate is moved to these fractions of a ball's radius. The first leaves room for a checker
# that evaluates the ball in float32, and the last for the rounding of float16 inputs.
CANDIDATE_BALL_FRACTIONS = (1 - 2.0**-14, 1 - 2.0**-21, 1.0, 1 - 2.0**-9, 1 - 2.0**-5)

# The relative widening of an interval in the test for vacuity. It covers float64 sums of millions
# of terms, and one product of two of them.
RELAXATION_MARGIN = 1e-9

# Relative distance by which the bounding box of a polytope is widened, so that an LP solver's
# error (about 1e-7) cannot fail the dual check of a face. The constraints still apply in the box.
POLYTOPE_BOX_MARGIN = 1e-3

# A candidate is also tried on a grid of 2^-18 (3.8e-6) times its input's magnitude, which is
# coarser than a MILP solver's feasibility tolerance (1e-6). Candidates are always replayed.
CANDIDATE_GRID_BITS = 18

# weight * v + offset takes at most three roundings: of a folded weight, the product and the sum.
# Near a threshold, each errs by at most u * (|threshold| + |offset|), plus its underflow.
THRESHOLD_ROUNDINGS = 4
# That error grows with |offset|. Above this multiple of the threshold, propagation stops.
MAX_THRESHOLD_OFFSET_RATIO = 1e3
# A smaller scale may make weights underflow when it is folded into the preceding product. The
# error is then not relative, so propagation stops.
MIN_FOLDED_SCALE = 2.0**-20

# The absolute error of a probability that underflows. For float16 it is twice the spacing of the
# subnormals, 2^-24. For float32, which may flush them to 0, it is four times the minimum normal.
FLOAT16_PROBABILITY_UNDERFLOW = 2.0**-23
FLOAT32_PROBABILITY_UNDERFLOW = 2.0**-124

# Assumed bound, in roundoffs, on the runtime's exponential and division in a Softmax.
_SOFTMAX_ROUNDOFFS = 16
# Logits that differ by d give probabilities in a ratio of at least 1 + d. Their order can change
# only if d is within the errors of the two probabilities. This is twice that.
LABEL_TIE_ROUNDOFFS = 4 * _SOFTMAX_ROUNDOFFS


def bound_softmax_error(roundoff: float, class_count: int, underflow: float) -> float:
    """Return the relative error of a probability exp(z - max z) / sum that does not underflow.

    The subtraction errs by `roundoff` * |z - max z|, which becomes a relative error of the
    exponential, and |z - max z| <= -log(`underflow`). It affects the numerator and the sum, and
    is doubled for higher-order terms. The sum adds one roundoff for each class.
    """
    return roundoff * (_SOFTMAX_ROUNDOFFS + class_count - 4 * math.log(underflow))
