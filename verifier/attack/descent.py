"""Projected gradient descent on the largest atom of a disjunct, for 16 points at a time."""

import math
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.bounds.evaluation import PackedNetwork, allocate_scratch, run_backward, run_forward
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import FLOAT32_LANES as LANES
from verifier.numerics.simd import allocate_lanes, fill, if_greater, load, maximum, minimum, store

MOMENTUM_DECAY = 0.5
_BALL_STEP_FACTOR = 4.0  # radii in a step of size 1, which the projection then shortens


class AttackObjective(NamedTuple):
    lower: Array  # of the input box
    upper: Array
    indptr: Array  # with `atoms`, the CSR structure of disjuncts x variables
    atoms: Array


class StepSchedule(NamedTuple):
    """Step sizes are fractions of the box's width, and decrease geometrically."""

    step_count: int
    first_size: float = 0.25
    last_size: float = 0.002
    leak: float = 0.0  # the slope of an inactive ReLU. It decays to 0 over the first half.


def compute_step(schedule: StepSchedule, step: int) -> tuple[float, float]:
    """Return the size and the leak of step number `step`."""
    progress = step / schedule.step_count
    decay = math.pow(schedule.last_size / schedule.first_size, progress)
    return schedule.first_size * decay, schedule.leak * max(1 - 2 * progress, 0.0)


_compute_step = inner(compute_step)


@kernel
def descend_points(
    network: PackedNetwork,
    objective: AttackObjective,
    ball: Array,
    points: Array,
    target_disjuncts: Array,
    margins: Array,
    schedule: StepSchedule,
) -> None:
    """Descend from each of `points` on its target disjunct, and overwrite it with its best iterate.

    Also write `margins`. A margin is the minimum, over all the disjuncts, of the largest atom.
    `ball` has the centre and the radius (rows) along each input (columns), or no columns. The
    inputs with a radius above 0 stay in that ball.
    """
    input_count = network.input_count
    values = allocate_lanes(len(network.bias), np.float32)
    gradient = allocate_lanes(len(network.bias), np.float32)
    best = allocate_lanes(input_count + 1, np.float32)  # the best iterate, followed by its margin
    momentum = allocate_lanes(input_count, np.float32)
    scratch = allocate_scratch(network)
    for first in range(0, len(points), LANES):
        lane_count = min(LANES, len(points) - first)
        for row in range(input_count):
            store(momentum, row, 0)
            for lane in range(lane_count):
                values[row, lane] = best[row, lane] = points[first + lane, row]
        store(best, input_count, np.inf)
        for step in range(schedule.step_count + 1):
            run_forward(network, values, values, scratch)
            _update_best(objective, values, best)
            if step < schedule.step_count:
                step_size, leak = _compute_step(schedule, step)
                targets = target_disjuncts[first : first + lane_count]
                _initialise_gradient(network, objective, values, gradient, targets)
                run_backward(network, values, gradient, scratch, leak)
                if ball.shape[1]:
                    _take_ball_step(objective, ball, values, gradient, momentum, step_size)
                else:
                    _take_step(objective, values, gradient, momentum, step_size)
        for lane in range(lane_count):
            margins[first + lane] = best[input_count, lane]
            for row in range(input_count):
                points[first + lane, row] = best[row, lane]


@inner
def _update_best(objective: AttackObjective, values: Array, best: Array) -> None:
    input_count = len(objective.lower)
    margin = best_margin = load(best, input_count)
    for disjunct in range(len(objective.indptr) - 1):
        max_atom = fill(best_margin, -np.inf)
        for entry in range(objective.indptr[disjunct], objective.indptr[disjunct + 1]):
            max_atom = maximum(max_atom, load(values, objective.atoms[entry]))
        margin = minimum(max_atom, margin)
    store(best, input_count, margin)
    for row in range(input_count):
        store(best, row, if_greater(best_margin, margin, load(values, row), load(best, row)))


@inner
def _initialise_gradient(
    network: PackedNetwork,
    objective: AttackObjective,
    values: Array,
    gradient: Array,
    target_disjuncts: Array,
) -> None:
    """Set the atoms' `gradient` to 1 for the largest atom of each lane's target, and else to 0."""
    for row in range(network.first_atom, len(gradient)):
        store(gradient, row, 0)
    for lane in range(len(target_disjuncts)):
        disjunct = target_disjuncts[lane]
        largest_atom = objective.atoms[objective.indptr[disjunct]]
        for entry in range(objective.indptr[disjunct], objective.indptr[disjunct + 1]):
            if values[objective.atoms[entry], lane] > values[largest_atom, lane]:
                largest_atom = objective.atoms[entry]
        gradient[largest_atom, lane] = 1


@inner
def _take_step(
    objective: AttackObjective, values: Array, gradient: Array, momentum: Array, step_size: float
) -> None:
    """Move the inputs in `values` against the sign of the momentum, and clip them to the box."""
    for row in range(len(momentum)):
        direction = load(momentum, row) * MOMENTUM_DECAY + load(gradient, row)
        store(momentum, row, direction)
        lower, upper = objective.lower[row], objective.upper[row]
        step = (upper - lower) * step_size
        change = if_greater(direction, 0, -step, if_greater(0, direction, step, 0))
        store(values, row, minimum(maximum(load(values, row) + change, lower), upper))


@inner
def _take_ball_step(
    objective: AttackObjective,
    ball: Array,
    values: Array,
    gradient: Array,
    momentum: Array,
    step_size: float,
) -> None:
    """As `_take_step`, but steepest in the ball's norm, and followed by a projection onto it."""
    centre, radii = ball[0], ball[1]
    for lane in range(LANES):
        squared_length = 0.0
        for row in range(len(momentum)):
            direction = momentum[row, lane] * MOMENTUM_DECAY + gradient[row, lane]
            face = objective.lower[row] if direction > 0 else objective.upper[row]
            momentum[row, lane] = 0 if values[row, lane] == face else direction
            squared_length += (float(momentum[row, lane]) * radii[row]) ** 2
        scale = _BALL_STEP_FACTOR * step_size / math.sqrt(squared_length + 1e-300)
        squared_distance = 0.0
        for row in range(len(momentum)):
            lower, upper = objective.lower[row], objective.upper[row]
            change = scale * momentum[row, lane] * radii[row] ** 2
            if radii[row] == 0:
                change = (upper - lower) * step_size * np.sign(momentum[row, lane])
            values[row, lane] = min(max(values[row, lane] - change, lower), upper)
            if radii[row] > 0:
                squared_distance += ((values[row, lane] - centre[row]) / radii[row]) ** 2
        for row in range(len(momentum) if squared_distance > 1 else 0):
            if radii[row] > 0:
                offset = (values[row, lane] - centre[row]) / math.sqrt(squared_distance)
                lower, upper = objective.lower[row], objective.upper[row]
                values[row, lane] = min(max(centre[row] + offset, lower), upper)
