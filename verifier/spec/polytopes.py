"""Derives box limits for inputs that are bounded only by linear constraints."""

from dataclasses import replace

import numpy as np

from verifier.arrays import Floats, Mask
from verifier.errors import InputError
from verifier.numerics.property_errors import POLYTOPE_BOX_MARGIN
from verifier.spec.formula import TRUE, Atom
from verifier.spec.problem import Problem, build_atom_rows
from verifier.spec.query import Query

MAX_INPUT_MAGNITUDE = 1e30
_INFEASIBLE = 2  # a status of linprog


def bound_inputs(problem: Problem, query: Query) -> Problem:
    """Return `problem` with finite boxes. Raise InputError for an unbounded input."""
    if not len(problem) or not _is_unbounded(np.array(problem.box)).any():
        return problem
    varied = np.union1d(problem.varied, np.nonzero(_is_unbounded(np.array(problem.box)))[1])
    input_count = problem.network.input_count
    limits = np.empty((2, len(problem), len(varied)))
    cached_limits: dict[object, Floats] = {}
    for k, members in enumerate(problem.disjuncts.tolil().rows):
        box = np.array([problem.shared_lower, problem.shared_upper])
        box[:, problem.varied] = problem.varied_lower[k], problem.varied_upper[k]
        atoms = [problem.atoms[m] for m in members]
        atoms = [atom for atom in atoms if max(atom.columns, default=0) < input_count]
        if (key := (box[:, varied].tobytes(), *atoms)) not in cached_limits:
            cached_limits[key] = _compute_bounding_box(atoms, box, query)[:, varied]
        limits[:, k] = cached_limits[key]
    return replace(problem, varied=varied, varied_lower=limits[0], varied_upper=limits[1])


def _is_unbounded(box: Floats) -> Mask:
    return ~(np.abs(box) <= MAX_INPUT_MAGNITUDE)


def _compute_bounding_box(atoms: list[Atom], box: Floats, query: Query) -> Floats:
    """Return `box` with finite limits that enclose all its points that satisfy `atoms`."""
    from scipy.optimize import linprog  # slow to import, and seldom needed

    matrix, constants = build_atom_rows([TRUE, *atoms], box.shape[1])
    result = box.copy()
    faces = []
    for side, column in zip(*np.nonzero(_is_unbounded(box)), strict=True):
        direction = np.zeros(box.shape[1])
        direction[column] = 1 if side == 0 else -1
        message = f"input {query.get_input_name(column)} has no {('lower', 'upper')[side]} bound"
        solution = linprog(direction, matrix, -constants, bounds=box.T)
        if solution.status == _INFEASIBLE:
            raise InputError(f"{message}, and the constraints on the inputs contradict each other")
        if solution.status != 0:
            raise InputError(f"{message} (within {MAX_INPUT_MAGNITUDE:g})")
        face = solution.fun - POLYTOPE_BOX_MARGIN * (1 + np.abs(solution.x).max())
        result[side, column] = direction[column] * face
        faces.append((message, direction, face, np.maximum(-solution.ineqlin.marginals, 0)))
    # The solver is not trusted. Its duals must show that no feasible point in the box is on a new
    # face. The feasible set is convex, so it then lies inside the box.
    for message, direction, face, multipliers in faces:
        slope = direction + multipliers @ matrix
        if not (slope * result).min(axis=0).sum() + multipliers @ constants > face:
            raise InputError(f"{message} that the linear constraints provably imply; state one")
    return result
