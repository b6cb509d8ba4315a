"""Divides a problem into parts that cover it, identically on every machine."""

from dataclasses import replace

import numpy as np
from scipy.sparse import eye_array, hstack, vstack

from verifier.arrays import Floats, Sparse
from verifier.network.graph import LINEAR
from verifier.numerics.boxes import bisect_box
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS
from verifier.spec.formula import Atom
from verifier.spec.problem import Problem


def select_part(problem: Problem, index: int, count: int) -> Problem:
    """Return part `index` of `count`, by repeated bisection. `index` starts at 0."""
    half_space_count = 0
    while count > 1 and len(problem):
        lower_count = count // 2
        if index < lower_count:
            side = 0
            count = lower_count
        else:
            side = 1
            index -= lower_count
            count -= lower_count
        lower, upper = problem.box
        has_few_inputs = np.count_nonzero(upper - lower) <= MAX_SPLIT_INPUTS
        if len(problem) > 1 and not (problem.has_one_box and has_few_inputs):
            problem = problem.bisect()[side]
        elif has_few_inputs:
            problem = _select_half_box(problem, side)
        else:
            problem = _select_half_space(problem, side, half_space_count)
            half_space_count += 1
    return problem


def _compose_first_layer(problem: Problem) -> tuple[Sparse, Floats]:
    """Return the z of the first nonlinear layer, or else the last, as matrix @ x + constants."""
    network = problem.network
    affine = eye_array(network.input_count + 1, format="csr")  # rows and columns: 1, then x
    for rows, kind, block in network.iterate_layers():
        layer = hstack([network.bias[rows, None], block[:, : rows.start]], format="csr") @ affine
        if kind != LINEAR:
            break
        affine = vstack([affine, layer], format="csr")
    return layer[:, 1:], layer[:, [0]].toarray().ravel()


def _select_half_box(problem: Problem, side: int) -> Problem:
    """Bisect the input that contributes most to the first layer's ranges, and keep `side`."""
    box = np.array(problem.box)
    matrix, _ = _compose_first_layer(problem)
    scores = (abs(matrix).sum(axis=0) + 1e-9) * (box[1] - box[0])
    box = bisect_box(box, int(np.argmax(_round_significands(scores))))[side]
    varied = np.repeat(box[:, None, problem.varied], len(problem), axis=1)
    return replace(
        problem,
        shared_lower=box[0],
        shared_upper=box[1],
        varied_lower=varied[0],
        varied_upper=varied[1],
    )


def _select_half_space(problem: Problem, side: int, rank: int) -> Problem:
    """Keep one `side` of z = 0, for the first-layer neuron that is the `rank`-th most unstable."""
    matrix, constants = _compose_first_layer(problem)
    lower, upper = problem.box
    radii = abs(matrix) @ (upper - lower) / 2
    centres = matrix @ (lower + upper) / 2 + constants
    order = np.argsort(-_round_significands(radii - np.abs(centres)), kind="stable")
    neuron = order[rank % len(order)]
    row = matrix[[neuron]].sorted_indices()
    atom = Atom(
        tuple(row.indices.tolist()),
        tuple(_round_significands(row.data).tolist()),
        float(_round_significands(constants)[neuron]),
    )
    if side:
        atom = atom.get_opposite(False)
    disjuncts = hstack([problem.disjuncts, np.ones((1, 1))], format="csr")
    return replace(problem, atoms=(*problem.atoms, atom), disjuncts=disjuncts)


def _round_significands(values: Floats) -> Floats:
    """Round to float32's precision, because machines may differ in the last bits of a sum."""
    significands, exponents = np.frexp(values)
    return np.asarray(np.ldexp(significands.astype(np.float32).astype(np.float64), exponents))
