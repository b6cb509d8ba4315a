"""Bounds from an LP or a small MILP tree for each side of each neuron."""

from dataclasses import dataclass

import numpy as np

from verifier.arrays import Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.budget import Budget
from verifier.encodings.bigm import encode_network
from verifier.search.milp.lp_tree import LpTree
from verifier.solvers.lp import LinearProgram


@dataclass(frozen=True)
class NeuronPrograms:
    """With `node_count` above 1, each LP is the root of a best-first tree on the binaries.

    Every bound is rebuilt from duals, because a solver's objective value may be too high.
    """

    node_count: int = 1

    def __call__(
        self, network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
    ) -> BoundedNetwork:
        prefix = network.truncate(stop)
        encoding = encode_network(prefix, prefix.splittable)
        program = LinearProgram(encoding.model)
        bounds = np.full((2, len(rows)), -np.inf)
        for index, row in enumerate(rows):
            for side, sign in enumerate((1.0, -1.0)):
                cost = np.zeros_like(encoding.model.cost)
                cost[row] = sign
                program.set_cost(cost)
                bounds[side, index] = self._compute_tree_bound(
                    LpTree(encoding, program), context.budget
                )
                if bounds[side, index] > 0:
                    break
        scale = encoding.scale[rows]
        return network.restrict_rows(rows, bounds[0] * scale, -bounds[1] * scale)

    def _compute_tree_bound(self, tree: LpTree, budget: Budget) -> float:
        leaf_bound = np.inf  # the minimum over the nodes that are not split
        for _ in range(self.node_count):
            if tree.bound >= leaf_bound:
                break
            node, solution = tree.solve_next(budget)
            if node.bound > 0 or tree.branch(node, solution) is None:
                leaf_bound = min(leaf_bound, node.bound)
        return min(leaf_bound, tree.bound)
