"""Normalisations as single nodes, and as the decompositions that onnxruntime fuses."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.layers import (
    assert_certified_verdicts,
    assert_encloses_runtime,
    bound_output_errors,
    build_layer_model,
    run_levels,
    verify_threshold,
)

import verifier
from verifier import InputError, Settings

SHAPE = 1, 2, 8
NO_ATTACK = Settings(attack=False)
# The attributes of each operator, and the lengths of its scale and its bias.
OPERATORS = {
    "LayerNormalization": ({}, [8, 8]),
    "RMSNormalization": ({}, [8]),
    "GroupNormalization": ({"num_groups": 1}, [2, 2]),
    "InstanceNormalization": ({}, [2, 2]),
    "MeanVarianceNormalization": ({"axes": [0, 2]}, []),
    "LpNormalization": ({}, []),
    "LpNormalization 1": ({"p": 1, "axis": 1}, []),
}
UNSUPPORTED_TYPES = {
    ("InstanceNormalization", np.float64),
    ("MeanVarianceNormalization", np.float16),
    ("MeanVarianceNormalization", np.float64),
}


def draw_points(dtype):
    rng = np.random.default_rng(0)
    large_mean = {np.float16: 20, np.float32: 100, np.float64: 200}[dtype]
    moments = (0, 1), (0, 1e-3), (0, 30), (large_mean, 1), (-large_mean, 2), (0.1, 1e-3)
    return [rng.normal(mean, scale, SHAPE) for mean, scale in moments]


def build_single_node(name, dtype=np.float32):
    attributes, lengths = OPERATORS[name]
    constants = {f"c{index}": np.linspace(0.5, 1.5, n) for index, n in enumerate(lengths)}
    node = make_node(name.split()[0], ["x", *constants], ["y"], **attributes)
    return build_layer_model([node], SHAPE, dtype, opset=23, **constants)


def build_decomposed(form, dtype=np.float32, epsilon=1e-5, exponent=2.0):
    """`form` holds some of the words skip, fused, rms, duplicate, swapped and reciprocal."""
    nodes = [make_node("Neg", ["x"], ["n"]), make_node("Neg", ["n"], ["s"])]
    if "skip" in form:
        nodes[1:] = [make_node("Abs", ["n"], ["a"]), make_node("Add", ["x", "a"], ["s"])]
    constants = {"scale": np.ones(8), "bias": np.zeros(8) + 0.25}
    if "fused" in form:
        nodes.append(make_node("LayerNormalization", ["s", "scale", "bias"], ["y"]))
        return build_layer_model(nodes, SHAPE, dtype, **constants)
    squared = numerator = "s"
    if "rms" not in form:
        squared, numerator = "d", "e" if "duplicate" in form else "d"
        for name in dict.fromkeys([squared, numerator]):
            nodes.append(make_node("ReduceMean", ["s", "axes"], [f"mean_{name}"]))
            nodes.append(make_node("Sub", ["s", f"mean_{name}"], [name]))
    nodes += [
        make_node("Pow", [squared, "exponent"], ["q"]),
        make_node("ReduceMean", ["q", "axes"], ["v"]),
        make_node("Add", ["epsilon", "v"] if "swapped" in form else ["v", "epsilon"], ["t"]),
        make_node("Sqrt", ["t"], ["r"]),
    ]
    if "reciprocal" in form:
        nodes += [make_node("Reciprocal", ["r"], ["i"]), make_node("Mul", ["i", numerator], ["u"])]
    else:
        nodes.append(make_node("Div", [numerator, "r"], ["u"]))
    nodes += [make_node("Mul", ["u", "scale"], ["w"]), make_node("Add", ["w", "bias"], ["y"])]
    constants |= {"axes": [-1], "exponent": exponent, "epsilon": epsilon}
    return build_layer_model(nodes, SHAPE, dtype, **constants)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", OPERATORS)
def test_enclosure_holds_runtime_values(name, dtype):
    if (name, dtype) in UNSUPPORTED_TYPES:
        with pytest.raises(InputError, match=name):
            verifier.load_model(build_single_node(name, dtype))
    else:
        assert_encloses_runtime(build_single_node(name, dtype), draw_points(dtype), 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "form", ["", "skip", "skip fused", "skip duplicate", "rms", "rms reciprocal"]
)
def test_enclosure_holds_fused_values(form, dtype):
    assert_encloses_runtime(build_decomposed(form, dtype), draw_points(dtype))


@pytest.mark.parametrize("form", ["skip", "skip fused", "skip duplicate"])
@pytest.mark.parametrize("mean", [10, 100])
def test_enclosure_holds_a_one_pass_variance(form, mean):
    """The fused kernel of onnxruntime 1.30 computes E[x^2] - E[x]^2 in float32."""
    points = np.random.default_rng(0).normal(mean, 1, (20, *SHAPE)).astype(np.float32)
    sums = 2 * points
    means = sums.cumsum(-1)[..., -1:] / 8
    variances = (sums * sums).cumsum(-1)[..., -1:] / 8 - means * means
    actual = ((sums - means) / np.sqrt(variances + 1e-5) + 0.25).reshape(20, -1)
    loaded = verifier.load_model(build_decomposed(form))
    expected, bounds = bound_output_errors(loaded, points.reshape(20, -1).astype(float))
    assert 1e-3 < (np.abs(actual - expected) / bounds).max() < 0.5


@pytest.mark.parametrize("form", ["skip", "skip fused", "skip duplicate"])
def test_variance_that_may_cancel_has_a_proof_only_over_the_reals(form):
    model = build_decomposed(form)
    point = 1e4 + np.arange(16)
    assert verify_threshold(model, point, 0, 1e6, NO_ATTACK).verdict == "unknown"
    assert verify_threshold(model, point, 0, -1.2, Settings(arithmetic="real")).verdict == "unsat"


def test_epsilon_that_a_fusion_may_replace_is_covered():
    """onnxruntime 1.30 reads epsilon only from the Add's second input, and else uses 1e-5."""
    point = np.linspace(0.03, -0.03, 16, dtype=np.float32).reshape(SHAPE)
    replaced = run_levels(build_decomposed("", epsilon=1e-5), [point])[0, 0, 0]
    for form, is_covered in (("swapped", True), ("", False)):
        model = build_decomposed(form, epsilon=1e-3)
        bounds = verifier.compute_bounds(model, point.ravel(), point.ravel())
        assert (bounds.upper[0] >= replaced) == is_covered


def test_cycle_in_a_pattern_is_refused():
    nodes = [make_node("Identity", ["c"], ["c"]), make_node("Sqrt", ["c"], ["r"])]
    with pytest.raises(InputError, match="no node computes the tensor 'c'"):
        verifier.load_model(build_layer_model([*nodes, make_node("Div", ["x", "r"], ["y"])], SHAPE))


def test_pattern_that_is_fused_into_another_function_is_refused():
    with pytest.raises(InputError, match="an exponent of 2"):
        verifier.load_model(build_decomposed("", exponent=4.0))


@pytest.mark.parametrize("name", [*OPERATORS, "decomposed"])
def test_verdicts_are_certified(name, tmp_path):
    model = build_single_node(name) if name in OPERATORS else build_decomposed("skip")
    assert_certified_verdicts(model, np.cos(np.arange(16)), tmp_path)


def test_bounds_keep_the_range_of_a_normalised_value():
    result = verify_threshold(build_decomposed(""), np.zeros(16), 0.05, np.sqrt(7) + 0.3)
    assert result.verdict == "unsat"
