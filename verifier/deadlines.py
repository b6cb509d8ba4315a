"""Deadlines for work that has no cancellation point, such as composing or loading a model."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from threading import TIMEOUT_MAX

from verifier.budget import DeadlineExceeded


def start_thread[Value](function: Callable[[], Value]) -> Future[Value]:
    """Call `function` in a new thread, with a copy of the current context variables."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(copy_context().run, function)
    executor.shutdown(wait=False)
    return future


def wait_until[Value](deadline: float, future: Future[Value]) -> Value:
    """Return the result of `future`. Raise DeadlineExceeded at `deadline`, on time.monotonic()."""
    timeout = max(deadline - time.monotonic(), 0.0)
    if not wait([future], timeout if timeout < TIMEOUT_MAX else None).done:
        raise DeadlineExceeded
    return future.result()


def run_until[Value](deadline: float, function: Callable[[], Value]) -> Value:
    """Call `function` in a thread. At `deadline`, abandon it and raise DeadlineExceeded."""
    if time.monotonic() >= deadline:
        raise DeadlineExceeded
    return wait_until(deadline, start_thread(function))
