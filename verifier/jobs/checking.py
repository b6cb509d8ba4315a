"""Checks that the evidence in a run's output directory proves every instance of its job."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from verifier.checker.batch import CheckTask, NamedCheck, require_claim, run_checks
from verifier.checker.certificate import Check, check_certificate, check_counterexample
from verifier.errors import InputError
from verifier.files import read_bytes
from verifier.jobs.fingerprints import Fingerprints, flatten_digests
from verifier.jobs.instances import Instance, list_instances, read_job
from verifier.jobs.records import Record, format_network_name
from verifier.jobs.schema import Job
from verifier.jobs.storage import store
from verifier.jobs.storage.matching import match_records
from verifier.network.model import load_model
from verifier.packing import MAX_BYTES
from verifier.spec.query import bind_query
from verifier.spec.vacuity import is_vacuous

_REAL_ARITHMETIC_VERSION = (
    "0.1.0"  # the version in which `arithmetic: auto` is a proof over the reals
)


def check_run(directory: Path, job: Path | None) -> list[NamedCheck]:
    """Check the run in `directory` against `job`, by default the job file that it recorded.

    Returns one check per instance, and a failed check per line that matches no instance.
    """
    runs = store.read_runs(directory)
    if not runs and not job:
        raise InputError(
            f"{directory / store.RUNS}: is missing or damaged; specify the job file with --job"
        )
    run = runs[-1] if runs else {}
    job = job or store.get_job_path(directory, run)
    lines = list(store.read_lines(directory))
    if any("variant" in record for record in lines):
        raise InputError(f"{directory}: contains a comparison, which stores no certificates")
    definition = read_job(Job, job)
    overrides = run.get("settings", {})
    instances = list_instances(definition, job, run.get("timeout"), overrides)
    declared = list_instances(definition, job, None, {}) if "arithmetic" in overrides else instances
    candidates, extra = match_records(instances, filter(None, lines))

    checker = RecordChecker(directory)
    tasks: list[CheckTask] = []
    for instance, declared_instance, records in zip(instances, declared, candidates, strict=True):
        allows_real = _allows_real(instance, declared_instance, store.get_version(run))
        name = f"{format_network_name(instance.network)} {instance.property}"
        tasks.append((name, partial(_check_instance, checker, instance, records, allows_real)))
    tasks.sort(key=lambda task: task[0])  # by network, so that each is loaded once
    checks = run_checks(tasks)
    for record in extra:
        name = f"{format_network_name(record['network'])} {record['property']}"
        checks.append(
            NamedCheck(name, _build_rejection("the record belongs to no instance of the job"))
        )
    for line_number, record in enumerate(lines, 1):
        if not record:
            checks.append(
                NamedCheck(
                    f"{store.RESULTS}:{line_number}", _build_rejection("the line is not a record")
                )
            )
    return checks


def _allows_real(instance: Instance, declared: Instance, version: str | None) -> bool:
    """Return whether a proof over the reals suffices in a run made by `version`.

    `declared` is `instance` without command-line settings, which cannot weaken an `arithmetic`
    that the job file states.
    """
    if version == _REAL_ARITHMETIC_VERSION:
        return declared.settings.arithmetic != "float32"
    is_real = instance.settings.arithmetic == "real"
    return is_real and declared.explicit_settings.get("arithmetic", "real") == "real"


def _check_instance(
    checker: RecordChecker, instance: Instance, records: Sequence[Record], allows_real: bool
) -> Check:
    """Return the first valid check among the candidate `records`, or else the last rejection."""
    check = _build_rejection("it has no record; run the job again")
    allows_vacuous = instance.expected != "unsat"
    for record in records:
        check = checker.check_record(instance, record, allows_real, allows_vacuous)
        if check.stands and instance.expected not in (None, check.verdict):
            check = _build_rejection(
                f"the job expects {instance.expected}, and it is {check.verdict}"
            )
        if check.stands:
            break
    return check


def _build_rejection(reason: str) -> Check:
    return Check(False, reason=reason)


class RecordChecker:
    """Checks records against the current files. Caches models and their digests."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._load_model = lru_cache(4)(load_model)
        self._fingerprints = Fingerprints()

    def check_record(
        self, instance: Instance, record: Record, allows_real: bool, allows_vacuous: bool
    ) -> Check:
        """Check that the evidence of `record` establishes its verdict for all of `instance`.

        `allows_real` accepts a proof over the reals, and `allows_vacuous` a vacuous query.
        """
        verdict = record["verdict"]
        if verdict not in ("sat", "unsat"):
            cause = f": {record['reason']}" if record["reason"] else ""
            return _build_rejection(f"it is undecided ({verdict}{cause})")
        if changed := self._find_changed_files(instance, record):
            return _build_rejection(f"changed since the run: {', '.join(changed)}")
        if verdict == "unsat" and (part := record.get("part") or record["settings"]["part"]):
            return _build_rejection(f"only part {part} of the query was decided")
        if verdict == "unsat" and not record["certificate"]:
            return _build_rejection("it has no certificate; run the job with --certificates")
        paths = {role: instance.get_path(name) for role, name in instance.get_networks().items()}
        models = {role: self._load_model(path) for role, path in paths.items()}
        query = bind_query(instance.load_property(), models)
        if verdict == "sat":
            return check_counterexample(query, record["counterexample"]["inputs"])
        if not allows_vacuous and is_vacuous(query.unsafe):
            return _build_rejection("the query is vacuous: it holds whatever the network computes")
        data = read_bytes(self._directory / record["certificate"], MAX_BYTES)
        certificate_check = check_certificate(data, query, instance.get_property_path())
        if certificate_check.stands and certificate_check.arithmetic == "real" and not allows_real:
            return _build_rejection(
                "the proof is over the reals, and the job asks for floating point"
            )
        return require_claim(certificate_check, "unsat", record["arithmetic"])

    def _find_changed_files(self, instance: Instance, record: Record) -> list[str]:
        """List the files whose digest differs from the one in `record`.

        A record of 0.1.0 has no digest of a YAML property or of its points file.
        """
        recorded = {**instance.property_digests, **record["sha256"]}
        current = {
            **flatten_digests(self._fingerprints.hash_instance(instance)),
            **instance.property_digests,
        }
        return [name for name, digest in current.items() if recorded.get(name) != digest]
