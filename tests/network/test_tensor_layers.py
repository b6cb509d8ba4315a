"""Einsum, Attention, RotaryEmbedding, Trilu, CumSum, Resize and Upsample."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.layers import assert_certified_verdicts, assert_encloses_runtime, build_layer_model

import verifier

HALF, SINGLE, DOUBLE = np.float16, np.float32, np.float64
IMAGE = 1, 1, 5, 7
HEADS = 1, 2, 3, 2


def draw_values(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def describe_case(operator, shape, *inputs, opset=23, **attributes):
    """Each of `inputs` is "x", "" for an omitted input, or a constant."""
    names = [value if isinstance(value, str) else f"c{i}" for i, value in enumerate(inputs)]
    constants = {name: value for name, value in zip(names, inputs, strict=True) if name not in "x"}
    return make_node(operator, names, ["y"], **attributes), shape, opset, constants


def describe_resize(sizes, **attributes):
    return describe_case("Resize", IMAGE, "x", "", "", [1, 1, *sizes], **attributes)


def describe_crop(mode):
    region = SINGLE([0, 0, 0.1, -0.2, 1, 1, 1.3, 0.9])
    attributes = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 3.0,
    }
    return describe_case("Resize", IMAGE, "x", region, "", [1, 1, 4, 6], mode=mode, **attributes)


CASES = {
    "einsum constant": describe_case(
        "Einsum", (2, 3), "x", draw_values(4, 3), equation="bi,oi->bo"
    ),
    "einsum batch": describe_case(
        "Einsum", (2, 3), draw_values(2, 3, 4), "x", equation="bio,bi->ob"
    ),
    "einsum activations": describe_case("Einsum", (2, 3, 2), "x", "x", equation="...ik,...jk"),
    "einsum trace": describe_case("Einsum", (3, 3), "x", equation="ii->"),
    "einsum separate sums": describe_case(
        "Einsum", (2, 3), "x", draw_values(2, 4), equation="ab,cd->ac"
    ),
    "einsum chain": describe_case(
        "Einsum", (3,), draw_values(2, 4), draw_values(4, 3), "x", "x", equation="ij,jk,k,l->il"
    ),
    "cumsum": describe_case("CumSum", (150, 1), "x", 0),
    "cumsum reverse": describe_case("CumSum", (2, 5), "x", -1, exclusive=1, reverse=1),
    "trilu": describe_case("Trilu", (2, 3, 4), "x", -1),
    "attention": describe_case("Attention", HEADS, "x", "x", "x"),
    "attention causal": describe_case("Attention", HEADS, "x", "x", "x", is_causal=1, softcap=2.0),
    "attention mask": describe_case(
        "Attention", (1, 3, 4), "x", "x", "x", ~np.eye(3, dtype=bool), q_num_heads=2, kv_num_heads=2
    ),
    "attention groups": describe_case(
        "Attention", HEADS, "x", *[draw_values(1, 1, 4, 2)] * 2, draw_values(3, 4), scale=0.3
    ),
    "rotary": describe_case(
        "RotaryEmbedding", HEADS, "x", draw_values(5, 1), draw_values(5, 1), [[4, 0, 2]]
    ),
    "upsample": describe_case("Upsample", IMAGE, "x", SINGLE([1, 1, 2, 3]), opset=9, mode="linear"),
    "upsample nearest": describe_case("Upsample", IMAGE, "x", opset=7, scales=[1.0, 1.0, 2.0, 2.0]),
    "resize scales": describe_case(
        "Resize", IMAGE, "x", "", SINGLE([1.7, 0.6]), mode="linear", axes=[2, 3]
    ),
    "resize long": describe_case("Resize", (1, 150), "x", "", "", [1, 211], mode="linear"),
    "resize corners": describe_resize(
        [9, 3], mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "resize cubic": describe_resize([8, 11], mode="cubic"),
    "resize cubic inside": describe_resize(
        [8, 4], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5
    ),
    "resize antialias": describe_resize([2, 3], mode="linear", antialias=1),
    "resize cubic antialias": describe_resize([3, 9], mode="cubic", antialias=1, exclude_outside=1),
    "crop linear": describe_crop("linear"),
    "crop nearest": describe_crop("nearest"),
}
TYPED_CASES = [
    *((name, dtype) for name in CASES for dtype in (HALF, SINGLE)),
    *((name, DOUBLE) for name in CASES if name.startswith(("einsum", "cumsum", "trilu"))),
]


def build_case(name, dtype):
    node, shape, opset, constants = CASES[name]
    return build_layer_model([node], shape, dtype, opset, **constants), shape


@pytest.mark.parametrize(("name", "dtype"), TYPED_CASES)
def test_enclosure_holds_runtime_values(name, dtype):
    model, shape = build_case(name, dtype)
    values = draw_values(*shape)
    assert_encloses_runtime(model, [values, values / 1000], 20 if dtype == HALF else 1e-2)
    assert_encloses_runtime(model, [values * 6, values + 8])


@pytest.mark.parametrize(
    "name",
    [
        *("einsum activations", "cumsum", "trilu", "attention", "attention causal", "rotary"),
        *("resize cubic", "upsample", "crop linear"),
    ],
)
def test_verdicts_are_certified(name, tmp_path):
    model, shape = build_case(name, SINGLE)
    assert_certified_verdicts(model, draw_values(*shape), tmp_path, margin=0.2)


def test_oversized_interpolation_is_refused_from_its_shape():
    node, shape, opset, constants = describe_resize([10_000, 10_000], mode="linear")
    with pytest.raises(verifier.InputError, match=r"\(Resize\): with 100,000,000 values"):
        verifier.load_model(build_layer_model([node], shape, SINGLE, opset, **constants))
