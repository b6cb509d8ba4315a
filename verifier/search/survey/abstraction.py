"""Counterexample-guided abstraction refinement (Elboher et al.): prove a smaller network."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.evaluation import evaluate_pre_activations
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.result import Counterexample
from verifier.search.context import SearchContext, Undecided
from verifier.search.engine import RefinementNeeded, Strategy
from verifier.search.survey.network_abstraction import NetworkAbstraction


class _SpuriousCounterexample(Exception):
    def __init__(self, point: Floats) -> None:
        self.point = point


def refute_by_abstraction(
    strategy: Strategy, network: BoundedNetwork, context: SearchContext
) -> Iterator[str]:
    """Apply `strategy` to ever finer abstractions, and to `network` once they are no smaller."""
    abstraction = NetworkAbstraction.create_coarsest(network)
    while abstraction.neuron_count < network.first_atom - network.input_count:
        with context.measure_stage("abstraction"):
            merged = abstraction.build_network()
        confirm = partial(_confirm_point, merged, context)
        try:
            yield from _refute_merged(strategy, merged, replace(context, confirm=confirm))
        except _SpuriousCounterexample as spurious:
            with context.measure_stage("abstraction"):
                abstraction = abstraction.refine_groups(merged, spurious.point)
            context.add_counts(refinements=1)
            yield "bounds"
        except Undecided, RefinementNeeded:
            break
        else:
            context.add_counts(abstract_neurons=abstraction.neuron_count)
            return
    yield from strategy(network, context)


def _refute_merged(
    strategy: Strategy, merged: BoundedNetwork, context: SearchContext
) -> Iterator[str]:
    context.try_points([merged.to_original_input(np.mean(merged.box, axis=0))], "attack")
    with context.measure_stage("bounds"):
        merged = bound_layers(merged, Symbolic(), context)
    if len(merged.open_disjuncts):
        yield from strategy(reduce_network(merged, context), context)


def _confirm_point(
    merged: BoundedNetwork, context: SearchContext, inputs: Floats
) -> Counterexample | None:
    """Replay `inputs`. Raise _SpuriousCounterexample if they violate only `merged`."""
    if counterexample := context.confirm(inputs):
        return counterexample
    point = (inputs - merged.system.centre)[merged.origin[: merged.input_count]]
    atoms = evaluate_pre_activations(merged, point[None])[merged.first_atom :, 0]
    if (merged.disjuncts @ (atoms > 0) == 0).any():
        raise _SpuriousCounterexample(point)
    return None
