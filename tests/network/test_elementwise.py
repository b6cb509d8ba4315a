"""Element-wise and bilinear operators: their real functions, errors, patterns and verdicts."""

import math
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx import helper
from scipy.special import erf, expit
from support.elementwise import EnclosedModel, build_expression, draw_arguments
from support.models import format_vnnlib

import verifier
from verifier import InputError, Settings
from verifier.network import nonlinear_operators as kinds
from verifier.network.smooth_bounds import compute_interval
from verifier.numerics.function_errors import GELU_TANH_SENSITIVITY

HALF, SINGLE, DOUBLE = TYPES = np.float16, np.float32, np.float64
NO_ATTACK = Settings(attack=False)
ROOT_TWO, TANH_RATE = math.sqrt(2), math.sqrt(2 / math.pi)
REVERSED = ("Slice", "x", *(np.array([value]) for value in (-1, -(10**9), -1, -1)))
SQUARE = ("Mul", "x", "x")
HALF_X = ("Mul", "x", 0.5)
LAST_AXIS = np.array([-1])

KERNELS = {
    **{
        name: (name, "x")
        for name in (
            *("Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Atan", "Floor"),
            *("Ceil", "Gelu", "Elu", "Selu", "Celu", "Mish", "Softsign", "HardSwish", "Swish"),
            *("Sinh", "Cosh"),
        )
    },
    "Gelu tanh": ("Gelu", "x", {"approximate": "tanh"}),
    "Elu alpha": ("Elu", "x", {"alpha": -2.5}),
    "Celu alpha": ("Celu", "x", {"alpha": 0.3}),
    "Swish alpha": ("Swish", "x", {"alpha": -1.7}),
    **{f"Pow {power}": ("Pow", "x", power) for power in (0, 2, 3, 7, -2, 0.5, -1.5, 0.3)},
    "Pow of an integer type": ("Pow", "x", np.array(-3)),
    "Pow of a constant": ("Pow", 2.5, "x"),
    "Pow of variables": ("Pow", "x", REVERSED),
}


def build_erf_gate(divisor=ROOT_TWO, one=1):
    return ("Add", ("Erf", ("Div", "x", divisor)), one)


def build_tanh_gate(cubic=0.044715, cube=("Pow", "x", 3)):
    return ("Add", 1, ("Tanh", ("Mul", TANH_RATE, ("Add", "x", ("Mul", cubic, cube)))))


FACTORED_CUBIC = ("Mul", ("Mul", "x", TANH_RATE), ("Add", 1, ("Mul", ("Mul", "x", 0.044715), "x")))
ERFC = ("Sub", 1, ("Erf", ("Mul", ("Neg", "x"), 1 / ROOT_TWO)))
PATTERNS = {
    "silu": (("Mul", "x", ("Sigmoid", "x")), kinds.SILU),
    "quick gelu": (("Mul", ("Sigmoid", ("Mul", 1.702, "x")), "x"), kinds.SILU),
    "odd silu": (("Mul", "x", ("Tanh", ("Mul", "x", -0.7))), kinds.SILU),
    "mish": (("Mul", "x", ("Tanh", ("Softplus", "x"))), kinds.MISH),
    "hard swish": (("Mul", "x", ("HardSigmoid", "x", {"alpha": 1 / 6})), kinds.SQUARE),
    "hard gate": (("Mul", ("HardSigmoid", "x", {"beta": 0.1}), "x"), kinds.SQUARE),
    "erf, half first": (("Mul", HALF_X, build_erf_gate()), kinds.GELU),
    "erf, half last": (("Mul", ("Mul", "x", build_erf_gate()), 0.5), kinds.GELU),
    "erf, half inside": (("Mul", "x", ("Mul", 0.5, build_erf_gate())), kinds.GELU),
    "erf, computed divisor": (("Mul", HALF_X, build_erf_gate(("Sqrt", 2))), kinds.GELU),
    "erf, short divisor": (("Mul", HALF_X, build_erf_gate(1.4142)), kinds.GELU),
    "erf, other offset": (("Mul", HALF_X, build_erf_gate(one=1.000009)), kinds.GELU),
    "erf, other half": (("Mul", ("Mul", "x", build_erf_gate()), 0.500004), kinds.GELU),
    "erfc": (("Mul", HALF_X, ERFC), kinds.GELU),
    "tanh, power": (("Mul", HALF_X, build_tanh_gate()), kinds.GELU_TANH),
    "tanh, products": (
        ("Mul", "x", ("Mul", build_tanh_gate(cube=("Mul", SQUARE, "x")), 0.5)),
        kinds.GELU_TANH,
    ),
    "tanh, factored": (("Mul", HALF_X, ("Add", ("Tanh", FACTORED_CUBIC), 1)), kinds.GELU_TANH),
}
MATRIX = ("Reshape", "x", np.array([-1, 4, 4]))
ROWS = ("Reshape", "x", np.array([-1, 4]))
COLUMNS = ("Transpose", ROWS)
COMPOSITIONS = {
    **{name: expression for name, (expression, _) in PATTERNS.items()},
    "product": ("Mul", "x", REVERSED),
    "quotient": ("Div", "x", REVERSED),
    "fused quotient": ("Mul", ("Div", 1, REVERSED), "x"),
    "quotient by a root": ("Div", REVERSED, ("Sqrt", ("Add", SQUARE, 0.001))),
    "variable slope": ("PRelu", "x", REVERSED),
    "matrix product": ("MatMul", MATRIX, MATRIX),
    "scaled matrix product": ("Div", ("MatMul", ("Mul", MATRIX, 1000.1), MATRIX), 0.3),
    "outer product": ("MatMul", *[("Reshape", "x", np.array([-1, 1, 1]))] * 2),
    "mixed powers": ("Pow", ROWS, [2, -1, 0.5, 1.7]),
    "hidden gelu": ("Mul", HALF_X, ("Identity", build_erf_gate(1.4142, 1.000009))),
    "inexact cubic": ("Mul", HALF_X, build_tanh_gate(0.0447154)),
    "nearly one": ("Neg", ("Mul", "x", 1 + 2e-8)),
    "nearly zero": ("Neg", ("Add", "x", 1e-50)),
    **{
        name: (name, ROWS, LAST_AXIS)
        for name in ("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSum")
    },
}


@cache
def enclose_expression(name, dtype, count):
    expression = (KERNELS | COMPOSITIONS)[name]
    return EnclosedModel(
        build_expression(expression, [count], dtype, 24 if "Swish" in name else 21)
    )


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_uses_at_most_half_of_its_allowance(name):
    for dtype in TYPES:
        model = enclose_expression(name, dtype, 2000)
        assert model.sessions or dtype != SINGLE
        if model.sessions:
            assert model.count_enclosed(draw_arguments(dtype, 2000), error_scale=0.5) > 300


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_is_enclosed_at_every_optimisation_level(name):
    for dtype in TYPES:
        model = enclose_expression(name, dtype, 2000)
        assert model.sessions or dtype != SINGLE
        point = draw_arguments(dtype, 2000)
        if model.sessions:
            assert model.count_enclosed(point) > 100
            model.count_enclosed(np.random.default_rng(0).permutation(point))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from([*KERNELS, *COMPOSITIONS]), st.sampled_from(TYPES), st.data())
def test_arbitrary_arguments_are_enclosed(name, dtype, data):
    elements = {"allow_nan": False, "allow_infinity": False}
    point = np.resize(data.draw(arrays(dtype, 15, elements=elements)), 2000)
    if (model := enclose_expression(name, dtype, 2000)).sessions:
        model.count_enclosed(point)


@pytest.mark.parametrize("name", [*KERNELS, *COMPOSITIONS])
def test_allowance_is_small(name):
    model = enclose_expression(name, SINGLE, 2000)
    point = np.random.default_rng(0).uniform(0.3, 1.4, 2000).astype(SINGLE)
    lower, upper = model.enclose_outputs(point)
    assert (upper - lower <= 2e-4 * (1 + np.abs(upper))).all()


@pytest.mark.parametrize("name", PATTERNS)
def test_decomposed_activation_is_one_function(name):
    layers = enclose_expression(name, SINGLE, 2000).network.tensor_layers
    assert [layer.kind for layer in layers if kinds.is_smooth(layer.kind)] == [PATTERNS[name][1]]


def evaluate_expression(item, x):
    """Evaluate in float64, with the constants that a float32 file holds."""
    if not isinstance(item, tuple):
        return x if item == "x" else float(SINGLE(item))
    operator, *inputs = item
    attributes = {"alpha": 0.2, "beta": 0.5} | (
        inputs.pop() if isinstance(inputs[-1], dict) else {}
    )
    alpha, beta = (float(SINGLE(attributes[name])) for name in ("alpha", "beta"))
    functions = {
        **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide},
        **{"Neg": np.negative, "Pow": np.power, "Erf": erf, "Tanh": np.tanh, "Sigmoid": expit},
        "Sqrt": lambda constant: float(np.sqrt(SINGLE(constant))),
        "Softplus": lambda z: np.logaddexp(0, z),
        "HardSigmoid": lambda z: np.clip(alpha * z + beta, 0, 1),
    }
    return functions[operator](*(evaluate_expression(operand, x) for operand in inputs))


@pytest.mark.parametrize("name", PATTERNS)
def test_real_function_of_the_file_is_enclosed(name):
    point = np.linspace(-8, 8, 2000)
    expected = evaluate_expression(COMPOSITIONS[name], point)
    lower, upper = enclose_expression(name, SINGLE, 2000).enclose_outputs(point, error_scale=0)
    assert ((lower <= expected) & (expected <= upper) & (upper - lower < 1e-7)).all()


def test_tanh_form_with_another_coefficient_stays_decomposed():
    model = enclose_expression("inexact cubic", SINGLE, 2000)
    point = np.linspace(-8, 8, 2000)
    expected = evaluate_expression(COMPOSITIONS["inexact cubic"], point)
    assert np.abs(model.evaluate_real(point) - expected).max() < 1e-12


def test_tolerance_of_the_tanh_form_covers_the_accepted_coefficients():
    z = np.linspace(-10, 10, 2001)
    low, high = compute_interval(kinds.GELU_TANH, z, z)
    mismatch = (high - low).min() / 2 / GELU_TANH_SENSITIVITY
    for cubic in 0.044715 * (1 + np.array([-1, 1]) * mismatch):
        values = z / 2 * (1 + np.tanh(TANH_RATE * (z + cubic * z**3)))
        assert ((low <= values) & (values <= high)).all()


def test_inner_tensor_of_a_pattern_is_lowered_for_its_other_reader():
    gate = ("Sigmoid", ("Mul", "x", [[1.5]]))
    model = EnclosedModel(build_expression(("Add", ("Mul", "x", gate), gate), [8]))
    assert {kinds.SILU, kinds.SIGMOID} <= set(model.network.kind.tolist())
    assert model.count_enclosed(np.linspace(-4, 4, 8, dtype=SINGLE)) == 8


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (("Mul", ("Flatten", ROWS, {"axis": 0}), "x"), {kinds.SQUARE}),
        (("Reciprocal", ("Sqrt", "x")), {kinds.SQRT, kinds.RSQRT}),
        (("Div", "x", ("Sqrt", REVERSED)), {kinds.SQRT, kinds.RSQRT, kinds.PRODUCT}),
    ],
)
def test_squares_and_reciprocal_roots_are_kept(expression, expected):
    network = verifier.load_model(build_expression(expression, [8])).network
    assert set(network.kind.tolist()) == {kinds.LINEAR, *expected}


def test_hard_swish_fused_into_a_convolution_is_enclosed():
    weights = np.eye(16, dtype=SINGLE).reshape(16, 16, 1, 1)
    convolution = ("Conv", "x", weights)
    gate = ("HardSigmoid", convolution, {"alpha": 1 / 6 + 9e-7, "beta": 0.5 + 9e-7})
    point = np.linspace(-3, 3, 64, dtype=SINGLE).reshape(1, 16, 2, 2)
    for factor in (gate, ("Identity", gate)):
        model = EnclosedModel(build_expression(("Mul", convolution, factor), point.shape))
        assert model.count_enclosed(point) == 64


def verify_box(model, box, assertion, query_settings=None, **options):
    output_count = verifier.load_model(model).outputs[0].variables.size
    query = verifier.parse_vnnlib(format_vnnlib(box, output_count, assertion))
    return verifier.verify(model, query, 30, query_settings or Settings(), **options)


def test_float32_scale_of_a_fused_float64_product_is_not_proved_impossible():
    """onnxruntime 1.30 returns 2 * float32(0.1) = 0.200000003."""
    model = build_expression(("Mul", ("MatMul", "x", [[1.0], [1.0]]), 0.1), [1, 2], DOUBLE)
    assert verify_box(model, [(1, 1)] * 2, "(>= Y_0 0.200000002)", NO_ATTACK).verdict != "unsat"


@pytest.mark.parametrize(("scale", "value"), [(1e-10, 1e20), (1e12, 1e-24)])
def test_scale_that_moves_past_a_matrix_product_is_enclosed(scale, value):
    scaled = ("Mul", "x", scale)
    model = EnclosedModel(build_expression(("MatMul", scaled, ("Transpose", scaled)), [2, 2]))
    assert model.count_enclosed(np.full((2, 2), value, SINGLE)) == (0 if scale < 1 else 4)


@pytest.mark.parametrize("attributes", [{}, {"alpha": 0.3, "beta": -2.0, "transA": 1}])
@pytest.mark.parametrize("addend", [[1.0, 2, 3, 4], ROWS])
def test_gemm_of_activations_is_enclosed(attributes, addend):
    model = EnclosedModel(build_expression(("Gemm", ROWS, COLUMNS, addend, attributes), [16]))
    assert model.count_enclosed(np.linspace(-2, 3, 16, dtype=SINGLE)) == 16


@pytest.mark.parametrize("shapes", [([4], [4]), ([4], [1, 4, 1]), ([2, 1, 2], [2, 2])])
def test_matmul_broadcasts_as_onnx_does(shapes):
    factors = [("Reshape", "x", np.array(shape)) for shape in shapes]
    model = EnclosedModel(build_expression(("MatMul", *factors), [4]))
    assert model.count_enclosed(SINGLE([1, -2, 3, 0.5])) == model.output.size


def test_partial_product_that_overflows_or_underflows_is_enclosed():
    model = EnclosedModel(build_expression(("ReduceProd", "x", LAST_AXIS), [2, 4]))
    point = SINGLE([[1e25, 1e-25, 1e25, 1e-25], [1e-25, 1e15, 1e-25, 1e15]])
    for order in ([0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]):
        assert model.count_enclosed(point[:, order]) == 1


NORM = ("Clip", ("ReduceL2", "x", LAST_AXIS), 1e-12)
MEAN_SQUARE = ("Add", ("ReduceMean", SQUARE, LAST_AXIS), 0.5)
VERIFIED = {
    **{name: COMPOSITIONS[name] for name in ("silu", "hard swish", "erfc", "tanh, power")},
    **{name: KERNELS[name] for name in ("Selu", "Mish", "Cosh", "Sin", "Ceil", "Pow 3")},
    **{name: COMPOSITIONS[name] for name in ("product", "variable slope")},
    "norm at zero": ("Sub", NORM, "x"),
    "root mean square": ("Div", "x", ("Sqrt", MEAN_SQUARE)),
    "root of a magnitude": ("Sqrt", ("Abs", "x")),
}


@pytest.mark.parametrize("name", VERIFIED)
def test_verdicts_beside_the_sampled_maximum(name, tmp_path):
    model = build_expression(("MatMul", VERIFIED[name], [[1.0], [-0.7]]), [1, 2])
    box = [(-1.5, 0.75), (-1, 1.25)]
    grid = np.meshgrid(*(np.linspace(*limits, 91) for limits in box))
    loaded = verifier.load_model(model)
    values = loaded.network.evaluate(np.reshape(grid, (2, -1)).T)
    maximum = values[loaded.outputs[0].variables].max()
    assert verify_box(loaded, box, f"(>= Y_0 {maximum - 0.05})").verdict == "sat"
    result = verify_box(loaded, box, f"(>= Y_0 {maximum + 0.1})", certificate=tmp_path / "proof")
    assert (result.verdict, result.arithmetic, result.warnings) == ("unsat", "float32", ())
    assert result.certificate


@pytest.mark.parametrize("arithmetic", [{}, {"arithmetic": "real"}])
@pytest.mark.parametrize("name", ["Sqrt", "Log", "Reciprocal", "Tan", "Pow 0.3", "Pow -2"])
def test_argument_outside_the_domain_is_never_safe(name, arithmetic):
    model = build_expression(("Tanh", KERNELS[name]), [1])
    result = verify_box(model, [(-1, 2)], "(>= Y_0 2)", Settings(attack=False, **arithmetic))
    assert result.verdict == "unknown"
    assert "may be undefined" in result.reason


@pytest.mark.parametrize("name", ["Sqrt", "Log", "Reciprocal"])
def test_violation_beside_a_domain_error_is_found(name):
    model = build_expression(KERNELS[name], [1])
    result = verify_box(model, [(-1, 2)], "(>= Y_0 0.6)")
    assert result.verdict == "sat"
    assert result.counterexample.outputs[0] >= 0.6


def test_undefined_output_does_not_affect_a_property_of_another():
    model = build_expression(("Log", ("Neg", ("Relu", "x"))), [1])
    model.graph.output.append(helper.make_empty_tensor_value_info("t2"))  # the Relu
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)], 2, "(>= Y_1 1.5)"))
    assert verifier.verify(model, query, 30).verdict == "unsat"


def test_floor_beside_a_jump_passes_the_comparison_with_the_runtime():
    """The runtime rounds each argument up to an integer."""
    model = build_expression(("Floor", ("Add", ("Mul", ("Abs", "x"), -1e-12), 3)), [4])
    assert verifier.load_model(model).run(np.ones(4)).tolist() == [3] * 4


def test_overflow_of_an_exponential_is_never_safe():
    model = build_expression(("Mul", ("Exp", "x"), 1e-3), [1], HALF)
    assert verify_box(model, [(0, 12)], "(>= Y_0 1000)", NO_ATTACK).verdict != "unsat"
    assert verify_box(model, [(0, 10)], "(>= Y_0 1000)", NO_ATTACK).verdict == "unsat"


CANCELLED = ("Sub", ("Add", 2048, 0.5), 2048)  # 0 or 0.5, by the optimisation level


def test_error_of_a_folded_constant_is_kept():
    model = build_expression(("Div", CANCELLED, "x"), [1], HALF)
    assert verify_box(model, [(1, 1)], "(>= Y_0 0.4)", NO_ATTACK).verdict != "unsat"


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (("Pow", "x", CANCELLED), "only an exact constant"),
        (("PRelu", CANCELLED, "x"), "only an exact constant"),
        (("Pow", -2, "x"), "needs a positive base, not -2"),
        (("Celu", "x", {"alpha": -1.0}), "alpha must be positive"),
        (("Gelu", "x", {"approximate": "fast"}), "not 'fast'"),
    ],
)
def test_unsupported_form_is_refused_by_name(expression, message):
    with pytest.raises(InputError, match=rf"node 't0' \({expression[0]}\): .*{message}"):
        verifier.load_model(build_expression(expression, [1], HALF))


@pytest.mark.parametrize("operator", ["MatMul", "Mul", "Div", "Pow"])
def test_huge_product_is_refused_from_its_shape(operator):
    shape = [300, 300] if operator == "MatMul" else [20_000, 1]
    model = build_expression((operator, "x", ("Transpose", "x")), shape)
    with pytest.raises(InputError, match=rf"\({operator}\): with [\d,]+ values or more"):
        verifier.load_model(model)
