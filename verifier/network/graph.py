"""A network as an immutable graph of tensor operators, and its form as one sparse matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints, Sparse
from verifier.network.affine_operators import AffineOperator, Entries
from verifier.network.float_types import ROW_ROUNDING
from verifier.network.nonlinear_operators import LINEAR as LINEAR
from verifier.network.nonlinear_operators import PRODUCT, evaluate_operator
from verifier.network.nonlinear_operators import RELU as RELU
from verifier.network.nonlinear_operators import SELECT as SELECT
from verifier.network.nonlinear_operators import SIGMOID as SIGMOID
from verifier.network.nonlinear_operators import STEP as STEP

# Gates are two kinds that no engine reads, because gates/paths.py unfolds them first.
# A STEP reads one score, and is 1 if that is above 0, else 0. Its bias is a slack, the distance
# from 0 within which the model may decide either way.
# A SELECT copies one of two operands, by a condition that is 0 or 1. Its weights tag the three.
GATE_KINDS = STEP, SELECT
OPERAND_TAGS = 1, 2, 4  # condition, then, otherwise; the tags of equal operands are added


def activate(kind: int, z: Floats) -> Floats:
    """Apply the function of `kind` to `z`. A kind of several operands raises ValueError."""
    if kind == RELU:
        return np.maximum(z, 0)
    return z if kind == LINEAR else evaluate_operator(kind, z)[0]


def get_factors(weights: Sparse, rows: slice) -> Ints:
    """Return the two factors (rows) of each PRODUCT in `rows` (columns). They may be equal."""
    indptr = weights.indptr[rows.start : rows.stop + 1]
    return np.asarray(weights.indices[np.array([indptr[:-1], indptr[1:] - 1])])


@dataclass(frozen=True)
class OutputPlaceholder:
    """An output that the network does not compute.

    A property on the output of a final Softmax or ArgMax is rewritten on the logits.
    """

    logits: tuple[int, ...]
    position: int | None = None  # the class of a probability
    labels: tuple[float, ...] = ()  # the value of a predicted label, for each class
    sign: int = 1  # -1 for an ArgMin
    logarithmic: bool = False  # whether it is the probability's logarithm
    refusal: str | None = None  # why no property may read it
    is_largest: bool = False  # whether it is the largest probability, which only a gate may read


@dataclass(frozen=True, eq=False)
class TensorLayer:
    """One tensor of variables: activate(kind, affine @ values[operands] + bias), flattened."""

    operator_name: str  # of the ONNX node; empty for the inputs and for a property's layers
    shape: tuple[int, ...]
    element_type: int  # an onnx.TensorProto.DataType; 0 if it has none, or several
    rounding: Array  # the error model: a ROW_ROUNDING for each variable
    operands: Ints  # the variable in each column of `affine`
    affine: AffineOperator
    bias: Floats
    kind: int
    keeps_zero_weights: bool  # whether a term with weight 0 is an entry of the sparse matrix

    @property
    def size(self) -> int:
        return len(self.bias)

    def list_entries(self) -> Entries:
        return self.affine.list_entries(self.operands, self.keeps_zero_weights)

    @cached_property
    def gate_operands(self) -> Ints:
        """The scores of a STEP, or the conditions, thens and otherwises of a SELECT, as rows."""
        _, indices, data = self.list_entries()
        if self.kind == STEP:
            return indices[None]
        tags = data.astype(int)
        return np.array([indices[tags & tag > 0] for tag in OPERAND_TAGS])

    @cached_property
    def factors(self) -> Ints:
        """The first and the second factors of a PRODUCT, as rows."""
        lengths, indices, _ = self.list_entries()
        stops = np.cumsum(lengths)
        return np.asarray(indices[np.array([stops - lengths, stops - 1])])

    def evaluate(self, values: Floats) -> Floats:
        """Compute the layer from `values`, which has a row for each earlier variable."""
        if self.kind == STEP:
            return np.asarray(values[self.gate_operands[0]] > 0, np.float64)
        if self.kind == SELECT:
            condition, then, otherwise = values[self.gate_operands]
            return np.asarray(np.where(condition, then, otherwise))
        if self.kind == PRODUCT:
            return np.asarray(values[self.factors].prod(axis=0))
        z = self.affine.apply(values.take(self.operands, axis=0)) + self.bias[:, None]
        return activate(self.kind, z)


@dataclass(frozen=True, eq=False)
class Network:
    """A sequence of layers, each of which reads only earlier ones. Layer 0 is the inputs.

    Layer k holds the variables starts[k] to starts[k + 1]. Each ONNX operator has its own layers.
    After the inputs, v = activate(kind, weights @ v + bias). The first use of `weights`,
    `rounding`, `layers` or `sources` expands the layers' operators into that sparse matrix.
    """

    tensor_layers: tuple[TensorLayer, ...]
    output_placeholders: Mapping[int, OutputPlaceholder]

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum([0, *(layer.size for layer in self.tensor_layers)])

    @cached_property
    def bias(self) -> Floats:
        return np.concatenate([layer.bias for layer in self.tensor_layers])

    @cached_property
    def kind(self) -> Array:
        kinds = np.array([layer.kind for layer in self.tensor_layers], np.int8)
        return kinds.repeat(np.diff(self.starts))

    @property
    def input_count(self) -> int:
        return self.tensor_layers[0].size

    @cached_property
    def size(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def roundoff(self) -> float:
        """The unit roundoff of the coarsest type that the model computes in."""
        return max(float(layer.rounding["roundoff"].max()) for layer in self.tensor_layers)

    @cached_property
    def is_gated(self) -> bool:
        return any(layer.kind in GATE_KINDS for layer in self.tensor_layers)

    def iterate_tensor_layers(self) -> Iterator[tuple[slice, TensorLayer]]:
        """Yield each layer after the inputs, with its variables."""
        limits = pairwise(self.starts[1:].tolist())
        for (start, stop), layer in zip(limits, self.tensor_layers[1:], strict=True):
            yield slice(start, stop), layer

    def evaluate(self, points: Floats) -> Floats:
        """Compute every variable (rows) at each of `points` (columns), in float64."""
        values = np.zeros((self.size, len(points)))
        values[: self.input_count] = points.T
        with np.errstate(all="ignore"):  # outside a function's domain, a value is NaN
            for rows, layer in self.iterate_tensor_layers():
                values[rows] = layer.evaluate(values)
        return values

    @cached_property
    def weights(self) -> Sparse:
        """The strictly lower triangular CSR matrix of all layers, in canonical format."""
        return self._sparse_form[0]

    @cached_property
    def rounding(self) -> Array:
        """A ROW_ROUNDING for each row of `weights`."""
        return self._sparse_form[1]

    def iterate_layers(self) -> Iterator[tuple[slice, int, Sparse]]:
        """Yield the rows, the kind and the CSR weights of each layer after the inputs."""
        return iter(self._sparse_layers)

    @cached_property
    def sources(self) -> dict[int, Ints]:
        """By its first row, what a layer reads: a SELECT's operands, or else each variable once."""
        sources = {
            rows.start: np.flatnonzero(np.bincount(block.indices))
            for rows, kind, block in self.iterate_layers()
            if kind != SELECT
        }
        return sources | {rows.start: operands for rows, operands in self.selects}

    @cached_property
    def selects(self) -> list[tuple[slice, Ints]]:
        """The rows of each SELECT layer, and their conditions, thens and otherwises."""
        layers = self.iterate_tensor_layers()
        return [(rows, layer.gate_operands) for rows, layer in layers if layer.kind == SELECT]

    def concatenate_rounding(self) -> Array:
        """Return a copy of the layers' error models, before equal operands are merged."""
        # As bytes: NumPy copies structured arrays field by field, which is far slower.
        data = bytearray().join(layer.rounding.tobytes() for layer in self.tensor_layers)
        return np.frombuffer(data, ROW_ROUNDING)

    @cached_property
    def _sparse_layers(self) -> list[tuple[slice, int, Sparse]]:
        return [
            (rows, layer.kind, slice_rows(self.weights, rows.start, rows.stop))
            for rows, layer in self.iterate_tensor_layers()
        ]

    @cached_property
    def _sparse_form(self) -> tuple[Sparse, Array]:
        """Terms that read one variable are merged into one entry, which `rounding` records."""
        entries = [layer.list_entries() for layer in self.tensor_layers]
        lengths, indices, data = map(np.concatenate, zip(*entries, strict=True))
        indptr = np.r_[0, np.cumsum(lengths)].astype(np.int32)
        weights = csr_array((data, indices, indptr), shape=(self.size, self.size))
        weights.sum_duplicates()
        rounding = self.concatenate_rounding()
        if weights.nnz < lengths.sum():
            absolute_sums = np.concatenate([_sum_magnitudes(part) for part in entries])
            cancelled = absolute_sums - abs(weights).sum(axis=1)
            rounding["merged_count"] += lengths - np.diff(weights.indptr)
            rounding["cancelled_weight"] += np.where(cancelled > 1e-9 * absolute_sums, cancelled, 0)
        return weights, rounding


def _sum_magnitudes(entries: Entries) -> Floats:
    """Return the sum of |weight| for each row."""
    row_count = len(entries.lengths)
    rows = np.repeat(np.arange(row_count), entries.lengths)
    return np.asarray(np.bincount(rows, np.abs(entries.data), row_count), np.float64)


def slice_rows(matrix: Sparse, start: int, stop: int) -> Sparse:
    """Return matrix[start:stop], without scanning the entries."""
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    indptr = matrix.indptr[start : stop + 1] - matrix.indptr[start]
    parts = (matrix.data[entries], matrix.indices[entries], indptr)
    return csr_array(parts, shape=(stop - start, matrix.shape[1]))
