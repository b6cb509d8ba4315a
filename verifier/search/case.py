"""One input box with its disjuncts, from the first attack to the end of the search."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from verifier.arrays import Floats
from verifier.attack.descent import StepSchedule
from verifier.attack.runtime_search import search_with_runtime
from verifier.attack.search import Attack
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.differential_bounds import bound_by_differences
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.row_errors import BOUND
from verifier.budget import DeadlineExceeded
from verifier.checker.exact import ExactBounds
from verifier.proof.recorder import Purpose
from verifier.proof.steps import TieStep
from verifier.result import Counterexample
from verifier.search.context import LooseProblem, NumericalTie, SearchContext, Undecided
from verifier.search.engine import RefinementNeeded, TighteningNeeded
from verifier.search.input_split.nonlinear.time_sharing import refute_root
from verifier.search.refinement import BisectionNeeded, RefinementLevel
from verifier.search.registry import load_root_method, wrap_strategy
from verifier.search.reuse.engine import SearchReplay
from verifier.search.root_bounds import RootNetwork, build_root, compute_root_bounds
from verifier.search.scheduler import Scheduler
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem import Problem
from verifier.spec.query import Query

_FIRST_ATTACK_EVALUATIONS = 1000
_RUNTIME_OPERATIONS = 1e9  # multiply-adds, for the search with onnxruntime
_MIN_RUNTIME_EVALUATIONS, _MAX_RUNTIME_EVALUATIONS, _MAX_RUNTIME_REPLAYS = 200, 3000, 200
_MAX_REPEATED_WORK = 2.0  # after root bounds that took more, a search comes before tighter ones
_SHORT_DESCENT = StepSchedule(30, 0.05, 0.002)


def refute_case(query: Query, problem: Problem, context: SearchContext) -> Iterator[str]:
    """Yield the stage of each time slice, until no disjunct of `problem` can hold."""
    validator = CounterexampleValidator(query, problem)
    confirm = partial(_confirm_candidate, validator, problem)
    context = replace(context.with_validator(confirm), ball=query.ball)
    root = build_root(problem, validator.compute_proof_box(), context)
    _attack_root(query, root.network, context)
    try:
        yield from refute_root(root, partial(_search_envelopes, query, problem, context), context)
    except Undecided:
        _search_with_runtime(validator, problem, context)
        raise


def _search_envelopes(
    query: Query, problem: Problem, context: SearchContext, root: RootNetwork
) -> Iterator[str]:
    """Search `root` as a ReLU network, and refine its envelopes where they prevent a proof."""
    pending_levels = [RefinementLevel.create_first(root, context.settings)]
    while pending_levels:
        level = pending_levels.pop()
        try:
            yield from _refute_level(query, problem, level, context)
        except BisectionNeeded:
            pending_levels += level.bisect_box(context.recorder)
            yield "bounds"
        except TighteningNeeded:
            pending_levels.append(level.tighten_arguments())
        except RefinementNeeded:
            pending_levels += level.list_refinements(context.recorder)
        except Undecided as undecided:
            if not (isinstance(undecided, NumericalTie) and level.can_refine):
                raise
            pending_levels += level.list_refinements(context.recorder)


def _confirm_candidate(
    validator: CounterexampleValidator, problem: Problem, point: Floats
) -> Counterexample | None:
    """Raise LooseProblem if `point` shows that `problem` has no proof, but does not replay."""
    counterexample = validator.confirm(point)
    if problem.is_loose and not counterexample and problem.is_satisfied_at(point):
        raise LooseProblem
    return counterexample


def _attack_root(query: Query, network: BoundedNetwork, context: SearchContext) -> None:
    """Try an earlier search's counterexample, and then sample."""
    earlier = context.earlier.counterexample
    point = None
    if earlier is not None and len(earlier) == len(query.inputs):
        point = np.zeros(network.input_count)
        point[query.inputs] = earlier
        context.try_points([point], "reuse")
    if not context.settings.attack:
        return
    with context.measure_stage("attack"):
        attack = Attack(network, context.rng, ball=context.ball)
        if point is not None:  # new weights move a counterexample a little
            disjuncts = np.arange(len(network.labels))
            starts = np.tile(point.clip(*network.box), (len(disjuncts), 1))
            points = attack.improve_points(starts, disjuncts, _SHORT_DESCENT, context.budget)
            context.try_points(points, "reuse")
        context.try_points(attack.explore_box(_FIRST_ATTACK_EVALUATIONS, context.budget), "attack")


def _search_with_runtime(
    validator: CounterexampleValidator, problem: Problem, context: SearchContext
) -> None:
    """The bounds cannot exclude a counterexample that is due to rounding. Look for one."""
    if not context.settings.attack:
        return

    def compute_margin(point: Floats) -> float:
        context.budget.check()
        return validator.compute_margin(point)

    affordable_count = _RUNTIME_OPERATIONS / (problem.network.weights.nnz + 1)
    count = int(np.clip(affordable_count, _MIN_RUNTIME_EVALUATIONS, _MAX_RUNTIME_EVALUATIONS))
    starts = [point for point in context.candidates if np.isfinite(point).all()]
    points = search_with_runtime(compute_margin, problem.box, starts, count, context.rng)
    with context.measure_stage("attack"), suppress(DeadlineExceeded):
        context.try_points(islice(points, _MAX_RUNTIME_REPLAYS), "attack")


def _refute_level(
    query: Query, problem: Problem, level: RefinementLevel, context: SearchContext
) -> Iterator[str]:
    start = context.budget.work
    with context.measure_stage("bounds"):
        network = _bound_root(query, problem, level, context)
        context.report_root(network)
        if not len(network.open_disjuncts):
            return
        root_work = context.budget.work - start
        context.recorder.start_root(network, Purpose.SAVED_SEARCH)  # the rest is quick to redo
        replay = SearchReplay(network, context) if context.earlier.steps else None
        network = replay.network if replay else reduce_network(network, context)
    if level.is_smooth:
        yield "bounds"
    if replay:
        yield from replay.iterate_slices()
        network = replay.network
        if not len(network.labels):
            return
    smooth_network = level.root.network if level.is_smooth else None

    def schedule_engines(part: BoundedNetwork, part_context: SearchContext) -> Iterator[str]:
        attacked_network = smooth_network if part is network else None
        scheduler = Scheduler(
            part, part_context, root_work, level.can_refine, attacked_network, level.can_tighten
        )
        return scheduler.iterate_slices()

    yield from wrap_strategy(context.settings, schedule_engines)(network, context)


def _bound_root(
    query: Query, problem: Problem, level: RefinementLevel, context: SearchContext
) -> BoundedNetwork:
    method = load_root_method(context.settings)
    start = context.budget.work
    for effort in level.list_efforts():
        network, failure = compute_root_bounds(
            level.root, context, method, level.piece_count, effort
        )
        is_slow = context.budget.work - start > _MAX_REPEATED_WORK
        if not failure and (is_slow or not len(network.open_disjuncts)):
            break
    if failure:
        raise BisectionNeeded if level.can_bisect else Undecided(failure)
    if len(network.open_disjuncts):
        network = _drop_exact_ties(problem, network, context)
    if len(network.open_disjuncts) and not context.is_certifiable_only:
        narrower = bound_by_differences(network, query, level.root.rounding, context)
        # A certificate has no step for them, so they must repay a second search.
        if len(narrower.open_disjuncts) < len(network.open_disjuncts):
            return narrower
    return network


def _drop_exact_ties(
    problem: Problem, network: BoundedNetwork, context: SearchContext
) -> BoundedNetwork:
    """Refute in rational arithmetic the strict atoms whose least value is exactly 0."""
    has_rounding = network.errors.rounding[BOUND].any()
    is_strict = any(atom.strict for atom in problem.atoms)
    if not is_strict or has_rounding or not ExactBounds.applies_to(problem.network):
        return network
    exact = ExactBounds(problem.network, *network.box)
    is_refuted_atom = np.array([exact.is_refuted(atom) for atom in problem.atoms])
    is_refuted = network.disjuncts @ is_refuted_atom > 0
    if is_refuted.any():
        refuted = network.select_disjuncts(np.flatnonzero(is_refuted))
        context.recorder.record_refutation(refuted, TieStep())
    return network.select_disjuncts(np.flatnonzero(~is_refuted))
