"""Compiles the GPU's kernels, or loads them from Triton's cache."""

import numpy as np

from verifier.attack.descent import StepSchedule
from verifier.attack.search import Attack
from verifier.bounds.backends.protocol import BoundBackend, SolveOptions
from verifier.bounds.bounded_network import build_bounded_network
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.spec.problem import build_warm_up_problem


def warm_up_backend(backend: BoundBackend) -> None:
    """Bound and attack one problem, which takes every kernel."""
    context = BoundContext(backend=backend)
    problem = build_warm_up_problem()
    network = propagate_intervals(build_bounded_network(problem, *problem.box), context)
    dual = DualBound(network, context)
    node = np.zeros(1, np.int64)
    nodes = dual.allocate_nodes(1)
    nodes.splits.add_phases(node, node, np.ones(1, np.int64))
    nodes.multipliers.write(node, dual.default_multipliers)
    problems = build_problems(np.array([network.first_atom]), 1, parent=0, child=0)
    dual.solve(problems, SolveOptions(1, branch_count=1), context.budget, nodes)
    nodes.multipliers.read(node)
    attack = Attack(network, np.random.default_rng(0), backend)
    assert attack.gpu_descent
    point = np.zeros((1, network.input_count), np.float32)
    attack.gpu_descent.descend_points(point, node, StepSchedule(1), context.budget)
