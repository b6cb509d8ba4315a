"""The part of an audit file that describes the system: signals, definitions and the plant."""

import ast
import keyword
import math
import unicodedata
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from verifier.spec import formula as f
from verifier.spec.parsers.expressions import Grammar, parse_expression
from verifier.spec.polytopes import MAX_INPUT_MAGNITUDE

ACTION = "action"
_ASCII_OPERATORS = str.maketrans(
    {"≤": "<=", "≥": ">=", "≠": "!=", "\u2212": "-", "\u2013": "-", "\xd7": "*", "·": "*"}
)


class ConstantGrammar(Grammar):
    expected = "a number"

    def convert_term(self, node: ast.expr) -> f.Linear:
        is_pi = isinstance(node, ast.Name) and node.id in ("pi", "π")
        return f.build_constant(math.pi) if is_pi else super().convert_term(node)


def _normalise_expression(raw_value: Any) -> Any:
    is_number = isinstance(raw_value, int | float) and not isinstance(raw_value, bool)
    if is_number or isinstance(raw_value, str):
        return str(raw_value).translate(_ASCII_OPERATORS)
    return raw_value


def parse_constant(raw_value: Any) -> Any:
    """Evaluate text such as `2 * pi`. Other values are left for pydantic to validate."""
    if isinstance(raw_value, bool):
        raise ValueError(f"expected a number, not {raw_value}")
    if not isinstance(raw_value, str):
        return raw_value
    text = _normalise_expression(raw_value)
    return float(parse_expression(text, ConstantGrammar().convert_term, "the number").constant)


def _validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the lower bound {bounds[0]:g} exceeds the upper bound {bounds[1]:g}")
    return bounds


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name)  # as Python's parser does


def _validate_signal_name(raw_value: str) -> str:
    name = _normalise_name(raw_value)
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(
            f"'{raw_value}' cannot be a name: use letters, digits and _, and no Python keyword"
        )
    return name


Expression = Annotated[str, BeforeValidator(_normalise_expression)]
Number = Annotated[
    float, Field(ge=-MAX_INPUT_MAGNITUDE, le=MAX_INPUT_MAGNITUDE), BeforeValidator(parse_constant)
]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
SignalReference = Annotated[str, AfterValidator(_normalise_name)]
SignalName = Annotated[str, AfterValidator(_validate_signal_name)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Signal(Section):
    unit: str = Field(default="", coerce_numbers_to_str=True)


class ScaledSignal(Signal):
    """The model's input or output is (value - mean) / scale."""

    mean: Number = 0.0
    scale: Number = 1.0

    @model_validator(mode="after")
    def _validate_scale(self) -> Self:
        if not self.scale:
            raise ValueError("a scale cannot be 0")
        return self


class BoundedSignal(Signal):
    range: Annotated[tuple[Number, Number], AfterValidator(_validate_range)]


class InputSignal(BoundedSignal, ScaledSignal):
    pass


class SystemDescription(Section):
    inputs: Annotated[dict[SignalName, InputSignal], Field(min_length=1)]
    outputs: Annotated[
        dict[
            SignalName, Annotated[ScaledSignal, BeforeValidator(lambda raw_value: raw_value or {})]
        ],
        Field(min_length=1),
    ]
    choose: Literal["highest", "lowest"] | None = Field(
        default=None, description="For a discrete policy: the output whose score is the action"
    )
    actions: list[SignalReference] = Field(
        default_factory=list, description="The outputs to choose among, if not all"
    )
    states: dict[SignalName, BoundedSignal] = Field(
        default_factory=dict, description="States of the plant that the network does not see"
    )
    disturbances: dict[SignalName, BoundedSignal] = Field(default_factory=dict)
    definitions: dict[SignalName, Expression] = Field(default_factory=dict)
    plant: dict[SignalName, Expression] = Field(
        default_factory=dict, description="Each input's and state's value one step later"
    )

    @property
    def variables(self) -> dict[str, BoundedSignal]:
        """The state variables: the network's inputs, and the plant's other states."""
        return {**self.inputs, **self.states}

    @property
    def action_names(self) -> list[str]:
        """The actions in the model's order, which breaks ties."""
        return [name for name in self.outputs if name in self.actions or not self.actions]

    def get_unit(self, name: str) -> str:
        groups = self.inputs, self.outputs, self.states, self.disturbances
        return next((group[name].unit for group in groups if name in group), "")

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        names = Counter([ACTION] if self.choose else [])
        for group in (self.inputs, self.outputs, self.states, self.disturbances, self.definitions):
            names.update(group.keys())
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"the name '{repeated[0]}' is used for two things")
        if unknown := [name for name in self.actions if name not in self.outputs]:
            raise ValueError(f"actions: '{unknown[0]}' is not an output")
        if extra := [name for name in self.plant if name not in self.variables]:
            raise ValueError(f"plant: '{extra[0]}' is not an input or a state")
        if self.plant and (missing := [name for name in self.variables if name not in self.plant]):
            raise ValueError(
                f"plant: '{missing[0]}' has no equation; "
                f"if it stays the same, write '{missing[0]}: {missing[0]}'"
            )
        return self
