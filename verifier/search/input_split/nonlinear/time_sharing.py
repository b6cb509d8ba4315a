"""Divides the work between input splitting on the unrelaxed network and the envelopes' search."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from verifier.attack.search import Attack
from verifier.network.nonlinear_operators import LINEAR, is_smooth
from verifier.proof.steps import SplitStep
from verifier.search.context import SearchContext, Undecided
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS
from verifier.search.input_split.nonlinear.engine import (
    NonlinearSplitSearch,
    create_nonlinear_search,
)
from verifier.search.root_bounds import RootNetwork

type RootSearch = Callable[[RootNetwork], Iterator[str]]  # yields the stage of each time slice

_FIRST_SLICE_WORK, _MAX_SLICE_WORK, _GROWTH = 0.02, 0.5, 1.5
_STALLED_SHARE = 0.97  # of the open boxes, that a slice leaves
_MIN_WORK, _MIN_ATTACK_WORK = 1e-6, 1e-3
_MIN_SMOOTH_SHARE = 0.1  # of the nonlinear rows


class _Schedule(NamedTuple):
    """The work that the others get for each unit of splitting."""

    envelope_share: float
    stalled_envelope_share: float
    attack_share: float  # the envelopes' search has an attack of its own
    head_start: float  # the envelopes' work that is withheld at first


_FEW_INPUTS = _Schedule(0.05, 1.0, 0.02, 0.1)
_MOSTLY_RELUS = _Schedule(1.0, 2.0, 0.0, 0.0)  # the ReLU kernel drops inactive neurons
_MANY_INPUTS = _Schedule(2.0, 20.0, 0.0, 0.0)


def refute_root(
    root: RootNetwork, search_envelopes: RootSearch, context: SearchContext
) -> Iterator[str]:
    """Yield the stage of each time slice, until one search has refuted every disjunct."""
    search = create_nonlinear_search(root, context) if _may_split_inputs(context) else None
    if search is None:
        yield from search_envelopes(root)
        return
    envelopes = _EnvelopeSearch(root, search_envelopes, context)
    try:
        yield from _alternate_searches(root, search, envelopes, context)
    except Undecided:
        yield from envelopes.bound_root()  # such as by the differences of two networks
        if not envelopes.is_complete:
            raise


def _may_split_inputs(context: SearchContext) -> bool:
    """It calls no extension and no survey technique, so it would bypass the one under study."""
    settings = context.settings
    has_wrapper = settings.stable_share or settings.abstraction
    return settings.strategy == "auto" and not context.extensions and not has_wrapper


class _EnvelopeSearch:
    """Its proof is a subgoal until it is complete, since the other search may finish first."""

    def __init__(self, root: RootNetwork, search: RootSearch, context: SearchContext) -> None:
        copy = root.restrict_box(np.array(root.network.box))
        self._network = root.network
        self._context = context
        self._subgoals = context.recorder.start_subgoals(root.network, [copy.network])
        self._slices: Iterator[str] | None = search(copy)
        self._pending_work = 0.0
        self._has_started = False
        self.is_complete = False

    def bound_root(self) -> Iterator[str]:
        """Run the first slice, which computes the root bounds, unless it has run."""
        if not self._has_started:
            yield from self.iterate_slices(_MIN_WORK - self._pending_work)

    def iterate_slices(self, work: float) -> Iterator[str]:
        """Go on for `work`, less what earlier slices overran. An undecided search stays stopped."""
        budget = self._context.budget
        self._pending_work += work
        while self._slices and self._pending_work > 0:
            slices, self._slices = self._slices, None
            self._has_started = True
            start = budget.work
            stage = None
            with suppress(Undecided):
                stage = next(slices, None)
                self.is_complete = stage is None
            self._pending_work -= budget.work - start
            if stage:
                self._slices = slices
                yield stage
            elif self.is_complete:
                no_split = SplitStep(row=np.zeros(1, int), points=np.empty(0))
                self._context.recorder.record_refutation(self._network, no_split, self._subgoals)


def _alternate_searches(
    root: RootNetwork,
    search: NonlinearSplitSearch,
    envelopes: _EnvelopeSearch,
    context: SearchContext,
) -> Iterator[str]:
    schedule = _choose_schedule(root, len(search.free_inputs))
    budget = context.budget
    work_limit = _FIRST_SLICE_WORK
    attack_work = 0.0
    yield from envelopes.iterate_slices(-schedule.head_start)
    while not envelopes.is_complete:
        open_share = search.open_share
        start = budget.work
        with context.measure_stage(search.stage):
            is_complete = len(search.run(work_limit)) > 0
        work = max(budget.work - start, work_limit)
        yield search.stage if search.box_count > 1 else "bounds"
        if is_complete:
            return
        attack_work += schedule.attack_share * work
        if context.settings.attack and attack_work > _MIN_ATTACK_WORK:
            attack_work -= _run_attack(root, attack_work, context)
        is_stalled = search.open_share > _STALLED_SHARE * open_share
        share = schedule.stalled_envelope_share if is_stalled else schedule.envelope_share
        yield from envelopes.iterate_slices(share * work)
        work_limit = min(_GROWTH * work_limit, _MAX_SLICE_WORK)


def _choose_schedule(root: RootNetwork, input_count: int) -> _Schedule:
    if input_count > MAX_SPLIT_INPUTS:
        return _MANY_INPUTS
    kind = root.network.kind
    has_few_smooth_rows = is_smooth(kind).sum() < _MIN_SMOOTH_SHARE * (kind != LINEAR).sum()
    return _MOSTLY_RELUS if has_few_smooth_rows else _FEW_INPUTS


def _run_attack(root: RootNetwork, work: float, context: SearchContext) -> float:
    """Return the work that it took."""
    budget = context.budget
    start = budget.work
    with context.measure_stage("attack"):
        attack = Attack(root.network, context.rng, context.backend, context.ball)
        points = attack.explore_box(attack.count_evaluations(work, budget), budget)
        context.try_points(points, "attack")
    return budget.work - start
