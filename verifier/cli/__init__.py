"""The `vesper` command. Each subcommand imports what it needs, so that --help is instant."""

import gc
import os
import sys
from typing import NoReturn

import click

from verifier.cli.audits import audit, output_range, radius
from verifier.cli.check import check
from verifier.cli.cost import cost
from verifier.cli.jobs import compare, run
from verifier.cli.queries import export, verify
from verifier.cli.starting import init, schema
from verifier.cli.supports import supports
from verifier.errors import InputError
from verifier.version import __version__


@click.group(
    commands=[
        init,
        verify,
        check,
        run,
        compare,
        audit,
        output_range,
        radius,
        cost,
        export,
        supports,
        schema,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="%(version)s")
@click.version_option("Vesper", "--name", message="%(version)s", help="Show the name and exit.")
def vesper() -> None:
    """Prove properties of neural networks, or find counterexamples."""


def main() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the kernels use a separate thread pool
    gc.set_threshold(100_000)  # imports and parsing make many objects and almost no garbage
    try:
        code = vesper.main(prog_name="vesper", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        code = 2
    except (InputError, click.ClickException) as error:
        cause = error.format_message() if isinstance(error, click.ClickException) else error
        click.echo(f"error: {cause}", err=True)
        code = 2
    except click.Abort:
        code = 130
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a solver that has exceeded its timeout is not waited for
