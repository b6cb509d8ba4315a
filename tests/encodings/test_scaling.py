"""A solver's "infeasible" counts only on a well-scaled model."""

import pytest
from support.models import build_dense_model
from support.oracle import build_unreduced_network

from verifier import box_property
from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.encodings.bigm import encode_network


@pytest.mark.parametrize(("offset", "expected"), [(4.0, True), (4096.0, False)])
def test_model_with_large_cancelling_terms_is_not_well_scaled(offset, expected):
    layers = [([[1], [0.5]], [offset] * 2), ([[1, -1]], [0]), ([[1]], [0])]
    query = box_property([-1], [1], ensure="y[0] <= 0.25")
    network = build_unreduced_network(build_dense_model(layers), query)
    network = bound_layers(network, Symbolic(), BoundContext())
    assert encode_network(network).is_well_scaled == expected
