"""Hull facets and solver cuts against the linear regions of small networks."""

from dataclasses import replace

import numpy as np
import pytest
from support.milp import assert_cuts_valid, compute_columns, iterate_relaxed_nodes
from support.survey import SEEDS, build_reduced_case

from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.budget import Budget
from verifier.encodings import solver_cuts
from verifier.encodings.bigm import encode_network
from verifier.encodings.hull_cuts import HullCuts
from verifier.encodings.hulls import build_hull_rows
from verifier.encodings.rows import RelaxedPoint
from verifier.solvers.lp import LinearProgram


def apply_activations(network, z):
    return np.where(network.kind == 1, z.clip(0), z)


def compute_relaxed_point(network):
    dual = DualBound(network, BoundContext())
    solution = dual.solve(
        build_problems(np.array([network.size - 1]), 1),
        SolveOptions(20, value_count=network.size, needs_coefficients=True),
        Budget(),
    )
    upper_multipliers = np.zeros(network.size)
    upper_multipliers[dual.relus] = np.maximum(-solution.coefficients[0, : len(dual.relus)], 0)
    return RelaxedPoint(network, solution.values[0], upper_multipliers, 0)


def compute_lp_bound(network, rows=None):
    if rows:
        network = propagate_intervals(
            network.with_cuts(rows.matrix, rows.constants), BoundContext()
        )
    encoding = encode_network(network)
    return LinearProgram(encoding.model).solve(Budget()).bound * encoding.scale[network.first_atom]


@pytest.mark.parametrize("size", [2, 3])
def test_hull_facets_are_valid_and_tighten_the_bound(size):
    gain = cuts = 0
    for seed in SEEDS:
        network, z = build_reduced_case(seed)
        if rows := build_hull_rows(size, compute_relaxed_point(network), BoundContext()):
            assert (
                rows.matrix @ apply_activations(network, z).T + rows.constants[:, None] <= 1e-7
            ).all()
            gain += compute_lp_bound(network, rows) - compute_lp_bound(network)
        encoding = encode_network(network)
        source = HullCuts(size)
        for node in iterate_relaxed_nodes(encoding, 3):
            assert_cuts_valid(
                node_cuts := source(encoding, node, BoundContext()), compute_columns(encoding, z, 0)
            )
            cuts += len(node_cuts)
    assert gain > 0.1 and cuts > 0


@pytest.mark.parametrize("limit_error", [0, 0.5])
def test_solver_cuts_are_proved_before_use(limit_error, monkeypatch):
    root_cuts = solver_cuts.collect_root_cuts
    gain = 0

    def collect_wrong_cuts(*arguments):
        return [
            replace(cut, limit=cut.limit - limit_error * (k < 3))
            for k, cut in enumerate(root_cuts(*arguments))
        ]

    monkeypatch.setattr(solver_cuts, "collect_root_cuts", collect_wrong_cuts)
    for seed in (0, 2, 4):
        network, z = build_reduced_case(seed, (3, 12, 12, 12, 1) if seed == 4 else (3, 6, 6, 5, 2))
        if rows := solver_cuts.build_solver_rows(network, network.size - 1, BoundContext()):
            assert (
                rows.matrix @ apply_activations(network, z).T + rows.constants[:, None] <= 1e-7
            ).all()
            gain += compute_lp_bound(network, rows) - compute_lp_bound(network)
    assert gain > 0.01
