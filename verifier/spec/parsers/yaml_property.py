"""Properties written in YAML: a box with conditions, or robustness about points in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.spec.builders import box_property, check_box, count_assumed_inputs, robustness
from verifier.spec.parsers.points import read_points
from verifier.spec.property import Property
from verifier.validation import read_yaml

_NORMS = {"2": 2.0, "2.0": 2.0, "inf": np.inf, "infinity": np.inf}


def _check_intervals(box: list[tuple[float, float]]) -> list[tuple[float, float]]:
    check_box(*np.reshape(box, (-1, 2)).T)
    return box


def _check_not_empty[Value](value: Value) -> Value:
    if value == []:
        raise ValueError("the list is empty, so no query would be verified")
    return value


def _parse_norm(value: object) -> float:
    name = str(value).lower().removeprefix("l").lstrip("-_.")
    if name not in _NORMS:
        raise ValueError(f"expected 2 or inf, not {value!r}")
    return _NORMS[name]


Norm = Annotated[float, BeforeValidator(_parse_norm)]
Index = Annotated[int, Field(ge=0)]
Radius = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Box = Annotated[list[tuple[float, float]], AfterValidator(_check_intervals)]


class Robustness(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    points: str = Field(description="A .npy or .csv file with one point a row")
    radius: Annotated[Radius | list[Radius], AfterValidator(_check_not_empty)]
    rows: Annotated[list[Index] | None, AfterValidator(_check_not_empty)] = Field(
        None, description="The points to take, from 0; by default all"
    )
    label: Index | list[Index] | None = Field(None, description="By default, the model's own")
    label_column: int | None = Field(None, description="The column of `points` with the label")
    header: bool | None = Field(
        None, description="Whether a .csv file's first row names its columns"
    )
    clip: tuple[float, float] | None = None
    norm: Norm = Field(np.inf, description="The norm of `radius`: 2 or inf")


class WrittenProperty(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    format: Literal[1] = 1
    name: str | None = None
    box: Box | None = Field(None, description="[lower, upper] for each input")
    assume: str | list[str] = []
    ensure: str | list[str] = []
    robustness: Robustness | None = None

    @model_validator(mode="after")
    def _check_property_kind(self) -> Self:
        if not ((self.box or self.assume) and self.ensure) and not self.robustness:
            raise ValueError("a property needs either 'box' and 'ensure', or 'robustness'")
        if self.robustness and (self.box or self.ensure or self.assume):
            raise ValueError("'robustness' cannot be combined with 'box', 'assume' or 'ensure'")
        return self


@dataclass(frozen=True)
class RobustnessQuery:
    """One robustness query. It is much smaller than the Property that is built from it."""

    point: Floats
    radius: float
    label: int | None
    clip: tuple[float, float] | None
    norm: float = np.inf


def expand_property(
    specification: WrittenProperty, base_directory: Path
) -> Iterator[tuple[str, WrittenProperty | RobustnessQuery]]:
    """Yield each query of `specification`, with a name suffix that distinguishes it."""
    return (
        expand_sweep(specification.robustness, base_directory)
        if specification.robustness
        else iter([("", specification)])
    )


def expand_sweep(sweep: Robustness, base_directory: Path) -> Iterator[tuple[str, RobustnessQuery]]:
    path = base_directory / sweep.points
    points, labels = _read_labelled_points(sweep, path)
    for row in range(len(points)) if sweep.rows is None else sweep.rows:
        if row >= len(points):
            raise InputError(f"{path}: has no row {row}; its {len(points)} rows count from 0")
        for radius in sweep.radius if isinstance(sweep.radius, list) else [sweep.radius]:
            yield (
                f"[row {row}, radius {radius}]",
                RobustnessQuery(points[row], radius, labels[row], sweep.clip, sweep.norm),
            )


def build_property(query: WrittenProperty | RobustnessQuery, source: str) -> Property:
    try:
        if isinstance(query, RobustnessQuery):
            prop = robustness(query.point, query.radius, query.label, query.clip, norm=query.norm)
        else:
            box = query.box or [(-np.inf, np.inf)] * count_assumed_inputs(query.assume)
            lower, upper = np.transpose(box)
            prop = box_property(lower, upper, ensure=query.ensure, assume=query.assume)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    return replace(prop, source=source)


def read_property(path: Path) -> Property:
    queries = list(expand_property(read_yaml(WrittenProperty, path), path.parent))
    if len(queries) != 1:
        raise InputError(
            f"{path}: contains {len(queries)} queries; choose 'rows', or list it in a job"
        )
    return build_property(queries[0][1], str(path))


def _read_labelled_points(sweep: Robustness, path: Path) -> tuple[Floats, list[int | None]]:
    points = read_points(path, sweep.header, sweep.label_column)
    if sweep.label_column is None:
        labels = sweep.label if isinstance(sweep.label, list) else [sweep.label] * len(points)
        if len(labels) != len(points):
            raise InputError(
                f"{path}: has {len(points)} points, but there are {len(labels)} labels"
            )
        return points, list(labels)
    if sweep.label is not None or not -points.shape[1] <= sweep.label_column < points.shape[1]:
        raise InputError(f"{path}: 'label_column' must be one of its columns, and excludes 'label'")
    column = points[:, sweep.label_column]
    if (column % 1 != 0).any():
        raise InputError(f"{path}: column {sweep.label_column} has a label that is not an integer")
    return np.delete(points, sweep.label_column, axis=1), column.astype(int).tolist()
