"""The largest safe radius about a point."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from verifier.arrays import Floats
from verifier.audit.bracketing import Bracket, narrow_bracket
from verifier.audit.expression_graph import build_interval_condition
from verifier.audit.findings import Claim, Finding, Radius, RequirementStatus, format_quantity
from verifier.audit.kinds.base import AuditContext, QueryPlan, Requirement, SearchPlan
from verifier.audit.kinds.ranges import DEFAULT_GAP
from verifier.audit.query import AuditQuery, Trace
from verifier.audit.query_result import TIMEOUT_REASON, Decider, QueryResult
from verifier.audit.signals import (
    Expression,
    NonNegative,
    Number,
    Positive,
    SignalReference,
    SystemDescription,
)
from verifier.audit.state import SymbolicState, build_unknown_name_error
from verifier.checker.fields import Rejected
from verifier.errors import InputError
from verifier.result import Verdict
from verifier.spec import formula as f

if TYPE_CHECKING:
    from verifier.audit.prover import Prover

_BISECTION_STEPS = 24
# The nearest failure lies on the boundary, which another processor's rounding moves slightly.
_REPLAY_OFFSETS = 0.0, 1e-6, 1e-5, 5e-5  # relative to its distance from the centre
_SAFE_PART = "safe"  # the proof of a safe radius, beside a counterexample


class SafeRadius(Requirement):
    key = "radius"

    radius: dict[SignalReference, Number] = Field(description="The centre")
    then: Expression | None = Field(default=None, description="By default, the action stays")
    per: dict[SignalReference, NonNegative] | None = Field(
        default=None, description="How far each input moves for a radius of 1"
    )
    at_least: NonNegative | None = None
    gap: Positive = DEFAULT_GAP

    def format_statement(self, system: SystemDescription) -> str:
        centre, scales = (
            ", ".join(
                f"{name} {sign} {format_quantity(v, system.get_unit(name))}"
                for name, v in group.items()
            )
            for sign, group in (("=", self.radius), ("by", self._get_input_scales(system)))
        )
        minimum = "" if self.at_least is None else f", is at least {format_quantity(self.at_least)}"
        gap = format_quantity(self.gap)
        return (
            f"the largest radius about {centre} in which {self.then or 'the action stays the same'}"
            f"{minimum} (a radius of 1 moves {scales}; found to within {gap})"
        )

    def format_sentence(self, system: SystemDescription) -> str:
        if self.when:
            return super().format_sentence(system)
        statement = self.format_statement(system)
        return f"{statement[0].upper()}{statement[1:]}."

    def plan_search(self, context: AuditContext) -> SearchPlan:
        return partial(self._search_radius, self._build_ball(context))

    def plan_recheck(self, context: AuditContext, claim: Claim) -> QueryPlan:
        ball = self._build_ball(context)
        nearest = ball.replay_failure(claim.extremes[0]) if claim.extremes else None
        distance = ball.measure_distance(claim.extremes[0]) if nearest else ball.max_radius

        def check(decider: Decider) -> Finding:
            if finding := _check_centre(ball, decider):
                return finding
            if claim.radius is None:
                return self._build_finding(Bracket(-distance, nearest, 0.0), ball, decider)
            proof = decider.decide(ball.build_query(claim.radius))
            if not (proof.is_proof or claim.has_radius_certificate):
                proof = QueryResult(Verdict.UNSAT)
            if not proof.is_proof or not 0 <= claim.radius <= distance:
                raise Rejected(f"its evidence does not prove a radius of {claim.radius}")
            full_range = _build_full_range_finding(ball, proof)
            if (claim.radius, claim.summary) == (ball.max_radius, full_range.summary):
                return full_range
            return self._build_finding(
                Bracket(-distance, nearest, -claim.radius, proof), ball, decider
            )

        return check

    def _build_ball(self, context: AuditContext) -> _Ball:
        system = context.controller.system
        state = SymbolicState.create_unconstrained(context.controller)
        centre = self._build_centre(system)
        scales = self._get_input_scales(system)
        if self.then is not None:
            required = state.parse_condition(self.then, "then")
        elif system.choose:
            trace = AuditQuery([state], f.All(())).replay(centre)
            assert trace and trace.states[0].action
            required = state.build_action_condition(trace.states[0].action)
        else:
            raise InputError("a radius needs the condition to keep: 'then' in a file, or --ensure")
        unsafe = AuditQuery(
            [state], f.All((state.parse_condition(self.when, "when"), f.negate_formula(required)))
        )
        ball = _Ball(unsafe, centre, np.array([scales.get(name, 0.0) for name in system.variables]))
        if not ball.max_radius:
            raise InputError("per: no input can move")
        return ball

    def _get_input_scales(self, system: SystemDescription) -> dict[str, float]:
        return dict.fromkeys(system.variables, 1.0) if self.per is None else self.per

    def _build_centre(self, system: SystemDescription) -> Floats:
        for name in (*self.radius, *self._get_input_scales(system)):
            if name not in system.variables:
                raise build_unknown_name_error(name, system.variables)
        for name, signal in system.variables.items():
            if name not in self.radius:
                raise InputError(f"the centre has no value for '{name}'")
            if not signal.range[0] <= self.radius[name] <= signal.range[1]:
                raise InputError(
                    f"the centre's '{name}', {self.radius[name]:g}, "
                    f"is outside its range, {[*signal.range]}"
                )
        return np.array([self.radius[name] for name in system.variables])

    def _search_radius(self, ball: _Ball, prover: Prover) -> Finding:
        """Maximise the negated distance from the centre to a violation."""

        def query_above(limit: float, seconds: float) -> QueryResult:
            return prover.decide(ball.build_query(-limit), seconds)

        if finding := _check_centre(ball, prover):
            return finding
        full_range = query_above(-ball.max_radius, prover.get_remaining_seconds() / 4)
        if full_range.is_proof:
            return _build_full_range_finding(ball, full_range)
        minimise_distance = partial(ball.minimise_distance, decider=prover)
        nearest: tuple[float, Trace | None] = -ball.max_radius, None
        if full_range.trace:
            nearest = minimise_distance(full_range.trace)
        step_size = self.gap if prover.previous.points else np.inf
        bracket = narrow_bracket(
            Bracket(*nearest, 0.0),
            query_above,
            minimise_distance,
            self.gap,
            prover.get_remaining_seconds(),
            step_size,
            0.0,
        )
        return self._build_finding(bracket, ball, prover)

    def _build_finding(self, bracket: Bracket, ball: _Ball, decider: Decider) -> Finding:
        safe = abs(bracket.upper_bound) if bracket.proof else None
        required_radius = self.at_least
        unsafe = -bracket.attained if bracket.trace else None
        proof = bracket.proof
        failure = None
        if required_radius is not None and (safe is None or safe < required_radius):
            hints = [np.array(bracket.trace.point)] if bracket.trace else []
            result = decider.decide(ball.build_query(required_radius), hints=hints)
            if result.is_proof:
                safe = required_radius
                proof = result
            elif result.trace:
                failure = result
        summary = (
            "No radius is proved safe"
            if safe is None
            else f"Safe to a radius of {format_quantity(safe)}"
        )
        if unsafe is not None:
            summary += f"; it fails at {unsafe:.6g}"
        radius = Radius(safe, unsafe, bracket.trace)
        evidence = {"": proof} if proof else {}
        if failure:
            evidence = {"": failure} | ({_SAFE_PART: proof} if proof else {})
            return Finding(
                RequirementStatus.VIOLATED, f"{summary}.", evidence, failure.trace, radius=radius
            )
        if required_radius is None:
            is_satisfied = bracket.is_within(self.gap) and bracket.trace is not None
        else:
            is_satisfied = safe is not None and safe >= required_radius
        if is_satisfied:
            return Finding(RequirementStatus.HOLDS, f"{summary}.", evidence, radius=radius)
        summary += f". The rest is undecided: {bracket.reason or TIMEOUT_REASON}."
        return Finding(RequirementStatus.UNDECIDED, summary, evidence, radius=radius)


def _check_centre(ball: _Ball, decider: Decider) -> Finding | None:
    """Return the finding if the centre itself is a violation."""
    if not ball.unsafe.replay(ball.centre):
        return None
    result = decider.decide(ball.build_query(0), hints=[ball.centre])
    if not result.trace:
        return None
    radius = Radius(None, 0.0, result.trace)
    summary = "It fails at the centre itself."
    return Finding(RequirementStatus.VIOLATED, summary, {"": result}, result.trace, radius=radius)


def _build_full_range_finding(ball: _Ball, proof: QueryResult) -> Finding:
    summary = f"It holds throughout the ranges, a radius of {format_quantity(ball.max_radius)}."
    return Finding(
        RequirementStatus.HOLDS, summary, {"": proof}, radius=Radius(ball.max_radius, None, None)
    )


@dataclass(frozen=True, eq=False)
class _Ball:
    unsafe: AuditQuery  # the violations, not restricted to a radius
    centre: Floats
    scales: Floats

    @property
    def max_radius(self) -> float:
        return max(map(self.measure_distance, np.array(self.unsafe.graph.limits).T))

    def build_query(self, radius: float) -> AuditQuery:
        """Build the query for violations within `radius`. Its box is rounded outward."""
        half_widths = radius * self.scales
        spacing = np.spacing(np.abs(self.centre) + half_widths)
        rounding_margin = np.where(half_widths > 0, 4 * spacing, 0)
        bounds = zip(
            self.centre - half_widths - rounding_margin,
            self.centre + half_widths + rounding_margin,
            strict=True,
        )
        box = (
            build_interval_condition(low, f.Linear({i: 1.0}), high)
            for i, (low, high) in enumerate(bounds)
        )
        return self.unsafe.add_conditions(*box)

    def replay_failure(self, point: Floats) -> Trace:
        limits = np.array(self.unsafe.graph.limits).T
        for offset in _REPLAY_OFFSETS:
            moved = (point + offset * (point - self.centre)).clip(*limits)
            if trace := self.unsafe.replay(moved):
                return trace
        raise Rejected("its nearest failure does not replay")

    def minimise_distance(self, trace: Trace, decider: Decider) -> tuple[float, Trace]:
        """Project the violation `trace` onto smaller balls, by bisection on the radius.

        Returns the negated distance of the nearest violation, and its trace.
        """
        safe = 0.0
        for _ in range(_BISECTION_STEPS):
            if not decider.get_remaining_seconds():
                break
            radius = (safe + self.measure_distance(np.array(trace.point))) / 2
            half_widths = radius * self.scales
            nearer_trace = self.unsafe.replay(
                np.clip(trace.point, self.centre - half_widths, self.centre + half_widths)
            )
            if nearer_trace:
                trace = nearer_trace
            else:
                safe = radius
        return -self.measure_distance(np.array(trace.point)), trace

    def measure_distance(self, point: Floats) -> float:
        is_variable = self.scales > 0
        return float(
            (np.abs(point - self.centre)[is_variable] / self.scales[is_variable]).max(initial=0)
        )
