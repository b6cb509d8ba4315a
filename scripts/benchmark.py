#!/usr/bin/env python3
"""Time Vesper and other verifiers on a VNN-COMP family, and report the timings.

    benchmark.py time FAMILY_DIR --out FILE.jsonl [--every N] [--match REGEX] [--timeout S]
        [--through cli,batch,api|none] [--peer NAME=TEMPLATE ...] [-- options for vesper]
    benchmark.py report FILE.jsonl [--plot FILE.svg]

A peer's template is a command line with {network}, {property}, {timeout} and {result}
placeholders. The first word that the peer writes to {result} is its verdict.

Times are wall seconds. `cli` and the peers include start-up in every instance, `batch`
includes it once, and `api` includes the import in its first instance. Options for vesper apply to
`cli` and `batch` only. If an instance was timed twice, the report uses the later line.
Peers prove over the reals, so with --peer Vesper runs with arithmetic=real.
"""

import argparse
import contextlib
import csv
import json
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verifier.jobs.local.external_verifier import run_external_verifier

Record = dict[str, Any]

INTERFACES = ("cli", "batch", "api")
DECIDED = {"sat": "sat", "violated": "sat", "unsat": "unsat", "holds": "unsat"}


@dataclass(frozen=True)
class BenchmarkInstance:
    family: Path
    network: str
    query: str
    timeout: float
    expected: str

    @property
    def paths(self) -> tuple[Path, Path]:
        return self.family / self.network, self.family / self.query

    def build_record(self, tool: str, word: str, seconds: float) -> Record:
        verdict = DECIDED.get(word, "undecided")
        return {
            "tool": tool,
            "family": self.family.name,
            "network": self.network,
            "property": self.query,
            "verdict": verdict,
            "said": word,  # distinguishes a crash from a timeout
            "seconds": round(seconds, 4),
            "limit": self.timeout,
            "expected": self.expected,
            "wrong": {verdict, self.expected} == {"sat", "unsat"},
        }


def select_instances(
    family: Path, match: str, stride: int, timeout: float | None
) -> list[BenchmarkInstance]:
    """Select every `stride`-th row of the instances.csv in `family` that matches `match`."""
    expected = {}
    if (family / "expected.csv").exists():
        with (family / "expected.csv").open(newline="") as file:
            expected = {
                (entry["onnx"], entry["vnnlib"]): entry["expected"]
                for entry in csv.DictReader(file)
            }
    with (family / "instances.csv").open(newline="") as file:
        rows = [row for row in csv.reader(file) if row and re.search(match, " ".join(row[:2]))]
    return [
        BenchmarkInstance(
            family,
            network,
            query,
            timeout or float(limit),
            expected.get((network, query), "unknown"),
        )
        for network, query, limit in rows[::stride]
    ]


def time_command(name: str, template: str, instances: list[BenchmarkInstance]) -> Iterator[Record]:
    for instance in instances:
        result = run_external_verifier(template, *instance.paths, instance.timeout)
        if result.verdict == "error":
            print(result.reason, file=sys.stderr)
        yield instance.build_record(name, result.verdict.value, result.seconds)


def time_cli(instances: list[BenchmarkInstance], options: list[str]) -> Iterator[Record]:
    template = "vesper verify {property} --network {network} --timeout {timeout} "
    return time_command("vesper cli", template + shlex.join(options), instances)


def time_batch(instances: list[BenchmarkInstance], options: list[str]) -> Iterator[Record]:
    with tempfile.TemporaryDirectory() as directory:
        job = Path(directory, "instances.csv")
        output_directory = Path(directory, "out")
        with job.open("w", newline="") as file:
            csv.writer(file).writerows(
                [*instance.paths, f"{instance.timeout:g}"] for instance in instances
            )
        command = ["vesper", "run", str(job), "--out", str(output_directory), *options]
        # The batch enforces the instances' timeouts. This one only guards against a hang.
        timeout = sum(instance.timeout + 5 for instance in instances)
        start = time.perf_counter()
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=subprocess.PIPE, timeout=timeout)
        wall_seconds = time.perf_counter() - start
        results_path = output_directory / "results.jsonl"
        results = {
            (entry["network"], entry["property"]): entry
            for entry in read_records(results_path, missing_ok=True)
        }
    # Start-up time is divided equally among the instances.
    overhead_seconds = max(
        0.0, wall_seconds - sum(entry["seconds"] for entry in results.values())
    ) / len(instances)
    for instance in instances:
        network, query = map(str, instance.paths)
        result = results.get((network, query), {"verdict": "error", "seconds": 0.0})
        record = instance.build_record(
            "vesper batch", result["verdict"], result["seconds"] + overhead_seconds
        )
        yield record | {"batch_seconds": round(wall_seconds, 4)}


def time_api(instances: list[BenchmarkInstance], is_real: bool) -> Iterator[Record]:
    for instance in instances:
        start = time.perf_counter()
        import verifier

        try:
            settings = verifier.Settings(arithmetic="real" if is_real else "auto")
            word = verifier.verify(*instance.paths, instance.timeout, settings).verdict.value
        except Exception as error:  # one failure must not lose the rest of the sample
            print(f"{instance.network} {instance.query}: {error!r}", file=sys.stderr)
            word = "error"
        yield instance.build_record("vesper api", word, time.perf_counter() - start)


def run_timings(args: argparse.Namespace, options: list[str]) -> int:
    instances = select_instances(args.family.resolve(), args.match, args.every, args.timeout)
    if not instances:
        raise ValueError("no instance is selected")
    if args.peer:
        options = ["--set", "arithmetic=real", *options]
    timings = {
        "cli": time_cli(instances, options),
        "batch": time_batch(instances, options),
        "api": time_api(instances, is_real=bool(args.peer)),
    }
    runs = [timings[interface] for interface in args.through]
    runs += [time_command(name, template, instances) for name, template in args.peer]
    has_wrong_verdict = False
    with args.out.open("a") as file:
        for record in (record for run in runs for record in run):
            print(json.dumps(record), file=file, flush=True)
            line = "{tool:18} {said:10} {seconds:7.2f}  {network} {property}".format(**record)
            print(line + ("  WRONG" if record["wrong"] else ""), flush=True)
            has_wrong_verdict |= record["wrong"]
    return int(has_wrong_verdict)


def read_records(path: Path, missing_ok: bool = False) -> list[Record]:
    if missing_ok and not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def is_solved(record: Record) -> bool:
    in_time = record["seconds"] <= record["limit"]
    return in_time and record["verdict"] != "undecided" and not record["wrong"]


def format_cell(records: list[Record], instance_count: int) -> str:
    """Format the solved count and total seconds of `records`, of `instance_count` instances."""
    if not records:
        return ""
    total = sum(record["seconds"] if is_solved(record) else record["limit"] for record in records)
    coverage = f" of {len(records)}" if len(records) < instance_count else ""
    faults = {
        "wrong": sum(record["wrong"] for record in records),
        "failed": sum(record["said"] == "error" for record in records),
    }
    notes = "".join(f", **{count} {kind}**" for kind, count in faults.items() if count)
    return f"{sum(map(is_solved, records))}{coverage}, {total:.1f} s{notes}"


def format_table(by_tool: dict[str, list[Record]]) -> str:
    samples = defaultdict(set)
    for record in (entry for records in by_tool.values() for entry in records):
        samples[record["family"]].add((record["network"], record["property"]))
    rows = [["Family", *by_tool], ["---", *["--:"] * len(by_tool)]]
    for family, members in samples.items():
        columns = (
            [entry for entry in records if entry["family"] == family]
            for records in by_tool.values()
        )
        rows.append(
            [
                f"{family} ({len(members)})",
                *(format_cell(column, len(members)) for column in columns),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def write_plot(by_tool: dict[str, list[Record]], path: Path) -> None:
    from verifier.report.plots import draw_cactus_plot

    series = []
    for tool, records in by_tool.items():
        times = [record["seconds"] for record in records if is_solved(record)]
        # Tools may have run different samples, so the legend gives each one's size.
        series.append((f"{tool} ({len(times)} of {len(records)})", times))
    path.write_text(draw_cactus_plot(series), encoding="utf-8")


def print_report(args: argparse.Namespace) -> int:
    latest = {
        (entry["tool"], entry["family"], entry["network"], entry["property"]): entry
        for entry in read_records(args.results)
    }
    by_tool: dict[str, list[Record]] = defaultdict(list)
    for record in latest.values():
        by_tool[record["tool"]].append(record)
    print(format_table(by_tool))
    print("\nEach cell: solved, then total wall seconds with the unsolved counted at the limit.")
    if args.plot:
        write_plot(by_tool, args.plot)
    return 0


def parse_interfaces(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if not set(names) <= set(INTERFACES):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(INTERFACES)}, or none")
    return names


def parse_peer(text: str) -> tuple[str, str]:
    name, _, template = text.partition("=")
    if not name or "{result}" not in template:
        raise argparse.ArgumentTypeError("expected NAME=TEMPLATE, with {result} in the template")
    return name, template


def main(argv: list[str]) -> int:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("time", help="time a sample of one family")
    timing.add_argument("family", type=Path, help="a directory with instances.csv")
    timing.add_argument("--out", type=Path, required=True, help="JSON lines, appended to")
    timing.add_argument("--every", type=int, default=1, help="take every Nth matching instance")
    timing.add_argument("--match", default="", help="a regex over 'NETWORK PROPERTY'")
    timing.add_argument("--timeout", type=float, help="overrides each instance's timeout")
    timing.add_argument("--through", type=parse_interfaces, default="cli", help="default: cli")
    timing.add_argument("--peer", type=parse_peer, action="extend", nargs="+", default=[])
    reporting = commands.add_parser("report", help="tabulate and plot timings")
    reporting.add_argument("results", type=Path)
    reporting.add_argument("--plot", type=Path, help="where to draw a cactus plot, as SVG")
    args = parser.parse_args(argv[:separator_index])
    try:
        return (
            run_timings(args, argv[separator_index + 1 :])
            if args.command == "time"
            else print_report(args)
        )
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))


if __name__ == "__main__":
    # An exception lets subprocess.run kill the batch that it started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
