"""Venus's input splitting: bisect the box until most ReLUs are stable, then refute each box."""

from collections.abc import Iterator

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.reduction.reducer import reduce_network
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.search.context import SearchContext
from verifier.search.engine import Strategy

_MAX_INPUTS, _MAX_DEPTH = 10, 20


def refute_by_bisection(
    strategy: Strategy, network: BoundedNetwork, context: SearchContext
) -> Iterator[str]:
    # The count before any reduction.
    neuron_count = network.origin.max(initial=0) + 1 - len(network.system.centre)
    max_unstable_count = (1 - context.settings.stable_share) * neuron_count
    stack = [(network, 0)]
    while stack:
        part, depth = stack.pop()
        is_divisible = 0 < part.input_count <= _MAX_INPUTS and depth < _MAX_DEPTH
        halves = None
        if is_divisible and len(part.unstable) > max_unstable_count:
            with context.measure_stage("input-split"):
                halves = _choose_bisection(part, context)
        if halves is None:
            yield from strategy(part, context)
            continue
        context.add_counts(boxes=2)
        stack += [(reduce_network(half, context), depth + 1) for half in halves]
        yield "input-split"


def _choose_bisection(
    network: BoundedNetwork, context: SearchContext
) -> list[BoundedNetwork] | None:
    """Return the open halves with the fewest unstable ReLUs, or None if no axis reduces them."""
    best_halves = None
    min_count = 2 * len(network.unstable)
    for axis in range(network.input_count):
        halves = [bound_layers(half, Symbolic(), context) for half in network.bisect_input(axis)]
        halves = [half for half in halves if len(half.open_disjuncts)]
        unstable_count = sum(len(half.unstable) for half in halves)
        if unstable_count < min_count:
            best_halves, min_count = halves, unstable_count
    return best_halves
