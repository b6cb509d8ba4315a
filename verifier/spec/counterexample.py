"""Rounds an engine's candidate to the model's input types, and replays it against the query."""

from collections.abc import Iterator

import numpy as np

from verifier.arrays import Floats
from verifier.network.model import flatten_variables
from verifier.numerics.property_errors import CANDIDATE_BALL_FRACTIONS, CANDIDATE_GRID_BITS
from verifier.result import Counterexample
from verifier.spec.problem import Problem
from verifier.spec.query import Query


class CounterexampleValidator:
    def __init__(self, query: Query, problem: Problem) -> None:
        self._query = query
        self._box = problem.box
        self._has_one_box = problem.has_one_box
        self._input_types = [
            (copy[flatten_variables([port])], port.dtype)
            for model, copy in zip(query.models, query.copies, strict=True)
            for port in model.inputs
        ]
        is_input_atom = [
            0 <= max(atom.columns, default=-1) < problem.network.input_count
            for atom in problem.atoms
        ]
        self._is_polytope = any(is_input_atom)
        self._equalities = [
            problem.atoms[k] for k in np.flatnonzero(problem.equalities & is_input_atom)
        ]

    def compute_proof_box(self) -> tuple[Floats, Floats]:
        """Return the box, widened by rounding for inputs that have no representable value in it.

        If the disjuncts have different boxes, every input is widened.
        """
        corner = self._round_into_box(self._box[0])
        needs_widening = (self._round_to_input_types(corner) != corner) | (not self._has_one_box)
        lower, upper = np.where(needs_widening, self.compute_enclosing_box(), self._box)
        return lower, upper

    def compute_enclosing_box(self) -> tuple[Floats, Floats]:
        """Return a box that contains every input point both before and after rounding."""
        lower, upper = self._box
        return np.minimum(lower, self._round_to_input_types(lower)), np.maximum(
            upper, self._round_to_input_types(upper)
        )

    def confirm(self, point: Floats) -> Counterexample | None:
        """Return a counterexample at or near `point` that replays in onnxruntime, or None."""
        if not np.isfinite(point).all():
            return None
        return next(filter(None, map(self._query.replay, self._iterate_candidates(point))), None)

    def compute_margin(self, point: Floats) -> float:
        """Return the query's margin in onnxruntime, at the nearest representable point."""
        return self._query.compute_margin(self._round_into_box(point))

    def _iterate_candidates(self, point: Floats) -> Iterator[Floats]:
        point = np.clip(point, *self._box)
        if ball := self._query.ball:
            previous: Floats = np.empty(0)
            for fraction in CANDIDATE_BALL_FRACTIONS:
                inside = self._round_into_box(ball.project_points(point, fraction).clip(*self._box))
                if not np.array_equal(inside, previous):
                    yield inside
                previous = inside
        if self._query.declares_floats:
            # A limit is rounded to its type, and may then lie outside the query's decimal limit.
            # A point in the interior of the box satisfies both.
            lower = self._round_to_input_types(self._box[0], np.inf)
            upper = self._round_to_input_types(self._box[1], -np.inf)
            yield self._round_into_box(np.where(lower <= upper, point.clip(lower, upper), point))
        yield self._round_into_box(point)
        # A solver's vertex is often a round number plus an error within its tolerances.
        step = 2.0 ** np.ceil(np.log2(np.abs(self._box).max(axis=0) + 1e-300) - CANDIDATE_GRID_BITS)
        grid_point = self._round_into_box(np.clip(np.round(point / step) * step, *self._box))
        yield grid_point
        if self._is_polytope:
            yield self._solve_equalities(grid_point)
            yield point

    def _round_to_input_types(self, point: Floats, towards: float | None = None) -> Floats:
        """Round to the nearest value, and then take one step in the direction `towards`."""
        result = point.copy()
        with np.errstate(over="ignore"):
            for variables, dtype in self._input_types:
                values = point[variables].astype(dtype)
                result[variables] = (
                    values if towards is None else np.nextafter(values, dtype.type(towards))
                )
        return result

    def _round_into_box(self, point: Floats) -> Floats:
        """Round each input to the nearest representable value in the box, if there is one."""
        lower, upper = self._box
        rounded = self._round_to_input_types(point)
        rounded = np.where(
            rounded < lower,
            self._round_to_input_types(point, np.inf),
            np.where(rounded > upper, self._round_to_input_types(point, -np.inf), rounded),
        )
        return np.where((lower <= rounded) & (rounded <= upper), rounded, point)

    def _solve_equalities(self, point: Floats) -> Floats:
        """Solve each equality for a variable that no earlier one has used."""
        point = point.copy()
        used_columns = set[int]()
        for atom in self._equalities:
            terms = dict(zip(atom.columns, map(float, atom.coefficients), strict=True))
            face_distance = np.minimum(point - self._box[0], self._box[1] - point)
            if free_columns := terms.keys() - used_columns:
                pivot = max(free_columns, key=lambda column: face_distance[column])
                other_terms = sum(
                    c * point[column] for column, c in terms.items() if column != pivot
                )
                point[pivot] = (-float(atom.constant) - other_terms) / terms[pivot]
                used_columns.update(terms)
        return point
