"""The form that every engine works on: equations, bounds, errors and a property."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints, Sparse
from verifier.bounds.disjunction import Disjunction
from verifier.bounds.row_errors import RowErrors
from verifier.bounds.system import LayeredSystem, append_rows
from verifier.network.graph import LINEAR, RELU, slice_rows
from verifier.numerics.boxes import bisect_box
from verifier.spec.problem import Problem


@dataclass(frozen=True, eq=False)
class Bounds:
    """lower <= z <= upper on every run that is a counterexample."""

    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False)
class BoundedNetwork:
    """z = weights @ v + bias, to within `error`; v = activate(kind, z); lower <= z <= upper."""

    system: LayeredSystem
    bounds: Bounds
    errors: RowErrors
    disjunction: Disjunction

    @property
    def weights(self) -> Sparse:
        return self.system.weights

    @property
    def bias(self) -> Floats:
        return self.system.bias

    @property
    def kind(self) -> Array:
        return self.system.kind

    @property
    def origin(self) -> Ints:
        return self.system.origin

    @property
    def layers(self) -> list[slice]:
        return self.system.layers

    @property
    def lower(self) -> Floats:
        return self.bounds.lower

    @property
    def upper(self) -> Floats:
        return self.bounds.upper

    @property
    def error(self) -> Floats:
        return self.errors.total

    @property
    def disjuncts(self) -> Sparse:
        return self.disjunction.matrix

    @property
    def labels(self) -> Ints:
        return self.disjunction.labels

    @property
    def size(self) -> int:
        return len(self.system.bias)

    @property
    def input_count(self) -> int:
        return int(self.system.starts[1])

    @property
    def first_atom(self) -> int:
        return int(self.system.starts[-2])

    @property
    def box(self) -> tuple[Floats, Floats]:
        return self.lower[: self.input_count], self.upper[: self.input_count]

    @property
    def unstable(self) -> Ints:
        return np.flatnonzero((self.kind == RELU) & (self.lower < 0) & (self.upper > 0))

    @property
    def splittable(self) -> Ints:
        """The unstable ReLUs, and those with a bound of exactly 0, which marks a split."""
        return np.flatnonzero((self.kind == RELU) & (self.lower <= 0) & (self.upper >= 0))

    @property
    def value_bounds(self) -> tuple[Floats, Floats]:
        """Bounds on v, for a network of linear rows and ReLUs."""
        floor = np.where(self.kind == RELU, 0, -np.inf)
        return np.maximum(self.lower, floor), np.maximum(self.upper, floor)

    @property
    def open_disjuncts(self) -> Ints:
        """The indices of those that the bounds do not refute. Bounds that cross refute all."""
        if (self.lower > self.upper).any():
            return np.empty(0, int)
        is_positive = self.lower[self.first_atom :] > 0
        if not is_positive.any():
            return np.arange(len(self.labels))
        return np.flatnonzero(self.disjuncts @ is_positive == 0)

    @property
    def refuted_labels(self) -> Ints:
        return np.delete(self.labels, self.open_disjuncts)

    @property
    def gaps(self) -> Floats:
        """How far below 0 the bounds let each disjunct's largest atom go."""
        lower = self.lower[self.first_atom + self.disjuncts.indices]
        return np.asarray(-np.maximum.reduceat(lower, self.disjuncts.indptr[:-1]))

    @property
    def gap(self) -> float:
        return float(self.gaps.max(initial=0))

    @property
    def input_constraints(self) -> Ints:
        """The atoms on the inputs alone that every disjunct has. Bounds may assume them."""
        counts = np.bincount(self.disjuncts.indices, minlength=self.size - self.first_atom)
        indptr, indices, _ = self.system.arrays
        shared = self.first_atom + np.flatnonzero(counts == max(len(self.labels), 1))
        reads_inputs_only = [
            (indices[indptr[atom] : indptr[atom + 1]] < self.input_count).all() for atom in shared
        ]
        return np.asarray(shared[np.array(reads_inputs_only, bool)])

    def get_layer_indices(self, rows: Ints) -> Ints:
        """The inputs are layer 0."""
        return np.searchsorted(self.system.starts, rows, side="right") - 1

    def get_layer(self, row: int) -> slice:
        index = self.get_layer_indices(np.asarray(row))
        return slice(*self.system.starts[index : index + 2].tolist())

    def get_atoms(self, disjunct: int) -> Ints:
        start, stop = self.disjuncts.indptr[disjunct : disjunct + 2]
        return np.asarray(self.first_atom + self.disjuncts.indices[start:stop])

    def compute_padded_error(self, relative_error: float) -> Floats:
        """`error`, plus `relative_error` of each row's terms, for formulas that round the row."""
        max_magnitude = np.maximum(np.abs(self.lower), np.abs(self.upper))
        absolute_sum = abs(self.weights) @ max_magnitude + np.abs(self.bias)
        return np.asarray(self.error + relative_error * absolute_sum)

    def to_original_input(self, point: Floats) -> Floats:
        result = self.system.centre.copy()
        result[self.origin[: self.input_count]] += point
        return result

    def intersect_bounds(self, lower: Floats, upper: Floats) -> BoundedNetwork:
        """A NaN, which marks an overflow, adds nothing."""
        return replace(self, bounds=Bounds(np.fmax(self.lower, lower), np.fmin(self.upper, upper)))

    def restrict_rows(
        self, rows: Ints | slice, lower: Floats | float, upper: Floats | float
    ) -> BoundedNetwork:
        limits = np.full((2, self.size), np.nan)
        limits[0, rows] = lower
        limits[1, rows] = upper
        return self.intersect_bounds(*limits)

    def restrict_box(self, box: Floats) -> BoundedNetwork:
        return self.restrict_rows(slice(self.input_count), *box)

    def bisect_input(self, axis: int) -> list[BoundedNetwork]:
        return [self.restrict_box(half) for half in bisect_box(np.array(self.box), axis)]

    def with_phases(self, relus: Ints, phases: Ints) -> BoundedNetwork:
        """Hold z >= 0 where the phase is 1, and z <= 0 where it is -1."""
        lower = np.where(phases > 0, 0, np.nan)
        upper = np.where(phases < 0, 0, np.nan)
        return self.restrict_rows(relus, lower, upper)

    def select_disjuncts(self, indices: Ints | list[int]) -> BoundedNetwork:
        if len(indices) == len(self.labels):
            return self
        return replace(self, disjunction=self.disjunction.select(np.asarray(indices, int)))

    def drop_labels(self, labels: Ints) -> BoundedNetwork:
        return self.select_disjuncts(np.flatnonzero(~np.isin(self.labels, labels)))

    def with_cuts(self, rows: Sparse, constants: Floats, limit: float = 0.0) -> BoundedNetwork:
        """Add rows @ v + constants <= limit, true of every run, as atoms in no disjunct."""
        count = len(constants)
        system = replace(
            self.system,
            weights=append_rows(self.weights, rows),
            starts=np.r_[self.system.starts[:-1], self.size + count],
            bias=np.r_[self.bias, constants],
            kind=np.r_[self.kind, np.full(count, LINEAR, np.int8)],
            origin=np.r_[self.origin, np.full(count, -1)],
        )
        lower = np.r_[self.lower, np.full(count, -np.inf)]
        upper = np.r_[self.upper, np.full(count, limit)]
        fixed_error = np.pad(self.errors.fixed, (0, count))
        errors = RowErrors(fixed_error, np.pad(self.errors.rounding, ((0, 0), (0, count))))
        disjunction = self.disjunction.add_unused_atoms(count)
        return BoundedNetwork(system, Bounds(lower, upper), errors, disjunction)

    def truncate(self, stop: int) -> BoundedNetwork:
        """The layers up to row `stop`, the last without its activation, and with no property."""
        starts = self.system.starts[self.system.starts <= stop]
        rows = slice_rows(self.weights, 0, stop)
        system = replace(
            self.system,
            weights=csr_array((rows.data, rows.indices, rows.indptr), (stop, stop)),
            starts=starts,
            bias=self.bias[:stop],
            kind=np.where(np.arange(stop) < starts[-2], self.kind[:stop], LINEAR).astype(np.int8),
            origin=self.origin[:stop],
        )
        bounds = Bounds(self.lower[:stop], self.upper[:stop])
        errors = RowErrors(self.errors.fixed[:stop], self.errors.rounding[:, :stop].copy())
        width = stop - int(starts[-2])
        disjunction = Disjunction(csr_array((0, width)), self.labels[:0], np.zeros(width, bool))
        return BoundedNetwork(system, bounds, errors, disjunction)


def build_bounded_network(problem: Problem, lower: Floats, upper: Floats) -> BoundedNetwork:
    """The whole network on a box, with the atoms as its last layer. It has no other bounds yet."""
    network = problem.network
    rows, constants = problem.rows
    size = network.size + len(constants)
    system = LayeredSystem(
        append_rows(network.weights, rows),
        starts=np.r_[network.starts, size],
        bias=np.r_[network.bias, constants],
        kind=np.r_[network.kind, np.full(len(constants), LINEAR, np.int8)],
        origin=np.r_[: network.size, -2 - np.arange(len(constants))],
        centre=np.zeros(network.input_count),
    )
    limits = np.full((2, size), [[-np.inf], [np.inf]])
    limits[:, : network.input_count] = lower, upper
    disjunction = Disjunction(problem.disjuncts, problem.labels, problem.equalities)
    return BoundedNetwork(system, Bounds(*limits), RowErrors.build_zeros(size), disjunction)
