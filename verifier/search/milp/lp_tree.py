"""Best-first trees over LP bounds that are rebuilt from the duals, trusting no solver."""

import heapq
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.budget import Budget
from verifier.encodings.bigm import Encoding
from verifier.proof.tree_log import TreeLog
from verifier.search.context import NumericalTie, SearchContext, Undecided
from verifier.solvers.lp import LinearProgram, LpSolution

_MIN_GAP = 1e-9  # a ReLU whose relaxation is this close to it is not split


class LpNode(NamedTuple):
    bound: float
    negated_index: int  # so that of equal bounds, the latest node comes first
    phases: Ints


class LpTree:
    """The open nodes of a branch and bound on an encoding's binaries. The root is node 0."""

    def __init__(self, encoding: Encoding, program: LinearProgram) -> None:
        self._encoding = encoding
        self._program = program
        model = encoding.model
        root_phases = (model.lower + model.upper)[model.binaries].astype(np.int8) - 1
        self._heap = [LpNode(-np.inf, 0, root_phases)]
        self._node_count = 1

    @property
    def bound(self) -> float:
        """The least over the open nodes."""
        return self._heap[0].bound if self._heap else np.inf

    def solve_next(self, budget: Budget) -> tuple[LpNode, LpSolution]:
        """Remove the node with the least bound, and return it with the bound of its own LP."""
        node = heapq.heappop(self._heap)
        self._program.fix_binaries(node.phases, self._encoding.model)
        solution = self._program.solve(budget)
        return node._replace(bound=max(node.bound, solution.bound)), solution

    def branch(self, node: LpNode, solution: LpSolution) -> int | None:
        """Add the children of `node`, active first. Returns the binary, or None if none is left."""
        gaps = (node.phases == 0).astype(float)
        if solution.values is not None:
            gaps *= self._encoding.compute_gaps(solution.values)
        if gaps.max(initial=0) <= _MIN_GAP:
            return None
        binary = int(gaps.argmax())
        for phase in (1, -1):
            phases = node.phases.copy()
            phases[binary] = phase
            heapq.heappush(self._heap, LpNode(node.bound, -self._node_count, phases))
            self._node_count += 1
        return binary


def refute_by_lp_tree(encoding: Encoding, context: SearchContext) -> None:
    """The last resort. Returns only if the encoding's one disjunct cannot hold."""
    network = encoding.network
    tree = LpTree(encoding, LinearProgram(encoding.model))
    rows = np.arange(network.input_count, network.size)
    log = TreeLog(rows, rows[-1:], signs=np.zeros(1, int))
    is_recording = context.recorder.is_recording(network)
    tie_bound = np.inf
    # A node whose bound is not below a tie's cannot hide a clearer counterexample.
    while tree.bound < tie_bound:
        node, solution = tree.solve_next(context.budget)
        context.add_counts(milp_nodes=1)
        log_node = np.array([-node.negated_index])
        if solution.bound > 0:
            if is_recording and solution.duals is not None:
                log.add_multipliers(log_node, None, _scale_multipliers(encoding, solution.duals))
            continue
        if solution.values is not None:
            context.try_points([encoding.decode_input(solution.values)], "milp")
        if (binary := tree.branch(node, solution)) is not None:
            log.add_splits(log_node, encoding.relus[[binary]] - network.input_count)
        elif solution.values is None:
            raise Undecided("the LP solver could not settle a badly scaled subproblem")
        else:
            tie_bound = min(tie_bound, node.bound - _MIN_GAP)
    if tie_bound < np.inf:
        raise NumericalTie
    if is_recording:
        context.recorder.record_refutation(network, *log.build_refutation_step(0))


def _scale_multipliers(encoding: Encoding, duals: Floats) -> Floats:
    """Those of the network's own equations, which are the model's first rows, each scaled."""
    scale = encoding.scale[encoding.network.input_count :]
    return np.asarray(-duals[: len(scale)] / scale)[None]
