"""Ties and rounding errors never cause a false `unsat`."""

import itertools

import numpy as np
import pytest
from onnx import helper
from support.models import build_dense_model, build_graph_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier import Settings

RELU = build_dense_model([([[1]], [0]), ([[1]], [0])])
SETTINGS = {
    "default": Settings(),
    "no attack": Settings(attack=False),
    "highs": Settings(strategy="milp", attack=False),
    "scip": Settings(strategy="milp", solver="scip", attack=False),
}
parametrise_engines = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def verify_assertions(model, box, *assertions, settings=None, outputs=1):
    return verifier.verify(
        model, verifier.parse_vnnlib(format_vnnlib(box, outputs, *assertions)), 10, settings
    )


@parametrise_engines
@pytest.mark.parametrize(
    ("assertion", "expected"),
    [
        ("(<= Y_0 0)", "sat"),
        ("(< Y_0 0)", "unsat"),
        ("(>= Y_0 1)", "sat"),
        ("(> Y_0 1)", "unsat"),
        ("(< Y_0 X_0)", "unsat"),
        ("(= Y_0 0.5)", "sat"),
    ],
)
def test_ties_respect_strictness(settings, assertion, expected):
    assert verify_assertions(RELU, [(-1, 1)], assertion, settings=settings).verdict == expected


@parametrise_engines
def test_clipped_output_never_exceeds_its_limits(settings):
    layers = draw_layers(0, (8, 64, 64, 1))
    model = build_dense_model(layers)
    model.graph.node[-1].CopyFrom(helper.make_node("Clip", ["z2", "low", "high"], ["y"]))
    model.graph.initializer.extend(
        build_graph_model([], {}, constants={"low": -0.3, "high": 0.5}).graph.initializer
    )
    box = [(-1, 1)] * 8
    low = float(np.float32(-0.3))
    assert (
        verify_assertions(model, box, f"(or (> Y_0 0.5) (< Y_0 {low}))", settings=settings).verdict
        == "unsat"
    )
    assert verify_assertions(model, box, "(>= Y_0 0.5)", settings=settings).verdict == "sat"


@parametrise_engines
def test_threshold_reached_only_by_rounding_is_sat(settings):
    """0.1 * min(x, 3) rounds up to a float32 that the real product never reaches."""
    nodes = [
        helper.make_node("Min", ["x", "top"], ["v"]),
        helper.make_node("Mul", ["v", "w"], ["y"]),
    ]
    model = build_graph_model(nodes, {"x": [1]}, constants={"top": 3.0, "w": 0.1})
    rounded = float(np.float32(0.1) * np.float32(3))
    assert rounded > float(np.float32(0.1)) * 3
    for assertion in (f"(>= Y_0 {rounded})", f"(> Y_0 {rounded - 1e-9})"):
        assert verify_assertions(model, [(0, 5)], assertion, settings=settings).verdict == "sat"
    assert (
        verify_assertions(model, [(0, 5)], f"(> Y_0 {rounded})", settings=settings).verdict
        == "unsat"
    )


def test_tanh_is_not_assumed_to_be_at_most_one():
    """onnxruntime's Tanh can round to a value above 1."""
    model = build_graph_model([helper.make_node("Tanh", ["x"], ["y"])], {"x": [1]})
    assert verify_assertions(model, [(0, 5)], "(> Y_0 1)").verdict == "unsat"
    assert verify_assertions(model, [(0, 30)], "(> Y_0 1)").verdict in ("sat", "unknown")


@parametrise_engines
def test_unresolved_tie_is_unknown(settings):
    enumeration = enumerate_network(0)
    maximum = enumeration.outputs[:, 0].max()
    result = verifier.verify(
        enumeration.model, enumeration.build_query(f"(> Y_0 {maximum + 1e-9})"), 10, settings
    )
    assert result.verdict in ("unknown", "sat")  # float32 may round past the threshold
    assert result.verdict == "sat" or "within the worst case" in result.reason


@parametrise_engines
def test_narrow_spike_on_a_flat_tie_is_found(settings):
    hidden = [[1, 0], [-1, 0], [0, 1], [0, -1]], [-0.25, 0.25, 0.5, -0.5]
    model = build_dense_model([hidden, ([[-1] * 4], [1e-4]), ([[1], [2]], [0, 0])])
    assert (
        verify_assertions(model, [(-1, 1)] * 2, "(> Y_1 Y_0)", settings=settings, outputs=2).verdict
        == "sat"
    )


@parametrise_engines
def test_absorption_of_the_input_is_modelled(settings):
    model = build_dense_model([([[1]], [2**26]), ([[1]], [-(2**26)])])
    assert (
        verify_assertions(model, [(0.4, 0.6)], "(<= Y_0 0.1)", settings=settings).verdict == "sat"
    )
    result = verify_assertions(model, [(0.4, 0.6)], "(>= Y_0 0.9)", settings=settings)
    assert result.verdict == "unknown"
    assert "rounding" in result.reason


@parametrise_engines
def test_rounding_in_a_narrow_region_is_modelled(settings):
    """y = x1 over the reals. Near x0 = 1, float32 gives 0."""
    first = [[1, 0], [0, 1]], [-0.99999, 0]
    model = build_dense_model([first, ([[2**44, 1], [2**44, 0]], [0, 0]), ([[1, -1]], [0])])
    assert verifier.load_model(model).run(np.array([1, 0.5])) == 0
    assert (
        verify_assertions(model, [(0, 1), (0.4, 0.6)], "(<= Y_0 0.1)", settings=settings).verdict
        != "unsat"
    )


@parametrise_engines
def test_fixed_input_is_reported_as_written(settings):
    result = verify_assertions(
        RELU, [(0.1, 0.1)], "(> Y_0 0.1)", settings=settings
    )  # float32 rounds it up
    assert result.counterexample.inputs == (0.1,)
    assert result.counterexample.outputs == (float(np.float32(0.1)),)


@parametrise_engines
def test_counterexamples_satisfy_input_equalities_exactly(settings):
    model = build_dense_model([([[1, -1]], [0]), ([[1]], [0])])
    result = verify_assertions(
        model, [(0, 1)] * 2, "(= (+ X_0 X_1) 0.3)", "(>= Y_0 0.1)", settings=settings
    )
    assert sum(result.counterexample.inputs) == 0.3


def test_empty_box_is_unsat_with_a_warning():
    result = verify_assertions(RELU, [(1.5, 0.5)], "(>= Y_0 0)")
    assert result.verdict == "unsat"
    assert "no input" in result.warnings[0]


@parametrise_engines
def test_verdict_is_independent_of_disjunct_order(settings):
    for order in itertools.permutations(
        ["(>= Y_0 2)", "(>= Y_0 0.9)", "(and (<= X_0 0) (>= Y_0 0.1))"]
    ):
        assert (
            verify_assertions(RELU, [(-1, 1)], f"(or {' '.join(order)})", settings=settings).verdict
            == "sat"
        )


@parametrise_engines
def test_verdict_is_independent_of_weight_scaling(settings):
    enumeration = enumerate_network(2)
    rng = np.random.default_rng(0)
    layers = list(enumeration.layers)
    for k in range(len(layers) - 1):
        scales = 2.0 ** rng.integers(-24, 24, len(layers[k][1]))
        layers[k] = layers[k][0] * scales[:, None], layers[k][1] * scales
        layers[k + 1] = layers[k + 1][0] / scales, layers[k + 1][1]
    for offset, expected in ((-1e-3, "sat"), (1e-3, "unsat")):
        query = enumeration.build_query(f"(>= Y_0 {enumeration.outputs[:, 0].max() + offset})")
        assert verifier.verify(build_dense_model(layers), query, 10, settings).verdict == expected
