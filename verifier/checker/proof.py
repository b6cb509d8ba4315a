"""Checks a proof step by step, until every disjunct is refuted on the entire input set.

A proof is a list of goals, and a goal is a list of steps. Each step starts from the goal's initial
state or from the state after an earlier step, and may select a subset of its disjuncts. A step
that partitions the input set assigns each subproblem to a later goal.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.checker.box_relaxation import LayeredModel
from verifier.checker.boxes import check_boxes
from verifier.checker.curves import add_envelope
from verifier.checker.cuts import add_cuts
from verifier.checker.exact import ExactBounds
from verifier.checker.fields import Fields, Rejected, read_floats, read_integers, require
from verifier.checker.nonlinear_boxes import check_nonlinear_boxes
from verifier.checker.products import expand_products
from verifier.checker.reduction import reduce_system
from verifier.checker.system import (
    BOUND,
    FACTOR,
    OFFSET,
    System,
    is_linear_or_relu,
    propagate_intervals,
)
from verifier.checker.trees import check_trees
from verifier.network.enclosure import bound_operand_error, compute_enclosure
from verifier.network.graph import LINEAR, RELU
from verifier.spec.problem import Problem


class ProofState(NamedTuple):
    system: System
    disjuncts: dict[int, Ints]  # by label, the atom variables that the disjunct requires to be <= 0
    case: Problem | None = None  # None once the system is reduced, or has cuts
    origin: Ints | None = None  # with `case`, each variable's index in its network, or -1

    def find_refuted_disjuncts(self) -> set[int]:
        lower, upper = self.system.lower, self.system.upper
        if (lower > upper).any():
            return set(self.disjuncts)
        return {label for label, atoms in self.disjuncts.items() if lower[atoms].max() > 0}


class CheckedStep(NamedTuple):
    state: ProofState
    subproblems: list[System]  # that later goals must refute
    refuted: set[int]  # in addition to the disjuncts that the state's bounds refute


class ProofChecker:
    def __init__(
        self,
        problem: Problem,
        compute_box: Callable[[Problem], tuple[Floats, Floats]],
        is_real: bool,
        check_deadline: Callable[[], None],
    ) -> None:
        """`compute_box` returns the input box that a proof of some disjuncts must cover.

        Unless `is_real`, the proof must also cover the model's rounding errors.
        `check_deadline` is called periodically, and may raise to stop the check.
        """
        self._problem = problem
        self._compute_box = compute_box
        self._is_real = is_real
        self._check_deadline = check_deadline
        self._enclosure = compute_enclosure(problem.network)

    def check(self, goals: list[list[Fields]]) -> None:
        """Raise `Rejected` unless `goals` refute every disjunct of the problem."""
        pending: dict[int, ProofState | None] = {0: None}  # each goal's initial state
        for goal in range(len(goals)):
            require(goal in pending, f"goal {goal} belongs to no step")
            self._check_goal(goals, goal, pending)
        require(not pending, f"goal {min(pending, default=0)} is missing")

    def _check_goal(
        self, goals: list[list[Fields]], goal: int, pending: dict[int, ProofState | None]
    ) -> None:
        """Check `goals[goal]`, and replace its entry in `pending` with those of its subgoals."""
        initial_state = pending.pop(goal)
        unrefuted = set(initial_state.disjuncts if initial_state else range(len(self._problem)))
        states = {-1: initial_state}
        last_use = {step["after"]: index for index, step in enumerate(goals[goal])}
        for index, step in enumerate(goals[goal]):
            self._check_deadline()
            previous_state = states[step["after"]]
            if last_use[step["after"]] == index:
                del states[step["after"]]
            try:
                state, subproblems, refuted = self._check_step(step, previous_state)
                subgoals = read_integers(step, "goals", goal + 1, len(goals), len(subproblems))
            except Rejected as error:
                raise Rejected(f"goal {goal}, step {index}: {error}") from None
            for subgoal, system in zip(subgoals.tolist(), subproblems, strict=True):
                require(subgoal not in pending, f"goal {subgoal} is used twice")
                pending[subgoal] = state._replace(system=system)
            unrefuted -= refuted | state.find_refuted_disjuncts()
            states[index] = state if index in last_use else None
        if initial_state:
            unrefuted -= initial_state.find_refuted_disjuncts()
        require(not unrefuted, f"goal {goal} leaves disjunct {min(unrefuted, default=0)} open")

    def _check_step(self, step: Fields, previous_state: ProofState | None) -> CheckedStep:
        labels = read_integers(step, "disjuncts", 0, len(self._problem))
        is_set = 0 < len(labels) == len(set(labels.tolist()))
        require(is_set, "'disjuncts' is empty, or has a duplicate")
        if previous_state is None:
            require(step["do"] == "begin", f"the first step is '{step['do']}', expected 'begin'")
            return CheckedStep(self._build_initial_state(labels), [], set())
        system, disjuncts, case, origin = previous_state
        disjuncts = {label: disjuncts[label] for label in labels.tolist()}
        atoms = np.concatenate([*disjuncts.values()])
        # A counterexample satisfies the atoms that all the disjuncts share.
        system = system.restrict_rows(np.flatnonzero(np.bincount(atoms) == len(labels)), np.nan, 0)
        subproblems: list[System] = []
        refuted: set[int] = set()
        if step["do"] in ("cuts", "reduce", "boxes"):
            self._require_no_overflow(system, slice(None), origin)
        match step["do"]:
            case "intervals":
                start, stop = read_integers(step, "rows", 0, system.size + 1, 2).tolist()
                self._add_operand_error(system, slice(start, stop), origin)
                max_fan_out, unused_slack = np.zeros((2, system.size))
                propagate_intervals(system, start, stop, True, max_fan_out, unused_slack)
                self._require_no_overflow(system, slice(start, stop), origin)
            case "trees":
                system, subproblems = check_trees(system, step, self._check_deadline)
            case "cuts":
                system = add_cuts(system, step)
                case = origin = None
            case "envelope" | "products":
                if origin is None:
                    raise Rejected(f"'{step['do']}' cannot follow 'reduce' or 'cuts'")
                start, stop = read_integers(step, "rows", 0, system.size, 2).tolist()
                if step["do"] == "products":
                    system, added = expand_products(system, step)
                else:
                    system, added = self._add_envelope(system, step, slice(start, stop), origin)
                origin = np.insert(origin, [stop] * added, -1)
                disjuncts = {label: atoms + added for label, atoms in disjuncts.items()}
            case "reduce":
                system, new_index = reduce_system(system, step)
                case = origin = None
                require((new_index[atoms] >= 0).all(), "'fate' removes an atom")
                require(not step["shift"][atoms].any(), "'shift' is nonzero for an atom")
                disjuncts = {label: new_index[atoms] for label, atoms in disjuncts.items()}
            case "split":
                subproblems = _split_variable(system, step)
                refuted = set(disjuncts)
            case "boxes":
                subproblems = check_boxes(system, [*disjuncts.values()], step)
                refuted = set(disjuncts)
            case "nonlinear-boxes":
                model = self._build_layered_model(system, origin)
                check_nonlinear_boxes(model, [*disjuncts.values()], step, self._check_deadline)
                refuted = set(disjuncts)
            case "ties":
                refuted = self._refute_ties(ProofState(system, disjuncts, case))
            case step_kind:
                raise Rejected(f"unknown step '{step_kind}'")
        return CheckedStep(ProofState(system, disjuncts, case, origin), subproblems, refuted)

    def _build_initial_state(self, labels: Ints) -> ProofState:
        """Return the unreduced network and the atoms, on the box around the disjuncts `labels`."""
        case = self._problem.select(labels)
        network = case.network
        rounding_error = np.zeros((3, network.size))
        if not self._is_real:
            offset, factor, operand_factor, _, _ = self._enclosure
            rounding_error[BOUND] = np.where(offset + factor + operand_factor != 0, np.inf, 0)
            rounding_error[OFFSET] = np.where(operand_factor != 0, np.inf, offset)
            rounding_error[FACTOR] = factor
        lower = np.full(network.size, -np.inf)
        upper = np.full(network.size, np.inf)
        lower[: network.input_count], upper[: network.input_count] = self._compute_box(case)
        system = System(
            indptr=network.weights.indptr.astype(np.int32),
            indices=network.weights.indices.astype(np.int32),
            data=network.weights.data,
            bias=network.bias,
            kind=network.kind,
            fixed_error=np.zeros(network.size),
            rounding_error=rounding_error,
            lower=lower,
            upper=upper,
            input_count=network.input_count,
        )
        rows, constants = case.rows
        system = system.insert_rows(network.size, rows, constants, LINEAR, np.zeros(len(constants)))
        atoms = np.split(network.size + case.disjuncts.indices, case.disjuncts.indptr[1:-1])
        origin = np.r_[: network.size, np.full(len(constants), -1)]
        return ProofState(system, dict(zip(labels.tolist(), atoms, strict=True)), case, origin)

    def _build_layered_model(self, system: System, origin: Ints | None) -> LayeredModel:
        network = self._problem.network
        is_unchanged = origin is not None and np.array_equal(
            system.kind[: network.size], network.kind
        )
        require(is_unchanged, "'nonlinear-boxes' needs the network as it is after 'begin'")
        return LayeredModel(system, network.starts, None if self._is_real else self._enclosure)

    def _add_envelope(
        self, system: System, step: Fields, rows: slice, origin: Ints
    ) -> tuple[System, int]:
        self._require_no_overflow(system, rows, origin)
        model_rows = origin[rows][origin[rows] >= 0]
        error = self._enclosure.activation_error[model_rows].max(initial=0)
        return add_envelope(system, step, 0.0 if self._is_real else float(error))

    def _add_operand_error(self, system: System, rows: slice, origin: Ints | None) -> None:
        """Set the OFFSET of `rows` in place, where it depends on their operands' bounds."""
        if origin is None or self._is_real:
            return
        operand_rate = np.where(origin[rows] >= 0, self._enclosure.operand_rate[origin[rows]], 0)
        if operand_rate.any():
            magnitudes = np.fmax(system.upper, np.where(system.kind == RELU, 0, -system.lower))
            magnitudes[~is_linear_or_relu(system.kind)] = np.inf
            indptr = system.indptr[rows.start : rows.stop + 1]
            error = bound_operand_error(operand_rate, indptr, system.indices, magnitudes)
            offset = self._enclosure.base[origin[rows]] + error
            np.copyto(system.rounding_error[OFFSET, rows], offset, where=operand_rate > 0)

    def _require_no_overflow(self, system: System, rows: slice, origin: Ints | None) -> None:
        """Check `rows`. Every step that may give a variable its first bounds must call this."""
        if origin is not None and not self._is_real:
            magnitudes = np.maximum(-system.lower[rows], system.upper[rows])
            is_finite = magnitudes < self._enclosure.max_bound[origin[rows]]
            require((is_finite | (origin[rows] < 0)).all(), "the model may overflow")

    def _refute_ties(self, state: ProofState) -> set[int]:
        """Return the disjuncts that have a strict atom whose minimum is exactly 0."""
        system, disjuncts, case, _ = state
        if not (case and ExactBounds.applies_to(case.network)):
            raise Rejected("'ties' needs a small, unreduced ReLU network")
        is_exact = self._is_real or not system.rounding_error[BOUND].any()
        require(is_exact, "'ties' needs a model with no rounding error")
        exact_bounds = ExactBounds(
            case.network, system.lower[: system.input_count], system.upper[: system.input_count]
        )
        is_refuted = np.array([exact_bounds.is_refuted(atom) for atom in case.atoms])
        first_atom = case.network.size
        return {label for label, atoms in disjuncts.items() if is_refuted[atoms - first_atom].any()}


def _split_variable(system: System, step: Fields) -> list[System]:
    """Return a system for each interval into which the values `at` divide the variable `row`."""
    row = read_integers(step, "row", 0, system.size, 1)
    split_values = np.sort(read_floats(step, "at", None))
    intervals = zip([np.nan, *split_values], [*split_values, np.nan], strict=True)
    return [system.restrict_rows(row, lower, upper) for lower, upper in intervals]
