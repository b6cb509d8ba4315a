"""The first bounds on a whole network. The runtime's rounding errors enter a proof only here."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork, Bounds, build_bounded_network
from verifier.bounds.broken_lines import bound_broken_lines
from verifier.bounds.envelopes import relax_smooth_layer
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.products import expand_products
from verifier.bounds.rounding_model import RoundingModel
from verifier.bounds.symbolic import BoundingMethod, Symbolic, bound_layer
from verifier.network.enclosure import compute_enclosure
from verifier.network.nonlinear_operators import PRODUCT, get_operator, is_smooth
from verifier.proof.recorder import Purpose
from verifier.proof.steps import BeginStep
from verifier.search.argument_bounds import ArgumentBounds, ArgumentEffort, OnReducedPrefix
from verifier.search.context import SearchContext
from verifier.search.row_selection import select_rows
from verifier.spec.problem import Problem

FIRST_PIECE_COUNT = 4  # in the envelope of the smooth neuron that bends most
BACK_SUBSTITUTION = Symbolic()
OPTIMISED_SLOPES = ArgumentEffort(steps=10)
_MAX_FINE_NEURONS = 5000
_OVERFLOW = (
    "the model's values may overflow its floating-point type, or their rounding has no bound; "
    "arithmetic=real makes a weaker claim that ignores this"
)
_REAL_OVERFLOW = "the bounds on the model's values exceed 1e100"
_PACKING_ENTRY_WORK = 2e-8  # of copying, transposing and packing the whole network


@dataclass(frozen=True, eq=False)
class RootNetwork:
    """A problem's whole network with its error terms. Only its inputs have bounds."""

    network: BoundedNetwork
    rounding: RoundingModel

    def restrict_box(self, box: Floats) -> RootNetwork:
        return replace(self, network=self.network.restrict_box(box))


class RootBounds(NamedTuple):
    network: BoundedNetwork  # of linear rows and ReLUs
    failure: str | None  # why the runtime's values need not lie within the bounds


def build_root(problem: Problem, box: tuple[Floats, Floats], context: SearchContext) -> RootNetwork:
    """In the arithmetic of the context's settings. A certificate's proof begins here."""
    rounding = RoundingModel(None if context.is_real else compute_enclosure(problem.network))
    start = rounding.apply(build_bounded_network(problem, *box))
    network = replace(start, bounds=Bounds(start.lower, start.upper))
    context.recorder.start_root(start, Purpose.CERTIFICATE)
    context.recorder.record_step(start, network, BeginStep())
    return RootNetwork(network, rounding)


def compute_root_bounds(
    root: RootNetwork,
    context: SearchContext,
    method: BoundingMethod | None = BACK_SUBSTITUTION,
    piece_count: int = FIRST_PIECE_COUNT,
    effort: ArgumentEffort = OPTIMISED_SLOPES,
) -> RootBounds:
    """Bound each layer by `method`, or with None by intervals, and relax the smooth ones."""
    network, rounding = root.network, root.rounding
    context.budget.charge(_PACKING_ENTRY_WORK * network.weights.nnz)
    selection = select_rows(network)
    piece_count = _limit_piece_count(network, piece_count)
    may_reduce = is_smooth(network.kind).any() and not context.is_certifiable_only

    def adapt_method(method: BoundingMethod | None) -> BoundingMethod | None:
        return OnReducedPrefix(method) if method and may_reduce else method

    failure = None
    start = network.input_count
    with np.errstate(all="ignore"):  # an overflow gives a NaN, which proves nothing
        while start < network.first_atom:
            layer = network.get_layer(start)
            start = layer.stop
            kind = int(network.kind[layer.start])
            network = rounding.add_operand_error(network, layer)
            masks = selection.select_layer(network, layer)
            if not is_smooth(kind):
                network = bound_layer(network, layer, adapt_method(method), context, *masks)
                if method and selection.has_copies and not context.is_certifiable_only:
                    network = bound_broken_lines(network, layer)
                continue
            if kind == PRODUCT:
                bounded = propagate_intervals(network, context, layer)
                network, product_step = expand_products(bounded, layer)
                context.recorder.record_step(bounded, network, product_step)
                continue
            argument_method = method and ArgumentBounds.create(network, layer, effort)
            bounded = bound_layer(network, layer, adapt_method(argument_method), context, *masks)
            activation_error = rounding.get_activation_error(bounded, layer)
            network, step = relax_smooth_layer(bounded, layer, piece_count, activation_error)
            context.recorder.record_step(bounded, network, step)
            if not failure and rounding.may_overflow(bounded, layer):
                failure = describe_overflow(context)
            if not (failure or np.isfinite(step.fixed_error).all()):
                failure = _describe_undefined_row(bounded, layer, step.fixed_error)
            method = None if failure else method
            start += network.size - bounded.size
            network = propagate_intervals(network, context, slice(layer.stop, start))
        network = bound_layer(network, network.layers[-1], method, context)
    if not failure and rounding.may_overflow(network):
        failure = describe_overflow(context)
    return RootBounds(network, failure)


def _limit_piece_count(network: BoundedNetwork, piece_count: int) -> int:
    """A network with very many smooth neurons gets two pieces fewer, so it starts from one."""
    smooth_count = np.count_nonzero(is_smooth(network.kind))
    if smooth_count <= _MAX_FINE_NEURONS:
        return piece_count
    return max(piece_count - 2, 1)


def describe_overflow(context: SearchContext) -> str:
    return _REAL_OVERFLOW if context.is_real else _OVERFLOW


def _describe_undefined_row(network: BoundedNetwork, layer: slice, errors: Floats) -> str:
    row = layer.start + int(np.argmin(np.isfinite(errors)))
    return describe_domain_error(int(network.kind[row]), network.lower[row], network.upper[row])


def describe_domain_error(kind: int, lower: float, upper: float) -> str:
    name = get_operator(kind).name
    interval = f"[{lower:.6g}, {upper:.6g}]"
    return f"the argument of {name} may lie anywhere in {interval}, where that may be undefined"
