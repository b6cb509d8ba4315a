"""Exact extrema of tiny dense networks, by an enumeration that does not use the verifier."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from fuzzing.regions import build_cube, split_regions, stack_vertices

import verifier
from support.models import build_dense_model, draw_layers, format_vnnlib
from verifier.bounds.bounded_network import build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query


@dataclass(frozen=True)
class EnumeratedNetwork:
    """A network on [-1, 1]^n. Every neuron has its extrema at the `vertices` of its regions."""

    layers: list
    vertices: np.ndarray
    phases: np.ndarray  # of each vertex's region: 1 or -1 for each hidden neuron

    @property
    def model(self):
        return build_dense_model(self.layers)

    @property
    def outputs(self):
        return _evaluate_layers(self.layers, self.vertices)

    def build_query(self, *assertions):
        box = [(-1, 1)] * self.vertices.shape[1]
        return verifier.parse_vnnlib(format_vnnlib(box, len(self.layers[-1][1]), *assertions))

    def build_reduced(self, *assertions):
        """Return the reduced network for `assertions`, and its z as vertices x variables."""
        assertions = assertions or [f"(>= Y_0 {self.outputs[:, 0].mean() - 0.01})"]
        network = build_reduced_network(self.model, self.build_query(*assertions))
        return network, compute_pre_activations(network, self.vertices)


def build_unreduced_network(model, query):
    """Return the network of `model` and `query`, with bounds on its inputs only."""
    problem = build_problem(bind_query(query, model))
    return build_bounded_network(problem, *problem.box)


def build_reduced_network(model, query):
    """Return the network of `model` and `query`, reduced under symbolic bounds."""
    network = bound_layers(build_unreduced_network(model, query), Symbolic(), BoundContext())
    return reduce_network(network, BoundContext())


def compute_pre_activations(network, inputs):
    """Return z as points x variables, for `inputs` of the original network."""
    z = np.zeros((len(inputs), network.size))
    z[:, : network.input_count] = (inputs - network.system.centre)[
        :, network.origin[: network.input_count]
    ]
    for layer in network.layers:
        values = np.where(network.kind == 1, np.maximum(z, 0), z)
        z[:, layer] = values @ network.weights[layer].toarray().T + network.bias[layer]
    return z


@cache
def enumerate_network(seed, sizes=(3, 6, 6, 5, 2), integer=False):
    layers = draw_layers(seed, sizes, integer)
    regions = build_cube(sizes[0])
    for depth in range(1, len(layers)):
        regions = split_regions(regions, partial(_evaluate_layers, layers[:depth]))
    centres = np.array([region.vertices.mean(axis=0) for region in regions])
    z = np.hstack([_evaluate_layers(layers[:depth], centres) for depth in range(1, len(layers))])
    phases = np.repeat(np.where(z > 0, 1, -1), [len(region.vertices) for region in regions], axis=0)
    return EnumeratedNetwork(layers, stack_vertices(regions).clip(-1, 1), phases)


def _evaluate_layers(layers, values):
    for weights, bias in layers[:-1]:
        values = np.maximum(values @ weights.T + bias, 0)
    return values @ layers[-1][0].T + layers[-1][1]
