"""What every back end must do, against enumeration and against the CPU's results."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper
from support.interpreted_device import create_gpu_backend, needs_triton
from support.models import build_graph_model, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier.bounds.backends.cpu.backend import CpuBackend
from verifier.bounds.backends.protocol import Multipliers, SolveOptions
from verifier.bounds.bounded_network import Bounds, build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.symbolic import Symbolic, bound_layers, list_both_sides
from verifier.budget import Budget
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

NODE_COUNT = 70  # more than one tile on every back end


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=needs_triton)])
def context(request):
    return BoundContext(backend=CpuBackend() if request.param == "cpu" else create_gpu_backend())


def draw_nodes(dual, z, seed, at_zero):
    """Nodes with 1 to 5 splits that some vertex satisfies. Also returns nodes x vertices."""
    rng = np.random.default_rng(seed)
    nodes = dual.allocate_nodes(2 * NODE_COUNT)
    is_inside = np.ones((NODE_COUNT, len(z)), bool)
    for node in range(NODE_COUNT):
        slots = rng.integers(len(dual.relus), size=rng.integers(1, 6))
        values = z[:, dual.relus[slots]]
        points = np.zeros(len(slots)) if at_zero else rng.uniform(values.min(0), values.max(0))
        is_above = values[rng.integers(len(z))] > points
        lower, upper = np.where(is_above, points, -np.inf), np.where(is_above, np.inf, points)
        nodes.splits.add(np.full(len(slots), node), slots, lower, upper)
        is_inside[node] = ((values >= lower - 1e-9) & (values <= upper + 1e-9)).all(axis=1)
    nodes.multipliers.write(np.arange(NODE_COUNT), dual.default_multipliers)
    return nodes, is_inside


def solve_nodes(network, z, context, options, at_zero=True):
    """Bound a random row at each random node, whose child is NODE_COUNT after it."""
    dual = DualBound(network, context)
    nodes, is_inside = draw_nodes(dual, z, 0, at_zero)
    rng = np.random.default_rng(1)
    parents = np.arange(NODE_COUNT)
    targets, signs = rng.choice(dual.rows, NODE_COUNT), rng.choice([-1, 1], NODE_COUNT)
    problems = build_problems(targets, signs, parents, parents + NODE_COUNT)
    solution = dual.solve(problems, options, Budget(), nodes)
    minima = np.where(is_inside, (z[:, targets] * signs).T, np.inf).min(axis=1)
    return dual, nodes, problems, solution, minima


def build_residual_network():
    """Convolutions with a skip connection and a constraint on the inputs, over several panels."""
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["x", "k1"], ["z1"], pads=[1] * 4),
        helper.make_node("Relu", ["z1"], ["v1"]),
        helper.make_node("Conv", ["v1", "k2"], ["z2"], pads=[1] * 4),
        helper.make_node("Add", ["z2", "v1"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["v2"]),
        helper.make_node("Flatten", ["v2"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    shapes = {"k1": (3, 1, 3, 3), "k2": (3, 3, 3, 3), "w": (48, 1)}
    constants = {name: rng.normal(size=shape) / 3 for name, shape in shapes.items()}
    model = build_graph_model(nodes, {"x": [1, 1, 4, 4]}, constants=constants)
    text = format_vnnlib([(-0.2, 0.3)] * 16, 1, "(<= (+ X_0 X_5) 0.1)", "(>= Y_0 0.5)")
    problem = build_problem(bind_query(verifier.parse_vnnlib(text), model))
    return build_bounded_network(problem, *problem.box)


@pytest.mark.parametrize(("seed", "at_zero"), [(1, True), (2, False)])
def test_bounds_hold_at_every_vertex_within_the_splits(context, seed, at_zero):
    network, z = enumerate_network(seed, integer=seed % 2 == 1).build_reduced()
    *_, first, minima = solve_nodes(network, z, context, SolveOptions(0), at_zero)
    *_, optimised, _ = solve_nodes(network, z, context, SolveOptions(5), at_zero)
    assert (optimised.bound <= minima + 1e-9).all()
    assert (first.bound <= optimised.bound + 1e-2 * np.abs(first.bound)).all()
    assert (minima - optimised.bound).sum() < 0.8 * (minima - first.bound).sum()


def test_saved_multipliers_are_on_the_grids_and_give_the_bound(context):
    network, z = enumerate_network(0).build_reduced()
    _, nodes, problems, solution, _ = solve_nodes(network, z, context, SolveOptions(4))
    alpha, beta = nodes.multipliers.read(problems.child)
    assert np.allclose(255 * alpha, np.round(255 * alpha), atol=1e-4)
    assert beta.any()
    assert not (beta.copy().view(np.uint32) & 0xFFFF).any()
    reference = DualBound(network, BoundContext())
    reference_nodes = reference.allocate_nodes(2 * NODE_COUNT)._replace(splits=nodes.splits)
    reference_nodes.multipliers.write(problems.child, Multipliers(alpha, beta))
    children = build_problems(problems.target, problems.sign, problems.child)
    expected = reference.solve(children, SolveOptions(0), Budget(), reference_nodes).bound
    assert solution.bound == pytest.approx(expected, abs=1e-4)


@needs_triton
@pytest.mark.parametrize("steps", [0, 3])
def test_gpu_solution_matches_cpu(steps):
    network, z = enumerate_network(4).build_reduced()
    options = SolveOptions(steps, 0.0 if steps else np.inf, 3, network.input_count, True)
    contexts = BoundContext(), BoundContext(backend=create_gpu_backend())
    cpu, gpu = (solve_nodes(network, z, context, options)[3] for context in contexts)
    if steps:  # a rounding can turn a search
        assert np.median(np.abs(gpu.bound - cpu.bound)) < 1e-2
        assert np.median(np.abs(gpu.values - cpu.values)) < 1e-2
        return
    assert gpu.bound == pytest.approx(cpu.bound, abs=1e-4)
    assert gpu.coefficients == pytest.approx(cpu.coefficients, abs=1e-5)
    assert np.mean(gpu.values == cpu.values) > 0.95
    is_scored = np.take_along_axis(cpu.coefficients, cpu.branches, axis=1) != 0
    assert is_scored.any()
    assert (gpu.branches == cpu.branches)[is_scored].all()


@needs_triton
def test_gpu_bounds_each_layer_of_a_residual_network_as_the_cpu_does():
    network = build_residual_network()
    expected = bound_layers(network, Symbolic(), BoundContext())
    bounded = bound_layers(network, Symbolic(), BoundContext(backend=create_gpu_backend()))
    assert len(expected.unstable) > 64
    assert bounded.lower == pytest.approx(expected.lower, abs=1e-3)
    assert bounded.upper == pytest.approx(expected.upper, abs=1e-3)


def test_input_constraint_tightens_a_hidden_layer(context):
    network = bound_layers(build_residual_network(), Symbolic(), BoundContext())
    layer = network.get_layer(int(network.unstable[0]))
    dual = DualBound(network, context, layer.stop)
    problems = build_problems(*list_both_sides(np.arange(layer.start, layer.start + 16)))
    first, optimised = (dual.solve(problems, SolveOptions(n), Budget()).bound for n in (0, 4))
    assert (optimised - first).max() > 0.01


def test_fully_split_node_has_no_branch(context):
    network, _ = enumerate_network(0).build_reduced()
    dual = DualBound(network, context)
    nodes = dual.allocate_nodes(2)
    phases = np.ones((2, len(dual.relus)), np.int8)
    phases[1, 3] = 0
    nodes.splits.set_phases(np.arange(2), phases)
    nodes.multipliers.write(np.arange(2), dual.default_multipliers)
    problems = build_problems(np.full(2, network.first_atom), 1, np.arange(2))
    solution = dual.solve(problems, SolveOptions(0, branch_count=2), Budget(), nodes)
    assert solution.branches.tolist() == [[-1, -1], [3, -1]]


def test_bound_allows_for_float32_rounding(context):
    """Far from the origin, the rounding of a float32 sum exceeds the box's width."""
    network, _ = enumerate_network(0).build_reduced()
    lower, upper = np.full((2, network.size), [[-np.inf], [np.inf]])
    point = np.random.default_rng(0).normal(size=network.input_count) * 1e6
    lower[: len(point)] = upper[: len(point)] = point
    network = bound_layers(replace(network, bounds=Bounds(lower, upper)), None, BoundContext())
    targets, signs = list_both_sides(np.arange(network.input_count, network.size))
    dual = DualBound(network, context)
    bounds = dual.solve(build_problems(targets, signs), SolveOptions(0), Budget()).bound
    exact = signs * (network.lower + network.upper)[targets] / 2
    assert (bounds <= exact).all()
    assert (bounds > exact - 1e3).all()


@pytest.mark.parametrize("limit", [1e38, np.inf])
def test_overflow_gives_no_bound(context, limit):
    network, _ = enumerate_network(0).build_reduced()
    lower, upper = np.full((2, network.size), [[-limit], [limit]])
    with np.errstate(all="ignore"):
        dual = DualBound(replace(network, bounds=Bounds(lower, upper)), context)
        problems = build_problems(np.full(2, network.first_atom), [1, -1])
        assert dual.solve(problems, SolveOptions(1), Budget()).bound.tolist() == [-np.inf] * 2
