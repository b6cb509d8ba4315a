"""Which engine works on a reduced network next, and for how much work.

It never reads the clock, so one seed on one thread gives one search. A time limit only says how
much work is likely to be left.
"""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import partial

from verifier.attack.search import Attack
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.envelopes import compute_envelope_cost
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.tightening import tighten_by_trees
from verifier.dependency.analyser import DependencyAnalyser
from verifier.search.context import NumericalTie, SearchContext
from verifier.search.engine import Engine, RefinementNeeded, TighteningNeeded
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS, has_few_inputs
from verifier.search.input_split.engine import InputSplitSearch
from verifier.search.milp.engine import MilpSearch
from verifier.search.neuron_split.engine import ReluSplitSearch
from verifier.search.registry import Tightening, load_relu_search, load_root_tightening

_logger = logging.getLogger(__name__)

_FIRST_SPLITS, _GROWTH = 4, 3
# The share of the gap that a tightening leaves.
_FAST_SHARE, _RESTART_SHARE, _SLOW_SHARE = 0.5, 0.9, 0.97
_STEPLESS_ROUNDS = 4  # after these, every other round also optimises the betas of its splits
# With this many unstable ReLUs, the MILP is worth a long solve, and a time slice.
_MAX_LONG_MILP_RELUS, _MAX_MILP_RELUS = 150, 250
_LONG_MILP_WORK = 5.0  # where nothing else is making progress
_MAX_SLICE_WORK = 2.0
_RESTART_FACTOR = 4  # finer envelopes take about this many times the work of the root bounds
_ATTACK_SHARE = 0.08
_ANALYSIS_ENTRY_WORK = 7e-5  # ten times what the analysis of dependencies takes, for each weight
_MIN_ANALYSIS_WORK = 1.0


class Scheduler:
    """Each private generator yields after a time slice, so that other work can go on between."""

    def __init__(
        self,
        network: BoundedNetwork,
        context: SearchContext,
        root_work: float,
        can_refine: bool = False,
        attacked_network: BoundedNetwork | None = None,
        can_rebuild: bool = False,
    ) -> None:
        """`root_work`, that of the root bounds, sets the length of the first time slices.

        With `can_refine`, it raises RefinementNeeded where finer envelopes would help, and with
        `can_rebuild` also TighteningNeeded.
        `attacked_network` is the network before its envelopes, if it had any.
        """
        self._network = network
        self._context = context
        self._budget = context.budget
        self._root_work = root_work
        self._can_refine = can_refine
        self._can_rebuild = can_rebuild
        self._attacked_network = attacked_network
        self._relu_search: ReluSplitSearch | None = None
        self._uses_all_engines = context.settings.strategy == "auto"

    def iterate_slices(self) -> Iterator[str]:
        """Yield the stage of each time slice, until no disjunct can hold."""
        is_milp_only = self._context.settings.strategy in ("milp", "lp")
        pending_attack_work = 0.0
        start = self._budget.work
        for stage in self._alternate_with_milp() if is_milp_only else self._run_all_engines():
            network = self._network
            work = self._budget.work - start
            is_open = len(network.open_disjuncts) > 0
            if _logger.isEnabledFor(logging.DEBUG):
                counts = len(network.open_disjuncts), len(network.unstable)
                message = "%s: work %.3g, gap %.3g, %d open disjuncts, %d unstable ReLUs"
                _logger.debug(message, stage, work, network.gap, *counts)
            pending_attack_work += _ATTACK_SHARE * work
            if is_open and pending_attack_work > 1e-3:
                pending_attack_work -= self._run_attack(pending_attack_work)
            yield stage
            if not is_open:
                return
            start = self._budget.work

    def _alternate_with_milp(self) -> Iterator[str]:
        if self._context.settings.bounds != "auto":
            yield from self._tighten(load_root_tightening(self._context))
            yield from self._finish_with_milp()
        for tightening in self._iterate_tightenings():
            start, gap = self._budget.work, self._network.gap
            yield from self._tighten(tightening)
            work = self._budget.work - start
            # While tightening is still closing the gap, a long solve would be wasted.
            is_small = len(self._network.unstable) <= _MAX_LONG_MILP_RELUS
            if self._network.gap > (_RESTART_SHARE if is_small else _SLOW_SHARE) * gap:
                yield self._run_milp(_LONG_MILP_WORK + 20 * work)
            elif self._network.gap > _FAST_SHARE * gap and work > 0.2:
                yield self._run_milp(work / 2)

    def _run_all_engines(self) -> Iterator[str]:
        rounds = self._run_rounds()
        try:
            # Input splitting calls no extension, so it would bypass the technique under study.
            may_split_inputs = self._uses_all_engines and not self._context.extensions
            if may_split_inputs and has_few_inputs(self._network, MAX_SPLIT_INPUTS):
                yield from self._split_inputs(rounds)
            else:
                yield from rounds
        except NumericalTie:
            if self._can_refine:
                raise
        yield from self._finish_with_milp()  # it finds the best margin, wherever the ties are

    def _split_inputs(self, rounds: Iterator[str]) -> Iterator[str]:
        """The other engines' `rounds` get work as far as input splitting stalls."""
        search = InputSplitSearch(self._network, self._context)
        work_limit = 0.02
        pending_work = -20 * self._root_work  # about what their first round takes
        while True:
            open_share = search.open_share
            yield self._run_engine(search, work_limit)
            if work_limit > 0.1:
                is_stalled = search.open_share > 0.9 * open_share
                pending_work += work_limit if is_stalled else 0.1 * work_limit
            while pending_work > 0:
                start = self._budget.work
                stage = next(rounds)
                pending_work -= self._budget.work - start
                yield stage
            work_limit = min(1.5 * work_limit, _MAX_SLICE_WORK)

    def _run_rounds(self) -> Iterator[str]:
        """Split ReLUs, tighten, try the MILP, and repeat with more work for each."""
        round_work = self._root_work / 2
        tightenings = self._iterate_tightenings()
        if "bounds" in self._context.extensions:
            yield from self._tighten(next(tightenings))
        if "cuts" in self._context.extensions:  # a search on several disjuncts takes no cuts
            yield from self._split_hardest_disjuncts(round_work, 0)
        else:
            search = ReluSplitSearch(self._network, self._context)
            yield from self._split_relus(search, round_work, 0)
        for tightening in tightenings:
            needs_lps = self._relu_search and self._relu_search.has_used_lp
            if needs_lps and len(self._network.unstable) <= _MAX_LONG_MILP_RELUS:
                yield self._run_milp(_LONG_MILP_WORK + 20 * round_work)
            start, gap = self._budget.work, self._network.gap
            yield from self._tighten(tightening)
            work = self._budget.work - start
            round_work = max(work, 2 * round_work, 0.01)
            # A first tightening always gains much, so it says little about the next.
            if self._network.gap < _FAST_SHARE * gap and self._relu_search:
                continue
            # With no time for another tightening, or no gain from one, only the search is left.
            min_work = 2 * round_work if self._network.gap > _SLOW_SHARE * gap else 0.0
            if self._budget.expected_work - self._budget.work < 1.5 * _GROWTH * work:
                min_work = math.inf
            yield from self._split_hardest_disjuncts(round_work, min_work)
            is_small = len(self._network.unstable) <= _MAX_MILP_RELUS
            if self._uses_all_engines and round_work > 0.1 and is_small:
                yield self._run_milp(round_work / 2)

    def _split_hardest_disjuncts(self, round_work: float, min_work: float) -> Iterator[str]:
        """One at a time. If the hardest cannot be finished, the others can wait too."""
        while True:
            count = len(self._network.labels)
            network = self._network.select_disjuncts([int(self._network.gaps.argmax())])
            search = self._relu_search
            if not (search and _can_continue(search, network)):
                self._relu_search = search = None  # its memory is needed
                network = reduce_network(network, self._context)
                search = self._relu_search = self._create_relu_search(network, round_work)
            yield from self._split_relus(search, round_work, min_work)
            if len(self._network.labels) == count:
                return

    def _create_relu_search(self, network: BoundedNetwork, round_work: float) -> ReluSplitSearch:
        context = self._context
        dependencies = None
        analysis_work = max(_ANALYSIS_ENTRY_WORK * network.weights.nnz, _MIN_ANALYSIS_WORK)
        if context.settings.dependency_cuts and round_work > analysis_work:
            with context.measure_stage("dependencies"):
                dependencies = DependencyAnalyser(
                    network, context, context.rng
                ).find_global_dependencies(context.budget)
            context.add_counts(dependencies=len(dependencies))
        return load_relu_search(context.settings)(network, context, dependencies)

    def _iterate_tightenings(self) -> Iterator[Tightening | None]:
        if self._context.settings.bounds != "auto":
            yield load_root_tightening(self._context)
            yield from itertools.repeat(None)
        for index in itertools.count():
            splits = _FIRST_SPLITS * _GROWTH ** min(index, 20)
            steps = 0 if index < _STEPLESS_ROUNDS or index % 2 else 2
            yield partial(tighten_by_trees, splits=splits / (1 + 2 * steps), steps=steps)

    def _tighten(self, tightening: Tightening | None) -> Iterator[str]:
        if not tightening:
            return
        if self._should_rebuild_envelopes():
            has_coarse_pieces = (
                compute_envelope_cost(self._network, self._context) > self._network.gap
            )
            raise RefinementNeeded if has_coarse_pieces else TighteningNeeded
        with self._context.measure_stage("tightening"):
            self._set_network(tightening(self._network, self._context))
        self._context.report_root(self._network)
        yield "bounds"
        network = self._network
        if self._may_restart() and compute_envelope_cost(network, self._context) > network.gap / 3:
            raise RefinementNeeded

    def _may_restart(self) -> bool:
        """Whether there are finer envelopes, and the time to bound the root with them."""
        remaining_work = self._budget.expected_work - self._budget.work
        return self._can_refine and remaining_work > _RESTART_FACTOR * self._root_work

    def _should_rebuild_envelopes(self) -> bool:
        """Where most ReLUs are knots, a tree for each argument gains more than trees for them."""
        network = self._network
        if not self._may_restart() or self._context.settings.bounds != "auto":
            return False
        is_knot = network.origin[network.unstable] == -1
        has_many_inputs = network.input_count > MAX_SPLIT_INPUTS
        return has_many_inputs and self._can_rebuild and 2 * is_knot.sum() > len(is_knot)

    def _split_relus(
        self, search: ReluSplitSearch, round_work: float, min_work: float
    ) -> Iterator[str]:
        """Search for `min_work`, and on while the end looks nearer than a tightening's."""
        work = 0.0
        while (
            work <= min_work or search.estimate_remaining_work() < (_GROWTH + 1) * round_work - work
        ):
            work_limit = min(max(search.work, round_work / 16), _MAX_SLICE_WORK)
            work += work_limit
            yield self._run_engine(search, work_limit)
            if not search.leaf_count or (search.has_used_lp and min_work < math.inf):
                return

    def _run_milp(self, work_limit: float) -> str:
        return self._run_engine(MilpSearch(self._network, self._context), work_limit)

    def _finish_with_milp(self) -> Iterator[str]:
        while True:
            yield self._run_milp(math.inf)

    def _run_engine(self, engine: Engine, work_limit: float) -> str:
        """Drop the disjuncts that `engine` refutes, and return its stage."""
        with self._context.measure_stage(engine.stage):
            network = self._network.drop_labels(engine.run(work_limit))
            if network is not self._network:
                self._set_network(network)
        return engine.stage

    def _set_network(self, network: BoundedNetwork) -> None:
        is_open = len(network.open_disjuncts) > 0
        self._network = reduce_network(network, self._context) if is_open else network

    def _run_attack(self, work: float) -> float:
        """Return the work that it took."""
        context = self._context
        if not context.settings.attack:
            return work
        start = self._budget.work
        with context.measure_stage("attack"):
            attacked_network = self._attacked_network or self._network
            attack = Attack(attacked_network, context.rng, context.backend, context.ball)
            evaluation_count = attack.count_evaluations(work, self._budget)
            context.try_points(attack.explore_box(evaluation_count, self._budget), "attack")
        return self._budget.work - start


def _can_continue(search: ReluSplitSearch, network: BoundedNetwork) -> bool:
    """Whether `search` is for the disjunct of `network`, and its bounds are nearly as tight."""
    is_same_disjunct = search.network.labels.tolist() == network.labels.tolist()
    return is_same_disjunct and network.gap > _RESTART_SHARE * search.network.gap
