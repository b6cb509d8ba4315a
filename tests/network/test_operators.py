"""Operator patterns that are easy to misread, and models that are refused."""

import gzip
from itertools import product

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from support.models import build_dense_model, build_graph_model, draw_layers

from verifier import InputError, box_property, load_model, verify
from verifier.network.model import flatten_variables


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_matches_runtime(proto, points=None):
    model = load_model(proto)
    points = sample_normal(4, model.network.input_count) if points is None else points
    actual = model.network.evaluate(points)[flatten_variables(model.outputs)].T
    np.testing.assert_allclose(actual, [model.run(point) for point in points], 1e-4, 1e-4)
    return model


def build_single_node(operator, shape, *constants, opset=17, **attributes):
    named = {f"c{k}": value for k, value in enumerate(constants)}
    nodes = [node(operator, ["x", *named], ["y"], name="only", **attributes)]
    model = build_graph_model(nodes, {"x": shape}, constants=named, opset=opset)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


@pytest.mark.parametrize(("transpose_a", "transpose_b", "side"), list(product((0, 1), repeat=3)))
def test_gemm_matches_runtime_for_every_attribute(transpose_a, transpose_b, side):
    factors = ["w", "x"] if side else ["x", "w"]
    gemm = node(
        "Gemm", [*factors, "b"], ["y"], transA=transpose_a, transB=transpose_b, alpha=0.5, beta=-2.0
    )
    constants = {"w": sample_normal(3, 3), "b": sample_normal(3)}
    assert_matches_runtime(build_graph_model([gemm], {"x": [3, 3]}, constants=constants))


def test_layer_without_bias_inherits_none():
    nodes = [node("Gemm", ["x", "w", "b"], ["h"]), node("Gemm", ["h", "w"], ["y"])]
    constants = {"w": sample_normal(2, 2), "b": [5.0, 7.0]}
    assert_matches_runtime(build_graph_model(nodes, {"x": [1, 2]}, constants=constants))


@pytest.mark.parametrize(
    "model",
    [
        build_single_node("Conv", [1, 2, 4, 4], sample_normal(3, 2, 2, 2)),
        build_single_node(
            "Conv", [1, 4, 9], sample_normal(2, 2, 3), sample_normal(2), group=2, dilations=[2]
        ),
        build_single_node(
            "Conv", [1, 1, 5, 6], sample_normal(2, 1, 2, 3), auto_pad="SAME_LOWER", strides=[2, 1]
        ),
        build_single_node(
            "Conv", [1, 1, 5, 6], sample_normal(2, 1, 2, 3), auto_pad="VALID", strides=[2, 2]
        ),
        build_single_node(
            "Conv", [1, 1, 7], sample_normal(1, 1, 1), auto_pad="SAME_UPPER", strides=[4]
        ),
        build_single_node(
            "ConvTranspose",
            [1, 4, 3],
            sample_normal(4, 3, 2),
            sample_normal(6),
            group=2,
            strides=[2],
        ),
        build_single_node("Reshape", [2, 3], [3, 2], allowzero=1),
        build_single_node("Pad", [3, 4], [1, -1, 0, 2], 1.5),
        build_single_node("Pad", [3, 4], opset=7, pads=[1, 0, 0, 2], value=2.0),
        build_single_node("Clip", [4], opset=7, min=-0.5, max=0.5),
        build_single_node("Clip", [4], -1e30, 0.5),
        build_single_node("Slice", [4, 3], opset=7, starts=[1], ends=[3], axes=[0]),
        build_single_node("ReduceMean", [2, 3, 2], opset=7, axes=[0, 2], keepdims=0),
        build_single_node(
            "Scaler", [1, 2], domain="ai.onnx.ml", offset=[1.0, 2.0], scale=[3.0, 0.5]
        ),
        build_single_node("Shape", [2, 3]),
        build_single_node("Cast", [2], to=TensorProto.DOUBLE),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_single_operator_matches_runtime(model):
    assert_matches_runtime(model)


def test_weights_listed_as_inputs_are_constants():
    nodes = [
        node("Sub", ["x", "mean"], ["centred"]),
        node("Conv", ["centred", "kernel"], ["features"]),
        node("Dropout", ["features"], ["kept", "mask"], ratio=0.5),
        node("Flatten", ["kept"], ["flat"]),
        node("MatMul", ["flat", "w"], ["z"]),
        node("Relu", ["z"], ["h"]),
        node("Flatten", ["h"], ["flat_again"]),
        node("MatMul", ["flat_again", "w"], ["y"]),
    ]
    constants = {
        "mean": sample_normal(1, 1, 1, 5),
        "kernel": sample_normal(3, 1, 1, 5),
        "w": sample_normal(3, 3),
    }
    inputs = {name: value.shape for name, value in constants.items()} | {"x": [1, 1, 1, 5]}
    model = build_graph_model(nodes, inputs, constants=constants, opset=8)
    model.ir_version = 3
    assert assert_matches_runtime(model).network.input_count == 5


def test_inputs_and_outputs_are_numbered_in_the_models_order():
    nodes = [
        node("Concat", ["b", "a"], ["joined"], axis=1),
        node("Clip", ["joined", "low", "high"], ["action"]),
        node("Neg", ["b"], ["value"]),
    ]
    limits = {"low": -1.0, "high": 2.5}
    model = build_graph_model(nodes, {"a": ["n", 2], "b": ["n", 1]}, ("value", "action"), limits)
    result = verify(model, box_property([1, 2, 3], [1, 2, 3], ensure="y[0] > 0"))
    assert result.counterexample.outputs == (-3, 2.5, 1, 2)


@pytest.mark.parametrize("element_type", ["INT8", "UINT8", "INT4"])
@pytest.mark.parametrize("block", [0, 16])
def test_quantised_weights_match_runtime(element_type, block):
    nodes = [
        node("DequantizeLinear", ["q", "scale"], ["w"], axis=0 if block else 1, block_size=block),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    scale = np.full((2, 4) if block else 4, 0.1)
    model = build_graph_model(nodes, {"x": [1, 32]}, constants={"scale": scale}, opset=21)
    steps = (np.arange(128) % 7).tolist()
    weights = helper.make_tensor("q", getattr(TensorProto, element_type), [32, 4], steps)
    model.graph.initializer.append(weights)
    model.ir_version = 10
    # These activations are multiples of max |x| / 127, so the runtime's 8-bit kernel is exact.
    points = np.tile(np.c_[np.full(4, 127), sample_normal(4, 15).round()], 2)
    assert_matches_runtime(model, points)


def test_narrow_spike_behind_average_pooling_is_found():
    nodes = [
        node("Conv", ["x", "slopes", "offsets"], ["z"]),
        node("Relu", ["z"], ["h"]),
        node("Conv", ["h", "tent"], ["spike"]),
        node("AveragePool", ["spike"], ["y"], kernel_shape=[2]),
    ]
    constants = {
        "slopes": np.ones((3, 1, 1)),
        "offsets": -0.3125 + np.array([1, 0, -1]) * 2.0**-14,
        "tent": np.reshape([1, -2, 1], (1, 3, 1)) * 2.0**14,
    }
    model = build_graph_model(nodes, {"x": [1, 1, 2]}, constants=constants)
    assert verify(model, box_property([0, 0], [1, 1], ensure="y[0] <= 0.75"), 30).verdict == "sat"


def build_chain(*nodes, **constants):
    return build_graph_model(list(nodes), {"x": [1, 3]}, constants=constants)


SOFTMAX = node("Softmax", ["x"], ["p"])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (build_single_node("Acos", [2]), r"node 'only' \(Acos\): this operator is not supported"),
        (build_single_node("Relu", [2], domain="custom"), "not supported"),
        (build_single_node("QuantizeLinear", [2], 0.5), "quantised activations"),
        (
            build_single_node("Mul", [2], [1, np.nan]),
            r"'only' \(Mul\): a weight is NaN or infinite",
        ),
        (build_single_node("MatMul", [1, 1], [[np.inf]]), "a weight is NaN or infinite"),
        (build_single_node("Div", [2], [1.0, 0.0]), "a weight is NaN or infinite"),
        (build_single_node("MatMul", [1, 2], sample_normal(3, 2)), r"'only' \(MatMul\)"),
        (build_single_node("Cast", [2], to=TensorProto.INT64), "a cast of activations to INT64"),
        (
            build_single_node(
                "MaxPool", [1, 1, 7], kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"
            ),
            "give explicit pads",
        ),
        (
            build_single_node(
                "ConvTranspose", [1, 1, 3], [[[1.0]]], strides=[2], auto_pad="SAME_UPPER"
            ),
            "give explicit pads",
        ),
        (build_single_node("Relu", [2], opset=6), "opset 6"),
        (build_single_node("Relu", [2**20, 2**20]), "past the limit"),
        (build_single_node("Tile", [2**12], [2**14]), "past the limit"),
        (build_single_node("Expand", [2**12], [2**14, 1]), "past the limit"),
        (build_chain(node("Relu", ["nothing"], ["y"])), "no node computes the tensor 'nothing'"),
        (
            build_chain(node("ArgMax", ["x"], ["p"]), node("Neg", ["p"], ["y"])),
            "only at the model's end",
        ),
        (build_chain(SOFTMAX, node("ArgMin", ["p"], ["y"], axis=1)), "over all its classes"),
        (
            build_chain(
                SOFTMAX,
                node("Gather", ["p", "two"], ["some"], axis=1),
                node("ArgMax", ["some"], ["y"], axis=1),
                two=[0, 1],
            ),
            "over all its classes",
        ),
        (
            build_chain(
                node("NonZero", ["x"], ["indices"]),
                node("Shape", ["indices"], ["shape"]),
                node("Cast", ["shape"], ["y"], to=TensorProto.FLOAT),
            ),
            r"\(NonZero\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_node_and_the_cause(model, cause):
    with pytest.raises(InputError, match=cause):
        load_model(model)


def test_every_truncation_of_a_model_is_refused(tmp_path):
    data = build_dense_model(draw_layers(0, [2, 3, 1])).SerializeToString()
    path = tmp_path / "cut.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=r"cut\.onnx: is not an ONNX model, or is truncated"):
            load_model(path)


def test_gzipped_model_loads_and_damaged_model_is_refused(tmp_path):
    model = build_dense_model(draw_layers(0, [2, 3, 1]))
    path = tmp_path / "modèle un.onnx.gz"
    with pytest.raises(InputError, match="cannot be read: No such file"):
        load_model(path)
    path.write_bytes(gzip.compress(model.SerializeToString()))
    assert load_model(path).network.input_count == 2
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"modèle un\.onnx\.gz: cannot be read"):
        load_model(path)
    model.graph.initializer[0].raw_data = bytes(4)
    onnx.save(model, tmp_path / "short.onnx")
    with pytest.raises(InputError, match="the weights 'w0' are damaged"):
        load_model(tmp_path / "short.onnx")
