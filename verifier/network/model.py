"""A user's ONNX model: its onnxruntime session and its lowered network."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from verifier.arrays import Floats, Ints
from verifier.errors import InputError
from verifier.network.graph import Network
from verifier.network.onnx.loading import read_model
from verifier.network.onnx.lowering import Port, lower_model_variants
from verifier.network.runtime import open_session, run_session
from verifier.network.self_check import check_against_runtime


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    network: Network
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    hidden: tuple[Port, ...]
    session: Any
    source: Path | onnx.ModelProto
    stored_bytes: int
    # The same model with only its basic operators, if they compute some outputs and not others.
    basic_variant: Model | None = None

    def run(self, point: Floats, ports: Sequence[Port] | None = None) -> Floats:
        """Return onnxruntime's flat values of `ports` (by default the outputs) at `point`."""
        with np.errstate(over="ignore"):
            feed = {p.name: np.asarray(point[p.variables]).astype(p.dtype) for p in self.inputs}
        ports = ports or self.outputs
        results = run_session(self.session, [port.name for port in ports], feed)
        return np.concatenate(list(map(_flatten_result, results, ports, strict=True)))


type ModelSource = str | os.PathLike[str] | onnx.ModelProto | Model


def flatten_variables(ports: Sequence[Port]) -> Ints:
    return np.concatenate([port.variables.ravel() for port in ports])


def load_model(source: ModelSource, hidden: Sequence[str] = ()) -> Model:
    """Read a model, and check that its lowered network computes what onnxruntime does.

    `hidden` names inner tensors that a property refers to.
    """
    if isinstance(source, Model):
        if set(hidden) <= {port.name for port in source.hidden}:
            return source
        source = source.source
    source = source if isinstance(source, onnx.ModelProto) else Path(source)
    parsed = read_model(source, hidden)
    name = parsed.name
    data = parsed.serialised
    output_count = parsed.output_count
    try:
        (network, inputs, ports), basic = lower_model_variants(parsed.proto)
        hidden_ports = tuple(port for port in ports if port.name in hidden)
        del parsed  # free one copy of the weights
        session = open_session(data)
        outputs = tuple(ports[:output_count])
        model = Model(
            name, network, tuple(inputs), outputs, hidden_ports, session, source, len(data)
        )
        observed = outputs + hidden_ports
        with np.errstate(all="ignore"):
            check_against_runtime(
                network, flatten_variables(observed), partial(model.run, ports=observed)
            )
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if basic is None:
        return model
    network, _, ports = basic
    hidden_ports = tuple(port for port in ports if port.name in hidden)
    outputs = tuple(ports[:output_count])
    variant = replace(model, network=network, outputs=outputs, hidden=hidden_ports)
    return replace(model, basic_variant=variant)


def load_proto(source: ModelSource) -> tuple[str, onnx.ModelProto]:
    """Return the model's name and a mutable copy, with side files and functions inlined."""
    source = source.source if isinstance(source, Model) else source
    parsed = read_model(source if isinstance(source, onnx.ModelProto) else Path(source))
    return parsed.name, parsed.proto


def _flatten_result(result: Any, port: Port) -> Floats:
    if isinstance(result, list):  # ZipMap: a dictionary of class scores for each sample
        result = [[scores[label] for label in sorted(scores)] for scores in result]
    elif result.dtype.kind == "O":
        positions = {name: position for position, name in enumerate(port.class_names)}
        result = [positions.get(name, np.nan) for name in result.flat]
    return np.asarray(result, np.float64).ravel()
