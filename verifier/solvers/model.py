"""The types that the search and the solver adapters exchange."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Protocol

import numpy as np
from scipy.sparse import csr_array, vstack

from verifier.arrays import Floats, Ints, Sparse
from verifier.budget import Budget


@dataclass(frozen=True)
class Cut:
    """coefficients @ x[columns] <= limit"""

    columns: Ints
    coefficients: Floats
    limit: float
    is_local: bool = False  # holds only below the node where it was found


@dataclass(frozen=True, eq=False)
class SparseModel:
    """Minimise cost @ x, with row_lower <= matrix @ x <= row_upper and lower <= x <= upper."""

    matrix: Sparse
    row_lower: Floats
    row_upper: Floats
    lower: Floats
    upper: Floats
    cost: Floats
    binaries: Ints

    def with_cuts(self, cuts: Sequence[Cut]) -> SparseModel:
        if not cuts:
            return self
        return replace(
            self,
            matrix=vstack([self.matrix, build_cut_matrix(cuts, len(self.cost))], format="csr"),
            row_lower=np.r_[self.row_lower, np.full(len(cuts), -np.inf)],
            row_upper=np.r_[self.row_upper, [cut.limit for cut in cuts]],
        )


def build_cut_matrix(cuts: Sequence[Cut], column_count: int) -> Sparse:
    data = np.concatenate([cut.coefficients for cut in cuts])
    indices = np.concatenate([cut.columns for cut in cuts])
    indptr = np.cumsum([0] + [len(cut.columns) for cut in cuts])
    return csr_array((data, indices, indptr), shape=(len(cuts), column_count))


@dataclass(frozen=True)
class Node:
    """A node of a solver's tree."""

    depth: int
    fixed: Ints  # for each binary: 1 if it is fixed at 1, -1 if at 0, and otherwise 0
    values: Floats  # the relaxation's solution
    duals: Callable[[Ints], Floats]  # returns the relaxation's duals for these rows
    round: int = 0  # the number of earlier separation rounds at this node


@dataclass(frozen=True)
class Callbacks:
    """A solver calls those that it supports. An exception in one stops the solve."""

    solution: Callable[[Floats], None]
    separate: Callable[[Node], Sequence[Cut]] | None = None
    propagate: Callable[[Ints], Ints | None] | None = None  # extends `fixed`; None if infeasible
    shortlist: Callable[[Node], Ints] | None = None  # binaries to branch on, best first
    branched: Callable[[], None] = lambda: None  # called after a branch on a shortlisted binary


@dataclass(frozen=True)
class Limits:
    budget: Budget
    cutoff: float  # only solutions that cost less than this are of interest
    nodes: int | None = None
    seed: int = 0
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    # SCIP returns NODE_LIMIT at the first node after this many simplex iterations.
    # The other solvers ignore it.
    iteration_limit: int | None = None


class Status(Enum):
    INFEASIBLE = auto()
    OPTIMAL = auto()
    NODE_LIMIT = auto()
    TIME_LIMIT = auto()
    FAILED = auto()  # also any status that is not recognised


@dataclass(frozen=True)
class SolverResult:
    status: Status
    nodes: int = 0
    failures: list[BaseException] = field(default_factory=list)  # raised by callbacks
    iteration_count: int = 0  # simplex iterations; 0 if the solver does not report them


class Solver(Protocol):
    def __call__(
        self, model: SparseModel, callbacks: Callbacks, limits: Limits
    ) -> SolverResult: ...
