"""The interface of the built-in branching rules, and the ranking of splits by their scores."""

from typing import Protocol

import numpy as np

from verifier.arrays import Floats, Ints, Mask
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.search.context import SearchContext


class Leaves(Protocol):
    """Leaves that are about to be split. Tables have the shape (leaf_count, len(relus))."""

    network: BoundedNetwork
    relus: Ints  # variable indices
    phases: Ints  # table: 1 if split as active, -1 if split as inactive, otherwise 0
    targets: Ints  # for each leaf, the atom that must be proved positive
    context: SearchContext

    def compute_costs(self) -> Floats:
        """Return the table of the amounts by which each ReLU's relaxation lowers the bound."""

    def compute_slacks(self) -> Floats:
        """Return the table of v - relu(z) at the relaxation's minimiser, in unscaled units."""

    def compute_cut_slopes(self) -> Floats:
        """Return the table of the cuts' coefficients on each ReLU, weighted by multiplier."""


class BranchingRule(Protocol):
    def __call__(self, leaves: Leaves) -> Floats:
        """Return a table of scores. The highest is split, and a negative one never is."""


def find_splittable(leaves: Leaves) -> Mask:
    """Return the table of the ReLUs that are unstable and not yet split."""
    is_unstable = (leaves.network.lower < 0) & (leaves.network.upper > 0)
    return np.asarray((leaves.phases == 0) & is_unstable[leaves.relus])


def rank_splits(rule: BranchingRule, leaves: Leaves, count: int) -> Ints:
    """Return `count` indices into `leaves.relus` per leaf, the best first, padded with -1."""
    scores = np.where(find_splittable(leaves), np.nan_to_num(rule(leaves)), -1)
    scores = np.pad(scores, ((0, 0), (0, count)), constant_values=-1)
    if count == 1:  # sorting would cost more than the split
        best = scores.argmax(axis=1)[:, None]
    else:
        best = np.argsort(-scores, kind="stable")[:, :count]
    return np.where(np.take_along_axis(scores, best, 1) >= 0, best, -1)


def choose_target_atoms(network: BoundedNetwork) -> Ints:
    """Return, for each disjunct, the atom with the highest lower bound relative to its range."""
    relative_lower = network.lower / (network.upper - network.lower + 1e-300)
    atom_lists = (network.get_atoms(disjunct) for disjunct in range(len(network.labels)))
    return np.array([atoms[np.argmax(relative_lower[atoms])] for atoms in atom_lists])
