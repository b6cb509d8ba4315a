"""Sums of ReLUs of one variable, against a dense evaluation."""

import numpy as np
import pytest
from onnx import helper
from support.models import build_graph_model, format_vnnlib
from support.oracle import build_unreduced_network

import verifier
from verifier.bounds.broken_lines import bound_broken_lines
from verifier.bounds.context import BoundContext
from verifier.bounds.intervals import propagate_intervals

LINE_COUNT, KNOT_COUNT = 3, 12


def build_network(seed, shares_arguments):
    """Each output sums ReLUs of scaled copies of one input, or else of two inputs."""
    rng = np.random.default_rng(seed)
    columns = np.arange(LINE_COUNT)[:, None].repeat(KNOT_COUNT, axis=1)
    columns[-1, -1] = LINE_COUNT - 1 if shares_arguments else 0
    constants = {name: rng.normal(size=KNOT_COUNT) for name in ("scales", "knots", "weights")}
    nodes = [
        helper.make_node("Gather", ["x", "columns"], ["copies"]),
        helper.make_node("Mul", ["copies", "scales"], ["scaled"]),
        helper.make_node("Sub", ["scaled", "knots"], ["shifted"]),
        helper.make_node("Relu", ["shifted"], ["relus"]),
        helper.make_node("MatMul", ["relus", "weights"], ["y"]),
    ]
    model = build_graph_model(
        nodes, {"x": [LINE_COUNT]}, constants=constants | {"columns": columns}
    )
    text = format_vnnlib([(-2, 3), (0, 0.5), (-9, -1)], LINE_COUNT, "(>= Y_0 0)")
    network = build_unreduced_network(model, verifier.parse_vnnlib(text))
    return verifier.load_model(model).network, propagate_intervals(network, BoundContext())


@pytest.mark.parametrize("seed", range(5))
def test_bounds_equal_the_range(seed):
    graph, network = build_network(seed, shares_arguments=True)
    layer = network.layers[-2]
    bounded = bound_broken_lines(network, layer)
    values = graph.evaluate(np.linspace(*network.box, 20_001))[layer]
    gaps = np.r_[
        values.min(axis=1) - bounded.lower[layer], bounded.upper[layer] - values.max(axis=1)
    ]
    assert 0 <= gaps.min() <= gaps.max() < 2e-3


def test_row_of_two_variables_is_left_unchanged():
    _, network = build_network(0, shares_arguments=False)
    assert bound_broken_lines(network, network.layers[-2]) is network
