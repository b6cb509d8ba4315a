"""The effect of dependencies, cuts and branching on the MILP search."""

from support.oracle import enumerate_network

import verifier
from verifier import Settings

MILP = {"strategy": "milp", "bounds": "symbolic"}
PLAIN = {"dependency_cuts": False, "ideal_cuts": False, "branching": "solver"}


def collect_milp_stats(**changes):
    enumeration = enumerate_network(4, (3, 12, 12, 12, 1))
    query = enumeration.build_query(f"(>= Y_0 {enumeration.outputs.max() + 0.01})")
    result = verifier.verify(
        enumeration.model, query, 10, Settings(attack=False, threads=1, **MILP | changes)
    )
    assert (result.verdict, result.decided_by) == ("unsat", "milp")
    return result.stats


def test_scip_callbacks_are_called_and_shrink_the_tree():
    guided = collect_milp_stats(solver="scip")
    uncut = collect_milp_stats(solver="scip", dependency_cuts=False, ideal_cuts=False)
    plain = collect_milp_stats(solver="scip", **PLAIN)
    for name in (
        "dependencies",
        "local_dependencies",
        "dependency_cuts",
        "dependency_propagations",
        "dependency_branchings",
        "ideal_cuts",
    ):
        assert getattr(guided, name) > 0
        assert getattr(plain, name) == 0
    assert guided.milp_nodes < uncut.milp_nodes
    assert uncut.milp_nodes != plain.milp_nodes


def test_highs_is_interrupted_split_and_solved_again():
    unreduced = collect_milp_stats(split_depth=0, node_budget=10**6, dependency_cuts=False)
    interrupted = collect_milp_stats(split_depth=0, node_budget=1, dependency_cuts=False)
    assert unreduced.dependency_branchings == 0 < interrupted.dependency_branchings
    guided = collect_milp_stats()
    assert min(guided.dependency_branchings, guided.dependency_cuts, guided.ideal_cuts) > 0
