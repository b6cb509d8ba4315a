"""Connects users' extensions to the engines: builds their views and validates their results."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from verifier.arrays import Array, Floats, Sparse
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.symbolic import Symbolic, bound_layers
from verifier.encodings.bigm import Encoding
from verifier.encodings.rows import RelaxedPoint, Rows
from verifier.extensions.loading import Extension
from verifier.extensions.protocols import LeafBatch, NetworkView
from verifier.network.graph import RELU
from verifier.numerics.rounding import FORMULA_ERROR, MAX_MAGNITUDE
from verifier.search.branching.rule import Leaves, find_splittable
from verifier.search.context import SearchContext
from verifier.solvers.model import Cut, Node

# Work is counted and never timed, so an extension's call is charged as one pass over the weights.
_CALL_WORK = 1e-4
_ENTRY_WORK = 1e-8
_MIN_CUT_COEFFICIENT = 1e-8  # LP solvers drop smaller ones, which could invalidate a cut


class _Adapter:
    def __init__(self, extension: Extension, context: SearchContext) -> None:
        self._extension = extension
        self._context = context

    def _call_extension(self, network: BoundedNetwork, *arguments: object) -> Any:
        self._context.budget.charge(_CALL_WORK + _ENTRY_WORK * network.weights.nnz)
        return self._extension.call_method(*arguments)

    def _convert_array(self, value: Any, name: str, shape: tuple[int, ...] | None) -> Array:
        """Return a copy of `value` as a real array without NaN, and of `shape` if that is set."""
        with self._extension.report_failure(f"returned {name} that are not an array:"):
            array = np.array(value)
        if array.dtype.kind not in "iuf":
            raise self._extension.build_error(
                f"returned {name} that are not real numbers: {value!r:.60}"
            )
        if shape is not None and array.shape != shape:
            raise self._extension.build_error(
                f"returned {name} of shape {array.shape}; expected shape {shape}"
            )
        if np.isnan(array).any():
            raise self._extension.build_error(f"returned {name} that contain NaN")
        return array

    def _unpack_pair(self, value: Any, names: str) -> tuple[Any, Any]:
        with self._extension.report_failure(f"must return the pair ({names}):"):
            first, second = value
        return first, second


class BranchingAdapter(_Adapter):
    """Presents a `Brancher` as a `BranchingRule`."""

    _cached_view: tuple[BoundedNetwork, NetworkView] | None = None

    def __call__(self, leaves: Leaves) -> Floats:
        """Return the score 1 for the ReLU that is selected in each leaf, and -1 for the others."""
        is_splittable = find_splittable(leaves)
        rows = np.flatnonzero(is_splittable.any(axis=1))
        scores = np.full(is_splittable.shape, -1.0)
        if not len(rows):
            return scores
        batch = LeafBatch(
            network=self._get_view(leaves.network),
            relus=_copy_read_only(leaves.relus),
            phases=_copy_read_only(leaves.phases[rows]),
            is_splittable=_copy_read_only(is_splittable[rows]),
            targets=_copy_read_only(leaves.targets[rows]),
            compute_costs=lambda: _copy_read_only(leaves.compute_costs()[rows]),
            compute_slacks=lambda: _copy_read_only(leaves.compute_slacks()[rows]),
            rng=leaves.context.rng,
        )
        selection = self._call_extension(leaves.network, batch)
        indices = self._convert_array(selection, "indices", rows.shape)
        if indices.dtype.kind == "f":
            raise self._extension.build_error(
                f"returned indices of type {indices.dtype}; expected integers"
            )
        relu_count = len(leaves.relus)
        is_valid = (indices >= 0) & (indices < relu_count)
        is_valid[is_valid] = is_splittable[rows[is_valid], indices[is_valid]]
        if not is_valid.all():
            leaf = int(is_valid.argmin())
            raise self._extension.build_error(
                f"returned the index {indices[leaf]} for leaf {leaf}, which is not an unstable, "
                f"unsplit ReLU among the {relu_count} in leaves.relus"
            )
        scores[rows, indices] = 1
        self._context.add_counts(extension_branchings=len(rows))
        return scores

    def _get_view(self, network: BoundedNetwork) -> NetworkView:
        cached = self._cached_view
        if cached is None or cached[0] is not network:
            cached = self._cached_view = network, build_view(network)
        return cached[1]


class CutAdapter(_Adapter):
    """Presents a `CutGenerator` as a `RowSource` and as a `CutSource`."""

    def build_rows(self, point: RelaxedPoint, context: BoundContext) -> Rows | None:
        """Return the cuts as rows of the dual bound. An infinite gain makes each be selected."""
        network = point.network
        matrix, limits = self._generate_cuts(network, point.values)
        if not len(limits):
            return None
        lower, upper = network.value_bounds
        # With this multiplier, a cut's range over the bounds is as large as the gap.
        multipliers = network.gap / np.maximum(abs(matrix) @ (upper - lower), FORMULA_ERROR)
        return Rows(matrix, -limits, multipliers, np.full(len(limits), np.inf))

    def separate_cuts(self, encoding: Encoding, node: Node, context: BoundContext) -> list[Cut]:
        """Return the cuts over the columns of `encoding`, which are v divided by its scale."""
        network = encoding.network
        point = node.values[: network.size] * encoding.scale
        matrix, limits = self._generate_cuts(network, point)
        model = encoding.model
        max_magnitudes = np.maximum(np.abs(model.lower), np.abs(model.upper))
        cuts = []
        for row, limit in enumerate(limits):
            entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
            columns = matrix.indices[entries]
            coefficients = matrix.data[entries] * encoding.scale[columns]
            norm = np.abs(coefficients).max()
            coefficients /= norm
            is_kept = np.abs(coefficients) >= _MIN_CUT_COEFFICIENT
            slack = np.abs(coefficients[~is_kept]) @ max_magnitudes[columns[~is_kept]]
            cuts.append(Cut(columns[is_kept], coefficients[is_kept], limit / norm + slack))
        return cuts

    def _generate_cuts(self, network: BoundedNetwork, point: Floats) -> tuple[Sparse, Floats]:
        """Return validated cuts, matrix @ v <= limits, with no empty row and no atom's column."""
        result = self._call_extension(network, build_view(network), _copy_read_only(point))
        if result is None:
            return csr_array((0, network.size)), np.empty(0)
        matrix, limits = self._validate_cuts(result, network.size)
        # A cut joins the atoms' layer and cannot read it, so each atom is replaced by its row.
        first_atom = network.first_atom
        on_atoms = matrix[:, first_atom:]
        max_magnitudes = np.maximum(np.abs(network.lower), np.abs(network.upper))
        limits = limits + FORMULA_ERROR * (abs(matrix) @ max_magnitudes + np.abs(limits))
        limits += abs(on_atoms) @ network.compute_padded_error(FORMULA_ERROR)[first_atom:]
        limits -= on_atoms @ network.bias[first_atom:]
        matrix.data[matrix.indices >= first_atom] = 0
        matrix = csr_array(matrix + on_atoms @ network.weights[first_atom:])
        matrix.eliminate_zeros()
        matrix.sort_indices()
        rows = np.flatnonzero(np.diff(matrix.indptr))
        return matrix[rows], limits[rows]

    def _validate_cuts(self, result: Any, variable_count: int) -> tuple[Sparse, Floats]:
        raw_matrix, raw_limits = self._unpack_pair(result, "matrix, limits")
        limits = self._convert_array(raw_limits, "limits", None).astype(float)
        if limits.ndim != 1:
            raise self._extension.build_error(
                f"returned limits of shape {limits.shape}; expected one dimension"
            )
        shape = len(limits), variable_count
        if issparse(raw_matrix):
            with self._extension.report_failure("returned an invalid sparse matrix:"):
                matrix = csr_array(raw_matrix, copy=True)
                matrix.check_format(full_check=True)
            self._convert_array(matrix.data, "coefficients", None)
            if matrix.shape != shape:
                raise self._extension.build_error(
                    f"returned coefficients of shape {matrix.shape}; expected shape {shape}"
                )
        elif len(limits):
            matrix = csr_array(self._convert_array(raw_matrix, "coefficients", shape).astype(float))
        else:
            matrix = csr_array(shape)
        matrix = matrix.astype(float)
        magnitude = np.abs(np.r_[matrix.data, limits]).max(initial=0)
        if magnitude > MAX_MAGNITUDE:
            raise self._extension.build_error(
                f"returned a cut with the magnitude {magnitude:g}; the limit is {MAX_MAGNITUDE:g}"
            )
        return matrix, limits


class BoundsAdapter(_Adapter):
    """Presents a `BoundsProvider` as a `Tightening`."""

    def __call__(self, network: BoundedNetwork, context: BoundContext) -> BoundedNetwork:
        """Intersect the bounds with the extension's, and propagate them. No step is recorded."""
        result = self._call_extension(network, build_view(network))
        raw_lower, raw_upper = self._unpack_pair(result, "lower, upper")
        lower = self._convert_array(raw_lower, "lower bounds", (network.size,)).astype(float)
        upper = self._convert_array(raw_upper, "upper bounds", (network.size,)).astype(float)
        is_empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
        if is_empty.any():
            variable = int(is_empty.argmax())
            raise self._extension.build_error(
                f"returned the empty interval [{lower[variable]:g}, {upper[variable]:g}] "
                f"for variable {variable}"
            )
        tightened_count = np.count_nonzero([lower > network.lower, upper < network.upper])
        if not tightened_count:
            return network
        self._context.add_counts(extension_bounds=int(tightened_count))
        network = network.intersect_bounds(lower, upper)
        if not len(network.open_disjuncts):
            return network
        return bound_layers(network, Symbolic(), context)


def build_view(network: BoundedNetwork) -> NetworkView:
    """Copy `network`, so that nothing that an extension does to the view reaches the search."""
    members = network.disjuncts
    disjuncts = csr_array(
        (np.ones(members.nnz, bool), network.first_atom + members.indices, members.indptr),
        shape=(members.shape[0], network.size),
    )
    return NetworkView(
        layer_starts=_copy_read_only(network.system.starts),
        weights=_copy_sparse_read_only(network.weights),
        bias=_copy_read_only(network.bias),
        error=_copy_read_only(network.error),
        is_relu=_copy_read_only(network.kind == RELU),
        lower=_copy_read_only(network.lower),
        upper=_copy_read_only(network.upper),
        disjuncts=_copy_sparse_read_only(disjuncts),
    )


def _copy_read_only(array: Array) -> Array:
    """The copy's memory is a `bytes` object, so its `writeable` flag cannot be set."""
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _copy_sparse_read_only(matrix: Sparse) -> Sparse:
    result = matrix.copy()
    result.sum_duplicates()  # otherwise, SciPy would later sort the indices in place
    result.data = _copy_read_only(result.data)
    result.indices = _copy_read_only(result.indices)
    result.indptr = _copy_read_only(result.indptr)
    return result
