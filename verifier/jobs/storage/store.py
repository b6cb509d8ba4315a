"""Reads and writes the logs of a run. Records are appended one by one, so any run can resume."""

import json
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from verifier.errors import InputError, check_format_version
from verifier.files import replace_atomically, report_write_errors
from verifier.jobs.fingerprints import hash_regular_file
from verifier.jobs.instances import Instance
from verifier.jobs.records import Record
from verifier.result import RESULT_FORMAT
from verifier.version import __version__

RESULTS = "results.jsonl"
SUPERSEDED = "superseded.jsonl"
RUNS = "runs.jsonl"
LOCK = ".lock"
_RECORD_TYPES: dict[str, type | tuple[type, ...]] = {
    "network": (str, dict),
    "property": str,
    "verdict": str,
}
_LIBRARIES = "numpy", "scipy", "numba", "onnx", "onnxruntime", "highspy", "pyscipopt", "pyomo"
_LOCK_TIMEOUT_SECONDS = 1.0  # the workers of a killed run hold the lock for a moment


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it against other runs. An OSError becomes an InputError."""
    lock = FileLock(directory / LOCK, timeout=_LOCK_TIMEOUT_SECONDS)
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(f"{directory}: another run is writing here") from error
    try:
        yield
    except OSError as error:  # such as a full disk
        raise InputError(f"{error.filename or directory}: {error.strerror or error}") from error
    finally:
        lock.release()


def resume_run(directory: Path, instances: Sequence[Instance]) -> list[Instance]:
    """Keep the records in `directory` that are current, and return the pending `instances`.

    An error is retried, as is an `unsat` whose certificate is missing or damaged.
    Every line that is not kept moves to superseded.jsonl.
    """
    pending = _group_indices_by_key(instances)
    hash_file = cache(hash_regular_file)
    kept_indices = set()
    path = directory / RESULTS
    path.touch()
    with (
        path.open("rb") as old_file,
        replace_atomically(path) as temporary_path,
        temporary_path.open("wb") as new_file,
    ):
        for line in old_file:
            record = _parse_record(line, path)
            indices = pending.get(str(record.get("key")))
            if indices and _is_record_current(directory, record, instances[indices[0]], hash_file):
                index = indices.pop(0)
                kept_indices.add(index)
                new_file.write(_encode_record(record | {"expected": instances[index].expected}))
            else:
                with (directory / SUPERSEDED).open("ab") as superseded:
                    superseded.write(line.rstrip(b"\n") + b"\n")
        new_file.flush()
        os.fsync(new_file.fileno())  # or a power failure could leave an empty results.jsonl
    return [instance for index, instance in enumerate(instances) if index not in kept_indices]


def _group_indices_by_key(instances: Sequence[Instance]) -> dict[str, list[int]]:
    """Map each instance key to its indices in `instances`. Duplicate instances share a key."""
    indices = defaultdict(list)
    for index, instance in enumerate(instances):
        indices[instance.compute_key()].append(index)
    return indices


def _parse_record(line: bytes, path: Path) -> Record:
    """Parse `line` of the log at `path`. Return {} if it is not a JSON object, as if truncated."""
    try:
        record = dict(json.loads(line))
    except ValueError, TypeError, RecursionError:
        return {}
    check_format_version(record.get("format", RESULT_FORMAT), RESULT_FORMAT, path)
    return record


def _is_record_current(
    directory: Path, record: Record, instance: Instance, hash_file: Callable[[Path], str | None]
) -> bool:
    """Return whether `record` is no error, and its files and certificate are unchanged."""
    hashes = record.get("sha256")
    if record.get("verdict", "error") == "error" or not hashes:
        return False
    if not all(
        digest and hash_file(instance.get_path(name)) == digest for name, digest in hashes.items()
    ):
        return False
    if instance.is_certified and record["verdict"] == "unsat":
        name, digest = record.get("certificate"), record.get("certificate_sha256")
        return bool(name and digest and hash_file(directory / name) == digest)
    return True


def append_records(path: Path, records: Iterable[Record]) -> Iterator[Record]:
    """Append `records` to the log at `path`, and yield each one once it is flushed."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read() not in (b"", b"\n"):  # a killed run left a truncated line
            file.write(b"\n")
        for record in records:
            file.write(_encode_record(record))
            file.flush()
            yield record


def read_lines(directory: Path) -> Iterator[Record]:
    """Yield the record on each line of results.jsonl, or {} for a damaged line."""
    for record in _read_log(directory / RESULTS):
        is_record = all(
            isinstance(record.get(key), value_type) for key, value_type in _RECORD_TYPES.items()
        )
        yield record if is_record else {}


def read_records(directory: Path) -> Iterator[Record]:
    return filter(None, read_lines(directory))


def read_runs(directory: Path) -> list[Record]:
    """Return the entries of runs.jsonl in `directory`, oldest first."""
    return [run for run in _read_log(directory / RUNS) if "job_sha256" in run]


def _read_log(path: Path) -> Iterator[Record]:
    if path.is_file():
        with path.open("rb") as file:
            yield from (_parse_record(line, path) for line in file)


def summarise_records[Summary](
    directory: Path,
    instances: Sequence[Instance],
    summarise_record: Callable[[int, Record], Summary],
) -> list[Summary]:
    """Return `summarise_record(index, record)` for each of `instances`, in the job's order."""
    indices = _group_indices_by_key(instances)
    summaries = {}
    for record in read_records(directory):
        index = indices[record["key"]].pop(0)
        summaries[index] = summarise_record(index, record | {"expected": instances[index].expected})
    return [summaries[index] for index in sorted(summaries)]


@cache
def get_versions() -> dict[str, str]:
    versions = {"vesper": __version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in _LIBRARIES}


def record_run(directory: Path, job: Path, **extra_fields: Any) -> None:
    """Append an entry for this run of `job`, with `extra_fields`, to runs.jsonl."""
    record = {
        "format": RESULT_FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "job": str(job),
        "job_from_here": os.path.relpath(job.absolute(), directory.resolve()),
        "job_sha256": hash_regular_file(job),
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": get_versions(),
    }
    list(append_records(directory / RUNS, [record | extra_fields]))


def get_job_path(directory: Path, run: Record) -> Path:
    return directory / run["job_from_here"] if "job_from_here" in run else Path(run["job"])


def get_version(run: Record) -> str | None:
    """Return the version of Vesper that wrote `run`, an entry of runs.jsonl."""
    version: str | None = run.get("versions", {}).get("vesper")
    return version


def _encode_record(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"
