"""The command that re-checks certificates."""

from collections.abc import Sequence
from pathlib import Path

import click

from verifier.cli.options import FILE, parse_network_options
from verifier.errors import InputError


@click.command()
@click.argument("evidence", metavar="CERTIFICATE|DIR", type=FILE)
@click.argument("query", type=FILE, required=False)
@click.option("--network", "networks", multiple=True, metavar="[NAME=]MODEL", help="As for verify.")
@click.option("--job", type=FILE, help="The job or audit file, if it has been moved.")
def check(evidence: Path, query: Path | None, networks: Sequence[str], job: Path | None) -> int:
    """Re-check a certificate, a run or an audit. Exits 1 unless all of it is proved."""
    if query and networks and not job:
        from verifier.api import checking

        result = checking.check(evidence, parse_network_options(networks), query)
        click.echo(result.summary())
        return 0 if result.stands else 1
    if query or networks or not evidence.is_dir():
        raise InputError(
            f"{evidence}: expected CERTIFICATE QUERY --network MODEL, "
            "or the output directory of a run or an audit"
        )
    from verifier.checking import check_folder

    results = check_folder(evidence, job)
    for name, result in results:
        click.echo(f"{name}: {result.summary()}")
    if real_count := sum(result.arithmetic == "real" for _, result in results):
        click.echo(f"Proofs over the reals, which do not cover rounding: {real_count}.")
    valid_count = sum(result.stands for _, result in results)
    click.echo(f"{valid_count} of {len(results)} stand.")
    return 0 if valid_count == len(results) else 1
