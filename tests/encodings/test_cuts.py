"""The big-M model and its cuts against the linear regions of small networks."""

import numpy as np
import pytest
from support.dependencies import NETWORKS, find_dependencies
from support.milp import assert_cuts_valid, compute_columns, iterate_relaxed_nodes
from support.oracle import enumerate_network

from verifier.encodings.bigm import encode_network
from verifier.encodings.cuts import separate_dependency_cuts, separate_ideal_cuts
from verifier.encodings.rows import build_clause_rows, build_facet_rows


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
def test_milp_and_cuts_admit_every_execution(seed, integer):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    encoding = encode_network(network)
    dependencies = find_dependencies(network)
    cuts = []
    for node in iterate_relaxed_nodes(encoding):
        node_cuts = separate_ideal_cuts(encoding, node) + separate_dependency_cuts(
            encoding, node, dependencies
        )
        assert all(node.values[cut.columns] @ cut.coefficients > cut.limit for cut in node_cuts)
        cuts += node_cuts
    assert cuts
    model = encoding.model
    for tie_phase in (0, 1):
        columns = compute_columns(encoding, z, tie_phase)
        rows = columns @ model.matrix.T
        assert ((model.row_lower - 1e-7 <= rows) & (rows <= model.row_upper + 1e-7)).all()
        assert ((model.lower - 1e-7 <= columns) & (columns <= model.upper + 1e-7)).all()
        assert_cuts_valid(cuts, columns)


@pytest.mark.parametrize(("seed", "integer"), NETWORKS)
def test_rows_for_the_dual_bound_admit_every_execution(seed, integer):
    network, z = enumerate_network(seed, integer=integer).build_reduced()
    values = np.where(network.kind == 1, z.clip(0), z)
    upper_multipliers = np.ones(network.size)
    points = np.random.default_rng(seed).uniform(*network.value_bounds, (5, network.size))
    facets = [build_facet_rows(network, point, upper_multipliers) for point in points]
    assert max(rows.gains.max() for rows in facets) > 0.01
    for rows in (
        *facets,
        build_clause_rows(network, *find_dependencies(network).clauses, upper_multipliers),
    ):
        assert (values @ rows.matrix.T + rows.constants <= 1e-7).all()
