"""Sampling and gradient descent. These only propose candidates, which a replay must confirm."""

import math

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.attack.descent import AttackObjective, StepSchedule, descend_points
from verifier.bounds.backends.protocol import BoundBackend
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.evaluation import pack_network
from verifier.budget import Budget
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.rounding import CANDIDATE_TOLERANCE
from verifier.numerics.simd import FLOAT32_LANES
from verifier.spec.balls import Ball

_CHUNK_OPERATIONS = 4e8
_CALL_WORK, _COORDINATE_WORK, _OPERATION_WORK = 1e-4, 2e-8, 3e-11
_MIN_STEPS, _MAX_STEPS = 8, 100
_MAX_EVALUATIONS = 1e6
_MAX_CANDIDATES = 3
_MAX_SAMPLED_INPUTS = 32  # sampling is ineffective in more dimensions than this
_BALL_FRACTION = 1 - 2.0**-16  # of a ball's radius, so that float32 rounding stays inside it


class Attack:
    """Its methods return candidates, best first, as inputs of the original network."""

    def __init__(
        self,
        network: BoundedNetwork,
        rng: np.random.Generator,
        backend: BoundBackend | None = None,
        ball: Ball | None = None,
    ) -> None:
        """It uses the GPU of `backend`, if there is one, where that is faster.

        It projects its points onto `ball`, which is in the inputs of the original network.
        """
        self.network = network
        self._rng = rng
        self._packed_network = pack_network(network)
        lower, upper = (bounds.astype(np.float32) for bounds in network.box)
        indptr = network.disjuncts.indptr.astype(np.int64)
        atoms = network.first_atom + network.disjuncts.indices.astype(np.int64)
        self._objective = AttackObjective(lower, upper, indptr, atoms)
        self._ball = _restrict_ball(ball, network) if ball else None
        self._packed_ball = np.zeros((2, network.input_count if self._ball else 0))
        if self._ball:
            self._packed_ball[:, self._ball.columns] = self._ball.centre, self._ball.radii
        self._operation_count = network.weights.nnz + 10 * network.size  # of one evaluation
        self.evaluation_work = _OPERATION_WORK * self._operation_count
        self.gpu_descent = None
        gpu = backend.get_gpu() if backend else None
        if gpu and not ball and np.isin(network.kind, (LINEAR, RELU)).all():
            from verifier.attack.gpu.descent import GpuDescent

            self.gpu_descent = GpuDescent(network, self._objective, gpu)

    def count_evaluations(self, work: float, budget: Budget) -> float:
        """The `evaluation_count` for which `explore_box` takes about `work`."""
        count = work * budget.cores() / self.evaluation_work
        if self.gpu_descent and work > self.gpu_descent.estimate_work(1, 2 * _MAX_STEPS):
            sampling_work = _COORDINATE_WORK * self.network.input_count / (4 * _MAX_STEPS)
            count = max(count, work / (self.gpu_descent.evaluation_work + sampling_work))
        return min(count, _MAX_EVALUATIONS)

    def explore_box(self, evaluation_count: float, budget: Budget) -> list[Floats]:
        """Sample the box, and descend from the best samples, in about `evaluation_count` passes."""
        step_count = int(np.clip(math.sqrt(evaluation_count) / 2, _MIN_STEPS, _MAX_STEPS))
        start_count = FLOAT32_LANES * math.ceil(evaluation_count / (4 * step_count) / FLOAT32_LANES)
        sample_count = start_count
        if self.network.input_count <= _MAX_SAMPLED_INPUTS:
            sample_count = max(int(evaluation_count / 2), start_count)
        points = self._sample_points(sample_count)
        targets = np.zeros(sample_count, np.int64)
        margins = self._run_descent(points, targets, StepSchedule(0), budget)
        if candidates := self._select_candidates(points, margins, 0):
            return candidates
        # The best samples cluster in one basin, so half of the starts are arbitrary.
        starts = points[np.r_[np.argsort(margins)[: start_count // 2], : start_count // 2]]
        disjunct_count = self.network.disjuncts.shape[0]
        targets = (self._rng.integers(disjunct_count) + np.arange(start_count)) % disjunct_count
        first_size = float(self._rng.choice([0.5, 0.25, 0.1]))
        leak = float(self._rng.choice([0.0, 0.0, 0.1, 0.3]))
        schedule = StepSchedule(step_count, first_size, first_size / step_count / 4, leak)
        return self.improve_points(starts, targets, schedule, budget)

    def improve_points(
        self, points: Floats, target_disjuncts: Ints, schedule: StepSchedule, budget: Budget
    ) -> list[Floats]:
        """Descend from each row of `points` on its entry of `target_disjuncts`."""
        points = np.array(points, np.float32, order="C")
        margins = self._run_descent(points, target_disjuncts.astype(np.int64), schedule, budget)
        # A margin just above 0 may be due to this evaluation's rounding, or to an equality.
        atom_scale = 1 + np.abs(self.network.bias[self.network.first_atom :]).max()
        return self._select_candidates(points, margins, CANDIDATE_TOLERANCE * atom_scale)

    def _sample_points(self, count: int) -> Floats:
        """Violations often lie on faces of the box, so each point is scaled outward and clipped."""
        lower, upper = self._objective.lower, self._objective.upper
        scales = 1 / (1 - 0.95 * self._rng.random((count, 1), np.float32) ** 2)
        offsets = (self._rng.random((count, len(lower)), np.float32) - 0.5) * scales
        offsets[0] = 0
        return np.asarray(np.clip((lower + upper) / 2 + offsets * (upper - lower), lower, upper))

    def _run_descent(
        self, points: Floats, target_disjuncts: Ints, schedule: StepSchedule, budget: Budget
    ) -> Floats:
        """Overwrite `points` with their best iterates, and return their margins."""
        if self._ball:
            projected = self._ball.project_points(points)
            points[:] = projected.clip(self._objective.lower, self._objective.upper)
        passes_per_point = 2 * schedule.step_count + 1
        budget.charge(_CALL_WORK + _COORDINATE_WORK * points.size)
        cpu_work = passes_per_point * len(points) * self.evaluation_work / budget.cores()
        gpu = self.gpu_descent
        if gpu and gpu.estimate_work(len(points), passes_per_point) < cpu_work:
            return gpu.descend_points(points, target_disjuncts, schedule, budget)
        margins = np.empty(len(points), np.float32)
        max_tiles = _CHUNK_OPERATIONS / (self._operation_count * passes_per_point * FLOAT32_LANES)
        tiles_per_core = len(points) / FLOAT32_LANES / budget.cores()
        chunk_size = FLOAT32_LANES * math.ceil(min(max_tiles, tiles_per_core))

        def run_chunk(start: int) -> None:
            chunk = slice(start, start + chunk_size)
            arrays = points[chunk], target_disjuncts[chunk], margins[chunk]
            descend_points(
                self._packed_network, self._objective, self._packed_ball, *arrays, schedule
            )

        budget.map(run_chunk, range(0, len(points), chunk_size))
        tile_count = math.ceil(len(points) / FLOAT32_LANES)
        pass_count = passes_per_point * tile_count * FLOAT32_LANES
        thread_count = min(budget.cores(), math.ceil(len(points) / chunk_size))
        budget.charge(pass_count * self.evaluation_work / thread_count)
        return margins

    def _select_candidates(self, points: Floats, margins: Floats, threshold: float) -> list[Floats]:
        indices = np.flatnonzero(margins < threshold)
        best_indices = indices[np.argsort(margins[indices])[:_MAX_CANDIDATES]]
        return [self.network.to_original_input(points[k]) for k in best_indices]


def _restrict_ball(ball: Ball, network: BoundedNetwork) -> Ball:
    """Return `ball` on the inputs of `network`, which a reduction may have shifted or removed."""
    origin = network.origin[: network.input_count]
    _, columns, indices = np.intersect1d(origin, ball.columns, return_indices=True)
    centre = ball.centre[indices] - network.system.centre[origin[columns]]
    return Ball(columns, centre, _BALL_FRACTION * ball.radii[indices])
