"""Each operator's error model, against onnxruntime at every optimisation level."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support.models import build_dense_model, draw_layers, format_vnnlib

import verifier
from verifier import Settings
from verifier.network.enclosure import compute_enclosure
from verifier.network.onnx.rules import ERROR_MODELS, RULES

HALF, SINGLE = np.float16, np.float32
LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())
NO_ATTACK = Settings(attack=False)


def build_model(nodes, point, **constants):
    element_type = helper.np_dtype_to_tensor_dtype(point.dtype)
    inputs = [helper.make_tensor_value_info("x", element_type, point.shape)]
    stored = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(
        nodes, "g", inputs, [helper.make_empty_tensor_value_info("y")], stored
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def run_all_levels(model, point):
    outputs = []
    for level in LEVELS:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = level
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        outputs.append(session.run(None, {"x": point})[0].ravel().astype(float))
    return np.array(outputs)


def verify_at(model, point, assertion, settings=NO_ATTACK, **options):
    box = [(float(x), float(x)) for x in point.ravel()]
    query = verifier.parse_vnnlib(
        format_vnnlib(box, run_all_levels(model, point).shape[1], assertion)
    )
    return verifier.verify(model, query, 20, settings, **options)


def build_folded_scale():
    point = np.full((1, 1, 1, 1), 60000, HALF)
    nodes = [make_node("Conv", ["x", "w"], ["a"]), make_node("Mul", ["a", "s"], ["y"])]
    return build_model(nodes, point, w=np.full(point.shape, 9e-5, HALF), s=HALF(1e-3)), point


def build_folded_normalisation(operator="Conv", variance=1.0, scale=1e-3):
    point = np.full((1, 1, 1, 1) if operator == "Conv" else (1, 1), 60000, HALF)
    nodes = [
        make_node(operator, ["x", "w"], ["a"]),
        make_node("BatchNormalization", ["a", "s", "z", "z", "v"], ["y"], epsilon=4e-8),
    ]
    vectors = {"s": HALF([scale]), "z": HALF([0]), "v": HALF([variance])}
    return build_model(nodes, point, w=np.full(point.shape, 9e-5, HALF), **vectors), point


def build_second_cast():
    point = SINGLE([1000.29, 0])
    nodes = [
        make_node("Split", ["x"], ["a", "b"], num_outputs=2),
        make_node("Cast", ["b"], ["d"], to=TensorProto.FLOAT16),
        make_node("Cast", ["a"], ["c"], to=TensorProto.FLOAT16),
        make_node("Concat", ["c", "d"], ["y"], axis=0),
    ]
    return build_model(nodes, point), point


def build_quantised(product="MatMul", **attributes):
    """The second activation is rounded beside the first, whose weights are all 0."""
    point = SINGLE([[100, 0.3]])
    nodes = [
        make_node("DequantizeLinear", ["q", "s"], ["w"]),
        make_node(product, ["x", "w"], ["y"], **attributes),
    ]
    return build_model(nodes, point, q=np.int8([[0, 100], [100, 0]]), s=SINGLE(0.01)), point


def build_cast_constant():
    point = HALF([60000])
    nodes = [
        make_node("Cast", ["c"], ["k"], to=TensorProto.FLOAT16),
        make_node("Mul", ["x", "k"], ["y"]),
    ]
    return build_model(nodes, point, c=SINGLE([2e-8])), point


def build_cancelling_constants():
    point = HALF([1])
    nodes = [
        make_node("Add", ["c", "e"], ["k"]),
        make_node("Sub", ["k", "c"], ["l"]),
        make_node("Mul", ["x", "l"], ["y"]),
    ]
    return build_model(nodes, point, c=HALF([2048]), e=HALF([0.5])), point


def build_half_from_choice():
    """No input and no Cast has the type float16."""
    point = SINGLE([1])
    nodes = [
        make_node("Greater", ["x", "z"], ["g"]),
        make_node("Where", ["g", "a", "b"], ["h"]),
        make_node("Add", ["h", "b"], ["y"]),
    ]
    return build_model(nodes, point, z=SINGLE(0), a=HALF([2048]), b=HALF([0.75])), point


def build_long_mean():
    point = np.full((1, 4096, 2), 0.7, SINGLE)
    return build_model([make_node("ReduceMean", ["x", "a"], ["y"])], point, a=[1]), point


def build_repeated_terms(weights):
    point = SINGLE([[3.35404]])
    nodes = [make_node("Expand", ["x", "s"], ["e"]), make_node("MatMul", ["e", "w"], ["y"])]
    return build_model(nodes, point, s=[1, len(weights)], w=SINGLE(weights)[:, None]), point


CASES = {
    "repeated terms": lambda: build_repeated_terms([2**-12] * 4096),
    "repeated terms that cancel": lambda: build_repeated_terms([1e7, 1, -1e7]),
    "folded scale": build_folded_scale,
    "folded normalisation": build_folded_normalisation,
    "normalisation folded into MatMul": lambda: build_folded_normalisation("MatMul"),
    "subnormal variance": lambda: build_folded_normalisation(variance=0, scale=0.01),
    "second cast": build_second_cast,
    "quantised MatMul": build_quantised,
    "quantised Gemm": lambda: build_quantised("Gemm"),
    "cast constant": build_cast_constant,
    "cancelling constants": build_cancelling_constants,
    "float16 from a choice": build_half_from_choice,
    "long mean": build_long_mean,
}


def test_every_operator_has_an_error_model():
    assert ERROR_MODELS.keys() == RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_observed_output_is_never_proved_impossible(name):
    model, point = CASES[name]()
    loaded = verifier.load_model(model)
    real = loaded.network.evaluate(point.reshape(1, -1))[loaded.outputs[0].variables.flat[0], 0]
    observed = run_all_levels(model, point)[:, 0]
    furthest = observed[np.abs(observed - real).argmax()]
    assertion = f"({'>=' if furthest > real else '<='} Y_0 {furthest})"
    assert verify_at(model, point, assertion).verdict in ("sat", "unknown")
    assert (
        verify_at(model, point, assertion, Settings(arithmetic="real", attack=False)).verdict
        == "unsat"
    )


@pytest.mark.parametrize("name", CASES)
def test_distant_threshold_has_a_checked_proof(name, tmp_path):
    model, point = CASES[name]()
    threshold = 2 * np.abs(run_all_levels(model, point)[:, 0]).max() + 100
    result = verify_at(model, point, f"(>= Y_0 {threshold})", certificate=tmp_path / "proof")
    assert (result.verdict, result.warnings) == ("unsat", ())
    assert result.arithmetic in ("float16", "float32")


def test_gemm_with_transposed_quantised_weights_is_not_fused():
    model, point = build_quantised("Gemm", transB=1)
    assert np.ptp(run_all_levels(model, point), axis=0).max() < 1e-5
    assert verify_at(model, point, "(>= Y_0 0.301)").verdict == "unsat"


def test_float16_is_summed_within_the_enclosure():
    point = np.r_[2048, np.full(4095, 0.5)].astype(HALF)[None]
    model = build_model([make_node("MatMul", ["x", "w"], ["y"])], point, w=np.ones((4096, 1), HALF))
    rate = compute_enclosure(verifier.load_model(model).network).rate[-1]
    assert np.abs(run_all_levels(model, point) - 4095.5).max() <= rate * 4095.5


def test_folded_weight_that_overflows_is_not_safe():
    point = np.full((1, 1, 1, 1), 1e-3, HALF)
    nodes = [make_node("Conv", ["x", "w"], ["a"]), make_node("Mul", ["a", "s"], ["y"])]
    model = build_model(nodes, point, w=np.full(point.shape, 1000, HALF), s=HALF(1000))
    assert run_all_levels(model, point).max() == np.inf
    assert verify_at(model, point, "(>= Y_0 5000)", Settings()).verdict == "sat"


def test_overflow_behind_a_mask_is_not_safe():
    """0 * inf is NaN, and a comparison with NaN is false."""
    point = SINGLE([-10])
    nodes = [
        make_node("Greater", ["x", "z"], ["g"]),
        make_node("Cast", ["g"], ["m"], to=TensorProto.FLOAT),
        make_node("Mul", ["x", "huge"], ["h"]),
        make_node("Mul", ["m", "h"], ["p"]),
        make_node("Less", ["p", "one"], ["is_small"]),
        make_node("Where", ["is_small", "z", "one"], ["y"]),
    ]
    model = build_model(nodes, point, z=SINGLE([0]), one=SINGLE([1]), huge=SINGLE([1e38]))
    assert run_all_levels(model, point).min() == 1
    assert verify_at(model, point, "(>= Y_0 0.5)").verdict in ("sat", "unknown")


@pytest.mark.parametrize("arithmetic", ["auto", "real"])
def test_multiplier_that_underflows_proves_nothing(arithmetic):
    nodes = [
        make_node("Mul", ["x", "large"], ["a"]),
        make_node("MatMul", ["a", "small"], ["b"]),
        make_node("Mul", ["b", "small"], ["y"]),
    ]
    model = build_model(nodes, np.ones((1, 1)), large=1e28, small=[[1e-24]])
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)], 1, "(>= Y_0 5e-21)"))
    settings = Settings(arithmetic=arithmetic, attack=False)
    assert verifier.verify(model, query, 20, settings).verdict != "unsat"


def test_default_attribute_is_a_float32():
    point = np.ones((1, 1))
    nodes = [make_node("BatchNormalization", ["x", "one", "zero", "zero", "zero"], ["y"])]
    model = build_model(nodes, point, one=np.ones(1), zero=np.zeros(1))
    (observed,) = run_all_levels(model, point)[0]
    assert verify_at(model, point, f"(>= Y_0 {observed})").verdict != "unsat"


def test_float16_product_with_quantised_weights_has_no_floating_point_proof():
    point = HALF([[1, 1]])
    nodes = [
        make_node("DequantizeLinear", ["q", "s"], ["w"]),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model = build_model(nodes, point, q=np.int8([[100], [100]]), s=HALF(0.01))
    result = verify_at(model, point, "(<= Y_0 0.5)")
    assert (result.verdict, "arithmetic=real" in result.reason) == ("unknown", True)


def test_underflow_survives_threshold_propagation():
    point = SINGLE([1e-20])
    nodes = [make_node("Relu", ["x"], ["r"]), make_node("Mul", ["r", "s"], ["y"])]
    model = build_model(nodes, point, s=SINGLE(1e-30))
    assert verify_at(model, point, "(<= Y_0 0)", Settings()).verdict == "sat"


def test_exact_operators_have_no_error_term():
    point = np.zeros((1, 1, 4, 4), SINGLE)
    nodes = [
        make_node("MaxPool", ["x"], ["p"], kernel_shape=[2, 2]),
        make_node("Abs", ["p"], ["y"]),
    ]
    enclosure = compute_enclosure(verifier.load_model(build_model(nodes, point)).network)
    assert not (enclosure.base + enclosure.rate + enclosure.operand_rate).any()


def test_float32_layers_keep_their_precision_before_a_cast_to_float16():
    point = SINGLE([1000])
    nodes = [
        make_node("Sub", ["x", "c"], ["d"]),
        make_node("Cast", ["d"], ["y"], to=TensorProto.FLOAT16),
    ]
    model = build_model(nodes, point, c=SINGLE(999))
    assert verify_at(model, point, "(>= Y_0 1.01)").verdict == "unsat"


def test_runtime_search_finds_a_violation_due_to_rounding():
    model, _ = build_quantised()
    query = verifier.parse_vnnlib(format_vnnlib([(90, 100), (0.2, 0.5)], 2, "(>= Y_0 0.6)"))
    assert verifier.verify(model, query, 20).verdict == "sat"


@pytest.mark.parametrize(
    ("operator", "assertion", "expected"),
    [("Min", "(>= Y[0] 0.7)", "sat"), ("Min", "(> (* 2 Y[0]) 1.4)", "unsat"),
     ("Max", "(< Y[0] 0.7)", "unsat"), ("Max", "(<= 0.7 X[0])", "sat")],
)  # fmt: skip
def test_constant_has_its_variables_type(operator, assertion, expected):
    model = build_model([make_node(operator, ["x", "c"], ["y"])], SINGLE([0]), c=SINGLE(0.7))
    query = verifier.parse_vnnlib(f"""(vnnlib-version <2.0>)
    (declare-network f (declare-input X float32 [1]) (declare-output Y float32 [1]))
    (assert (<= -1.0 X[0])) (assert (<= X[0] 0.7)) (assert {assertion})""")
    assert verifier.verify(model, query, 20).verdict == expected


@pytest.mark.parametrize(
    ("assertions", "expected"),
    [
        (["(< Y_0 0)"], False),  # the network decides this one
        (["(>= X_0 2)"], True),
        (["(>= Y_0 1)", "(<= Y_0 0)"], True),
        (["(< (+ Y_0 1) Y_1)", "(< Y_1 Y_0)"], True),
        (["(>= (+ X_0 X_1) 1.5)", "(<= (+ X_0 X_1) 1)"], True),
        (["(or (>= X_0 2) (>= X_1 2))"], True),
        (["(or (>= X_0 2) (>= Y_1 1000))"], False),
    ],
)
def test_vacuous_result_is_independent_of_the_network(assertions, expected):
    model = build_dense_model(draw_layers(0, (2, 4, 2)), last_activation="Relu")
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1)] * 2, 2, *assertions))
    result = verifier.verify(model, query, 5)
    assert (result.verdict, result.vacuous, bool(result.warnings)) == ("unsat", expected, expected)


def test_result_of_a_part_names_that_part():
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1)], 1, "(>= Y_0 0.9)"))
    result = verifier.verify(build_dense_model([([[2]], [-1])]), query, 20, Settings(part=(0, 4)))
    assert (result.verdict, result.record("", "")["part"]) == ("unsat", (0, 4))
    assert result.summary().startswith("Part 0 of 4")
