"""MN-BaB's active-constraint score, and its adjustment of any score for the cost of a split."""

from dataclasses import dataclass

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.search.branching.rule import BranchingRule, Leaves


def score_active_constraints(leaves: Leaves) -> Floats:
    """Return |sum of multiplier * coefficient| over the cuts on each ReLU, plus its upper line's.

    Both are multiplied by the height of the relaxation, so the score is scale-invariant.
    """
    heights = compute_relaxation_heights(leaves.network, leaves.relus)
    return np.asarray(np.abs(leaves.compute_cut_slopes()) * heights + leaves.compute_costs())


@dataclass(frozen=True)
class CostAdjusted:
    """Divides the scores of `rule` by the multiply-adds needed to bound the later layers again."""

    rule: BranchingRule

    def __call__(self, leaves: Leaves) -> Floats:
        network = leaves.network
        starts = network.system.starts
        row_counts = np.diff(np.searchsorted(np.r_[network.unstable, network.size - 1], starts))
        work = row_counts * network.weights.indptr[starts[1:]].astype(float)
        remaining_work = np.cumsum(work[::-1])[::-1]
        next_layer = network.get_layer_indices(leaves.relus) + 1
        return np.asarray(self.rule(leaves) / remaining_work[next_layer])
