"""Networks with products of activations, against a dense sample of onnxruntime's outputs."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.models import build_graph_model, format_vnnlib

import verifier


def build_gated_unit(seed, scale):
    """sum of w * relu(A x + a) * (B x + b), where the second factors are `scale` times larger."""
    rng = np.random.default_rng(seed)
    nodes = [
        helper.make_node("Gemm", ["x", "A", "a"], ["z"]),
        helper.make_node("Relu", ["z"], ["first"]),
        helper.make_node("Gemm", ["x", "B", "b"], ["second"]),
        helper.make_node("Mul", ["first", "second"], ["products"]),
        helper.make_node("Mul", ["x", "x"], ["squares"]),
        helper.make_node("Concat", ["products", "squares"], ["terms"], axis=1),
        helper.make_node("MatMul", ["terms", "w"], ["y"]),
    ]
    constants = {
        "A": rng.normal(size=(2, 4)),
        "a": rng.normal(size=4),
        "B": scale * rng.normal(size=(2, 4)),
        "b": scale * 3 * rng.normal(size=4),
        "w": rng.normal(size=(6, 1)) / np.array([scale] * 4 + [1, 1])[:, None],
    }
    model = build_graph_model(nodes, {"x": ["batch", 2]}, constants=constants)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 301, dtype=np.float32)] * 2), axis=-1)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return model, session.run(None, {"x": grid.reshape(-1, 2)})[0]


def build_query(outputs, relative_offset):
    threshold = outputs.max() + relative_offset * np.ptp(outputs)
    return verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 1, f"(>= Y_0 {threshold})"))


@pytest.mark.parametrize(
    ("seed", "scale", "strategy"),
    [(0, 1.0, "auto"), (2, 1e-4, "auto"), (0, 1.0, "milp"), (1, 1e4, "milp"), (1, 1e4, "phases")],
)
def test_threshold_beside_the_maximum_is_decided(seed, scale, strategy, tmp_path):
    model, outputs = build_gated_unit(seed, scale)
    settings = verifier.Settings(strategy=strategy, attack=False)
    assert verifier.verify(model, build_query(outputs, -0.01), 60, settings).verdict == "sat"
    query = build_query(outputs, 0.01)
    result = verifier.verify(model, query, 60, settings, certificate=tmp_path / "proof.vcert")
    assert (result.verdict, result.warnings) == ("unsat", ())
    assert verifier.check(result.certificate, model, query).stands
    assert not verifier.check(result.certificate, model, build_query(outputs, -0.01)).stands


@pytest.mark.parametrize("seed", range(3))
def test_attack_descends_through_products(seed):
    model, outputs = build_gated_unit(seed, 1.0)
    assert verifier.verify(model, build_query(outputs, -1e-4), 60).decided_by == "attack"


@pytest.mark.parametrize("seed", range(3))
def test_output_bounds_enclose_the_runtime(seed):
    model, outputs = build_gated_unit(seed, 1.0)
    bounds = verifier.compute_bounds(model, [-1, -1], [1, 1])
    assert bounds.lower.item() <= outputs.min() <= outputs.max() <= bounds.upper.item()
    assert bounds.upper.item() - bounds.lower.item() < 3 * np.ptp(outputs)
