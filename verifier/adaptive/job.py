"""A YAML file of cost analyses, format 1."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from verifier.adaptive.analysis import CostAnalyser, CostResult
from verifier.adaptive.cost_model import CostModel, load_cost_model
from verifier.adaptive.gate_file import Cost, Gates
from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.jobs.schema import Changes, Name, Seconds
from verifier.settings import Settings
from verifier.spec.builders import build_input_set
from verifier.spec.formula import Formula
from verifier.spec.parsers.yaml_property import Robustness, expand_sweep
from verifier.validation import read_yaml

COST_FORMAT = 1


class Analysis(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: Name | None = None
    network: str
    gates: str | Gates | None = Field(None, description="By default, the model's own")
    around: Robustness | None = Field(None, description="Points and a radius")
    box: list[tuple[float, float]] | None = Field(None, description="[lower, upper] for each input")
    assume: str | list[str] = []
    budget: Cost | None = None
    penalty: Annotated[float, Field(gt=0, le=1e30)] | None = None

    @model_validator(mode="after")
    def _validate_input_set(self) -> Self:
        if bool(self.around) == bool(self.box):
            raise ValueError("an analysis needs either 'around' or 'box'")
        if "budget" in self.model_fields_set and self.budget is None:
            raise ValueError("'budget' is empty; give a number, or remove the key")
        return self


class CostJob(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    format: Literal[1] = 1
    timeout: Seconds = Field(60, description="Seconds for each input set")
    settings: Changes = Field(default_factory=dict)
    analyses: list[Analysis] = Field(min_length=1)


@dataclass(frozen=True)
class CostReport:
    """One analysis: a result for its box, or for each point and radius."""

    name: str
    network: str
    results: tuple[tuple[str, CostResult], ...]

    def record(self) -> dict[str, Any]:
        results = [{"set": label, **result.record()} for label, result in self.results]
        return {"name": self.name, "network": self.network, "results": results}


def run_costs(
    job: str | os.PathLike[str],
    timeout: float | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[CostReport]:
    """Run a file of analyses. `timeout` and `settings` override the file's. Raises InputError."""
    path = Path(job)
    specification = read_yaml(CostJob, path)
    resolved_settings = Settings().with_changes({**specification.settings, **(settings or {})})
    set_timeout = specification.timeout if timeout is None else timeout
    # Everything is loaded first, so that an error in any analysis is reported before solving.
    loaded = []
    load_seconds = []
    for analysis in specification.analyses:
        start = monotonic()
        loaded.append(_load_analysis(analysis, path))
        load_seconds.append(monotonic() - start)
    reports = []
    done = 0
    total = sum(len(input_sets) for _, input_sets in loaded)
    for analysis, (cost_model, input_sets), elapsed in zip(
        specification.analyses, loaded, load_seconds, strict=True
    ):
        name = analysis.name or analysis.network
        results = []
        analyser = CostAnalyser(
            cost_model, analysis.budget, analysis.penalty, set_timeout, resolved_settings
        )
        for label, build_set in input_sets:
            progress(done, total)
            try:
                start = monotonic() - elapsed  # the first set's time limit includes the loading
                condition, centre = build_set()
                results.append((label, analyser(condition, centre, monotonic() - start)))
            except InputError as error:
                raise InputError(f"{path}: {name} {label}: {error}") from error
            done += 1
            elapsed = 0.0
        reports.append(CostReport(name, analysis.network, tuple(results)))
    return reports


def _load_analysis(
    analysis: Analysis, path: Path
) -> tuple[CostModel, list[tuple[str, Callable[[], tuple[Formula, Floats]]]]]:
    """Load the cost model. Input sets are built lazily, as they are much larger than points."""
    gates = path.parent / analysis.gates if isinstance(analysis.gates, str) else analysis.gates
    cost_model = load_cost_model(path.parent / analysis.network, gates)
    build_set = partial(build_input_set, cost_model.network.input_count, assume=analysis.assume)
    if analysis.around:
        balls = expand_sweep(analysis.around, path.parent)
        input_sets = [
            (label, partial(build_set, b.point, b.radius, b.clip, norm=b.norm))
            for label, b in balls
        ]
    else:
        lower, upper = np.transpose(analysis.box or [])
        input_sets = [("[box]", partial(build_set, None, None, (lower, upper)))]
    try:
        if not input_sets:
            raise InputError("'rows' or 'radius' is empty")
        input_sets[0][1]()
    except InputError as error:
        raise InputError(f"{path}: {analysis.name or analysis.network}: {error}") from error
    return cost_model, [*input_sets]
