"""The results of an audit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verifier.audit.findings import Finding, RequirementStatus
from verifier.audit.kinds.base import Requirement

AUDIT_FORMAT = 1
RECORD_FILE = "audit.json"
REPORT_FILE = "report.html"
EVIDENCE_DIRECTORY = "evidence"


@dataclass(frozen=True)
class RequirementResult:
    """One requirement on one network."""

    name: str  # with the network's, if the requirement has several
    requirement: Requirement
    network: str
    statement: str
    finding: Finding
    seconds: float
    evidence: Mapping[str, str]  # for each part of the claim, its directory, relative to the output

    @property
    def status(self) -> RequirementStatus:
        return self.finding.status

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.requirement.key,
            "network": self.network,
            "statement": self.statement,
            **self.finding.record(),
            "evidence": list(self.evidence.values()),
            "parts": list(self.evidence),
            "seconds": round(self.seconds, 3),
        }


@dataclass(frozen=True)
class AuditResult:
    folder: Path
    requirements: tuple[RequirementResult, ...]

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE

    @property
    def status(self) -> RequirementStatus:
        """The most severe status among the requirements."""
        statuses = {entry.status for entry in self.requirements}
        for status in (RequirementStatus.VIOLATED, RequirementStatus.UNDECIDED):
            if status in statuses:
                return status
        return RequirementStatus.HOLDS

    def summary(self) -> str:
        counts = Counter(entry.finding.verdict for entry in self.requirements)
        holds_count = counts.pop("holds", 0)
        total = len(self.requirements)
        noun = "requirement" if total == 1 else "requirements"
        verb = "holds" if holds_count == 1 else "hold"
        clauses = [f"{holds_count} of {total} {noun} {verb}"]
        for verdict, count in counts.most_common():
            clauses.append(f"{count} {'is' if count == 1 else 'are'} {verdict}")
        return "; ".join(clauses) + "."

    def __getitem__(self, name: str) -> Finding:
        return {entry.name: entry.finding for entry in self.requirements}[name]
