"""The results of cost analyses in the terminal."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from verifier.adaptive.analysis import CostResult
from verifier.adaptive.job import CostReport
from verifier.api.arithmetic import describe_arithmetic
from verifier.cli.terminal import build_printable_text, print_line

_MAX_LISTED_RESULTS = 10


def print_costs(reports: Sequence[CostReport]) -> None:
    console = Console()
    headers = "Nominal", "Noise", "Attack", "Worst", "Bound", "Exact"
    numbers = (Column(header, justify="right", no_wrap=True) for header in headers)
    table = Table(Column("Mean cost", overflow="fold"), *numbers, box=None, pad_edge=False)
    for report in reports:
        results = [result for _, result in report.results]
        means = (
            "-" if None in costs else _format_cost(fmean(costs))
            for costs in _collect_cost_columns(results)
        )
        exact = f"{sum(result.is_exact for result in results)}/{len(results)}"
        table.add_row(build_printable_text(report.name, console), *means, exact)
    console.print(table)
    for arithmetic in dict.fromkeys(report.results[0][1].arithmetic for report in reports):
        names = [report.name for report in reports if report.results[0][1].arithmetic == arithmetic]
        scope = "" if len(names) == len(reports) else f" of {', '.join(names)}"
        print_line(f"The bounds{scope} are proved {describe_arithmetic(arithmetic)}.")
    for report in reports:
        if (budget := report.results[0][1].budget) is not None:
            counts = Counter(result.status for _, result in report.results)
            statuses = ", ".join(f"{counts[s]} {s}" for s in ("holds", "violated", "undecided"))
            print_line(f"{report.name}, budget {_format_cost(budget)}: {statuses}")
        notable = [(k, r) for k, r in report.results if r.status == "violated" or not r.is_exact]
        for label, result in notable[:_MAX_LISTED_RESULTS]:
            worst_text = (
                f"an input costs {_format_cost(result.worst.cost)}" if result.worst else "no input"
            )
            line = f"  {report.name} {label}: {worst_text}"
            if not result.is_exact:
                line += f", and none over {_format_cost(result.bound)}; {result.reason}"
            print_line(line)
        if len(notable) > _MAX_LISTED_RESULTS:
            print_line(f"  and {len(notable) - _MAX_LISTED_RESULTS} more, which --json lists")


def _collect_cost_columns(results: Sequence[CostResult]) -> list[Sequence[Any]]:
    rows = [
        (*(run and run.cost for run in (r.nominal, r.noise, r.attack, r.worst)), r.bound)
        for r in results
    ]
    return list(zip(*rows, strict=True))


def _format_cost(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
