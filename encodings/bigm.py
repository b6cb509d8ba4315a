"""The big-M encoding of a network, as one sparse matrix.

Each neuron's pre-activation is its value minus a negative part, z = v - s. Each unstable ReLU has
a binary d, with v <= upper * d and s <= -lower * (1 - d). The objective is a margin t, which is an
upper bound on the atoms of a disjunct, so a counterexample has t <= 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.network.graph import RELU
from verifier.numerics.rounding import TERM_ERROR
from verifier.solvers.model import SparseModel

_MIN_COEFFICIENT = 1e-8  # solvers drop smaller coefficients, so those widen the row's limits
MIN_BIG_M = 1e-6
_MAX_WELL_SCALED_MAGNITUDE = 1e5
# A scaled neuron is about 1, so larger terms in its row cancel. They amplify the solver's
# tolerances, and through two such rows HiGHS has called a feasible model infeasible.
_MAX_NEURON_COEFFICIENT = 500.0


@dataclass(frozen=True, eq=False)
class Encoding:
    """The columns are v / scale for each variable, the s, the d, t, and any disjunct selectors."""

    network: BoundedNetwork
    model: SparseModel
    scale: Floats  # of each variable
    relus: Ints  # the variable of each binary d
    margin: int  # the column of t

    @property
    def is_well_scaled(self) -> bool:
        """Whether the coefficients and the bounds are moderate, and no row limit is NaN."""
        model = self.model
        max_magnitude = np.abs(np.r_[model.matrix.data, model.lower, model.upper]).max()
        has_valid_limits = (model.row_lower <= model.row_upper).all()
        hidden_row_count = self.network.first_atom - self.network.input_count
        hidden_rows = model.matrix.tocsr()[:hidden_row_count]
        has_cancellation = np.abs(hidden_rows.data).max(initial=0) > _MAX_NEURON_COEFFICIENT
        is_moderate = max_magnitude <= _MAX_WELL_SCALED_MAGNITUDE and not has_cancellation
        return bool(is_moderate and has_valid_limits)

    @property
    def _neuron_row_count(self) -> int:
        return self.network.size - self.network.input_count

    def relax_equalities(self, model: SparseModel, slack: float) -> SparseModel:
        """Return `model` with atom <= `slack` for the equality atoms, which t does not relax."""
        first_row = self._neuron_row_count + 2 * len(self.relus)
        is_equality = self.network.disjunction.equalities[self.network.disjuncts.indices]
        row_upper = model.row_upper.copy()
        row_upper[first_row + np.flatnonzero(is_equality)] += slack
        return replace(model, row_upper=row_upper)

    def decode_input(self, values: Floats) -> Floats:
        """Return the original network's input for the column `values` of a solution."""
        input_count = self.network.input_count
        return self.network.to_original_input(values[:input_count] * self.scale[:input_count])

    def compute_gap_costs(self, get_duals: Callable[[Ints], Floats]) -> Floats:
        """Return each ReLU's cost to the LP bound: the dual of its upper line times its height."""
        rows = self._neuron_row_count + len(self.relus) + np.arange(len(self.relus))
        return np.asarray(np.abs(get_duals(rows)) * self.model.row_upper[rows])

    def compute_gaps(self, values: Floats) -> Floats:
        """Return v - relu(z) = min(v, s) for each ReLU at the column `values`, in scaled units."""
        negative_parts = values[self.network.size : self.network.size + len(self.relus)]
        return np.maximum(np.minimum(values[self.relus], negative_parts), 0)


class _ModelBuilder:
    def __init__(self) -> None:
        self._row_count = 0
        self._entries: list[list[Floats]] = []
        self._limits: list[list[Floats]] = []

    def add_rows(self, lower: Floats | float, upper: Floats) -> Ints:
        """Add one empty row for each element of `upper`, and return their indices."""
        self._limits.append(list(np.broadcast_arrays(lower, upper)))
        self._row_count += len(upper)
        return np.arange(self._row_count - len(upper), self._row_count)

    def add_entries(self, rows: Ints, columns: Ints | int, values: Floats | float) -> None:
        self._entries.append(list(np.broadcast_arrays(rows, columns, values)))

    def build_model(self, lower: Floats, upper: Floats, margin: int, binaries: Ints) -> SparseModel:
        """Return the model that minimises the column `margin`, with these column bounds."""
        rows, columns, values = map(np.concatenate, zip(*self._entries, strict=True))
        row_lower, row_upper = map(np.concatenate, zip(*self._limits, strict=True))
        max_terms = np.abs(values) * np.maximum(np.abs(lower), np.abs(upper))[columns]
        is_kept = np.abs(values) >= _MIN_COEFFICIENT
        slack = 2 * np.bincount(rows[~is_kept], max_terms[~is_kept], self._row_count)
        coordinates = rows[is_kept].astype(np.int32), columns[is_kept].astype(np.int32)
        shape = self._row_count, len(lower)
        matrix = coo_array((values[is_kept], coordinates), shape=shape).tocsr()
        cost = np.zeros(len(lower))
        cost[margin] = 1
        return SparseModel(
            matrix, row_lower - slack, row_upper + slack, lower, upper, cost, binaries
        )


def encode_network(
    network: BoundedNetwork, relus: Ints | None = None, is_scaled: bool = True
) -> Encoding:
    """Give a binary to each of `relus`, which must include the unstable ones (the default)."""
    relus = network.unstable if relus is None else relus
    scale = _compute_scales(network) if is_scaled else np.ones(network.size)
    relu_lower = network.lower[relus] / scale[relus]
    relu_upper = network.upper[relus] / scale[relus]
    negative_parts, binaries = network.size + np.arange(2 * len(relus)).reshape(2, -1)
    margin = network.size + 2 * len(relus)
    builder = _ModelBuilder()
    _add_neurons(builder, network, scale, relus)

    value_rows = builder.add_rows(-np.inf, np.zeros(len(relus)))
    builder.add_entries(value_rows, relus, 1.0)
    builder.add_entries(value_rows, binaries, -np.maximum(relu_upper, MIN_BIG_M))
    negative_big_m = np.maximum(-relu_lower, MIN_BIG_M)
    negative_rows = builder.add_rows(-np.inf, negative_big_m)
    builder.add_entries(negative_rows, negative_parts, 1.0)
    builder.add_entries(negative_rows, binaries, negative_big_m)

    lower, upper = (bounds / scale for bounds in network.value_bounds)
    min_margin = min(lower[network.first_atom :].min(initial=0), 0) - 1
    max_margin = max(upper[network.first_atom :].max(initial=0), 0) + 1
    selectors = _add_disjuncts(builder, network, margin, max_margin - min_margin)
    may_be_active = relu_upper > 0
    is_active = may_be_active & (relu_lower >= 0)
    lower = np.r_[
        lower, np.maximum(-relu_upper, 0), is_active, min_margin, np.zeros(len(selectors))
    ]
    upper = np.r_[
        upper, np.maximum(-relu_lower, 0), may_be_active, max_margin, np.ones(len(selectors))
    ]
    model = builder.build_model(lower, upper, margin, np.r_[binaries, selectors])
    return Encoding(network, model, scale, relus, margin)


def _compute_scales(network: BoundedNetwork) -> Floats:
    """Return powers of two, so that scaling is exact. An atom's follows its lower bound."""
    magnitudes = np.maximum(np.abs(network.lower), np.abs(network.upper))
    atoms = slice(network.first_atom, None)
    magnitudes[atoms] = np.maximum(-network.lower[atoms], magnitudes[atoms] / 256)
    return np.asarray(2.0 ** np.round(np.log2(np.where(magnitudes > 1e-200, magnitudes, 1))))


def _add_neurons(
    builder: _ModelBuilder, network: BoundedNetwork, scale: Floats, relus: Ints
) -> None:
    """Add |weights @ v - v + s + bias| <= error. Row k is for variable input_count + k."""
    input_count = network.input_count
    is_free = (network.kind == RELU) & (network.upper <= 0)  # inactive, so v = 0 for any z
    is_free[relus] = False
    error = np.where(is_free, np.inf, network.error + TERM_ERROR * np.abs(network.bias))
    row_lower = (-network.bias - error) / scale
    row_upper = (-network.bias + error) / scale
    neuron_rows = builder.add_rows(row_lower[input_count:], row_upper[input_count:])
    weights = network.weights.tocoo()
    is_kept = ~is_free[weights.row]
    rows, columns = weights.row[is_kept], weights.col[is_kept]
    values = weights.data[is_kept] * scale[columns] / scale[rows]
    builder.add_entries(rows - input_count, columns, values)
    builder.add_entries(neuron_rows, neuron_rows + input_count, -1.0)
    builder.add_entries(relus - input_count, network.size + np.arange(len(relus)), 1.0)


def _add_disjuncts(
    builder: _ModelBuilder, network: BoundedNetwork, margin: int, big_m: float
) -> Ints:
    """Add atom <= t. With several disjuncts, a binary selects one. Return those columns."""
    members = network.disjuncts.tocoo()
    disjunct_count = members.shape[0]
    selectors = margin + 1 + np.arange(disjunct_count if disjunct_count != 1 else 0)
    rows = builder.add_rows(-np.inf, np.full(members.nnz, big_m if disjunct_count > 1 else 0.0))
    builder.add_entries(rows, network.first_atom + members.col, 1.0)
    builder.add_entries(rows[~network.disjunction.equalities[members.col]], margin, -1.0)
    if disjunct_count > 1:
        builder.add_entries(rows, selectors[members.row], big_m)
        builder.add_entries(builder.add_rows(1.0, np.ones(1)), selectors, 1.0)
    return selectors
