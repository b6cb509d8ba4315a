"""The comparison of a lowered network with onnxruntime at load."""

import numpy as np
from support.models import build_dense_model

from verifier import load_model


def test_sine_of_a_huge_argument_is_not_reported_as_misread():
    """Rounding moves the argument by many periods, so the two sines may be 2 apart."""
    weights = np.random.default_rng(0).uniform(1e10, 1e13, (50, 1))
    model = load_model(build_dense_model([(weights, np.zeros(50))], last_activation="Sin"))
    point = np.array([3.0])
    computed = model.network.evaluate(point[None])[model.outputs[0].variables.ravel(), 0]
    assert np.abs(computed - model.run(point)).max() > 1
