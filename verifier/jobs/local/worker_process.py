"""One long-lived worker process, with a hard limit on time and memory."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Future
from contextlib import suppress
from ctypes import c_int
from functools import cache
from threading import Event, Lock, Thread

import psutil
from pebble import ProcessExpired, ProcessPool

from verifier.api.warm_up import can_fork_for, prepare_device, prepare_kernels
from verifier.errors import DeviceError
from verifier.jobs.fingerprints import Fingerprints, flatten_digests
from verifier.jobs.instances import Instance
from verifier.jobs.local.process_group import start_process_group
from verifier.jobs.local.worker import Worker
from verifier.jobs.records import Record, build_error_record, build_record
from verifier.result import Result, Verdict
from verifier.settings import Settings

_GRACE_SECONDS = 0.6  # a worker is killed this long after the instance's timeout
_EXTERNAL_GRACE_SECONDS = 30.0  # the command has a separate timer, which excludes copying files
_GPU_SECONDS = 300.0  # to start the GPU and compile its kernels
_POLL_SECONDS = 0.05
_OUT_OF_MEMORY_EXIT_CODE = 86
# A forked worker inherits the loaded kernels, and needs no `__main__` guard in the caller.
_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_start_lock = Lock()  # workers forked concurrently would hold each other's pipes open


def create_shared_integer(value: int) -> c_int:
    """Return an integer in shared memory, initialised to `value`."""
    return _CONTEXT.RawValue(c_int, value)


class WorkerProcess:
    """A pebble pool of one process: pebble stops an entire pool if an idle worker is killed.

    `core_count` is the shared number of cores that it may use. `memory_limit` is in bytes.
    Call `prepare_kernels` first, so that a forked worker inherits the kernels.
    """

    def __init__(self, core_count: c_int, memory_limit: int) -> None:
        self._core_count = core_count
        self.memory_limit = memory_limit
        self._pool: ProcessPool | None = None
        self._has_gpu = False

    def solve_instance(self, instance: Instance, is_cancelled: Callable[[], bool]) -> Record:
        """Return the record of `instance`, including any failure.

        Raises CancelledError once `is_cancelled` returns True.
        """
        start = time.monotonic()
        try:
            try:
                return self._run_task(instance, is_cancelled)
            except BrokenExecutor:  # the worker died before it received the instance
                self.close()
                return self._run_task(instance, is_cancelled)
        except CancelledError:
            raise
        except TimeoutError:
            self._has_gpu = False  # the pool replaces the worker
            result = Result(Verdict.TIMED_OUT, time.monotonic() - start)
            return build_record(
                instance, result, flatten_digests(Fingerprints().hash_instance(instance))
            )
        except ProcessExpired as error:
            self.close()  # it may have died holding the pool's lock
            reason = self._describe_exit(error.exitcode)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        return build_error_record(instance, reason, time.monotonic() - start)

    def close(self) -> None:
        if self._pool:
            pool, self._pool = self._pool, None
            pool.stop()
            pool.join()
        self._has_gpu = False

    def _run_task(self, instance: Instance, is_cancelled: Callable[[], bool]) -> Record:
        settings = instance.settings
        if self._pool and not self._pool.active:
            self.close()
        if settings.device == "cuda" and not self._has_gpu:
            self.close()  # it may have been forked from a process that uses the GPU
            self._call_worker(settings, prepare_device, settings, _GPU_SECONDS, is_cancelled)
            self._has_gpu = True
        grace_seconds = _EXTERNAL_GRACE_SECONDS if instance.command else _GRACE_SECONDS
        timeout = instance.timeout + grace_seconds
        record = self._call_worker(settings, _solve_in_worker, instance, timeout, is_cancelled)
        if str(record["reason"]).startswith(DeviceError.__name__):
            self.close()  # a process cannot recover from a CUDA error
        return record

    def _call_worker[Argument, Value](
        self,
        settings: Settings,
        function: Callable[[Argument], Value],
        argument: Argument,
        timeout: float,
        is_cancelled: Callable[[], bool],
    ) -> Value:
        """Return function(argument), from a worker that suits `settings`."""
        if not self._pool:
            context = _CONTEXT if can_fork_for(settings) else multiprocessing.get_context("spawn")
            arguments = self._core_count, self.memory_limit, os.getpid()
            self._pool = ProcessPool(
                1, initializer=_initialise_worker, initargs=arguments, context=context
            )
        with _start_lock:  # a pool forks its worker when the first task is scheduled
            future: Future[Value] = self._pool.schedule(function, [argument], timeout=timeout)
        finished = Event()
        future.add_done_callback(lambda _: finished.set())
        while not finished.wait(_POLL_SECONDS):
            if is_cancelled():
                self.close()
                raise CancelledError
            if self._pool and not self._pool.active and not finished.wait(_POLL_SECONDS):
                raise BrokenExecutor
        return future.result()

    def _describe_exit(self, exit_code: int) -> str:
        if exit_code == _OUT_OF_MEMORY_EXIT_CODE:
            return f"the worker exceeded its memory limit of {self.memory_limit // 2**20} MiB"
        with suppress(ValueError):
            return f"the worker was killed by {signal.Signals(-exit_code).name}"
        return f"the worker died with exit code {exit_code}"


# The following code runs in the worker process.

_worker: Worker
_current_instance: Instance | None = None


def _initialise_worker(core_count: c_int, memory_limit: int, parent_pid: int) -> None:
    global _worker
    # pebble's handler would wait for a solver to return to Python.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, commands do not inherit it
    signal.set_wakeup_fd(-1)  # a Dask worker's event loop must not receive this process's signals
    Thread(target=_run_watchdog, args=(memory_limit, parent_pid), daemon=True).start()
    prepare_kernels()  # a spawned worker inherits none
    gc.freeze()  # collections would copy every page shared with the parent
    _worker = Worker(lambda: core_count.value)


def _solve_in_worker(instance: Instance) -> Record:
    global _current_instance
    if _uses_pyomo(instance):
        _join_process_group()
    _current_instance = instance
    try:
        return _worker.solve_instance(instance)
    finally:
        _current_instance = None


def _uses_pyomo(instance: Instance) -> bool:
    return instance.settings.solver.startswith("pyomo:")


@cache
def _join_process_group() -> object:
    """Ensure that the solver programs that Pyomo starts are killed when this worker exits.

    The cache keeps the group's leader referenced, and so its pipe open.
    """
    leader = start_process_group()
    os.setpgid(0, leader.pid)
    return leader


def _run_watchdog(memory_limit: int, parent_pid: int) -> None:
    """Exit if resident memory exceeds `memory_limit` bytes, or if process `parent_pid` exits."""
    process = psutil.Process()
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
        if (instance := _current_instance) and _measure_resident_bytes(
            process, instance
        ) > memory_limit:
            os._exit(_OUT_OF_MEMORY_EXIT_CODE)
    os._exit(1)


def _measure_resident_bytes(process: psutil.Process, instance: Instance) -> int:
    has_children = instance.command or _uses_pyomo(instance)  # listing children is slow
    total = 0
    with suppress(psutil.Error):
        for member in [process, *(process.children(recursive=True) if has_children else ())]:
            total += member.memory_info().rss
    return total
