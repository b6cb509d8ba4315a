"""Bounds on star sets (nnenum): a zonotope first, and LPs only for the ReLUs that stay unstable.

A star is an affine image of a polytope. Here the polytope is the LP of the layers so far, with a
triangle for each unstable ReLU and a half-space for each split one.
"""

from verifier.arrays import Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import bound_layer, bound_layers
from verifier.search.survey.error_intervals import bound_by_error_intervals
from verifier.search.survey.neuron_programs import NeuronPrograms


def tighten_by_stars(network: BoundedNetwork, context: BoundContext) -> BoundedNetwork:
    network = bound_layers(network, bound_by_error_intervals, context)
    for layer in network.layers:
        if len(network.open_disjuncts):
            network = bound_layer(network, layer, _bound_by_zonotope_and_lp, context)
    return network


def _bound_by_zonotope_and_lp(
    network: BoundedNetwork, rows: Ints, stop: int, context: BoundContext
) -> BoundedNetwork:
    network = bound_by_error_intervals(network, rows, stop, context)
    open_rows = rows[(network.lower[rows] <= 0) & (network.upper[rows] > 0)]
    if len(open_rows) and len(network.open_disjuncts):
        return NeuronPrograms()(network, open_rows, stop, context)
    return network
