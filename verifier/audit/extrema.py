"""The search for the minimum and the maximum of an expression."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from verifier.api.local_search import LocalSearch
from verifier.arrays import Floats
from verifier.audit.bracketing import Bracket, narrow_bracket, round_down_decimal
from verifier.audit.findings import Range
from verifier.audit.prover import Prover
from verifier.audit.query import AuditQuery, Trace
from verifier.audit.query_result import TIMEOUT_REASON, QueryResult
from verifier.audit.term_bounds import TermBounds
from verifier.budget import DeadlineExceeded
from verifier.deadlines import run_until
from verifier.spec import formula as f

_MAX_ATTACK_ROUNDS = 6
_GRACE_SECONDS = 0.7  # past the deadline, for the first finite enclosure


def search_range(
    premise: AuditQuery, term: f.Linear, gap: float, prover: Prover
) -> tuple[Range, dict[str, QueryResult], str | None]:
    """Bound `term` to within `gap` on the states that satisfy `premise`.

    Returns the range, the proofs of its bounds by part, and the reason if the gap was not reached.
    """

    def compute_enclosure() -> tuple[Floats, list[float]]:
        box = np.array(prover.build_problem(premise).box)
        terms = TermBounds(premise.graph, [term], prover.settings)
        return box, terms.compute_bounds(box, prover.get_remaining_seconds() / 4)[:, 0].tolist()

    try:
        box, (lower, upper) = run_until(prover.deadline + _GRACE_SECONDS, compute_enclosure)
    except DeadlineExceeded:
        return Range(-np.inf, np.inf), {}, TIMEOUT_REASON
    lower = -round_down_decimal(gap / 2 - lower, gap)
    upper = round_down_decimal(upper + gap / 2, gap)
    initial = prover.decide(premise, part=None, hints=[box.mean(axis=0)])
    if not initial.trace:
        return Range(lower, upper), {}, initial.reason
    traces = [initial.trace, *filter(None, map(premise.replay, prover.previous.points))]
    minimum_search = _MaximumSearch("low", premise, f.negate_term(term), prover, gap)
    minimum = minimum_search.find_maximum(traces, -lower, time_fraction=0.5)
    maximum_search = _MaximumSearch("high", premise, term, prover, gap)
    maximum = maximum_search.find_maximum(traces, upper, time_fraction=1.0)
    assert minimum.trace and maximum.trace
    value_range = Range(
        -minimum.upper_bound,
        maximum.upper_bound,
        (-minimum.attained, maximum.attained),
        (minimum.trace, maximum.trace),
    )
    proofs = {
        part: bracket.proof
        for part, bracket in (("low", minimum), ("high", maximum))
        if bracket.proof
    }
    return value_range, proofs, minimum.reason or maximum.reason


@dataclass(frozen=True)
class _MaximumSearch:
    """Maximises `term` subject to `premise`. `part` names the evidence."""

    part: str
    premise: AuditQuery
    term: f.Linear
    prover: Prover
    gap: float

    def find_maximum(
        self, traces: list[Trace], upper_bound: float, time_fraction: float
    ) -> Bracket:
        """Start from the best of `traces`, and use `time_fraction` of the remaining time."""
        initial = Bracket(*self._improve_trace(max(traces, key=self._evaluate_trace)), upper_bound)
        seconds = time_fraction * self.prover.get_remaining_seconds()
        return narrow_bracket(
            initial, self._query_above, self._improve_trace, self.gap, seconds, self.gap
        )

    def _query_above(self, limit: float, seconds: float) -> QueryResult:
        return self.prover.decide(
            self.premise.add_lower_limit(self.term, limit), seconds, self.part
        )

    def _evaluate_trace(self, trace: Trace) -> float:
        return self.premise.evaluate_term(self.term, trace)

    def _select_best_trace(self, trace: Trace, points: list[Floats]) -> Trace:
        return max(
            [trace, *filter(None, map(self.premise.replay, points))], key=self._evaluate_trace
        )

    def _improve_trace(self, trace: Trace) -> tuple[float, Trace]:
        """Run local searches from `trace` until one gains less than a tenth of the gap."""
        value = self._evaluate_trace(trace)
        if not self.prover.settings.attack:
            return value, trace
        rng = np.random.default_rng(self.prover.settings.seed)
        with suppress(DeadlineExceeded):
            for _ in range(_MAX_ATTACK_ROUNDS):
                attack = partial(self._run_attack, trace, value, rng)
                trace = run_until(self.prover.deadline, attack)
                previous_value = value
                value = self._evaluate_trace(trace)
                if value - previous_value < self.gap / 10:
                    break
        return value, trace

    def _run_attack(self, trace: Trace, value: float, rng: np.random.Generator) -> Trace:
        """Return the best of `trace`, at which the term is `value`, and one search's candidates."""
        query = self.premise.add_lower_limit(self.term, value)
        problem = self.prover.build_problem(query, computes_probabilities=True)
        if not len(problem):
            return trace
        search = LocalSearch(problem, rng, self.prover.deadline)
        trace = self._select_best_trace(trace, search.find_candidates(np.array(trace.point)))
        return self._select_best_trace(trace, search.refine_point(np.array(trace.point)))
