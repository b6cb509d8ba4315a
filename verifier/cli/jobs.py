"""The commands that run a job: `run` and `compare`."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import click

from verifier.cli.options import FILE, SECONDS, add_solving_options, parse_pairs


def _add_batch_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that `run_job` and `compare` share, and pass them to `command`."""

    @click.argument("job", type=FILE)
    @click.option("--out", type=FILE, metavar="DIR", help="[default: results/ and the job's name]")
    @click.option("--timeout", type=SECONDS, metavar="SECONDS", help="For each instance.")
    @click.option(
        "--workers", type=click.IntRange(min=1), metavar="N", help="[default: one per core]"
    )
    @click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
    @add_solving_options
    @wraps(command)
    def run_command(job: Path, out: Path | None, changes: dict[str, Any], **options: Any) -> int:
        try:
            return command(
                job=job, out=out or Path("results", job.stem), settings=changes, **options
            )
        except KeyboardInterrupt:
            click.echo("Stopped. The same command resumes the run.", err=True)
            return 130

    return run_command


@click.command()
@_add_batch_options
@click.option("--certificates", is_flag=True, help="Write a proof of each unsat, for vesper check.")
@click.option("--reuse", type=FILE, metavar="DIR", help="Start from an earlier run's searches.")
def run(**options: Any) -> int:
    """Run JOB, a YAML job or an instances.csv. The same command resumes it."""
    from verifier.cli.display import show_outcomes, show_progress_bar
    from verifier.jobs.runner import run_job

    with show_progress_bar() as progress:
        result = run_job(**options, progress=progress)
    show_outcomes(result)
    return 1 if result.failures else 0


@click.command()
@_add_batch_options
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Try each value of a setting.")
def compare(vary: Sequence[str], **options: Any) -> int:
    """Run JOB under several settings, and write report.html."""
    from verifier.cli.display import show_comparison, show_progress_bar
    from verifier.jobs import comparing

    list_pairs = [pair.replace("=", "=[", 1) + "]" if "=" in pair else pair for pair in vary]
    matrix = parse_pairs(list_pairs, "--vary")
    with show_progress_bar() as progress:
        result = comparing.compare(**options, matrix=matrix, progress=progress)
    show_comparison(result)
    return 1 if result.contradictions or result.errors or result.vacuous else 0
