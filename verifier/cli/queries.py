"""The commands that take one query: `verify` and `export`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from verifier.cli.options import (
    FILE,
    SECONDS,
    add_network_option,
    add_solving_options,
    parse_network_options,
)
from verifier.errors import InputError


@click.command()
@click.argument("query", type=FILE)
@add_network_option
@click.option("--timeout", type=SECONDS, metavar="SECONDS", help="A hard limit. [default: none]")
@click.option("--json", "json_path", type=FILE, help="Also write the result here.")
@click.option("--certificate", type=FILE, help="Write a proof here, for vesper check.")
@click.option("--reuse", type=FILE, metavar="CERTIFICATE", help="Start from an earlier proof.")
@click.option(
    "--serialise-assignments",
    "--assignments",
    "output_directory",
    type=FILE,
    metavar="DIR",
    help="Write a counterexample as ONNX tensors here, and do not print it.",
)
@add_solving_options
def verify(
    query: Path,
    networks: Sequence[str],
    timeout: float | None,
    json_path: Path | None,
    certificate: Path | None,
    reuse: Path | None,
    output_directory: Path | None,
    changes: dict[str, Any],
) -> int:
    """Decide QUERY. Prints sat (it is violated), unsat (it holds), unknown or timed-out."""
    from verifier.api import verification
    from verifier.cli.assignments import (
        check_output_directory,
        format_assignments,
        write_assignments,
    )
    from verifier.files import require_replaceable
    from verifier.result import Verdict
    from verifier.settings import Settings

    network_paths = parse_network_options(networks)
    inputs = [query, *network_paths.values(), *filter(None, [reuse])]
    _check_distinct_outputs(json_path, certificate, output_directory)
    if output_directory:
        check_output_directory(output_directory, query, inputs)
    if json_path:
        require_replaceable(json_path, "a result record", _is_record, inputs)
    result = verification.verify(
        network_paths,
        query,
        timeout,
        Settings().with_changes(changes),
        certificate=certificate,
        reuse=reuse,
    )
    click.echo(Verdict.UNKNOWN if result.verdict is Verdict.ERROR else result.verdict)
    if result.counterexample and not output_directory:
        click.echo(format_assignments(result.counterexample))
    for warning in result.warnings:
        click.echo(f"warning: {warning}", err=True)
    click.echo(result.summary(), err=True)
    if result.counterexample and output_directory:
        write_assignments(result.counterexample, output_directory)
    if json_path:
        path_strings = {name: str(path) for name, path in network_paths.items()}
        _write_record(json_path, result.record(path_strings.get("", path_strings), str(query)))
    return 1 if result.verdict is Verdict.ERROR else 0


def _check_distinct_outputs(*paths: Path | None) -> None:
    resolved = [path.resolve() for path in paths if path]
    if repeated := [path for path in resolved if resolved.count(path) > 1]:
        raise InputError(f"{repeated[0]}: is given for two output options; name another file")


def _is_record(data: bytes) -> bool:
    """Return whether `data` is a record of `verify --json`. A job's records have more keys."""
    from verifier.result import Result, Verdict

    try:
        record = json.loads(data)
    except ValueError, RecursionError:
        return False
    required_keys = {"format", "network", "property", "verdict", "stats"}
    known_keys = Result(Verdict.UNKNOWN).record("", "").keys()
    return isinstance(record, dict) and required_keys <= record.keys() <= known_keys


def _write_record(path: Path, record: dict[str, Any]) -> None:
    from verifier.files import report_write_errors, write_atomically

    data = (json.dumps(record) + "\n").encode()
    with report_write_errors(path):
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout
            path.write_bytes(data)
        else:
            write_atomically(path, data)


@click.command()
@click.argument("query", type=FILE)
@add_network_option
@click.option("--out", type=FILE, required=True, help="An .mps or .lp file.")
@click.option(
    "--max-error",
    type=click.FloatRange(min=0, min_open=True),
    help="The target for each output's error from smooth activations. [default: 0.01]",
)
def export(query: Path, networks: Sequence[str], out: Path, max_error: float | None) -> int:
    """Write QUERY as a MILP. The property is violated if its minimum is at most 0."""
    from verifier.api.export import DEFAULT_MAX_ERROR, export

    errors = export(
        parse_network_options(networks), query, out, max_error=max_error or DEFAULT_MAX_ERROR
    )
    for name, error in errors.items():
        if error:
            click.echo(f"{name} is within {error:.3g} of the model's value.", err=True)
    return 0
