"""Runs a job into an output directory."""

import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from verifier.errors import InputError
from verifier.jobs.extensions import attach_extension_sources
from verifier.jobs.instances import Instance, list_instances, read_job
from verifier.jobs.local.pool import solve_locally
from verifier.jobs.records import Record
from verifier.jobs.schema import Job
from verifier.jobs.storage import store
from verifier.jobs.storage.evidence import attach_earlier_evidence, store_evidence
from verifier.jobs.storage.ownership import require_no_foreign_files
from verifier.jobs.storage.summaries import SIGNATURES, InstanceOutcome, write_csv, write_junit
from verifier.settings import Settings
from verifier.version import __version__

type ProgressCallback = Callable[[int, int], None]  # takes the finished and the total count


@dataclass(frozen=True)
class JobResult:
    folder: Path
    outcomes: tuple[InstanceOutcome, ...]
    resumed: int  # the number of records kept from an earlier run

    @property
    def failures(self) -> list[InstanceOutcome]:
        """The outcomes that are errors, contradict an expectation, or meet it only vacuously."""
        return [outcome for outcome in self.outcomes if outcome.is_failure()]

    def records(self) -> Iterator[Record]:
        """Iterate over the complete records, counterexamples included."""
        return store.read_records(self.folder)


@dataclass(frozen=True)
class ExecutionOptions:
    """Selects local or cluster execution, and its resource limits."""

    workers: int | None
    memory: int | None  # MiB for each worker
    scheduler: str | None  # a Dask scheduler's address; by default, this machine
    splits_queries: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"the number of workers must be above 0, not {self.workers}")
        if self.scheduler and not find_spec("distributed"):
            raise InputError(
                f"the scheduler {self.scheduler} needs Dask: install Vesper with its [dask] extra"
            )

    def solve_instances(self, instances: Sequence[Instance]) -> Generator[Record]:
        if not self.scheduler:
            return solve_locally(instances, self.workers, self.memory)
        from verifier.jobs.cluster.dispatcher import solve_on_cluster

        return solve_on_cluster(
            instances, self.scheduler, self.workers, self.memory, self.splits_queries
        )


def run_job(
    job: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    timeout: float | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: ProgressCallback | None = None,
    certificates: bool = False,
    reuse: str | os.PathLike[str] | None = None,
) -> JobResult:
    """Run `job`, a YAML job or an instances.csv, and resume any run in the directory `out`.

    `timeout` (seconds per instance), `workers` and `settings` override the job's values.
    `scheduler` is the address of a Dask scheduler. `progress` is called with the finished and the
    total instance count. `certificates` stores a proof of each `unsat`. `reuse` is the output
    directory of an earlier run, whose searches and counterexamples are the starting point.
    """
    path = Path(job)
    directory = Path(out)
    definition = read_job(Job, path)
    instances = [
        replace(instance, is_certified=certificates, saves_search=True)
        for instance in list_instances(definition, path, timeout, settings or {})
    ]
    instances = attach_extension_sources(instances)
    instances = attach_earlier_evidence(instances, Path(reuse)) if reuse else instances
    workers = definition.workers if workers is None else workers
    execution = ExecutionOptions(workers, definition.memory, scheduler)
    overrides = _describe_overrides(timeout, settings or {})
    with run_pending_instances(
        path, directory, instances, execution, SIGNATURES, progress, overrides
    ) as resumed_count:
        outcomes = tuple(
            store.summarise_records(
                directory, instances, lambda _, record: InstanceOutcome.from_record(record)
            )
        )
        write_csv(directory / "results.csv", outcomes)
        write_junit(directory / "junit.xml", outcomes)
    return JobResult(directory, outcomes, resumed_count)


def _describe_overrides(timeout: float | None, settings: Mapping[str, Any]) -> Record:
    """Return the caller's `timeout` and `settings` as fields of runs.jsonl."""
    checked = Settings().with_changes(settings)
    return {
        "timeout": timeout if timeout and math.isfinite(timeout) else None,
        "settings": {name: getattr(checked, name) for name in settings},
    }


def _upgrade_records(directory: Path, instances: Sequence[Instance]) -> None:
    """Import another version's records, except in a comparison, whose timings would mix."""
    runs = store.read_runs(directory)
    version = store.get_version(runs[-1]) if runs else None
    if version and version != __version__ and not any(instance.variant for instance in instances):
        from verifier.jobs.storage.upgrade import import_records

        import_records(directory, instances, version)


@contextmanager
def run_pending_instances(
    job: Path,
    directory: Path,
    instances: Sequence[Instance],
    execution: ExecutionOptions,
    summaries: Mapping[str, bytes],
    progress: ProgressCallback | None,
    overrides: Record,
) -> Iterator[int]:
    """Solve the `instances` that have no record, and keep `directory` locked in the context.

    `summaries` maps the files that the caller writes in the context to their signatures (see
    `require_no_foreign_files`). `overrides` is logged in runs.jsonl. Yields the number of records
    kept from an earlier run.
    """
    progress = progress or (lambda done_count, total_count: None)
    require_no_foreign_files(directory, summaries)
    with store.lock_directory(directory):
        _upgrade_records(directory, instances)
        for name in summaries:
            (directory / name).unlink(missing_ok=True)
        pending = store.resume_run(directory, instances)
        resumed_count = len(instances) - len(pending)
        store.record_run(
            directory, job, instances=len(instances), resumed=resumed_count, **overrides
        )
        if pending:
            progress(resumed_count, len(instances))
            with closing(execution.solve_instances(pending)) as records:
                stored_records = store.append_records(
                    directory / store.RESULTS,
                    store_evidence(directory, records, pending[0].is_certified),
                )
                for done_count, _ in enumerate(stored_records, resumed_count + 1):
                    progress(done_count, len(instances))
        yield resumed_count
