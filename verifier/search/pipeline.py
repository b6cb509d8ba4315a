"""Decides a query: divides it into cases, searches them, and builds the result."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from verifier.budget import DeadlineExceeded
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.gates.masks import MASKED_OVERFLOW, may_overflow_behind_mask
from verifier.network.gates.paths import TooManyPaths
from verifier.proof.saved_search import EarlierSearch
from verifier.result import Result, Verdict
from verifier.search.argument_bounds import ArgumentEffort
from verifier.search.case import refute_case
from verifier.search.context import (
    CounterexampleFound,
    LooseProblem,
    NumericalTie,
    SearchContext,
    Undecided,
)
from verifier.search.gated.path_groups import decide_in_groups
from verifier.search.parts import select_part
from verifier.search.root_bounds import build_root, compute_root_bounds
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem import Problem
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import Query
from verifier.spec.vacuity import is_vacuous

# The timeout of a search that explains a tie, as a minimum and a multiple of the first's work.
_MIN_REAL_SECONDS = 10.0
_TIMEOUT_FACTOR = 10
_MAX_CASE_DISJUNCTS = 128
_MAX_SCREENED_DISJUNCTS = 2048
_CONCURRENT_CASES = 8  # so that a hard case does not delay another's counterexample


def decide_query(query: Query, context: SearchContext) -> Result:
    """Decide `query`, or raise DeadlineExceeded. The caller adds the time and the statistics."""
    start = context.budget.work
    try:
        result = _decide_paths(query, context)
    except NumericalTie as tie:
        if context.is_real:
            return Result(Verdict.UNKNOWN, reason=str(tie))
        return _explain_tie(query, context, context.budget.work - start)
    except Undecided as undecided:
        return Result(Verdict.UNKNOWN, reason=str(undecided))
    if result.verdict is not Verdict.UNSAT:
        return result
    result = replace(result, arithmetic="real" if context.is_real else _get_type_name(query))
    if is_vacuous(query.unsafe):
        warning = "no input meets the property's conditions, whatever the network computes"
        return replace(result, vacuous=True, warnings=(warning,))
    result = result.with_unchecked_extensions(context.list_unchecked_extensions())
    part = context.settings.part
    return replace(result, part=part) if part and part[1] > 1 else result


def _get_type_name(query: Query) -> str:
    return FLOAT_TYPES[query.network.roundoff].name


def _explain_tie(query: Query, context: SearchContext, work: float) -> Result:
    """Decide `query` over the reals, to report whether that holds. `work` is that of the tie."""
    cause = f"the best margin is within the worst case of {_get_type_name(query)} rounding"
    budget = context.budget.with_time_limit(max(_MIN_REAL_SECONDS, _TIMEOUT_FACTOR * work))
    settings = replace(context.settings, arithmetic="real")
    unrecorded = replace(context.without_recording(), earlier=EarlierSearch())
    try:
        result = _decide_paths(query, replace(unrecorded, settings=settings, budget=budget))
    except Undecided:
        finding = "it is a numerical tie over the real numbers too, so move the threshold"
    except DeadlineExceeded:
        finding = "there was no time to decide it over the real numbers, as arithmetic=real would"
    else:
        if result.verdict is Verdict.SAT:
            return result
        subject = "this part" if settings.part else "the property"
        finding = f"{subject} holds over the real numbers; set arithmetic=real to accept that"
        if labels := context.list_unchecked_extensions():
            finding += f" (assuming the soundness of {' and '.join(labels)})"
    return Result(Verdict.UNKNOWN, reason=f"{cause}, and no counterexample was found; {finding}")


def _decide_paths(query: Query, context: SearchContext) -> Result:
    """Return a `sat` or an `unsat` result for `query`, or raise Undecided."""
    try:
        problem = build_problem(query)
    except TooManyPaths:
        return decide_in_groups(query, context.without_recording(), _decide_paths)
    if not len(problem):
        return Result(Verdict.UNSAT, decided_by="bounds")
    if not problem.is_loose:
        return _decide_problem(query, problem, context)
    if not context.settings.part:  # all parts must divide the same problem
        with suppress(Undecided, LooseProblem):
            return _decide_problem(query, problem, context)
    context.recorder.restart_with_probabilities()
    return _decide_paths(replace(query, computes_probabilities=True), context)


def _decide_problem(query: Query, problem: Problem, context: SearchContext) -> Result:
    if context.settings.part:
        problem = select_part(problem, *context.settings.part)
    try:
        with np.errstate(all="ignore"):  # an overflow gives a NaN, which proves nothing
            stage = refute_problem(query, problem, context)
            if query.network.is_gated and not context.is_real:
                box = CounterexampleValidator(query, problem).compute_enclosing_box()
                if may_overflow_behind_mask(query.network, *box):
                    raise Undecided(MASKED_OVERFLOW)
    except CounterexampleFound as signal:
        return Result(Verdict.SAT, decided_by=signal.stage, counterexample=signal.counterexample)
    return Result(Verdict.UNSAT, decided_by=stage)


def refute_problem(query: Query, problem: Problem, context: SearchContext) -> str:
    """Refute the cases of `problem` in round-robin order, and return the final proof stage."""
    cases = (refute_case(query, case, context) for case in _iterate_cases(query, problem, context))
    running: deque[tuple[Iterator[str], str]] = deque()  # each with its latest stage
    final_stage = "bounds"
    failure: Undecided | None = None
    while True:
        running.extend((case, "bounds") for case in islice(cases, _CONCURRENT_CASES - len(running)))
        if not running:
            break
        context.budget.check()
        case, stage = running.popleft()
        try:
            running.append((case, next(case)))
        except StopIteration:
            final_stage = final_stage if stage == "bounds" else stage
        except Undecided as undecided:  # another case may still have a counterexample
            if not (failure and isinstance(undecided, NumericalTie)):
                failure = undecided.without_traceback()
    if failure:
        raise failure.without_traceback()
    return final_stage


def _iterate_cases(query: Query, problem: Problem, context: SearchContext) -> Iterator[Problem]:
    """Yield subproblems with one box and few disjuncts. Shared bounds screen larger groups."""
    stack = [problem]
    while stack:
        context.budget.check()
        group = stack.pop()
        if group.has_one_box and len(group) <= _MAX_CASE_DISJUNCTS:
            yield group
            continue
        if _CONCURRENT_CASES < len(group) <= _MAX_SCREENED_DISJUNCTS:
            with context.measure_stage("bounds"):
                box = CounterexampleValidator(query, group).compute_proof_box()
                network, failure = compute_root_bounds(
                    build_root(group, box, context), context, effort=ArgumentEffort()
                )
            group = group if failure else group.select(network.open_disjuncts)
        if len(group):
            stack += group.bisect()[::-1] if len(group) > 1 else [group]
