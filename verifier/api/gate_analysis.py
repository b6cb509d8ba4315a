"""Bounds on the gates of an adaptive network, for a caller that branches on their decisions."""

from dataclasses import dataclass

from verifier.arrays import Array, Floats, Ints
from verifier.budget import Budget, count_usable_cores
from verifier.network.graph import Network
from verifier.search.context import create_context
from verifier.search.gated.gate_bounds import BoundedAssignment, GateBounds, GateRelaxation
from verifier.settings import Settings
from verifier.spec.formula import Atom


@dataclass(frozen=True, eq=False)
class GateState:
    """A partial assignment of decisions to the gates, with the bounds proved under it."""

    _decisions: BoundedAssignment

    @property
    def known(self) -> Array:
        """The decision table, as in `verifier.network.paths`."""
        return self._decisions.known

    @property
    def is_bounded(self) -> bool:
        """Whether `GateAnalysis.tighten_state` would add nothing."""
        return self._decisions.is_bounded


@dataclass(frozen=True, eq=False)
class GateEncoding:
    """A network without gates, with an extra input from 0 to 1 for each open gate."""

    network: Network
    variables: Ints  # for each variable of the gated network: its index here, or ABSENT
    constraints: tuple[Atom, ...]  # each extra input is 0 or 1, and agrees with its gate's score


class GateAnalysis:
    """Analyses the gates that the variables `targets` depend on, for the inputs in `box`."""

    def __init__(
        self,
        network: Network,
        box: tuple[Floats, Floats],
        targets: Ints,
        settings: Settings,
        deadline: float,
    ) -> None:
        budget = Budget(deadline, lambda: settings.limit_cores(count_usable_cores()))
        self._context = create_context(settings, budget)
        self._bounds = GateBounds(network, box, targets)
        self.root = GateState(self._bounds.root)

    def find_open_gates(self, state: GateState) -> Ints:
        """The undecided gates that the targets depend on, in topological order."""
        return self._bounds.find_open_gates(state._decisions)

    def branch_on_gate(self, state: GateState, gate: int) -> list[GateState]:
        """The two states in which `gate` decides 0 and 1."""
        return [GateState(child) for child in self._bounds.branch_on_gate(state._decisions, gate)]

    def tighten_state(self, state: GateState) -> GateState | None:
        """One pass of bounds. None if it refutes `state`. Raises DeadlineExceeded."""
        decisions = self._bounds.tighten_state(state._decisions, self._context)
        return None if decisions is None else GateState(decisions)

    def encode_state(self, state: GateState) -> GateEncoding | None:
        """An exact encoding of the network under `state`. None if a needed bound is infinite."""
        relaxed = GateRelaxation(self._bounds, state._decisions)
        constraints = relaxed.build_constraints()
        if constraints is None:
            return None
        return GateEncoding(relaxed.builder.build(), relaxed.variables, tuple(constraints))
