"""Within one box: refutes disjuncts, shrinks the box, probes points and chooses the split axis.

The arrays are laid out as in box_bounds.py. The atoms' rows follow the `neuron_count` neurons.
A form is a linear function of the inputs: a constant, and then their coefficients.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Sparse
from verifier.numerics.jit import inner
from verifier.numerics.rounding import BOX_FORM_ERROR
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import allocate_lanes, fill, if_greater, load, maximum, minimum, store
from verifier.search.input_split.box_bounds import (
    CHORD,
    ERROR,
    FLOOR,
    INTERCEPT,
    VARIABLE,
    Scratch,
    back_substitute,
    evaluate_row,
    get_columns,
)
from verifier.search.input_split.box_log import SUMS_PER_DISJUNCT, BoxLog

_SLOPE_STEPS = SUMS_PER_DISJUNCT - 1
# The checker's relaxations differ slightly from these, so a bound must exceed 0 by this fraction
# of the atom's variation across the box.
_CHECKER_MARGIN = 1e-3
_RANDOM_MULTIPLIER, _RANDOM_MODULUS = 48271, 2**31 - 1  # the Park-Miller generator


class DisjunctWorkspace(NamedTuple):
    indptr: Array  # with `atoms`, the CSR structure of disjuncts x atoms
    atoms: Array
    atom_forms: Array  # the linear lower bound of each atom
    weights: Array  # for each entry of `atoms`, its weight in the disjunct's objective
    form: Array
    lane_disjuncts: Array
    objectives: Array  # columns x lanes
    errors: Array  # 1 x lanes: of the objectives
    regions: Array  # for each lane, the sub-box where its disjunct may hold; then their hull
    log: BoxLog


def allocate_disjunct_workspace(
    disjuncts: Sparse, input_count: int, column_count: int, log: BoxLog
) -> DisjunctWorkspace:
    return DisjunctWorkspace(
        indptr=disjuncts.indptr.astype(np.int64),
        atoms=disjuncts.indices.astype(np.int64),
        atom_forms=np.empty((disjuncts.shape[1], 1 + input_count)),
        weights=np.zeros(disjuncts.nnz),
        form=np.zeros(1 + input_count),
        lane_disjuncts=np.empty(LANES, np.int64),
        objectives=allocate_lanes(column_count, np.float64),
        errors=allocate_lanes(1, np.float64),
        regions=np.empty((LANES + 1, 2, input_count)),
        log=log,
    )


@inner
def bound_atoms(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    box: Array,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> None:
    """Write `disjuncts.atom_forms`, and add the checker's margin to each atom's error."""
    first_neuron = 1 + box.shape[1]
    forms = disjuncts.atom_forms
    for first in range(0, len(forms), LANES):
        lane_count = min(LANES, len(forms) - first)
        for column in range(first_neuron + neuron_count):
            store(scratch.lam, column, 0)
        for lane in range(lane_count):
            row = neuron_count + first + lane
            scratch.lam[0, lane] = matrix[row, 0]
            for column in get_columns(neurons, row):
                scratch.lam[column, lane] = matrix[row, column]
        back_substitute(matrix, neurons, neuron_count, box, scratch)
        for lane in range(lane_count):
            atom = first + lane
            for column in range(first_neuron):
                forms[atom, column] = scratch.lam[column, lane]
            for axis in range(first_neuron - 1):
                variation = abs(forms[atom, 1 + axis]) * (box[1, axis] - box[0, axis])
                neurons[ERROR, neuron_count + atom] += _CHECKER_MARGIN * variation
            forms[atom, 0] -= neurons[ERROR, neuron_count + atom]


@inner
def refute_disjuncts(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    box: Array,
    is_open: Array,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> float:
    """Clear `is_open` for the refuted disjuncts, and shrink `box` around the others.

    Return the minimum bound of the open disjuncts, or inf if there are none.
    """
    hull = disjuncts.regions[LANES]
    min_bound = np.inf
    lane_count = 0
    scratch.result[1, 0] = np.inf  # the minimum bound before any slope step
    for axis in range(box.shape[1]):
        hull[0, axis] = np.inf
        hull[1, axis] = -np.inf
    for disjunct in range(len(is_open)):
        if is_open[disjunct]:
            region = disjuncts.regions[lane_count]
            _copy_box(box, region)
            is_open[disjunct] = _combine_atoms(disjunct, region, disjuncts)
        if is_open[disjunct]:
            _load_objective(matrix, neurons, neuron_count, disjunct, lane_count, disjuncts)
            lane_count += 1
        if lane_count == LANES or (lane_count and disjunct == len(is_open) - 1):
            min_bound = _bound_objectives(
                matrix,
                neurons,
                neuron_count,
                box,
                is_open,
                lane_count,
                min_bound,
                disjuncts,
                scratch,
            )
            lane_count = 0
    if min_bound <= 0:
        _copy_box(hull, box)
    return min_bound


@inner
def _copy_box(source: Array, target: Array) -> None:
    for axis in range(source.shape[1]):
        target[0, axis] = source[0, axis]
        target[1, axis] = source[1, axis]


@inner
def _minimise_blend(form: Array, other: Array, weight: float, box: Array) -> float:
    """Return the minimum over `box` of (1 - weight) * form + weight * other."""
    min_value = form[0] + weight * (other[0] - form[0])
    for axis in range(box.shape[1]):
        slope = form[1 + axis] + weight * (other[1 + axis] - form[1 + axis])
        min_value += min(slope * box[0, axis], slope * box[1, axis])
    return float(min_value)


@inner
def _minimise_form(form: Array, box: Array) -> float:
    return _minimise_blend(form, form, 0.0, box)


@inner
def _shrink_box(form: Array, box: Array) -> bool:
    """Shrink `box` in place around the set where `form` <= 0. Return False if that is empty."""
    absolute_sum = abs(form[0])
    for axis in range(box.shape[1]):
        absolute_sum += abs(form[1 + axis]) * max(-box[0, axis], box[1, axis])
    max_increase = BOX_FORM_ERROR * absolute_sum - _minimise_form(form, box)
    if max_increase < 0:
        return False
    for axis in range(box.shape[1]):
        slope = form[1 + axis]
        if abs(slope) * (box[1, axis] - box[0, axis]) > max_increase:
            side = 1 if slope > 0 else 0
            box[side, axis] = box[1 - side, axis] + max_increase / slope
    return True


@inner
def _combine_atoms(disjunct: int, region: Array, disjuncts: DisjunctWorkspace) -> bool:
    """Shrink `region` by each atom of `disjunct`. Return False if it becomes empty.

    Also choose the atoms' weights, by coordinate ascent on the bound of their weighted sum.
    """
    start, stop = disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]
    form = disjuncts.form
    for sweep in range(3 if stop - start > 1 else 1):
        for entry in range(start, stop):
            other = disjuncts.atom_forms[disjuncts.atoms[entry]]
            if not _shrink_box(other, region):
                return False
            weight = 1.0
            bound = _minimise_form(other, region)
            is_first = sweep == 0 and entry == start
            previous_bound = -np.inf if is_first else _minimise_form(form, region)
            for axis in range(0 if is_first else region.shape[1]):
                # The bound is piecewise linear in the weight, with a kink where a slope is 0.
                if form[1 + axis] * other[1 + axis] < 0:
                    kink = form[1 + axis] / (form[1 + axis] - other[1 + axis])
                    kink_bound = _minimise_blend(form, other, kink, region)
                    if kink_bound > bound:
                        weight = kink
                        bound = kink_bound
            if is_first or bound > previous_bound:
                for k in range(len(form)):
                    form[k] = other[k] if weight == 1 else form[k] + weight * (other[k] - form[k])
                for other_entry in range(start, stop):
                    disjuncts.weights[other_entry] *= 1 - weight
                disjuncts.weights[entry] += weight
    return True


@inner
def _load_objective(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    disjunct: int,
    lane: int,
    disjuncts: DisjunctWorkspace,
) -> None:
    """Write the weighted sum of the atoms of `disjunct`, and its error, to `lane`."""
    disjuncts.lane_disjuncts[lane] = disjunct
    disjuncts.errors[0, lane] = 0
    for column in range(len(disjuncts.form) + neuron_count):
        disjuncts.objectives[column, lane] = 0
    for entry in range(disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]):
        row = neuron_count + disjuncts.atoms[entry]
        weight = disjuncts.weights[entry]
        if weight > 0:
            disjuncts.errors[0, lane] += weight * neurons[ERROR, row]
            disjuncts.objectives[0, lane] += weight * matrix[row, 0]
            for column in get_columns(neurons, row):
                disjuncts.objectives[column, lane] += weight * matrix[row, column]


@inner
def _bound_objectives(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    box: Array,
    is_open: Array,
    lane_count: int,
    min_bound: float,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> float:
    """Bound the lanes' objectives, with a few steps on the ReLUs' lower slopes.

    Extend the hull by the regions that remain, and return the updated `min_bound`.
    """
    first_neuron = 1 + box.shape[1]
    form = disjuncts.form
    for step in range(_SLOPE_STEPS + 1):
        for column in range(first_neuron + neuron_count):
            store(scratch.lam, column, load(disjuncts.objectives, column))
        back_substitute(matrix, neurons, neuron_count, box, scratch)
        store(scratch.lam, 0, load(scratch.lam, 0) - load(disjuncts.errors, 0))
        has_open_lane = False
        for lane in range(lane_count):
            for column in range(first_neuron):
                form[column] = scratch.lam[column, lane]
            disjunct = disjuncts.lane_disjuncts[lane]
            region = disjuncts.regions[lane]
            if is_open[disjunct]:
                _log_sum(neurons, neuron_count, disjunct, lane, disjuncts, scratch)
            is_open[disjunct] = is_open[disjunct] and _shrink_box(form, region)
            has_open_lane |= is_open[disjunct]
            if step == 0:
                bound = min(_minimise_form(form, region), 0.0)
                if is_open[disjunct] and not bound >= scratch.result[1, 0]:
                    scratch.result[1, 0] = bound
                    _save_worst_form(neurons, neuron_count, lane, form, scratch)
        if not has_open_lane:
            return min_bound
        if step < _SLOPE_STEPS:
            step_size = 0.5 ** (step + 1)
            _update_slopes(matrix, neurons, neuron_count, lane_count, step_size, disjuncts, scratch)
    hull = disjuncts.regions[LANES]
    for lane in range(lane_count):
        if is_open[disjuncts.lane_disjuncts[lane]]:
            min_bound = scratch.result[1, 0] if scratch.result[1, 0] <= 0 else -np.inf
            for axis in range(first_neuron - 1):
                hull[0, axis] = min(hull[0, axis], disjuncts.regions[lane, 0, axis])
                hull[1, axis] = max(hull[1, axis], disjuncts.regions[lane, 1, axis])
    return min_bound


@inner
def _log_sum(
    neurons: Array,
    neuron_count: int,
    disjunct: int,
    lane: int,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> None:
    """Log the atom weights and the lower slopes of `lane`, if the search is recorded."""
    log = disjuncts.log
    index = log.used[1]
    log.used[1] += 1
    if not len(log.owners):
        return
    log.owners[index] = disjunct
    start = disjuncts.indptr[disjunct]
    for entry in range(start, disjuncts.indptr[disjunct + 1]):
        log.weights[index, entry - start] = disjuncts.weights[entry]
    for k in range(neuron_count):
        if neurons[INTERCEPT, k]:
            log.slopes[index, int(neurons[VARIABLE, k])] = 1 + 4 * scratch.alpha[k, lane]


@inner
def _save_worst_form(
    neurons: Array, neuron_count: int, lane: int, form: Array, scratch: Scratch
) -> None:
    for column in range(len(form)):
        scratch.worst_form[column] = form[column]
    for k in range(neuron_count):
        scratch.worst_gaps[k] = abs(scratch.lam[len(form) + k, lane]) * neurons[INTERCEPT, k]


@inner
def _update_slopes(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    lane_count: int,
    step_size: float,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> None:
    """Move each lower slope by `step_size` towards its ReLU's phase at the minimising corner."""
    first_neuron = len(disjuncts.form)
    values = scratch.values
    for column in range(1, first_neuron):
        for lane in range(lane_count):
            side = 0 if scratch.lam[column, lane] > 0 else 1
            values[column, lane] = disjuncts.regions[lane, side, column - 1]
    for k in range(neuron_count):
        z = evaluate_row(matrix, neurons, k, values)
        lam = load(scratch.lam, first_neuron + k)
        alpha = load(scratch.alpha, k)
        upper_line = z * neurons[CHORD, k] + neurons[INTERCEPT, k]
        store(values, first_neuron + k, if_greater(0, lam, upper_line, z * alpha))
        if neurons[INTERCEPT, k] > 0:
            new_alpha = alpha + if_greater(z, 0, step_size, -step_size)
            store(scratch.alpha, k, minimum(maximum(new_alpha, 0), 1))


@inner
def probe_points(
    matrix: Array,
    neurons: Array,
    neuron_count: int,
    box: Array,
    is_open: Array,
    disjuncts: DisjunctWorkspace,
    scratch: Scratch,
) -> float:
    """Evaluate the corner that minimises `scratch.worst_form`, and random points near it.

    Write the best point to `scratch.point`, and return its margin.
    """
    input_count = box.shape[1]
    values = scratch.values
    for axis in range(input_count):
        corner = box[0 if scratch.worst_form[1 + axis] > 0 else 1, axis]
        for lane in range(LANES):  # a coordinate is random with probability lane / LANES
            scratch.random_state[0] = scratch.random_state[0] * _RANDOM_MULTIPLIER % _RANDOM_MODULUS
            fraction = scratch.random_state[0] / _RANDOM_MODULUS * LANES / max(lane, 1e-9)
            values[1 + axis, lane] = (
                corner if fraction > 1 else box[0, axis] + fraction * (box[1, axis] - box[0, axis])
            )
    for k in range(neuron_count):
        z = evaluate_row(matrix, neurons, k, values)
        store(values, 1 + input_count + k, maximum(z, neurons[FLOOR, k]))
    margin = fill(load(values, 0), np.inf)
    for disjunct in range(len(is_open)):
        if is_open[disjunct]:
            max_atom = fill(margin, -np.inf)
            for entry in range(disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]):
                row = neuron_count + disjuncts.atoms[entry]
                max_atom = maximum(max_atom, evaluate_row(matrix, neurons, row, values))
            margin = minimum(margin, max_atom)
    store(scratch.result, 0, margin)
    best_lane = 0
    for lane in range(LANES):
        if scratch.result[0, lane] < scratch.result[0, best_lane]:
            best_lane = lane
    for axis in range(input_count):
        scratch.point[axis] = values[1 + axis, best_lane]
    scratch.point[input_count] = scratch.result[0, best_lane]
    return float(scratch.result[0, best_lane])


@inner
def choose_axis(neuron_count: int, box: Array, scratch: Scratch) -> int:
    """Return the input that contributes most to the worst form's range and relaxation gaps."""
    input_count = box.shape[1]
    for k in range(neuron_count):
        total = 1e-300
        for axis in range(input_count if scratch.worst_gaps[k] else 0):
            total += scratch.contributions[k, axis]
        scratch.worst_gaps[k] /= total
    best_axis = 0
    best_score = -1.0
    for axis in range(input_count):
        score = (abs(scratch.worst_form[1 + axis]) * 0.25 + 1e-200) * (box[1, axis] - box[0, axis])
        for k in range(neuron_count):
            score += scratch.worst_gaps[k] * scratch.contributions[k, axis]
        if score > best_score:
            best_axis = axis
            best_score = score
    return best_axis
