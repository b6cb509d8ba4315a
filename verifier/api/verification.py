"""Verifies one query within a hard time limit."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import TIMEOUT_MAX, Event
from typing import TYPE_CHECKING

from threadpoolctl import ThreadpoolController

from verifier.api.warm_up import prepare_device, prepare_kernels
from verifier.budget import Budget, DeadlineExceeded, count_usable_cores
from verifier.checker.certificate import read_certificate
from verifier.checker.fields import Rejected
from verifier.errors import InputError, check_timeout
from verifier.files import read_bytes, write_atomically
from verifier.packing import MAX_BYTES
from verifier.proof.recorder import ProofRecorder, Purpose
from verifier.proof.saved_search import EarlierSearch, pack_search, read_earlier_search
from verifier.result import Result, Verdict
from verifier.search.certification import Certifier
from verifier.search.context import SearchContext, create_context
from verifier.search.pipeline import decide_query
from verifier.settings import Settings
from verifier.spec.loading import PropertySource, get_property_file, load_property
from verifier.spec.query import Networks, Query, bind_query

if TYPE_CHECKING:
    from verifier.extensions.loading import Extension

_GRACE_SECONDS = 0.1  # the time after the deadline in which the search may still return
_MIN_SAVED_WORK = 0.2  # a shorter search is not saved for reuse
_get_thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class EvidenceOptions:
    """Selects the evidence that a search records, and the evidence that it starts from."""

    recording: Purpose = Purpose.NONE
    property_file: Path | None = None  # a certificate includes its digest
    earlier_search: Path | None = None  # a certificate or a saved search to start from
    earlier_point: tuple[float, ...] | None = None


def verify(
    network: Networks,
    query: PropertySource,
    timeout: float | None = None,
    settings: Settings | None = None,
    *,
    certificate: str | os.PathLike[str] | None = None,
    reuse: str | os.PathLike[str] | None = None,
) -> Result:
    """Prove the property or find a counterexample, in at most `timeout` seconds.

    `network` is a path, an `onnx.ModelProto` or a loaded model, or a mapping from the names that
    the query declares to those. Raises InputError if either cannot be used. With `certificate`,
    the proof or the counterexample is also written to that file. `reuse` names the certificate or
    the saved search of a similar query, such as this one before retraining, to start from.
    """
    recording = Purpose.CERTIFICATE if certificate else Purpose.NONE
    if certificate:
        require_certificate_path(Path(certificate))
    evidence = EvidenceOptions(recording, get_property_file(query), Path(reuse) if reuse else None)
    result = verify_query(
        lambda: bind_query(load_property(query), network), timeout, settings or Settings(), evidence
    )
    if not (certificate and result.proof):
        return result
    write_atomically(Path(certificate), result.proof)
    return replace(result, certificate=str(certificate), proof=None)


def require_certificate_path(path: Path) -> None:
    """Raise InputError unless `path` can be created, is empty or already is a certificate."""
    if not path.parent.is_dir():
        raise InputError(f"{path}: cannot be written: there is no such directory")
    try:
        if path.exists() and (data := read_bytes(path, MAX_BYTES)):
            read_certificate(data)
    except Rejected as error:
        raise InputError(f"{path}: exists and is not a certificate; name another file") from error


def verify_query(
    load_query: Callable[[], Query],
    timeout: float | None,
    settings: Settings,
    evidence: EvidenceOptions = EvidenceOptions(),
    count_free_cores: Callable[[], int] = count_usable_cores,
    grace_seconds: float = _GRACE_SECONDS,
) -> Result:
    """Verify the query that `load_query` returns. `timeout`, in seconds, includes that call.

    The search runs in another thread, so this returns at most `grace_seconds` after the timeout,
    even if a solver overruns it.
    """
    check_timeout(timeout)
    needs_certificate = evidence.recording is Purpose.CERTIFICATE
    prepare_kernels(settings, needs_certificate, reuse=evidence.earlier_search is not None)
    prepare_device(settings)
    extensions = _load_extensions(settings)
    start = time.monotonic()
    seconds = timeout or math.inf
    finished = Event()
    budget = Budget(
        deadline=start + seconds,
        cores=lambda: settings.limit_cores(count_free_cores()),
        cancel_events=(finished,),
        expected_work=seconds,
    )
    context = create_context(settings, budget, ProofRecorder(evidence.recording))
    context = replace(context, extensions=extensions)
    partial_results = [Result(Verdict.TIMED_OUT)]
    executor = ThreadPoolExecutor(1)
    future = executor.submit(_run_search, load_query, context, evidence, partial_results)
    executor.shutdown(wait=False)
    wait_seconds = seconds + grace_seconds
    try:
        with _get_thread_pools().limit(limits=1):
            wait([future], wait_seconds if wait_seconds < TIMEOUT_MAX else None)
    finally:
        finished.set()
    try:
        result = future.result() if future.done() else partial_results[-1]
    finally:
        del future  # with an InputError in it, it would form a cycle that holds the models
    return replace(result, seconds=time.monotonic() - start, stats=context.copy_stats())


def _load_extensions(settings: Settings) -> dict[str, Extension]:
    if not settings.extensions:
        return {}
    from verifier.extensions.loading import load_extensions

    import_module("verifier.search.extension_adapters")  # so that the timeout excludes the import
    return load_extensions(settings.extensions)


def _run_search(
    load_query: Callable[[], Query],
    context: SearchContext,
    evidence: EvidenceOptions,
    partial_results: list[Result],
) -> Result:
    """Append the verdict to `partial_results` before certification, which may time out."""
    try:
        with context.measure_stage("load"):
            query = load_query()
            context = replace(context, earlier=_load_earlier_search(evidence))
        result = decide_query(query, context)
        is_decided = result.verdict in (Verdict.SAT, Verdict.UNSAT)
        if evidence.recording is Purpose.CERTIFICATE and is_decided:
            partial_results.append(result.without_certificate("the time ran out"))
            return Certifier(query, evidence.property_file).certify_result(result, context)
        is_worth_saving = result.verdict is Verdict.UNSAT and context.budget.work > _MIN_SAVED_WORK
        may_save = evidence.recording is Purpose.SAVED_SEARCH and not result.unchecked_extensions
        if may_save and is_worth_saving:
            return replace(result, proof=pack_search(context.recorder))
        return result
    except DeadlineExceeded:
        return Result(Verdict.TIMED_OUT)
    except InputError:
        raise
    except Exception as failure:
        return Result(Verdict.ERROR, reason=f"{type(failure).__name__}: {failure}")
    finally:
        context.budget.thread_pool.shutdown(wait=False)
        context.recorder.clear()


def _load_earlier_search(evidence: EvidenceOptions) -> EarlierSearch:
    path = evidence.earlier_search
    earlier = read_earlier_search(path) if path else EarlierSearch()
    return earlier._replace(counterexample=evidence.earlier_point or earlier.counterexample)
