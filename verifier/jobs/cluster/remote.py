"""The tasks that a Dask worker runs. Each of its threads has a worker process and a file cache."""

import multiprocessing
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from threading import local

from distributed import Status, Worker, get_worker

from verifier.api.warm_up import prepare_kernels
from verifier.jobs.cluster.file_transfer import FileBundle, FileCache
from verifier.jobs.extensions import write_extension_files
from verifier.jobs.instances import Instance
from verifier.jobs.local.worker_process import WorkerProcess, create_shared_integer
from verifier.jobs.records import Record
from verifier.version import __version__

_CLOSING_STATUSES = Status.closing, Status.closed
_UNLIMITED_BYTES = 2**62
_thread_state = local()


def prepare_worker(version: str, certificates: bool = False) -> None:
    """Check that this worker has the client's `version`, and load the kernels."""
    if version != __version__:
        raise RuntimeError(f"it has version {__version__}, and the run has {version}")
    prepare_kernels(certificates=certificates)


def solve_instance(
    version: str, instance: Instance, bundles: Mapping[str, FileBundle], memory: int | None
) -> Record | None:
    """Return the record of `instance`, or None if `bundles` must be resent with their contents.

    `memory` is the limit in MiB. By default it is this thread's share of the Dask worker's limit.
    """
    prepare_worker(version, instance.is_certified)  # Dask may select a worker that has just joined
    worker = get_worker()
    is_cancelled = _build_cancellation_check(worker)
    local_instance = _get_file_cache(worker).unpack_files(instance, bundles)
    if local_instance is None:
        return None
    if instance.extension_sources:
        local_instance = _provide_extensions(local_instance, worker)
    memory_limit = memory * 2**20 if memory else _compute_thread_memory_limit(worker)
    record = _get_worker_process(memory_limit).solve_instance(local_instance, is_cancelled)
    if record["reason"]:
        for name in bundles:
            local_path = str(local_instance.get_path(name))
            record["reason"] = record["reason"].replace(local_path, str(instance.get_path(name)))
    return record | {"worker": str(worker.name)}


def _build_cancellation_check(worker: Worker) -> Callable[[], bool]:
    """Return a function that tells whether the current task is cancelled or `worker` is closing.

    A task is cancelled when its client releases it or dies. Dask has no public interface that
    tells a running task so, and this reads the worker's state machine.
    """
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled" or worker.status in _CLOSING_STATUSES


def _compute_thread_memory_limit(worker: Worker) -> int:
    """Divide the memory limit of `worker`, in bytes, by its thread count."""
    identity = worker.identity()
    return int((identity["memory_limit"] or _UNLIMITED_BYTES) // identity["nthreads"])


def _get_file_cache(worker: Worker) -> FileCache:
    file_cache: FileCache | None = getattr(_thread_state, "file_cache", None)
    if file_cache is None:
        directory = tempfile.mkdtemp(prefix="vesper-", dir=worker.local_directory)
        file_cache = _thread_state.file_cache = FileCache(Path(directory))
    return file_cache


def _provide_extensions(instance: Instance, worker: Worker) -> Instance:
    """Write the extension files of `instance` to a directory of this thread, and refer to it.

    If their source differs from the previous instance's, the worker process is restarted, because
    it may have imported another version of the same modules.
    """
    digests = {source.files_digest for source in instance.extension_sources.values()}
    directory: Path | None = getattr(_thread_state, "extension_directory", None)
    if directory and digests == _thread_state.extension_digests:
        return replace(instance, extension_directory=directory)
    if process := getattr(_thread_state, "worker_process", None):
        process.close()
    if directory:
        shutil.rmtree(directory, ignore_errors=True)
    directory = Path(tempfile.mkdtemp(prefix="vesper-extensions-", dir=worker.local_directory))
    instance = write_extension_files(instance, directory)
    _thread_state.extension_directory = directory
    _thread_state.extension_digests = digests
    return instance


def _get_worker_process(memory_limit: int) -> WorkerProcess:
    """Return this thread's worker process. It is replaced if its `memory_limit` differs."""
    # A daemon process may have no children, as they could be orphaned. These exit with the parent.
    multiprocessing.current_process().daemon = False
    process: WorkerProcess | None = getattr(_thread_state, "worker_process", None)
    if process and process.memory_limit == memory_limit:
        return process
    if process:
        process.close()
    process = _thread_state.worker_process = WorkerProcess(create_shared_integer(1), memory_limit)
    return process
