"""The range of an expression and the largest safe radius, without an output directory.

The source is an audit file, whose names and units apply, or a model, whose inputs are named x[0],
x[1], ... and whose outputs are named y[0], y[1], ...
"""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from verifier.api.warm_up import prepare_kernels
from verifier.arrays import Floats
from verifier.audit.controller import Controller
from verifier.audit.findings import Finding
from verifier.audit.kinds.base import AuditContext, Requirement
from verifier.audit.kinds.radius import SafeRadius
from verifier.audit.kinds.ranges import DEFAULT_GAP, OutputRange
from verifier.audit.prover import Prover
from verifier.audit.runner import check_requirement
from verifier.audit.schema import DEFAULT_TIMEOUT, AuditDescription
from verifier.audit.signals import InputSignal, ScaledSignal, SystemDescription
from verifier.errors import InputError, check_timeout
from verifier.files import is_yaml
from verifier.network.model import Model, ModelSource, flatten_variables, load_model
from verifier.settings import Settings
from verifier.spec.loading import PropertySource, load_property
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query
from verifier.validation import read_yaml, validate

type Limits = ArrayLike | None
_DEFAULT_MAX_DISTANCE = 1000.0  # from the point, for a model without `lower` or `upper`


def output_range(
    source: ModelSource,
    of: str | Sequence[str] = (),
    *,
    when: str | None = None,
    lower: Limits = None,
    upper: Limits = None,
    box: PropertySource | None = None,
    gap: float = DEFAULT_GAP,
    timeout: float | None = DEFAULT_TIMEOUT,
    settings: Settings | None = None,
) -> dict[str, Finding]:
    """Prove the range of each expression in `of`, by default of each output.

    A model needs `lower` and `upper`, or a property whose input `box` to use. `timeout` is in
    seconds for each expression. The status is `holds` once both bounds are within `gap` of attained
    values; otherwise `range` is wider.
    """
    start = monotonic()
    controller = _load_audit_controller(source, lower, upper, box)
    if controller is None:
        model = load_model(source)
        if box is not None:
            if not len(problem := build_problem(bind_query(load_property(box), model))):
                raise InputError(f"{box}: no input meets its conditions")
            lower, upper = problem.box
        if lower is None or upper is None:
            raise InputError(f"{model.name}: give lower and upper limits for its inputs, or a box")
        controller = _build_default_controller(model, lower, upper)
    texts = [of] if isinstance(of, str) else of or list(controller.system.outputs)
    fields = [{"range": text, "when": when, "gap": gap} for text in texts]
    findings = _check_requirements(OutputRange, fields, controller, timeout, settings, start)
    return dict(zip(texts, findings, strict=True))


def safe_radius(
    source: ModelSource,
    point: ArrayLike | Mapping[str, float],
    ensure: str | None = None,
    *,
    per: ArrayLike | Mapping[str, float] | None = None,
    lower: Limits = None,
    upper: Limits = None,
    choose: Literal["highest", "lowest"] = "highest",
    gap: float = DEFAULT_GAP,
    timeout: float | None = DEFAULT_TIMEOUT,
    settings: Settings | None = None,
) -> Finding:
    """Find the largest r such that `ensure` holds while each input is within r * `per` of `point`.

    By default the action must not change. A model's action is its label, or the output that
    `choose` selects.
    """
    start = monotonic()
    controller = _load_audit_controller(source, lower, upper)
    if controller is None:
        model = load_model(source)
        centre = _broadcast_to_inputs(point, model.network.input_count, "point")
        lower = centre - _DEFAULT_MAX_DISTANCE if lower is None else lower
        upper = centre + _DEFAULT_MAX_DISTANCE if upper is None else upper
        controller = _build_default_controller(model, lower, upper, choose)
        ensure = ensure or _build_label_condition(controller, centre)
    names = list(controller.system.variables)
    fields = {"radius": _key_by_input_name(point, names, "point"), "then": ensure, "gap": gap}
    fields["per"] = None if per is None else _key_by_input_name(per, names, "per")
    return _check_requirements(SafeRadius, [fields], controller, timeout, settings, start)[0]


def _check_requirements(
    kind: type[Requirement],
    field_sets: list[dict[str, Any]],
    controller: Controller,
    timeout: float | None,
    settings: Settings | None,
    start: float,
) -> list[Finding]:
    """Check one requirement for each of `field_sets`.

    The time since `start` counts against the first requirement's `timeout`.
    """
    check_timeout(timeout)
    context = AuditContext(controller, lambda _: controller)
    requirements = [validate(kind, {"name": kind.key, **fields}) for fields in field_sets]
    plans = [
        (requirement.build_premise(context), requirement.plan_search(context))
        for requirement in requirements
    ]
    elapsed = monotonic() - start
    findings = []
    prepare_kernels()
    for plan in plans:
        deadline = monotonic() + (timeout or math.inf) - elapsed
        findings.append(check_requirement(*plan, Prover(settings or Settings(), deadline)))
        elapsed = 0.0
    return findings


def _load_audit_controller(source: ModelSource, *limits: object) -> Controller | None:
    """Load the controller of `source` if that is an audit file. Otherwise return None."""
    if not isinstance(source, str | os.PathLike) or not is_yaml(path := Path(source)):
        return None
    if any(limit is not None for limit in limits):
        raise InputError(f"{path}: an audit file defines the ranges; omit lower, upper and box")
    file = read_yaml(AuditDescription, path)
    if not file.network:
        raise InputError(f"{path}: names no 'network'")
    return Controller(load_model(path.parent / file.network), file)


def _build_default_controller(
    model: Model,
    lower: ArrayLike,
    upper: ArrayLike,
    choose: Literal["highest", "lowest"] | None = None,
) -> Controller:
    input_count = model.network.input_count
    output_count = len(flatten_variables(model.outputs))
    ranges = zip(
        _broadcast_to_inputs(lower, input_count, "lower"),
        _broadcast_to_inputs(upper, input_count, "upper"),
        strict=True,
    )
    inputs = {
        f"x[{i}]": validate(InputSignal, {"range": bounds}, lambda _, i=i: f"x[{i}]: ")  # type: ignore[misc]
        for i, bounds in enumerate(ranges)
    }
    system = SystemDescription.model_construct(
        inputs=inputs,
        outputs={f"y[{k}]": ScaledSignal() for k in range(output_count)},
        choose=choose if output_count > 1 and len(model.outputs) == 1 else None,
    )
    return Controller(model, system)


def _build_label_condition(controller: Controller, centre: Floats) -> str | None:
    """Return the condition that the label is as at `centre`, or None if no output is a label."""
    values = controller.run(centre)
    for (name, placeholder), value in zip(
        controller.output_placeholders.items(), values, strict=True
    ):
        if placeholder and placeholder.labels:
            return f"{name} == {value}"
    return None


def _key_by_input_name(
    values: ArrayLike | Mapping[str, float], names: list[str], parameter_name: str
) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return dict(values)
    return dict(
        zip(names, _broadcast_to_inputs(values, len(names), parameter_name).tolist(), strict=True)
    )


def _broadcast_to_inputs(values: Any, input_count: int, parameter_name: str) -> Floats:
    try:
        return np.broadcast_to(np.asarray(values, np.float64).ravel(), input_count)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{parameter_name}: expected one number, or one for each of {input_count} inputs"
        ) from error
