"""The division of a problem into parts, for values beyond the range of float32."""

import numpy as np
import pytest
from support.models import build_dense_model, format_vnnlib

import verifier
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS
from verifier.search.parts import select_part
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_wide_problem(box, weight):
    model = build_dense_model([(np.full((2, len(box)), weight), [0, 1]), ([[1, -1]], [0])])
    prop = verifier.parse_vnnlib(format_vnnlib(box, 1, "(>= Y_0 0)"))
    return build_problem(bind_query(prop, model))


def test_widest_input_is_bisected_when_scores_exceed_float32():
    problem = build_wide_problem([(0, 2.0**80), (0, 2.0**90)], 2.0**100)
    _, upper = select_part(problem, 0, 2).box
    assert upper.tolist() == [2.0**80, 2.0**89]


def test_half_spaces_are_opposite_when_bounds_exceed_float32():
    problem = build_wide_problem([(-(2.0**90), 2.0**90)] * (MAX_SPLIT_INPUTS + 1), 2.0**100)
    first, second = (select_part(problem, index, 2).atoms[-1] for index in range(2))
    assert second == first.get_opposite(False)
