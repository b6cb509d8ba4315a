"""The proven range of an expression."""

from verifier.audit.findings import Claim, Finding, Range, RequirementStatus, format_quantity
from verifier.audit.kinds.base import AuditContext, QueryPlan, Requirement, SearchPlan
from verifier.audit.query import AuditQuery
from verifier.audit.query_result import TIMEOUT_REASON, Decider, QueryResult
from verifier.audit.signals import Expression, Positive, SystemDescription
from verifier.audit.state import SymbolicState
from verifier.checker.fields import Rejected
from verifier.spec import formula as f

DEFAULT_GAP = 1e-3


class OutputRange(Requirement):
    key = "range"

    range: Expression
    gap: Positive = DEFAULT_GAP

    def format_statement(self, system: SystemDescription) -> str:
        gap = format_quantity(self.gap, system.get_unit(self.range))
        return f"the range of {self.range}, to within {gap}"

    def plan_search(self, context: AuditContext) -> SearchPlan:
        from verifier.audit.extrema import search_range  # `vesper check` must not load the search

        premise, term = self._parse_term(context)
        return lambda prover: self._build_finding(
            *search_range(premise, term, self.gap, prover), premise
        )

    def plan_recheck(self, context: AuditContext, claim: Claim) -> QueryPlan:
        premise, term = self._parse_term(context)
        extremes = tuple(filter(None, map(premise.replay, claim.extremes)))
        if not claim.range or len(extremes) != 2:
            raise Rejected("its 'range' is missing, or its two 'extremes' do not replay")
        low, high = claim.range
        value_range = Range(
            low, high, tuple(premise.evaluate_term(term, trace) for trace in extremes), extremes
        )
        queries = {
            "low": premise.add_lower_limit(f.negate_term(term), -low),
            "high": premise.add_lower_limit(term, high),
        }

        def check(decider: Decider) -> Finding:
            results = {part: decider.decide(query, part=part) for part, query in queries.items()}
            proofs = {part: result for part, result in results.items() if result.is_proof}
            return self._build_finding(value_range, proofs, None, premise)

        return check

    def _parse_term(self, context: AuditContext) -> tuple[AuditQuery, f.Linear]:
        state = SymbolicState.create_unconstrained(context.controller)
        term = state.parse_term(self.range, "range")
        return AuditQuery([state], state.parse_condition(self.when, "when")), term

    def _build_finding(
        self,
        value_range: Range,
        proofs: dict[str, QueryResult],
        reason: str | None,
        premise: AuditQuery,
    ) -> Finding:
        unit = premise.states[0].system.get_unit(self.range)
        low = format_quantity(value_range.low)
        high = format_quantity(value_range.high, unit)
        summary = f"{self.range} stays between {low} and {high}"
        if len(proofs) == 2 and value_range.gap <= self.gap:
            return Finding(RequirementStatus.HOLDS, f"{summary}.", proofs, range=value_range)
        reason = reason or TIMEOUT_REASON
        summary += f", but those ends may be up to {value_range.gap:.3g} too wide: {reason}."
        notes = () if len(proofs) == 2 else ("An end with no evidence is from quick bounds.",)
        return Finding(RequirementStatus.UNDECIDED, summary, proofs, range=value_range, notes=notes)
