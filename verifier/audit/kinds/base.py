"""The base classes of requirements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from verifier.audit.controller import Controller
from verifier.audit.findings import Claim, Finding, build_finding, format_inputs
from verifier.audit.query import AuditQuery
from verifier.audit.query_result import Decider
from verifier.audit.signals import Expression, Section, SignalReference, SystemDescription
from verifier.audit.state import SymbolicState, build_unknown_name_error
from verifier.jobs.schema import Name, Seconds

if TYPE_CHECKING:  # both import the search, which `vesper check` must not load
    from verifier.audit.plot_data import PlotDataBuilder
    from verifier.audit.prover import Prover

type SearchPlan = Callable[[Prover], Finding]
type QueryPlan = Callable[[Decider], Finding]  # needs only decisions, so stored evidence can run it


@dataclass(frozen=True)
class AuditContext:
    """The controller that a requirement is checked on, and the services for planning it."""

    controller: Controller
    load_network: Callable[
        [str], Controller
    ]  # loads another network with the same signals, by name
    plot_builder: PlotDataBuilder | None = None


class Requirement(Section):
    key: ClassVar[str]  # the key that marks a requirement as being of this kind

    name: Annotated[Name, Field(coerce_numbers_to_str=True)]
    network: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        default=None, description="A path, a glob or a list of them, in place of the file's"
    )
    when: Expression | None = None
    timeout: Seconds | None = None

    def format_statement(self, system: SystemDescription) -> str:
        """Describe the requirement, without its `when`. The text is stored in audit.json."""
        raise NotImplementedError

    def plan_search(self, context: AuditContext) -> SearchPlan:
        """Parse the expressions, so that errors are reported before any solving starts."""
        return self.plan_queries(context)

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        """Plan without plots, for a kind whose queries do not depend on the results of a search."""
        raise NotImplementedError

    def plan_recheck(self, context: AuditContext, claim: Claim) -> QueryPlan:
        """Plan exactly the queries that `claim` depends on, with the conclusion of the audit."""
        return self.plan_queries(context)

    def list_other_networks(self) -> list[str]:
        """List the networks that the plan loads, besides that of the context."""
        return []

    def format_sentence(self, system: SystemDescription) -> str:
        statement = self.format_statement(system)
        return f"When {self.when}: {statement}." if self.when else f"Everywhere: {statement}."

    def build_premise(self, context: AuditContext) -> AuditQuery:
        """Build the query for the states that satisfy `when`. If it is unsat, this is vacuous."""
        state = SymbolicState.create_unconstrained(context.controller)
        return AuditQuery([state], state.parse_condition(self.when, "when"))


class MappedRequirement(Requirement):
    """A requirement that each state satisfies or violates, so that the violations can be mapped."""

    map: Annotated[list[SignalReference], Field(max_length=2)] | Literal[False] = Field(
        default_factory=list, description="The inputs to draw a violation's map over, or false"
    )

    def add_map(self, check: SearchPlan, query: AuditQuery, context: AuditContext) -> SearchPlan:
        """Extend `check` with a map of the solutions of `query`, if its counterexample is one."""
        variables = context.controller.system.variables
        plot_builder = context.plot_builder
        for name in self.map or ():
            if name not in variables:
                raise build_unknown_name_error(name, variables)
        has_disturbances = len(query.graph.names) > len(variables)
        if self.map is False or has_disturbances or not plot_builder:
            return check
        axes = tuple(self.map)

        def check_and_map(prover: Prover) -> Finding:
            finding = check(prover)
            trace = finding.counterexample
            if not trace or len(trace.states) != len(query.states):
                return finding
            return plot_builder.add_map(finding, query, axes, prover)

        return check_and_map


class SingleQueryRequirement(MappedRequirement):
    """A requirement that holds if one query is unsat."""

    failure_prefix: ClassVar[str]  # the start of the summary of a violation

    def build_query(self, context: AuditContext) -> AuditQuery:
        raise NotImplementedError

    def plan_search(self, context: AuditContext) -> SearchPlan:
        query = self.build_query(context)
        return self.add_map(partial(self._decide_query, query), query, context)

    def plan_queries(self, context: AuditContext) -> QueryPlan:
        return partial(self._decide_query, self.build_query(context))

    def _decide_query(self, query: AuditQuery, decider: Decider) -> Finding:
        result = decider.decide(query)
        location = result.trace and format_inputs(result.trace, query.states[0].system)
        violated = f"{self.failure_prefix} at {location}."
        return build_finding(result, "Proved for every such state.", violated)
