"""Solves one instance at a time inside a worker process."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import monotonic

from cachetools import LRUCache

from verifier.api.verification import EvidenceOptions, verify_query
from verifier.errors import InputError
from verifier.jobs.extensions import require_client_extensions
from verifier.jobs.fingerprints import Digests, Fingerprints, InstanceDigests, flatten_digests
from verifier.jobs.instances import Instance
from verifier.jobs.local.external_verifier import run_external_verifier
from verifier.jobs.records import Record, build_record
from verifier.network.model import Model, load_model
from verifier.proof.recorder import Purpose
from verifier.result import Result, Verdict
from verifier.spec.query import Query, bind_query

_MAX_CACHED_WEIGHTS = 5_000_000


class Worker:
    """Solves instances, and caches recent models until their files change."""

    def __init__(self, count_free_cores: Callable[[], int]) -> None:
        self._count_free_cores = count_free_cores
        self._fingerprints = Fingerprints()
        # No maxsize: `_get_model` evicts before it loads, and keeps a model of any size.
        self._models: LRUCache[Path, tuple[Model, Digests]] = LRUCache(
            math.inf, getsizeof=lambda entry: _estimate_model_size(entry[0])
        )

    def solve_instance(self, instance: Instance) -> Record:
        """Return the record of `instance`. Its `proof` field has the bytes of any evidence."""
        start = monotonic()
        file_digests = self._fingerprints.hash_instance(instance)
        try:
            if instance.command:
                record = build_record(
                    instance,
                    _solve_externally(instance, file_digests),
                    flatten_digests(file_digests),
                )
                return record | {"arithmetic": None}  # unknown for an external verifier
            if instance.extension_directory:
                require_client_extensions(instance)
            # With an infinite grace period, a search that overruns is killed with its process,
            # and does not compete with the next instance for cores.
            result = verify_query(
                lambda: self._load_query(instance, file_digests),
                instance.timeout,
                instance.settings,
                _build_evidence_options(instance),
                self._count_free_cores,
                math.inf,
            )
        except InputError as error:
            result = Result(Verdict.ERROR, reason=str(error))
        record = build_record(
            instance, replace(result, seconds=monotonic() - start), flatten_digests(file_digests)
        )
        if result.proof and not result.counterexample:
            record["proof"] = result.proof
        return record

    def _load_query(self, instance: Instance, file_digests: InstanceDigests) -> Query:
        query_property = instance.load_property()
        models = {
            role: self._get_model(instance.get_path(name), file_digests[name])
            for role, name in instance.get_networks().items()
        }
        return bind_query(query_property, models)

    def _get_model(self, path: Path, digests: Digests) -> Model:
        """Return the model at `path`, from the cache if its files still have `digests`."""
        if path in self._models and self._models[path][1] != digests:
            del self._models[path]
        if path not in self._models:
            while self._models.currsize > _MAX_CACHED_WEIGHTS:
                self._models.popitem()
            self._models[path] = load_model(path), digests
        return self._models[path][0]


def _build_evidence_options(instance: Instance) -> EvidenceOptions:
    recording = Purpose.SAVED_SEARCH if instance.saves_search else Purpose.NONE
    # On a cluster, the earlier run's directory may be inaccessible to this worker.
    earlier = instance.earlier_search
    return EvidenceOptions(
        Purpose.CERTIFICATE if instance.is_certified else recording,
        instance.get_property_path(),
        earlier if earlier and earlier.is_file() else None,
        instance.earlier_point,
    )


def _estimate_model_size(model: Model) -> int:
    """Estimate the memory use of `model`, as an equivalent number of weights."""
    return (
        max(model.stored_bytes // 4, int(model.network.weights.nnz))
        + 100 * model.network.size
        + 20_000
    )


def _solve_externally(instance: Instance, file_digests: InstanceDigests) -> Result:
    if instance.yaml_property or not isinstance(instance.network, str):
        raise InputError(
            f"{instance.property}: an external verifier accepts only one network and a VNN-LIB file"
        )
    return run_external_verifier(
        str(instance.command),
        instance.get_path(instance.network),
        instance.get_path(instance.property),
        instance.timeout,
        seed=instance.settings.seed,
        side_files=list(file_digests[instance.network])[1:],
        cwd=instance.job_directory if instance.local_copies is None else None,
    )
