"""Runs an external verifier from a command template, without a shell."""

import gzip
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import TIMEOUT_MAX, Timer

from verifier.errors import InputError
from verifier.files import is_yaml
from verifier.jobs.local.process_group import start_process_group
from verifier.result import Result, Verdict

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDER_NAMES = "network", "property", "timeout", "seed", "result"
_VERDICT_WORDS = {
    "sat": Verdict.SAT,
    "violated": Verdict.SAT,
    "unsat": Verdict.UNSAT,
    "holds": Verdict.UNSAT,
    "unknown": Verdict.UNKNOWN,
    "timeout": Verdict.TIMED_OUT,
    "timed-out": Verdict.TIMED_OUT,
}
_STDERR_TAIL_BYTES = 300


def check_template(template: str) -> str:
    """Return `template`. Raise ValueError if it is empty or has an unknown placeholder."""
    if not shlex.split(template):
        raise ValueError("the command is empty")
    for name in _PLACEHOLDER.findall(template):
        if name not in _PLACEHOLDER_NAMES:
            placeholders = ", ".join(f"{{{valid_name}}}" for valid_name in _PLACEHOLDER_NAMES)
            raise ValueError(f"{{{name}}} is not one of {placeholders}")
    return template


def run_external_verifier(
    template: str,
    network: Path,
    query: Path,
    timeout: float,
    *,
    seed: int = 0,
    side_files: Iterable[str] = (),
    cwd: Path | None = None,
) -> Result:
    """Run `template` in `cwd` on copies of `network` and `query`, for at most `timeout` seconds.

    `side_files` are the network's external data files, relative to its directory. The verdict is
    the first word of the {result} file, or of stdout if `template` has no such placeholder.
    """
    if is_yaml(query):
        raise InputError(f"{query}: an external verifier accepts only VNN-LIB properties")
    with tempfile.TemporaryDirectory() as name:
        temporary_directory = Path(name)
        for side_file in side_files:
            _copy_file(network.parent / side_file, temporary_directory / "network" / side_file)
        values = {
            "network": _copy_decompressed(network, temporary_directory / "network"),
            "property": _copy_decompressed(query, temporary_directory / "property"),
            "timeout": f"{timeout:.10g}",
            "seed": seed,
            "result": temporary_directory / "result",
        }
        # Split before substituting, so that a file name is never parsed as syntax.
        command = [
            _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), part)
            for part in shlex.split(template)
        ]
        exit_code, seconds = _run_command(command, timeout, temporary_directory, cwd)
        word = _read_first_word(
            temporary_directory / ("result" if "{result}" in template else "stdout")
        )
        if seconds >= timeout:
            return Result(Verdict.TIMED_OUT, seconds)
        if word not in _VERDICT_WORDS:
            cause = f"{command[0]} returned no verdict, and exited with {exit_code}"
            return Result(
                Verdict.ERROR,
                seconds,
                reason=cause + _read_error_suffix(temporary_directory / "stderr"),
            )
    is_decided = _VERDICT_WORDS[word] in (Verdict.SAT, Verdict.UNSAT)
    return Result(
        _VERDICT_WORDS[word],
        seconds,
        decided_by="outside" if is_decided else None,
        reason=f"{command[0]} returned unknown" if word == "unknown" else None,
    )


def _copy_decompressed(path: Path, directory: Path) -> Path:
    """Copy `path` into `directory`, even if uncompressed: some verifiers cache beside inputs."""
    return _copy_file(path, directory / path.name.removesuffix(".gz"))


def _copy_file(source: Path, target: Path) -> Path:
    """Copy `source` to `target`, and decompress it if their file names differ."""
    try:
        data = source.read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(data if source.name == target.name else gzip.decompress(data))
    except (OSError, EOFError) as error:
        raise InputError(f"{source}: cannot be copied: {error}") from error
    return target


def _run_command(
    command: Sequence[str], timeout: float, log_directory: Path, cwd: Path | None
) -> tuple[int, float]:
    """Return the exit code and the wall seconds of `command`. Its descendants are killed too."""
    with (
        (log_directory / "stdout").open("wb") as stdout,
        (log_directory / "stderr").open("wb") as stderr,
        start_process_group() as leader,
    ):
        start = time.monotonic()
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=cwd,
                process_group=leader.pid,
            )
        except OSError as error:
            raise InputError(f"{command[0]}: cannot be run: {error.strerror}") from error
        # wait(timeout) polls, which would add up to 50 ms to every timing.
        timer = Timer(min(timeout, TIMEOUT_MAX / 2), _kill_process_group, [leader.pid, process])
        timer.start()
        try:
            return process.wait(), time.monotonic() - start
        finally:
            timer.cancel()


def _kill_process_group(group_id: int, process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group_id, signal.SIGKILL)
    process.kill()  # it may have left the group


def _read_first_word(path: Path) -> str:
    with suppress(OSError), path.open(errors="replace") as file:
        if match := re.search(r"[\w-]+", file.read(4096)):
            return match[0].lower()
    return ""


def _read_error_suffix(path: Path) -> str:
    """Return the end of the log at `path` as a suffix for an error message."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _STDERR_TAIL_BYTES, 0))
        text = " ".join(file.read().decode(errors="replace").split())
    return f": {text}" if text else ""
