"""The geometry of the sliding windows of convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from verifier.arrays import Ints

ABSENT = -1  # the index of padding, which adds nothing to a sum


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis. Output i reads, at kernel offset k, input i stride + k dilation - padding.

    If `is_transposed`, that formula maps the input's positions to the output's.
    """

    input_size: int
    output_size: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first position
    is_transposed: bool = False

    def transpose(self) -> WindowAxis:
        return replace(
            self,
            input_size=self.output_size,
            output_size=self.input_size,
            is_transposed=not self.is_transposed,
        )

    def compute_positions(self) -> Ints:
        """Return the input position for each (output, kernel offset). It may be out of range."""
        outputs = np.arange(self.output_size)[:, None]
        shifts = np.arange(self.kernel_size) * self.dilation - self.padding
        if not self.is_transposed:
            return outputs * self.stride + shifts
        positions, remainders = np.divmod(outputs - shifts, self.stride)
        return np.where(remainders == 0, positions, ABSENT)

    @cached_property
    def overlaps(self) -> list[tuple[int, slice, slice]]:
        """Each kernel offset that reads the input, with its input and output positions."""
        if self.is_transposed:
            overlaps = self.transpose().overlaps
            return [(offset, outputs, inputs) for offset, inputs, outputs in overlaps]
        overlaps = []
        for offset in range(self.kernel_size):
            shift = offset * self.dilation - self.padding
            first = max(-(shift // self.stride), 0)
            last = min((self.input_size - 1 - shift) // self.stride, self.output_size - 1)
            if first <= last:
                start = first * self.stride + shift
                stop = last * self.stride + shift + 1
                overlaps.append((offset, slice(start, stop, self.stride), slice(first, last + 1)))
        return overlaps


def gather_windows(indices: Ints, axes: Sequence[WindowAxis]) -> Ints:
    """Map `indices` of shape (image, channel, *input) to (image, channel, *output, window).

    A position outside the input is ABSENT.
    """
    for axis_index, axis in enumerate(axes):
        dimension = 2 + 2 * axis_index
        positions = axis.compute_positions()
        is_inside = (positions >= 0) & (positions < axis.input_size)
        is_inside = is_inside.reshape(is_inside.shape + (1,) * (indices.ndim - dimension - 1))
        indices = np.where(is_inside, np.take(indices, positions, dimension, mode="clip"), ABSENT)
    indices = indices.transpose(0, 1, *range(2, indices.ndim, 2), *range(3, indices.ndim, 2))
    return indices.reshape(*indices.shape[: 2 + len(axes)], -1)
