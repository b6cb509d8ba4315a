"""Weights in side files (ONNX external data), under onnxruntime's rules for their locations."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from verifier.errors import InputError
from verifier.network.onnx.traversal import iterate_subgraphs

_KEYS = ("location", "offset", "length", "checksum", "prepacked")
_PACKED_TYPE = re.compile(r"(?:INT|FLOAT)([246])(?!\d)")  # such as UINT4: the group is its bits


def list_side_files(model: onnx.ModelProto, model_path: Path) -> list[str]:
    """List the side files that loading may read, relative to the directory of `model_path`."""
    names = set()
    for tensor in _find_external_tensors(model):
        with suppress(OSError, ValueError):  # loading the model reports the cause
            names.add(_validate_location(_get_entries(tensor), model_path))
    return sorted(names)


def embed_side_files(model: onnx.ModelProto, model_path: Path, max_bytes: int) -> bool:
    """Read the external tensors of `model` into it. Return whether there were any."""
    tensors = _find_external_tensors(model)
    try:
        lengths = [_get_length(tensor) for tensor in tensors]
        if sum(lengths) > max_bytes:
            raise InputError(f"{sum(lengths):,} bytes are past the limit of {max_bytes:,}")
        for tensor, length in zip(tensors, lengths, strict=True):
            tensor.raw_data = _read_tensor(tensor, length, model_path)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except (OSError, ValueError) as error:
        raise InputError(f"its side file of weights cannot be read: {error}") from error
    return bool(tensors)


def _find_external_tensors(model: onnx.ModelProto) -> list[TensorProto]:
    return [t for t in _iterate_tensors(model) if t.data_location == TensorProto.EXTERNAL]


def _iterate_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    function_nodes = [node for function in model.functions for node in function.node]
    graphs = [model.graph, *iterate_subgraphs([*model.graph.node, *function_nodes])]
    nodes = [node for graph in graphs for node in graph.node] + function_nodes
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    sparse_tensors = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("sparse_tensor"):
            sparse_tensors.append(attribute.sparse_tensor)
    for tensor in sparse_tensors:
        yield from (tensor.values, tensor.indices)


def _get_entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _validate_location(entries: dict[str, str], model_path: Path) -> str:
    """Return the normalised location, if it is inside the model's directory.

    Where the model is a symbolic link, as in the Hugging Face cache, a side file may also be a link
    into the directory of the model's target. So a model cannot make any other file be read or sent.
    """
    location = entries.get("location", "")
    normalised = Path(os.path.normpath(location))
    directory = model_path.parent
    if normalised.anchor or ".." in normalised.parts:
        raise InputError(f"location '{location}' is not a relative path inside '{directory}'")
    target = (directory / location).resolve()
    roots = directory.resolve(), model_path.resolve().parent
    if target != (directory / normalised).resolve() or not any(map(target.is_relative_to, roots)):
        raise InputError(f"location '{location}' links to '{target}', outside '{directory}'")
    return normalised.as_posix()


def _get_length(tensor: TensorProto) -> int:
    """Return the tensor's size in bytes, which a stated `length` other than 0 must equal."""
    if tensor.data_type not in helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise InputError(f"tensor '{tensor.name}' has an invalid type or shape")
    packed = _PACKED_TYPE.search(TensorProto.DataType.Name(tensor.data_type))
    item_size = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    bit_count = math.prod(tensor.dims) * (int(packed[1]) if packed else 8 * item_size)
    length = (bit_count + 7) // 8
    if (stated := int(_get_entries(tensor).get("length", 0))) not in (0, length):
        raise InputError(f"tensor '{tensor.name}' has {length:,} bytes, but length={stated}")
    return length


def _read_tensor(tensor: TensorProto, length: int, model_path: Path) -> bytes:
    entries = _get_entries(tensor)
    if unknown_keys := [key for key in entries if not key.startswith(_KEYS)]:
        raise InputError(f"tensor '{tensor.name}' has the unknown key '{unknown_keys[0]}'")
    path = model_path.parent / _validate_location(entries, model_path)
    if not path.is_file():  # a pipe would block
        raise InputError(f"'{path}' is missing, or is not a regular file")
    offset = int(entries.get("offset", 0))
    if not 0 <= offset <= path.stat().st_size - length:
        raise InputError(f"'{path}' does not have {length:,} bytes at offset {offset:,}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
