"""Propagates a threshold on one variable backward through a network's final activations.

relu(z) > 0 becomes z > 0, and a clipped output beyond its limit becomes false. That decides the
most common ties exactly, and removes regions where the objective has no gradient.
"""

from fractions import Fraction

import numpy as np

from verifier.network.float_types import CAST, EXACT, FLOAT_TYPES, MATRIX_PRODUCT
from verifier.network.graph import LINEAR, RELU, Network
from verifier.numerics.property_errors import (
    MAX_THRESHOLD_OFFSET_RATIO,
    MIN_FOLDED_SCALE,
    THRESHOLD_ROUNDINGS,
)
from verifier.numerics.rounding import HALF
from verifier.spec.formula import AnyOf, Atom, Formula

_MAX_THRESHOLD = 1e30


def propagate_threshold_backward(atom: Atom, network: Network) -> Formula:
    """Return a condition that `atom` implies, on the input of the earliest reachable ReLU."""
    if len(atom.columns) != 1 or not _may_propagate_backward(atom.columns[0], network):
        return atom
    # The condition is sign * v <= sign * limit, or < if strict, to within `slack`.
    (variable,) = atom.columns
    sign = 1 if atom.coefficients[0] > 0 else -1
    limit = -Fraction(atom.constant) / Fraction(atom.coefficients[0])
    slack = Fraction(0)
    result = atom
    while variable >= network.input_count and abs(limit) + slack < _MAX_THRESHOLD:
        kind = network.kind[variable]
        if kind == RELU:  # the runtime's sigmoid and tanh can exceed their ranges
            truth_value = _decide_relu_condition(sign, limit + sign * slack, atom.strict)
            if truth_value is not None:
                return result if truth_value else AnyOf(())
        if (
            kind not in (LINEAR, RELU)
            or (operand := _find_single_operand(variable, network)) is None
        ):
            break
        row = variable
        variable, weight, offset = operand
        if abs(offset) > MAX_THRESHOLD_OFFSET_RATIO * max(1.0, abs(float(limit))):
            break
        if not _is_exact(row, network):
            roundoff = network.rounding["roundoff"][row]
            if _has_additional_error(row, variable, weight, network):
                break
            # One rounding cannot carry a value strictly past a limit that the type holds.
            is_monotone = atom.strict and not slack and _is_representable(limit, roundoff)
            is_folded = network.kind[variable] == LINEAR and not _is_exact(variable, network)
            operation_count = [network.bias[row] != 0, abs(weight) != 1].count(True)
            max_operation_count = 0 if is_folded and (limit or offset) else 1
            if operation_count > max_operation_count:
                is_monotone = False
            if not is_monotone:
                slack += Fraction(THRESHOLD_ROUNDINGS * roundoff) * (
                    abs(limit) + abs(offset) + slack
                )
                slack += Fraction(THRESHOLD_ROUNDINGS * FLOAT_TYPES[roundoff].underflow)
        limit = (limit - offset) / weight
        slack /= abs(weight)
        sign = sign if weight > 0 else -sign
        if kind == RELU and abs(limit) + slack < _MAX_THRESHOLD:
            result = Atom((variable,), (float(sign),), -sign * limit - slack, atom.strict)
    return result


def _may_propagate_backward(variable: int, network: Network) -> bool:
    term_count = network.weights.indptr[variable + 1] - network.weights.indptr[variable]
    return bool(network.kind[variable] != LINEAR or 0 < term_count <= 2)


def _is_exact(row: int, network: Network) -> bool:
    roundoff, model, *declared = network.rounding[row].item()
    entries = network.weights.data[network.weights.indptr[row] : network.weights.indptr[row + 1]]
    is_copy = len(entries) == 1 and abs(entries[0]) == 1 and network.bias[row] == 0
    is_exact_copy = is_copy and model != CAST and roundoff < HALF and not any(declared)
    return model == EXACT or not len(entries) or is_exact_copy


def _has_additional_error(row: int, source: int, weight: Fraction, network: Network) -> bool:
    """Return whether the error of `row` may exceed THRESHOLD_ROUNDINGS relative roundings."""
    roundoff, _, *declared = network.rounding[row].item()
    may_be_folded = network.kind[source] == LINEAR and not _is_exact(source, network)
    is_small = abs(weight) < MIN_FOLDED_SCALE or roundoff == HALF
    is_product = network.rounding["model"][source] == MATRIX_PRODUCT
    has_constant_terms = network.weights.indptr[row + 1] - network.weights.indptr[row] > 1
    return any(declared) or has_constant_terms or (may_be_folded and is_product and is_small)


def _is_representable(limit: Fraction, roundoff: float) -> bool:
    float_type = FLOAT_TYPES[roundoff]
    nearest = np.dtype(float_type.name).type(min(abs(limit), float_type.max_finite))
    return abs(limit) == float(nearest)


def _decide_relu_condition(sign: int, limit: Fraction, strict: bool) -> bool | None:
    """Return True if the condition holds for every value of a ReLU, False for none, else None."""
    if sign > 0:
        return False if limit < 0 or (strict and limit == 0) else None
    return True if limit < 0 or (not strict and limit == 0) else None


def _find_single_operand(variable: int, network: Network) -> tuple[int, Fraction, Fraction] | None:
    """Return (source, weight, offset) if z = weight * v[source] + offset, and otherwise None."""
    indptr, indices, data = network.weights.indptr, network.weights.indices, network.weights.data
    offset = Fraction(network.bias[variable])
    sources: list[tuple[int, Fraction]] = []
    for entry in range(indptr[variable], indptr[variable + 1]):
        j = int(indices[entry])
        weight = Fraction(data[entry])
        if j >= network.input_count and indptr[j] == indptr[j + 1] and network.kind[j] == LINEAR:
            offset += weight * Fraction(network.bias[j])
        elif sources or not weight:
            return None
        else:
            sources.append((j, weight))
    return (*sources[0], offset) if sources else None
