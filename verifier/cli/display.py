"""Progress and tables in the terminal."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from verifier.cli.terminal import print_line
from verifier.jobs import runner
from verifier.jobs.storage.summaries import InstanceOutcome
from verifier.report.tables import format_three_digits

if TYPE_CHECKING:
    from verifier.jobs.comparing import ComparisonResult

_VERDICT_LABELS = {"sat": "sat (violated)", "unsat": "unsat (holds)"}
_MAX_LISTED = 30
_REFRESH_SECONDS = 0.05


@contextmanager
def show_progress_bar() -> Iterator[runner.ProgressCallback]:
    """Show a progress bar on stderr, and yield the callback that updates it."""
    console = Console(stderr=True)
    # No automatic refresh: its thread could hold a lock while a worker is forked.
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=None)
    last_draw_time = 0.0

    def update_progress(done_count: int, total_count: int) -> None:
        nonlocal last_draw_time
        if time.monotonic() - last_draw_time > _REFRESH_SECONDS:
            bar.update(task, completed=done_count, total=total_count, refresh=True)
            last_draw_time = time.monotonic()

    with bar:
        yield update_progress


def show_outcomes(result: runner.JobResult) -> None:
    """Print every outcome of a small job. Of a large job, print those that need attention."""
    outcomes = result.outcomes
    listed = list(outcomes)
    if len(outcomes) > _MAX_LISTED:
        notable = (
            outcome
            for outcome in outcomes
            if _format_note(outcome) or outcome.verdict not in _VERDICT_LABELS
        )
        listed = sorted(notable, key=lambda outcome: not outcome.is_failure())
    _print_by_network(sorted(listed[:_MAX_LISTED], key=lambda outcome: outcome.network))
    if len(listed) > _MAX_LISTED:
        print_line(f"... and {len(listed) - _MAX_LISTED} more that need attention")
    counts = Counter(map(_describe_verdict, outcomes))
    totals = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    resumed = f"; {result.resumed} from an earlier run" if result.resumed else ""
    failed = f"; {len(result.failures)} failed" if result.failures else ""
    print_line(f"{totals}{resumed}{failed}. Results are in {result.folder}")


def _describe_verdict(outcome: InstanceOutcome) -> str:
    verdict = _VERDICT_LABELS.get(outcome.verdict, outcome.verdict)
    return f"{verdict} in {outcome.arithmetic} arithmetic" if outcome.arithmetic else verdict


def _print_by_network(outcomes: Sequence[InstanceOutcome]) -> None:
    """Print `outcomes` by network. Unbounded text ends each line, so no column wraps."""
    for network, group in groupby(outcomes, lambda outcome: outcome.network):
        print_line(network, "bold")
        for outcome in group:
            style = "red" if outcome.is_failure() else ""
            verdict = _VERDICT_LABELS.get(outcome.verdict, outcome.verdict)
            columns = f"{verdict:14} {outcome.arithmetic or '':7} {outcome.seconds:6.2f} s"
            print_line(f"  {columns}  {outcome.property}", style)
            if note := _format_note(outcome):
                print_line(f"    {note}", style)


def _format_note(outcome: InstanceOutcome) -> str:
    notes = []
    if outcome.is_unexpected():
        expected = f"expected {_VERDICT_LABELS[str(outcome.expected)]}"
        notes.append(f"{expected}, but the query is vacuous" if outcome.vacuous else expected)
    if outcome.part:
        notes.append(f"only part {outcome.part} of the query was decided")
    return "; ".join(filter(None, [*notes, outcome.reason]))


def show_comparison(result: ComparisonResult) -> None:
    for contradiction in result.contradictions[:_MAX_LISTED]:
        print_line(f"Contradiction on {contradiction.instance}", "bold red")
        for verdict, names in (("sat", contradiction.sat), ("unsat", contradiction.unsat)):
            expectation = ["the job's expectation"] if contradiction.expected == verdict else []
            print_line(f"  {verdict}: {'; '.join([*expectation, *names])}", "red")
    for run in result.errors[:_MAX_LISTED]:
        print_line(f"Error in {run.variant} on {run.instance}: {run.reason}", "red")
    for run in result.vacuous[:_MAX_LISTED]:
        print_line(
            f"Vacuous in {run.variant} on {run.instance}, which the job expects to hold", "red"
        )
    unchecked = dict.fromkeys((run.variant, run.unchecked_extensions) for run in result.unchecked)
    for variant, extensions in unchecked:
        print_line(f"Proofs of {variant} depend on {extensions}, which Vesper has not checked")
    headers = "Solved", "Mean s", "PAR-2 s", "Nodes"
    number_columns = (Column(header, justify="right", no_wrap=True) for header in headers)
    table = Table(
        Column("Variant", overflow="fold"),
        *number_columns,
        Column("Arithmetic", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for score in result.scores:
        values = map(format_three_digits, (score.mean_seconds, score.par2, score.nodes))
        table.add_row(
            Text(score.variant), f"{score.solved}/{score.runs}", *values, score.arithmetic or "-"
        )
    Console().print(table)
    resumed = f"{result.resumed} runs are from an earlier comparison. " if result.resumed else ""
    print_line(f"{resumed}The report is {result.report}")
