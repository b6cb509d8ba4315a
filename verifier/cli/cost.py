"""The cost command."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from verifier.cli.options import FILE, SECONDS, add_solving_options
from verifier.errors import InputError


@click.command()
@click.argument("job", type=FILE)
@click.option("--timeout", type=SECONDS, metavar="SECONDS", help="For each input set.")
@click.option("--json", "json_path", type=FILE, help="Also write every result and input here.")
@add_solving_options
def cost(job: Path, timeout: float | None, json_path: Path | None, changes: dict[str, Any]) -> int:
    """Prove the worst-case computation of adaptive networks. JOB is a YAML file of analyses."""
    from verifier.adaptive.job import COST_FORMAT, run_costs
    from verifier.cli.cost_display import print_costs
    from verifier.cli.display import show_progress_bar

    if json_path:
        _require_replaceable(json_path)
    with show_progress_bar() as progress:
        reports = run_costs(job, timeout, changes, progress)
    print_costs(reports)
    if json_path:
        record = {"format": COST_FORMAT, "analyses": [report.record() for report in reports]}
        _write_record(json_path, json.dumps(record) + "\n")
    statuses = {result.status for report in reports for _, result in report.results}
    if "violated" in statuses:
        return 1
    return 3 if "undecided" in statuses else 0


def _require_replaceable(path: Path) -> None:
    """Only an empty file or an earlier record of costs may be overwritten."""
    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(OSError, ValueError, KeyError, TypeError, IndexError):
        if "results" in json.loads(path.read_bytes())["analyses"][0]:
            return
    raise InputError(f"{path}: exists and is not a record of costs; name another file")


def _write_record(path: Path, text: str) -> None:
    from verifier.files import write_atomically

    if path.is_char_device() or path.is_fifo() or path.is_symlink():  # such as /dev/stdout
        try:
            path.write_text(text)
        except OSError as error:
            raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    else:
        write_atomically(path, text.encode())
