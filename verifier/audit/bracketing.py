"""Brackets a maximum: traces raise its lower bound, and proofs lower its upper bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import ROUND_FLOOR, Decimal
from time import monotonic

from verifier.audit.query import Trace
from verifier.audit.query_result import QueryResult
from verifier.result import Verdict

_QUERY_TIME_FRACTION = 0.6  # of the time that is left, for one query
_STEP_GROWTH_FACTOR = 4


@dataclass(frozen=True)
class Bracket:
    attained: float  # the value at `trace`
    trace: Trace | None
    upper_bound: float  # proved only if `proof` is set
    proof: QueryResult | None = None
    reason: str | None = None  # of the latest undecided query

    def is_within(self, gap: float) -> bool:
        return self.proof is not None and self.upper_bound - self.attained <= gap


def narrow_bracket(
    bracket: Bracket,
    query_above: Callable[[float, float], QueryResult],
    improve_trace: Callable[[Trace], tuple[float, Trace]],
    gap: float,
    timeout: float,
    step_size: float,
    max_limit: float = math.inf,
) -> Bracket:
    """Narrow `bracket` to a width of `gap`, for at most `timeout` seconds.

    `query_above(limit, seconds)` searches for a trace whose value exceeds `limit`, and
    `improve_trace` returns a locally improved trace with its value. The first limit is `step_size`
    above the attained value, and no limit exceeds `max_limit`. The step grows with each further
    violation, up to a bisection. After an undecided query, only higher limits are tried.
    """
    deadline = monotonic() + timeout
    undecided_limit = -math.inf
    violation_count = 0
    while not bracket.is_within(gap) and (remaining_seconds := deadline - monotonic()) > 0:
        width = bracket.upper_bound - bracket.attained
        undecided_offset = undecided_limit - bracket.attained
        offset = min(step_size, width / 2)
        if undecided_offset > 0:
            if bracket.proof and width <= 2 * undecided_offset:
                break
            offset = max(
                min(math.sqrt(undecided_offset * width), 1000 * undecided_offset),
                1.5 * undecided_offset,
            )
        limit = min(round_down_decimal(bracket.attained + max(offset, gap), gap), max_limit)
        if limit <= undecided_limit or (bracket.proof and limit >= bracket.upper_bound):
            break
        result = query_above(limit, _QUERY_TIME_FRACTION * remaining_seconds)
        if result.is_proof:
            bracket = replace(bracket, upper_bound=limit, proof=result)
        elif result.trace:
            value, trace = improve_trace(result.trace)
            if value <= bracket.attained:
                break
            bracket = replace(bracket, attained=value, trace=trace)
            violation_count += 1
            if violation_count > 1:
                step_size *= _STEP_GROWTH_FACTOR
        else:
            bracket = replace(bracket, reason=result.reason)
            undecided_limit = limit
            if result.verdict is Verdict.ERROR:
                break
    return bracket


def round_down_decimal(value: float, gap: float) -> float:
    """Return a number with few digits that is below `value` by at most a third of `gap`."""
    if not math.isfinite(value):
        return value
    step = Decimal(10) ** math.floor(math.log10(gap / 4))
    return float((Decimal(value - gap / 64) / step).to_integral_value(ROUND_FLOOR) * step)
