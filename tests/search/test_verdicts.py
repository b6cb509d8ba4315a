"""Every engine's verdicts at thresholds near the true maximum."""

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier
from verifier import Settings
from verifier.search import scheduler
from verifier.search.input_split import engine as input_split

MILP = {"strategy": "milp", "bounds": "symbolic"}
ENGINE_SETTINGS = {
    "boxes": {},
    "sparse boxes": {},
    "phases": {"bounds": "symbolic"},
    "phases with trees": {"split_candidates": 3},
    "phases by another rule": {"strategy": "phases", "branching": "split-score"},
    "highs": MILP,
    "highs interrupted": MILP | {"node_budget": 1, "split_depth": 0, "bounds": "interval"},
    "scip": MILP | {"solver": "scip"},
    "scip with strong branching": MILP | {"solver": "scip", "split_candidates": 3},
}


@pytest.fixture(params=ENGINE_SETTINGS)
def settings(request, monkeypatch):
    if request.param.startswith("phases"):
        monkeypatch.setattr(scheduler, "MAX_SPLIT_INPUTS", 0)
    if request.param == "sparse boxes":
        monkeypatch.setattr(input_split, "_MAX_DENSE_NEURONS", 6)
    return Settings(attack=False, **ENGINE_SETTINGS[request.param])


def get_verdict(enumeration, settings, *assertions):
    return verifier.verify(
        enumeration.model, enumeration.build_query(*assertions), 10, settings
    ).verdict


@pytest.mark.parametrize("seed", range(6))
def test_verdicts_near_the_maximum_are_correct(settings, seed):
    enumeration = enumerate_network(seed, integer=seed % 2 == 1)
    maximum = enumeration.outputs[:, 0].max()
    offset = 1e-3 * np.ptp(enumeration.outputs[:, 0])
    assert get_verdict(enumeration, settings, f"(>= Y_0 {maximum - offset})") == "sat"
    assert get_verdict(enumeration, settings, f"(>= Y_0 {maximum + offset})") == "unsat"


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_jointly_infeasible_atoms_are_refuted(settings, seed):
    enumeration = enumerate_network(seed)
    y0, y1 = enumeration.outputs[enumeration.outputs.sum(axis=1).argmax()]
    for offset, expected in ((-2e-3, "sat"), (2e-3, "unsat")):
        both = f"(and (>= Y_0 {y0 + offset}) (>= Y_1 {y1 + offset}))"
        assert (
            get_verdict(enumeration, settings, f"(or (>= Y_0 99) {both} (<= Y_1 -99))") == expected
        )


@pytest.mark.parametrize("activation", ["Tanh", "Sigmoid"])
def test_smooth_network_verdicts_near_the_maximum_are_correct(settings, activation):
    layers = draw_layers(3, (1, 3, 3, 1))
    model = verifier.load_model(build_dense_model(layers, activation))
    values = model.network.evaluate(np.linspace(-3, 3, 20001)[:, None])[model.outputs[0].variables]
    tolerance = 1e-4 if settings == Settings(attack=False) else 0.1
    for offset, expected in ((-tolerance, "sat"), (tolerance, "unsat")):
        query = verifier.parse_vnnlib(
            format_vnnlib([(-3, 3)], 1, f"(>= Y_0 {values.max() + offset})")
        )
        assert verifier.verify(model, query, 10, settings).verdict == expected
