"""An audit's output directory. A previous audit stays intact until the new one is complete."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from verifier.audit.prover import PreviousEvidence
from verifier.audit.query_result import EVIDENCE_FILES, PROOF_FILE, QueryResult
from verifier.audit.records import StoredAudit, read_record
from verifier.audit.results import AUDIT_FORMAT, EVIDENCE_DIRECTORY, RECORD_FILE, REPORT_FILE
from verifier.audit.sources import MANIFEST_FILE, SOURCES_DIRECTORY, read_manifest
from verifier.errors import InputError
from verifier.jobs.storage.store import RESULTS, lock_directory

_MAX_SLUG_LENGTH = 60
_STAGING_PREFIX = ".draft-"
_STAGING_NAME = re.compile(rf"{re.escape(_STAGING_PREFIX)}[a-z0-9_]{{8}}")  # as tempfile makes them
_STAGED_FILES = {*EVIDENCE_FILES, f".{PROOF_FILE}.new", RECORD_FILE, REPORT_FILE}
_REPORT_MARKER = b'<p class="note">Checked by Vesper '


def read_previous_evidence(directory: Path) -> dict[str, PreviousEvidence]:
    """Read the evidence of the audit in `directory`, keyed by requirement name."""
    evidence = {}
    for entry in read_record(directory).requirements:
        traces = filter(None, (entry.counterexample, *entry.extremes))
        points = tuple(np.array(trace.point) for trace in traces)
        proofs = {
            part: path
            for part, subdirectory in entry.evidence_directories.items()
            if (path := directory / subdirectory / PROOF_FILE).is_file()
        }
        evidence[entry.name] = PreviousEvidence(points, proofs)
    return evidence


class StagingDirectory:
    """Collects the new audit's files in `path`, a hidden subdirectory of the output `target`."""

    def __init__(self, path: Path, target: Path, previous: StoredAudit | None) -> None:
        self.path = path
        self._target = target
        entries = previous.requirements if previous else []
        self._replaced = [
            directory for entry in entries for directory in entry.evidence_directories.values()
        ]
        self._directories: list[str] = []
        self._stale_files = [
            Path(directory, file) for directory in self._replaced for file in EVIDENCE_FILES
        ]
        if previous and previous.sources:
            with suppress(InputError, ValueError):  # without a manifest, no file is removed
                files = *read_manifest(target / previous.sources).files, MANIFEST_FILE
                stale_files = [Path(previous.sources, file) for file in files]
                self._stale_files += stale_files
                if _list_files(target, previous.sources) <= set(stale_files):
                    self._replaced.append(previous.sources)
        self.sources = self._reserve_directory(SOURCES_DIRECTORY)

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.path, ignore_cleanup_errors=True) as name:
            yield Path(name)

    def store_evidence(self, name: str, evidence: Mapping[str, QueryResult]) -> dict[str, str]:
        """Move the files of `evidence` to directories named after `name`. Return those by part."""
        directories = {}
        for part, result in evidence.items():
            assert result.directory
            directories[part] = self._reserve_directory(
                f"{EVIDENCE_DIRECTORY}/{_make_slug(name)}-{part}".strip("-")
            )
            (self.path / directories[part]).mkdir(parents=True)
            for file in EVIDENCE_FILES:
                if (result.directory / file).exists():
                    (result.directory / file).replace(self.path / directories[part] / file)
        return directories

    def write_record(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(
            {"format": AUDIT_FORMAT, "sources": self.sources, **record}, indent=1, allow_nan=False
        )
        (self.path / RECORD_FILE).write_text(text + "\n")

    def publish(self) -> None:
        """Move the staged files to the target. Only files of the previous audit are removed."""
        _read_replaceable_audit(self._target)  # a file may have appeared while the audit ran
        for file in self._stale_files:
            (self._target / file).unlink(missing_ok=True)
            for directory in file.parents[:-1]:
                with suppress(OSError):  # it contains another file
                    (self._target / directory).rmdir()
        for subdirectory in self._directories:
            shutil.copytree(
                self.path / subdirectory,
                self._target / subdirectory,
                copy_function=shutil.move,
                dirs_exist_ok=True,
            )
        # The record is moved first: the next audit would refuse a report that has no record.
        for name in (RECORD_FILE, REPORT_FILE):
            (self.path / name).replace(self._target / name)

    def _reserve_directory(self, stem: str) -> str:
        """Return `stem`, with a numeric suffix if that name is in use."""
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = next(
            name
            for name in names
            if name not in self._directories
            and (name in self._replaced or not os.path.lexists(self._target / name))
        )
        self._directories.append(name)
        return name


@contextmanager
def stage_output(directory: Path) -> Iterator[StagingDirectory]:
    """Lock `directory`, and publish the staged files to it if the block raises no exception."""
    _read_replaceable_audit(directory)
    with lock_directory(directory):
        # The lock is held, so any staging directory here belongs to an audit that was killed.
        for path in filter(_is_staging_directory, directory.iterdir()):
            shutil.rmtree(path)
        with tempfile.TemporaryDirectory(dir=directory, prefix=_STAGING_PREFIX) as name:
            staging = StagingDirectory(Path(name), directory, _read_replaceable_audit(directory))
            yield staging
            staging.publish()


def _read_replaceable_audit(directory: Path) -> StoredAudit | None:
    """Return the previous audit, if any. Raise InputError if another file would be replaced."""
    previous = read_record(directory) if os.path.lexists(directory / RECORD_FILE) else None
    report = directory / REPORT_FILE
    evidence = directory / EVIDENCE_DIRECTORY
    is_audit_report = previous and report.is_file() and _REPORT_MARKER in report.read_bytes()
    for path, is_replaceable in (
        (report, is_audit_report),
        (evidence, evidence.is_dir()),
        (directory / RESULTS, previous),
    ):
        if os.path.lexists(path) and not is_replaceable:
            raise InputError(f"{path}: is not from an audit; choose another output directory")
    return previous


def _is_staging_directory(path: Path) -> bool:
    """Whether `path` is named as a staging directory, and contains only an audit's files."""
    if not _STAGING_NAME.fullmatch(path.name) or path.is_symlink() or not path.is_dir():
        return False
    return all(
        file.name in _STAGED_FILES
        or (len(file.parts) > 1 and file.parts[0].startswith(SOURCES_DIRECTORY))
        for file in _list_files(path, "")
    )


def _list_files(directory: Path, subdirectory: str) -> set[Path]:
    """All files below `subdirectory`, relative to `directory`."""
    paths = (directory / subdirectory).rglob("*")
    return {path.relative_to(directory) for path in paths if not path.is_dir()}


def _make_slug(name: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if len(slug) > _MAX_SLUG_LENGTH:  # a network's name comes last
        slug = f"{slug[: _MAX_SLUG_LENGTH // 2]}-{slug[-_MAX_SLUG_LENGTH // 2 :]}"
    return slug or "requirement"
