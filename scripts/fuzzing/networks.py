"""Random networks that are small enough to enumerate.

A network depends on its inputs only through at most four sums over disjoint groups of them.
The oracle enumerates in that low-dimensional space, which the verifier does not know.
"""

from typing import NamedTuple

import numpy as np

from fuzzing.blocks import BLOCKS
from fuzzing.graphs import ReferenceGraph, round_to_type
from fuzzing.nonlinear_blocks import NONLINEAR_BLOCKS, add_nonlinear_block
from fuzzing.sampling import choose_item

_SHAPES = ("dense", "dense", "mixed", "residual", "conv")
_BLOCK_SHAPES = ("direct", "direct", "shallow")  # what precedes a block of blocks.py
_MOSTLY_FLOAT32 = (np.float32, np.float32, np.float16)
_ALL_TYPES = (np.float32, np.float32, np.float16, np.float64)


class NetworkKind(NamedTuple):
    share: float  # relative to the other kinds'
    input_types: tuple[type, ...] = (np.float32,)


KINDS = {
    "plain": NetworkKind(0.07),
    "integer": NetworkKind(0.08, _MOSTLY_FLOAT32),
    "scaled": NetworkKind(0.05),
    "uneven": NetworkKind(0.05),
    "spike": NetworkKind(0.05),
    "cancelling": NetworkKind(0.04),
    "smooth": NetworkKind(0.02),
    "float16": NetworkKind(0.06, (np.float16,)),
    "float64": NetworkKind(0.04, (np.float64,)),
    "folded": NetworkKind(0.11, (np.float16, np.float16, np.float16, np.float32, np.float64)),
    "casts": NetworkKind(0.08, (np.float16, np.float32, np.float32, np.float64)),
    "quantised": NetworkKind(0.09, _MOSTLY_FLOAT32),
    "gated": NetworkKind(0.08, _MOSTLY_FLOAT32),
    "offset": NetworkKind(0.07, _MOSTLY_FLOAT32),
    "ties": NetworkKind(0.05, _MOSTLY_FLOAT32),
    "closing": NetworkKind(0.06, _ALL_TYPES),
    "polynomial": NetworkKind(0.04, _ALL_TYPES),  # only the properties are nonlinear
    "activation": NetworkKind(0.1, _ALL_TYPES),
    "product": NetworkKind(0.06, _ALL_TYPES),
    "singular": NetworkKind(0.07, _ALL_TYPES),
    "softmax": NetworkKind(0.04, _ALL_TYPES),
    "normalised": NetworkKind(0.07, _ALL_TYPES),
    "attention": NetworkKind(0.02, _ALL_TYPES),
    "recurrent": NetworkKind(0.02, _MOSTLY_FLOAT32),
    "resize": NetworkKind(0.015, _MOSTLY_FLOAT32),
}
NONLINEAR = "nonlinear"  # in place of a kind, it selects any of NONLINEAR_KINDS
NONLINEAR_KINDS = "smooth", "closing", "polynomial", *NONLINEAR_BLOCKS
_SAMPLE_COUNT = 32
_LARGE_SHARE = 0.01


class InputSpace(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    sums: np.ndarray  # sums x inputs: 0, or a signed power of two, so that products are exact

    def compute_inputs(self, points):
        """Map `points` (count x sums) in [-1, 1] affinely to inputs that span the sums' ranges."""
        share = (1 + points @ np.sign(self.sums)) / 2
        return (self.lower + share * (self.upper - self.lower)).clip(self.lower, self.upper)


class RandomNetwork(NamedTuple):
    kind: str
    description: str
    inputs: InputSpace
    graph: ReferenceGraph
    critical_points: (
        np.ndarray
    )  # points of the cube at which the rounding error is likely to be large

    @property
    def is_smooth(self):
        """Whether it lacks linear regions, so that its extremes are only sampled."""
        return self.kind in ("smooth", "closing") or self.is_sampled

    @property
    def is_sampled(self):
        """Whether it is judged by a dense sample, with no enumeration of regions."""
        return self.kind == "polynomial" or self.kind in NONLINEAR_BLOCKS

    @property
    def ends_in_block(self):
        return self.kind in BLOCKS or self.kind in NONLINEAR_BLOCKS

    @property
    def is_discontinuous(self):
        return self.kind in ("gated", "closing")


def draw_network(rng, kind=None):
    """Draw a network of `kind`, which may also be NONLINEAR, or None for any."""
    names = NONLINEAR_KINDS if kind == NONLINEAR else [*KINDS]
    shares = np.array([KINDS[name].share for name in names])
    drawn = str(rng.choice(names, p=shares / shares.sum()))
    kind = kind if kind in KINDS else drawn
    dtype = choose_item(rng, KINDS[kind].input_types)
    shapes = (
        _BLOCK_SHAPES if kind in BLOCKS or kind in (*NONLINEAR_BLOCKS, "polynomial") else _SHAPES
    )
    shape = choose_item(
        rng, shapes[:-1] if kind == "float64" else shapes
    )  # Conv has no float64 kernel
    inputs = _draw_input_space(rng, shape, kind)
    generator = _NetworkGenerator(rng, inputs, kind, dtype)
    body = getattr(generator, f"add_{shape}_body")()
    if kind in BLOCKS:
        BLOCKS[kind](generator.graph, rng, body)
    elif kind in NONLINEAR_BLOCKS:
        with np.errstate(all="ignore"):
            add_nonlinear_block(generator.graph, rng, body, kind)
    else:
        generator.add_output_layers(body)
    free_count = np.count_nonzero(inputs.sums)
    description = (
        f"{shape}, {kind}, {dtype.__name__}, {free_count} of {len(inputs.lower)} inputs free"
    )
    return RandomNetwork(kind, description, inputs, generator.graph, generator.critical_points)


def _draw_input_space(rng, shape, kind):
    dimension = choose_item(rng, (2, 2, 3) if shape == "conv" else (1, 2, 2, 2, 3, 3, 3, 4))
    dimension = min(dimension, 2) if kind in NONLINEAR_KINDS else dimension
    free_count = (
        int(rng.integers(17, 22))
        if rng.random() < 0.55
        else dimension + choose_item(rng, (0, 0, 0, 1))
    )
    count = 25 if shape == "conv" else free_count + choose_item(rng, (0, 0, 2))
    if shape == "direct":
        free_count = count = dimension
    chosen = rng.permutation(count)[:free_count]
    radius = np.zeros(count)
    radius[chosen] = 2.0 ** rng.integers(-12, 12, free_count) if kind == "scaled" else 1.0
    sums = np.zeros((dimension, count))
    size = 2.0 ** np.floor(np.log2(dimension / free_count))
    sums[np.arange(free_count) % dimension, chosen] = (
        rng.choice([-size, size], free_count) / radius[chosen]
    )
    centre = np.where(radius > 0, radius * choose_item(rng, (0, 0, 1, 4)), 1) * rng.integers(
        -1, 2, count
    )
    radius *= 1 if kind == "integer" else choose_item(rng, (1, 1, 0.7))  # 0.7 is not a float32
    return InputSpace(centre - radius, centre + radius, sums)


class _NetworkGenerator:
    """Draws layers whose values have magnitude 1, times `scales[tensor]` if badly scaled."""

    def __init__(self, rng, inputs, kind, dtype):
        self.rng = rng
        self.inputs = inputs
        self.kind = kind
        self.dimension = len(inputs.sums)
        self.graph = ReferenceGraph(
            inputs.compute_inputs(rng.uniform(-1, 1, (_SAMPLE_COUNT, self.dimension))), dtype
        )
        self.critical_points = np.empty((0, self.dimension))
        self.scales = {}
        # A query's cost grows steeply with the network, so most are tiny.
        self.is_large = rng.random() < _LARGE_SHARE and self.dimension < 4

    def add_direct_body(self):
        return 0

    def add_shallow_body(self):
        return self._apply_with_scale(
            self.graph.add_relu, self._add_affine(0, int(self.rng.integers(2, 4)))
        )

    def add_dense_body(self):
        x = 0
        for _ in range(3 if self.is_large else choose_item(self.rng, (2, 2, 3))):
            x = self._apply_with_scale(self.graph.add_relu, self._add_affine(x, self._draw_width()))
        return x

    def add_mixed_body(self):
        x = 0
        for _ in range(2):
            x = self._add_activated_layer(x, self._draw_width())
        return x

    def add_residual_body(self):
        width = self._draw_width()
        x = self._add_activated_layer(0, width)
        for _ in range(2 if self.is_large else 1):
            inner = self._apply_with_scale(self.graph.add_relu, self._add_affine(x, width))
            x = self._apply_with_scale(
                self.graph.add_sum, x, self._add_affine(inner, width, self.scales[x])
            )
            x = self._apply_with_scale(self.graph.add_relu, x) if self.rng.random() < 0.5 else x
        return x

    def add_conv_body(self):
        graph = self.graph
        rng = self.rng
        is_image = np.count_nonzero(self.inputs.sums) == self.dimension and self.kind != "scaled"
        x = graph.add_reshape(0 if is_image else self._add_affine(0, 25, 1.0), 1, 5, 5)
        size, stride, pad = choose_item(rng, ((2, 2, 0), (3, 2, 0), (3, 3, 1), (4, 1, 0)))
        channels = 2 if self.is_large else 1
        kernel = self._draw_matrix(channels, size * size).reshape(channels, 1, size, size)
        x = graph.add_relu(
            graph.add_conv(x, kernel, self._draw_matrix(channels, 1)[:, 0] / 4, stride, pad)
        )
        if pooling := choose_item(rng, ("MaxPool", "MaxPool", "AveragePool", None)):
            x = graph.add_pool(pooling, x)
        return self._add_activated_layer(graph.add_reshape(x, -1), self._draw_width())

    def add_output_layers(self, x):
        count = int(self.rng.integers(1, 4))
        if self.kind == "cancelling" or (self.kind == "float64" and self.rng.random() < 0.5):
            x = self._add_cancellation(self.graph.add_relu(self._add_affine(x, 2)))
        if self.kind == "smooth":
            z = self._add_affine(x, 2)
            x = self.graph.add_smooth(choose_item(self.rng, ("Sigmoid", "Tanh")), z)
        y = self._add_affine(x, count, self._draw_scales(1))
        if self.kind == "spike":
            heights = self.rng.choice([-8.0, 8.0], (count, 1))
            self.graph.add_sum(y, self.graph.add_dense(self._add_spike(), heights, np.zeros(count)))
        elif self.rng.random() < 0.15:
            self._add_activation(y)

    def _draw_width(self):
        return int(self.rng.integers(7, 10) if self.is_large else self.rng.integers(2, 5))

    def _draw_scales(self, count):
        return 2.0 ** self.rng.integers(-20, 20, count) if self.kind == "scaled" else 1.0

    def _draw_matrix(self, rows, columns):
        if self.kind == "integer":  # many neurons are equal, or are 0 together
            return self.rng.integers(-2, 3, (rows, columns)) / (2.0 if columns > 4 else 1.0)
        matrix = self.rng.normal(size=(rows, columns)) * np.sqrt(2 / columns)
        if self.kind == "uneven":
            matrix *= 10.0 ** self.rng.choice([-9, -6, -3, 0, 0, 0, 0, 1], matrix.shape)
        return round_to_type(matrix, self.graph.dtypes[0])

    def _add_affine(self, x, width, scales=None):
        """Add an affine layer of `width` neurons, most of which cross 0 near a sample."""
        samples = self.graph.samples[x]
        scales = self._draw_scales(width) if scales is None else scales
        if x:
            matrix = self._draw_matrix(width, samples.shape[1]) / self.scales.get(x, 1.0)
        else:
            is_pinned = ~self.inputs.sums.any(axis=0)
            matrix = self._draw_matrix(width, self.dimension) @ self.inputs.sums
            matrix += self._draw_matrix(width, len(is_pinned)) * is_pinned
        bias = -(matrix * samples[self.rng.integers(_SAMPLE_COUNT, size=width)]).sum(axis=1)
        bias = bias.round() if self.kind == "integer" else bias + self.rng.normal(0, 0.1, width)
        matrix = matrix * np.reshape(scales, (-1, 1))
        bias = bias * scales
        if self.rng.random() < 0.3:
            z = self.graph.apply_constant("Add", self.graph.add_matmul(x, matrix.T), bias)
        else:
            z = self.graph.add_dense(x, matrix, bias)
        self.scales[z] = scales
        return z

    def _apply_with_scale(self, operation, x, *others):
        result = operation(x, *others)
        self.scales[result] = self.scales[x]
        return result

    def _add_activated_layer(self, x, width):
        z = self._add_affine(x, width, self._draw_scales(1))
        if self.rng.random() < 0.2:
            other = self._add_affine(x, width, self.scales[z])
            operator = choose_item(self.rng, ("Max", "Min"))
            return self._apply_with_scale(lambda z: self.graph.add_extremum(operator, z, other), z)
        return self._add_activation(z)

    def _add_activation(self, z):
        graph = self.graph
        scale = float(np.max(self.scales[z]))
        choices = [
            (graph.add_relu, z),
            (graph.add_abs, z),
            (
                graph.add_leaky_relu,
                z,
                choose_item(self.rng, (0.125, float(np.float32(0.01)), -0.5, 2.0)),
            ),
            (
                graph.add_clip,
                z,
                choose_item(self.rng, (0.0, -0.5)) * scale,
                choose_item(self.rng, (0.25, 1.0)) * scale,
            ),
        ]
        if self.graph.dtypes[0] is np.float64:
            del choices[2]  # LeakyRelu has no float64 kernel
        return self._apply_with_scale(*choose_item(self.rng, choices))

    def _add_spike(self):
        """Add a function that is 1 at a random point or corner, and 0 outside a small radius."""
        graph = self.graph
        rng = self.rng
        sums = self.inputs.sums
        centre = rng.uniform(-1, 1, self.dimension)
        width = 2.0 ** -rng.integers(3, 14)
        centre = np.sign(centre) if rng.random() < 0.3 else centre
        nearby = rng.uniform(-1, 1, (_SAMPLE_COUNT, self.dimension)) * width / self.dimension
        self.critical_points = np.r_[[centre], centre + nearby].clip(-1, 1)
        distances = graph.add_abs(
            graph.add_dense(0, sums, -sums @ self.inputs.compute_inputs(centre))
        )
        return graph.add_relu(
            graph.add_dense(distances, np.full((1, self.dimension), -1 / width), [1.0])
        )

    def _add_edge_ramp(self):
        """Add a ramp that is nonzero only in a thin slab at one face of the cube."""
        row = self.inputs.sums[:1]
        width = 2.0 ** -self.rng.integers(3, 18)
        self.critical_points = self.rng.uniform(-1, 1, (_SAMPLE_COUNT, self.dimension))
        self.critical_points[:, 0] = np.linspace(1 - width, 1, _SAMPLE_COUNT)
        return self.graph.add_relu(
            self.graph.add_dense(0, row, -row @ self.inputs.compute_inputs(self.critical_points[0]))
        )

    def _add_cancellation(self, x):
        """Add (x + offset) - offset for `x` >= 0. The offset is constant, or nonzero locally."""
        graph = self.graph
        rng = self.rng
        count = graph.samples[x].shape[1]
        offset = 2.0 ** rng.integers(10, 45)
        offset *= 2.0**15 if self.kind == "float64" else 1.0
        identity = np.eye(count)
        ones = np.ones((count, 1))
        zeros = np.zeros(count + 1)
        x = graph.add_dense(
            x, identity, np.ones(count)
        )  # so that an x absorbed to 0 is out of its range
        if rng.random() < 0.3:
            self.critical_points = rng.uniform(-1, 1, (_SAMPLE_COUNT, self.dimension))
            shifted = graph.add_dense(x, identity, np.full(count, offset))
            inverse = identity, np.full(count, -offset)
        else:
            gate = self._add_spike() if rng.random() < 0.5 else self._add_edge_ramp()
            weights = np.c_[np.eye(count + 1, count), np.full(count + 1, offset)]
            shifted = graph.add_dense(graph.add_concat(x, gate), weights, zeros)
            inverse = np.c_[identity, -ones], zeros[1:]
        result = graph.add_dense(
            graph.add_relu(shifted) if rng.random() < 0.5 else shifted, *inverse
        )
        graph.declare_equal(result, x)
        return result
