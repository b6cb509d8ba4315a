"""Reads audit.json."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from verifier.audit.results import AUDIT_FORMAT, EVIDENCE_DIRECTORY, RECORD_FILE
from verifier.audit.sources import SOURCES_DIRECTORY
from verifier.errors import InputError
from verifier.files import read_text
from verifier.validation import validate

_EVIDENCE_PATH = re.compile(rf"{EVIDENCE_DIRECTORY}/[a-z0-9-]+")


class StoredTrace(BaseModel):
    model_config = ConfigDict(extra="allow")

    point: list[FiniteFloat]


class StoredEntry(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    network: str
    status: str
    summary: str
    arithmetic: str | None = None
    evidence: list[str] = []
    parts: list[str] = []
    witness: list[FiniteFloat] | None = None
    counterexample: StoredTrace | None = None
    extremes: list[StoredTrace] = []
    range: tuple[float, float] | None = None
    radius: float | None = None

    @property
    def evidence_directories(self) -> dict[str, str]:
        pairs = zip(self.parts, self.evidence, strict=False)
        return {part: path for part, path in pairs if _EVIDENCE_PATH.fullmatch(path)}


class StoredAudit(BaseModel):
    format: int
    title: str
    sha256: dict[str, str | None]  # the audit file's comes first
    settings: dict[str, Any]
    # Absent from the records of version 0.1.
    sources: Annotated[str, Field(pattern=rf"^{SOURCES_DIRECTORY}(-\d+)?$")] | None = None
    requirements: list[StoredEntry]


def read_record(directory: Path) -> StoredAudit:
    path = directory / RECORD_FILE
    message = f"{path}: is not the record of an audit"
    try:
        data = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(message) from error
    if isinstance(data, dict) and data.get("format", AUDIT_FORMAT) != AUDIT_FORMAT:
        raise InputError(f"{path}: has format {data['format']}, which needs a newer Vesper")
    return validate(StoredAudit, data, lambda _: f"{message}: ")
