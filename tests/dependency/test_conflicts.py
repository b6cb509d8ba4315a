"""Unit propagation over learned conflicts."""

import numpy as np

from verifier.dependency.conflicts import Conflicts
from verifier.dependency.graph import compute_closure


def test_conflicts_propagate_together_with_dependencies():
    # 0 active -> 1 active; and 1 active, 2 inactive and 3 active conflict.
    conflicts = Conflicts.from_dependencies(
        compute_closure(4, np.array([1]), np.array([3]))
    ).with_conflicts([[3, 4, 7]])
    arguments = np.array([[1, 0, -1, 0], [0, 0, -1, 1], [1, 0, -1, 1], [0, 0, 0, 1]])
    implied, is_dead = conflicts.propagate_phases(arguments)
    assert is_dead.tolist() == [False, False, True, False]
    assert implied[~is_dead].tolist() == [[1, 1, -1, -1], [-1, -1, -1, 1], [0, 0, 0, 1]]
