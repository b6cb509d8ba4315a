"""The MILP solver's cuts, as rows for the dual bound (GCP-CROWN).

The solver only proposes a row. Its constant is proved by branching on the dual bound, so an
invalid cut is weakened until it is valid.
"""

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, vstack

from verifier.arrays import Floats, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.linear_form_bounds import maximise_by_branching
from verifier.encodings.bigm import Encoding, encode_network
from verifier.encodings.rows import RelaxedPoint, Rows
from verifier.numerics.rounding import TERM_ERROR
from verifier.solvers.cut_pool import collect_root_cuts
from verifier.solvers.lp import LinearProgram
from verifier.solvers.model import build_cut_matrix

_MAX_CUTS = 48
_SPLITS_PER_CUT = 60


def build_solver_rows(network: BoundedNetwork, target: int, context: BoundContext) -> Rows | None:
    """Return the proved cuts with a nonzero LP dual. `network` has one disjunct, with `target`."""
    encoding = encode_network(network)
    if not (encoding.is_well_scaled and len(encoding.relus)):
        return None
    if not (cuts := collect_root_cuts(encoding.model, context.budget)):
        return None
    program = LinearProgram(encoding.model)
    program.add(cuts)
    if (duals := program.solve(context.budget).duals) is None:
        return None
    multipliers = -duals[-len(cuts) :] * encoding.scale[target]
    selected = np.argsort(-multipliers)[: min(_MAX_CUTS, np.count_nonzero(multipliers > 0))]
    if not len(selected):
        return None
    cut_matrix = build_cut_matrix([cuts[k] for k in selected], len(encoding.model.cost))
    matrix, offsets = _project_cuts(encoding, cut_matrix, target)
    proposed = offsets - [cuts[k].limit for k in selected]
    max_violations = maximise_by_branching(network, matrix, proposed, _SPLITS_PER_CUT, context)
    constants = proposed - max_violations - TERM_ERROR * (np.abs(proposed) + np.abs(max_violations))
    proved = np.flatnonzero(np.isfinite(constants))
    multipliers = multipliers[selected][proved]
    return Rows(matrix[proved], constants[proved], multipliers, multipliers)


def update_row_gains(rows: Rows, point: RelaxedPoint, context: BoundContext) -> Rows | None:
    """Return `rows` with gains from their violation at `point`, in the first round only."""
    if point.round:
        return None
    violations = rows.matrix @ point.values + rows.constants
    return rows._replace(gains=rows.initial_multipliers * violations)


def _project_cuts(encoding: Encoding, cuts: Sparse, target: int) -> tuple[Sparse, Floats]:
    """Return rows over v, and their constants, that are at most the left sides of `cuts`.

    The dual bound has no binaries, so v / upper <= d <= 1 - s / -lower eliminates them.
    """
    network = encoding.network
    relus = encoding.relus
    # These are rows over v, with a last column of constants.
    v_rows = eye_array(network.size, network.size + 1, format="csr")
    z_rows = csr_array(vstack([network.weights.T, csr_array(network.bias[None])]).T)
    value_rows = vstack([v_rows[: network.first_atom], z_rows[network.first_atom :]], format="csr")
    s_rows = v_rows[relus] - z_rows[relus]
    v_terms = cuts[:, : network.size]
    s_terms = cuts[:, network.size : network.size + len(relus)]
    d_terms = cuts[:, encoding.model.binaries]
    positive_terms, negative_terms = d_terms.maximum(0), d_terms.minimum(0)
    rows = (
        v_terms @ diags_array(1 / encoding.scale) @ value_rows
        + s_terms @ diags_array(1 / encoding.scale[relus]) @ s_rows
        + positive_terms @ diags_array(1 / network.upper[relus]) @ v_rows[relus]
        + negative_terms @ diags_array(1 / network.lower[relus]) @ s_rows
        + cuts[:, [encoding.margin]] @ value_rows[[target]] / encoding.scale[target]
    ).tocsr()
    return rows[:, :-1], rows[:, [-1]].toarray().ravel() + negative_terms.sum(axis=1)
