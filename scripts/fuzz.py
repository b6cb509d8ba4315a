"""Searches for wrong verdicts with random networks, queries and settings.

Verdicts are validated by enumeration or a dense sample over the reals, and by onnxruntime at all
optimisation levels. Each query has a separate seed, so runs over disjoint ranges of seeds are
independent. Exits with 1 if there is a finding.
"""

import shlex
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import click
import onnx
from fuzzing.networks import KINDS, NONLINEAR
from fuzzing.trials import get_network_seed, run_trial

from verifier import InputError, Settings, Verdict
from verifier.api.warm_up import prepare_kernels
from verifier.cli.options import SECONDS, parse_pairs

_PROGRESS_INTERVAL = 1000  # queries


def count_trial(counts, trial):
    result = trial.result
    cause = result.decided_by or (result.reason or "").partition(":")[0]
    counts["Verdicts"][result.verdict.value] += 1
    counts["Decided by, or why not"][f"{result.verdict.value} {cause}"] += 1
    counts["Queries with any"].update(
        name for name, amount in vars(result.stats).items() if type(amount) is int and amount
    )
    if result.verdict == "unsat" and (result.certificate or result.warnings):
        outcome = result.warnings[-1].split(": goal")[0] if result.warnings else "checked"
        counts["Certificates and warnings of unsat"][outcome] += 1
    if trial.failure:
        counts["Injected failures that occurred"][trial.failure] += 1
    if trial.fault:
        counts["Findings"][f"{trial.oracle.network.kind}: {trial.fault}"] += 1


def format_finding(trial, options):
    defaults = vars(Settings())
    result = trial.result
    changes = [f"{k}={v}" for k, v in vars(trial.settings).items() if v != defaults[k]]
    command = ["scripts/fuzz.py", f"--seed={trial.seed}", "--count=1", *options, "--timeout=10"]
    return (
        f"{trial.fault}: {result.decided_by or result.reason} {' '.join(result.warnings)}\n"
        f"  network: {trial.oracle.network.description}\n"
        f"  box: {trial.query.domain.name}{', typed' if trial.query.is_typed else ''}\n"
        f"  settings: {' '.join(changes)}\n"
        f"  lowered thresholds: {' '.join(trial.lowered_thresholds) or 'none'}\n"
        f"  injected failure: {trial.failure or 'none'}\n"
        f"  reproduce: python {shlex.join(command)}"
    )


def format_kind_table(kind_counts):
    columns = [*(verdict.value for verdict in Verdict), "findings"]
    lines = [f"{'Kind':12}{''.join(f'{name:>10}' for name in columns)}{'ms of CPU':>11}"]
    for kind, counter in sorted(kind_counts.items()):
        cells = "".join(f"{counter[name]:10}" for name in columns)
        lines.append(f"{kind:12}{cells}{1000 * counter['seconds'] / counter['queries']:11.1f}")
    return "\n".join(lines)


def format_totals(kind_counts):
    totals = sum(kind_counts.values(), Counter())
    milliseconds = 1000 * totals["seconds"] / max(totals["queries"], 1)
    return (
        f"{totals['queries']} queries, {totals['unsat']} unsat, {totals['findings']} findings, "
        f"{milliseconds:.1f} ms of CPU per query"
    )


def save_trial(trial, output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    onnx.save(trial.oracle.model, output_directory / f"{trial.seed}.onnx")
    (output_directory / f"{trial.seed}.vnnlib").write_text(trial.vnnlib)


@click.command(help=__doc__)
@click.option("--seed", type=click.IntRange(0), default=0, help="The first query's seed.")
@click.option("--count", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Fix a setting.")
@click.option(
    "--kind",
    type=click.Choice([*KINDS, NONLINEAR]),
    help=f"Only networks of this kind; {NONLINEAR} is any with a smooth operator or property.",
)
@click.option(
    "--timeout", type=SECONDS, default=0.15, show_default=True, help="CPU seconds for a query."
)
@click.option(
    "--save", type=click.Path(file_okay=False, path_type=Path), help="Directory for the findings."
)
def main(seed, count, pairs, kind, timeout, save):
    counts = defaultdict(Counter)
    kind_counts = defaultdict(Counter)
    reported = set()
    options = [f"--set={pair}" for pair in pairs]
    if kind:
        options.append(f"--kind={kind}")
    prepare_kernels()
    try:
        for query_seed in range(seed, seed + count):
            start = time.process_time()
            trial = run_trial(query_seed, parse_pairs(pairs), timeout, kind)
            count_trial(counts, trial)
            counter = kind_counts[trial.oracle.network.kind]
            counter.update(["queries", trial.result.verdict.value], findings=bool(trial.fault))
            counter["seconds"] += time.process_time() - start
            if (
                trial.fault
                and (key := (get_network_seed(query_seed, kind), trial.fault)) not in reported
            ):
                reported.add(key)  # a network's later findings of this fault are only counted
                click.echo(format_finding(trial, options))
                if save:
                    save_trial(trial, save)
            if (query_seed + 1 - seed) % _PROGRESS_INTERVAL == 0:
                click.echo(f"Up to seed {query_seed}: {format_totals(kind_counts)}")
    except InputError as error:
        raise click.UsageError(str(error)) from error
    finally:
        for title, counter in counts.items():
            lines = (f"{n:8} {name}" for name, n in sorted(counter.items()))
            click.echo("\n".join([title, *lines]))
        click.echo(format_kind_table(kind_counts))
        click.echo(format_totals(kind_counts))
    sys.exit(counts["Findings"].total() > 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the totals are printed
    main()
