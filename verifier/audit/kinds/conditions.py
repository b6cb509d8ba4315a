"""Requirements of the form `when` implies `then`."""

from verifier.audit.kinds.base import AuditContext, SingleQueryRequirement
from verifier.audit.query import AuditQuery
from verifier.audit.signals import Expression, SystemDescription
from verifier.audit.state import SymbolicState
from verifier.spec import formula as f


class WhenThen(SingleQueryRequirement):
    key = "then"
    failure_prefix = "It fails"

    then: Expression

    def format_statement(self, system: SystemDescription) -> str:
        return self.then

    def build_query(self, context: AuditContext) -> AuditQuery:
        state = SymbolicState.create_unconstrained(context.controller)
        violation = f.negate_formula(state.parse_condition(self.then, "then"))
        return AuditQuery([state], f.All((state.parse_condition(self.when, "when"), violation)))
