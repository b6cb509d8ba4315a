"""The result of a verification, and its JSON record."""

import math
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

RESULT_FORMAT = 1


class Verdict(StrEnum):
    SAT = "sat"  # a counterexample exists
    UNSAT = "unsat"  # the property holds
    UNKNOWN = "unknown"
    TIMED_OUT = "timed-out"
    ERROR = "error"


@dataclass(frozen=True)
class Assignment:
    """The values of one tensor that the query declares, row-major."""

    name: str
    element_type: str
    shape: tuple[int, ...]
    values: tuple[float, ...]


@dataclass(frozen=True)
class Counterexample:
    inputs: tuple[float, ...]
    outputs: tuple[float, ...]  # as computed by onnxruntime
    assignments: tuple[Assignment, ...] = field(default=(), repr=False)


@dataclass
class Stats:
    """The counters of one search. docs/usage.md lists them."""

    unstable_relus: int = 0
    dependencies: int = 0
    local_dependencies: int = 0
    dependency_cuts: int = 0
    dependency_propagations: int = 0
    dependency_branchings: int = 0
    ideal_cuts: int = 0
    milp_nodes: int = 0
    boxes: int = 0
    phase_splits: int = 0
    hull_cuts: int = 0
    solver_cuts: int = 0
    learned_clauses: int = 0
    backjumps: int = 0
    repairs: int = 0
    pattern_moves: int = 0
    refinements: int = 0
    abstract_neurons: int = 0
    reused_leaves: int = 0
    extension_branchings: int = 0  # leaves for which an extension selected the ReLU
    extension_cuts: int = 0
    extension_bounds: int = 0  # lower and upper bounds that an extension tightened
    root_gap: float | None = None  # the negated lower bound on the margin, at the root
    seconds: dict[str, float] = field(default_factory=dict)  # by stage


@dataclass(frozen=True)
class Result:
    """The verdict on one query, with its evidence and its qualifications."""

    verdict: Verdict
    seconds: float = 0.0
    decided_by: str | None = None
    counterexample: Counterexample | None = None
    reason: str | None = None
    warnings: tuple[str, ...] = ()
    stats: Stats = field(default_factory=Stats)
    arithmetic: str | None = None  # what an `unsat` covers: real, or a floating-point type
    vacuous: bool = False  # whether an `unsat` holds regardless of the network
    part: tuple[int, int] | None = None  # (index, count), if the verdict is for that part only
    certificate: str | None = None  # the path that it was written to
    proof: bytes | None = field(default=None, repr=False)  # an unwritten certificate or search
    # The cuts and bounds, as `setting=name`, that an `unsat` depends on and no checker confirmed.
    unchecked_extensions: tuple[str, ...] = ()

    def without_certificate(self, cause: str) -> Result:
        """Return the result with a warning that `cause` prevented a certificate."""
        return replace(self, warnings=(*self.warnings, f"no certificate was made: {cause}"))

    def with_unchecked_extensions(self, labels: tuple[str, ...]) -> Result:
        """Return the result with `labels` as its `unchecked_extensions`, and a warning for each."""
        outdated = set(map(_format_extension_warning, self.unchecked_extensions))
        warnings = [warning for warning in self.warnings if warning not in outdated]
        warnings += map(_format_extension_warning, labels)
        return replace(self, unchecked_extensions=labels, warnings=tuple(warnings))

    def summary(self) -> str:
        """Describe the verdict and its assumptions in complete sentences."""
        if not self.unchecked_extensions:
            return self._describe_verdict()
        labels = " and ".join(self.unchecked_extensions)
        return f"{self._describe_verdict()} This assumes the soundness of {labels}."

    def _describe_verdict(self) -> str:
        match self.verdict:
            case Verdict.SAT:
                return "The property is violated: the counterexample replays in onnxruntime."
            case Verdict.UNSAT if self.part:
                index, count = self.part
                return (
                    f"Part {index} of {count} has no counterexample, in {self.arithmetic} "
                    "arithmetic. The other parts were not searched."
                )
            case Verdict.UNSAT:
                return (
                    "The property holds: no counterexample exists, "
                    f"in {self.arithmetic} arithmetic."
                )
            case Verdict.TIMED_OUT:
                return "Undecided: the time limit was reached."
        return f"Undecided: {self.reason}."

    def record(self, network: Any, query: str) -> dict[str, Any]:
        """Build the object of `--json` and results.jsonl, for the paths `network` and `query`."""
        counterexample = self.counterexample and {
            "inputs": self.counterexample.inputs,
            "outputs": [y if math.isfinite(y) else str(y) for y in self.counterexample.outputs],
        }
        return {
            "format": RESULT_FORMAT,
            "network": network,
            "property": query,
            "verdict": self.verdict.value,
            "seconds": round(self.seconds, 6),
            "decided_by": self.decided_by,
            "arithmetic": self.arithmetic,
            "part": self.part,
            "vacuous": self.vacuous,
            "unchecked_extensions": self.unchecked_extensions,
            "certificate": self.certificate,
            "counterexample": counterexample,
            "reason": self.reason,
            "warnings": self.warnings,
            "stats": asdict(self.stats),
        }


def _format_extension_warning(label: str) -> str:
    return f"the proof depends on the extension {label}, whose results Vesper has not checked"
