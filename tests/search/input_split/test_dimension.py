"""The effective input dimension, which selects input splitting."""

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers

import verifier
from verifier.bounds.bounded_network import build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.intervals import propagate_intervals
from verifier.search.input_split.dimension import has_few_inputs
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query


@pytest.mark.parametrize(("other_radius", "expected"), [(1e-3, True), (1, False)])
def test_narrow_inputs_do_not_count_towards_the_dimension(other_radius, expected):
    radii = np.r_[1, 1, np.full(28, other_radius)]
    query = verifier.box_property(-radii, radii, ensure="y[0] <= 0")
    problem = build_problem(bind_query(query, build_dense_model(draw_layers(0, [30, 24, 24, 1]))))
    assert (
        has_few_inputs(
            propagate_intervals(build_bounded_network(problem, *problem.box), BoundContext()), 16
        )
        == expected
    )
