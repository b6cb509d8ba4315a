"""Reads an ONNX model: its file, its side files and its local functions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import helper

from verifier.errors import InputError
from verifier.files import read_bytes
from verifier.network.onnx.functions import MAX_GRAPH_DEPTH, inline_functions
from verifier.network.onnx.side_files import embed_side_files, list_side_files
from verifier.network.onnx.size_limits import check_size
from verifier.network.onnx.sparse_tensors import densify_tensors
from verifier.network.runtime import find_newest_opset

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's own limit
MIN_OPSET = 7


@dataclass(frozen=True, eq=False)
class ParsedModel:
    name: str
    proto: onnx.ModelProto  # for lowering: functions are inlined, and sparse tensors are dense
    serialised: bytes  # for onnxruntime: the user's own nodes and functions, with all weights
    output_count: int  # the model's own outputs, which precede the hidden tensors


def read_model(source: Path | onnx.ModelProto, hidden: Sequence[str] = ()) -> ParsedModel:
    """Read `source`, and append the tensors named in `hidden` to its outputs."""
    if isinstance(source, Path):
        name = str(source)
        path = source
        data = read_bytes(source, MAX_MODEL_BYTES)
    else:  # its side files are relative to the working directory
        name = source.graph.name
        path = Path("<memory>")
        data = _serialise(source)
    try:
        proto = _parse(data)
        has_side_files = embed_side_files(proto, path, MAX_MODEL_BYTES)
        output_count = len(proto.graph.output)
        output_names = {info.name for info in proto.graph.output}
        extra = [tensor for tensor in dict.fromkeys(hidden) if tensor not in output_names]
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, extra))
        if extra or has_side_files:
            data = _serialise(proto)
        _normalise_opsets(proto)
        if proto.functions:
            inline_functions(proto, MAX_MODEL_BYTES)
        densify_tensors(proto.graph)
        check_size(proto)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return ParsedModel(name, proto, data, output_count)


def find_side_files(path: Path) -> list[str]:
    """List the side files that `read_model` may read, relative to the directory of `path`."""
    with suppress(InputError):  # loading the model reports the cause
        data = read_bytes(path, MAX_MODEL_BYTES)
        return list_side_files(_parse(data), path) if b"location" in data else []
    return []


def _serialise(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (ValueError, EncodeError) as error:
        raise InputError("the model and its weights are past the limit of 2 GiB") from error


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.load_model_from_string(data)
    except DecodeError as error:
        raise InputError(
            "is not an ONNX model, or is truncated, "
            f"or is past the limit of {MAX_GRAPH_DEPTH} nested subgraphs"
        ) from error
    if not (proto.graph.output and proto.opset_import):
        raise InputError("is not an ONNX model, or is truncated")
    return proto


def _normalise_opsets(proto: onnx.ModelProto) -> None:
    """Import each domain once, and always the default domain.

    onnxruntime uses the last version listed for a domain, and its newest for an unlisted domain.
    """
    versions = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in proto.opset_import}
    if "" not in versions:
        versions[""] = find_newest_opset()
    if versions[""] < MIN_OPSET:
        raise InputError(f"uses opset {versions['']}; the oldest supported is {MIN_OPSET}")
    proto.ClearField("opset_import")
    for domain, version in versions.items():
        proto.opset_import.add(domain=domain, version=version)
