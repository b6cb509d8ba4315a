"""The implication graph over ReLU phases."""

import numpy as np

from verifier.dependency.graph import compute_closure


def test_closure_includes_chains_and_contrapositives():
    # 0 active -> 1 active -> 2 inactive, and 3 active -> both phases of 4.
    graph = compute_closure(5, np.array([1, 3, 7, 7]), np.array([3, 4, 8, 9]))
    assert graph.propagate_phases(np.array([1, 0, 0, 0, 0])).tolist() == [1, 1, -1, -1, 0]
    assert graph.propagate_phases(np.array([0, 0, 1, 0, 0])).tolist() == [-1, -1, 1, -1, 0]
    assert graph.propagate_phases(np.array([1, 0, 1, 0, 0])) is None
    assert graph.failed_literals.tolist() == [7]
    assert graph.compute_degrees(np.ones(5))[:3].tolist() == [[0, 2], [1, 1], [0, 2]]
    assert [array.tolist() for array in graph.list_implications(np.array([0, 1, 3]))] == [
        [1, 1, 2],
        [3, 4, 4],
    ]
