"""Every entry of the table against its function, and against onnxruntime."""

from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from verifier import load_model
from verifier.checker.curve_table import CURVES
from verifier.checker.curves import _bound_band
from verifier.network.enclosure import compute_enclosure
from verifier.network.graph import activate
from verifier.network.nonlinear_operators import (
    EXP,
    FLOOR,
    LINEAR,
    LOG,
    OPERATORS,
    RECIPROCAL,
    RELU,
    RSQRT,
    SELECT,
    SIGMOID,
    SIN,
    SQRT,
    STEP,
    TAN,
    TANH,
    evaluate_operator,
    get_operator,
    is_smooth,
)
from verifier.network.smooth_bounds import build_envelope, compute_interval

SMOOTH_KINDS = [kind for kind in OPERATORS if is_smooth(kind)]
DIFFERENTIABLE_KINDS = [kind for kind in SMOOTH_KINDS if kind != FLOOR]


def for_kinds(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: OPERATORS[kind].name)


def test_unknown_kind_raises():
    for function in (get_operator, is_smooth, lambda kind: activate(kind, np.zeros(1))):
        with pytest.raises(ValueError, match="kind 99 is not"):
            function(99)
    with pytest.raises(ValueError, match="kind 99 is not"):
        is_smooth(np.array([RELU, 99]))
    assert is_smooth(np.array([LINEAR, RELU, STEP, SELECT, SIGMOID])).tolist() == [0, 0, 0, 0, 1]


@for_kinds(DIFFERENTIABLE_KINDS)
def test_function_and_derivative_match_the_checker_and_finite_differences(kind):
    z = np.linspace(-40, 40, 2000)
    values, slopes = evaluate_operator(kind, z)
    is_defined = np.isfinite(values)
    z, values, slopes = z[is_defined], values[is_defined], slopes[is_defined]
    curve = CURVES[OPERATORS[kind].name]
    np.testing.assert_allclose(values, curve.evaluate(z), rtol=2e-14, atol=2e-14)
    np.testing.assert_allclose(slopes, curve.differentiate(z), rtol=1e-13, atol=2e-14)
    quotients = (activate(kind, z + 1e-7) - activate(kind, z - 1e-7)) / 2e-7
    np.testing.assert_allclose(slopes, quotients, rtol=1e-5, atol=1e-5)
    entry = OPERATORS[kind]
    for samples, (low, high) in (values, entry.value_range), (slopes, entry.slope_range):
        assert low <= samples.min() <= samples.max() <= high
    assert (curve.minimum, curve.maximum) == entry.value_range


@for_kinds(DIFFERENTIABLE_KINDS)
def test_derivative_is_monotonic_between_inflections(kind):
    entry = OPERATORS[kind]
    assert CURVES[entry.name].inflections == entry.inflections
    points = np.r_[entry.inflections, entry.pole][:, None] + entry.period * np.arange(-20, 21)
    for start, stop in pairwise(np.unique(np.r_[-50, points[np.abs(points) < 50], 50])):
        near_ends = np.geomspace(1e-4, 0.4, 100)
        z = np.sort(np.r_[start + near_ends, np.linspace(start, stop, 999)[1:-1], stop - near_ends])
        values, slopes = evaluate_operator(kind, z)
        changes = np.diff(slopes[np.isfinite(values)])
        assert (changes >= -1e-14).all() or (changes <= 1e-14).all()


def draw_intervals(seed):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=8) * 10.0 ** rng.integers(-3, 5, 8)
    centres[:4] = np.abs(centres[:4])
    radii = np.abs(centres) * 10.0 ** rng.uniform(-12, 3, 8).clip(rng.choice([-12, -1]))
    radii[0] = 0
    return centres - radii, centres + radii


@for_kinds(SMOOTH_KINDS)
@given(seed=st.integers(0, 2**32), max_pieces=st.integers(1, 64))
@np.errstate(all="ignore")
def test_interval_and_envelope_enclose_the_function(kind, seed, max_pieces):
    lower, upper = draw_intervals(seed)
    z = np.r_[np.linspace(lower, upper, 500), np.linspace(-20, 20, 401)[:, None] + 0 * lower]
    z = z.clip(lower, upper)
    values = activate(kind, z)
    low, high = compute_interval(kind, lower, upper)
    is_bounded = np.isfinite(high)
    assert ((low <= values) & (values <= high))[:, is_bounded].all()
    envelope = build_envelope(kind, lower, upper, max_pieces)
    approximation = envelope.bias + envelope.slopes * z
    terms = np.maximum(z[:, envelope.owners] - envelope.knots, 0) * envelope.changes
    np.add.at(approximation.T, envelope.owners, terms.T)
    is_bounded = np.isfinite(envelope.error)
    assert (np.abs(approximation - values) <= envelope.error)[:, is_bounded].all()
    pieces = envelope.bias, envelope.slopes, envelope.owners, envelope.knots, envelope.changes
    band = _bound_band(CURVES[OPERATORS[kind].name], lower, upper, *pieces)
    assert (band <= envelope.error)[is_bounded].all()
    assert (np.abs(approximation - values) <= band * (1 + 1e-9))[:, is_bounded].all()


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        (SQRT, -1e-300, 1),
        (RSQRT, 0, 1),
        (LOG, 0, 1),
        (RECIPROCAL, -1, 2),
        (RECIPROCAL, -1, 0),
        (TAN, 1, 2),
        (TAN, -8, -7),
        (TAN, 0, 100),
        (EXP, 0, 710),
        (SIN, 0, np.inf),
        (TANH, np.nan, 1),
    ],
)
@np.errstate(all="ignore")
def test_interval_that_leaves_the_domain_has_no_bound(kind, low, high):
    limits = np.array([[low], [high]], float)
    assert np.ravel(compute_interval(kind, *limits)).tolist() == [-np.inf, np.inf]
    assert build_envelope(kind, *limits, 4).error == np.inf
    no_knots = np.zeros(0, int), np.zeros(0), np.zeros(0)
    band = _bound_band(CURVES[OPERATORS[kind].name], *limits, np.zeros(1), np.zeros(1), *no_knots)
    assert not band < np.inf


@for_kinds(DIFFERENTIABLE_KINDS)
def test_envelope_error_falls_with_the_square_of_the_piece_count(kind):
    box = np.array([0.1]), np.array([1.5])
    if OPERATORS[kind].name == "Elu":
        box = np.array([-5.0]), np.array([1.0])
    assert build_envelope(kind, *box, 128).error < build_envelope(kind, *box, 16).error / 30


def generate_arguments(dtype):
    if dtype == np.float16:
        values = np.arange(2**16, dtype=np.uint16).view(np.float16)
        return values[np.isfinite(values)]
    limits = np.finfo(dtype)
    magnitudes = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 20_000)
    magnitudes = np.r_[magnitudes, limits.max, np.linspace(0, 20, 50_000), np.arange(20, 800, 0.1)]
    return np.r_[magnitudes, -magnitudes].astype(dtype)


@for_kinds([kind for kind in SMOOTH_KINDS if OPERATORS[kind].runtime_error])
@pytest.mark.parametrize(
    ("dtype", "opset"), [(np.float16, 18), (np.float16, 22), (np.float32, 18), (np.float64, 18)]
)
def test_onnxruntime_stays_within_half_of_the_error_model(kind, dtype, opset):
    operator = OPERATORS[kind]
    x = generate_arguments(dtype)
    element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(operator.name, ["x"], ["y"])],
        "activation",
        [helper.make_tensor_value_info("x", element_type, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    enclosure = compute_enclosure(load_model(proto).network)
    z = x.astype(np.float64)
    argument_error = enclosure.rate[len(x) :] * np.abs(z) / 2
    absolute_error = enclosure.activation_error[len(x) :] / 2
    with np.errstate(over="ignore"):
        low = activate(kind, z - argument_error) - absolute_error
        high = activate(kind, z + argument_error) + absolute_error
    for level in onnxruntime.GraphOptimizationLevel.__members__.values():
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        (actual,) = session.run(None, {"x": x})
        is_enclosed = np.isfinite(actual) & (low <= actual) & (actual <= high)
        assert is_enclosed[np.abs(z) < enclosure.max_bound[len(x) :]].all()
