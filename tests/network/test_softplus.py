"""Verdicts and certificates for Softplus, against a dense grid."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.models import build_dense_model, draw_layers, format_vnnlib

from verifier import Settings, box_property, check, load_model, parse_vnnlib, verify
from verifier.checker.curve_table import CURVES
from verifier.checker.curves import _bound_band


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("radius", [1, 40])
def test_verdicts_and_certificate_agree_with_a_dense_grid(seed, radius, tmp_path):
    layers = draw_layers(seed, (2, 5, 4, 1))
    axis = np.linspace(-radius, radius, 401)
    values = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    for weights, bias in layers[:-1]:
        values = np.logaddexp(0, values @ weights.T + bias)
    outputs = values @ layers[-1][0].T + layers[-1][1]
    margin = 0.01 * np.ptp(outputs)
    model = build_dense_model(layers, "Softplus")
    above, below = (
        parse_vnnlib(format_vnnlib([(-radius, radius)] * 2, 1, f"(>= Y_0 {outputs.max() + shift})"))
        for shift in (margin, -margin)
    )
    proof = verify(model, above, 60, certificate=tmp_path / "proof")
    assert (proof.verdict, proof.arithmetic, proof.warnings) == ("unsat", "float32", ())
    assert check(tmp_path / "proof", model, above).stands
    assert verify(model, below, 60).verdict == "sat"
    assert verify(model, below, 60, Settings(attack=False)).verdict == "sat"


def test_checker_bounds_the_distance_from_any_piecewise_linear_function():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lower, upper = np.sort(rng.normal(0, 8, 2))
        knots = rng.uniform(lower, upper, rng.integers(3))
        changes = rng.normal(0, 0.3, len(knots))
        bias, slope = rng.uniform(-0.2, 1.2, 2)
        z = np.r_[np.linspace(lower, upper, 5000), knots]
        line = bias + slope * z + np.maximum(z[:, None] - knots, 0) @ changes
        expected = np.abs(line - np.logaddexp(0, z)).max()
        rows = np.array([[lower], [upper], [bias], [slope]])
        (actual,) = _bound_band(
            CURVES["Softplus"], *rows, np.zeros(len(knots), int), knots, changes
        )
        assert expected <= actual <= expected + 1e-4


@pytest.mark.parametrize(
    ("element_type", "argument"), [(TensorProto.FLOAT16, 89), (TensorProto.DOUBLE, 710)]
)
def test_overflow_inside_the_runtime_is_not_proved_safe(element_type, argument):
    graph = onnx.parser.parse_graph("g (float[1] x) => (float[1] y) { y = Softplus (x) }")
    for info in (*graph.input, *graph.output):
        info.type.tensor_type.elem_type = element_type
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    model = load_model(proto)
    assert model.run(np.array([argument])) == np.inf
    for upper, expected in (argument, ("sat", "unknown")), (10, ("unsat",)):
        query = box_property([0], [upper], ensure="y[0] <= 1000")
        assert verify(model, query, 20, Settings(attack=False)).verdict in expected
