"""A network with its values over the reals and in onnxruntime, which all its queries share.

A row of values holds the inputs and then the outputs at one point.
"""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from fuzzing.graphs import round_to_type
from fuzzing.networks import draw_network
from fuzzing.regions import build_cube, split_regions, stack_vertices
from fuzzing.sampling import choose_item

OPTIMISATION_LEVELS = sorted(onnxruntime.GraphOptimizationLevel.__members__.values(), key=int)
MAX_VALUE = 1e100  # a larger real value is not used, so that its cube is finite
_CONDITION_COUNT = 2  # each costs an enumeration
_GRID = np.linspace(-1, 1, 13)
_POINT_COUNT = 64  # of each source: vertices, uniform samples and lattice points
_DENSE_SAMPLE_COUNT = 4000
_NEIGHBOUR_COUNT = 12  # in each tiny box
_TINY_BOX_COUNT = 4
_POINT_BOX_COUNT = 16


class UnusableNetwork(Exception):
    """An operator lacks the network's type in ONNX or onnxruntime, or no output is finite."""


class SampledBox(NamedTuple):
    """An input box, and values that the network is known to take in it."""

    name: str
    lower: np.ndarray
    upper: np.ndarray
    real_values: np.ndarray
    runtime_values: np.ndarray  # of every optimisation level


class SideCondition(NamedTuple):
    """Pairs (row, limit) for row @ values >= limit, and the vertices of the set where all hold."""

    inequalities: list[tuple[np.ndarray, float]]
    real_values: np.ndarray


def open_session(model_bytes, level):
    """Open a session at optimisation `level`. Other options that affect results are defaults."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    except runtime_errors.NotImplemented as error:
        raise UnusableNetwork(str(error)) from error
    except runtime_errors.InvalidGraph as error:
        if "Type Error" in str(error):
            raise UnusableNetwork(str(error)) from error
        raise


def round_towards(values, dtype, direction):
    """The nearest numbers of `dtype` that are at least `values` (`direction` 1) or at most (-1)."""
    nearest = round_to_type(values, dtype).astype(dtype)
    with np.errstate(over="ignore"):
        adjacent = np.nextafter(nearest, dtype(direction * np.inf))
    is_past = (nearest.astype(float) - values) * direction < 0
    return np.where(is_past, adjacent, nearest).astype(float)


class NetworkOracle:
    def __init__(self, network, rng):
        self.network = network
        self.model = network.graph.build_model()
        self._inputs = network.inputs
        graph = network.graph
        self.input_type = graph.dtypes[0]
        self.output_type = graph.dtypes[-1]
        self.has_labels = not np.issubdtype(self.output_type, np.floating)
        self.input_count = len(self._inputs.lower)
        self.output_count = graph.samples[-1].shape[1]
        model_bytes = self.model.SerializeToString()
        self._sessions = [open_session(model_bytes, level) for level in OPTIMISATION_LEVELS]
        self._regions = self._enumerate_regions()
        self.is_undefined = False  # whether an output is NaN somewhere, over the reals
        if network.is_sampled:
            self.values = self._sample_densely(rng)
            self.magnitudes = np.quantile(np.abs(self.values), 0.9, axis=0)
        else:
            self.values = self._evaluate_regions(self._regions)
            self.magnitudes = np.abs(self.values).max(axis=0)
        self.conditions = [self._draw_condition(rng) for _ in range(_CONDITION_COUNT)]
        inputs = self._draw_inputs(rng)
        real = self._evaluate(inputs)
        runtime = self._run_levels(inputs)
        worst_indices = _rank_by_error(real, runtime)[:_POINT_BOX_COUNT]
        if not worst_indices:
            raise UnusableNetwork("no output is finite at a representable input")
        self.point_boxes = [
            SampledBox("point", inputs[i], inputs[i], real[i : i + 1], runtime[:, i])
            for i in worst_indices
        ]
        centres = inputs[rng.choice(worst_indices, _TINY_BOX_COUNT)]
        self.tiny_boxes = [self._draw_tiny_box(rng, centre) for centre in centres]
        observed = [*runtime, *(box.runtime_values for box in self.tiny_boxes)]
        self.full_box = SampledBox("full", *self._inputs[:2], self.values, np.concatenate(observed))

    def run_default_session(self, inputs):
        """Return the values at `inputs`, at the default (highest) optimisation level."""
        return self._run_session(self._sessions[-1], inputs)

    def _run_session(self, session, inputs):
        feeds = inputs.astype(self.input_type)[:, None]
        names = [self.model.graph.output[0].name]
        outputs = np.concatenate([session.run(names, {"t0": feed})[0] for feed in feeds])
        return np.hstack([inputs, outputs])

    def _run_levels(self, inputs):
        """Return the values at `inputs`, as optimisation levels x points x values."""
        return np.array([self._run_session(session, inputs) for session in self._sessions])

    def _evaluate(self, inputs):
        return np.hstack([inputs, self.network.graph.evaluate(inputs)])

    def _evaluate_points(self, points):
        return self._evaluate(self._inputs.compute_inputs(points))

    def _evaluate_regions(self, regions):
        """Evaluate at the vertices of `regions`, or just inside them if there are jumps."""
        if not self.network.is_discontinuous:
            return self._evaluate_points(stack_vertices(regions))
        inner = [v + 1e-6 * (v.mean(axis=0) - v) for v, _ in regions]
        return self._evaluate_points(np.concatenate(inner))

    def _sample_densely(self, rng):
        """Return the finite values at random points, of which some are on faces of the cube."""
        points = rng.uniform(-1.1, 1.1, (_DENSE_SAMPLE_COUNT, len(self._inputs.sums))).clip(-1, 1)
        values = self._evaluate_points(np.r_[stack_vertices(self._regions), points])
        self.is_undefined = bool(np.isnan(values).any())
        is_finite = (np.abs(values) < MAX_VALUE).all(axis=1)
        if not is_finite.any():
            raise UnusableNetwork("no output is finite")
        return values[is_finite]

    def _compute_kinks(self, step_index, points):
        return self.network.graph.compute_kinks(step_index, self._inputs.compute_inputs(points))

    def _enumerate_regions(self):
        regions = build_cube(len(self._inputs.sums))
        if self.network.is_sampled:
            return regions
        if self.network.is_smooth:
            regions = split_regions(
                regions, lambda p: np.hstack([p - grid_value for grid_value in _GRID])
            )
        for index, step in enumerate(self.network.graph.steps):
            if step.kinks:
                regions = split_regions(regions, partial(self._compute_kinks, index))
        return regions

    def _round_into_box(self, inputs):
        lower = round_towards(self._inputs.lower, self.input_type, 1)
        upper = round_towards(self._inputs.upper, self.input_type, -1)
        return round_to_type(inputs, self.input_type).clip(lower, upper)

    def _draw_inputs(self, rng):
        """Return corners, critical points, the real extrema, other vertices, and samples."""
        dimension = len(self._inputs.sums)
        outputs = self.values[:, self.input_count :]
        vertices = rng.permutation(np.unique(stack_vertices(self._regions).round(12), axis=0))
        points = [
            stack_vertices(build_cube(dimension)),
            self.network.critical_points,
            vertices[:_POINT_COUNT],
        ]
        extremes = self.values[np.r_[outputs.argmin(axis=0), outputs.argmax(axis=0)]]
        uniform = rng.uniform(*self._inputs[:2], (_POINT_COUNT, self.input_count))
        lattice = rng.integers(-4, 5, (_POINT_COUNT // 4, dimension)) / 4
        spread = rng.uniform(-1, 1, (_POINT_COUNT // 2, dimension))
        inputs = self._inputs.compute_inputs(np.concatenate([*points, lattice, spread]))
        inputs = np.concatenate([inputs, extremes[:, : self.input_count], uniform])
        return np.unique(self._round_into_box(inputs), axis=0)

    def _draw_tiny_box(self, rng, centre):
        relative_radius = float(np.finfo(self.input_type).eps) * choose_item(rng, (1, 4, 32))
        radius = (self._inputs.upper - self._inputs.lower) * relative_radius
        offsets = rng.uniform(-2, 2, (_NEIGHBOUR_COUNT, len(centre))).clip(-1, 1)
        inputs = self._round_into_box(np.r_[[centre], centre + radius * offsets])
        runtime = np.concatenate(self._run_levels(inputs))
        real = self._evaluate(inputs)
        real = real[(np.abs(real) < MAX_VALUE).all(axis=1)]
        return SampledBox("tiny", inputs.min(axis=0), inputs.max(axis=0), real, runtime)

    def draw_input_row(self, rng):
        sums = self._inputs.sums
        row = choose_item(rng, sums) * choose_item(rng, (-1, 1))
        if np.count_nonzero(row) == 1 and rng.random() < 0.6:
            row = np.sign(row)  # a limit on one input, which gives the disjunct a separate box
        else:
            row = rng.choice([-1, -0.5, 1, 2], len(sums)) @ sums
        return np.concatenate([row, np.zeros(self.output_count)])

    def draw_single_output_row(self, rng):
        row = np.zeros(self.input_count + self.output_count)
        row[self.input_count + rng.integers(self.output_count)] = choose_item(rng, (-1, 1))
        return row

    def draw_output_row(self, rng):
        row = np.zeros(self.input_count + self.output_count)
        chosen = (
            self.input_count + rng.permutation(self.output_count)[: choose_item(rng, (1, 1, 2, 3))]
        )
        if self.network.kind == "closing" and rng.random() < 0.6:  # one class, or a difference
            row[chosen[:2]] = rng.permutation([-1, 1])[: len(chosen)]
            return row
        row[chosen] = [choose_item(rng, (-1, -1, 1, 1, 0.375, -3)) for _ in chosen]
        reads_inputs = rng.random() < 0.1 and not self.has_labels
        return row + self.draw_input_row(rng) if reads_inputs else row

    def _draw_condition(self, rng):
        inequalities = []
        regions = self._regions
        values = self.values
        if self.network.is_discontinuous:  # a vertex on the condition's plane may be on either side
            return SideCondition(inequalities, values)
        for _ in range(choose_item(rng, (1, 1, 2))):
            on_inputs = rng.random() < 0.6 or self.network.is_smooth
            row = self.draw_input_row(rng) if on_inputs else self.draw_output_row(rng)
            if np.ptp(values @ row) <= 1e-3 * (np.abs(values) @ np.abs(row)).max():
                break
            limit = (values @ row).min() + rng.uniform(0.1, 0.7) * np.ptp(values @ row)
            if self.network.is_sampled:
                return SideCondition([(row, limit)], values[values @ row > limit + 1e-12])
            regions = split_regions(regions, partial(self._compute_margins, row, limit))
            values = self._evaluate_regions(regions)
            margins = (values @ row - limit) / np.ptp(values @ row)
            inequalities.append((row, limit))
            on_plane = values[np.abs(margins) < 1e-11]  # none, if it passes between two pieces
            if on_inputs and rng.random() < 0.1 and len(on_plane):
                return SideCondition([*inequalities, (-row, -limit)], on_plane)
            starts = np.cumsum([0] + [len(region.vertices) for region in regions[:-1]])
            is_kept = np.add.reduceat(margins, starts) > 0
            regions = [region for region, kept in zip(regions, is_kept, strict=True) if kept]
            values = self._evaluate_regions(regions)
        return SideCondition(inequalities, values)

    def _compute_margins(self, row, limit, points):
        return self._evaluate_points(points) @ row[:, None] - limit


def draw_oracle(rng, kind=None):
    """Draw networks of `kind` until one is usable."""
    while True:
        with suppress(UnusableNetwork):
            return NetworkOracle(draw_network(rng, kind), rng)


def _rank_by_error(real, runtime):
    """Indices of points, alternately by the largest absolute and relative error of an output.

    Points whose real values are not finite are omitted.
    """
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(runtime - real), nan=np.inf, posinf=np.inf).max(axis=0)
        scales = np.abs(real).max(axis=0) + 1e-300, np.abs(real) + 1e-300
        orders = [np.argsort(-(errors / scale).max(axis=1), kind="stable") for scale in scales]
    ranked = np.column_stack(orders).ravel()
    return list(dict.fromkeys(ranked[(np.abs(real[ranked]) < MAX_VALUE).all(axis=1)].tolist()))
