"""A smaller network whose atoms are lower bounds on the original's, so that its proofs are valid.

Each neuron has a lower copy, which underestimates it, and an upper copy. An atom reads the lower
copy through a positive weight and the upper copy through a negative one, and so on backwards.
Copies of one layer and one side merge: upper ones take the maximum of their incoming weights, lower
ones the minimum, and their outgoing weights are summed. That requires non-negative values, so each
neuron is first shifted by its lower bound, which also makes it a ReLU.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array, csr_array, diags_array

from verifier.arrays import Floats, Ints, Sparse
from verifier.bounds.bounded_network import BoundedNetwork, Bounds
from verifier.bounds.evaluation import evaluate_pre_activations
from verifier.bounds.row_errors import RowErrors
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.rounding import FORMULA_ERROR


@dataclass(frozen=True, eq=False)
class NetworkAbstraction:
    """Copy 2k is the lower copy of variable k, and 2k + 1 the upper. An input's two are equal."""

    network: BoundedNetwork
    merged_index: Ints  # each copy's variable in the merged network, or -1 if no atom needs it

    @staticmethod
    def create_coarsest(network: BoundedNetwork) -> NetworkAbstraction:
        """Return the abstraction with one neuron for each side of each layer."""
        variables, sides = np.divmod(np.arange(2 * network.size), 2)
        is_input = variables < network.input_count
        is_atom = variables >= network.first_atom
        connections = abs(_build_copy_weights(network.weights))
        is_needed = is_input | (is_atom & (sides == 0))
        for _ in network.layers:
            is_needed |= is_needed @ connections > 0
        layer_starts = network.system.starts[network.get_layer_indices(variables)]
        keys = np.where(is_input | is_atom, 2 * variables, 2 * layer_starts + sides)
        return NetworkAbstraction(network, _rank_keys(np.where(is_needed, keys, -1)))

    @property
    def neuron_count(self) -> int:
        """The number of hidden neurons in the merged network."""
        return int(self.merged_index[2 * self.network.first_atom]) - self.network.input_count

    def build_network(self) -> BoundedNetwork:
        """Return the merged network. Only its inputs are bounded."""
        network = self.network
        input_count = network.input_count
        size = self.merged_index.max() + 1
        weights, bias, error, offsets = _normalise_network(network)
        copies = np.flatnonzero(self.merged_index >= input_count)
        groups = self.merged_index[copies]
        signs = np.where(copies % 2, 1.0, -1.0)
        needed = np.flatnonzero(self.merged_index >= 0)
        membership = csr_array(
            (np.ones(len(needed)), (needed, self.merged_index[needed])), (2 * network.size, size)
        )
        rows = diags_array(signs) @ _build_copy_weights(weights)[copies] @ membership
        group_signs = np.zeros(size)
        group_signs[groups] = signs
        merged_weights = csr_array(diags_array(group_signs) @ _merge_rows(rows, groups, size))
        merged_weights.sort_indices()
        merged_bias = np.full(size, -np.inf)
        np.maximum.at(merged_bias, groups, signs * bias[copies // 2] + error[copies // 2])
        merged_bias[:input_count] = 0
        shift = np.r_[offsets[:input_count], np.zeros(size - input_count)]
        limits = np.full((2, size), [[-np.inf], [np.inf]])
        limits[:, :input_count] = network.box
        kind = np.full(size, LINEAR, np.int8)
        kind[input_count : input_count + self.neuron_count] = RELU
        system = replace(
            network.system,
            weights=merged_weights,
            starts=self._compute_layer_starts(),
            bias=group_signs * merged_bias - merged_weights @ shift,
            kind=kind,
            origin=np.r_[network.origin[:input_count], np.full(size - input_count, -1)],
        )
        fixed_error = FORMULA_ERROR * (np.abs(merged_bias) + abs(merged_weights) @ np.abs(shift))
        errors = RowErrors(fixed_error, np.zeros((3, size)))
        return BoundedNetwork(system, Bounds(*limits), errors, network.disjunction)

    def _compute_layer_starts(self) -> Ints:
        counts = np.r_[0, np.maximum.accumulate(self.merged_index) + 1]
        return np.asarray(np.r_[0, np.unique(counts[2 * self.network.system.starts[1:]])])

    def refine_groups(self, merged: BoundedNetwork, point: Floats) -> NetworkAbstraction:
        """Bisect the third of the divisible groups of `merged` with most error at `point`."""
        network = self.network
        offsets, scales = _compute_normalisation(network)
        z = (evaluate_pre_activations(network, point[None])[:, 0] - offsets) / scales
        copies = np.flatnonzero(self.merged_index >= network.input_count)
        copies = copies[np.lexsort((z[copies // 2], self.merged_index[copies]))]
        groups = self.merged_index[copies]
        group_sizes = np.bincount(groups, minlength=merged.size)
        merged_values = evaluate_pre_activations(merged, point[None])[:, 0].clip(0)
        influence = abs(network.weights).sum(axis=0) * scales
        errors = np.abs(merged_values[groups] - z[copies // 2].clip(0)) * influence[copies // 2]
        divisible = np.flatnonzero(group_sizes > 1)
        group_errors = np.bincount(groups, np.nan_to_num(errors), merged.size)[divisible]
        selected = divisible[np.argsort(-group_errors)[: len(divisible) // 3 + 1]]
        ranks = np.arange(len(copies)) - np.searchsorted(groups, groups)
        is_moved = np.isin(groups, selected) & (2 * ranks >= group_sizes[groups])
        keys = 2 * self.merged_index
        keys[copies[is_moved]] += 1
        return NetworkAbstraction(network, _rank_keys(keys))


def _rank_keys(keys: Ints) -> Ints:
    """Return each key's rank among the distinct non-negative `keys`, or -1 for a negative one."""
    return np.where(keys < 0, -1, np.searchsorted(np.unique(keys[keys >= 0]), keys))


def _compute_normalisation(network: BoundedNetwork) -> tuple[Floats, Floats]:
    """Return offsets and power-of-two scales, so that (v - offset) / scale is 0 to about 1."""
    offsets = np.where(network.kind == RELU, 0, network.lower)
    scales = 2.0 ** np.round(np.log2(np.maximum(network.upper - offsets, 1e-30)))
    offsets[network.first_atom :] = 0
    scales[network.first_atom :] = 1
    scales[: network.input_count] = 1
    return offsets, scales


def _normalise_network(network: BoundedNetwork) -> tuple[Sparse, Floats, Floats, Floats]:
    """Return the weights, biases and errors over the normalised variables, and the offsets."""
    offsets, scales = _compute_normalisation(network)
    weights = diags_array(1 / scales) @ network.weights @ diags_array(scales)
    bias = (network.weights @ offsets + network.bias - offsets) / scales
    error = (network.compute_padded_error(FORMULA_ERROR) + FORMULA_ERROR * np.abs(offsets)) / scales
    return weights, bias, error, offsets


def _build_copy_weights(weights: Sparse) -> Sparse:
    """A positive weight joins copies of the same side, and a negative one of opposite sides."""
    entries = weights.tocoo()
    lower_copies, upper_copies = 2 * entries.col, 2 * entries.col + 1
    rows = np.r_[2 * entries.row, 2 * entries.row + 1]
    columns = np.r_[
        np.where(entries.data < 0, upper_copies, lower_copies),
        np.where(entries.data > 0, upper_copies, lower_copies),
    ]
    return csr_array((np.tile(entries.data, 2), (rows, columns)), (2 * weights.shape[0],) * 2)


def _merge_rows(rows: Sparse, groups: Ints, size: int) -> Sparse:
    """Return the entrywise maximum of the `rows` in each group. A missing entry counts as 0."""
    entries = coo_array(rows)
    keys, key_indices, counts = np.unique(
        groups[entries.row].astype(np.int64) * size + entries.col,
        return_inverse=True,
        return_counts=True,
    )
    values = np.where(counts < np.bincount(groups, minlength=size)[keys // size], 0, -np.inf)
    np.maximum.at(values, key_indices, entries.data)
    return csr_array((values, np.divmod(keys, size)), shape=(size, size))
