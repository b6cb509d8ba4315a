"""The input-splitting kernel on cells that the caller chooses."""

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.reduction.reducer import reduce_network
from verifier.network.graph import LINEAR
from verifier.network.nonlinear_operators import is_smooth
from verifier.search.context import SearchContext
from verifier.search.input_split.kernel import CANDIDATE, STALLED
from verifier.search.input_split.workspace import InputSplitWorkspace
from verifier.search.root_bounds import build_root, compute_root_bounds
from verifier.spec.problem import Problem

_MAX_NEURONS = 1500  # the kernel's matrices are dense
_PIECE_COUNT = 8  # in the envelope of a smooth neuron
_BOXES_PER_CELL = 16


class CellFilter:
    def __init__(self, problem: Problem, context: SearchContext) -> None:
        self._is_refuted = not len(problem)
        self._workspace = None
        if self._is_refuted:
            return
        problem = problem.merge_boxes()
        self._box = np.array(problem.box)
        root = build_root(problem, problem.box, context)
        network, self._failure = compute_root_bounds(root, context, piece_count=_PIECE_COUNT)
        if self._failure:
            return
        self._is_refuted = not len(network.open_disjuncts)
        if not self._is_refuted and (network := reduce_network(network, context)).input_count:
            self._workspace = InputSplitWorkspace(network)

    @staticmethod
    def applies_to(problem: Problem) -> bool:
        kind = problem.network.kind
        return bool(np.where(is_smooth(kind), _PIECE_COUNT, kind != LINEAR).sum() <= _MAX_NEURONS)

    def filter_cell(self, cell: Floats) -> tuple[list[Floats], bool]:
        """Disjoint boxes that hold all the counterexamples in `cell`, and whether one is likely."""
        if self._is_refuted:
            return [], False
        cell = np.array([np.maximum(cell[0], self._box[0]), np.minimum(cell[1], self._box[1])])
        if (cell[0] > cell[1]).any():
            return [], False
        if self._workspace is None:
            return [cell], not self._failure
        network = self._workspace.network
        inputs = network.origin[: network.input_count]
        centre = network.system.centre[inputs]
        visit = self._workspace.visit(cell[:, inputs] - centre, -np.inf, _BOXES_PER_CELL)
        boxes = np.repeat(cell[None], visit.open_count, axis=0)
        boxes[:, :, inputs] = self._workspace.stack.boxes[: visit.open_count] + centre
        return list(boxes.clip(*cell)), visit.status in (CANDIDATE, STALLED)
