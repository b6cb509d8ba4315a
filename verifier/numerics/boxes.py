"""Operations on boxes. A box is a 2 x n array: its lower bounds, then its upper bounds."""

from verifier.arrays import Floats


def bisect_box(box: Floats, axis: int) -> tuple[Floats, Floats]:
    """Return the lower and the upper half of `box` along `axis`. Both contain the midpoint."""
    lower, upper = box[:, axis]
    # Halving first cannot overflow. Clamping corrects the rounding of subnormal bounds.
    midpoint = min(max(lower / 2 + upper / 2, lower), upper)
    lower_half = box.copy()
    lower_half[1, axis] = midpoint
    upper_half = box.copy()
    upper_half[0, axis] = midpoint
    return lower_half, upper_half
