"""nnenum's execution-guided over-approximation.

Where a relaxation fails, the tree follows one run of the network down to a leaf, with zonotopes
alone. Relaxations are then tried from the deepest branch upwards, for as long as they
succeed, so that few are spent on nodes that are too large for them.
"""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.context import BoundContext
from verifier.bounds.evaluation import evaluate_pre_activations
from verifier.bounds.symbolic import bound_layers
from verifier.encodings.bigm import Encoding
from verifier.search.survey.error_intervals import bound_by_error_intervals
from verifier.search.survey.single_loop import tighten_inputs


def find_execution_path(
    encoding: Encoding, values: Floats, order: Ints, shrinks_box: bool, context: BoundContext
) -> list[int]:
    """Return the literals that hold at the input in `values`, for the unstable binaries of `order`.

    With `shrinks_box`, each split also shrinks the input box, as a zonotope ignores the split.
    """
    network = encoding.network
    point = values[: network.input_count] * encoding.scale[: network.input_count]
    z = evaluate_pre_activations(network, point[None])[:, 0]
    path = []
    for binary, relu in zip(order.tolist(), encoding.relus[order, None], strict=True):
        if not network.lower[relu] < 0 < network.upper[relu]:
            continue
        path.append(2 * binary + 1 if z[relu[0]] > 0 else 2 * binary)
        network = network.with_phases(relu, np.where(z[relu] > 0, 1, -1))
        if shrinks_box:
            network = tighten_inputs(network, context)
        if len(network.open_disjuncts):
            network = bound_layers(network, bound_by_error_intervals, context)
        if not len(network.open_disjuncts):
            break
    return path
