"""Extensions are used by every strategy, and never cause an unmarked false proof."""

import numpy as np
import pytest
from support.extensions import (
    STRATEGIES,
    InvalidBounds,
    InvalidCuts,
    RandomRule,
    UnchangedBounds,
    ValidCuts,
    WorstRule,
    verify_near_maximum,
)
from support.oracle import enumerate_network

import verifier
from verifier.api import verification
from verifier.proof.recorder import Purpose
from verifier.spec.query import bind_query

INVALID = [("cuts", InvalidCuts), ("bounds", InvalidBounds)]


@pytest.mark.parametrize("rule", [RandomRule, WorstRule])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_branching_rule_is_used_and_verdicts_match_enumeration(strategy, rule):
    branching_count = 0
    for seed in range(1 if rule is WorstRule else 3):  # its trees are large
        changes = {"branching": rule, "bounds": "interval", **STRATEGIES[strategy]}
        proof = verify_near_maximum(seed, 0.003, **changes)
        assert (proof.verdict, proof.unchecked_extensions, proof.warnings) == ("unsat", (), ())
        assert verify_near_maximum(seed, -0.003, **changes).verdict == "sat"
        branching_count += proof.stats.extension_branchings
    assert branching_count > 0


def test_default_strategy_uses_rule_instead_of_input_splitting():
    assert verify_near_maximum(0, 0.003).stats.boxes > 0
    stats = verify_near_maximum(0, 0.003, branching=RandomRule).stats
    assert stats.boxes == 0
    assert stats.extension_branchings == stats.phase_splits > 0


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_valid_cuts_are_used_and_verdicts_match_enumeration(strategy):
    cut_count = 0
    for seed in range(3):
        changes = {"cuts": ValidCuts, "bounds": "interval", **STRATEGIES[strategy]}
        proof = verify_near_maximum(seed, 0.003, **changes)
        assert proof.verdict == "unsat"
        assert bool(proof.unchecked_extensions) == bool(proof.stats.extension_cuts)
        assert verify_near_maximum(seed, -0.003, **changes).verdict == "sat"
        cut_count += proof.stats.extension_cuts
    assert cut_count > 0


def test_default_strategy_uses_cuts_on_several_disjuncts():
    exact = enumerate_network(0)
    first, second = exact.outputs.max(axis=0) + 0.003
    query = exact.build_query(f"(or (>= Y_0 {first}) (>= Y_1 {second}))")
    result = verifier.verify(exact.model, query, 120, verifier.Settings(cuts=ValidCuts))
    assert (result.verdict, result.stats.extension_cuts > 0) == ("unsat", True)


def test_view_describes_network():
    views = []

    class RecordingBounds(UnchangedBounds):
        def compute_bounds(self, network):
            views.append(network)
            return super().compute_bounds(network)

    result = verify_near_maximum(0, 0.003, bounds=RecordingBounds)
    assert (result.verdict, result.unchecked_extensions) == ("unsat", ())
    (view,) = views
    exact = enumerate_network(0)
    z = np.zeros((len(exact.vertices), view.variable_count))
    z[:, : view.input_count] = exact.vertices  # the box is already centred
    for start in view.layer_starts[1:-1]:
        values = np.where(view.is_relu, np.maximum(z, 0), z)
        z[:, start:] = (values @ view.weights.T + view.bias)[:, start:]
    assert ((view.lower <= z + 1e-9) & (z - 1e-9 <= view.upper)).all()
    margins = exact.outputs[:, 0].max() + 0.003 - exact.outputs[:, 0]
    assert z[:, view.disjuncts.indices[0]] == pytest.approx(margins, abs=1e-5)


@pytest.mark.parametrize(("setting", "extension"), INVALID)
@pytest.mark.parametrize("strategy", ["auto", "highs"])
def test_false_proof_is_marked_and_never_certified(strategy, setting, extension, tmp_path):
    label = f"{setting}=support.extensions:{extension.__name__}"
    changes = {setting: extension, **STRATEGIES[strategy]}
    false_proof_count = 0
    for seed in range(4):
        result = verify_near_maximum(seed, -0.003, **changes)
        if result.verdict == "sat":
            continue
        false_proof_count += 1
        assert (result.verdict, result.unchecked_extensions) == ("unsat", (label,))
        assert label in result.summary()
        assert label in result.warnings[0]
        assert result.record("", "")["unchecked_extensions"] == (label,)
        certified = verify_near_maximum(seed, -0.003, tmp_path / f"{seed}.vcert", **changes)
        assert (certified.verdict, certified.unchecked_extensions) == ("sat", ())
        assert label in certified.warnings[0]
    assert false_proof_count > 0


@pytest.mark.parametrize(("setting", "extension"), [*INVALID, ("cuts", ValidCuts)])
def test_true_property_is_certified_without_extension(setting, extension, tmp_path):
    path = tmp_path / "proof.vcert"
    result = verify_near_maximum(0, 0.003, path, **{setting: extension})
    assert result.stats.extension_cuts + result.stats.extension_bounds > 0
    assert (result.verdict, result.unchecked_extensions, result.warnings) == ("unsat", (), ())
    exact = enumerate_network(0)
    query = exact.build_query(f"(>= Y_0 {exact.outputs[:, 0].max() + 0.003})")
    assert verifier.check(path, exact.model, query).stands


@pytest.mark.parametrize(("bounds", "is_saved"), [(UnchangedBounds, True), (InvalidBounds, False)])
def test_unchecked_proof_is_not_saved_for_reuse(bounds, is_saved, monkeypatch):
    monkeypatch.setattr(verification, "_MIN_SAVED_WORK", 0)
    exact = enumerate_network(0)
    query = bind_query(
        exact.build_query(f"(>= Y_0 {exact.outputs[:, 0].max() + 0.003})"), exact.model
    )
    evidence = verification.EvidenceOptions(Purpose.SAVED_SEARCH)
    result = verification.verify_query(
        lambda: query, 120, verifier.Settings(bounds=bounds), evidence
    )
    assert (result.verdict, result.proof is not None) == ("unsat", is_saved)
