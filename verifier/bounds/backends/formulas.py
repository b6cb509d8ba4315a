"""The element-wise formulas of the dual bound, in float32, for every back end.

Each takes and returns lanes of problems. Numba compiles them for the CPU, and gpu/translation.py
hands the same source to Triton, so they may use only arithmetic, the constants here and the
functions imported from numerics/simd.py.
"""

from verifier.numerics.jit import inner
from verifier.numerics.simd import Lanes, absolute, if_greater, maximum, minimum, square_root

RATE_DECAY = 0.92  # of each step
SQUARE_DECAY = 0.9  # Adam's, for the mean square
_MEAN_DECAY = 0.35
_EPSILON_SQUARED = 0.03**2
_ALPHA_RATE = 0.3
_BETA_RATE = 0.24
# Full steps would overshoot a goal that is near. They shrink within this share of the first gap.
_NEAR_GOAL_SHARE = 0.1
_MIN_STEP_SHARE = 0.15


@inner
def relax_relu(
    lam: Lanes, low: Lanes, high: Lanes, is_fixed: Lanes, alpha: Lanes, beta: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return mu, the minimum of lam * relu(z) - mu z, and the line's slope and intercept.

    z lies in [`low`, `high`]. An atom's lam is 0.
    """
    above = maximum(high, 0.0)
    below = maximum(low * -1.0, 0.0)
    chord = above / maximum(above + below, 1e-30)
    lower_slope = if_greater(is_fixed, 0.0, chord, alpha)
    slope = if_greater(0.0, lam, chord, lower_slope)
    mu = slope * lam + beta
    at_ends = minimum(lam * maximum(low, 0.0) - mu * low, lam * above - mu * high)
    term = if_greater(minimum(below, above), 0.0, minimum(at_ends, 0.0), at_ends)
    return mu, term, slope, if_greater(0.0, lam, chord * below, 0.0)


@inner
def compute_alpha_gradient(lam: Lanes, z: Lanes, inverse_width: Lanes) -> Lanes:
    """Gradients are relative to the neuron's range, so no scaling changes them."""
    return if_greater(lam, 0.0, z * inverse_width, 0.0)


@inner
def compute_excess(beta: Lanes, z: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """beta's gradient. beta > 0 is the multiplier of z <= high, and beta < 0 that of z >= low."""
    nearest = minimum(maximum(z, low), high)
    return z - if_greater(beta, 0.0, high, if_greater(0.0, beta, low, nearest))


@inner
def compute_adam_step(
    gradient: Lanes, mean: Lanes, square: Lanes, inverse_correction: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the direction, and the new `mean` and `square`.

    A large epsilon gives small gradients small steps, which preserves a warm start.
    """
    mean = mean * _MEAN_DECAY + gradient * (1 - _MEAN_DECAY)
    square = square * SQUARE_DECAY + gradient * gradient * (1 - SQUARE_DECAY) + 1e-30
    return mean / square_root(square * inverse_correction + _EPSILON_SQUARED), mean, square


@inner
def move_alpha(alpha: Lanes, step: Lanes) -> Lanes:
    return minimum(maximum(alpha + step * _ALPHA_RATE, 0.0), 1.0)


@inner
def move_beta(
    beta: Lanes,
    step: Lanes,
    excess: Lanes,
    lam: Lanes,
    min_size: Lanes,
    is_fixed: Lanes,
    unsplit_share: Lanes,
) -> Lanes:
    """`step` is relative to the multipliers. beta stops at 0, and leaves it towards `excess`."""
    size = absolute(lam) + absolute(beta) + min_size
    size = if_greater(is_fixed, 0.0, size, size * unsplit_share)
    moved = beta + step * size * _BETA_RATE
    side = if_greater(absolute(beta), 0.0, beta, excess)
    return if_greater(moved * side, 0.0, moved, 0.0)


@inner
def compute_step_share(distance: Lanes, gap: Lanes) -> Lanes:
    """The share of a full step, at `distance` from the goal, where the first bound was -`gap`."""
    ratio = absolute(distance) / (gap * _NEAR_GOAL_SHARE)
    share = if_greater(0.0, ratio, 1.0, maximum(square_root(absolute(ratio)), _MIN_STEP_SHARE))
    return if_greater(1.0, ratio, share, 1.0)


@inner
def score_split(lam: Lanes, low: Lanes, high: Lanes, is_fixed: Lanes) -> Lanes:
    """What the upper line costs the bound (BaBSR's intercept), or -2 if the phase is fixed."""
    height = low * high / (low - high)
    return if_greater(is_fixed, 0.0, -2.0, maximum(lam * -1.0, lam * 1e-3) * height)
