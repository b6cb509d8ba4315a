"""The audit, range and radius commands."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from verifier.cli.options import FILE, SECONDS, add_solving_options

if TYPE_CHECKING:
    from verifier.audit.findings import Finding
    from verifier.audit.query import Trace
    from verifier.audit.results import RequirementResult

_EXIT_CODES = {"holds": 0, "violated": 1, "undecided": 3}
_STYLES = {"holds": "", "violated": "red", "undecided": "yellow"}
_MAX_DISPLAYED_INPUTS = 16  # of a trace


class _NumberList(click.ParamType):  # type: ignore[type-arg]
    """1,2,3 or, where names are allowed, a=1,b=2."""

    name = "numbers"

    def convert(self, value: str, param: Any, ctx: Any) -> list[float] | dict[str, float]:
        try:
            if "=" not in value:
                return [float(item) for item in value.split(",")]
            pairs = [item.split("=") for item in value.split(",")]
            return {name.strip(): float(number) for name, number in pairs}
        except ValueError:
            self.fail(f"expected numbers such as 1,2.5 or gap=1,closing=2.5, not '{value[:60]}'")


def _add_numeric_options(command: Callable[..., int]) -> Callable[..., int]:
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option(
            "--timeout",
            type=SECONDS,
            default=60,
            metavar="SECONDS",
            show_default=True,
            help="For each range, or for the radius.",
        ),
        click.option("--gap", type=float, default=1e-3, show_default=True, help="The tolerance."),
        click.option(
            "--upper", type=_NumberList(), help="For a model: one limit, or one an input."
        ),
        click.option(
            "--lower", type=_NumberList(), help="For a model: one limit, or one an input."
        ),
    ):
        command = option(command)
    return add_solving_options(command)


@click.command()
@click.argument("file", type=FILE, metavar="AUDIT")
@click.option("--out", type=FILE, metavar="DIR", help="[default: results/ and the file's name]")
@click.option("--network", type=FILE, metavar="MODEL", help="In place of the file's main network.")
@click.option("--networks", type=FILE, metavar="DIR", help="Base of the file's network paths.")
@click.option("--reuse", type=FILE, metavar="DIR", help="Start from this earlier audit.")
@click.option("--timeout", type=SECONDS, metavar="SECONDS", help="For each requirement.")
@add_solving_options
def audit(file: Path, out: Path | None, changes: dict[str, Any], **options: Any) -> int:
    """Check a controller's requirements. Exits 1 if one is violated, and 3 if one is undecided."""
    from verifier.audit.runner import run_audit
    from verifier.cli.terminal import print_line

    def print_entry(entry: RequirementResult) -> None:
        finding = entry.finding
        style = _STYLES[entry.status]
        claim = "real numbers only" if finding.arithmetic == "real" else finding.arithmetic
        scope = "" if entry.status == "holds" else "bounds: "
        title = f"{entry.name} ({scope}{claim})" if claim else entry.name
        print_line(f"{finding.verdict:9} {entry.seconds:6.2f} s  {title}", style)
        if entry.status != "holds" or finding.range or finding.radius:
            print_line(f"{'':20}{finding.summary}", style)
        for note in finding.notes:
            print_line(f"{'':20}{note}", style)

    out = out or Path("results", file.stem)
    result = run_audit(file, out, settings=changes, progress=print_entry, **options)
    print_line(f"{result.summary()} The report is {result.report}")
    return _EXIT_CODES[result.status]


@click.command("range")
@click.argument("source", type=FILE)
@click.argument("of", nargs=-1, metavar="[EXPRESSION]...")
@click.option("--when", metavar="CONDITION", help="Only the states that meet this.")
@click.option("--box", type=FILE, metavar="QUERY", help="For a model: this query's input box.")
@_add_numeric_options
def output_range(
    source: Path, of: Sequence[str], as_json: bool, changes: dict[str, Any], **options: Any
) -> int:
    """Prove the range of each output, or of each EXPRESSION. SOURCE is an audit file or a model."""
    from verifier.audit import numeric
    from verifier.settings import Settings

    findings = numeric.output_range(
        source, of, settings=Settings().with_changes(changes), **options
    )
    if as_json:
        click.echo(
            json.dumps({"format": 1, "ranges": {k: f.record() for k, f in findings.items()}})
        )
    for finding in () if as_json else findings.values():
        value_range = finding.range
        extremes = (
            zip(value_range.attained, value_range.extremes, strict=True) if value_range else ()
        )
        _print_finding(finding, [(f"{value:.7g}", trace) for value, trace in extremes])
    return max(_EXIT_CODES[finding.status] for finding in findings.values())


@click.command()
@click.argument("source", type=FILE)
@click.option(
    "--point", type=_NumberList(), required=True, help="The centre: 1,2 or gap=1,closing=2."
)
@click.option("--ensure", metavar="CONDITION", help="[default: the action stays the same]")
@click.option("--per", type=_NumberList(), help="How far each input moves for a radius of 1.")
@click.option(
    "--choose",
    type=click.Choice(["highest", "lowest"]),
    default="highest",
    show_default=True,
    help="For a model: the score that is its action.",
)
@_add_numeric_options
def radius(
    source: Path,
    as_json: bool,
    choose: Literal["highest", "lowest"],
    changes: dict[str, Any],
    **options: Any,
) -> int:
    """Prove the largest safe radius about a point. SOURCE is an audit file or a model."""
    from verifier.audit import numeric
    from verifier.settings import Settings

    finding = numeric.safe_radius(
        source, choose=choose, settings=Settings().with_changes(changes), **options
    )
    if as_json:
        click.echo(json.dumps({"format": 1, **finding.record()}))
    else:
        nearest = finding.radius and finding.radius.nearest
        _print_finding(finding, [("a failure", nearest)] if nearest else [])
    return _EXIT_CODES[finding.status]


def _print_finding(finding: Finding, traces: Sequence[tuple[str, Trace]]) -> None:
    from verifier.api.arithmetic import describe_arithmetic
    from verifier.cli.terminal import print_line

    print_line(finding.summary)
    if finding.arithmetic:
        print_line(f"  proved {describe_arithmetic(finding.arithmetic)}")
    for note in finding.notes:
        print_line(f"  {note}")
    for label, trace in traces:
        if len(inputs := trace.states[0].inputs) <= _MAX_DISPLAYED_INPUTS:
            print_line(f"  {label} at " + ", ".join(f"{k} = {v:.7g}" for k, v in inputs.items()))
