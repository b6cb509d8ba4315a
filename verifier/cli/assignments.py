"""Writes a counterexample in the formats of the VNN-LIB 2.0 standard."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from verifier.errors import InputError
from verifier.files import report_write_errors, require_replaceable, write_atomically
from verifier.result import Assignment, Counterexample
from verifier.spec.loading import load_property


def format_assignments(counterexample: Counterexample) -> str:
    lines = []
    for assignment in counterexample.assignments:
        lines.append(
            f"{assignment.name} {assignment.element_type} [{','.join(map(str, assignment.shape))}]"
        )
        lines += _format_values(assignment)
    return "\n".join(lines)


def check_output_directory(directory: Path, query: Path, inputs: Sequence[Path]) -> None:
    """Raise InputError if `write_assignments` would fail, or replace an unrelated file.

    `query` declares the tensor names. No file in `inputs` may be replaced.
    """
    ancestor = next(
        candidate for candidate in (directory, *directory.absolute().parents) if candidate.exists()
    )
    if not ancestor.is_dir():
        raise InputError(f"{directory}: cannot be written: {ancestor} is not a directory")
    if not any(directory.glob("*.pb", case_sensitive=False)):
        return  # avoids parsing the query twice
    for network in load_property(query).networks:
        for tensor in (*network.inputs, *network.hidden, *network.outputs):
            path = _get_tensor_path(directory, tensor.name)
            has_type = partial(_is_tensor, tensor.name)
            require_replaceable(path, f"an assignment of {tensor.name}", has_type, inputs)


def write_assignments(counterexample: Counterexample, directory: Path) -> None:
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    for assignment in counterexample.assignments:
        values = np.array(assignment.values, _get_dtype(assignment)).reshape(assignment.shape)
        tensor = numpy_helper.from_array(values, assignment.name)
        write_atomically(_get_tensor_path(directory, assignment.name), tensor.SerializeToString())


def _get_tensor_path(directory: Path, name: str) -> Path:
    return directory / f"{quote(name, safe='')}.pb"


def _is_tensor(name: str, data: bytes) -> bool:
    try:
        return bool(TensorProto.FromString(data).name == name)
    except DecodeError:
        return False


def _get_dtype(assignment: Assignment) -> np.dtype[np.generic]:
    return np.dtype(assignment.element_type.lower().replace("real", "float64"))


def _format_values(assignment: Assignment) -> list[str]:
    """Format the values of `assignment` without exponents, as the standard requires."""
    trim: Literal["-", "0"] = "-" if _get_dtype(assignment).kind == "i" else "0"
    return [np.format_float_positional(value, trim=trim) for value in assignment.values]
