"""Every preset gives correct verdicts and uses its technique."""

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier import Settings
from verifier.presets import PRESETS
from verifier.search.neuron_split.engine import ReluSplitSearch
from verifier.search.survey import concurrent_cuts

LP_SEARCH = {"strategy": "lp", "bounds": "symbolic", "dependency_cuts": False, "ideal_cuts": False}
RELU_SEARCH = {"strategy": "phases", "bounds": "symbolic", "ideal_cuts": False}
ALL_TECHNIQUES = dict.fromkeys(
    [
        "fixed_point",
        "single_loop",
        "cost_adjusted",
        "learn_clauses",
        "slack_objective",
        "pattern_walk",
        "repair",
    ],
    True,
) | {"multi_neuron": 2}
ENGINE_SETTINGS = {name: {"preset": name} for name in PRESETS} | {
    "everything on LPs": LP_SEARCH | ALL_TECHNIQUES,
    "everything on phases": RELU_SEARCH | ALL_TECHNIQUES,
    "everything with SCIP": ALL_TECHNIQUES
    | {"strategy": "milp", "bounds": "interval", "solver": "scip"},
}


@pytest.mark.parametrize("engine", ENGINE_SETTINGS)
@pytest.mark.parametrize("seed", range(3))
def test_verdicts_near_the_maximum_are_correct(engine, seed):
    enumeration = enumerate_network(seed, integer=seed == 1)
    settings = Settings(attack=False, **ENGINE_SETTINGS[engine])
    maximum = enumeration.outputs[:, 0].max()
    offset = 1e-3 * np.ptp(enumeration.outputs[:, 0])
    for threshold, expected in ((maximum - offset, "sat"), (maximum + offset, "unsat")):
        query = enumeration.build_query(f"(or (>= Y_0 {threshold}) (and (<= Y_0 -1) (>= Y_0 1)))")
        assert verifier.verify(enumeration.model, query, 30, settings).verdict == expected


def collect_stats(sizes=(3, 12, 12, 12, 1), **changes):
    enumeration = enumerate_network(4, sizes)
    query = enumeration.build_query(f"(>= Y_0 {enumeration.outputs.max() + 0.01})")
    result = verifier.verify(
        enumeration.model, query, 60, Settings(attack=False, threads=1, **changes)
    )
    assert result.verdict == "unsat"
    return result.stats


@pytest.mark.parametrize(
    ("preset", "counts"),
    [
        ("cutting-planes", ["solver_cuts"]),
        ("multi-neuron", ["hull_cuts"]),
        ("clause-learning", ["learned_clauses", "backjumps", "dependencies"]),
        ("sum-of-infeasibilities", ["repairs", "pattern_moves"]),
        ("abstraction", ["refinements"]),
        ("venus", ["boxes", "milp_nodes"]),
    ],
)
def test_preset_increments_its_counters(preset, counts, monkeypatch):
    monkeypatch.setattr(concurrent_cuts, "_INITIAL_WORK", 0)
    monkeypatch.setattr(
        ReluSplitSearch, "estimate_remaining_work", lambda _: np.inf
    )  # no early finish
    stats = collect_stats(preset=preset)
    assert [name for name in counts if not getattr(stats, name)] == []


def test_learned_clauses_prune_other_leaves():
    stats = collect_stats(**RELU_SEARCH, dependency_cuts=False, learn_clauses=True)
    assert min(stats.learned_clauses, stats.dependency_propagations) > 0


@pytest.mark.parametrize("preset", ["error-intervals", "earliest-layer"])
def test_rule_needs_fewer_nodes_than_random_branching(preset):
    rule, random_nodes = (
        collect_stats((3, 6, 6, 1), preset=preset, **changes).milp_nodes
        for changes in ({}, {"branching": "random"})
    )
    assert rule < random_nodes


def test_abstraction_proves_with_fewer_neurons():
    """The hidden layer has 40 perturbed copies of each of 6 neurons."""
    (weights, bias), (outgoing, _) = draw_layers(4, (3, 6, 1))
    noise = 1e-3 * np.random.default_rng(0).normal(size=(240, 3))
    layers = [(weights.repeat(40, 0) + noise, bias.repeat(40)), (outgoing.repeat(40, 1) / 40, [0])]
    enumeration = enumerate_network(4, (3, 6, 1))
    maximum = enumeration.outputs.max() - enumeration.layers[-1][1][0]
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 3, 1, f"(>= Y_0 {maximum + 0.05})"))
    settings = Settings(abstraction=True, bounds="interval")
    result = verifier.verify(build_dense_model(layers), query, 60, settings)
    assert result.verdict == "unsat"
    assert 0 < result.stats.abstract_neurons < 60
