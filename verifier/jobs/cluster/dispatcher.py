"""Dispatches instances to a Dask cluster. Only the client accesses the job's files."""

import logging
import math
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any
from uuid import uuid4

from distributed import Client, Future, KilledWorker

from verifier.errors import InputError
from verifier.jobs.cluster import remote
from verifier.jobs.cluster.file_transfer import pack_files
from verifier.jobs.cluster.parts import UNSPLIT, InstanceAttempt
from verifier.jobs.fingerprints import Fingerprints
from verifier.jobs.instances import Instance
from verifier.jobs.records import Record, build_error_record
from verifier.version import __version__

_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25
_SPLIT_DELAY_SECONDS = 2.0  # most queries finish faster than their parts would load
_PARTS_PER_THREAD = 4  # parts differ widely in difficulty
_MAX_PARTS = 256
_log = logging.getLogger(__name__)


def solve_on_cluster(
    instances: Sequence[Instance],
    address: str,
    max_tasks: int | None,
    memory: int | None,
    splits_queries: bool,
) -> Generator[Record]:
    """Yield a record for each of `instances`, in the order of completion.

    `address` is the scheduler's. `max_tasks` limits concurrent tasks, and `memory` is the limit of
    each, in MiB. `splits_queries` allows dividing a query among idle workers.
    """
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers: {error}") from error
    try:
        yield from _Dispatcher(client, max_tasks, memory).solve_instances(instances, splits_queries)
    except OSError as error:
        advice = "the same command resumes the run"
        raise InputError(f"{address}: the scheduler was lost; {advice}") from error
    finally:
        _close_client(client)


def _close_client(client: Client) -> None:
    """Close `client` with logging disabled: one that is reconnecting logs a long traceback."""
    logging.disable(logging.ERROR)
    try:
        client.close()
    finally:
        logging.disable(logging.NOTSET)


class _Dispatcher:
    """Keeps one task per worker thread, so that a task's timeout starts on submission."""

    def __init__(self, client: Client, max_tasks: int | None, memory: int | None) -> None:
        self._client = client
        self._max_tasks = max_tasks
        self._memory = memory
        self._fingerprints = Fingerprints()
        self._attempts: list[InstanceAttempt] = []
        self._tasks: dict[Future[Any], tuple[InstanceAttempt, int]] = {}
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()
        self._preparations: dict[str, Future[Any]] = {}  # by worker
        self._thread_count = 0
        self._last_count_time = -_POLL_SECONDS

    def solve_instances(
        self, instances: Sequence[Instance], splits_queries: bool
    ) -> Iterator[Record]:
        pending = deque(instances)
        if not self._client.nthreads():
            _log.warning("Waiting for Dask workers to join.")
        while pending or self._attempts:
            self._update_thread_count()
            if splits_queries and not pending:
                self._split_oldest_query()
            while len(self._tasks) < self._thread_count:
                if attempt := next(
                    (candidate for candidate in self._attempts if candidate.pending_indices), None
                ):
                    yield from self._submit_task(
                        attempt, attempt.pending_indices.popleft(), include_all=False
                    )
                elif pending:
                    self._attempts.append(InstanceAttempt(pending.popleft()))
                else:
                    break
            with suppress(Empty):
                yield from self._receive_result(self._finished.get(timeout=_POLL_SECONDS))

    def _update_thread_count(self) -> None:
        """Count the threads of the current workers that have loaded their kernels."""
        if self._client.status != "running":
            raise ConnectionError
        if self._thread_count and monotonic() - self._last_count_time < _POLL_SECONDS:
            return
        thread_counts = self._client.nthreads()
        self._last_count_time = monotonic()
        self._preparations = {
            name: self._preparations.get(name) or self._prepare_worker(name)
            for name in thread_counts
        }
        ready_count = sum(count for name, count in thread_counts.items() if self._is_ready(name))
        self._thread_count = min(ready_count, self._max_tasks or ready_count)

    def _prepare_worker(self, worker: str) -> Future[Any]:
        future: Future[Any] = self._client.submit(
            remote.prepare_worker, __version__, workers=[worker], pure=False
        )
        future.add_done_callback(self._finished.put)
        return future

    def _is_ready(self, worker: str) -> bool:
        future = self._preparations[worker]
        if future.status == "error":
            raise InputError(f"{worker}: cannot run Vesper: {future.exception()}")
        return bool(future.status == "finished")

    def _split_oldest_query(self) -> None:
        """Split the oldest running query if threads are idle and no task is pending."""
        idle_count = self._thread_count - len(self._tasks)
        if idle_count <= 0 or any(candidate.pending_indices for candidate in self._attempts):
            return
        splittable = [
            candidate for candidate in self._attempts if candidate.can_split()
        ]  # the oldest is first
        if splittable and (attempt := splittable[0]).get_elapsed_seconds() > _SPLIT_DELAY_SECONDS:
            # A long-running search continues concurrently with its parts.
            keeps_unsplit = attempt.get_elapsed_seconds() > 2 * _SPLIT_DELAY_SECONDS
            if not keeps_unsplit:
                self._cancel_tasks(attempt)
            thread_count = 1 + math.ceil(idle_count / len(splittable))
            attempt.split_query(min(_PARTS_PER_THREAD * thread_count, _MAX_PARTS), keeps_unsplit)

    def _submit_task(
        self, attempt: InstanceAttempt, index: int, include_all: bool
    ) -> Iterator[Record]:
        """Submit task `index` of `attempt`, or yield an error record if a file is unreadable."""
        instance = attempt.build_task_instance(index)
        try:
            bundles = pack_files(instance, self._fingerprints, include_all)
        except InputError as error:
            yield from self._add_record(
                attempt, UNSPLIT, build_error_record(attempt.instance, str(error))
            )
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            # Bind the arguments, or Dask would search them for tasks and rebuild them.
            task = partial(remote.solve_instance, __version__, instance, bundles, self._memory)
            future = self._client.submit(task, key=f"vesper-{uuid4().hex}")
        self._tasks[future] = attempt, index
        future.add_done_callback(self._finished.put)

    def _receive_result(self, future: Future[Any]) -> Iterator[Record]:
        """Handle a finished `future`, and yield the instance's record if that is now final."""
        if future not in self._tasks:
            return
        attempt, index = self._tasks.pop(future)
        try:
            record = future.result(timeout=_CONNECT_SECONDS)
        except TimeoutError, CancelledError:  # the result was lost with its worker
            record = None
        except KilledWorker:
            record = build_error_record(attempt.instance, "every Dask worker that ran it has died")
        except Exception as error:
            record = build_error_record(attempt.instance, f"{type(error).__name__}: {error}")
        future.release()
        if self._client.status != "running":
            raise ConnectionError
        if record is None:
            yield from self._submit_task(attempt, index, include_all=True)
        else:
            yield from self._add_record(attempt, index, record)

    def _add_record(self, attempt: InstanceAttempt, index: int, record: Record) -> Iterator[Record]:
        if final_record := attempt.add_record(index, record):
            self._attempts.remove(attempt)
            self._cancel_tasks(attempt)
            yield final_record

    def _cancel_tasks(self, attempt: InstanceAttempt) -> None:
        for future in [task for task, (owner, _) in self._tasks.items() if owner is attempt]:
            del self._tasks[future]
            future.cancel()
