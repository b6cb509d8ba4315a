"""Imports the verdicts of another version's run, where their evidence re-checks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from verifier.checker.batch import run_checks
from verifier.jobs.checking import RecordChecker
from verifier.jobs.fingerprints import hash_regular_file
from verifier.jobs.instances import Instance
from verifier.jobs.records import Record
from verifier.jobs.storage import store
from verifier.jobs.storage.matching import match_records


def import_records(directory: Path, instances: Sequence[Instance], version: str) -> None:
    """Append a copy of each record that re-checks, under its instance's current key.

    A `sat` must replay, and an `unsat` needs a certificate in the instance's arithmetic. Resuming
    then moves the originals, which `version` wrote, to superseded.jsonl.
    """
    records = list(store.read_records(directory))
    keys = {record.get("key") for record in records}
    candidates, _ = match_records(instances, records)
    pairs = [
        (instance, record)
        for instance, matches in zip(instances, candidates, strict=True)
        if instance.compute_key() not in keys
        for record in matches[:1]
        if not record.get("warnings")  # warnings may not apply in this version
    ]
    # A vacuous query is run again, so that its record has the `vacuous` flag.
    check_record = partial(RecordChecker(directory).check_record, allows_vacuous=False)
    tasks = [
        (
            instance.property,
            partial(check_record, instance, record, instance.settings.arithmetic == "real"),
        )
        for instance, record in pairs
    ]
    imported = [
        _convert_record(directory, instance, record, version)
        for (instance, record), (_, check) in zip(pairs, run_checks(tasks), strict=True)
        if check.stands
    ]
    list(store.append_records(directory / store.RESULTS, imported))


def _convert_record(directory: Path, instance: Instance, record: Record, version: str) -> Record:
    converted = {"vacuous": False, "part": None, "imported_from": version} | record
    converted["key"] = instance.compute_key()
    converted["sha256"] = {**record["sha256"], **instance.property_digests}
    if record["certificate"]:
        converted["certificate_sha256"] = hash_regular_file(directory / record["certificate"])
    return converted
