"""The time, the work and the cores that one query may use."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from threading import Event, Lock


class DeadlineExceeded(Exception):
    """Unwinds a query that has reached its time limit, or has been cancelled."""


class WorkLimitReached(DeadlineExceeded):
    """Unwinds an engine's time slice. The query goes on."""


def raise_first_failure(failures: list[BaseException]) -> None:
    """Raise the first of `failures`, preferring any other to DeadlineExceeded, and clear the list.

    A stored exception's traceback refers back to the frame that stores it. That cycle would keep
    all the search's arrays until the next garbage collection.
    """
    failures.sort(key=lambda failure: isinstance(failure, DeadlineExceeded))
    try:
        if failures:
            raise failures[0]
    finally:
        failures.clear()


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


class WorkCounter:
    """The scheduler's clock. It advances by operation counts, so one seed gives one search.

    One unit of work takes about one second. Each engine has its own costs for that conversion.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self._lock = Lock()

    def add(self, work: float) -> None:
        with self._lock:
            self.total += work


def _create_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_usable_cores())


@dataclass(frozen=True)
class Budget:
    deadline: float = math.inf  # on time.monotonic()
    cores: Callable[[], int] = lambda: 1  # a function, as a batch frees cores towards its end
    cancel_events: tuple[Event, ...] = ()
    thread_pool: ThreadPoolExecutor = field(default_factory=_create_thread_pool)
    work_counter: WorkCounter = field(default_factory=WorkCounter)
    work_limit: float = math.inf  # on the counter's total
    expected_work: float = math.inf  # that the time limit is likely to allow in all
    thread_count: int = 1  # how many threads share the counter at present

    @property
    def is_cancelled(self) -> bool:
        return any(event.is_set() for event in self.cancel_events)

    @property
    def work(self) -> float:
        return self.work_counter.total

    def charge(self, work: float) -> None:
        """Count `work` that one thread did."""
        self.work_counter.add(work / self.thread_count)

    def get_remaining_seconds(self) -> float:
        return 0.0 if self.is_cancelled else max(self.deadline - time.monotonic(), 0.0)

    def check(self) -> None:
        if not self.get_remaining_seconds():
            raise DeadlineExceeded
        if self.work >= self.work_limit:
            raise WorkLimitReached

    def with_time_limit(self, seconds: float) -> Budget:
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def with_work_limit(self, work: float) -> Budget:
        """A budget whose `check` raises WorkLimitReached after `work` more."""
        return replace(self, work_limit=min(self.work_limit, self.work + work))

    def with_max_cores(self, count: int) -> Budget:
        return replace(self, cores=lambda: min(self.cores(), count))

    def with_one_core(self, thread_count: int = 1) -> Budget:
        """The budget of each of `thread_count` threads that run at once."""
        return replace(self, cores=lambda: 1, thread_count=self.thread_count * thread_count)

    def map[Item, Value](
        self, function: Callable[[Item], Value], items: Sequence[Item]
    ) -> list[Value]:
        """Apply `function` on one thread for each core. It must release the GIL to gain."""
        results: dict[int, Value] = {}
        failures: list[BaseException] = []
        pending_indices = iter(range(len(items)))

        def drain_queue() -> None:
            try:
                for index in pending_indices:
                    self.check()
                    results[index] = function(items[index])
            except BaseException as failure:
                failures.append(failure)
                list(pending_indices)  # the other threads take nothing more

        # The context carries NumPy's error state to the other threads.
        extra_threads = range(min(self.cores(), len(items)) - 1)
        futures = [self.thread_pool.submit(copy_context().run, drain_queue) for _ in extra_threads]
        drain_queue()
        for future in futures:
            if not future.cancel():
                future.result()
        raise_first_failure(failures)
        return [results[index] for index in range(len(items))]

    def map_cancellable[Item, Value](
        self, function: Callable[[Item, Budget], Value], items: Sequence[Item]
    ) -> list[Value]:
        """`map` for long tasks. Each gets a budget, which the first exception cancels."""
        failed = Event()
        budget = self.with_one_core(min(self.cores(), len(items))) if len(items) > 1 else self
        budget = replace(budget, cancel_events=(*self.cancel_events, failed))

        def run_task(item: Item) -> Value:
            try:
                return function(item, budget)
            except BaseException:
                failed.set()
                raise

        return self.map(run_task, items)
