"""Interval and affine output bounds, against onnxruntime and the enumeration oracle."""

from itertools import product

import numpy as np
import pytest
from onnx import helper
from support import gated, oracle
from support.models import ROOT, build_dense_model, build_graph_model, draw_layers

import verifier
from verifier import InputError, Settings, compute_affine_bounds, compute_bounds
from verifier.bounds import affine_forms

REAL = Settings(arithmetic="real")
FUNCTIONS = [compute_bounds, compute_affine_bounds]


def evaluate_bounds(bounds, points):
    """Return the lower and the upper bounds (points x outputs) of either type of result."""
    if isinstance(bounds, verifier.OutputBounds):
        return [np.tile(side, (len(points), 1)) for side in (bounds.lower, bounds.upper)]
    return (
        points @ bounds.lower_matrix.T + bounds.lower_offset,
        points @ bounds.upper_matrix.T + bounds.upper_offset,
    )


def assert_encloses(bounds, points, outputs):
    """Return the widths of the bounds at `points`."""
    lower, upper = evaluate_bounds(bounds, points)
    assert lower.shape == upper.shape == outputs.shape
    assert (lower <= outputs).all() and (outputs <= upper).all()
    return upper - lower


def sample_runtime(model, lower, upper):
    """Return points of the box, many of them on its faces, and onnxruntime's outputs there."""
    fractions = np.random.default_rng(0).uniform(-0.5, 1.5, (200, model.network.input_count))
    points = np.clip(lower + fractions * np.subtract(upper, lower), lower, upper)
    return points, np.array([model.run(point) for point in points])


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize(("seed", "integer"), [(0, False), (1, False), (2, False), (3, True)])
def test_real_bounds_hold_at_all_vertices_of_linear_regions(compute, seed, integer):
    case = oracle.enumerate_network(seed, integer=integer)
    bounds = compute(case.model, -1, 1, REAL)
    assert bounds.arithmetic == "real"
    assert np.isfinite(assert_encloses(bounds, case.vertices, case.outputs)).all()


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh"])
@pytest.mark.parametrize("radius", [0, 1e-3, 0.1, 3])
def test_bounds_enclose_onnxruntime_and_shrink_with_box(compute, activation, radius):
    model = verifier.load_model(
        build_dense_model(draw_layers(4, [3, 8, 8, 2]), activation, activation)
    )
    centre = np.array([0.1, -0.3, 0.7])
    bounds = compute(model, centre - radius, centre + radius)
    assert bounds.arithmetic == "float32"
    widths = assert_encloses(bounds, *sample_runtime(model, centre - radius, centre + radius))
    assert widths.max() <= 30 * radius + 1e-3


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize("name", ["sklearn_regressor", "torch_float16", "torch_float64"])
def test_bounds_enclose_exported_models(compute, name):
    model = verifier.load_model(ROOT / f"tests/fixtures/{name}.onnx")
    bounds = compute(model, 0.1, 0.13)
    assert np.isfinite(assert_encloses(bounds, *sample_runtime(model, 0.1, 0.13))).all()


def test_bounds_of_linear_network_are_exact():
    model = build_dense_model([([[1, 2], [0, 1]], [9, 9]), ([[1, -3]], [0.5])])  # x0 - x1 - 17.5
    affine = compute_affine_bounds(model, -1, 1, REAL)
    assert affine.lower_matrix.tolist() == affine.upper_matrix.tolist() == [[1, -1]]
    assert [*affine.lower_offset, *affine.upper_offset] == pytest.approx([-17.5] * 2, abs=1e-9)
    bounds = compute_bounds(model, -1, 1, REAL)
    assert [*bounds.lower, *bounds.upper] == pytest.approx([-19.5, -15.5], abs=1e-2)


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize("timeout", [None, 1e-9])
def test_bounds_include_cancellation_unless_arithmetic_is_real(compute, timeout):
    """relu(x + 2^24) - 2^24 is x over the reals, and 2 in float32."""
    model = verifier.load_model(build_dense_model([([[1]], [2.0**24]), ([[1]], [-(2.0**24)])]))
    points, outputs = sample_runtime(model, 1.1, 1.2)
    assert (outputs == 2).all()
    assert_encloses(compute(model, 1.1, 1.2, timeout=timeout), points, outputs)
    assert assert_encloses(compute(model, 1.1, 1.2, REAL, timeout), points, points).max() < 0.2


@pytest.mark.parametrize("compute", FUNCTIONS)
def test_bounds_include_cast_of_inputs(compute):
    model = verifier.load_model(
        build_graph_model([helper.make_node("Relu", ["x"], ["y"])], {"x": [2]})
    )
    for lower, upper in ((0.1, 0.1), (0.7, 1.1), (1e-50, 1e-44)):
        assert_encloses(compute(model, lower, upper), *sample_runtime(model, lower, upper))


@pytest.mark.parametrize("compute", FUNCTIONS)
def test_output_that_copies_input_does_not_constrain_box(compute):
    nodes = [helper.make_node("Identity", ["x"], ["y"]), helper.make_node("Add", ["x", "x"], ["s"])]
    nodes += [helper.make_node("Tanh", ["s"], ["t"]), helper.make_node("Tanh", ["t"], ["z"])]
    model = verifier.load_model(build_graph_model(nodes, {"x": [1]}, ("y", "z")))
    assert_encloses(compute(model, -1, 1), *sample_runtime(model, -1, 1))


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh"])
@pytest.mark.parametrize("radius", [0, 1])
def test_timeout_returns_finite_enclosure(compute, activation, radius):
    model = verifier.load_model(
        build_dense_model(draw_layers(5, [2, 8, 8, 2]), activation, activation)
    )
    bounds = compute(model, -radius, radius, timeout=1e-9)
    assert np.isfinite(assert_encloses(bounds, *sample_runtime(model, -radius, radius))).all()


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize("timeout", [None, 1e-9])
def test_possible_overflow_gives_infinite_bounds(compute, timeout):
    model = build_dense_model([([[1e20]], [0]), ([[1e-20]], [0])])
    lower, upper = evaluate_bounds(compute(model, 0, 1e20, timeout=timeout), np.ones((1, 1)))
    assert (lower, upper) == (-np.inf, np.inf)


def test_affine_bounds_do_not_depend_on_batch_size(monkeypatch):
    model = build_dense_model(draw_layers(6, [3, 8, 5]))
    expected = compute_affine_bounds(model, -1, 1)
    monkeypatch.setattr(affine_forms, "_MAX_BATCH_VALUES", 1)
    actual = compute_affine_bounds(model, -1, 1)
    points = np.array(list(product([-1, 1], repeat=3)))
    np.testing.assert_allclose(evaluate_bounds(actual, points), evaluate_bounds(expected, points))


def test_gated_network_has_interval_bounds_only():
    model = verifier.load_model(gated.enumerate_gated_network(gated.apply_skipping, 2).model)
    widths = assert_encloses(compute_bounds(model, -1, 1), *sample_runtime(model, -1, 1))
    assert np.isfinite(widths).all()
    with pytest.raises(InputError, match="has gates"):
        compute_affine_bounds(model, -1, 1)


@pytest.mark.parametrize("compute", FUNCTIONS)
def test_label_output_is_refused(compute):
    with pytest.raises(InputError, match="cannot be bounded, because of an ArgMax"):
        compute(ROOT / "tests/fixtures/sb3_dqn.onnx", 0, 1)


@pytest.mark.parametrize("compute", FUNCTIONS)
def test_unsupported_output_is_refused(compute):
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Asinh", ["x"], ["z"])]
    with pytest.raises(InputError, match=r"cannot be bounded, because of .*Asinh"):
        compute(build_graph_model(nodes, {"x": [1, 2]}, ("y", "z")), 0, 1)


@pytest.mark.parametrize("compute", FUNCTIONS)
def test_box_beyond_input_type_gives_infinite_bounds(compute):
    model = build_dense_model([([[1]], [0])], last_activation="Tanh")
    lower, upper = evaluate_bounds(compute(model, -1e300, 1e300), np.ones((1, 1)))
    assert (lower, upper) == (-np.inf, np.inf)


@pytest.mark.parametrize("compute", FUNCTIONS)
@pytest.mark.parametrize(
    ("lower", "upper", "message"),
    [
        ([0, 0, 0], 1, "has 3 numbers"),
        (np.nan, 1, "NaN"),
        ("low", 1, "not an array"),
        (0, np.inf, "finite"),
        ([0, 2], 1, "input 1"),
    ],
)
def test_invalid_box_is_refused(compute, lower, upper, message):
    with pytest.raises(InputError, match=message):
        compute(build_dense_model([([[1, 1]], [0])]), lower, upper)
