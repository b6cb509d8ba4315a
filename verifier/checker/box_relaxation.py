"""Linear bounds on an unrelaxed network, for many input boxes at once.

On each box, a variable has an interval, and an affine form in the split inputs with an error. Each
nonlinear variable is enclosed by two lines, or a product by two planes, on the resulting bounds.
Arrays have a row for each variable and a column for each box.

No sum has more terms than there are variables, so `allowance` times the terms' magnitudes covers
its float64 rounding. A box is invalid if a value may overflow or leave its function's domain.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from verifier.arrays import Floats, Ints, Mask, Sparse
from verifier.checker.curves import bound_deviation, get_curve
from verifier.checker.system import MAX_MAGNITUDE, UNDERFLOW_ERROR, UNIT, System
from verifier.network.enclosure import Enclosure
from verifier.network.nonlinear_operators import LINEAR, PRODUCT, RELU, SQRT

_MIN_ERROR_SHARE = 0.1  # of a variable's radius, from which back-substitution bounds it again
_MAX_ARRAY_SIZE = 1_000_000  # of the multipliers of one back-substitution
_BISECTION_COUNT = 20  # for the extremum of a curve


class Layer(NamedTuple):
    rows: slice
    kind: int
    operands: Ints  # the variable in each column of `weights`
    weights: Sparse
    absolute_weights: Sparse
    transposed_weights: Sparse
    factors: Ints  # of a product: 2 x rows


class LayeredModel:
    """The equations and the error model. The last layer is the atoms."""

    def __init__(self, system: System, starts: Ints, enclosure: Enclosure | None) -> None:
        """`starts` are those of the model's layers. Without `enclosure`, the model is exact."""
        self.system = system
        self.allowance = 2 * UNIT * (system.size + 16)
        limits = [*starts[1:].tolist(), system.size]
        weights = system.weights
        self.layers = [
            _build_layer(system, weights, start, stop)
            for start, stop in pairwise(limits)
            if start < stop
        ]
        errors = np.zeros((5, system.size, 1))
        errors[4] = MAX_MAGNITUDE
        if enclosure:
            errors[:, : starts[-1], 0] = (
                enclosure.base,
                enclosure.rate,
                enclosure.operand_rate,
                enclosure.activation_error,
                enclosure.max_bound,
            )
        self.base, self.rate, self.operand_rate, self.activation_error, max_bound = errors
        self.max_bound = np.minimum(max_bound, MAX_MAGNITUDE)
        self.is_relaxed = system.kind != LINEAR  # whether a relaxation depends on its bounds
        for layer in self.layers:
            self.is_relaxed[layer.factors] = True


def _build_layer(system: System, weights: Sparse, start: int, stop: int) -> Layer:
    block = weights[start:stop]
    kind = int(system.kind[start])
    ends = np.array([block.indptr[:-1], block.indptr[1:] - 1])
    factors = block.indices[ends] if kind == PRODUCT else np.empty((2, 0), int)
    operands = np.unique(block.indices)
    block = block[:, operands]
    return Layer(slice(start, stop), kind, operands, block, abs(block), block.T.tocsr(), factors)


class BoxRelaxation:
    def __init__(self, model: LayeredModel, inputs: Ints, boxes: Floats) -> None:
        """`boxes` is boxes x (lower, upper) x `inputs`. Other inputs keep the system's bounds."""
        system = model.system
        shape = system.size, len(boxes)
        self._model = model
        self._inputs = inputs
        self.is_valid = np.ones(len(boxes), bool)
        self.lower, self.upper = np.empty((2, *shape))  # of the values
        # v = forms[:, 0] + forms[:, 1:] @ t +- errors, for some t in [-1, 1] for each input.
        self._forms = np.zeros((system.size, 1 + len(inputs), len(boxes)))
        self._errors = np.empty(shape)
        self._magnitudes = np.empty(shape)  # of the values, and of their forms' terms
        self._slack = np.empty(shape)  # a row's error, and the rounding of a bound that uses it
        # The lower and the upper line. A product has its factors' coefficients as the slopes.
        self._slopes, self._offsets = np.empty((2, 2, *shape))
        self._bound_inputs(boxes)
        for index, layer in enumerate(model.layers):
            if layer.kind == PRODUCT:
                self._bound_products(layer)
            else:
                self._bound_sums(layer)
                self._tighten_bounds(index)
            self._check_range(layer.rows, model.max_bound[layer.rows])
            if layer.kind not in (LINEAR, PRODUCT):
                self._apply_activation(layer)
            self._finish_values(layer.rows)

    def bound_atom_sums(self, weights: Floats, boxes: Ints) -> Floats:
        """Return a linear lower bound on weights[:, k] @ atoms, in box boxes[k], for each k.

        Row k of the result is its constant and then its coefficients. It may be NaN.
        """
        atoms = self._model.layers[-1]
        reads_neurons = atoms.absolute_weights @ (atoms.operands >= self._model.system.input_count)
        is_known = self.is_valid[boxes] | ~weights[reads_neurons > 0].any(axis=0)
        forms = self._substitute_in_batches(len(self._model.layers) - 1, weights, boxes)
        return np.where(is_known[:, None], forms, np.nan)

    def _bound_inputs(self, boxes: Floats) -> None:
        system = self._model.system
        rows = slice(system.input_count)
        self.lower[rows] = system.lower[rows, None]
        self.upper[rows] = system.upper[rows, None]
        self.lower[self._inputs], self.upper[self._inputs] = boxes.transpose(1, 2, 0)
        self._forms[rows, 0], radii = self._compute_midpoints(rows)
        self._forms[self._inputs, 1 + np.arange(len(self._inputs))] = radii[self._inputs]
        self._errors[rows] = radii
        self._errors[self._inputs] = 0
        self._check_range(rows, self._model.max_bound[rows])
        self._finish_values(rows)

    def _compute_midpoints(self, rows: Ints | slice) -> tuple[Floats, Floats]:
        """Also return radii, which cover the rounding of both."""
        lower, upper = self.lower[rows], self.upper[rows]
        padding = 2 * UNIT * np.maximum(-lower, upper) + UNDERFLOW_ERROR
        return (lower + upper) / 2, (upper - lower) / 2 + padding

    def _compute_spread(self, rows: Ints | slice) -> Floats:
        return np.asarray(np.abs(self._forms[rows, 1:]).sum(axis=1))

    def _check_range(self, rows: slice, limit: Floats | float) -> None:
        is_inside = (np.abs(self.lower[rows]) < limit) & (np.abs(self.upper[rows]) < limit)
        self.is_valid &= is_inside.all(axis=0)

    def _intersect_with_forms(self, rows: slice, lower: Floats, upper: Floats) -> None:
        radii = self._compute_spread(rows) + self._errors[rows]
        self.lower[rows] = np.fmax(self._forms[rows, 0] - radii, lower)
        self.upper[rows] = np.fmin(self._forms[rows, 0] + radii, upper)

    def _bound_sums(self, layer: Layer) -> None:
        """Write the forms and the bounds of the layer's z."""
        model, rows, operands = self._model, layer.rows, layer.operands
        bias = model.system.bias[rows, None]
        magnitudes = np.maximum(-self.lower[operands], self.upper[operands])
        runtime_error = model.base[rows] + model.rate[rows] * (layer.absolute_weights @ magnitudes)
        if model.operand_rate[rows].any():
            entries = np.r_[magnitudes[layer.weights.indices], np.zeros((1, len(self.is_valid)))]
            max_operands = np.maximum.reduceat(entries, layer.weights.indptr[:-1])
            max_operands[np.diff(layer.weights.indptr) == 0] = 0
            runtime_error += model.operand_rate[rows] * max_operands
        total = np.abs(bias) + layer.absolute_weights @ self._magnitudes[operands] + runtime_error
        slack = self._slack[rows] = runtime_error + model.allowance * total + UNDERFLOW_ERROR
        operand_forms = self._forms[operands].reshape(len(operands), self._forms[0].size)
        self._forms[rows] = (layer.weights @ operand_forms).reshape(self._forms[rows].shape)
        self._forms[rows, 0] += bias
        self._errors[rows] = layer.absolute_weights @ self._errors[operands] + slack
        midpoints, radii = self._compute_midpoints(operands)
        midpoints = layer.weights @ midpoints + bias
        radii = layer.absolute_weights @ radii + slack
        self._intersect_with_forms(rows, midpoints - radii, midpoints + radii)
        self._keep_copied_limits(layer, runtime_error == 0)
        if layer.kind == SQRT:  # an exact sum of non-negative terms stays in its domain
            has_negative_weight = (layer.weights < 0).sum(axis=1)[:, None] > 0
            has_negative_operand = (layer.weights != 0) @ ~(self.lower[operands] >= 0)
            is_signed = has_negative_weight | has_negative_operand | (bias < 0)
            is_non_negative = ~is_signed & (runtime_error == 0)
            np.maximum(self.lower[rows], 0, out=self.lower[rows], where=is_non_negative)

    def _keep_copied_limits(self, layer: Layer, is_exact: Mask) -> None:
        """An exact copy has the bounds of its operand, which may end where a domain does."""
        weights = layer.weights
        bias = self._model.system.bias[layer.rows]
        copies = np.flatnonzero((np.diff(weights.indptr) == 1) & (bias == 0))
        copies = copies[weights.data[weights.indptr[copies]] == 1]
        sources = layer.operands[weights.indices[weights.indptr[copies]]]
        for limits, intersect in ((self.lower, np.maximum), (self.upper, np.minimum)):
            old = limits[layer.rows.start + copies]
            new = np.where(is_exact[copies], intersect(old, limits[sources]), old)
            limits[layer.rows.start + copies] = new

    def _tighten_bounds(self, layer_index: int) -> None:
        layer = self._model.layers[layer_index]
        is_relaxed = self._model.is_relaxed[layer.rows, None]
        if not is_relaxed.any():
            return
        lower, upper = self.lower[layer.rows], self.upper[layer.rows]
        inherited_errors = self._errors[layer.rows] - 2 * self._slack[layer.rows]
        is_loose = is_relaxed & self.is_valid
        is_loose &= inherited_errors > _MIN_ERROR_SHARE * (upper - lower) / 2
        if layer.kind == RELU:
            is_loose &= (lower < 0) & (upper > 0)
        all_rows, all_boxes = np.nonzero(is_loose)
        batch_size = _MAX_ARRAY_SIZE // layer.rows.stop + 1
        for start in range(0, len(all_rows), batch_size):
            rows, boxes = (array[start : start + batch_size] for array in (all_rows, all_boxes))
            weights = np.zeros((len(lower), len(rows)))
            weights[rows, np.arange(len(rows))] = 1
            limits = np.array([self.lower[self._inputs], self.upper[self._inputs]])
            regions = limits[:, :, boxes].transpose(2, 0, 1)
            for bounds, sign in ((lower, 1), (upper, -1)):
                forms = self._back_substitute(layer_index, sign * weights, boxes)
                minima = minimise_forms(forms, regions)
                bounds[rows, boxes] = sign * np.fmax(sign * bounds[rows, boxes], minima)

    def _bound_products(self, layer: Layer) -> None:
        """With factors X and Y scaled to [-1, 1], -(X - Y)^2 / 4 <= X Y <= (X + Y)^2 / 4."""
        rows, (x, y) = layer.rows, layer.factors
        allowance = self._model.allowance
        midpoints, radii = self._compute_midpoints(layer.factors)
        scaled = self._forms[layer.factors]
        scaled[:, :, 0] -= midpoints
        scaled /= radii[:, :, None]
        errors = self._errors[layer.factors] + allowance * self._magnitudes[layer.factors]
        error = (errors / radii).sum(axis=0)
        max_difference = np.fmin(np.abs(scaled[0] - scaled[1]).sum(axis=1) + error, 2)
        max_sum = np.fmin(np.abs(scaled[0] + scaled[1]).sum(axis=1) + error, 2)
        padding = 4 * allowance * self._magnitudes[x] * self._magnitudes[y] + UNDERFLOW_ERROR
        area = radii.prod(axis=0) / 4
        low = -midpoints.prod(axis=0) - area * max_difference**2 - padding
        high = -midpoints.prod(axis=0) + area * max_sum**2 + padding
        self._slopes[:, rows] = midpoints[::-1]
        self._offsets[:, rows] = low, high
        self._forms[rows] = (self._forms[layer.factors] * midpoints[::-1, :, None]).sum(axis=0)
        self._forms[rows, 0] += (low + high) / 2
        errors = self._errors[layer.factors] * np.abs(midpoints[::-1])
        self._errors[rows] = errors.sum(axis=0) + (high - low) / 2
        limits = self.lower, self.upper
        corners = np.array([first[x] * second[y] for first in limits for second in limits])
        low, high = corners.min(axis=0) - padding, corners.max(axis=0) + padding
        self._intersect_with_forms(rows, low, high)

    def _apply_activation(self, layer: Layer) -> None:
        """Relax the layer's function, and replace the forms and the bounds of z by those of v."""
        rows = layer.rows
        if layer.kind == RELU:
            height = np.maximum(self.upper[rows], 0)
            depth = np.maximum(-self.lower[rows], 0)
            chord = np.where(height > 0, height / (height + depth), 0)
            self._slopes[:, rows] = height > depth * (1 + 2.0**-20), chord
            offsets = np.array([np.zeros_like(chord), chord * depth])
            self.lower[rows] = np.maximum(self.lower[rows], 0)
            self.upper[rows] = height
        else:
            offsets = self._relax_curves(rows)
        slopes = self._slopes[1, rows]
        magnitudes = np.abs(self._forms[rows]).sum(axis=1) + self._errors[rows]
        magnitudes = np.abs(slopes) * magnitudes + np.abs(offsets).sum(axis=0)
        padding = self._model.allowance * magnitudes + UNDERFLOW_ERROR
        self._offsets[:, rows] = offsets[0] - padding, offsets[1] + padding
        self._forms[rows] *= slopes[:, None]
        self._forms[rows, 0] += offsets.mean(axis=0)
        self._errors[rows] *= np.abs(slopes)
        self._errors[rows] += (offsets[1] - offsets[0]) / 2 + padding

    def _relax_curves(self, rows: slice) -> Floats:
        """Write the slope of a band along each chord, and the values' bounds. Return the band."""
        curve = get_curve(self._model.system, rows.start, rows.stop)
        shape = self.lower[rows].shape
        lower = np.where(self.is_valid, self.lower[rows], 1).ravel()
        upper = np.where(self.is_valid, self.upper[rows], 1).ravel()
        chord = (curve.evaluate(upper) - curve.evaluate(lower)) / (upper - lower)
        chord = np.where(upper - lower > 1e-9 * np.abs(upper), chord, curve.differentiate(upper))
        if curve.evaluate is np.floor:
            chord = np.where(upper - lower > 1, 1.0, 0.0)
        band = np.array(bound_deviation(curve, lower, upper, chord, _BISECTION_COUNT))
        low, high = bound_deviation(curve, lower, upper, np.zeros(len(lower)), _BISECTION_COUNT)
        limits = np.array([np.maximum(low, curve.minimum), np.minimum(high, curve.maximum)])
        has_slope = band[1] - band[0] < limits[1] - limits[0]
        self._slopes[:, rows] = np.where(has_slope, chord, 0).reshape(shape)
        band = np.where(has_slope, band, limits).reshape(2, *shape)
        limits = limits.reshape(2, *shape)
        error = self._model.activation_error[rows]
        padding = np.where(error > 0, error + 2 * UNIT * (error + np.abs(limits).sum(axis=0)), 0)
        self.lower[rows] = limits[0] - padding
        self.upper[rows] = limits[1] + padding
        self._check_range(rows, MAX_MAGNITUDE)
        return np.array([band[0] - error, band[1] + error])

    def _finish_values(self, rows: slice) -> None:
        """Replace a form by the interval where that is far better, and write the magnitudes."""
        midpoints, radii = self._compute_midpoints(rows)
        is_worse = ~(self._errors[rows] <= 2 * radii)
        if is_worse.any():
            np.copyto(self._forms[rows], 0, where=is_worse[:, None])
            np.copyto(self._forms[rows, 0], midpoints, where=is_worse)
            np.copyto(self._errors[rows], radii, where=is_worse)
        form_magnitudes = np.abs(self._forms[rows]).sum(axis=1) + self._errors[rows]
        self._magnitudes[rows] = np.maximum(form_magnitudes, np.abs(midpoints) + radii)

    def _substitute_in_batches(self, layer_index: int, weights: Floats, boxes: Ints) -> Floats:
        size = _MAX_ARRAY_SIZE // self._model.system.size + 1
        batches = [slice(start, start + size) for start in range(0, len(boxes) or 1, size)]
        forms = [self._back_substitute(layer_index, weights[:, k], boxes[k]) for k in batches]
        return np.concatenate(forms)

    def _back_substitute(self, layer_index: int, weights: Floats, boxes: Ints) -> Floats:
        """Bound weights[:, k] @ z of a layer in box boxes[k], as `bound_atom_sums` does."""
        layers = self._model.layers
        multipliers = np.zeros((layers[layer_index].rows.start, len(boxes)))
        is_used = np.zeros(len(multipliers), bool)
        constants = self._substitute_rows(layers[layer_index], weights, boxes, multipliers)
        is_used[layers[layer_index].operands] = True
        for layer in reversed(layers[:layer_index]):
            if not is_used[layer.rows].any():
                continue
            is_used[layer.operands] = True
            weights = multipliers[layer.rows]
            if layer.kind != LINEAR:
                offsets = self._offsets[:, layer.rows].take(boxes, axis=2)
                slopes = self._slopes[:, layer.rows].take(boxes, axis=2)
                constants += _sum_terms(weights, np.where(weights > 0, *offsets))
                if layer.kind == PRODUCT:
                    for factors, coefficients in zip(layer.factors, slopes, strict=True):
                        _add_to_rows(multipliers, factors, _multiply(weights, coefficients))
                    continue
                weights = _multiply(weights, np.where(weights > 0, *slopes))
            constants += self._substitute_rows(layer, weights, boxes, multipliers)
        others = np.setdiff1d(np.arange(self._model.system.input_count), self._inputs)
        limits = self.lower[others, :1], self.upper[others, :1]
        terms = multipliers[others] * np.where(multipliers[others] > 0, *limits)
        constants += terms.sum(axis=0) - self._model.allowance * np.abs(terms).sum(axis=0)
        return np.asarray(np.c_[constants - UNDERFLOW_ERROR, multipliers[self._inputs].T])

    def _substitute_rows(
        self, layer: Layer, weights: Floats, boxes: Ints, multipliers: Floats
    ) -> Floats:
        """Add the terms of weights @ z to `multipliers`, and return the constants."""
        multipliers[layer.operands] += layer.transposed_weights @ weights
        slack = _sum_terms(np.abs(weights), self._slack[layer.rows].take(boxes, axis=1))
        return np.asarray(self._model.system.bias[layer.rows] @ weights - slack)


def _multiply(weights: Floats, values: Floats) -> Floats:
    """A weight of 0 gives 0, even for a NaN of an invalid box."""
    return np.asarray(np.multiply(weights, values, out=np.zeros_like(weights), where=weights != 0))


def _sum_terms(weights: Floats, values: Floats) -> Floats:
    sums = np.einsum("ij,ij->j", weights, values)
    return np.asarray(_multiply(weights, values).sum(axis=0) if np.isnan(sums).any() else sums)


def _add_to_rows(array: Floats, rows: Ints, terms: Floats) -> None:
    if len(np.unique(rows)) == len(rows):
        array[rows] += terms
    else:
        np.add.at(array, rows, terms)


def minimise_forms(forms: Floats, regions: Floats) -> Floats:
    """Return a lower bound on each of `forms` in its region, with an allowance for rounding."""
    terms = forms[:, None, 1:] * regions
    magnitudes = np.abs(forms[:, 0]) + np.abs(terms).sum(axis=(1, 2))
    allowance = 2 * (forms.shape[1] + 8) * UNIT * magnitudes + UNDERFLOW_ERROR
    return np.asarray(forms[:, 0] + terms.min(axis=1).sum(axis=1) - allowance)
