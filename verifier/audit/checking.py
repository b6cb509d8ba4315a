"""Checks that the evidence in an audit's output directory proves the results in audit.json.

Each requirement is planned again from the audit file and the networks. The stored evidence decides
its queries, and the resulting finding must equal the recorded one. No search is imported.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from verifier.audit.findings import Claim, Finding, RequirementStatus
from verifier.audit.kinds.base import AuditContext, Requirement
from verifier.audit.originals import load_originals
from verifier.audit.records import StoredAudit, StoredEntry, read_record
from verifier.audit.results import RECORD_FILE
from verifier.audit.stored_evidence import StoredEvidence, check_files
from verifier.checker.batch import CheckTask, require_claim, run_checks
from verifier.checker.certificate import Check
from verifier.checker.fields import Rejected, require
from verifier.errors import InputError

# Replayed values differ between processors by their rounding. Proved limits are compared exactly.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5
_SUMMARY_TOLERANCE = 1e-3  # a summary gives a replayed value to four digits
_REPLAYED_KEYS = "counterexample", "attained", "extremes", "unsafe_radius"
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def check_audit(directory: Path, job: Path | None = None) -> list[tuple[str, Check]]:
    """Return one named check for each requirement on each network.

    `job` is the original audit file, which replaces the copy in `directory`.
    """
    record = read_record(directory)
    try:
        tasks = _list_tasks(directory, record, job)
    except (Rejected, InputError) as error:
        tasks = [(RECORD_FILE, _build_rejection(str(error))), *_list_file_tasks(directory, record)]
    return list(run_checks(tasks))


def _list_tasks(directory: Path, record: StoredAudit, job: Path | None) -> list[CheckTask]:
    file, networks = load_originals(directory, record, job)
    entries = {entry.name: entry for entry in record.requirements}
    tasks: list[CheckTask] = []
    expected_names = []
    for requirement in file.requirements:
        for name, network, controller in networks.load_controllers(requirement):
            expected_names.append(name)
            context = AuditContext(controller, networks.load_network)
            for other in requirement.list_other_networks():
                networks.load_network(
                    other
                )  # here, so that the checks' threads only read `networks`
            if entry := entries.get(name):
                check = partial(
                    _check_entry, directory, record, entry, requirement, context, network
                )
                title = name + _format_uncertified_keys(entry, record)
                tasks.append((title, partial(_catch_rejection, check)))
            else:
                reason = f"it is in the audit file, but missing from {RECORD_FILE}"
                tasks.append((name, _build_rejection(reason)))
    surplus = Counter(entry.name for entry in record.requirements) - Counter(expected_names)
    tasks += [
        (name, _build_rejection("it is repeated, or is not in the audit file")) for name in surplus
    ]
    recorded_digests = dict(list(record.sha256.items())[1:])
    for name in sorted(recorded_digests.keys() | networks.digests.keys()):
        # Version 0.1 recorded a file that has two names under only one of them.
        is_unrecorded_alias = name not in recorded_digests and not record.sources
        if recorded_digests.get(name) != networks.digests.get(name) and not is_unrecorded_alias:
            tasks.append((name, _build_rejection(f"its SHA-256 is not the one in {RECORD_FILE}")))
    if file.title not in (None, "", record.title):
        tasks.append((RECORD_FILE, _build_rejection("its 'title' is not that of the audit file")))
    return tasks


def _list_file_tasks(directory: Path, record: StoredAudit) -> list[CheckTask]:
    """List the checks that need neither the audit file nor the networks."""
    return [
        (f"{entry.name} ({path}, on its own)", partial(check_files, directory / path))
        for entry in record.requirements
        if entry.status != RequirementStatus.UNDECIDED
        for path in entry.evidence_directories.values()
    ]


def _check_entry(
    directory: Path,
    record: StoredAudit,
    entry: StoredEntry,
    requirement: Requirement,
    context: AuditContext,
    network: str,
) -> Check:
    stored = entry.model_dump(exclude_unset=True)
    statement = requirement.format_sentence(context.controller.system)
    for key, expected in (
        ("kind", requirement.key),
        ("network", network),
        ("statement", statement),
    ):
        require(stored.get(key) == expected, f"its '{key}' should be: {expected}")
    require(entry.status != RequirementStatus.UNDECIDED, f"it is undecided. {entry.summary}")
    directories = {part: directory / path for part, path in entry.evidence_directories.items()}
    require(len(directories) == len(entry.evidence), "its 'evidence' does not match its 'parts'")
    extremes = tuple(np.array(trace.point) for trace in entry.extremes)
    is_certified = _has_radius_certificate(entry, record)
    claim = Claim(entry.summary, entry.range, entry.radius, extremes, is_certified)
    finding = requirement.plan_recheck(context, claim)(StoredEvidence(directories))
    used = {part: result.directory for part, result in finding.evidence.items() if result.directory}
    require(
        finding.status is not RequirementStatus.UNDECIDED and used == directories,
        "its evidence is incomplete, or is not about the model and the query that it needs",
    )
    _compare_finding(finding, stored)
    is_real = record.settings.get("arithmetic") == "real"
    if record.sources:  # version 0.1 recorded no witness, and fell back to the real numbers
        require(is_real or entry.arithmetic != "real", "its settings ask for floating point")
        premise = requirement.build_premise(context)
        is_witnessed = premise.replay(np.array(entry.witness or [])) is not None
        require(
            is_witnessed or finding.status is RequirementStatus.VIOLATED,
            "its 'witness' does not replay",
        )
    if finding.arithmetic:
        proof = require_claim(Check(True, "unsat", finding.arithmetic), "unsat", entry.arithmetic)
        if not proof.stands or finding.status is RequirementStatus.HOLDS:
            return proof
    return Check(True, "sat")


def _compare_finding(finding: Finding, stored: dict[str, Any]) -> None:
    expected, stored = json.loads(json.dumps([finding.record(), stored]))
    for key in ("status", "vacuous", "range", "radius"):
        require(stored.get(key) == expected.get(key), f"its '{key}' should be {expected.get(key)}")
    for key in _REPLAYED_KEYS:
        require(_is_close(stored.get(key), expected.get(key)), f"its '{key}' does not replay")
    tolerance = _SUMMARY_TOLERANCE if finding.status is RequirementStatus.VIOLATED else 0.0
    summaries = _split_numbers(stored["summary"]), _split_numbers(finding.summary)
    require(_is_close(*summaries, tolerance, 0.0), f"its 'summary' should be: {finding.summary}")


def _is_close(
    a: Any, b: Any, relative: float = _RELATIVE_TOLERANCE, absolute: float = _ABSOLUTE_TOLERANCE
) -> bool:
    """Whether two JSON values are equal, with their numbers compared within the tolerances."""
    match a, b:
        case int() | float(), int() | float():
            return math.isclose(a, b, rel_tol=relative, abs_tol=absolute)
        case dict(), dict():
            return a.keys() == b.keys() and all(
                _is_close(a[k], b[k], relative, absolute) for k in a
            )
        case list(), list() if len(a) == len(b):
            return all(_is_close(*pair, relative, absolute) for pair in zip(a, b, strict=True))
    return bool(a == b)


def _split_numbers(text: str) -> list[str | float]:
    return [float(token) if index % 2 else token for index, token in enumerate(_NUMBER.split(text))]


def _has_radius_certificate(entry: StoredEntry, record: StoredAudit) -> bool:
    return (
        bool(record.sources) or entry.status != RequirementStatus.VIOLATED or entry.radius is None
    )


def _format_uncertified_keys(entry: StoredEntry, record: StoredAudit) -> str:
    """A suffix for the name of a check, with the keys that no certificate covers."""
    keys: list[str] = [key for key in ("tube", "volume") if key in (entry.model_extra or {})]
    if not _has_radius_certificate(entry, record):
        keys.append("radius")
    return f" (not checked: {', '.join(keys)})" if keys else ""


def _build_rejection(reason: str) -> Callable[[], Check]:
    return partial(Check, False, reason=reason)


def _catch_rejection(check: Callable[[], Check]) -> Check:
    try:
        return check()
    except Rejected as error:
        return Check(False, reason=str(error))
