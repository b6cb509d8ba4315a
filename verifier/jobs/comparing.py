"""Runs the same instances under several variants, and writes the report."""

import json
import os
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from verifier.budget import count_usable_cores
from verifier.jobs.extensions import attach_extension_sources
from verifier.jobs.instances import Instance, list_instances, read_job
from verifier.jobs.records import Record, format_network_name, format_unchecked_extensions
from verifier.jobs.runner import ExecutionOptions, ProgressCallback, run_pending_instances
from verifier.jobs.schema import Comparison
from verifier.jobs.storage import store
from verifier.jobs.variants import Variant, expand_variants, list_variants
from verifier.report.comparison import SIGNATURES, write_comparison
from verifier.report.statistics import ComparisonStatistics, Contradiction, Score, VariantRun
from verifier.settings import Settings
from verifier.validation import validate


@dataclass(frozen=True)
class ComparisonResult:
    report: Path
    scores: Sequence[Score]  # one for each variant, and then the virtual best
    contradictions: Sequence[Contradiction]
    errors: Sequence[VariantRun]
    resumed: int  # the number of runs kept from an earlier comparison
    vacuous: Sequence[VariantRun] = ()  # vacuous proofs of instances that the job expects to hold
    unchecked: Sequence[VariantRun] = ()  # proofs that depend on an extension's cuts or bounds


def compare(
    job: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    matrix: Mapping[str, Sequence[Any]] | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
) -> ComparisonResult:
    """Run the comparison file `job` into the directory `out`, resuming as `run_job` does.

    `matrix` maps setting names to the values to try, and extends the file's matrix. The other
    parameters are those of `run_job`.
    """
    path = Path(job)
    directory = Path(out)
    comparison = read_job(Comparison, path)
    if matrix:
        added = validate(Comparison, {"matrix": matrix, "instances": comparison.instances}).matrix
        comparison = comparison.model_copy(update={"matrix": comparison.matrix | added})
    variants = list_variants(comparison, path)
    queries = list_instances(comparison, path, timeout, settings or {})
    instances = expand_variants(queries, variants, comparison.seeds, path)
    instances = attach_extension_sources(instances)
    workers = comparison.workers if workers is None else workers
    execution = ExecutionOptions(workers, comparison.memory, scheduler, splits_queries=False)
    import_module("networkx")  # otherwise its lazy import is timed as part of the first variant
    with run_pending_instances(
        path, directory, instances, execution, SIGNATURES, progress, {}
    ) as resumed_count:
        runs = store.summarise_records(
            directory, instances, partial(_build_run, _build_labels(queries), len(variants))
        )
        statistics = ComparisonStatistics([variant.name for variant in variants], runs)
        setup = _describe_setup(comparison, variants, settings or {}, scheduler)
        write_comparison(directory, comparison.title or path.name, statistics, setup)
    errors = [run for run in runs if run.verdict == "error"]
    return ComparisonResult(
        directory / "report.html",
        statistics.compute_scores(),
        statistics.contradictions,
        errors,
        resumed_count,
        statistics.vacuous,
        statistics.unchecked,
    )


def _build_labels(queries: Sequence[Instance]) -> list[str]:
    """Return a distinct label for each of `queries`. Duplicates are numbered."""
    sources = {instance.source for instance in queries}
    label_counts: Counter[str] = Counter()
    labels = []
    for instance in queries:
        source = f"{instance.source}: " if instance.source and len(sources) > 1 else ""
        label = f"{source}{format_network_name(instance.network)}, {instance.property}"
        label_counts[label] += 1
        labels.append(label if label_counts[label] == 1 else f"{label} ({label_counts[label]})")
    return labels


def _build_run(labels: Sequence[str], variant_count: int, index: int, record: Record) -> VariantRun:
    """Convert `record`, whose instance has position `index` in the result of `expand_variants`."""
    repeat, query_index = divmod(index // variant_count, len(labels))
    return VariantRun(
        record["variant"],
        labels[query_index],
        repeat,
        record["settings"]["seed"],
        record["verdict"],
        record["seconds"],
        record["timeout"] or record["seconds"],
        record["expected"],
        None if "command" in record else record["stats"]["milp_nodes"],
        record["stats"]["root_gap"],
        record["reason"],
        record["arithmetic"],
        record["vacuous"],
        format_unchecked_extensions(record),
    )


def _describe_setup(
    comparison: Comparison,
    variants: Sequence[Variant],
    settings: Mapping[str, Any],
    scheduler: str | None,
) -> dict[str, str]:
    """Return the machine, versions and settings needed to reproduce `comparison`."""
    settings = {**settings, **Settings().with_changes(settings).extensions}  # as their names
    local = f"{platform.system()} {platform.machine()}, {count_usable_cores()} cores"
    return {
        "Machine": "a Dask cluster" if scheduler else local,
        "Versions": ", ".join(
            f"{name} {version}" for name, version in store.get_versions().items()
        ),
        "Common settings": json.dumps({"threads": 1, **comparison.settings, **settings}),
    } | {
        f"Variant {variant.name}": variant.command or json.dumps(variant.changes)
        for variant in variants
    }
