"""Starts a search from an earlier one's trees, cuts and multipliers, as IVAN and DeepInc do.

They are hints only. Every bound is computed again, so a wrong or damaged one costs only time.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.dual import DualBound
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.search_trees import SearchParameters, collect_bounds
from verifier.checker.fields import Rejected, read_floats, read_integers, require
from verifier.encodings.rows import build_cut_step, compute_facet_constants
from verifier.network.graph import RELU
from verifier.proof.steps import CutStep, IntervalStep, ReductionStep, StoredStep, TreeStep
from verifier.proof.tree_log import REFUTATION_CLAIM
from verifier.search.context import SearchContext
from verifier.search.neuron_split.engine import ReluSplitSearch
from verifier.search.reuse.saved_trees import SavedTrees, VariableMapping

_STAGE = "reuse"
_MALFORMED_STEP_ERRORS = Rejected, KeyError, TypeError, ValueError, IndexError, AttributeError
# An old tree is continued for a multiple of the work that bounding its leaves again took: the first
# factor in any case, and the second if its end is near.
_MIN_WORK_FACTOR, _MAX_WORK_FACTOR = 2, 15
_MIN_RESTORE_WORK = 0.02


class _ReplayState(NamedTuple):
    network: BoundedNetwork
    mapping: VariableMapping | None = None  # None before the earlier search's first reduction
    cut_multipliers: Floats = np.empty(0)


class SearchReplay:
    """`network` is the tightest network so far that still has all the open disjuncts."""

    def __init__(self, root: BoundedNetwork, context: SearchContext) -> None:
        """`root` is the whole network, with its root bounds."""
        self._context = context
        self._stable_phases = _find_stable_phases(root)
        self._open_searches: list[tuple[ReluSplitSearch, float]] = []  # and the work of restoring
        self.network = reduce_network(root, context)

    def iterate_slices(self) -> Iterator[str]:
        states = {-1: _ReplayState(self.network)}
        steps = self._context.earlier.steps
        with suppress(*_MALFORMED_STEP_ERRORS):
            last_use = {step["after"]: index for index, step in enumerate(steps)}
            for index, step in enumerate(steps):
                before = states.get(step["after"])
                if last_use[step["after"]] == index:
                    states.pop(step["after"], None)
                if before and (after := self._replay_step(step, before)) and index in last_use:
                    states[index] = after
                yield _STAGE
        for search, work in self._open_searches:
            while search.leaf_count and (
                search.work < _MIN_WORK_FACTOR * work
                or search.work + search.estimate_remaining_work() < _MAX_WORK_FACTOR * work
            ):
                with self._context.measure_stage(_STAGE):
                    search.run(min(max(search.work, 0.01), 1.0))
                yield _STAGE
            self.network = self.network.drop_labels(search.refuted_labels)

    def _replay_step(self, step: StoredStep, state: _ReplayState) -> _ReplayState | None:
        labels = np.intersect1d(step["disjuncts"], self.network.labels)
        indices = np.flatnonzero(np.isin(state.network.labels, labels))
        if not len(indices):
            return None
        network, mapping, multipliers = state
        network = network.select_disjuncts(indices)
        with self._context.measure_stage(_STAGE):
            if step["do"] == ReductionStep.action:
                network, mapping, multipliers = self._replay_reduction(network, step, not mapping)
            elif mapping and step["do"] == IntervalStep.action:
                network = propagate_intervals(network, self._context)
            elif mapping and step["do"] == CutStep.action:
                network, mapping, multipliers = self._replay_cuts(
                    network, mapping, multipliers, step
                )
            elif mapping and step["do"] == TreeStep.action:
                if step["claims"][0] == REFUTATION_CLAIM:
                    self._replay_refutation(network, mapping, multipliers, step)
                else:
                    network = self._replay_tightening(network, mapping, step)
        self.network = self.network.drop_labels(network.refuted_labels)
        network = network.select_disjuncts(network.open_disjuncts)
        if (
            step["do"] == ReductionStep.action
            and np.isin(self.network.labels, network.labels).all()
        ):
            self.network = network.drop_labels(np.setdiff1d(network.labels, self.network.labels))
        return _ReplayState(network, mapping, multipliers)

    def _replay_reduction(
        self, network: BoundedNetwork, step: StoredStep, is_first: bool
    ) -> _ReplayState:
        self._stable_phases |= _find_stable_phases(network)
        if not is_first and len(network.open_disjuncts):
            network = reduce_network(network, self._context)
        origins = enumerate(network.origin.tolist())
        row_by_origin = {origin: row for row, origin in origins if origin != -1}
        rows = [row_by_origin.get(origin, -1) for origin in step["origin"].tolist()]
        phases = [self._stable_phases.get(origin, 0) for origin in step["origin"].tolist()]
        return _ReplayState(network, VariableMapping(np.array(rows), np.array(phases)))

    def _replay_tightening(
        self, network: BoundedNetwork, mapping: VariableMapping, step: StoredStep
    ) -> BoundedNetwork:
        context = self._context
        last_target = int(mapping.new_index[step["targets"]].max())
        if last_target < network.input_count:
            return network
        dual = DualBound(network, context, network.get_layer(last_target).stop)
        saved = SavedTrees(step, mapping, dual)
        if not saved.signs.all():
            return network
        trees = saved.restore_trees(0, SearchParameters(0, 0), context)
        context.add_counts(reused_leaves=saved.leaf_count)
        bounds = trees.compute_tree_bounds()
        tightened = collect_bounds(dual.network, saved.targets, saved.signs, bounds, trees.log)
        return tightened.apply(dual.network, context.recorder)

    def _replay_refutation(
        self,
        network: BoundedNetwork,
        mapping: VariableMapping,
        multipliers: Floats,
        step: StoredStep,
    ) -> None:
        context = self._context
        saved = SavedTrees(step, mapping, DualBound(network, context, cut_multipliers=multipliers))
        is_one_tree = len(network.labels) == 1 and saved.signs.tolist() == [1]
        if is_one_tree and saved.targets[0] in network.get_atoms(0):
            start = context.budget.work
            search = ReluSplitSearch(network, context, saved=saved)
            context.add_counts(reused_leaves=saved.leaf_count)
            self._open_searches.append((search, _MIN_RESTORE_WORK + context.budget.work - start))

    def _replay_cuts(
        self,
        network: BoundedNetwork,
        mapping: VariableMapping,
        multipliers: Floats,
        step: StoredStep,
    ) -> _ReplayState:
        """The same coefficients, with the constants that make them hold now."""
        relus = mapping.new_index[read_integers(step, "relus", 0, len(mapping.new_index))]
        owners = np.repeat(np.arange(len(relus)), step["lengths"])
        columns = mapping.new_index[
            read_integers(step, "columns", 0, len(mapping.new_index), len(owners))
        ]
        is_operand = (columns >= 0) & (columns < relus[owners])
        values = read_floats(step, "values", len(owners))
        entries = values[is_operand], (owners[is_operand], columns[is_operand])
        kept = np.flatnonzero((relus >= 0) & (network.kind[relus] == RELU))
        operands = csr_array(entries, (len(relus), network.size))[kept]
        # A facet takes a share of each of its ReLU's weights.
        max_weight = np.abs(network.weights.data).max()
        require(np.abs(operands.data).max(initial=0) <= 2 * max_weight, "not a facet")
        matrix = operands + eye_array(network.size, format="csr")[relus[kept]]
        constants = compute_facet_constants(network, relus[kept], operands)
        rows = np.full(len(relus), -1)
        rows[kept] = network.size + np.arange(len(kept))
        added = read_floats(step, "prices", len(relus))[kept]
        if len(kept):
            extended = network.with_cuts(matrix, constants)
            recorded_step = build_cut_step(matrix, constants, added)
            self._context.recorder.record_step(network, extended, recorded_step)
            network = propagate_intervals(extended, self._context, extended.layers[-1])
        phases = np.r_[mapping.phase, np.zeros_like(rows)]
        mapping = VariableMapping(np.r_[mapping.new_index, rows], phases)
        return _ReplayState(network, mapping, np.r_[multipliers, added])


def _find_stable_phases(network: BoundedNetwork) -> dict[int, int]:
    """By each stable ReLU's index in the whole network."""
    is_stable = (network.lower >= 0) | (network.upper <= 0)
    rows = np.flatnonzero((network.kind == RELU) & is_stable)
    phases = np.where(network.upper[rows] <= 0, -1, 1)
    return dict(zip(network.origin[rows].tolist(), phases.tolist(), strict=True))
