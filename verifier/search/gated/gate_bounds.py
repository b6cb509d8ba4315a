"""Bounds on a gated network where some gates are decided, and the others are binaries.

The decision of an open gate is an extra input d in [0, 1]. Let delta = then - otherwise be proved
to lie in [L, U]. A selection is then otherwise + L d + relu(delta - L d - U (1 - d)), which is
exact at d = 0 and d = 1. The ranges are computed gate by gate, as each depends on earlier ones.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from verifier.arrays import Floats, Ints, Mask
from verifier.budget import DeadlineExceeded
from verifier.network.builder import ABSENT, Builder
from verifier.network.gates.masks import may_overflow_behind_mask
from verifier.network.gates.paths import (
    OPEN,
    GateAssignment,
    build_undecided_path,
    find_open_gates,
    get_gate_scores,
    propagate_decisions,
    unfold_paths,
)
from verifier.network.graph import RELU, STEP, Network
from verifier.search.context import SearchContext
from verifier.search.root_bounds import build_root, compute_root_bounds
from verifier.spec.formula import TRUE, Atom
from verifier.spec.gating import build_decision_atoms
from verifier.spec.problem import build_atom_rows, build_box_problem

_BIG_M_FACTOR = 1.125  # above 1, so that a constraint is not tight under the other decision
_MIN_GUESSED_GATES = 3


@dataclass(frozen=True, eq=False)
class BoundedAssignment(GateAssignment):
    ranges: Floats  # (lower, upper) x variables: of a gate's score, or of a selection's delta
    is_bounded: bool = False  # whether another pass of bounds would add nothing


class GateBounds:
    def __init__(self, network: Network, box: tuple[Floats, Floats], targets: Ints) -> None:
        """Only the gates that the variables `targets` depend on are analysed."""
        self.network = network
        self._box = box
        self._targets = targets
        unknown_ranges = np.full((2, network.size), np.nan)
        self.root = BoundedAssignment(build_undecided_path(network), (), unknown_ranges)
        with np.errstate(all="ignore"):
            self._may_overflow_behind_mask = may_overflow_behind_mask(network, *box)
        self.operands = np.zeros((3, network.size), np.int32)  # (condition, then, otherwise)
        self.is_boolean = (network.kind == STEP) | (self.root.known[:, 0] != OPEN)
        for rows, operands in network.selects:
            self.operands[:, rows] = operands
            self.is_boolean[rows] = self.is_boolean[operands[1:]].all(axis=0)

    @cached_property
    def midpoint_values(self) -> Floats:
        """The value of each variable at the midpoint of the box."""
        return self.network.evaluate(np.mean(self._box, axis=0)[None])[:, 0]

    def build_target_mask(self, state: BoundedAssignment) -> Mask:
        """Return a variables x 1 mask of the targets, and of the scores of the assumed gates."""
        scores, _ = get_gate_scores(self.network, np.array(state.assumed, int))
        mask = np.zeros((self.network.size, 1), bool)
        mask[self._targets] = True
        mask[scores] = True
        return mask

    def find_open_gates(self, state: BoundedAssignment) -> Ints:
        is_open = find_open_gates(self.network, state.known, self.build_target_mask(state))
        return np.flatnonzero(is_open)

    def branch_on_gate(self, state: BoundedAssignment, gate: int) -> list[BoundedAssignment]:
        """Return the two states in which `gate` decides 0 and 1."""
        children = []
        for decision in (0, 1):
            known = state.known.copy()
            known[gate] = decision
            known = propagate_decisions(self.network, known)
            children.append(BoundedAssignment(known, (*state.assumed, gate), state.ranges))
        return children

    def tighten_state(
        self, state: BoundedAssignment, context: SearchContext
    ) -> BoundedAssignment | None:
        """Run one pass of bounds. Return None if it refutes an assumed decision."""
        network = self.network
        relaxation = GateRelaxation(self, state, has_probes=True)
        gates = np.r_[relaxation.gates, state.assumed].astype(int)
        is_encoded = relaxation.variables[get_gate_scores(network, gates)[0]] != ABSENT
        gates = gates[is_encoded]
        atoms = []
        for decision in (0, 1):
            decisions = np.full(network.size, decision)
            atoms += build_decision_atoms(network, gates, decisions, relaxation.variables)
        lower, upper, atom_bounds = self._compute_bounds(relaxation.builder.build(), atoms, context)
        atom_bounds = atom_bounds.reshape(2, -1)
        known = state.known.copy()
        for decision, is_refuted in enumerate(atom_bounds > 0):
            if (known[gates[is_refuted]] == decision).any():
                return None
            known[gates[is_refuted]] = 1 - decision
        ranges = state.ranges.copy()
        ranges[:, gates] = atom_bounds[0], -atom_bounds[1]
        for rows, probes in relaxation.probes:
            ranges[:, rows] = _round_outward(lower[probes], upper[probes])
        ranges[0] = np.fmax(ranges[0], state.ranges[0])
        ranges[1] = np.fmin(ranges[1], state.ranges[1])
        has_new_decision = (known != state.known).any()
        # An overflow leaves ranges permanently unknown, and then only branching makes progress.
        is_stalled = np.array_equal(np.isfinite(ranges), np.isfinite(state.ranges))
        is_bounded = not has_new_decision and (is_encoded.all() or is_stalled)
        state = BoundedAssignment(
            propagate_decisions(network, known), state.assumed, ranges, bool(is_bounded)
        )
        if not is_encoded.all() and (known[gates] != OPEN).all():
            return self._confirm_midpoint_path(state, context)
        return state

    def _confirm_midpoint_path(
        self, state: BoundedAssignment, context: SearchContext
    ) -> BoundedAssignment:
        """Guess that each gate decides as at the box's midpoint, and confirm that in one pass.

        The bounds of a gate are valid if the guesses in all earlier layers are confirmed.
        """
        network = self.network
        gates = self.find_open_gates(state)
        if len(gates) < _MIN_GUESSED_GATES:
            return state
        guess = state.known.copy()
        guess[gates, 0] = self.midpoint_values[gates]
        guessed_state = BoundedAssignment(
            propagate_decisions(network, guess), tuple(gates.tolist()), state.ranges
        )
        relaxation = GateRelaxation(self, guessed_state)
        opposites = build_decision_atoms(network, gates, 1 - guess[:, 0], relaxation.variables)
        _, _, atom_bounds = self._compute_bounds(relaxation.builder.build(), opposites, context)
        is_confirmed = atom_bounds > 0
        layers = np.searchsorted(network.starts, gates, side="right")
        last_valid_layer = layers[~is_confirmed].min(initial=layers[-1])
        confirmed = gates[is_confirmed & (layers <= last_valid_layer)]
        known = state.known.copy()
        known[confirmed] = guess[confirmed]
        return replace(state, known=propagate_decisions(network, known))

    def tighten_to_fixed_point(
        self, state: BoundedAssignment, context: SearchContext
    ) -> BoundedAssignment | None:
        """Repeat `tighten_state` until it adds nothing. Return None if it refutes `state`."""
        tightened: BoundedAssignment | None = state
        while tightened and not tightened.is_bounded:
            tightened = self.tighten_state(tightened, context)
        return tightened

    def bound_atoms(self, atoms: Sequence[Atom], context: SearchContext) -> Floats:
        """Return (lower, upper) x `atoms`, over the targets. They are infinite on a timeout."""
        bounds = np.full(2 * len(atoms), -np.inf)
        rows, constants = build_atom_rows(atoms, self.network.size)
        with suppress(DeadlineExceeded):
            state = self.tighten_to_fixed_point(self.root, context) or self.root
            relaxation = GateRelaxation(self, state)
            if (relaxation.variables[self._targets] != ABSENT).all():
                builder = relaxation.builder
                sums = builder.add_linear_map(rows, relaxation.variables, constants).tolist()
                sides = [Atom((v,), (sign,), 0.0) for sign in (1.0, -1.0) for v in sums]
                _, _, bounds = self._compute_bounds(builder.build(), sides, context)
        return np.array([bounds[: len(atoms)], -bounds[len(atoms) :]])

    def _compute_bounds(
        self, network: Network, atoms: list[Atom], context: SearchContext
    ) -> tuple[Floats, Floats, Floats]:
        """Return lower and upper bounds on each z of `network`, and lower bounds on `atoms`."""
        gate_count = network.input_count - self.network.input_count
        box = np.r_[self._box[0], np.zeros(gate_count)], np.r_[self._box[1], np.ones(gate_count)]
        problem = build_box_problem(network, (*atoms, TRUE), [[len(atoms)]], *box)
        with context.measure_stage("bounds"):
            bounded, failure = compute_root_bounds(build_root(problem, box, context), context)
        if failure or (self._may_overflow_behind_mask and not context.is_real):
            # After an overflow, no bound holds for the model's values.
            infinite = np.full(network.size, np.inf)
            return -infinite, infinite, np.full(len(atoms), -np.inf)
        is_original = bounded.origin >= 0
        atom_bounds = bounded.lower[bounded.first_atom : -1]
        return bounded.lower[is_original], bounded.upper[is_original], atom_bounds


class GateRelaxation:
    """A network without gates. After the model's inputs, it has one for each open gate."""

    def __init__(
        self, bounds: GateBounds, state: BoundedAssignment, has_probes: bool = False
    ) -> None:
        """With `has_probes`, each delta feeds a ReLU, so that the root bounds include it."""
        network = bounds.network
        self._bounds = bounds
        self._state = state
        self._has_probes = has_probes
        self.gates = bounds.find_open_gates(state)
        self.builder = Builder(network.input_count + len(self.gates))
        self.probes: list[tuple[Ints, Ints]] = []  # selections, and the ReLUs on their deltas
        is_target = bounds.build_target_mask(state)
        paths = unfold_paths(network, state.known, is_target, self.builder, self._relax_rows)
        self.variables = paths[:, 0]  # for each original variable, its index here or ABSENT

    def build_constraints(self) -> list[Atom] | None:
        """Constrain each decision to be 0 or 1, and to agree with its gate's score.

        Return None if a score has no finite range.
        """
        network = self._bounds.network
        variables = self.variables
        assumed = np.array(self._state.assumed, int)
        scores, slacks = get_gate_scores(network, self.gates)
        all_scores = np.r_[scores, get_gate_scores(network, assumed)[0]]
        ranges = self._state.ranges[:, self.gates]
        if (variables[all_scores] == ABSENT).any() or not np.isfinite(ranges).all():
            return None
        atoms = build_decision_atoms(network, assumed, self._state.known[:, 0], variables)
        # relu(2 d - 1) equals d only at 0 and 1, so its phase is the gate's binary.
        binaries = self.builder.combine([variables[self.gates]], [2], -1, RELU)
        big_ms = _BIG_M_FACTOR * np.maximum(ranges * [[-1], [1]], 0)
        columns = variables[self.gates], binaries, variables[scores], slacks, *big_ms
        for d, binary, score, slack, lower_big_m, upper_big_m in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            integrality = Atom((d, binary), (1.0, -1.0), 0.0)
            atoms += integrality, integrality.get_opposite(strict=False)
            atoms.append(Atom((d, score), (-upper_big_m, 1.0), -slack))
            atoms.append(Atom((d, score), (lower_big_m, -1.0), -slack - lower_big_m))
        return atoms

    def _relax_rows(self, builder: Builder, rows: Ints, variables: Ints) -> Ints:
        """Add the open gates or selections `rows`. Return their indices, or ABSENT if unbounded."""
        bounds = self._bounds
        if bounds.network.kind[rows[0]] == STEP:
            return bounds.network.input_count + np.searchsorted(self.gates, rows)
        operands = bounds.operands[:, rows]
        is_boolean = bounds.is_boolean[rows]
        known = self._state.known[operands[1:], 0]
        min_then, min_otherwise = np.where(known == 1, 1.0, 0.0)
        max_then, max_otherwise = np.where(known == 0, 0.0, 1.0)
        boolean_ranges = min_then - max_otherwise, max_then - min_otherwise
        ranges = np.where(is_boolean, boolean_ranges, self._state.ranges[:, rows])
        terms = variables[operands]
        is_encoded = (terms != ABSENT).all(axis=0)
        if self._has_probes:
            is_probed = is_encoded & ~is_boolean
            probes = builder.combine([*terms[1:, is_probed]], [1, -1], kind=RELU)
            self.probes.append((rows[is_probed], probes))
        is_encoded &= np.isfinite(ranges).all(axis=0)
        d, then, otherwise = terms[:, is_encoded]
        lower, upper = ranges[:, is_encoded]
        is_varying = lower < upper
        relu_terms = [then[is_varying], otherwise[is_varying], d[is_varying]]
        widths = (upper - lower)[is_varying]
        relus = np.full(len(d), ABSENT)
        relus[is_varying] = builder.combine(relu_terms, [1, -1, widths], -upper[is_varying], RELU)
        result = np.full(len(rows), ABSENT)
        result[is_encoded] = builder.combine([otherwise, d, relus], [1, lower, 1])
        return result


def _round_outward(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """Round the bounds outward to a common grid of 20 bits, so that their difference is exact."""
    with np.errstate(invalid="ignore"):
        _, exponents = np.frexp(np.maximum(np.maximum(-lower, upper), 1e-30))
        step = 2.0 ** (exponents - 20)
        return np.floor(lower / step) * step, np.ceil(upper / step) * step
