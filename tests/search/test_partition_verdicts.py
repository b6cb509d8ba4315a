"""Partitioning a query into parts."""

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers, format_vnnlib

import verifier
from verifier import Settings


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("inputs", [3, 20])
def test_parts_cover_the_query(count, inputs):
    """The only violations are in a small region at one corner, which some part must contain."""
    hidden = np.r_[np.ones((1, inputs)), draw_layers(0, (inputs, 5))[0][0]]
    model = build_dense_model(
        [(hidden, [0.01 - inputs, 0, 0, 0, 0, 0]), ([[1, 0, 0, 0, 0, 0]], [0])]
    )
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * inputs, 1, "(>= Y_0 0.005)"))
    verdicts = [
        verifier.verify(model, query, 10, Settings(part=(k, count))).verdict for k in range(count)
    ]
    assert set(verdicts) == {"sat", "unsat"}
