"""A query in the form that the engines take: input boxes, and conjunctions of linear rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Floats, Ints, Mask, Sparse
from verifier.network.builder import Builder
from verifier.network.graph import RELU, Network
from verifier.numerics.property_errors import INPUT_LIMIT_ULPS
from verifier.spec.formula import Atom


@dataclass(frozen=True, eq=False)
class Problem:
    """Satisfiable if, for some disjunct, an input in its box satisfies all its atoms."""

    network: Network
    atoms: tuple[Atom, ...]  # over the network's variables
    disjuncts: Sparse  # disjuncts x atoms, 1 where the atom belongs
    shared_lower: Floats  # the box that all disjuncts have in common
    shared_upper: Floats
    varied: Ints  # the inputs that disjuncts limit further
    varied_lower: Floats  # disjuncts x varied
    varied_upper: Floats
    numbers: Ints | None = None  # the disjuncts' labels, if selected from another problem
    is_loose: bool = False  # whether `Query.computes_probabilities` would give a tighter problem

    def __post_init__(self) -> None:
        if self.network.is_gated:  # an engine has no relaxation for a gate
            raise ValueError("a gated network must be unfolded before a Problem is built")

    def __len__(self) -> int:
        return int(self.disjuncts.shape[0])

    @property
    def labels(self) -> Ints:
        return np.arange(len(self)) if self.numbers is None else self.numbers

    @cached_property
    def rows(self) -> tuple[Sparse, Floats]:
        """The atoms as (matrix, constants)."""
        return build_atom_rows(self.atoms, self.network.size)

    @cached_property
    def box(self) -> tuple[Floats, Floats]:
        """The smallest box around those of all the disjuncts."""
        lower, upper = self.shared_lower.copy(), self.shared_upper.copy()
        lower[self.varied] = self.varied_lower.min(axis=0)
        upper[self.varied] = self.varied_upper.max(axis=0)
        return lower, upper

    @cached_property
    def equalities(self) -> Mask:
        """The atoms whose opposite is an atom too. They cannot hold with a margin."""
        if len(self.atoms) < 2:
            return np.zeros(len(self.atoms), bool)
        indices = {atom: index for index, atom in enumerate(self.atoms)}
        opposite = np.array([indices.get(atom.get_opposite(False), -1) for atom in self.atoms])
        has_opposite = opposite >= 0
        if not has_opposite.any():
            return has_opposite
        pair_counts = self.disjuncts.multiply(self.disjuncts[:, opposite]).sum(axis=0)
        is_always_paired = (pair_counts == self.disjuncts.sum(axis=0)) & (pair_counts > 0)
        return np.asarray(has_opposite & is_always_paired)

    @property
    def has_one_box(self) -> bool:
        limits = self.varied_lower, self.varied_upper
        return all((side == side[0]).all() for side in limits)

    def is_satisfied_at(self, point: Floats) -> bool:
        """Return whether a disjunct's atoms are below 0 in float64, at `point` clipped to `box`."""
        matrix, constants = self.rows
        values = self.network.evaluate(point.clip(*self.box)[None])[:, 0]
        is_violated = ~(matrix @ values + constants < 0)
        return bool((self.disjuncts @ is_violated == 0).any())

    def select(self, selection: Ints | Mask) -> Problem:
        """Return the problem with only the disjuncts in `selection`."""
        disjuncts = self.disjuncts[np.arange(len(self))[selection]]
        used_atoms, indices = np.unique(disjuncts.indices, return_inverse=True)
        parts = disjuncts.data, indices, disjuncts.indptr
        return replace(
            self,
            atoms=tuple([self.atoms[index] for index in used_atoms.tolist()]),
            disjuncts=csr_array(parts, shape=(disjuncts.shape[0], len(used_atoms))),
            varied_lower=self.varied_lower[selection],
            varied_upper=self.varied_upper[selection],
            numbers=self.labels[selection],
        )

    def merge_boxes(self, extra: Sequence[Atom] = ()) -> Problem:
        """Return a one-box problem with per-disjunct limits as atoms, then unused `extra` atoms."""
        atoms = list(self.atoms)
        members = self.disjuncts.tolil().rows
        for sign, limits, hull in zip(
            (-1.0, 1.0), (self.varied_lower, self.varied_upper), self.box, strict=True
        ):
            for disjunct, k in zip(*np.nonzero(limits != hull[self.varied]), strict=True):
                members[disjunct].append(len(atoms))
                atoms.append(Atom((int(self.varied[k]),), (sign,), -sign * limits[disjunct, k]))
        return build_box_problem(self.network, (*atoms, *extra), members, *self.box)

    def bisect(self) -> tuple[Problem, Problem]:
        """Partition the disjuncts in two. Equal boxes stay together, unless all are equal."""
        if self.has_one_box:
            is_first = np.arange(len(self)) < len(self) // 2
        else:
            limits = np.c_[self.varied_lower, self.varied_upper]
            key = limits[:, np.ptp(limits, axis=0).argmax()]
            distinct = np.unique(key)
            is_first = key < distinct[len(distinct) // 2]
        return self.select(is_first), self.select(~is_first)


def build_box_problem(
    network: Network,
    atoms: tuple[Atom, ...],
    members: Sequence[Sequence[int]],
    lower: Floats,
    upper: Floats,
) -> Problem:
    """Return a problem with one box. `members` lists the atom indices of each disjunct."""
    disjuncts = build_incidence_matrix(members, len(atoms))
    no_limits = np.empty((2, len(members), 0))
    return Problem(network, atoms, disjuncts, lower, upper, np.empty(0, int), *no_limits)


def build_atom_rows(atoms: Sequence[Atom], column_count: int) -> tuple[Sparse, Floats]:
    """Return (matrix, constants), where atom k is matrix[k] @ v + constants[k] <= 0."""
    data = np.array([c for atom in atoms for c in atom.coefficients], np.float64)
    matrix = build_incidence_matrix([atom.columns for atom in atoms], column_count)
    matrix.data = data
    return matrix, np.array([atom.constant for atom in atoms], np.float64)


def build_incidence_matrix(rows: Sequence[Sequence[int]], column_count: int) -> Sparse:
    """Return a CSR matrix with a 1 at each column that `rows` lists."""
    indptr = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    indices = np.array([column for row in rows for column in row], np.int32)
    return csr_array((np.ones(len(indices)), indices, indptr), shape=(len(rows), column_count))


def extract_input_limits(
    atoms: Iterable[Atom], input_count: int
) -> tuple[dict[int, float], dict[int, float], list[Atom]]:
    """Return lower and upper limits by input, and the atoms that they do not represent exactly."""
    lower: dict[int, float] = {}
    upper: dict[int, float] = {}
    other_atoms = []
    for atom in atoms:
        if len(atom.columns) != 1 or atom.columns[0] >= input_count:
            other_atoms.append(atom)
            continue
        (column,) = atom.columns
        (coefficient,) = atom.coefficients
        outward = math.inf if coefficient > 0 else -math.inf
        if abs(coefficient) != 1 or not isinstance(atom.constant, float):
            other_atoms.append(atom)
            limit = float(-atom.constant) / (float(coefficient) or math.copysign(5e-324, outward))
            if math.isfinite(limit):
                limit += math.copysign(INPUT_LIMIT_ULPS * math.ulp(limit), outward)
        else:
            limit = -atom.constant * float(coefficient) + 0.0
            limit = math.nextafter(limit, -outward) if atom.strict else limit
        if coefficient > 0:
            upper[column] = min(upper.get(column, math.inf), limit)
        else:
            lower[column] = max(lower.get(column, -math.inf), limit)
    return lower, upper, other_atoms


def build_warm_up_problem() -> Problem:
    """relu(x) - relu(x) / 2 > -0.1, whose proof takes every kernel."""
    builder = Builder(1)
    hidden = builder.add_weighted_sum(builder.inputs, np.ones((2, 1)), kind=RELU)
    atom = Atom(tuple(hidden.tolist()), (1.0, -0.5), 0.1)
    return build_box_problem(builder.build(), (atom,), [[0]], np.array([-1.0]), np.array([3.0]))
