"""Proved bounds on the outputs of a model over a box of inputs, without a search."""

import math
from dataclasses import dataclass
from time import monotonic

import numpy as np
from numpy.typing import ArrayLike

from verifier.api.arithmetic import get_arithmetic
from verifier.api.input_rounding import bound_cast_error, include_cast_inputs
from verifier.api.linear_bounds import LinearTermBounder
from verifier.api.warm_up import prepare_kernels
from verifier.arrays import Floats
from verifier.errors import InputError, check_timeout
from verifier.network.model import Model, ModelSource, flatten_variables, load_model
from verifier.settings import Settings
from verifier.spec.builders import build_input_set
from verifier.spec.formula import Atom


@dataclass(frozen=True, eq=False)
class OutputBounds:
    """lower <= y <= upper for every input in the box, where y is the flattened output."""

    lower: Floats
    upper: Floats
    arithmetic: str  # that the bounds cover: `real`, or the model's floating-point type


@dataclass(frozen=True, eq=False)
class AffineBounds:
    """lower_matrix @ x + lower_offset <= y <= upper_matrix @ x + upper_offset on the box.

    x and y are the flattened input and output, and the matrices are outputs x inputs.
    """

    lower_matrix: Floats
    lower_offset: Floats
    upper_matrix: Floats
    upper_offset: Floats
    arithmetic: str  # that the bounds cover: `real`, or the model's floating-point type


def compute_bounds(
    network: ModelSource,
    lower: ArrayLike,
    upper: ArrayLike,
    settings: Settings | None = None,
    timeout: float | None = None,
) -> OutputBounds:
    """Bound each output of `network` for the inputs from `lower` to `upper`.

    Each limit is one number, or one for each input. The bounds include onnxruntime's rounding
    unless `settings.arithmetic` is `real`, and are infinite if a value may overflow. After
    `timeout` seconds, looser bounds are returned. Raises InputError.
    """
    task = _prepare_task(network, lower, upper, settings or Settings(), timeout)
    bounds = task.bounder.compute_bounds(task.box, task.deadline)
    return OutputBounds(bounds[0], bounds[1], task.arithmetic)


def compute_affine_bounds(
    network: ModelSource,
    lower: ArrayLike,
    upper: ArrayLike,
    settings: Settings | None = None,
    timeout: float | None = None,
) -> AffineBounds:
    """Bound each output of `network` by affine functions of the inputs from `lower` to `upper`.

    The parameters and the arithmetic are as for `compute_bounds`. If a value may overflow, the
    offsets are infinite. Raises InputError, also for a network with gates.
    """
    task = _prepare_task(network, lower, upper, settings or Settings(), timeout)
    if task.model.network.is_gated:
        raise InputError(
            f"{task.model.name}: has gates, for which there are no affine bounds; "
            "use compute_bounds"
        )
    matrices, offsets = task.bounder.compute_affine_bounds(task.box, task.deadline)
    if task.arithmetic != "real" and matrices.any():
        # The forms are in the model's input, cast(x). For x itself, they move by |matrix| @ error.
        shifts = np.abs(matrices) @ bound_cast_error(task.model, task.box)
        offsets = np.array([offsets[0] - shifts[0], offsets[1] + shifts[1]])
    return AffineBounds(matrices[0], offsets[0], matrices[1], offsets[1], task.arithmetic)


@dataclass(frozen=True, eq=False)
class _BoundingTask:
    model: Model
    box: Floats  # contains the caller's box, and in floating point also its cast
    bounder: LinearTermBounder
    deadline: float
    arithmetic: str


def _prepare_task(
    source: ModelSource,
    lower: ArrayLike,
    upper: ArrayLike,
    settings: Settings,
    timeout: float | None,
) -> _BoundingTask:
    check_timeout(timeout)
    prepare_kernels()
    deadline = monotonic() + (timeout or math.inf)
    model = load_model(source)
    terms = _build_output_terms(model)
    input_count = model.network.input_count
    build_input_set(input_count, None, None, (lower, upper), ())  # validates the limits
    box: Floats = np.empty((2, input_count))
    box[0] = np.ravel(lower)
    box[1] = np.ravel(upper)
    if settings.arithmetic != "real":
        box = include_cast_inputs(model, box)
    bounder = LinearTermBounder(model.network, terms, box, settings)
    return _BoundingTask(model, box, bounder, deadline, get_arithmetic(model.network, settings))


def _build_output_terms(model: Model) -> list[Atom]:
    """Raise InputError if an output is a class label, or cannot be verified."""
    for port in model.outputs:
        for variable in port.variables.ravel().tolist():
            placeholder = model.network.output_placeholders.get(variable)
            if placeholder and (placeholder.refusal or placeholder.labels):
                cause = placeholder.refusal or "an ArgMax or an ArgMin; export the scores instead"
                raise InputError(
                    f"{model.name}: output '{port.name}' cannot be bounded, because of {cause}"
                )
    return [Atom((column,), (1.0,), 0.0) for column in flatten_variables(model.outputs).tolist()]
