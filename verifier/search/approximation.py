"""A piecewise-linear form of a network, with a bound on the error of its values."""

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.errors import InputError
from verifier.network.graph import RELU, slice_rows
from verifier.network.nonlinear_operators import is_smooth
from verifier.search.context import SearchContext
from verifier.search.root_bounds import RootNetwork, compute_root_bounds

_MIN_PIECES, _MAX_PIECES = 16, 1024  # in the envelope of one neuron
_MAX_ADDED_VARIABLES = 4096  # beyond this the envelopes are not refined: each piece is a binary


def approximate_network(
    root: RootNetwork, observed: list[int], max_error: float, context: SearchContext
) -> tuple[BoundedNetwork, Floats]:
    """Bound `root`, with envelopes for its smooth activations.

    Their pieces are doubled until the `observed` variables are within `max_error`, or a size limit
    is reached. Also returns the error bound of each of those variables. The atoms are numbered
    after the variables.
    """
    piece_count = _MIN_PIECES
    while True:
        relaxed, failure = compute_root_bounds(root, context, piece_count=piece_count)
        if failure and is_smooth(root.network.kind).any():
            raise InputError(f"the model has no MILP form on this box: {failure}")
        errors = _propagate_errors(relaxed)[np.flatnonzero(relaxed.origin != -1)[observed]]
        added_count = relaxed.size - root.network.size
        is_at_limit = piece_count >= _MAX_PIECES or 2 * added_count > _MAX_ADDED_VARIABLES
        if errors.max(initial=0) <= max_error or is_at_limit:
            return relaxed, errors
        piece_count *= 2


def _propagate_errors(network: BoundedNetwork) -> Floats:
    """error = |weights| @ error + 2 * fixed error, for each variable of a relaxed `network`.

    The true values and the approximate ones both satisfy its equations. An envelope's row reads
    its argument and then its knots, so the running sums of its weights are its slopes.
    """
    errors = 2 * network.errors.fixed
    for layer in network.layers:
        weights = slice_rows(network.weights, layer.start, layer.stop)
        inherited = abs(weights) @ errors
        is_knot = (network.kind[weights.indices] == RELU) & (network.origin[weights.indices] == -1)
        for row in np.flatnonzero(network.errors.fixed[layer]).tolist() if is_knot.any() else ():
            entries = slice(weights.indptr[row], weights.indptr[row + 1])
            max_slope = np.abs(np.cumsum(weights.data[entries])).max()
            inherited[row] = max_slope * errors[weights.indices[entries.start]]
        errors[layer] += inherited
    return errors
