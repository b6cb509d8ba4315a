"""Facets of multi-neuron hulls, as cuts for the MILP."""

import numpy as np
from scipy.sparse import diags_array, hstack

from verifier.bounds.context import BoundContext
from verifier.bounds.relaxation_heights import compute_relaxation_heights
from verifier.encodings.bigm import Encoding
from verifier.encodings.hulls import Facets, find_violated_facets
from verifier.encodings.rows import RelaxedPoint
from verifier.numerics.rounding import MILP_CUT_ERROR
from verifier.solvers.model import Cut, Node

_MIN_VIOLATION = 0.002
_MAX_CUTS = 60
_MIN_COEFFICIENT = 1e-6  # solvers drop tiny coefficients, so those raise the cut's limit


class HullCuts:
    """For one tree. It finds the facets at the root, and returns those that each node violates."""

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._facets: Facets | None = None

    def __call__(self, encoding: Encoding, node: Node, context: BoundContext) -> list[Cut]:
        if node.depth == node.round == 0 and not self._facets:
            point = _build_relaxed_point(encoding, node)
            self._facets = find_violated_facets(point, self._group_size, context)
        if not self._facets:
            return []
        z_matrix, v_matrix, limits = self._facets
        scale = diags_array(encoding.scale)
        # z = v - s, and the columns of s follow those of v.
        blocks = [(z_matrix + v_matrix) @ scale, -(z_matrix @ scale)[:, encoding.relus]]
        rows = hstack(blocks, format="csr")
        violations = rows @ node.values[: rows.shape[1]] - limits
        max_magnitudes = np.maximum(np.abs(encoding.model.lower), np.abs(encoding.model.upper))
        cut_count = min(_MAX_CUTS, int(np.count_nonzero(violations > _MIN_VIOLATION)))
        cuts = []
        for k in np.argsort(-violations)[:cut_count]:
            entries = slice(*rows.indptr[k : k + 2])
            columns, values = rows.indices[entries], rows.data[entries]
            is_kept = np.abs(values) > _MIN_COEFFICIENT
            dropped_sum = np.abs(values[~is_kept]) @ max_magnitudes[columns[~is_kept]]
            if is_kept.any():
                limit = limits[k] + dropped_sum + MILP_CUT_ERROR
                cuts.append(Cut(columns[is_kept], values[is_kept], limit))
        return cuts


def _build_relaxed_point(encoding: Encoding, node: Node) -> RelaxedPoint:
    network = encoding.network
    heights = np.maximum(compute_relaxation_heights(network, encoding.relus), 1e-300)
    upper_multipliers = np.zeros(network.size)
    upper_multipliers[encoding.relus] = encoding.compute_gap_costs(node.duals) / heights
    return RelaxedPoint(network, node.values[: network.size] * encoding.scale, upper_multipliers, 0)
