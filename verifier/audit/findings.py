"""The finding for a requirement, and its serialisation in audit.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

from verifier.arrays import Floats
from verifier.audit.query import Trace
from verifier.audit.query_result import QueryResult
from verifier.audit.signals import SystemDescription
from verifier.audit.state import Snapshot

if TYPE_CHECKING:  # both import the search, which `vesper check` must not load
    from verifier.audit.regions import RegionMap
    from verifier.audit.tube import Tube

_MAX_DISPLAYED_INPUTS = 8  # in a summary


class RequirementStatus(StrEnum):
    HOLDS = "holds"
    VIOLATED = "violated"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Range:
    """The expression is between `low` and `high`, and has the values `attained` at `extremes`.

    `attained` and `extremes` are empty if no state was found before the deadline.
    """

    low: float
    high: float
    attained: tuple[float, ...] = ()
    extremes: tuple[Trace, ...] = ()

    @property
    def gap(self) -> float:
        lowest, highest = self.attained or (self.high, self.low)
        return max(lowest - self.low, self.high - highest)


@dataclass(frozen=True)
class Radius:
    safe: float | None  # None if not even the centre is proved safe
    unsafe: float | None  # the distance to `nearest`; None if no violation is known
    nearest: Trace | None


@dataclass(frozen=True)
class Finding:
    status: RequirementStatus
    summary: str  # one sentence; `vesper check` compares it with the stored one
    evidence: Mapping[str, QueryResult] = field(default_factory=dict)  # by the part of the claim
    counterexample: Trace | None = None
    range: Range | None = None
    radius: Radius | None = None
    map: RegionMap | None = None
    tube: Tube | None = None
    is_vacuous: bool = False
    notes: tuple[str, ...] = ()
    bounds_arithmetic: str | None = None  # of the bounds that have no certificate
    witness: Trace | None = None  # a state that satisfies `when`, so that it is not vacuous

    @property
    def verdict(self) -> str:
        return "vacuous" if self.is_vacuous else self.status.value

    @property
    def arithmetic(self) -> str | None:
        """The arithmetic of all proofs and bounds: `real`, or the network's element type."""
        arithmetics = {result.arithmetic for result in self.evidence.values() if result.is_proof}
        arithmetics.add(self.bounds_arithmetic)
        # A part without the network is in float64, so the narrowest type is the network's.
        return "real" if "real" in arithmetics else min(filter(None, arithmetics), default=None)

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {
            "status": self.status.value,
            "summary": self.summary,
            "arithmetic": self.arithmetic,
            "vacuous": self.is_vacuous,
            "notes": self.notes,
        }
        if self.witness:
            record["witness"] = self.witness.point
        if self.counterexample:
            record["counterexample"] = _serialise_trace(self.counterexample)
        if value_range := self.range:
            record["range"] = [
                _serialise_number(value_range.low),
                _serialise_number(value_range.high),
            ]
            record["attained"] = [_serialise_number(value) for value in value_range.attained]
            record["extremes"] = [_serialise_trace(trace) for trace in value_range.extremes]
        if radius := self.radius:
            record |= {"radius": radius.safe, "unsafe_radius": radius.unsafe}
            record["extremes"] = [_serialise_trace(radius.nearest)] if radius.nearest else []
        if self.map:
            record["volume"] = self.map.shares
        if self.tube:
            record["tube"] = {
                name: [[_serialise_number(bound) for bound in bounds] for bounds in steps.tolist()]
                for name, steps in self.tube.bounds.items()
            }
        return record


@dataclass(frozen=True)
class Claim:
    """The stored values that a requirement's queries depend on. They are not trusted."""

    summary: str
    range: tuple[float, float] | None
    radius: float | None
    extremes: tuple[Floats, ...]
    has_radius_certificate: bool  # version 0.1 kept none for a violated radius


def build_finding(result: QueryResult, holds_summary: str, violated_summary: str) -> Finding:
    """Build the finding of a requirement that consists of one query."""
    if result.is_proof:
        return Finding(RequirementStatus.HOLDS, holds_summary, {"": result})
    if result.trace:
        return Finding(RequirementStatus.VIOLATED, violated_summary, {"": result}, result.trace)
    return Finding(RequirementStatus.UNDECIDED, f"Undecided: {result.reason}.")


def format_quantity(value: float, unit: str = "") -> str:
    """Format `value` with 12 significant digits, so that a limit is displayed unrounded."""
    return f"{value + 0.0:.12g} {unit}".strip()


def format_inputs(trace: Trace, system: SystemDescription) -> str:
    """Format the inputs of the first state of `trace`, with their units."""
    inputs = trace.states[0].inputs
    assignments = [
        f"{name} = {value:.5g} {system.get_unit(name)}".strip() for name, value in inputs.items()
    ]
    if len(assignments) > _MAX_DISPLAYED_INPUTS:
        assignments[_MAX_DISPLAYED_INPUTS:] = ["..."]
    return ", ".join(assignments)


def _serialise_trace(trace: Trace) -> dict[str, Any]:
    states = [_serialise_snapshot(state) for state in trace.states]
    first = {key: states[0][key] for key in ("inputs", "outputs")}
    return first | {"states": states, "point": trace.point}


def _serialise_snapshot(state: Snapshot) -> dict[str, Any]:
    groups = {"inputs": state.inputs, "outputs": state.outputs, "others": state.others}
    values = {
        key: {name: _serialise_number(v) for name, v in group.items()}
        for key, group in groups.items()
    }
    return {"label": state.label, **values, "action": state.action}


def _serialise_number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no infinity
