"""Makes a network smaller, given its bounds."""

import numpy as np
from scipy.sparse import csr_array

from verifier.bounds.bounded_network import BoundedNetwork, Bounds
from verifier.bounds.context import BoundContext
from verifier.bounds.disjunction import Disjunction
from verifier.bounds.reduction.elimination import eliminate_variables
from verifier.bounds.row_errors import RowErrors
from verifier.bounds.system import LayeredSystem
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.rounding import TERM_ERROR
from verifier.proof.steps import ReductionStep

_CALL_WORK, _ENTRY_WORK = 2.5e-4, 2.5e-8  # the latter includes packing the result


def reduce_network(
    network: BoundedNetwork,
    context: BoundContext,
    short_row: int = 1,
    keep_atoms: bool = False,
    merge: bool = True,
) -> BoundedNetwork:
    """Keep the open disjuncts and what they read, without dead ReLUs and pinned inputs.

    With `merge`, a neuron that repeats or mirrors another is merged with it. A linear or always
    active neuron is substituted away if that adds no entries, or if its row has at most `short_row`
    of them. The others are centred, as the inputs are, so that rounding in the float32 kernels is
    relative to the ranges of values and not to their sizes.
    """
    network = network.select_disjuncts(network.open_disjuncts)
    disjuncts = network.disjuncts
    atoms, members = np.unique(disjuncts.indices, return_inverse=True)
    if keep_atoms:
        atoms = np.arange(network.size - network.first_atom)
        members = disjuncts.indices
    is_needed = np.zeros(network.size, bool)
    is_needed[network.first_atom + atoms] = True
    is_active = (network.kind == RELU) & (network.lower >= 0)
    kind = np.where(is_active, LINEAR, network.kind).astype(np.int8)
    new_index, duplicates, shift, bias, fixed_error, rounding_error, entries = eliminate_variables(
        *network.system.arrays,
        network.bias,
        network.errors.fixed,
        network.errors.rounding,
        kind,
        network.lower,
        network.upper,
        is_needed,
        network.input_count,
        network.first_atom,
        short_row,
        merge,
    )
    kept = np.flatnonzero(new_index >= 0)
    system = LayeredSystem(
        weights=csr_array(entries, shape=(len(kept), len(kept))),
        starts=np.r_[0, np.unique(np.searchsorted(kept, network.system.starts[1:]))],
        bias=bias[kept],
        kind=kind[kept],
        origin=network.origin[kept],
        centre=network.to_original_input(shift[: network.input_count]),
    )
    slack = TERM_ERROR * np.where(shift != 0, np.abs(network.lower) + np.abs(network.upper), 0)
    bounds = Bounds((network.lower - shift - slack)[kept], (network.upper - shift + slack)[kept])
    errors = RowErrors(fixed_error[kept], rounding_error.take(kept, axis=1))
    parts = disjuncts.data, members.astype(np.int32), disjuncts.indptr
    matrix = csr_array(parts, shape=(len(network.labels), len(atoms)))
    disjunction = Disjunction(matrix, network.labels, network.disjunction.equalities[atoms])
    result = BoundedNetwork(system, bounds, errors, disjunction)
    context.budget.charge(_CALL_WORK + _ENTRY_WORK * (network.weights.nnz / 4 + system.weights.nnz))
    if context.recorder.is_recording(network):
        actions = np.minimum(new_index, 0).astype(np.int32)
        kept_shift = np.where(new_index >= 0, shift, 0)
        step = ReductionStep(actions, duplicates, kept_shift, result.origin.astype(np.int32))
        context.recorder.record_step(network, result, step)
        context.recorder.save_checkpoint(result)
    if duplicates.any():  # merged neurons may have cancelled, and left others that nothing reads
        return reduce_network(result, context, short_row, keep_atoms)
    return result
