"""The enclosure of floating-point evaluation, and the proofs that depend on it."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.models import build_dense_model, build_graph_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier import Settings
from verifier.network.enclosure import bound_operand_error, compute_enclosure

FLOAT32 = Settings(attack=False)


def verify_assertion(model, box, assertion, settings=None):
    return verifier.verify(
        model, verifier.parse_vnnlib(format_vnnlib(box, 1, assertion)), 20, settings
    )


def measure_errors(model, point):
    """Return the errors of onnxruntime's outputs, and the enclosure's bounds on them."""
    network = model.network
    (port,) = model.outputs
    base, rate, operand_rate, _, _ = compute_enclosure(network)
    real = network.evaluate(point[None])[:, 0]
    error = np.zeros(network.size)
    for rows, _, block in network.iterate_layers():
        magnitudes = abs(real) + error
        error[rows] = abs(block) @ error + base[rows] + rate[rows] * (abs(block) @ magnitudes)
        error[rows] += bound_operand_error(
            operand_rate[rows], block.indptr, block.indices, magnitudes
        )
    outputs = port.variables.ravel()
    return np.abs(model.run(point) - real[outputs]), error[outputs]


def test_enclosure_holds_for_layers_that_the_runtime_fuses():
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["x", "kernel", "shift"], ["a"], pads=[1] * 4),
        helper.make_node("BatchNormalization", ["a", "scale", "shift", "mean", "spread"], ["b"]),
        helper.make_node("Add", ["b", "x"], ["c"]),
        helper.make_node("Flatten", ["c"], ["d"]),
        helper.make_node("MatMul", ["d", "weights"], ["e"]),
        helper.make_node("Add", ["e", "bias"], ["y"]),
    ]
    shapes = {
        "kernel": (8, 8, 3, 3),
        "weights": (72, 5),
        "bias": 5,
        "scale": 8,
        "shift": 8,
        "mean": 8,
    }
    for _ in range(10):
        constants = {k: rng.normal(size=s) * 10.0 ** rng.integers(-3, 6) for k, s in shapes.items()}
        proto = build_graph_model(
            nodes, {"x": [1, 8, 3, 3]}, constants=constants | {"spread": rng.random(8)}
        )
        actual, allowed = measure_errors(verifier.load_model(proto), rng.normal(size=72))
        assert 0 < (actual / allowed).max() <= 1


def test_enclosure_holds_for_the_worst_order_of_summation():
    """The large term absorbs each small term entirely."""
    terms = np.r_[2.0**24, np.full(500, 0.999)].astype(np.float32)
    network = verifier.load_model(build_dense_model([([terms], [0])])).network
    lost = terms.sum(dtype=np.float64) - np.cumsum(terms)[-1]
    assert lost < compute_enclosure(network).rate[-1] * terms.sum(dtype=np.float64) < 1.1 * lost


@pytest.mark.parametrize("strategy", ["auto", "phases", "milp"])
def test_float32_proof_needs_a_margin_beyond_the_enclosure(strategy):
    exact = enumerate_network(1)
    settings = FLOAT32.with_changes({"strategy": strategy})
    clear, close = (
        verifier.verify(exact.model, exact.build_query(f"(>= Y_0 {threshold})"), 20, settings)
        for threshold in exact.outputs[:, 0].max() + np.array([1e-3, 2e-6])
    )
    assert (clear.verdict, clear.arithmetic) == ("unsat", "float32")
    assert close.verdict == "unknown"
    assert "float32 rounding" in close.reason
    assert "holds over the real numbers; set arithmetic=real" in close.reason


def test_only_the_setting_selects_real_arithmetic():
    text = """(vnnlib-version <2.0>)
    (declare-network f (declare-input X TYPE [1,2]) (declare-output Y TYPE [1,1]))
    (assert (and (<= 0 X[0,0]) (<= X[0,0] 1) (<= 0 X[0,1]) (<= X[0,1] 1) (>= Y[0,0] 100)))"""
    model = build_dense_model(draw_layers(0, (2, 4, 1)))
    for declared in ("real", "float32"):
        query = verifier.parse_vnnlib(text.replace("TYPE", declared))
        assert verifier.verify(model, query).arithmetic == "float32"
        assert verifier.verify(model, query, None, Settings(arithmetic="real")).arithmetic == "real"


@pytest.mark.parametrize("strategy", ["auto", "phases", "milp"])
@pytest.mark.parametrize(("power", "depth"), [(14, 0), (18, 0), (18, 4), (30, 4)])
def test_by_default_rounding_on_a_thin_region_is_never_contradicted(strategy, power, depth):
    """y = x1 over the reals. Near x0 = 1, it is added to 2^power and comes back rounded."""
    value = float(np.float32(0.5 + 2.0 ** (min(power, 22) - 25)))
    layers = [([[2**20, 0], [0, 1]], [1 - 2**20, 0]), *[(np.eye(2), [0, 0])] * depth]
    model = build_dense_model([*layers, ([[2**power, 1], [2**power, 0]], [0, 0]), ([[1, -1]], [0])])
    (rounded,) = verifier.load_model(model).run(np.array([1, value]))
    assert rounded < value
    assertion = f"(<= Y_0 {(rounded + value) / 2})"
    settings = Settings(strategy=strategy, attack=False)
    assert verify_assertion(model, [(0, 1), (value, 0.9)], assertion, settings).verdict != "unsat"
    assert verify_assertion(model, [(0, 0.9), (value, 0.9)], assertion, settings).verdict == "unsat"


@pytest.mark.parametrize("power", [10, 14, 20])
def test_by_default_a_long_sum_that_absorbs_its_terms_is_never_contradicted(power):
    """y = 500 x1 over the reals. Near x0 = 1, each x1 is added to 2^power and lost."""
    small = 2.0 ** (power - 25)
    first = np.r_[[[2**20, 0]], np.tile([0, 1], (500, 1))], np.r_[1 - 2**20, np.zeros(500)]
    sums = [np.r_[2**power, np.ones(500)], np.r_[2**power, np.zeros(500)]], [0, 0]
    model = build_dense_model([first, sums, ([[1, -1]], [0])])
    (rounded,) = verifier.load_model(model).run(np.array([1, small]))
    assert rounded < 500 * small
    assertion = f"(<= Y_0 {(rounded + 500 * small) / 2})"
    box = [(0, 1), (small, 2 * small)]
    assert verify_assertion(model, box, assertion, Settings(attack=False)).verdict != "unsat"


def test_value_that_may_overflow_is_not_safe():
    """Over the reals y = 0. In float32 it is infinite near x = 1."""
    layers = [([[1]], [-0.9999]), ([[1e30]], [0]), ([[1e30]], [0]), ([[1e-38]], [0])]
    result = verify_assertion(build_dense_model(layers), [(0, 1)], "(>= Y_0 1e20)", FLOAT32)
    assert (result.verdict, "overflow" in result.reason) == ("unknown", True)


def test_cast_to_float16_rounds():
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", ["half"], ["y"], to=TensorProto.FLOAT),
    ]
    model = build_graph_model(nodes, {"x": [1]})
    assert verify_assertion(model, [(1, 2)], "(>= Y_0 (+ X_0 0.0001))", FLOAT32).verdict != "unsat"
    assert (
        verify_assertion(model, [(1, 2)], "(>= Y_0 (+ X_0 0.1))", FLOAT32).arithmetic == "float16"
    )
