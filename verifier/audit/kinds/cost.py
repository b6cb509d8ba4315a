"""A budget on the computation of an adaptive controller."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from verifier.adaptive.cost_model import CostModel, load_cost_model
from verifier.adaptive.gate_file import Gates
from verifier.api.input_rounding import bound_cast_error, include_cast_inputs
from verifier.arrays import Floats
from verifier.audit.controller import Controller
from verifier.audit.findings import Claim, Finding, RequirementStatus, format_quantity
from verifier.audit.kinds.base import AuditContext, QueryPlan, Requirement, SearchPlan
from verifier.audit.query import AuditQuery
from verifier.audit.signals import NonNegative, SystemDescription
from verifier.checker.fields import Rejected
from verifier.errors import InputError
from verifier.spec import formula as f
from verifier.spec.builders import build_input_set

if TYPE_CHECKING:
    from verifier.adaptive.analysis import CostResult
    from verifier.audit.prover import Prover

_MIN_TIMEOUT = 1e-3  # seconds


class CostBudget(Requirement):
    key = "cost"

    cost: NonNegative
    gates: Gates | None = None

    def format_statement(self, system: SystemDescription) -> str:
        has_explicit_costs = self.gates and self.gates.gates[0].cost is not None
        unit = "" if has_explicit_costs else "multiply-adds"
        return f"a run costs at most {format_quantity(self.cost, unit)}"

    def plan_search(self, context: AuditContext) -> SearchPlan:
        # Imported here, because `vesper check` must not load the search.
        from verifier.adaptive.analysis import CostAnalyser

        controller = context.controller
        premise = self.build_premise(context)
        cost_model = load_cost_model(controller.model, self.gates)
        means, scales = controller.normalisation
        model_box = np.sort(
            (np.array(premise.graph.limits[: len(means)]).T - means) / scales, axis=0
        )
        when = f.map_atoms(premise.condition, partial(_rewrite_on_model_inputs, controller))

        def analyse_box(limits: Floats, condition: f.Formula, prover: Prover) -> CostResult:
            box, centre = build_input_set(len(means), None, None, (limits[0], limits[1]), ())
            timeout = max(prover.get_remaining_seconds(), _MIN_TIMEOUT)
            analyser = CostAnalyser(cost_model, self.cost, None, timeout, prover.settings)
            return analyser(f.All((box, condition)), centre)

        def check(prover: Prover) -> Finding:
            if prover.settings.arithmetic == "real":
                result = analyse_box(model_box, when, prover)
            else:
                result = analyse_box(*_include_input_rounding(controller, model_box, when), prover)
            finding = self._build_finding(result, cost_model, premise)
            if result.status == "violated" and not finding.counterexample:
                # That input lies in the rounding margin. The bound stays that of the wider set.
                worst = analyse_box(model_box, when, prover).worst
                finding = self._build_finding(replace(result, worst=worst), cost_model, premise)
            return replace(finding, bounds_arithmetic=result.arithmetic)

        return check

    def plan_recheck(self, context: AuditContext, claim: Claim) -> QueryPlan:
        raise Rejected("it has no evidence: a bound on the cost has no certificate")

    def _build_finding(
        self, result: CostResult, cost_model: CostModel, premise: AuditQuery
    ) -> Finding:
        summary = f"No state costs more than {format_quantity(result.bound)}"
        if result.worst:
            summary += f", and the costliest found takes {format_quantity(result.worst.cost)}"
        if result.status == "holds":
            return Finding(
                RequirementStatus.HOLDS, f"{summary}.", notes=("This proof has no certificate.",)
            )
        reason = result.reason
        if result.worst and result.status == "violated":
            means, scales = premise.states[0].controller.normalisation
            point = np.mean(premise.graph.limits, axis=1)
            limits = np.array(premise.graph.limits).T
            point[: len(means)] = np.array(result.worst.inputs) * scales + means
            point = point.clip(*limits)
            trace = premise.replay(point)
            model_inputs = (point[: len(means)] - means) / scales
            if trace and float(cost_model.measure_cost(model_inputs)) > self.cost:
                return Finding(RequirementStatus.VIOLATED, f"{summary}.", counterexample=trace)
            reason = "a numerical tie: that state did not replay in physical units"
        return Finding(RequirementStatus.UNDECIDED, f"{summary}. Undecided: {reason}.")


def _include_input_rounding(
    controller: Controller, model_box: Floats, when: f.Formula
) -> tuple[Floats, f.Formula]:
    """Widen `model_box` and `when` to include each state after rounding to the model's type."""
    errors = bound_cast_error(controller.model, model_box)

    def relax_atom(atom: f.Atom) -> f.Atom:
        tolerance = float(np.abs(np.array(atom.coefficients, float)) @ errors[list(atom.columns)])
        return atom._replace(constant=atom.constant - tolerance)

    return include_cast_inputs(controller.model, model_box), f.map_atoms(when, relax_atom)


def _rewrite_on_model_inputs(controller: Controller, atom: f.Atom) -> f.Formula:
    """Substitute signal = model input * scale + mean in `atom`."""
    means, scales = (array.tolist() for array in controller.normalisation)
    if not all(0 <= column < len(means) for column in atom.columns):
        raise InputError("with 'cost', 'when' must be linear in the network's inputs alone")
    terms = (
        f.multiply_terms(
            f.Linear({column: scales[column]}, means[column]), f.Linear({}, coefficient)
        )
        for column, coefficient in zip(atom.columns, atom.coefficients, strict=True)
    )
    return f.build_comparison(
        "<" if atom.strict else "<=", f.add_terms(terms), f.Linear({}, -atom.constant)
    )
