"""The audit file, format 1."""

from collections import Counter
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from verifier.audit.kinds import KINDS
from verifier.audit.kinds.base import Requirement
from verifier.audit.signals import NonNegative, SystemDescription
from verifier.jobs.schema import Changes, Seconds

DEFAULT_TIMEOUT = 60.0


def _get_keys(kind: type[Requirement]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def _detect_kind(data: Any) -> type[Requirement]:
    keys = data if isinstance(data, dict) else ()
    return next((kind for kind in KINDS if kind.key in keys), KINDS[-1])


def _validate_keys(data: Any) -> Any:
    """Report errors in a requirement's set of keys, which field validation would obscure."""
    if not isinstance(data, dict):
        raise ValueError("expected a mapping, such as {name: ..., when: ..., then: ...}")
    known_keys = set[str]().union(*map(_get_keys, KINDS))
    kind = _detect_kind(data)
    for key, value in data.items():
        if isinstance(value, str) and key != "name" and value.count("(") > value.count(")"):
            raise ValueError(
                f"'{value[:60]}' has an unclosed bracket; within {{ }}, quote text that has a comma"
            )
        if value is None and key in known_keys:
            raise ValueError(f"'{key}' is empty; give it a value, or remove the key")
    if kind.key not in data and known_keys.issuperset(data):
        kind_keys = ", ".join(candidate.key for candidate in KINDS)
        raise ValueError(f"a requirement needs one of these keys: {kind_keys}")
    invalid_keys = sorted(known_keys.intersection(data) - _get_keys(kind))
    if kind.key in data and invalid_keys:
        raise ValueError(f"'{invalid_keys[0]}' does not go with '{kind.key}'")
    return data


if TYPE_CHECKING:
    AnyRequirement = Requirement
else:
    AnyRequirement = Annotated[
        reduce(or_, (Annotated[kind, Tag(kind.__name__)] for kind in KINDS)),
        Discriminator(lambda data: _detect_kind(data).__name__),
        BeforeValidator(_validate_keys),
    ]


class AuditDescription(SystemDescription):
    """An audit file as `vesper range` and `vesper radius` read it: requirements are optional."""

    format: Literal[1] = 1
    title: str | None = Field(default=None, coerce_numbers_to_str=True)
    network: str | None = None
    timeout: Seconds = Field(default=DEFAULT_TIMEOUT, description="Seconds for each requirement")
    picture_seconds: NonNegative = Field(default=2.0, description="For each map and each tube")
    settings: Changes = Field(default_factory=dict)
    requirements: list[AnyRequirement] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        names = Counter(requirement.name for requirement in self.requirements)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"two requirements are named '{repeated[0]}'")
        return self


class Audit(AuditDescription):
    requirements: Annotated[list[AnyRequirement], Field(min_length=1)]
