"""Replaces a smooth layer by ReLUs and an error band, so that engines handle only ReLUs."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Mask
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.splicing import InsertedLayer, insert_layers
from verifier.network.graph import slice_rows
from verifier.network.nonlinear_operators import LINEAR, RELU, SQRT
from verifier.network.smooth_bounds import build_envelope, compute_interval
from verifier.proof.steps import EnvelopeStep


def relax_smooth_layer(
    network: BoundedNetwork, layer: slice, max_pieces: int, runtime_error: float
) -> tuple[BoundedNetwork, EnvelopeStep]:
    """Replace `layer` by its operator's envelope, with up to `max_pieces` chords for a neuron.

    `runtime_error` is the absolute error of the runtime's function. The layer becomes linear, and
    is followed by a ReLU for each knot and then by the values.
    """
    kind = int(network.kind[layer.start])
    lower = network.lower[layer]
    upper = network.upper[layer]
    if kind == SQRT:  # the bounds' rounding allowance would leave the domain
        lower = np.where(_is_non_negative(network, layer), np.fmax(lower, 0), lower)
    envelope = build_envelope(kind, lower, upper, max_pieces)
    row_count = len(lower)
    knot_count = len(envelope.knots)
    column_count = layer.stop + knot_count
    relu_weights = csr_array(
        (np.ones(knot_count), (np.arange(knot_count), layer.start + envelope.owners)),
        (knot_count, column_count),
    )
    coordinates = np.r_[:row_count, envelope.owners], np.arange(layer.start, column_count)
    value_weights = csr_array(
        (np.r_[envelope.slopes, envelope.changes], coordinates), (row_count, column_count)
    )
    fixed_error = envelope.error + runtime_error
    low, high = compute_interval(kind, lower, upper)
    if runtime_error:
        low = np.nextafter(np.nextafter(low - runtime_error, -np.inf), -np.inf)
        high = np.nextafter(np.nextafter(high + runtime_error, np.inf), np.inf)
    relus = InsertedLayer(relu_weights, -envelope.knots, RELU)
    values = InsertedLayer(
        value_weights,
        bias=envelope.bias,
        kind=LINEAR,
        fixed_error=fixed_error,
        lower=low,
        upper=high,
    )
    step = EnvelopeStep(
        rows=np.array([layer.start, layer.stop]),
        bias=envelope.bias,
        slopes=envelope.slopes,
        fixed_error=fixed_error,
        owners=envelope.owners,
        knots=envelope.knots,
        changes=envelope.changes,
    )
    kinds = network.kind.copy()
    kinds[layer] = LINEAR
    linearised = replace(network, system=replace(network.system, kind=kinds))
    return insert_layers(linearised, layer, [relus, values]), step


def _is_non_negative(network: BoundedNetwork, layer: slice) -> Mask:
    """Whether each row of `layer` is a sum of ReLUs with no negative constant and no error."""
    block = slice_rows(network.weights, layer.start, layer.stop)
    is_signed = (block.data < 0) | (network.kind[block.indices] != RELU)
    signed_counts = np.diff(np.r_[0, is_signed.cumsum()][block.indptr])
    is_exact = network.errors.total[layer] == 0
    return np.asarray((signed_counts == 0) & (network.bias[layer] >= 0) & is_exact)


def compute_envelope_cost(network: BoundedNetwork, context: BoundContext) -> float:
    """Return the part of the largest gap that is due to the envelopes' errors."""
    problems = build_problems(network.get_atoms(int(network.gaps.argmax())), 1)
    exact = replace(network, errors=replace(network.errors, fixed=np.zeros(network.size)))
    without_errors, with_errors = (
        DualBound(variant, context).solve(problems, SolveOptions(5), context.budget).bound.max()
        for variant in (exact, network)
    )
    return float(without_errors - with_errors)
