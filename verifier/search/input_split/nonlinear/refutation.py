"""For one box in each SIMD lane: refutes disjuncts, and shrinks the box around the others.

A form is a linear lower bound: a constant, and then a coefficient for each input. A region is a
box: its lower limits, and then its upper ones. A mask is 1 or 0 in each lane.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Mask, Sparse
from verifier.numerics.jit import inner, subroutine
from verifier.numerics.rounding import BOX_FORM_ERROR, UNDERFLOW_ERROR
from verifier.numerics.simd import (
    Lanes,
    absolute,
    allocate_lanes,
    any_nonzero,
    fill,
    if_greater,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
)
from verifier.search.input_split.nonlinear.row_bounds import (
    FAILED_ROW,
    LOWER,
    RowState,
    RowSystem,
    back_substitute,
    substitute_row,
)

# The checker's relaxations differ slightly from these, so a bound must exceed 0 by this fraction
# of its variation across the box.
_CHECKER_MARGIN = 1e-3
_SWEEP_COUNT = 2
_MAX_WEIGHT = 1e12
_SLOPE_SCORE = 0.15  # the weight of a form's own variation, beside that of the relaxations' gaps
_ATOM_SCORE = 0.3  # the weight of each atom's scores, beside those of the weighted sum


class DisjunctState(NamedTuple):
    indptr: Array  # with `atoms`, the CSR structure of disjuncts x atoms
    atoms: Array
    is_constraint: Array  # for each atom, whether it would be a degenerate objective
    has_form: Array  # for each atom, whether `atom_forms` is up to date
    is_open: Array  # a mask for each disjunct
    weights: Array  # for each entry of `atoms`, its weight in the disjunct's objective
    atom_forms: Array
    atom_scores: Array
    form: Array
    region: Array
    hull: Array  # of the open disjuncts' regions
    worst_form: Array  # of the open disjunct with the lowest bound; its constant is that bound
    worst_scores: Array  # for each input, what splitting it may gain for that disjunct


def allocate_disjunct_state(system: RowSystem, disjuncts: Sparse) -> DisjunctState:
    input_count = system.input_count
    disjunct_count, atom_count = disjuncts.shape
    return DisjunctState(
        indptr=disjuncts.indptr.astype(np.int64),
        atoms=disjuncts.indices.astype(np.int64),
        is_constraint=_mark_constraints(system, atom_count),
        has_form=np.zeros(atom_count, bool),
        is_open=allocate_lanes(disjunct_count, np.float64),
        weights=allocate_lanes(disjuncts.nnz, np.float64),
        atom_forms=allocate_lanes(atom_count * (1 + input_count), np.float64),
        atom_scores=allocate_lanes(atom_count * input_count, np.float64),
        form=allocate_lanes(1 + input_count, np.float64),
        region=allocate_lanes(2 * input_count, np.float64),
        hull=allocate_lanes(2 * input_count, np.float64),
        worst_form=allocate_lanes(1 + input_count, np.float64),
        worst_scores=allocate_lanes(input_count, np.float64),
    )


def _mark_constraints(system: RowSystem, atom_count: int) -> Mask:
    """Mark the atoms on the inputs alone, and those that bound one sum from both sides.

    Two such opposite atoms add up to a constant, at which coordinate ascent would stop.
    """
    limits = system.indptr[len(system.kind) - atom_count :].tolist()
    rows = [
        (system.indices[start:stop], system.data[start:stop]) for start, stop in pairwise(limits)
    ]
    keys = {(indices.tobytes(), data.tobytes()) for indices, data in rows}
    is_constraint = [
        (indices.tobytes(), (-data).tobytes()) in keys or (indices < system.input_count).all()
        for indices, data in rows
    ]
    return np.array(is_constraint, bool)


@subroutine
def refute_disjuncts(system: RowSystem, state: RowState, disjuncts: DisjunctState) -> None:
    """Update `is_open`, and write the hull and the worst disjunct's form and scores."""
    input_count = system.input_count
    first_atom = len(system.kind) - len(disjuncts.has_form)
    for atom in range(len(disjuncts.has_form)):
        disjuncts.has_form[atom] = False
    for axis in range(input_count):
        store(disjuncts.hull, axis, np.inf)
        store(disjuncts.hull, input_count + axis, -np.inf)
    store(disjuncts.worst_form, 0, np.inf)
    for disjunct in range(len(disjuncts.is_open)):
        start, stop = disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]
        is_open = load(disjuncts.is_open, disjunct)
        for entry in range(start, stop):
            store(disjuncts.weights, entry, 0)
            lower = load(state.fields, (first_atom + disjuncts.atoms[entry]) * state.stride + LOWER)
            is_open = if_greater(lower * _mask_valid_lanes(state), 0, 0, is_open)
        if any_nonzero(is_open):
            is_open = _refute_disjunct(system, state, disjuncts, disjunct, is_open)
        store(disjuncts.is_open, disjunct, is_open)


@inner
def _mask_valid_lanes(state: RowState) -> Lanes:
    return if_greater(0, load(state.failure, FAILED_ROW), 1, 0)


@inner
def _refute_disjunct(
    system: RowSystem, state: RowState, disjuncts: DisjunctState, disjunct: int, is_open: Lanes
) -> Lanes:
    """Return the updated `is_open`."""
    input_count = system.input_count
    start, stop = disjuncts.indptr[disjunct], disjuncts.indptr[disjunct + 1]
    region = disjuncts.region
    for limit in range(2 * input_count):
        store(region, limit, load(state.box, limit))
    if stop - start > 1:
        for entry in range(start, stop):
            if not disjuncts.has_form[disjuncts.atoms[entry]]:
                _bound_atom(system, state, disjuncts, entry)
        is_open = _combine_atoms(disjuncts, start, stop, is_open)
        if not any_nonzero(is_open):
            return is_open
    else:
        store(disjuncts.weights, start, 1)
    _bound_weighted_sum(system, state, disjuncts, start, stop)
    is_open *= _shrink_region(disjuncts.form, 0, region)
    if not any_nonzero(is_open):
        return is_open
    bound = _score_axes(system, state, disjuncts.form, region)
    is_worst = if_greater(load(disjuncts.worst_form, 0), bound, is_open, 0)
    _store_masked(disjuncts.worst_form, 0, is_worst, bound)
    hull = disjuncts.hull
    for axis in range(input_count):
        score = load(state.scores, axis)
        for entry in range(start, stop if stop - start > 1 else start):
            atom_score = load(disjuncts.atom_scores, disjuncts.atoms[entry] * input_count + axis)
            score += atom_score * _ATOM_SCORE
        _store_masked(disjuncts.worst_scores, axis, is_worst, score)
        _store_masked(disjuncts.worst_form, 1 + axis, is_worst, load(disjuncts.form, 1 + axis))
        _store_masked(hull, axis, is_open, minimum(load(region, axis), load(hull, axis)))
        upper = maximum(load(region, input_count + axis), load(hull, input_count + axis))
        _store_masked(hull, input_count + axis, is_open, upper)
    return is_open


@inner
def _bound_atom(system: RowSystem, state: RowState, disjuncts: DisjunctState, entry: int) -> None:
    """Write the form and the scores of the atom of `entry`."""
    input_count = system.input_count
    atom = disjuncts.atoms[entry]
    disjuncts.has_form[atom] = True
    store(disjuncts.weights, entry, 1)
    _bound_weighted_sum(system, state, disjuncts, entry, entry + 1)
    store(disjuncts.weights, entry, 0)
    _score_axes(system, state, disjuncts.form, state.box)
    for k in range(1 + input_count):
        store(disjuncts.atom_forms, atom * (1 + input_count) + k, load(disjuncts.form, k))
    for axis in range(input_count):
        store(disjuncts.atom_scores, atom * input_count + axis, load(state.scores, axis))


@inner
def _score_axes(system: RowSystem, state: RowState, form: Array, region: Array) -> Lanes:
    """Turn `state.scores` into the share of the form's deficit that each split may remove.

    Return the form's minimum on `region`, or 0 if that is less.
    """
    input_count = system.input_count
    bound = _minimise_sum(form, form, 0, fill(load(form, 0), 0), region)
    bound = minimum(maximum(bound, -np.inf), 0)  # a NaN becomes -inf
    total = bound * -1 + UNDERFLOW_ERROR
    for axis in range(input_count):
        width = load(region, input_count + axis) - load(region, axis)
        box_width = load(state.box, input_count + axis) - load(state.box, axis)
        score = load(state.scores, axis) * maximum(width / box_width, 0)
        score += absolute(load(form, 1 + axis)) * width * _SLOPE_SCORE
        store(state.scores, axis, score)
        total += score
    for axis in range(input_count):
        store(state.scores, axis, load(state.scores, axis) / total)
    return bound


@inner
def _store_masked(array: Array, row: int, mask: Lanes, value: Lanes) -> None:
    store(array, row, if_greater(mask, 0, value, load(array, row)))


@subroutine
def _bound_weighted_sum(
    system: RowSystem, state: RowState, disjuncts: DisjunctState, start: int, stop: int
) -> None:
    """Write to `disjuncts.form` a bound on the weighted sum of the entries `start` to `stop`.

    In a lane that has failed, only atoms on the inputs alone have a valid bound.
    """
    input_count = system.input_count
    first_atom = len(system.kind) - len(disjuncts.has_form)
    constant = fill(load(state.box, 0), 0)
    row_stop = 0
    for entry in range(start, stop):
        row = first_atom + disjuncts.atoms[entry]
        constant += substitute_row(system, state, row, load(disjuncts.weights, entry))
        if system.indptr[row] < system.indptr[row + 1]:
            row_stop = max(row_stop, system.indices[system.indptr[row + 1] - 1] + 1)
    for axis in range(input_count):
        store(state.scores, axis, 0)
    constant = back_substitute(system, state, row_stop, constant, np.True_)
    is_valid = _mask_valid_lanes(state) if row_stop > input_count else fill(constant, 1)
    for axis in range(input_count):
        slope = load(state.multipliers, axis)
        store(state.multipliers, axis, 0)
        width = load(state.box, input_count + axis) - load(state.box, axis)
        constant -= absolute(slope) * width * _CHECKER_MARGIN
        store(disjuncts.form, 1 + axis, if_greater(is_valid, 0, slope, 0))
    store(disjuncts.form, 0, if_greater(is_valid, 0, constant, -1))


@inner
def _minimise_sum(form: Array, others: Array, first: int, weight: Lanes, region: Array) -> Lanes:
    """Minimise `form` plus `weight` times the form at row `first` of `others`."""
    input_count = len(region) // 2
    min_value = multiply_add(load(others, first), weight, load(form, 0))
    for axis in range(input_count):
        slope = multiply_add(load(others, first + 1 + axis), weight, load(form, 1 + axis))
        min_value += minimum(slope * load(region, axis), slope * load(region, input_count + axis))
    return min_value


@inner
def _shrink_region(forms: Array, first: int, region: Array) -> Lanes:
    """Shrink `region` around the set where the form at row `first` is at most 0.

    Return the mask of the lanes where that set may not be empty. A NaN changes nothing.
    """
    input_count = len(region) // 2
    min_value = load(forms, first)
    magnitude = absolute(min_value)
    for axis in range(input_count):
        slope = load(forms, first + 1 + axis)
        lower_term = slope * load(region, axis)
        upper_term = slope * load(region, input_count + axis)
        min_value += minimum(lower_term, upper_term)
        magnitude += absolute(lower_term) + absolute(upper_term)
    max_increase = magnitude * BOX_FORM_ERROR - min_value
    for axis in range(input_count):
        slope = load(forms, first + 1 + axis)
        lower, upper = load(region, axis), load(region, input_count + axis)
        step = max_increase / slope
        store(region, axis, if_greater(0, slope, maximum(upper + step, lower), lower))
        store(region, input_count + axis, if_greater(slope, 0, minimum(lower + step, upper), upper))
    return if_greater(0, max_increase, 0, 1)


@inner
def _combine_atoms(disjuncts: DisjunctState, start: int, stop: int, is_open: Lanes) -> Lanes:
    """Shrink the region by each atom, and return the updated `is_open`.

    Also choose the atoms' weights: 1 for an objective, and for the others Lagrange multipliers,
    by coordinate ascent on the bound of the weighted sum.
    """
    form, forms, region = disjuncts.form, disjuncts.atom_forms, disjuncts.region
    for entry in range(start, stop):
        is_open *= _shrink_region(forms, disjuncts.atoms[entry] * len(form), region)
    if not any_nonzero(is_open):
        return is_open
    objective = _choose_objective(disjuncts, start, stop)
    for k in range(len(form)):
        store(form, k, 0)
    for entry in range(start, stop):
        _add_atom(disjuncts, entry, if_greater(absolute(objective - entry), 0, 0, 1))
    zero = fill(is_open, 0)
    bound = _minimise_sum(form, form, 0, zero, region)
    for _ in range(_SWEEP_COUNT):
        for entry in range(start, stop):
            is_multiplier = absolute(objective - entry) * is_open
            if not any_nonzero(is_multiplier):
                continue
            first = disjuncts.atoms[entry] * len(form)
            min_step = load(disjuncts.weights, entry) * -1
            step = zero
            for k in range(1, len(form)):
                # The bound is concave in the weight, with a kink where a slope is 0.
                kink = maximum(load(form, k) / load(forms, first + k) * -1, min_step)
                kink = if_greater(is_multiplier, 0, minimum(kink, _MAX_WEIGHT), 0)
                if any_nonzero(kink):
                    kink_bound = _minimise_sum(form, forms, first, kink, region)
                    step = if_greater(kink_bound, bound, kink, step)
                    bound = maximum(kink_bound, bound)
            _add_atom(disjuncts, entry, step)
    return is_open


@inner
def _choose_objective(disjuncts: DisjunctState, start: int, stop: int) -> Lanes:
    """Return the entry whose atom excludes most of the region. A constraint comes last."""
    forms, region = disjuncts.atom_forms, disjuncts.region
    input_count = len(region) // 2
    objective = fill(load(region, 0), start)
    best_score = fill(objective, -np.inf)
    for entry in range(start, stop):
        atom = disjuncts.atoms[entry]
        first = atom * (1 + input_count)
        min_value = load(forms, first)
        variation = fill(min_value, 0)
        for axis in range(input_count):
            lower_term = load(forms, first + 1 + axis) * load(region, axis)
            upper_term = load(forms, first + 1 + axis) * load(region, input_count + axis)
            min_value += minimum(lower_term, upper_term)
            variation += absolute(upper_term - lower_term)
        score = min_value / (absolute(min_value) + variation) - 2 * disjuncts.is_constraint[atom]
        objective = if_greater(score, best_score, entry, objective)
        best_score = maximum(score, best_score)
    return objective


@inner
def _add_atom(disjuncts: DisjunctState, entry: int, weight: Lanes) -> None:
    form = disjuncts.form
    first = disjuncts.atoms[entry] * len(form)
    store(disjuncts.weights, entry, maximum(load(disjuncts.weights, entry) + weight, 0))
    for k in range(len(form)):
        store(form, k, load(form, k) + load(disjuncts.atom_forms, first + k) * weight)
