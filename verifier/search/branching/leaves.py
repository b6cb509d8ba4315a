"""The leaves of the two kinds of tree, as branching rules see them."""

import numpy as np

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.backends.protocol import DualSolution, SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.dual import build_problems
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.bounds.search_trees import SearchTreeBatch
from verifier.encodings.bigm import Encoding
from verifier.search.branching.rule import choose_target_atoms
from verifier.search.context import SearchContext
from verifier.solvers.model import Node, SparseModel


class DualLeaves:
    """A batch from the search on ReLUs. Each table costs another pass of the dual bound."""

    def __init__(self, trees: SearchTreeBatch, leaves: Ints, context: SearchContext) -> None:
        self._trees = trees
        self._leaves = leaves
        self.context = context
        self.network = trees.dual.network
        self.relus: Ints = trees.dual.relus
        self.phases: Ints = trees.get_phases(leaves)
        self.targets = trees.targets[trees.tree[leaves]]

    def _solve_leaves(self, options: SolveOptions) -> DualSolution:
        problems = build_problems(self.targets, 1, self._leaves)
        return self._trees.dual.solve(problems, options, self.context.budget, self._trees.nodes)

    def compute_costs(self) -> Floats:
        lam = self._solve_leaves(SolveOptions(0, needs_coefficients=True)).coefficients
        upper_multipliers = np.maximum(-lam[:, : len(self.relus)], 0)
        return np.asarray(upper_multipliers * compute_relaxation_heights(self.network, self.relus))

    def compute_slacks(self) -> Floats:
        network = self.network
        values = self._solve_leaves(SolveOptions(1, value_count=network.size)).values
        z = (network.weights[self.relus] @ values.T).T + network.bias[self.relus]
        return np.asarray(np.maximum(values[:, self.relus] - np.maximum(z, 0), 0))

    def compute_cut_slopes(self) -> Floats:
        network, trees = self.network, self._trees
        atoms = np.arange(network.first_atom, network.size)
        cuts = np.setdiff1d(atoms, network.first_atom + network.disjuncts.indices)
        beta = trees.nodes.multipliers.read(self._leaves).beta[:, trees.dual.slot[cuts]]
        return np.asarray(
            beta @ _select_last_layer_terms(network.weights[cuts], network, self.relus)
        )


class LpLeaf:
    """One node of a tree over LPs. `model` is the encoding's, with any cuts that have duals."""

    def __init__(
        self, encoding: Encoding, node: Node, model: SparseModel, context: SearchContext
    ) -> None:
        self._encoding, self._node, self._model, self.context = encoding, node, model, context
        self.network, self.relus, self.phases = encoding.network, encoding.relus, node.fixed[None]
        self.targets = choose_target_atoms(self.network)

    def compute_costs(self) -> Floats:
        return self._encoding.compute_gap_costs(self._node.duals)[None]

    def compute_slacks(self) -> Floats:
        return (self._encoding.compute_gaps(self._node.values) * self._encoding.scale[self.relus])[
            None
        ]

    def compute_cut_slopes(self) -> Floats:
        cuts = np.arange(len(self._encoding.model.row_lower), len(self._model.row_lower))
        slopes = self._node.duals(cuts) @ _select_last_layer_terms(
            self._model.matrix[cuts], self.network, self.relus
        )
        return np.asarray(slopes / self._encoding.scale[self.relus])[None]


def _select_last_layer_terms(cuts: Sparse, network: BoundedNetwork, relus: Ints) -> Sparse:
    """A cut is about the ReLUs of the last layer that it reads. The others only make up their z."""
    entries = cuts[:, relus].tocoo()
    layers = network.get_layer_indices(relus)[entries.col]
    last = np.zeros(cuts.shape[0], int)
    np.maximum.at(last, entries.row, layers)
    entries.data *= layers == last[entries.row]
    return entries.tocsr()
