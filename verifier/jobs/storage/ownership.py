"""Rejects an output directory in which a run would replace a file that no run wrote."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

from verifier.errors import InputError
from verifier.jobs.storage.evidence import CERTIFICATES, SEARCHES
from verifier.jobs.storage.store import LOCK, RESULTS, RUNS, SUPERSEDED, read_lines, read_runs

# A killed run may have written only a prefix of this.
_RUN_PREFIX = b'{"format": 1, "started": '


def require_no_foreign_files(directory: Path, signatures: Mapping[str, bytes]) -> None:
    """Raise InputError unless each file that the run writes is absent or from an earlier run.

    `signatures` has, for each summary's file name, a regular expression that its contents match.
    """
    try:
        foreign = _find_foreign_files(directory, signatures)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from error
    if foreign:
        raise InputError(
            f"{directory}: contains {', '.join(foreign)}, which no earlier run wrote there and "
            "which this run would overwrite; choose another output directory"
        )


def _find_foreign_files(directory: Path, signatures: Mapping[str, bytes]) -> list[str]:
    has_run = bool(read_runs(directory)) or _has_record(directory)

    def is_run_output(name: str) -> bool:
        path = directory / name
        if name in (CERTIFICATES, SEARCHES):  # their files are named by digest
            return path.is_dir()
        if not path.is_file():
            return False
        if name == LOCK:
            return not path.stat().st_size
        if name == RUNS:
            return _starts_with(path, _RUN_PREFIX)
        if name == RESULTS:
            return has_run or not path.stat().st_size
        if name == SUPERSEDED:
            return has_run
        return has_run and _matches_signature(path, signatures[name])

    names = RUNS, RESULTS, SUPERSEDED, LOCK, CERTIFICATES, SEARCHES, *signatures
    return [name for name in names if os.path.lexists(directory / name) and not is_run_output(name)]


def _has_record(directory: Path) -> bool:
    """Return whether results.jsonl starts with a run's record; `verify --json` writes no key."""
    return "key" in next(read_lines(directory), {})


def _starts_with(path: Path, prefix: bytes) -> bool:
    """Return whether the first line of `path` starts with `prefix`, or is a truncation of it."""
    with path.open("rb") as file:
        return prefix.startswith(file.readline(len(prefix)).rstrip(b"\n"))


def _matches_signature(path: Path, signature: bytes) -> bool:
    if not path.stat().st_size:  # the run was killed between opening and writing it
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return re.search(signature, data) is not None
