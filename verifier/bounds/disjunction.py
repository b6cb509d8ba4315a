"""The property that a bounded network is asked about."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.arrays import Ints, Mask, Sparse


@dataclass(frozen=True, eq=False)
class Disjunction:
    """A counterexample makes z <= 0 for all the atoms of some disjunct."""

    matrix: Sparse  # disjuncts x atoms, 1 where the atom belongs
    labels: Ints  # of the disjuncts, which keep them as others are dropped
    equalities: Mask  # the atoms that can be met, but never with a margin

    def select(self, indices: Ints) -> Disjunction:
        return replace(self, matrix=self.matrix[indices], labels=self.labels[indices])

    def add_unused_atoms(self, count: int) -> Disjunction:
        matrix = self.matrix.copy()
        matrix.resize(matrix.shape[0], matrix.shape[1] + count)
        return Disjunction(matrix, self.labels, np.r_[self.equalities, np.zeros(count, bool)])
