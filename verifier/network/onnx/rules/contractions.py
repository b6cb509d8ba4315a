"""Einsum, CumSum and Trilu."""

import math
from collections import Counter
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Ints
from verifier.network.builder import ABSENT
from verifier.network.onnx.rules.call import Call, Rule
from verifier.network.onnx.rules.products import add_bilinear_product

_CUMULATIVE_BLOCK_LENGTH = 64


class _Operand(NamedTuple):
    values: Array  # variables, or floats if it is constant
    labels: str  # one for each axis, without repeats

    @property
    def is_constant(self) -> bool:
        return self.values.dtype.kind == "f"

    def arrange(self, groups: list[str], sizes: dict[str, int]) -> Array:
        """Return the values with one axis for each group of labels, broadcast to `sizes`."""
        labels = "".join(groups)
        order = [self.labels.index(label) for label in labels if label in self.labels]
        new_axes = tuple(axis for axis, label in enumerate(labels) if label not in self.labels)
        values = np.expand_dims(self.values.transpose(order), new_axes)
        values = np.broadcast_to(values, [sizes[label] for label in labels])
        return values.reshape([math.prod(sizes[label] for label in group) for group in groups])


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the labels of the operands and of the result, with unused letters for an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    unused = "".join(letter for letter in ascii_letters if letter not in equation)
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    ellipsis = unused[: max(counts)]
    if not arrow:
        frequencies = Counter(filter(str.isalpha, left))
        result = "..." + "".join(sorted(label for label in frequencies if frequencies[label] == 1))
    labels = [
        term.replace("...", ellipsis[len(ellipsis) - count :])
        for term, count in zip(terms, counts, strict=True)
    ]
    return labels, result.replace("...", ellipsis)


def _lower_einsum(call: Call) -> Ints:
    """Contract the operands from left to right, as the runtime does."""
    arrays = [
        call.read_operand(index) if call.is_symbolic(index) else call.get_floats(index)
        for index in range(len(call.inputs))
    ]
    terms, result_labels = _parse_equation(call.get_attribute("equation"), [a.ndim for a in arrays])
    operands = []
    sizes: dict[str, int] = {}
    for array, term in zip(arrays, terms, strict=True):
        labels = "".join(dict.fromkeys(term))
        operands.append(_Operand(np.asarray(np.einsum(f"{term}->{labels}", array)), labels))
        for label, size in zip(term, array.shape, strict=True):
            (sizes[label],) = np.broadcast_shapes(sizes.get(label, 1), size)
    if operands[0].is_constant and operands[1].is_constant:  # their product is rounded too
        operands[0] = operands[0]._replace(values=call.builder.add_constants(operands[0].values))
    result = operands[0]
    for index, operand in enumerate(operands[1:], 2):
        needed = result_labels + "".join(later.labels for later in operands[index:])
        result = _contract_pair(call, result, operand, needed, sizes)
    result = _sum_unneeded(call, result, result_labels)
    return result.arrange(list(result_labels), sizes)


def _sum_unneeded(call: Call, operand: _Operand, needed: str) -> _Operand:
    """A constant is not summed, as that would omit the sum's rounding."""
    kept = "".join(label for label in operand.labels if label in needed)
    if operand.is_constant or kept == operand.labels:
        return operand
    summed = "".join(label for label in operand.labels if label not in needed)
    sizes = dict(zip(operand.labels, operand.values.shape, strict=True))
    return _Operand(call.builder.add_weighted_sum(operand.arrange([*kept, summed], sizes), 1), kept)


def _contract_pair(
    call: Call, left: _Operand, right: _Operand, needed: str, sizes: dict[str, int]
) -> _Operand:
    """Add their product as a batch of matrix products. At most one of them is constant."""
    builder = call.builder
    if left.is_constant:
        left, right = right, left
    left = _sum_unneeded(call, left, needed + right.labels)
    right = _sum_unneeded(call, right, needed + left.labels)
    labels = dict.fromkeys(left.labels + right.labels)
    summed = "".join(label for label in labels if label not in needed)
    kept = [label for label in labels if label in needed]
    rows = "".join(label for label in kept if label not in right.labels)
    columns = "".join(label for label in kept if label not in left.labels)
    batch = "".join(label for label in kept if label not in rows + columns)
    shape = tuple(sizes[label] for label in batch + rows + columns)
    builder.reserve(math.prod(shape), math.prod(sizes[label] for label in labels))
    first = left.arrange([batch, rows, summed], sizes)
    second = right.arrange([batch, summed, columns], sizes)
    if not right.is_constant:
        result = add_bilinear_product(call, first, second, 1, 0, shape)
    elif len(second) == 1:
        result = builder.add_matrix_product(second[0].T, first[0, :, :, None], 1, 0, shape)
    else:
        result = builder.add_weighted_sum(first[:, :, None], second.swapaxes(1, 2)[:, None])
    return _Operand(result.reshape(shape), batch + rows + columns)


def _lower_cumulative_sum(call: Call) -> Ints:
    """The runtime adds in sequence, so each block of sums continues from the last sum before it."""
    builder = call.builder
    axis = int(call.get_constant(1).item())
    direction = -1 if call.get_attribute("reverse") else 1
    x = np.moveaxis(call.get_variables(0), axis, -1)[..., ::direction]
    builder.reserve(x.size, 0)
    if call.get_attribute("exclusive"):
        zeros = np.full((*x.shape[:-1], 1), builder.add_constants(0.0))
        x = np.concatenate([zeros, x[..., :-1]], axis=-1)
    blocks = [x[..., :1]]
    for start in range(1, x.shape[-1], _CUMULATIVE_BLOCK_LENGTH):
        new_terms = x[..., start : start + _CUMULATIVE_BLOCK_LENGTH]
        terms = np.concatenate([blocks[-1][..., -1:], new_terms], axis=-1)
        is_summed = np.tri(terms.shape[-1], dtype=bool)[1:]
        blocks.append(builder.add_weighted_sum(np.where(is_summed, terms[..., None, :], ABSENT), 1))
    return np.moveaxis(np.concatenate(blocks, axis=-1)[..., ::direction], -1, axis)


def _lower_triangular_part(call: Call) -> Ints:
    x = call.get_variables(0)
    if call.is_decision(0):
        zero = call.builder.get_truth_constants(False)
    else:
        zero = call.builder.add_constants(0.0)
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    limit = call.get_constant(1, 0).item()
    is_kept = diagonals >= limit if call.get_attribute("upper", 1) else diagonals <= limit
    return np.where(is_kept, x, zero)


RULES: dict[str, Rule] = {
    "Einsum": _lower_einsum,
    "CumSum": _lower_cumulative_sum,
    "Trilu": _lower_triangular_part,
}
