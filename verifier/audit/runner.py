"""Runs an audit file: plans and checks every requirement, and writes the output directory."""

import hashlib
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from verifier.api.arithmetic import get_arithmetic
from verifier.api.warm_up import prepare_kernels
from verifier.audit.findings import Finding, RequirementStatus
from verifier.audit.kinds.base import AuditContext, Requirement, SearchPlan
from verifier.audit.output_directory import StagingDirectory, read_previous_evidence, stage_output
from verifier.audit.plot_data import PlotDataBuilder
from verifier.audit.prover import PreviousEvidence, Prover
from verifier.audit.query import AuditQuery
from verifier.audit.results import REPORT_FILE, AuditResult, RequirementResult
from verifier.audit.schema import Audit
from verifier.audit.sources import DirectoryLocator, NetworkLoader
from verifier.errors import InputError, check_timeout
from verifier.jobs.storage.store import get_versions
from verifier.settings import Settings
from verifier.validation import read_yaml

type PathLike = str | os.PathLike[str]
_PREMISE_TIME_FRACTION = 0.25  # of the time limit
_MAX_PLOTTED_NETWORKS = 3  # for each requirement: the networks that get a map or a refined tube


@dataclass(frozen=True)
class PlannedRequirement:
    name: str
    requirement: Requirement
    network: str
    premise: AuditQuery
    check: SearchPlan
    planning_seconds: float  # loading and parsing count against the timeout


def run_audit(
    audit: PathLike,
    out: PathLike,
    *,
    network: PathLike | None = None,
    networks: PathLike | None = None,
    reuse: PathLike | None = None,
    timeout: float | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[RequirementResult], None] = lambda _: None,
) -> AuditResult:
    """Check each requirement of an audit file, and write audit.json, report.html and evidence.

    `network` replaces the file's main network. `networks` is the base directory of the file's
    network paths, by default the file's directory. `reuse` is the output directory of a previous
    audit to start from. `timeout` is in seconds for each requirement. Invalid input raises
    InputError before any solving starts.
    """
    check_timeout(timeout)
    path = Path(audit)
    out = Path(out)
    audit_file = read_yaml(Audit, path)
    audit_data = path.read_bytes() if path.is_file() else b""  # a pipe can be read only once
    resolved_settings = Settings().with_changes({**audit_file.settings, **(settings or {})})
    previous = {} if reuse is None else read_previous_evidence(Path(reuse))
    locator = DirectoryLocator(path.parent if networks is None else Path(networks))
    loader = NetworkLoader(
        audit_file, locator, None if network is None else (str(network), Path(network))
    )
    tasks: list[PlannedRequirement] = []
    for requirement in audit_file.requirements:
        with add_error_context(path, requirement):
            tasks += _plan_requirement(requirement, audit_file, loader)
    metadata = {
        "title": audit_file.title or f"Audit of {path.stem}",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "sha256": {path.name: hashlib.sha256(audit_data).hexdigest(), **loader.digests},
        "settings": {
            k: v for k, v in vars(resolved_settings).items() if v != getattr(Settings(), k)
        },
        "platform": f"{platform.system()} {platform.machine()}",
        "versions": get_versions(),
    }
    with stage_output(out) as staging:
        loader.write_sources(staging.path / staging.sources, path.name, audit_data)
        prepare_kernels(certificates=True)
        entries = []
        for task in tasks:
            requirement_timeout = timeout or task.requirement.timeout or audit_file.timeout
            with add_error_context(path, task.requirement):
                entries.append(
                    _run_requirement(
                        task,
                        audit_file,
                        resolved_settings,
                        requirement_timeout,
                        staging,
                        previous.get(task.name),
                    )
                )
            progress(entries[-1])
        result = AuditResult(out, tuple(entries))
        staging.write_record({**metadata, "requirements": [entry.record() for entry in entries]})
        from verifier.audit.report import write_report  # matplotlib is slow to import

        write_report(staging.path / REPORT_FILE, result, audit_file, metadata)
    return result


@contextmanager
def add_error_context(path: Path, requirement: Requirement) -> Iterator[None]:
    """Prefix the message of an InputError with `path` and the name of `requirement`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: requirement '{requirement.name}': {error}") from error


def _plan_requirement(
    requirement: Requirement, audit_file: Audit, loader: NetworkLoader
) -> Iterator[PlannedRequirement]:
    plotted_networks: list[str] = []

    def get_plot_seconds(name: str) -> float:
        if name not in plotted_networks and len(plotted_networks) < _MAX_PLOTTED_NETWORKS:
            plotted_networks.append(name)
        return audit_file.picture_seconds if name in plotted_networks else 0.0

    start = monotonic()
    for title, name, controller in loader.load_controllers(requirement):
        context = AuditContext(
            controller, loader.load_network, PlotDataBuilder(partial(get_plot_seconds, name))
        )
        premise = requirement.build_premise(context)
        check = requirement.plan_search(context)
        yield PlannedRequirement(title, requirement, name, premise, check, monotonic() - start)
        start = monotonic()


def _run_requirement(
    task: PlannedRequirement,
    audit_file: Audit,
    settings: Settings,
    requirement_timeout: float,
    staging: StagingDirectory,
    previous: PreviousEvidence | None,
) -> RequirementResult:
    start = monotonic() - task.planning_seconds
    with staging.create_scratch_directory() as scratch_directory:
        prover = Prover(settings, start + requirement_timeout, scratch_directory, previous)
        finding = check_requirement(task.premise, task.check, prover)
        evidence = staging.store_evidence(task.name, finding.evidence)
    warnings = dict.fromkeys(w for result in finding.evidence.values() for w in result.warnings)
    finding = _add_warnings(finding, warnings)
    statement = task.requirement.format_sentence(audit_file)
    seconds = monotonic() - start
    return RequirementResult(
        task.name, task.requirement, task.network, statement, finding, seconds, evidence
    )


def _add_warnings(finding: Finding, warnings: Iterable[str]) -> Finding:
    notes = (f"{warning[0].upper()}{warning[1:]}." for warning in warnings)
    return replace(finding, notes=(*notes, *finding.notes))


def check_requirement(premise: AuditQuery, check: SearchPlan, prover: Prover) -> Finding:
    """Run `check`, unless `premise` is unsatisfiable: a vacuous requirement is undecided."""
    premise_result = prover.decide(
        premise, _PREMISE_TIME_FRACTION * prover.get_remaining_seconds(), part=None
    )
    if premise_result.is_proof:
        summary = "Vacuous: no state within the ranges meets its conditions, so it says nothing."
        finding = Finding(RequirementStatus.UNDECIDED, summary, is_vacuous=True)
        return _add_warnings(finding, prover.extension_warnings)
    finding = replace(check(prover), witness=premise_result.trace)
    finding = _add_warnings(finding, prover.extension_warnings)
    if finding.range or finding.map or finding.tube:
        network = premise.states[0].controller.model.network
        finding = replace(finding, bounds_arithmetic=get_arithmetic(network, prover.settings))
    if premise_result.trace or finding.status is not RequirementStatus.HOLDS:
        return finding
    reason = premise_result.reason
    summary = f"It may be vacuous: no state was found that meets its conditions ({reason})."
    return replace(finding, status=RequirementStatus.UNDECIDED, summary=summary)
