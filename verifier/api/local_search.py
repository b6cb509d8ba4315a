"""Local searches for inputs that satisfy a problem by a large margin.

The results are candidates: the caller replays them with onnxruntime.
"""

import numpy as np

from verifier.arrays import Floats
from verifier.attack.cross_entropy import MAX_CROSS_ENTROPY_INPUTS, refine_by_cross_entropy
from verifier.attack.descent import StepSchedule
from verifier.attack.search import Attack
from verifier.bounds.bounded_network import build_bounded_network
from verifier.budget import Budget
from verifier.numerics.simd import FLOAT32_LANES
from verifier.spec.problem import Problem

_EVALUATION_COUNT = 4000
_MAX_WORK = 0.06
_START_DEVIATION = 0.01  # as a fraction of each input's range
_FINE_SCHEDULE = StepSchedule(step_count=150, first_size=0.05, last_size=1e-6)


class LocalSearch:
    """Searches the box of a non-empty `problem`. Raises DeadlineExceeded at `deadline`."""

    def __init__(self, problem: Problem, rng: np.random.Generator, deadline: float) -> None:
        self._problem = problem.merge_boxes()
        self._rng = rng
        self._budget = Budget(deadline)
        self._attack = Attack(build_bounded_network(self._problem, *self._problem.box), rng)

    def find_candidates(self, start: Floats) -> list[Floats]:
        """The results of gradient descent from near `start`, and from random points."""
        box = self._problem.box
        starts = np.tile(start, (FLOAT32_LANES, 1))
        noise = self._rng.normal(size=starts[1:].shape)
        starts[1:] += _START_DEVIATION * noise * np.ptp(box, axis=0)
        disjuncts = np.arange(FLOAT32_LANES) % len(self._problem)
        points = self._attack.improve_points(
            starts.clip(*box), disjuncts, _FINE_SCHEDULE, self._budget
        )
        evaluation_count = min(_EVALUATION_COUNT, _MAX_WORK / self._attack.evaluation_work)
        points += self._attack.explore_box(evaluation_count, self._budget)
        return [point.clip(*box) for point in points]

    def refine_point(self, point: Floats) -> list[Floats]:
        """A refinement of `point` by the cross-entropy method; none if it has too many inputs."""
        if len(point) > MAX_CROSS_ENTROPY_INPUTS:
            return []
        return [refine_by_cross_entropy(self._attack.network, point, self._rng, self._budget)]
