"""Solves instances in a pool of local worker processes."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from threading import Event

import psutil

from verifier.api.warm_up import prepare_kernels
from verifier.budget import count_usable_cores
from verifier.jobs.instances import Instance
from verifier.jobs.local.worker_process import WorkerProcess, create_shared_integer
from verifier.jobs.records import Record


def solve_locally(
    instances: Sequence[Instance], workers: int | None, memory: int | None
) -> Generator[Record]:
    """Yield a record for each of `instances`, in the order of completion.

    `workers` limits the number of processes, and `memory` is the limit of each, in MiB.
    """
    core_count = count_usable_cores()
    thread_count = max(instance.settings.threads or 1 for instance in instances)
    workers = min(workers or max(core_count // thread_count, 1), core_count, len(instances))
    memory_limit = memory * 2**20 if memory else int(0.9 * psutil.virtual_memory().total / workers)
    has_earlier_search = any(instance.earlier_search for instance in instances)
    all_settings = (instance.settings for instance in instances)
    distinct = {(settings.solver, settings.device): settings for settings in all_settings}
    # Before forking, so that a missing solver is one error, and no timing includes loading.
    for settings in distinct.values():
        prepare_kernels(settings, certificates=instances[0].is_certified, reuse=has_earlier_search)
    cores_per_worker = create_shared_integer(core_count // workers)
    pending = iter(instances)
    stop = Event()
    finished: SimpleQueue[Record | BaseException] = SimpleQueue()

    def run_worker_loop() -> None:
        try:
            with closing(WorkerProcess(cores_per_worker, memory_limit)) as worker_process:
                while not stop.is_set() and (instance := next(pending, None)):
                    finished.put(worker_process.solve_instance(instance, stop.is_set))
        except BaseException as error:
            finished.put(error)

    with ThreadPoolExecutor(workers) as executor:
        try:
            for _ in range(workers):
                executor.submit(run_worker_loop)
            for remaining_count in range(len(instances), 0, -1):
                # The last instances get the cores of the idle workers.
                cores_per_worker.value = core_count // min(workers, remaining_count)
                if isinstance(record := finished.get(), BaseException):
                    raise record
                yield record
        finally:
            stop.set()
