"""Softmax, LogSoftmax and ReduceLogSumExp inside a model."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.layers import (
    assert_certified_verdicts,
    assert_encloses_runtime,
    build_layer_model,
    verify_threshold,
)

import verifier
from verifier import InputError, Settings
from verifier.network.enclosure import compute_enclosure

DTYPES = np.float16, np.float32, np.float64
NEGATE = make_node("Neg", ["p"], ["y"])


def draw_logits(shape):
    rng = np.random.default_rng(0)
    return [rng.normal(mean, scale, shape) for mean, scale in ((0, 1), (0, 25), (1000, 3))]


def build_masked_model(operator, fill, dtype=np.float32, length=4):
    is_future = np.triu(np.ones((4, length), bool), 1)
    if operator == "Add":
        node = make_node("Add", ["x", "mask"], ["z"])
        constants = {"mask": np.where(is_future, fill, 0.0)}
    else:
        node = make_node("Where", ["mask", "fill", "x"], ["z"])
        constants = {"mask": is_future, "fill": float(fill)}
    nodes = [node, make_node("Softmax", ["z"], ["p"]), NEGATE]
    return build_layer_model(nodes, (4, length), dtype, **constants)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 5, 40])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "ReduceLogSumExp"])
def test_enclosure_holds_runtime_values(operator, length, dtype):
    attributes = {"axes": [0]} if operator == "ReduceLogSumExp" else {"axis": 0}
    nodes = [make_node(operator, ["x"], ["p"], **attributes), NEGATE]
    model = build_layer_model(nodes, (length, 2), dtype, opset=17)
    assert_encloses_runtime(model, draw_logits((length, 2)), 5 if dtype == np.float16 else 1e-3)


@pytest.mark.parametrize("operator", ["Add", "Where"])
@pytest.mark.parametrize("fill", [-np.inf, -1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("length", [4, 22])
def test_masks_cost_no_accuracy(operator, fill, length):
    model = build_masked_model(operator, fill, length=length)
    assert_encloses_runtime(model, draw_logits((4, length)), 1e-3)


@pytest.mark.parametrize("fill", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_masked_softmax_has_certified_verdicts(fill, tmp_path):
    assert_certified_verdicts(build_masked_model("Add", fill), np.zeros(16), tmp_path)


def test_logit_that_outweighs_its_mask_is_not_dropped():
    point = np.zeros((4, 4))
    point[0, 1] = 10_002
    result = verify_threshold(
        build_masked_model("Add", -1e4), point, 0, -0.5, Settings(attack=False)
    )
    assert result.verdict == "sat"


def test_bias_that_is_fused_into_a_product_has_the_errors_of_an_add():
    """The runtime may accumulate a Gemm's products onto its bias, which rounds each of them."""
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Add", ["a", "b"], ["z"])]
    constants = {"w": np.ones((100, 3)), "b": np.full(3, 1000.0)}
    bases = []
    for reader in (make_node("Softmax", ["z"], ["p"]), make_node("Relu", ["z"], ["p"])):
        model = build_layer_model([*nodes, reader, NEGATE], (1, 100), **constants)
        bases.append(compute_enclosure(verifier.load_model(model).network).base.max())
    assert bases[0] == bases[1] > 100 * 1000 * 2.0**-24


@pytest.mark.parametrize("operator", ["Add", "Where"])
@pytest.mark.parametrize("fill", [-np.inf, -1e4, -65504])
def test_float16_mask_is_no_overflow(operator, fill):
    model = build_masked_model(operator, fill, np.float16)
    assert_encloses_runtime(model, draw_logits((4, 4)))
    assert verify_threshold(model, np.zeros(16), 0.1, -0.9).verdict == "unsat"


@pytest.mark.parametrize("guarded", ["Softmax", "Softshrink", "Relu"])
def test_nan_guard_is_removed_only_where_a_proof_excludes_nan(guarded):
    if guarded == "Softshrink":
        nodes = [
            make_node("Greater", ["x", "zero"], ["g"]),
            make_node("Where", ["g", "x", "zero"], ["p"]),
        ]
    else:
        nodes = [make_node(guarded, ["x"], ["p"])]
    nodes.append(make_node("IsNaN", ["p" if guarded == "Softmax" else "x"], ["n"]))
    model = build_layer_model(
        [*nodes, make_node("Where", ["n", "zero", "p"], ["y"])], (2,), zero=0.0
    )
    if guarded == "Relu":
        with pytest.raises(InputError, match="IsNaN"):
            verifier.load_model(model)
    else:
        assert verify_threshold(model, [0.5, 0.5], 0.01, 0.6).verdict == "unsat"


def test_fully_masked_distribution_is_refused():
    nodes = [make_node("Add", ["x", "mask"], ["z"]), make_node("Softmax", ["z"], ["y"])]
    with pytest.raises(InputError, match=r"\(Softmax\): the largest mask value"):
        verifier.load_model(build_layer_model(nodes, (2,), mask=[-np.inf, -np.inf]))


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("length", [3, 24])
def test_verdicts_are_certified(operator, length, tmp_path):
    model = build_layer_model([make_node(operator, ["x"], ["p"]), NEGATE], (length,))
    assert_certified_verdicts(model, np.linspace(1, -1, length), tmp_path)


def test_bounds_keep_the_unit_sum():
    nodes = [
        make_node("Add", ["x", "bias"], ["z"]),
        make_node("Softmax", ["z"], ["p"]),
        make_node("ReduceSum", ["p"], ["y"]),
    ]
    bounds = verifier.compute_bounds(build_layer_model(nodes, (12,), bias=np.ones(12)), -2, 2)
    assert 0.99 < bounds.lower[0] < 1 < bounds.upper[0] < 1.01


def test_softmax_that_is_also_an_output_keeps_its_placeholders():
    nodes = [make_node("Softmax", ["x"], ["p"]), NEGATE]
    model = build_layer_model(nodes, (2, 3), outputs=("y", "p"))
    loaded = verifier.load_model(model)
    assert list(loaded.network.output_placeholders) == loaded.outputs[1].variables.ravel().tolist()
    assert verify_threshold(model, np.zeros(6), 0.01, -0.3).verdict == "unsat"
