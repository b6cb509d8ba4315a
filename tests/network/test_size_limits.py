"""Oversized models are refused by `read_model`, which runs before lowering allocates anything."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.models import ROOT, build_graph_model

from verifier import InputError
from verifier.network.model import load_model
from verifier.network.onnx import size_limits
from verifier.network.onnx.loading import read_model
from verifier.network.onnx.lowering import lower_model

SIZE = 40_000
CONSTANTS = {
    "shape": [SIZE, SIZE],
    "cell": [[1.0]],
    "zero": 0,
    "one": 1,
    "size": SIZE,
    "area": SIZE**2,
    "pads": [0, 0, SIZE, SIZE],
    "scales": [float(SIZE)] * 2,
    "row": np.zeros((1, SIZE)),
    "column": np.zeros((SIZE, 1)),
    "indices": np.zeros(SIZE, np.int64),
    "off_on": [0.0, 1.0],
}


def make_model(nodes, outputs=("y",)):
    """The sum of the tensor 'large' is added to x, which has shape [1, 1]."""
    tail = [
        make_node("Cast", ["large"], ["floats"], to=1),
        make_node("ReduceSum", ["floats"], ["total"]),
        make_node("Add", ["x", "total"], ["y"]),
        make_node("Relu", ["x"], ["small"]),
    ]
    return build_graph_model([*nodes, *tail], {"x": [1, 1]}, outputs, CONSTANTS)


@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        ("ConstantOfShape", ["shape"]),
        ("Range", ["zero", "area", "one"]),
        ("Expand", ["cell", "shape"]),
        ("Tile", ["cell", "shape"]),
        ("Pad", ["cell", "pads"]),
        ("Resize", ["cell", "", "scales"]),
        ("Resize", ["x", "", "", "shape"]),
        ("OneHot", ["indices", "size", "off_on"]),
        ("Add", ["row", "column"]),
        ("Equal", ["row", "column"]),
        ("MatMul", ["column", "row"]),
        ("Gather", ["row", "indices"]),
    ],
)
def test_oversized_tensor_is_refused_by_node(operator, inputs):
    model = make_model([make_node(operator, inputs, ["large"], "oversized")], ("small", "y"))
    with pytest.raises(InputError, match=rf"node 'oversized' \({operator}\).*past the limit"):
        read_model(model)


def test_computed_shape_is_evaluated():
    nodes = [
        make_node("Relu", ["x"], ["hidden"]),
        make_node("Shape", ["hidden"], ["ones"]),
        make_node("Cast", ["ones"], ["float_ones"], to=1),
        make_node("Constant", [], ["step"], value_float=1 / SIZE),
        make_node("Div", ["float_ones", "step"], ["float_shape"]),
        make_node("Cast", ["float_shape"], ["computed"], to=7),
        make_node("ConstantOfShape", ["computed"], ["filled"], "oversized"),
        make_node("EyeLike", ["filled"], ["large"]),
    ]
    with pytest.raises(InputError, match=r"node 'oversized'.*past the limit"):
        read_model(make_model(nodes))


def test_computed_constants_share_one_limit():
    nodes = [make_node("Constant", [], ["part"], value_ints=[20_000, 10_000])]
    nodes += [make_node("ConstantOfShape", ["part"], [name], name) for name in "abc"]
    nodes.append(make_node("Sum", list("abc"), ["large"]))
    with pytest.raises(InputError, match=r"node 'c'.*computed constants are past the limit"):
        read_model(make_model(nodes))


def test_oversized_node_that_no_output_needs_is_accepted():
    model = make_model([make_node("ConstantOfShape", ["shape"], ["large"])], ("small",))
    network, _, _ = lower_model(read_model(model).proto)
    assert network.size == 2


def make_convolutions(count, channel_count, outputs):
    """Each layer has channel_count * 2**18 values."""
    nodes = [
        make_node("Conv", [f"t{k}", "w"], [f"t{k + 1}"], f"conv{k + 1}", pads=[1] * 4)
        for k in range(count)
    ]
    nodes.append(make_node("Shape", [f"t{count}"], ["shape"]))
    constants = {"w": np.ones((channel_count, channel_count, 3, 3))}
    return build_graph_model(nodes, {"t0": [1, channel_count, 512, 512]}, outputs, constants)


def test_deep_network_is_refused_at_the_layer_that_passes_the_limit():
    with pytest.raises(InputError, match=r"node 'conv17' \(Conv\).*limit of 16,777,216"):
        read_model(make_convolutions(40, 4, ["t40"]))


def test_wide_layer_is_refused():
    with pytest.raises(InputError, match=r"node 'conv1' \(Conv\).*603,979,776 connections"):
        read_model(make_convolutions(1, 16, ["t1"]))


@pytest.mark.parametrize("output", ["t1", "shape"])
def test_one_output_within_the_limit_is_enough(output):
    assert read_model(make_convolutions(40, 4, ["t40", output])).output_count == 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/fixtures/*.onnx")), ids=lambda p: p.stem)
def test_estimate_never_exceeds_the_lowered_size(path, monkeypatch):
    try:
        network = load_model(path).network
    except InputError as error:
        assert "past the limit" not in str(error)
        return
    monkeypatch.setattr(size_limits, "MAX_VARIABLES", network.size - network.input_count)
    assert read_model(path).output_count > 0
