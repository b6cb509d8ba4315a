"""The YAML files of jobs and of comparisons, format 1."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WrapValidator,
    create_model,
    model_validator,
)

from verifier.jobs.local.external_verifier import check_template
from verifier.settings import Settings
from verifier.spec.parsers.yaml_property import WrittenProperty

Seconds = Annotated[float, Field(gt=0)]
_ALLOWED_NON_PRINTABLE = dict.fromkeys([0xA0, 0x200C, 0x200D])  # no-break space and joiners


def _validate_changes(changes: Any, validate_settings: Callable[[Any], Settings]) -> dict[str, Any]:
    """Validate `changes` as Settings. Return only its keys, so that other defaults still apply."""
    settings = validate_settings(changes or {})
    return {name: getattr(settings, name) for name in changes or {}}


def _check_setting(value: Any, info: ValidationInfo) -> Any:
    Settings(**{str(info.field_name): value})
    return value


def _validate_matrix(
    raw_matrix: Any, validate_model: Callable[[Any], BaseModel]
) -> dict[str, list[Any]]:
    """Validate `raw_matrix`, and keep its key order."""
    matrix = validate_model(raw_matrix or {})
    return {name: getattr(matrix, name) for name in raw_matrix or {}}


def _check_name(name: str) -> str:
    if not name.strip() or not name.translate(_ALLOWED_NON_PRINTABLE).isprintable():
        raise ValueError(f"a name must be one line of printable text, not {name!r}")
    return name


def _convert_to_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


if TYPE_CHECKING:
    Changes = dict[str, Any]
    Matrix = dict[str, list[Any]]
else:
    Changes = Annotated[Settings, WrapValidator(_validate_changes)]
    _MATRIX_FIELDS = {
        name: (list[Annotated[kind, AfterValidator(_check_setting)]], Field(None, min_length=1))
        for name, kind in get_type_hints(Settings, include_extras=True).items()
    }
    Matrix = Annotated[
        create_model("Matrix", __config__=ConfigDict(extra="forbid"), **_MATRIX_FIELDS),
        WrapValidator(_validate_matrix),
    ]
Expectation = Annotated[
    Literal["sat", "unsat", "violated", "holds"], BeforeValidator(_convert_to_lower_case)
]
Name = Annotated[str, AfterValidator(_check_name)]


class JobEntry(BaseModel):
    """Every network listed, crossed with every property; or the rows of an instances.csv."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    network: str | list[str] | dict[str, str] | None = Field(
        default=None,
        description="A path, a glob, a list of them, or the query's names mapped to paths",
    )
    property: str | list[str] | WrittenProperty | None = None
    include: str | None = Field(default=None, description="A VNN-COMP instances.csv")
    expect: Expectation | None = None
    timeout: Seconds | None = None
    settings: Changes = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_entry_kind(self) -> Self:
        has_keys = bool(self.network), bool(self.property), bool(self.include)
        if has_keys not in ((True, True, False), (False, False, True)):
            raise ValueError("an instance needs either 'network' and 'property', or 'include'")
        if "expect" in self.model_fields_set and not self.expect:
            raise ValueError("'expect' is empty; specify a verdict, or remove the key")
        return self


class Job(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    format: Literal[1] = 1
    timeout: Seconds | None = Field(default=None, description="Seconds for each instance")
    workers: Annotated[int, Field(ge=1)] | None = None
    memory: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="MiB for each worker"
    )
    settings: Changes = Field(default_factory=dict)
    instances: Annotated[list[JobEntry], Field(min_length=1)]


class Comparison(Job):
    """Every instance is run under every variant, crossed with the matrix, once for each seed."""

    title: str | None = None
    variants: dict[Name, Changes] = Field(default_factory=dict, description="Named settings")
    matrix: Matrix = Field(default_factory=dict, description="The values to try for each setting")
    seeds: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    verifiers: dict[Name, Annotated[str, AfterValidator(check_template)]] = Field(
        default_factory=dict,
        description="Commands with {network}, {property}, {timeout}, {seed} and {result}",
    )
