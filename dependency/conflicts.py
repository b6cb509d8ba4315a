"""Clauses of any length, as conflicts: sets of phases that no counterexample has together.

Literals are indexed as in graph.py. A learned conflict is valid for one disjunct only.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from verifier.arrays import Ints, Mask, Sparse
from verifier.dependency.graph import Dependencies


@dataclass(frozen=True, eq=False)
class Conflicts:
    matrix: Sparse  # conflicts x literals

    @staticmethod
    def from_dependencies(dependencies: Dependencies) -> Conflicts:
        """Return one conflict for each clause: its premise and the negation of its conclusion."""
        premises, conclusions = dependencies.clauses
        empty = Conflicts(csr_array((0, 2 * dependencies.relu_count), dtype=np.float32))
        return empty.with_conflicts(np.c_[premises, conclusions ^ 1].tolist())

    def with_conflicts(self, conflicts: Sequence[Sequence[int]]) -> Conflicts:
        """Return a copy that also has `conflicts`, each of which lists its literals."""
        rows = [sorted(set(conflict)) for conflict in conflicts]
        literals = np.array([literal for row in rows for literal in row], int)
        arrays = np.ones(len(literals), np.float32), literals, np.cumsum([0, *map(len, rows)])
        added = csr_array(arrays, shape=(len(rows), self.matrix.shape[1]))
        return Conflicts(vstack([self.matrix, added], format="csr"))

    def select_shortest(self, count: int) -> Conflicts:
        """Return the `count` shortest conflicts. Ties go to the most recent."""
        order = np.argsort(-np.diff(self.matrix.indptr), kind="stable")
        return Conflicts(self.matrix[np.sort(order[-count:])])

    def propagate_phases(self, phases: Ints) -> tuple[Ints, Mask]:
        """Return each row of `phases` after unit propagation, and whether it has a conflict."""
        is_true = np.stack([phases.T < 0, phases.T > 0], axis=1).reshape(-1, len(phases))
        lengths = np.diff(self.matrix.indptr)[:, None]
        negations = np.arange(len(is_true)) ^ 1
        while True:
            missing_counts = lengths - self.matrix @ is_true.astype(np.float32)
            is_unit = (self.matrix.T @ (missing_counts == 1).astype(np.float32) > 0) & ~is_true
            is_contradictory = (is_true[::2] & is_true[1::2]).any(axis=0)
            has_conflict = (missing_counts == 0).any(axis=0) | is_contradictory
            is_implied = is_unit[negations] & ~is_true & ~has_conflict
            if not is_implied.any():
                return (
                    is_true[1::2].astype(np.int8) - is_true[::2].astype(np.int8)
                ).T, has_conflict
            is_true |= is_implied
