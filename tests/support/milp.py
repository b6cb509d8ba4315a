"""Exact and relaxed solutions of a MILP encoding, for validating cuts."""

import numpy as np

from verifier.budget import Budget
from verifier.solvers.lp import LinearProgram
from verifier.solvers.model import Node


def compute_columns(encoding, z, tie_phase):
    """Return the MILP's columns for the pre-activations `z`. A ReLU at 0 has `tie_phase`."""
    network = encoding.network
    relus = encoding.relus
    values = np.where(network.kind == 1, z.clip(0), z) / encoding.scale
    negative = (-z.clip(None, 0) / encoding.scale)[:, relus]
    active = np.where(np.abs(z[:, relus]) < 1e-9, tie_phase, z[:, relus] > 0)
    return np.c_[values, negative, active, values[:, network.first_atom :].max(axis=1)]


def iterate_relaxed_nodes(encoding, count=12):
    """Yield the LP solutions of `count` random objectives, as root nodes."""
    program = LinearProgram(encoding.model)
    rng = np.random.default_rng(0)
    for _ in range(count):
        program.set_cost(rng.normal(size=len(encoding.model.cost)) - 1)
        relaxed = program.solve(Budget())
        yield Node(0, np.zeros(len(encoding.relus), int), relaxed.values, relaxed.duals.take)


def assert_cuts_valid(cuts, columns):
    for cut in cuts:
        assert (columns[:, cut.columns] @ cut.coefficients <= cut.limit + 1e-7).all()
