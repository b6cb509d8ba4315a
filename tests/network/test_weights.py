"""Side files and sparse tensors, compared with onnxruntime."""

import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from support.models import build_graph_model

from verifier import InputError
from verifier.jobs.fingerprints import Fingerprints
from verifier.network.model import flatten_variables, load_model

WEIGHTS = np.array([[0, 3], [-2, 0]], np.float32)
POINT = np.array([[1, -2], [3, 4]], np.float32)
SCOPES = ["initializer", "constant", "branch initializer", "branch constant", "function"]


def make_model(tensor, scope):
    """y = x + w, where the dense or sparse `tensor` is stored in `scope`."""
    is_sparse = isinstance(tensor, onnx.SparseTensorProto)
    result = helper.make_tensor_value_info("sum", TensorProto.FLOAT, [2, 2])
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["sum"])], "add", [], [result])
    if "initializer" in scope:
        (graph.sparse_initializer if is_sparse else graph.initializer).append(tensor)
    else:
        attribute = {"sparse_value" if is_sparse else "value": tensor}
        graph.node.insert(0, helper.make_node("Constant", [], ["w"], **attribute))
    model = build_graph_model([], {"x": [2, 2]}, ())
    if scope == "function":
        function = helper.make_function(
            "local", "F", ["x"], ["sum"], graph.node, model.opset_import
        )
        model.functions.append(function)
        model.opset_import.add(domain="local", version=1)
        model.graph.node.append(helper.make_node("F", ["x"], ["y"], domain="local"))
    elif "branch" in scope:
        otherwise = helper.make_graph(
            [helper.make_node("Neg", ["x"], ["sum"])], "neg", [], [result]
        )
        model.graph.node.extend(
            [
                helper.make_node("ReduceSum", ["x"], ["total"], keepdims=0),
                helper.make_node("Constant", [], ["zero"], value_float=0.0),
                helper.make_node("Greater", ["total", "zero"], ["c"]),
                helper.make_node("If", ["c"], ["y"], then_branch=graph, else_branch=otherwise),
            ]
        )
    else:
        model.graph.MergeFrom(graph)
        return model
    model.graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, [2, 2]))
    return model


def save_model(directory, scope="initializer", location="w.bin", **entries):
    directory.mkdir(exist_ok=True)
    tensor = numpy_helper.from_array(WEIGHTS, "w")
    (directory / "w.bin").write_bytes(bytes(8) + tensor.raw_data + bytes(4))
    external_data_helper.set_external_data(tensor, location, offset=8)
    tensor.ClearField("raw_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    (directory / "model.onnx").write_bytes(make_model(tensor, scope).SerializeToString())
    return directory / "model.onnx"


def link_model(directory, link_model_file, link_side_file):
    save_model(directory / "blobs")
    (directory / "snapshot").mkdir()
    link_model_file(directory / "blobs/model.onnx", directory / "snapshot/model.onnx")
    link_side_file(directory / "blobs/w.bin", directory / "snapshot/w.bin")
    return directory / "snapshot/model.onnx"


def assert_equals_onnxruntime(path):
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": POINT})
    model = load_model(path)
    values = model.network.evaluate(POINT.reshape(1, -1).astype(float))
    assert (expected == POINT + WEIGHTS).all()
    assert values[flatten_variables(model.outputs), 0].tolist() == expected.ravel().tolist()


@pytest.mark.parametrize("scope", SCOPES)
def test_side_file_is_read_and_fingerprinted_in_every_scope(tmp_path, scope):
    path = save_model(tmp_path, scope)
    assert_equals_onnxruntime(path)
    assert list(Fingerprints().hash_model(path)) == ["model.onnx", "w.bin"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_linked_side_file_is_read_and_its_change_is_detected(tmp_path, link):
    path = link_model(tmp_path, link, link)
    fingerprints = Fingerprints()
    assert_equals_onnxruntime(path)
    before = fingerprints.hash_model(path)["w.bin"]
    (tmp_path / "blobs/w.bin").write_bytes(bytes(24))
    assert fingerprints.hash_model(path)["w.bin"] not in (before, None)


def test_link_that_onnxruntime_refuses_is_neither_read_nor_fingerprinted(tmp_path):
    path = link_model(tmp_path, shutil.copy, os.symlink)
    with pytest.raises(Exception, match="escapes model directory"):
        onnxruntime.InferenceSession(path)
    with pytest.raises(InputError, match=r"'w\.bin' links to .* outside"):
        load_model(path)
    assert list(Fingerprints().hash_model(path)) == ["model.onnx"]


@pytest.mark.parametrize("location", ["../other/w.bin", "a/../../other/w.bin", "{}/other/w.bin"])
def test_location_outside_the_directory_is_refused(tmp_path, location):
    save_model(tmp_path / "other")
    path = save_model(tmp_path / "model", location=location.format(tmp_path))
    with pytest.raises(InputError, match="is not a relative path inside"):
        load_model(path)
    assert list(Fingerprints().hash_model(path)) == ["model.onnx"]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"length": "20"}, "has 16 bytes, but length=20"),
        ({"offset": "16"}, "does not have 16 bytes at offset 16"),
        ({"offset": "-1"}, "at offset -1"),
        ({"compression": "zip"}, "unknown key 'compression'"),
        ({"location": "."}, "not a regular file"),
    ],
)
def test_invalid_external_data_is_refused(tmp_path, entries, cause):
    with pytest.raises(InputError, match=cause):
        load_model(save_model(tmp_path, **entries))


def make_sparse_tensor(indices, shape=(2, 2)):
    values = numpy_helper.from_array(np.array([3, -2], np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_tensor_is_read_in_every_scope(tmp_path, scope, indices):
    """onnxruntime may crash on a sparse tensor in a function, so it is given only the dense one."""
    onnx.save(make_model(make_sparse_tensor(indices), scope), tmp_path / "model.onnx")
    model = load_model(tmp_path / "model.onnx")
    point = POINT.ravel().astype(float)
    values = model.network.evaluate(point[None])[flatten_variables(model.outputs), 0]
    assert values.tolist() == model.run(point).tolist() == (POINT + WEIGHTS).ravel().tolist()


@pytest.mark.parametrize("scope", SCOPES)
def test_oversized_sparse_tensor_is_refused(scope):
    with pytest.raises(InputError, match=r"\[40000, 40000\].*past the limit"):
        load_model(make_model(make_sparse_tensor([1, 2], (40_000, 40_000)), scope))


@pytest.mark.parametrize("indices", [[1, 4], [-1, 2], [[0, 2], [1, 0]], [1, 2, 3]])
def test_invalid_sparse_indices_are_refused(indices):
    with pytest.raises(InputError, match=r"'w' is damaged|onnxruntime refuses"):
        load_model(make_model(make_sparse_tensor(indices), "initializer"))
