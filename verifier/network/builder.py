"""Builds a Network. A tensor is an array of variable indices, so reshaping it adds no layer."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints, Sparse
from verifier.errors import InputError
from verifier.network.affine_operators import (
    AffineOperator,
    CsrOperator,
    DenseOperator,
    DiagonalOperator,
    GatherOperator,
)
from verifier.network.float_types import CAST, ROW_ROUNDING, SUM
from verifier.network.graph import (
    LINEAR,
    OPERAND_TAGS,
    RELU,
    SELECT,
    STEP,
    Network,
    OutputPlaceholder,
    TensorLayer,
)
from verifier.network.nonlinear_operators import LOG, PRODUCT, RECIPROCAL, RSQRT, SQRT, SQUARE
from verifier.network.sign_analysis import UNKNOWN, compute_minima
from verifier.network.windows import ABSENT as ABSENT
from verifier.numerics.rounding import DOUBLE

MAX_VARIABLES = 2**24  # variable indices pass through onnxruntime as float32
MAX_WEIGHTS = 500_000_000
_MAX_CSR_DENSITY = 0.1  # a matrix with fewer non-zero weights is stored without its zeros


class LayerSource(NamedTuple):
    """The fields of a TensorLayer that come from its ONNX node."""

    operator_name: str = ""
    element_type: int = 0
    keeps_zero_weights: bool = False  # where the operand of a zero weight still causes an error
    roundoff: float = DOUBLE
    error_model: int = SUM
    is_exact: bool = False  # inside `use_exact_rows`


class Builder:
    def __init__(self, input_shape: int | tuple[int, ...], element_type: int = 0) -> None:
        self.output_placeholders: dict[int, OutputPlaceholder] = {}
        self.class_names: tuple[str, ...] = ()  # a text label's value is its index here
        self.comparisons: dict[object, Ints] = {}  # so that a repeated comparison is the same gate
        self._decisions: set[int] = set()  # variables that gates make 0 or 1
        self._false_and_true: Ints | None = None
        self._starts = [0]
        self._layers: list[TensorLayer] = []
        self._source = LayerSource()
        self._exact_layer_indices: set[int] = set()
        self._minima = np.empty(0)  # of the variables that sign analysis has reached
        self._restored = np.empty(0, np.int64)  # the results of `restore_minimum`
        self._non_negative: dict[int, list[Ints]] = {}  # marked variables, by layer index
        self.reserve(math.prod(input_shape) if isinstance(input_shape, tuple) else input_shape, 0)
        with self.use_source(LayerSource(element_type=element_type)):
            self.inputs = self.add_constants(np.zeros(input_shape)).ravel()

    @property
    def size(self) -> int:
        return self._starts[-1]

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    @property
    def max_roundoff(self) -> float:
        return max(float(layer.rounding["roundoff"].max()) for layer in self._layers)

    @contextmanager
    def use_source(self, source: LayerSource) -> Iterator[None]:
        """Attribute the layers that are added inside the context to `source`."""
        previous = self._source
        self._source = source
        try:
            yield
        finally:
            self._source = previous

    def use_exact_rows(self) -> AbstractContextManager[None]:
        """Inside the context, rows only restate the mathematics, and are float64 sums.

        They get neither the node's type nor the errors of its constants. The rule declares the
        runtime's error with `add_rounding`, which keeps the node's type inside the context too.
        """
        return self.use_source(self._source._replace(is_exact=True))

    def is_exact_layer(self, layer_index: int) -> bool:
        return layer_index in self._exact_layer_indices

    def get_rounding(self, layer_index: int) -> Array:
        """Return a layer's ROW_ROUNDING, which may be changed before `build`."""
        return self._layers[layer_index].rounding

    def measure_rows(self, layer_index: int) -> tuple[Ints, Floats]:
        """Return the entry count of each row of a layer, and the sum of its weights' magnitudes."""
        layer = self._layers[layer_index]
        ones = np.ones((len(layer.operands), 1))
        is_entry = (layer.affine.weights != 0) | layer.keeps_zero_weights
        counts = replace(layer.affine, weights=is_entry.astype(np.float64)).apply(ones)
        return counts[:, 0].astype(np.int64), layer.affine.apply_absolute(ones)[:, 0]

    def reserve(self, variable_count: int, weight_count: int) -> None:
        """Refuse a layer that is too large, before it is allocated."""
        if self.size + variable_count > MAX_VARIABLES or weight_count > MAX_WEIGHTS:
            raise InputError(
                f"the network is past the limit of {MAX_VARIABLES:,} values, "
                f"or of {MAX_WEIGHTS:,} connections in a layer: it needs "
                f"{self.size + variable_count:,} values and {weight_count:,} connections"
            )

    def add_layer(
        self,
        affine: AffineOperator,
        operands: Ints,
        bias: Any,
        shape: tuple[int, ...],
        kind: int = LINEAR,
    ) -> Ints:
        """Add activate(kind, affine @ operands + bias), with `bias` broadcast to `shape`."""
        row_count = affine.shape[0]
        self.reserve(row_count, row_count * affine.fan_in)
        return self._append_layer(affine, operands, bias, shape, kind, self._source)

    def add_matrix_product(
        self, matrix: Array, operands: Ints, scale: float, bias: Any, shape: tuple[int, ...]
    ) -> Ints:
        """Add scale * matrix @ operands + bias, for three-dimensional `operands`."""
        outer_count, column_count, inner_count = operands.shape
        row_count = math.prod(shape)
        self.reserve(row_count, row_count * column_count)
        affine: AffineOperator
        is_nonzero = matrix != 0
        is_sparse = np.count_nonzero(is_nonzero) < _MAX_CSR_DENSITY * matrix.size
        if is_sparse and outer_count == inner_count == 1 and not self._source.keeps_zero_weights:
            rows, columns = np.divmod(np.flatnonzero(is_nonzero), column_count)
            indptr = np.searchsorted(rows, np.arange(row_count + 1))
            data = matrix[rows, columns].astype(np.float64) * scale
            affine = CsrOperator(data, columns, indptr, column_count)
        else:
            weights = matrix.astype(np.float64, order="C")
            weights *= scale
            affine = DenseOperator(weights, outer_count, inner_count)
        return self.add_layer(affine, operands, bias, shape)

    def add_weighted_sum(
        self, terms: Ints, weights: Any, bias: Any = 0.0, kind: int = LINEAR
    ) -> Ints:
        """Add activate(kind, sum of weights * terms over the last axis + bias), with broadcasting.

        A term may be ABSENT.
        """
        full_shape = np.broadcast(terms, weights).shape
        shape = full_shape[:-1]
        table_shape = math.prod(shape), full_shape[-1]
        self.reserve(table_shape[0], math.prod(table_shape))
        weight_table = np.full(full_shape, weights, np.float64).reshape(table_shape)
        is_present = terms != ABSENT
        if table_shape[1] == 1 and is_present.all():
            diagonal = DiagonalOperator(weight_table[:, 0])
            return self.add_layer(diagonal, np.full(full_shape, terms), bias, shape, kind)
        operands = terms[is_present]
        columns = np.full(terms.shape, ABSENT, np.int32)
        columns[is_present] = np.arange(len(operands))
        column_table = np.full(full_shape, columns).reshape(table_shape)
        gather = GatherOperator(weight_table, column_table, len(operands))
        return self.add_layer(gather, operands, bias, shape, kind)

    def add_linear_map(self, matrix: Sparse, terms: Ints, bias: Floats) -> Ints:
        """Add matrix @ terms + bias, for flat `terms`."""
        operands = terms[matrix.indices]
        return self._append_csr(matrix.indptr, operands, matrix.data, bias, LINEAR)

    def repeat(self, block: Sparse, terms: Ints, bias: Floats, kind: int, rounding: Array) -> Ints:
        """Add copies of a layer, as one layer. Each row of `terms` replaces `block.indices`."""
        copy_count = len(terms)
        self.reserve(copy_count * len(bias), terms.size)
        indptr = np.r_[0, np.tile(np.diff(block.indptr), copy_count).cumsum()]
        data = np.tile(block.data, copy_count)
        copies = self._append_csr(indptr, terms, data, np.tile(bias, (copy_count, 1)), kind)
        if copies.size:
            self._layers[-1].rounding[:] = np.tile(rounding, copy_count)
        return copies

    def combine(
        self, terms: Sequence[Ints], weights: Sequence[Any], bias: Any = 0.0, kind: int = LINEAR
    ) -> Ints:
        """Add activate(kind, weights[0] * terms[0] + weights[1] * terms[1] + ... + bias)."""
        shape = np.broadcast_shapes(*map(np.shape, (*terms, *weights, bias)))
        self.reserve(math.prod(shape), 0)
        stacked_terms = np.empty((*shape, len(terms)), np.int64)
        stacked_weights = np.empty(stacked_terms.shape)
        for index, (term, weight) in enumerate(zip(terms, weights, strict=True)):
            stacked_terms[..., index] = term
            stacked_weights[..., index] = weight
        return self.add_weighted_sum(stacked_terms, stacked_weights, bias, kind)

    def multiply(self, first: Ints, second: Ints) -> Ints:
        """Add the exact products, with broadcasting. Their readers must declare any rounding."""
        self.reserve(np.broadcast(first, second).size, 0)
        first, second = np.broadcast_arrays(first, second)
        is_square = first == second
        result = np.empty(first.shape, np.int64)
        factors = first[~is_square], second[~is_square]
        with self.use_exact_rows():
            result[is_square] = self.combine([first[is_square]], [1], kind=SQUARE)
            result[~is_square] = self.combine(factors, [1, 1], kind=PRODUCT)
        return result

    def apply_function(self, kind: int, variables: Ints) -> Ints:
        """Add the exact function of `kind`, once for each distinct variable.

        If its domain ends at 0, the argument's known minimum is restored first.
        """
        distinct, inverse = np.unique(variables, return_inverse=True)
        if len(distinct) < variables.size:
            return np.asarray(self.apply_function(kind, distinct)[inverse.reshape(variables.shape)])
        if kind in (SQRT, RSQRT, RECIPROCAL, LOG):
            variables = self.restore_minimum(variables)
        with self.use_exact_rows():
            return self.combine([variables], [1], kind=kind)

    def add_rounding(
        self,
        variables: Ints,
        relative_error: Any = 0.0,
        absolute_error: Any = 0.0,
        operand: Ints | None = None,
        operand_error: float = 0.0,
    ) -> Ints:
        """Add the runtime's values of the exact `variables` v, in the type of the current node.

        They differ by at most (u + `relative_error`) |v| + `absolute_error` and an underflow, where
        u is the type's unit roundoff. A proof fails if they may overflow that type.
        With an `operand` x, the error grows by `operand_error` max(|v|, |x|).
        """
        source = self._source._replace(error_model=CAST, is_exact=False)
        terms = [variables] if operand is None else [variables, operand]
        with self.use_source(source._replace(keeps_zero_weights=True)):
            result = self.combine(terms, [1, 0][: len(terms)])
        if result.size:
            rounding = self._layers[-1].rounding
            rounding["rate"] = np.broadcast_to(relative_error, result.shape).ravel()
            rounding["base"] = np.broadcast_to(absolute_error, result.shape).ravel()
            rounding["operand_rate"] = operand_error
        return result

    def mark_non_negative(self, variables: Ints) -> Ints:
        """Record that `variables` are at least 0 in real and in runtime arithmetic. Return them.

        That is derived without a mark for squares, exponentials and ReLUs, for their products and
        positive sums, and for roundings of these with no absolute error.
        """
        is_analysed = variables < len(self._minima)
        np.maximum.at(self._minima, variables[is_analysed], 0)
        pending = variables[~is_analysed]
        layer_indices = np.searchsorted(self._starts, pending, side="right") - 1
        for layer_index in np.flatnonzero(np.bincount(layer_indices)).tolist():
            marked = pending[layer_indices == layer_index]
            self._non_negative.setdefault(layer_index, []).append(marked)
        return variables

    def get_minima(self, variables: Ints) -> Floats:
        """Return lower bounds that hold for all inputs. Each is at least 0, or else -inf."""
        first_layer_index = bisect_right(self._starts, len(self._minima)) - 1
        self._minima = np.r_[self._minima, np.full(self.size - len(self._minima), UNKNOWN)]
        for layer_index in range(max(first_layer_index, 1), self.layer_count):
            rows = slice(*self._starts[layer_index : layer_index + 2])
            self._minima[rows] = compute_minima(self._layers[layer_index], self._minima)
            for marked in self._non_negative.pop(layer_index, ()):
                np.maximum.at(self._minima, marked, 0)
        return np.asarray(self._minima[variables])

    def restore_minimum(self, variables: Ints) -> Ints:
        """Return equal variables whose bounds respect a known minimum m >= 0: m + relu(v - m)."""
        minima = self.get_minima(variables)
        result = np.array(variables)
        is_known = (minima >= 0) & ~np.isin(variables, self._restored)
        is_positive = is_known & (minima > 0)
        with self.use_exact_rows():
            result[is_known] = self.combine([result[is_known]], [1], -minima[is_known], RELU)
            result[is_positive] = self.combine([result[is_positive]], [1], minima[is_positive])
        self._restored = np.r_[self._restored, result[is_known]]
        return result

    def add_constants(self, values: Any) -> Ints:
        """Add variables with no terms, whose bias is `values`."""
        return self.add_weighted_sum(np.empty((*np.shape(values), 0), np.int64), 0.0, values)

    def add_placeholders(self, placeholders: Sequence[OutputPlaceholder]) -> Ints:
        variables = self.add_constants(np.zeros(len(placeholders)))
        self.output_placeholders.update(zip(variables.tolist(), placeholders, strict=True))
        return variables

    def maximum(self, base: Ints, other: Ints, sign: int = 1) -> Ints:
        """Add max(base, other) = base + relu(other - base). With `sign` -1, add the minimum."""
        if self.are_decisions(base) and self.are_decisions(other):
            if sign > 0:
                return self.select(base, self.get_truth_constants(True), other)
            return self.select(base, other, self.get_truth_constants(False))
        excess = self.combine([other, base], [sign, -sign], kind=RELU)
        return self.combine([base, excess], [1, sign])

    def reduce_maximum(self, terms: Ints, sign: int = 1) -> Ints:
        """Add the maximum over the last axis of `terms`, as a tree of pairwise maxima."""
        while (width := terms.shape[-1]) > 1:
            maxima = self.maximum(terms[..., : width - 1 : 2], terms[..., 1::2], sign)
            terms = np.concatenate([maxima, terms[..., width - width % 2 :]], axis=-1)
        return terms[..., 0]

    def get_truth_constants(self, values: Any) -> Ints:
        """Return the constant decisions for the Boolean `values`."""
        if self._false_and_true is None:
            self._false_and_true = self.add_constants([0, 1])
            self._decisions.update(self._false_and_true.tolist())
        return np.asarray(self._false_and_true[np.asarray(values, int)])

    def are_decisions(self, variables: Ints) -> bool:
        return bool(self._decisions) and self._decisions.issuperset(variables.ravel().tolist())

    def add_steps(self, scores: Ints, slack: Any = 0.0) -> Ints:
        """Add the decisions score > 0, which may have either value within `slack` of 0."""
        steps = self.combine([scores], [1], slack, STEP)
        self._decisions.update(steps.ravel().tolist())
        return steps

    def select(self, condition: Ints, then: Ints, otherwise: Ints) -> Ints:
        selected = self.combine([condition, then, otherwise], OPERAND_TAGS, kind=SELECT)
        if self.are_decisions(then) and self.are_decisions(otherwise):
            self._decisions.update(selected.ravel().tolist())
        return selected

    def negate_decisions(self, decisions: Ints) -> Ints:
        return self.select(
            decisions, self.get_truth_constants(False), self.get_truth_constants(True)
        )

    def get_layer(self, variable: int) -> TensorLayer:
        return self._layers[bisect_right(self._starts, variable) - 1]

    def find_scale(self, variables: Ints) -> float:
        """Return the magnitude of the constant by which Mul and Div nodes made `variables`.

        The runtime moves only a scalar, so the first variable represents all. 0 counts as 1.
        """
        scale = 1.0
        variable = int(variables.flat[0]) if variables.size else 0
        while True:
            layer_index = bisect_right(self._starts, variable) - 1
            layer = self._layers[layer_index]
            is_scale = layer.operator_name in ("Mul", "Div") and layer.kind == LINEAR
            if not (is_scale and isinstance(layer.affine, DiagonalOperator)):
                return scale
            row = variable - self._starts[layer_index]
            scale *= abs(float(layer.affine.weights[row])) or 1.0
            variable = int(layer.operands[row])

    def find_argument(self, variables: Ints, kind: int) -> Ints | None:
        """Return x if `variables` are activate(kind, x) in one layer, for variables x."""
        layer_index = bisect_right(self._starts, variables.min(initial=self.size - 1)) - 1
        layer = self._layers[layer_index]
        if layer.kind != kind or variables.max(initial=0) >= self._starts[layer_index + 1]:
            return None
        lengths, indices, data = layer.list_entries()
        if layer.bias.any() or (lengths != 1).any() or (data != 1).any():
            return None
        return np.asarray(indices[variables - self._starts[layer_index]], np.int64)

    def include(self, network: Network, inputs: Ints) -> Ints:
        """Append a copy of `network` that reads `inputs`. Return its variables' new indices."""
        new_indices = np.r_[inputs, self.size + np.arange(network.size - network.input_count)]
        for layer in network.tensor_layers[1:]:
            operands = new_indices[layer.operands].astype(np.int32)
            self._layers.append(replace(layer, operands=operands))
            self._starts.append(self.size + layer.size)
        for variable, placeholder in network.output_placeholders.items():
            logits = tuple(new_indices[list(placeholder.logits)].tolist())
            new_index = int(new_indices[variable])
            self.output_placeholders[new_index] = replace(placeholder, logits=logits)
        self.copy_input_types(network, inputs)
        return np.asarray(new_indices)

    def copy_input_types(self, network: Network, inputs: Ints) -> None:
        """Give each of `inputs` the type of the input of `network` that reads it, if coarser."""
        roundoffs = network.tensor_layers[0].rounding["roundoff"]
        rounding = self.get_rounding(0).copy()  # a network that was built earlier shares it
        np.maximum.at(rounding["roundoff"], inputs, roundoffs)
        self._layers[0] = replace(self._layers[0], rounding=rounding)

    def build(self) -> Network:
        for layer in self._layers:
            for array in (layer.rounding, layer.operands, layer.affine.weights, layer.bias):
                array.setflags(write=False)
        return Network(tuple(self._layers), dict(self.output_placeholders))

    def _append_csr(
        self, indptr: Ints, operands: Ints, data: Array, bias: Floats, kind: int
    ) -> Ints:
        """Append CSR rows whose entries read `operands`, one variable for each entry."""
        columns = np.arange(operands.size, dtype=np.int32)
        affine = CsrOperator(data.astype(np.float64), columns, indptr.copy(), operands.size)
        source = self._source._replace(keeps_zero_weights=True)
        return self._append_layer(affine, operands, bias, bias.shape, kind, source)

    def _append_layer(
        self,
        affine: AffineOperator,
        operands: Ints,
        bias: Any,
        shape: tuple[int, ...],
        kind: int,
        source: LayerSource,
    ) -> Ints:
        flat_bias = np.full(shape, bias, np.float64).ravel()
        if not (np.isfinite(affine.weights).all() and np.isfinite(flat_bias).all()):
            raise InputError("a weight is NaN or infinite")
        start = self.size
        if len(flat_bias):
            if source.is_exact:
                self._exact_layer_indices.add(self.layer_count)
                source = source._replace(element_type=0, roundoff=DOUBLE, error_model=SUM)
            rounding = np.array(
                [(source.roundoff, source.error_model, 0, 0, 0, 0, 0)], ROW_ROUNDING
            )
            layer = TensorLayer(
                operator_name=source.operator_name,
                shape=shape,
                element_type=source.element_type,
                rounding=rounding.repeat(len(flat_bias)),
                operands=operands.astype(np.int32).ravel(),
                affine=affine,
                bias=flat_bias,
                kind=kind,
                keeps_zero_weights=source.keeps_zero_weights,
            )
            self._layers.append(layer)
            self._starts.append(start + layer.size)
        return np.arange(start, self.size).reshape(shape)
