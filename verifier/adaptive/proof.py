"""Maximises the cost by branch and bound on the gates, the costliest decisions first."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from time import monotonic

import numpy as np

from verifier.adaptive.input_set import InputSet
from verifier.api.gate_analysis import GateAnalysis, GateState
from verifier.api.verification import verify_query
from verifier.arrays import Floats, Ints
from verifier.budget import Budget
from verifier.network.builder import ABSENT
from verifier.result import Verdict
from verifier.settings import Settings
from verifier.spec.formula import Atom

# With more open gates in shared layers than this, a search over binaries is faster than branching.
_MAX_PARALLEL_GATES = 4
_TIME_SLICE_FACTOR = 20  # the time slice of such a search, in passes of bounds
_MIN_MILP_TIME_SLICE = 2.0  # seconds
TIMEOUT_REASON = "the time limit was reached"


@dataclass(frozen=True)
class ProofProgress:
    """An immutable snapshot of the proof's results, which another thread may read."""

    worst: Floats | None
    bound: Fraction  # no input costs more; negative if the set has been shown to be empty
    reason: str | None  # why the bound is above the worst cost found
    nodes: int = 0


class CostProof:
    def __init__(
        self, inputs: InputSet, worst: Floats | None, settings: Settings, budget: Budget
    ) -> None:
        self._inputs = inputs
        self._cost_model = inputs.cost_model
        self._settings = settings
        self._budget = budget
        cost_variables = np.flatnonzero(self._cost_model.variable_costs)
        self._analysis = GateAnalysis(
            self._cost_model.network, inputs.proof_box, cost_variables, settings, budget.deadline
        )
        self.worst = worst
        self.nodes = 0
        self._undecided_reason: str | None = None  # of the state that has `_undecided_cost`
        self._worst_cost = self._undecided_cost = (
            Fraction(-1) if worst is None else self._cost_model.measure_cost(worst)
        )
        self._queue: list[tuple[Fraction, int, GateState]] = []
        self._order = count()
        self._pass_seconds = 0.0
        # Inconclusive searches may take as many seconds in total as the passes of bounds.
        self._search_allowance = 0.0
        self._push_state(self._analysis.root)

    def run(self, report: Callable[[ProofProgress], None]) -> None:
        """Call `report` after each node. Raises DeadlineExceeded."""
        report(self._get_progress())
        while self._queue and (cost_bound := -self._queue[0][0]) > self._worst_cost:
            self._budget.check()
            successors = self._expand_state(self._queue[0][2], cost_bound)
            heapq.heappop(self._queue)
            self.nodes += 1
            for state in successors:
                self._push_state(state)
            report(self._get_progress())

    def _get_progress(self) -> ProofProgress:
        bound = max(self._worst_cost, self._undecided_cost, *(-node[0] for node in self._queue[:1]))
        reason = self._undecided_reason if bound == self._undecided_cost else TIMEOUT_REASON
        return ProofProgress(
            self.worst, bound, None if bound == self._worst_cost else reason, self.nodes
        )

    def _push_state(self, state: GateState) -> None:
        heapq.heappush(
            self._queue, (-self._cost_model.bound_cost(state.known), -next(self._order), state)
        )

    def _expand_state(self, state: GateState, cost_bound: Fraction) -> list[GateState]:
        gates = self._analysis.find_open_gates(state)
        start = monotonic()
        if len(gates) and not state.is_bounded:
            tightened = self._analysis.tighten_state(state)
            self._pass_seconds = monotonic() - start
            self._search_allowance += self._pass_seconds
            return [tightened] if tightened else []
        if time_slice := self._compute_time_slice(gates):
            verdict, reason = self._search_costlier_input(
                state, len(gates) > 0, min(time_slice, self._budget.get_remaining_seconds())
            )
            if verdict in (Verdict.SAT, Verdict.UNSAT):
                return [state] if verdict is Verdict.SAT else []
            self._budget.check()
            self._search_allowance -= monotonic() - start
            if not len(gates):
                if cost_bound > self._undecided_cost:
                    self._undecided_cost = cost_bound
                    self._undecided_reason = reason or TIMEOUT_REASON
                return []
        return self._analysis.branch_on_gate(state, int(gates[0]))

    def _compute_time_slice(self, gates: Ints) -> float:
        """Return the seconds for which to search before branching on one of `gates`.

        Sequential gates loosen each other's bounds, so branching is better for those.
        """
        if not len(gates):
            return math.inf
        if self._settings.strategy == "milp":
            return max(_TIME_SLICE_FACTOR * self._pass_seconds, _MIN_MILP_TIME_SLICE)
        layers = np.searchsorted(self._cost_model.network.starts, gates, side="right")
        has_many_parallel_gates = len(gates) - len(np.unique(layers)) > _MAX_PARALLEL_GATES
        return (
            _TIME_SLICE_FACTOR * self._pass_seconds
            if has_many_parallel_gates and self._search_allowance > 0
            else 0.0
        )

    def _search_costlier_input(
        self, state: GateState, has_open_gates: bool, timeout: float
    ) -> tuple[Verdict, str | None]:
        """Search for an input with the decisions of `state` that costs more than `self.worst`."""
        encoding = self._analysis.encode_state(state)
        cost_model = self._cost_model
        if encoding is None:
            return Verdict.UNKNOWN, None
        atoms = list(encoding.constraints)
        if has_open_gates and self.worst is not None:
            cost_variables = np.flatnonzero(cost_model.variable_costs)
            assert (encoding.variables[cost_variables] != ABSENT).all()
            costs = np.bincount(
                encoding.variables[cost_variables], cost_model.variable_costs[cost_variables]
            )
            columns = np.flatnonzero(costs)
            scale = costs.max()
            min_extra_cost = float(
                self._worst_cost + cost_model.cost_resolution / 2 - cost_model.base
            )
            terms = tuple((-costs[columns] / scale).tolist())
            atoms.append(Atom(tuple(columns.tolist()), terms, min_extra_cost / scale))
        query = self._inputs.build_query(encoding.network, atoms, self._worst_cost)
        result = verify_query(lambda: query, max(timeout, 1e-3), self._settings)
        if result.unchecked_extensions:  # a cost has no certificate, so the proof is repeated
            settings = self._settings.without_unchecked_extensions()
            result = verify_query(lambda: query, max(timeout - result.seconds, 1e-3), settings)
        if result.counterexample:
            self.worst = np.array(result.counterexample.inputs)
            self._worst_cost = cost_model.measure_cost(self.worst)
        return result.verdict, result.reason
