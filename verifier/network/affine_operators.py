"""The linear part of a layer, in the form that the model stores it.

An operator is a matrix A of `shape` (rows, columns). It acts on batches, which have one column for
each sample. Only `list_entries` and `to_csr` expand a shared weight into its entries.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Floats, Ints, Sparse
from verifier.network.windows import ABSENT, WindowAxis, gather_windows


class Entries(NamedTuple):
    """The terms of consecutive rows. A row may be unsorted, and may repeat an index."""

    lengths: Ints
    indices: Ints
    data: Floats


@dataclass(frozen=True, eq=False)
class AffineOperator(ABC):
    weights: Floats  # float64, in the layout that the subclass describes

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def fan_in(self) -> int:
        """An upper bound of the number of terms in a row."""

    @abstractmethod
    def apply(self, batch: Floats) -> Floats:
        """Return A @ batch."""

    @abstractmethod
    def apply_transpose(self, batch: Floats) -> Floats:
        """Return A.T @ batch."""

    @abstractmethod
    def _list_terms(self, operands: Ints) -> Entries:
        """List every term, including those with weight 0."""

    def apply_absolute(self, batch: Floats) -> Floats:
        """Return |A| @ batch, where each term contributes the magnitude of its weight."""
        return self.map_weights(np.abs).apply(batch)

    def map_weights(self, function: Callable[[Floats], Floats]) -> Self:
        """Return the operator with the elementwise `function` applied to each term's weight."""
        return replace(self, weights=function(self.weights))

    def list_entries(self, operands: Ints, keep_zeros: bool = False) -> Entries:
        """List the terms of each row, with `operands[j]` as the index of column j."""
        entries = self._list_terms(operands)
        if keep_zeros or not np.count_nonzero(self.weights == 0):
            return entries
        positions = np.flatnonzero(entries.data != 0)
        lengths = np.diff(np.searchsorted(positions, entries.lengths.cumsum()), prepend=0)
        return Entries(lengths, entries.indices[positions], entries.data[positions])

    def to_csr(self) -> Sparse:
        lengths, indices, data = self.list_entries(np.arange(self.shape[1]))
        return csr_array((data, indices, np.r_[0, lengths.cumsum()]), self.shape, copy=True)


@dataclass(frozen=True, eq=False)
class DiagonalOperator(AffineOperator):
    """y[i] = weights[i] x[i]"""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weights), len(self.weights)

    @property
    def fan_in(self) -> int:
        return 1

    def apply(self, batch: Floats) -> Floats:
        return self.weights[:, None] * batch

    def apply_transpose(self, batch: Floats) -> Floats:
        return self.apply(batch)

    def _list_terms(self, operands: Ints) -> Entries:
        return Entries(np.ones(len(operands), np.int32), operands, self.weights)


@dataclass(frozen=True, eq=False)
class DenseOperator(AffineOperator):
    """y[a, i, b] = sum over j of weights[i, j] x[a, j, b]

    The lengths of the axes a and b are `outer_count` and `inner_count`.
    """

    outer_count: int = 1
    inner_count: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        copy_count = self.outer_count * self.inner_count
        return copy_count * len(self.weights), copy_count * self.fan_in

    @property
    def fan_in(self) -> int:
        return int(self.weights.shape[1])

    def apply(self, batch: Floats) -> Floats:
        sample_count = batch.shape[1]
        x = batch.reshape(self.outer_count, self.fan_in, self.inner_count * sample_count)
        return (self.weights @ x).reshape(self.shape[0], sample_count)

    def apply_transpose(self, batch: Floats) -> Floats:
        return replace(self, weights=self.weights.T).apply(batch)

    def _list_terms(self, operands: Ints) -> Entries:
        indices = operands.reshape(self.outer_count, 1, self.fan_in, self.inner_count)
        indices = indices.swapaxes(2, 3).repeat(len(self.weights), axis=1)
        data = self.weights
        if data.size != indices.size:
            data = np.broadcast_to(data[:, None, :], indices.shape)
        return Entries(np.full(self.shape[0], self.fan_in), indices.ravel(), data.ravel())


@dataclass(frozen=True, eq=False)
class GatherOperator(AffineOperator):
    """y[i] = sum over k of weights[i, k] x[columns[i, k]], without the columns that are ABSENT."""

    columns: Ints
    column_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns), self.column_count

    @property
    def fan_in(self) -> int:
        return int(self.columns.shape[1])

    def apply(self, batch: Floats) -> Floats:
        padded = np.concatenate([batch, np.zeros((1, batch.shape[1]))])  # ABSENT is the last row
        result: Floats = np.einsum("ik,iks->is", self.weights, padded.take(self.columns, axis=0))
        return result

    def apply_transpose(self, batch: Floats) -> Floats:
        padded = np.zeros((self.column_count + 1, batch.shape[1]))
        np.add.at(padded, self.columns, self.weights[:, :, None] * batch[:, None, :])
        return padded[:ABSENT]

    def _list_terms(self, operands: Ints) -> Entries:
        is_present = self.columns != ABSENT
        indices = operands[self.columns[is_present]]
        return Entries(is_present.sum(axis=1), indices, self.weights[is_present])


@dataclass(frozen=True, eq=False)
class CsrOperator(AffineOperator):
    """A sparse matrix, with `weights` as the data of its CSR form."""

    columns: Ints
    indptr: Ints
    column_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.column_count

    @property
    def fan_in(self) -> int:
        return int(np.diff(self.indptr).max(initial=0))

    def apply(self, batch: Floats) -> Floats:
        return np.asarray(self._wrap_arrays() @ batch)

    def apply_transpose(self, batch: Floats) -> Floats:
        return np.asarray(self._wrap_arrays().T @ batch)

    def _wrap_arrays(self) -> Sparse:
        return csr_array((self.weights, self.columns, self.indptr), self.shape)

    def _list_terms(self, operands: Ints) -> Entries:
        return Entries(np.diff(self.indptr), operands[self.columns], self.weights)


@dataclass(frozen=True, eq=False)
class ConvolutionOperator(AffineOperator):
    """A convolution or a transposed convolution, with any number of spatial `axes`.

    `weights` has the shape (groups, output channels per group, input channels per group, *kernel).
    The input and the output have the shape (`image_count`, channels, *spatial).
    """

    axes: tuple[WindowAxis, ...]
    image_count: int = 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        channel_count = self.weights.shape[0] * self.weights.shape[2]
        return self.image_count, channel_count, *(axis.input_size for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        channel_count = self.weights.shape[0] * self.weights.shape[1]
        return self.image_count, channel_count, *(axis.output_size for axis in self.axes)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.output_shape), math.prod(self.input_shape)

    @property
    def fan_in(self) -> int:
        return math.prod(self.weights.shape[2:])

    def apply(self, batch: Floats) -> Floats:
        """Add one product of channel matrices for each kernel offset."""
        group_count, filter_count, channel_count = self.weights.shape[:3]
        sample_count = batch.shape[1]
        prefix = sample_count * self.image_count, group_count
        x = np.ascontiguousarray(batch.T).reshape(*prefix, channel_count, *self.input_shape[2:])
        y = np.zeros((*prefix, filter_count, *self.output_shape[2:]))
        matrices = np.ascontiguousarray(np.moveaxis(self.weights, (0, 1, 2), (-3, -2, -1)))
        for overlaps in product(*(axis.overlaps for axis in self.axes)):
            offset, input_slices, output_slices = zip(*overlaps, strict=True)
            target = y[:, :, :, *output_slices]
            position_count = math.prod(target.shape[3:])
            source = x[:, :, :, *input_slices].reshape(*prefix, channel_count, position_count)
            target += (matrices[offset] @ source).reshape(target.shape)
        return y.reshape(sample_count, self.shape[0]).T

    def apply_transpose(self, batch: Floats) -> Floats:
        axes = tuple(axis.transpose() for axis in self.axes)
        return replace(self, weights=self.weights.swapaxes(1, 2), axes=axes).apply(batch)

    def _list_terms(self, operands: Ints) -> Entries:
        group_count, filter_count, channel_count = self.weights.shape[:3]
        # Every filter has the same pattern, with shape (output positions, channels * kernel).
        group_shape = 1, channel_count, *self.input_shape[2:]
        group_size = math.prod(group_shape)
        windows = gather_windows(np.arange(group_size).reshape(group_shape), self.axes)
        pattern = np.moveaxis(windows[0], 0, -2).reshape(-1, self.fan_in)
        is_present = pattern != ABSENT
        weight_indices = np.broadcast_to(np.arange(self.fan_in), pattern.shape)[is_present]
        indices = operands.reshape(-1, group_size).take(pattern[is_present], axis=1)
        data = self.weights.reshape(-1, self.fan_in).take(weight_indices, axis=1)
        return Entries(
            np.tile(is_present.sum(axis=1), self.image_count * group_count * filter_count),
            indices.repeat(filter_count, axis=0).ravel(),
            np.broadcast_to(data, (self.image_count, *data.shape)).ravel(),
        )
