"""The ILFO attack (CVPR 2020). It returns candidates, which the caller replays.

Its loss is the sum over the gates of max(0, distance of the score from the expensive side).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from verifier.adaptive.cost_model import CostModel
from verifier.arrays import Floats, Mask
from verifier.budget import Budget
from verifier.network.gates.paths import get_gate_scores
from verifier.network.graph import get_factors
from verifier.network.nonlinear_operators import (
    LINEAR,
    PRODUCT,
    SELECT,
    STEP,
    evaluate_operator,
    is_smooth,
)

_STEP_COUNT = 20
_PENALISED_STEP_COUNT = 200
_MIN_STARTS = 4
_MAX_STARTS = 64
_STEP_WORK = 2e5  # multiply-adds
# Step sizes, as fractions of the box's width.
_FIRST_STEP = 0.5
_LAST_STEP = 0.02
_ADAM_STEP = 0.02
_SCORE_MARGIN = 1e-3  # relative to a score, so that rounding does not revert a flipped gate
_MIN_SMOOTH_SLOPE = 1e-12  # so that a saturated activation still passes the gradient's sign
_CANDIDATE_COUNT = 3
_MAX_BATCH_VALUES = 2**24


class IlfoAttack:
    def __init__(self, cost_model: CostModel) -> None:
        self._network = cost_model.network
        self._variable_costs = cost_model.variable_costs
        self._reversed_layers = []
        for rows, kind, block in reversed(list(cost_model.network.iterate_layers())):
            sources = cost_model.network.sources[rows.start]
            transposed = None if kind == SELECT else block[:, sources].T
            self._reversed_layers.append((rows, kind, block, sources, transposed))
        # A gate's expensive side raises the expected cost when the other gates are random.
        values = np.where(cost_model.network.kind == STEP, 0.5, cost_model.network.bias)[:, None]
        for rows, operands in cost_model.network.selects:
            condition, then, otherwise = values[operands]
            values[rows] = otherwise + condition * (then - otherwise)
        cost_gradient = self._backpropagate(values, self._variable_costs[:, None].copy())[:, 0]
        gates = np.flatnonzero((cost_model.network.kind == STEP) & (cost_gradient != 0))
        self._scores, slack = get_gate_scores(cost_model.network, gates)
        self._slack = slack[:, None]
        self._signs = np.sign(cost_gradient[gates])[:, None]
        self._max_cost = float(cost_model.bound_cost(cost_model.undecided_path) - cost_model.base)

    def select_costliest(self, points: Floats) -> list[Floats]:
        batches = np.array_split(
            points, math.ceil(len(points) * self._network.size / _MAX_BATCH_VALUES)
        )
        costs = np.concatenate(
            [self._variable_costs @ self._network.evaluate(batch) for batch in batches]
        )
        return list(points[np.argsort(-costs)[:_CANDIDATE_COUNT]])

    def attack_in_box(
        self, centre: Floats, box: tuple[Floats, Floats], rng: np.random.Generator, budget: Budget
    ) -> list[Floats]:
        """Take signed gradient steps within `box`, from `centre` and from random starts.

        It may be impossible to flip all gates together, so the random starts weight them unevenly:
        half at random, and half in favour of the gates that are nearest to their thresholds.
        """
        start_count = int(np.clip(_STEP_WORK / self._network.weights.nnz, _MIN_STARTS, _MAX_STARTS))
        points = np.r_[[centre], rng.uniform(*box, (start_count - 1, len(centre)))]
        weights = np.exp(2 * rng.normal(size=(len(self._scores), start_count)))
        weights[:, 0] = 1
        quantiles = np.geomspace(0.01, 0.3, start_count // 2)
        best = points.copy()
        best_costs = np.full(start_count, -1.0)
        for step_size in np.geomspace(_FIRST_STEP, _LAST_STEP, _STEP_COUNT):
            costs, gradients = self._compute_loss_gradient(
                points, partial(_compute_gate_weights, weights, quantiles)
            )
            best[costs > best_costs] = points[costs > best_costs]
            best_costs = np.maximum(costs, best_costs)
            if best_costs.max() >= self._max_cost or not budget.get_remaining_seconds():
                break
            points = np.clip(points - step_size * (box[1] - box[0]) * np.sign(gradients), *box)
        return list(best[np.argsort(-best_costs)[:_CANDIDATE_COUNT]])

    def attack_with_penalty(
        self, centre: Floats, box: tuple[Floats, Floats], penalty: float, budget: Budget
    ) -> list[Floats]:
        """Minimise |x - centre|^2 + penalty * loss by Adam. Return the nearest costliest point."""
        point = centre
        first_moment = 0 * centre
        second_moment = 0 * centre
        best = centre
        best_rank = (-1.0, 0.0)
        for step in range(1, _PENALISED_STEP_COUNT + 1):
            (cost,), (gradient,) = self._compute_loss_gradient(
                point[None], lambda _, is_inactive: penalty * is_inactive
            )
            if (rank := (cost, -float(np.linalg.norm(point - centre)))) > best_rank:
                best = point
                best_rank = rank
            if not budget.get_remaining_seconds():
                break
            gradient = gradient + 2 * (point - centre)
            first_moment = 0.9 * first_moment + 0.1 * gradient
            second_moment = 0.99 * second_moment + 0.01 * gradient**2
            direction = (
                first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.99**step)) + 1e-12)
            )
            step_size = _ADAM_STEP * (1 - step / _PENALISED_STEP_COUNT) * (box[1] - box[0])
            point = np.clip(point - step_size * direction, *box)
        return [best]

    def _compute_loss_gradient(
        self, points: Floats, compute_weights: Callable[[Floats, Mask], Floats]
    ) -> tuple[Floats, Floats]:
        """Return each point's cost above the base, and its loss gradient (points x inputs)."""
        values = self._network.evaluate(points)
        margins = self._signs * values[self._scores]
        is_inactive = margins < 2 * self._slack + _SCORE_MARGIN * (1 + np.abs(margins))
        seeds = np.zeros_like(values)
        np.add.at(seeds, self._scores, -self._signs * compute_weights(margins, is_inactive))
        gradients = self._backpropagate(values, seeds)[: self._network.input_count]
        return self._variable_costs @ values, np.nan_to_num(gradients.T)

    def _backpropagate(self, values: Floats, gradient: Floats) -> Floats:
        """Propagate the seeds in `gradient` backward, in place. A gate's step has derivative 0."""
        for rows, kind, block, sources, transposed in self._reversed_layers:
            layer_gradient = gradient[rows]
            if kind == STEP or not layer_gradient.any():
                continue
            if transposed is None:
                condition, then, otherwise = values[sources]
                np.add.at(
                    gradient, sources, layer_gradient * [then - otherwise, condition, 1 - condition]
                )
                continue
            if kind == PRODUCT:
                factors = get_factors(self._network.weights, rows)
                np.add.at(gradient, factors, layer_gradient * values[factors[::-1]])
                continue
            if kind != LINEAR:
                pre_activations = block @ values + self._network.bias[rows, None]
                _, slopes = evaluate_operator(kind, pre_activations)
                if is_smooth(kind):
                    slopes = np.where(np.abs(slopes) < _MIN_SMOOTH_SLOPE, _MIN_SMOOTH_SLOPE, slopes)
                layer_gradient = layer_gradient * slopes
            gradient[sources] += transposed @ layer_gradient
        return gradient


def _compute_gate_weights(
    weights: Floats, quantiles: Floats, margins: Floats, is_inactive: Mask
) -> Floats:
    """Weight the gates (rows) for each start (columns).

    Even starts use `weights`. Odd starts use a peak at a margin of 0, whose width is the start's
    entry of `quantiles` among the gates' distances from their thresholds.
    """
    result = weights * is_inactive
    distance = np.abs(margins[:, 1::2])
    indices = (quantiles * len(margins)).astype(int), np.arange(len(quantiles))
    widths = np.sort(distance, axis=0)[indices] + 1e-30
    result[:, 1::2] = np.where(
        is_inactive[:, 1::2], 1 / (1 + (distance / widths) ** 2), np.exp(-distance / widths * 4)
    )
    return result
