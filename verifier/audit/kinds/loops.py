"""Closed-loop requirements: safety over some steps, reaching a goal, and invariance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from verifier.audit.findings import Finding, RequirementStatus, build_finding
from verifier.audit.kinds.base import AuditContext, MappedRequirement, QueryPlan, SearchPlan
from verifier.audit.query import AuditQuery, Trace
from verifier.audit.query_result import Decider
from verifier.audit.signals import Expression, SystemDescription, parse_constant
from verifier.audit.state import SymbolicState
from verifier.spec import formula as f

if TYPE_CHECKING:
    from verifier.audit.prover import Prover

MAX_STEPS = 500
_NO_TUBE_NOTE = "The time limit left no tube, so runs may leave the ranges."
_TUBE_TOLERANCE = 1e-4  # relative to a range's magnitude, for the bounds' rounding


class _FiniteHorizonRequirement(MappedRequirement):
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS), BeforeValidator(parse_constant)]

    def format_sentence(self, system: SystemDescription) -> str:
        start = f"from {self.when}" if self.when else "anywhere"
        return f"Starting {start}: {self.format_statement(system)}."

    def _unroll_states(self, context: AuditContext) -> tuple[list[SymbolicState], f.Formula]:
        """Return the state at each step, and the initial condition."""
        states = [SymbolicState.create_unconstrained(context.controller, "step 0")]
        for step in range(1, self.steps + 1):
            states.append(states[-1].create_successor(f"step {step}"))
        return states, states[0].parse_condition(self.when, "when")

    def _plan_run(
        self, states: list[SymbolicState], start: f.Formula
    ) -> tuple[QueryPlan, AuditQuery]:
        """Return the plan, and the query whose solutions are the violations."""
        raise NotImplementedError

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        return self._plan_run(*self._unroll_states(context))[0]

    def plan_search(self, context: AuditContext) -> SearchPlan:
        states, start = self._unroll_states(context)
        check = self.add_map(*self._plan_run(states, start), context)
        plot_builder = context.plot_builder
        if not plot_builder:
            return check

        def check_with_tube(prover: Prover) -> Finding:
            # The tube comes first, because an undecided query uses all the remaining time.
            tube = plot_builder.compute_tube(AuditQuery(states, start), prover)
            finding = replace(check(prover), tube=tube)
            notes = _describe_range_exits(finding, states[0].system) if tube else [_NO_TUBE_NOTE]
            return replace(finding, notes=(*finding.notes, *notes))

        return check_with_tube


class Always(_FiniteHorizonRequirement):
    key = "always"

    always: Expression

    def format_statement(self, system: SystemDescription) -> str:
        return f"{self.always} at every step from 0 to {self.steps}"

    def _plan_run(
        self, states: list[SymbolicState], start: f.Formula
    ) -> tuple[QueryPlan, AuditQuery]:
        safe = [state.parse_condition(self.always, "always") for state in states]
        query = AuditQuery(states, f.All((start, f.negate_formula(f.All(tuple(safe))))))

        def check(decider: Decider) -> Finding:
            result = decider.decide(query)
            step = _find_first_violation(result.trace, query, safe) if result.trace else None
            return build_finding(
                result, "Proved for every run.", f"A run breaks it at step {step}."
            )

        return check, query


class Reach(_FiniteHorizonRequirement):
    key = "reach"

    reach: Expression

    def format_statement(self, system: SystemDescription) -> str:
        return f"{self.reach} at some step from 0 to {self.steps}"

    def _plan_run(
        self, states: list[SymbolicState], start: f.Formula
    ) -> tuple[QueryPlan, AuditQuery]:
        goal_negations = [
            f.negate_formula(state.parse_condition(self.reach, "reach")) for state in states
        ]
        never_reached = AuditQuery(states, f.All((start, *goal_negations)))

        def check(decider: Decider) -> Finding:
            # Most trajectories stay in the goal, and the last step alone is a much easier query.
            missed_at_end = AuditQuery(states, f.All((start, goal_negations[-1])))
            last_result = decider.decide(missed_at_end, decider.get_remaining_seconds() / 2)
            if last_result.is_proof:
                return Finding(
                    RequirementStatus.HOLDS,
                    f"Every run is there at step {self.steps}.",
                    {"": last_result},
                )
            hints = [np.array(last_result.trace.point)] if last_result.trace else []
            result = decider.decide(never_reached, hints=hints)
            return build_finding(result, "Every run gets there in time.", "A run never gets there.")

        return check, never_reached


class Invariant(MappedRequirement):
    """The set is the states within the ranges that meet the condition."""

    key = "invariant"

    invariant: Expression
    always: Expression | None = Field(default=None, description="What the set must imply")

    def format_statement(self, system: SystemDescription) -> str:
        start_clause = f"every state with {self.when} is one of them; " if self.when else ""
        safety_clause = f"; all of them have {self.always}" if self.always else ""
        return f"{start_clause}no step leads out of them{safety_clause}"

    def format_sentence(self, system: SystemDescription) -> str:
        return (
            f"For the states in the ranges with {self.invariant}: {self.format_statement(system)}."
        )

    def build_premise(self, context: AuditContext) -> AuditQuery:
        if self.when:
            return super().build_premise(context)
        state = SymbolicState.create_unconstrained(context.controller)
        return AuditQuery([state], state.parse_condition(self.invariant, "invariant"))

    def plan_search(self, context: AuditContext) -> SearchPlan:
        return self.add_map(*self._plan_parts(context), context)

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        return self._plan_parts(context)[0]

    def _plan_parts(self, context: AuditContext) -> tuple[QueryPlan, AuditQuery]:
        """Return the plan, and the query for a step that leaves the set."""
        current = SymbolicState.create_unconstrained(context.controller, "step 0")
        single_state = SymbolicState.create_unconstrained(context.controller)
        successor = current.create_successor("step 1", is_last=True)
        in_set_before, in_set_after, in_set = (
            s.parse_condition(self.invariant, "invariant")
            for s in (current, successor, single_state)
        )
        stays_in_set = f.All((in_set_after, successor.build_range_condition(successor.variables)))
        exit_query = AuditQuery(
            [current, successor], f.All((in_set_before, f.negate_formula(stays_in_set)))
        )
        claims = {"step": (exit_query, "One step leads out of the set.")}
        if self.when:
            outside = AuditQuery(
                [single_state],
                f.All((single_state.parse_condition(self.when, "when"), f.negate_formula(in_set))),
            )
            claims["start"] = outside, "A starting state is outside the set."
        if self.always:
            unsafe = f.All(
                (in_set, f.negate_formula(single_state.parse_condition(self.always, "always")))
            )
            claims["safe"] = (
                AuditQuery([single_state], unsafe),
                "The set holds a state that is not safe.",
            )

        def check(decider: Decider) -> Finding:
            results = {}
            for part, (query, violated) in reversed(claims.items()):  # the cheapest first
                results[part] = result = decider.decide(query, part=part)
                if result.trace:
                    return build_finding(result, "", violated)
            if undecided := [result for result in results.values() if not result.is_proof]:
                return build_finding(undecided[0], "", "")
            return Finding(
                RequirementStatus.HOLDS, "A run that starts in the set stays for all time.", results
            )

        return check, exit_query


def _find_first_violation(trace: Trace, query: AuditQuery, safe: Sequence[f.Formula]) -> int:
    values = query.graph.run(np.array(trace.point))
    return next(
        step
        for step, condition in enumerate(safe)
        if f.is_satisfied(f.negate_formula(condition), values)
    )


def _describe_range_exits(finding: Finding, system: SystemDescription) -> Iterator[str]:
    """Describe the steps that may leave the ranges, which constrain only the initial state."""
    assert finding.tube
    trace_states = finding.counterexample.states if finding.counterexample else ()
    trace_exits = []
    tube_exits = []
    for name, signal in system.variables.items():
        low, high = signal.range
        tolerance = _TUBE_TOLERANCE * (abs(low) + abs(high))
        lower_bounds, upper_bounds = finding.tube.bounds[name].T
        trace_steps = [
            k for k, state in enumerate(trace_states) if not low <= state.inputs[name] <= high
        ]
        tube_steps = np.flatnonzero(
            ~((lower_bounds >= low - tolerance) & (upper_bounds <= high + tolerance))
        )
        trace_exits += [f"{name} at step {step}" for step in trace_steps[:1]]
        tube_exits += [f"{name} from step {step}" for step in tube_steps[:1]]
    if trace_exits:
        yield f"The counterexample leaves the ranges: {', '.join(trace_exits)}."
    elif tube_exits:
        yield f"Runs may leave the ranges, and are followed there: {', '.join(tube_exits)}."
