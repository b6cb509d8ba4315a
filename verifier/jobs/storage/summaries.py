"""Writes the results of a run as CSV and as JUnit XML."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from verifier.jobs.records import Record, format_network_name, format_unchecked_extensions
from verifier.report.tables import write_table

# For each summary, a regular expression that its contents match in every version.
SIGNATURES = {
    "results.csv": rb"\A\xef\xbb\xbfnetwork,property,verdict,expected,seconds,decided_by,reason"
    rb"(,arithmetic,vacuous,part,source)?(,unchecked_extensions)?\r?\n",
    "junit.xml": rb'\A<\?xml [^>]*>\s*<testsuite name="vesper"',
}
_INVALID_XML_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True, slots=True)
class InstanceOutcome:
    """The summary of one record. The fields are the columns of results.csv."""

    network: str
    property: str
    verdict: str
    expected: str | None
    seconds: float
    decided_by: str | None
    reason: str | None
    arithmetic: str | None = None  # the arithmetic that an `unsat` covers
    vacuous: bool = False
    part: str | None = None  # "[index, count]", if an `unsat` covers only that part
    source: str | None = None
    unchecked_extensions: str | None = None  # the cuts and bounds that an `unsat` depends on

    @staticmethod
    def from_record(record: Record) -> InstanceOutcome:
        return InstanceOutcome(
            format_network_name(record["network"]),
            record["property"],
            record["verdict"],
            record["expected"],
            record["seconds"],
            record["decided_by"],
            record["reason"] or "; ".join(record["warnings"]) or None,
            record["arithmetic"],
            record["vacuous"],
            str(list(part)) if (part := record.get("part")) else None,
            record.get("source"),
            format_unchecked_extensions(record),
        )

    def is_failure(self) -> bool:
        return self.verdict == "error" or self.is_unexpected()

    def is_unexpected(self) -> bool:
        """A vacuous `unsat` does not depend on the network, so it meets no expectation."""
        return self.expected is not None and (self.expected != self.verdict or self.vacuous)

    def describe_verdict(self) -> str:
        """Return the verdict, with the arithmetic and the scope of an `unsat`."""
        if self.verdict != "unsat":
            return self.verdict
        scope = f", for part {self.part} only" if self.part else ""
        qualifier = "vacuous " if self.vacuous else ""
        assumption = f", assuming {self.unchecked_extensions}" if self.unchecked_extensions else ""
        return f"{qualifier}unsat in {self.arithmetic} arithmetic{scope}{assumption}"


def write_csv(path: Path, outcomes: Sequence[InstanceOutcome]) -> None:
    names = InstanceOutcome.__slots__
    write_table(path, names, ([getattr(outcome, name) for name in names] for outcome in outcomes))


def write_junit(path: Path, outcomes: Sequence[InstanceOutcome]) -> None:
    suite = ElementTree.Element("testsuite", name="vesper", tests=str(len(outcomes)))
    for outcome, (classname, name) in zip(outcomes, _name_test_cases(outcomes), strict=True):
        case = ElementTree.SubElement(
            suite, "testcase", classname=classname, name=name, time=f"{outcome.seconds:.3f}"
        )
        if outcome.verdict == "error":
            ElementTree.SubElement(
                case, "error", message=_INVALID_XML_CHARACTER.sub("?", outcome.reason or "")
            )
        elif outcome.is_failure():
            message = f"expected {outcome.expected}, got {outcome.describe_verdict()}"
            ElementTree.SubElement(case, "failure", message=message)
        elif outcome.verdict not in ("sat", "unsat"):
            ElementTree.SubElement(case, "skipped", message=outcome.verdict)
        if outcome.verdict == "unsat":
            ElementTree.SubElement(case, "system-out").text = outcome.describe_verdict()
    for attribute, tag in (("errors", "error"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)


def _name_test_cases(outcomes: Sequence[InstanceOutcome]) -> list[tuple[str, str]]:
    """Return a distinct (classname, name) per outcome. Duplicates get a source and a number."""
    counts = Counter((outcome.network, outcome.property) for outcome in outcomes)
    names: dict[tuple[str, str], None] = {}
    numbers: Counter[tuple[str, str]] = Counter()
    for outcome in outcomes:
        is_duplicate = counts[outcome.network, outcome.property] > 1
        label = (
            f"{outcome.property} ({outcome.source})"
            if is_duplicate and outcome.source
            else outcome.property
        )
        name = base = (
            _INVALID_XML_CHARACTER.sub("?", outcome.network),
            _INVALID_XML_CHARACTER.sub("?", label),
        )
        while name in names:
            numbers[base] += 1
            name = base[0], f"{base[1]} ({numbers[base] + 1})"
        names[name] = None
    return list(names)
