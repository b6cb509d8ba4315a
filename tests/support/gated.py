"""Tiny adaptive networks on [-1, 1]^2, each as ONNX and in NumPy, and their exact worst cases.

A network is a function of an `ops` object, so one definition gives both forms. This module does
not use the verifier.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partialmethod
from itertools import count, product

import numpy as np
from fuzzing.regions import build_cube, split_regions, stack_vertices
from onnx import helper

from support.models import build_graph_model

WIDTH = 3


def apply_skipping(ops, gates=3):
    x = ops.add_dense("x", 2, 2)
    for k in range(gates):
        is_executed = ops.is_above(ops.add_dense(x, 2, 1), 0)
        with ops.scale_cost(is_executed):
            inner = ops.add_relu(ops.add_dense(x, 2, WIDTH + k % 3))
            updated = ops.add(x, ops.add_dense(inner, WIDTH + k % 3, 2))
        x = ops.where(is_executed, updated, x)
    return ops.add_dense(x, 2, 1)


def apply_early_exit(ops, stage=0, x="x"):
    x = ops.add_dense(ops.add_relu(ops.add_dense(x, 2, WIDTH)), WIDTH, 2)
    logits = ops.add_dense(x, 2, 3)
    if stage == 3:
        return logits
    return ops.exit_if(
        ops.is_above(ops.compute_margin(logits), 0.6), logits, apply_early_exit, stage + 1, x
    )


def apply_halting(ops):
    """SACT on two positions, with halting scores that are piecewise linear."""
    x = ops.add_dense("x", 2, 2)
    total = ops.add_relu(ops.add_dense(x, 2, 2))
    active = ops.is_below(total, 1)
    for step in range(2):
        with ops.scale_cost(active):
            x = ops.where(active, ops.add(x, ops.add_relu(ops.add_dense(x, 2, 2))), x)
            if not step:
                total = ops.add(total, ops.apply_mask(active, ops.add_relu(ops.add_dense(x, 2, 2))))
        if not step:
            active = ops.both(active, ops.is_below(total, 1))
    return x


class OperatorBackend:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def draw_weights(self, inputs, outputs):
        arrays = self._rng.normal(size=(inputs, outputs)), 0.6 * self._rng.normal(size=outputs)
        return [value.astype(np.float32).astype(float) for value in arrays]


class OnnxBackend(OperatorBackend):
    def __init__(self, seed):
        super().__init__(seed)
        self.nodes = []
        self.constants = {}
        self._numbers = count()

    def add_node(self, operator, *inputs, outputs=1, **attributes):
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        results = [f"t{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results[0]

    def _add_constant(self, values):
        self.constants[name := f"c{next(self._numbers)}"] = values
        return name

    def build_model(self, *outputs):
        return build_graph_model(self.nodes, {"x": [1, 2]}, outputs, self.constants)

    def scale_cost(self, _):
        return nullcontext()

    def add_dense(self, x, inputs, outputs):
        return self.add_node("Gemm", x, *self.draw_weights(inputs, outputs))

    def compute_margin(self, logits):
        maximum = self.add_node("TopK", logits, [2], outputs=2)
        return self.add_node(
            "Sub", *(self.add_node("Gather", maximum, [k], axis=1) for k in (0, 1))
        )

    def is_above(self, score, threshold):
        return self.add_node("Greater", score, float(threshold))

    def is_below(self, score, threshold):
        return self.add_node("Less", score, float(threshold))

    def apply_mask(self, mask, x):
        return self.add_node("Mul", x, self.add_node("Cast", mask, to=1))

    def exit_if(self, condition, result, rest, *arguments):
        outer = self.nodes
        branches = {}
        for name in ("then_branch", "else_branch"):
            self.nodes = []
            last = rest(self, *arguments) if name == "else_branch" else result
            outputs = [helper.make_tensor_value_info(self.add_node("Identity", last), 1, None)]
            branches[name] = helper.make_graph(self.nodes, name, [], outputs)
        self.nodes = outer
        return self.add_node("If", condition, **branches)

    add_relu = partialmethod(add_node, "Relu")
    add = partialmethod(add_node, "Add")
    where = partialmethod(add_node, "Where")
    both = partialmethod(add_node, "And")


class NumpyBackend(OperatorBackend):
    """Evaluates `points` under one `pattern` of gate decisions, and records the kink functions."""

    def __init__(self, seed, points, pattern):
        super().__init__(seed)
        self._points = points
        self._pattern = iter(pattern)
        self._share = 1.0
        self.kinks = []
        self.cost = 0.0
        self.is_consistent = np.ones(len(points), bool)

    @contextmanager
    def scale_cost(self, mask):
        self._share = mask.mean()
        yield
        self._share = 1.0

    def add_dense(self, x, inputs, outputs):
        weights, bias = self.draw_weights(inputs, outputs)
        self.cost += self._share * weights.size
        return (self._points if isinstance(x, str) else x) @ weights + bias

    def add_relu(self, z):
        self.kinks.append(z)
        return np.maximum(z, 0)

    def compute_margin(self, logits):
        self.kinks.append(logits - np.roll(logits, 1, axis=1))
        return np.diff(np.sort(logits)[:, -2:])

    def is_above(self, score, threshold):
        self.kinks.append(score - threshold)
        decisions = np.array([next(self._pattern) for _ in range(score.shape[1])])
        self.is_consistent &= ((score > threshold) == decisions).all(axis=1)
        return decisions

    def is_below(self, score, threshold):
        return self.is_above(-score, -threshold)

    def exit_if(self, condition, result, rest, *arguments):
        return result if condition.all() else rest(self, *arguments)

    add = np.add
    both = np.logical_and
    apply_mask = np.multiply
    where = staticmethod(np.where)


@dataclass(frozen=True)
class EnumeratedGatedNetwork:
    model: object
    costs: frozenset  # of every pattern of decisions that some input has
    max_output: float  # the least upper bound on output 0


GATE_COUNTS = {apply_skipping: 3, apply_early_exit: 3, apply_halting: 4}


@cache
def enumerate_gated_network(network, seed):
    costs = set()
    max_output = -np.inf
    for pattern in product((False, True), repeat=GATE_COUNTS[network]):

        def run_pattern(points, pattern=pattern):
            ops = NumpyBackend(seed, points, pattern)
            return ops, network(ops)

        regions = build_cube(2)
        for depth in range(len(run_pattern(np.zeros((1, 2)))[0].kinks)):
            regions = split_regions(
                regions, lambda points, k=depth: run_pattern(points)[0].kinks[k]
            )
        ops, _ = run_pattern(np.array([region.vertices.mean(axis=0) for region in regions]))
        if feasible_regions := [
            region
            for region, is_consistent in zip(regions, ops.is_consistent, strict=True)
            if is_consistent
        ]:
            costs.add(ops.cost)
            max_output = max(
                max_output, run_pattern(stack_vertices(feasible_regions))[1][:, 0].max()
            )
    onnx_backend = OnnxBackend(seed)
    return EnumeratedGatedNetwork(
        onnx_backend.build_model(network(onnx_backend)), frozenset(costs), max_output
    )
