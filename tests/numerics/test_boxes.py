"""Bisection of boxes."""

import numpy as np
import pytest

from verifier.numerics.boxes import bisect_box


@pytest.mark.parametrize(
    ("lower", "upper", "midpoint"), [(-1, 3, 1), (1e308, 1.5e308, 1.25e308), (5e-324,) * 3]
)
def test_halves_meet_at_midpoint(lower, upper, midpoint):
    box = np.array([[0.0, lower], [1.0, upper]])
    lower_half, upper_half = bisect_box(box, 1)
    assert lower_half.tolist() == [[0, lower], [1, midpoint]]
    assert upper_half.tolist() == [[0, midpoint], [1, upper]]
    assert box.tolist() == [[0, lower], [1, upper]]
