"""Requirements that compare two evaluations: monotonicity, sensitivity and equivalence."""

import math
from collections.abc import Mapping
from itertools import permutations
from typing import Annotated, ClassVar

from pydantic import Field

from verifier.audit.expression_graph import build_interval_condition, subtract_terms
from verifier.audit.findings import Finding, build_finding, format_quantity
from verifier.audit.kinds.base import AuditContext, QueryPlan, Requirement, SingleQueryRequirement
from verifier.audit.query import AuditQuery
from verifier.audit.query_result import Decider
from verifier.audit.signals import (
    ACTION,
    Expression,
    NonNegative,
    SignalReference,
    SystemDescription,
)
from verifier.audit.state import SymbolicState, build_unknown_name_error
from verifier.spec import formula as f

DEFAULT_TOLERANCE = 1e-3


def _build_state_pair(
    context: AuditContext, when: str | None, changes: Mapping[str, tuple[float, float]]
) -> tuple[SymbolicState, SymbolicState, f.Formula]:
    """Return two states, and the condition that both are within the ranges and satisfy `when`.

    The second is the first plus an amount within `changes`, so that equal states lie on a face of
    the box.
    """
    first = SymbolicState.create_unconstrained(context.controller, "first")
    limits = {}
    for name, (min_change, max_change) in changes.items():
        if name not in first.variables:
            raise build_unknown_name_error(name, first.variables)
        low, high = first.system.variables[name].range
        width = math.nextafter(high - low, math.inf)
        limits[name] = max(min_change, -width), min(max_change, width)
    second = first.create_perturbed(limits, "second")
    conditions = (
        first.parse_condition(when, "when"),
        second.parse_condition(when, "when"),
        second.build_range_condition(limits),
    )
    return first, second, f.All(conditions)


def _plan_change_limit(pairs: AuditQuery, change: f.Linear, limit: float, verb: str) -> QueryPlan:
    """Plan the check that `change` <= `limit` on `pairs`. `verb` is used in the summary."""
    query = pairs.add_lower_limit(change, limit)

    def check(decider: Decider) -> Finding:
        result = decider.decide(query)
        amount = query.evaluate_term(change, result.trace) if result.trace else math.nan
        violated = f"It {verb} by {amount:.4g} between two states."
        return build_finding(result, "Proved for every such pair of states.", violated)

    return check


def _format_tolerance(requirement: _Monotonic | Equivalence, unit: str) -> str:
    is_explicit = "tolerance" in requirement.model_fields_set
    text = format_quantity(requirement.tolerance, unit)
    return text if is_explicit else f"{text} (the default tolerance)"


class _Monotonic(Requirement):
    violation_verb: ClassVar[str]

    input_name: SignalReference = Field(alias="in")
    tolerance: NonNegative = DEFAULT_TOLERANCE

    def format_statement(self, system: SystemDescription) -> str:
        text = getattr(self, self.key)
        amount = _format_tolerance(self, system.get_unit(text))
        verb = self.violation_verb
        return f"as {self.input_name} alone grows, {text} never {verb} by more than {amount}"

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        first, second, premise = _build_state_pair(
            context, self.when, {self.input_name: (0.0, math.inf)}
        )
        before, after = (s.parse_term(getattr(self, self.key), self.key) for s in (first, second))
        violation = (
            subtract_terms(before, after)
            if self.violation_verb == "falls"
            else subtract_terms(after, before)
        )
        return _plan_change_limit(
            AuditQuery([first, second], premise), violation, self.tolerance, self.violation_verb
        )


class Increasing(_Monotonic):
    key = "increasing"
    violation_verb = "falls"

    increasing: Expression


class Decreasing(_Monotonic):
    key = "decreasing"
    violation_verb = "rises"

    decreasing: Expression


class Sensitivity(Requirement):
    key = "sensitivity"

    sensitivity: Expression
    deltas: Annotated[dict[SignalReference, NonNegative], Field(min_length=1)]
    at_most: NonNegative

    def format_statement(self, system: SystemDescription) -> str:
        deltas = (
            f"{format_quantity(d, system.get_unit(name))} in {name}"
            for name, d in self.deltas.items()
        )
        limit = format_quantity(self.at_most, system.get_unit(self.sensitivity))
        return f"changes of up to {' and '.join(deltas)} move {self.sensitivity} by at most {limit}"

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        changes = {name: (-delta, delta) for name, delta in self.deltas.items()}
        first, second, premise = _build_state_pair(context, self.when, changes)
        before, after = (state.parse_term(self.sensitivity, self.key) for state in (first, second))
        # By symmetry, a decrease is an increase with the two states swapped.
        increase = subtract_terms(after, before)
        return _plan_change_limit(
            AuditQuery([first, second], premise), increase, self.at_most, "moves"
        )


class Equivalence(SingleQueryRequirement):
    key = "equivalent_to"
    failure_prefix = "They differ by more"

    equivalent_to: str
    of: Expression | None = Field(default=None, description="By default, every output")
    tolerance: NonNegative = DEFAULT_TOLERANCE

    def format_statement(self, system: SystemDescription) -> str:
        units = {system.get_unit(text) for text in self._list_compared_expressions(system)}
        amount = _format_tolerance(self, units.pop() if len(units) == 1 else "")
        if self._compares_actions(system):
            return f"the action of {self.equivalent_to} scores within {amount} of the best"
        return f"{self.of or 'every output'} is within {amount} of that of {self.equivalent_to}"

    def build_query(self, context: AuditContext) -> AuditQuery:
        reference = SymbolicState.create_unconstrained(context.controller, "this network")
        other = SymbolicState(
            reference.graph,
            context.load_network(self.equivalent_to),
            reference.variables,
            "the other",
        )
        if self._compares_actions(reference.system):
            violation = self._build_worse_action_condition(reference, other)
        else:
            texts = self._list_compared_expressions(reference.system)
            differences = (
                subtract_terms(reference.parse_term(t, "of"), other.parse_term(t, "of"))
                for t in texts
            )
            within_tolerance = (
                build_interval_condition(-self.tolerance, difference, self.tolerance)
                for difference in differences
            )
            violation = f.negate_formula(f.All(tuple(within_tolerance)))
        return AuditQuery(
            [reference, other], f.All((reference.parse_condition(self.when, "when"), violation))
        )

    def list_other_networks(self) -> list[str]:
        return [self.equivalent_to]

    def _compares_actions(self, system: SystemDescription) -> bool:
        return self.of == ACTION and system.choose is not None

    def _list_compared_expressions(self, system: SystemDescription) -> list[str]:
        return [self.of] if self.of and not self._compares_actions(system) else list(system.outputs)

    def _build_worse_action_condition(
        self, reference: SymbolicState, other: SymbolicState
    ) -> f.Formula:
        scores = {name: reference.parse_term(name, "of") for name in reference.system.action_names}
        cases = []
        for chosen, best in permutations(scores, 2):
            high, low = (best, chosen) if reference.system.choose == "highest" else (chosen, best)
            is_worse = f.build_comparison(
                ">", subtract_terms(scores[high], scores[low]), f.build_constant(self.tolerance)
            )
            cases.append(f.All((other.build_action_condition(chosen), is_worse)))
        return f.AnyOf(tuple(cases))
