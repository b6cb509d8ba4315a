"""Every engine's `unsat` has a valid certificate, and no false claim is accepted."""

import copy

import numpy as np
import pytest
from support.batches import build_scaled_relu
from support.certificates import (
    CERTIFIED_SETTINGS,
    DEEP_NETWORK,
    MAX_OUTPUT,
    build_threshold_query,
    create_certificate,
    mutate_value,
)
from support.models import build_dense_model, draw_layers, format_vnnlib

import verifier
from verifier import Settings
from verifier.checker.certificate import check_certificate, compute_digests
from verifier.packing import pack, unpack
from verifier.search.input_split import engine as input_split
from verifier.search.milp import solving
from verifier.search.neuron_split import cut_selection
from verifier.solvers.model import SolverResult, Status
from verifier.spec.query import bind_query


def check_fields(fields, model, query):
    """Check the certificate `fields`, with its digests replaced by those of `model` and `query`."""
    bound = bind_query(query, model)
    return check_certificate(pack(fields | compute_digests(bound, None)), bound, None)


def list_steps(fields, action=None):
    return [step for goal in fields["goals"] for step in goal if action in (None, step["do"])]


@pytest.fixture(scope="module", params=["boxes", "phases", "trees"])
def proof(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("proof")
    return create_certificate(
        directory,
        DEEP_NETWORK.model,
        build_threshold_query(0.002),
        CERTIFIED_SETTINGS[request.param][0],
    )


@pytest.mark.parametrize(
    ("settings", "action"), CERTIFIED_SETTINGS.values(), ids=CERTIFIED_SETTINGS
)
def test_certificate_is_valid_only_for_a_true_claim(settings, action, tmp_path):
    fields = create_certificate(
        tmp_path, DEEP_NETWORK.model, build_threshold_query(0.002), settings
    )
    check = check_fields(fields, DEEP_NETWORK.model, build_threshold_query(0.002))
    assert list_steps(fields, action)
    assert (check.stands, check.arithmetic == "real") == (True, settings.arithmetic == "real")
    assert not check_fields(fields, DEEP_NETWORK.model, build_threshold_query(-1e-4)).stands


def test_different_network_is_rejected(proof):
    *hidden, (weights, bias) = DEEP_NETWORK.layers
    raised = build_dense_model([*hidden, (weights, bias + 0.0021)])
    assert (
        "another network"
        in check_certificate(
            pack(proof), bind_query(build_threshold_query(0.002), raised), None
        ).reason
    )
    assert not check_fields(proof, raised, build_threshold_query(0.002)).stands


def test_wider_box_and_additional_disjunct_are_rejected(proof):
    wider = verifier.parse_vnnlib(format_vnnlib([(-3, 3)] * 3, 1, f"(>= Y_0 {MAX_OUTPUT + 0.002})"))
    either = DEEP_NETWORK.build_query(f"(or (>= Y_0 {MAX_OUTPUT + 0.002}) (<= Y_0 {MAX_OUTPUT}))")
    for query in (wider, either):
        assert verifier.verify(DEEP_NETWORK.model, query).verdict == "sat"
        assert not check_fields(proof, DEEP_NETWORK.model, query).stands


def test_missing_goal_or_final_step_is_rejected(proof):
    for index in range(len(proof["goals"])):
        goals = copy.deepcopy(proof["goals"])
        goals[index].pop()
        assert not check_fields(
            proof | {"goals": goals}, DEEP_NETWORK.model, build_threshold_query(0.002)
        ).stands
    assert not check_fields(
        proof | {"goals": proof["goals"][:-1]}, DEEP_NETWORK.model, build_threshold_query(0.002)
    ).stands


def test_removed_leaf_or_tightened_claim_is_rejected(tmp_path):
    fields = create_certificate(
        tmp_path, DEEP_NETWORK.model, build_threshold_query(0.002), CERTIFIED_SETTINGS["trees"][0]
    )
    split_steps = [step for step in list_steps(fields, "trees") if len(step["parents"])]
    assert split_steps
    for step in split_steps:
        unsplit = {name: step[name][:-1] for name in ("parents", "splits")}
        changes = [
            {"choices": step["choices"][:-1]},
            unsplit | {"choices": step["choices"][:-2]},
            {"choices": np.r_[step["choices"][:-1], -1]},
            {"claims": step["claims"] + 0.5},
        ]
        for change in changes:
            original = dict(step)
            step.update(change)
            assert not check_fields(
                fields, DEEP_NETWORK.model, build_threshold_query(0.002)
            ).stands, change
            step.update(original)


def test_removed_box_is_rejected(tmp_path):
    fields = create_certificate(tmp_path, DEEP_NETWORK.model, build_threshold_query(0.002))
    step = list_steps(fields, "boxes")[0]
    division = unpack(step["division"])
    step["division"] = pack(division | {"axes": np.r_[-1, division["axes"][1:]]})
    assert (
        "box 0 is not refuted"
        in check_fields(fields, DEEP_NETWORK.model, build_threshold_query(0.002)).reason
    )


def test_mutated_certificate_never_proves_a_false_property(proof):
    rng = np.random.default_rng(0)
    bound = bind_query(build_threshold_query(-1e-4), DEEP_NETWORK.model)
    for _ in range(150):
        mutated = proof | {"goals": mutate_value(proof["goals"], rng)}
        assert not check_certificate(pack(mutated), bound, None).stands


def test_real_proof_is_rejected_as_a_float32_proof(tmp_path):
    fields = create_certificate(
        tmp_path, DEEP_NETWORK.model, build_threshold_query(2e-6), Settings(arithmetic="real")
    )
    assert check_fields(fields, DEEP_NETWORK.model, build_threshold_query(2e-6)).stands
    assert not check_fields(
        fields | {"arithmetic": "float32"}, DEEP_NETWORK.model, build_threshold_query(2e-6)
    ).stands


@pytest.mark.parametrize("activation", ["Sigmoid", "Tanh"])
def test_envelopes_are_checked(activation, tmp_path):
    model = build_dense_model(draw_layers(1, (2, 6, 6, 1)), activation)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * 2), -1).reshape(-1, 2)
    maximum = max(map(verifier.load_model(model).run, grid))[0]
    holds, fails = (
        verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 1, f"(>= Y_0 {maximum + offset})"))
        for offset in (0.003, -1e-4)
    )
    fields = create_certificate(tmp_path, model, holds, Settings(strategy="phases"))
    assert not check_fields(fields, model, fails).stands
    for step in list_steps(fields, "envelope"):
        step["band"] = step["band"] / 2
    assert "leaves its band" in check_fields(fields, model, holds).reason


def test_cuts_are_checked_and_can_be_reused(tmp_path, monkeypatch):
    monkeypatch.setattr(cut_selection, "_MIN_GAIN", -1)
    model = build_dense_model(draw_layers(0, (20, 12, 12, 1)))
    settings = CERTIFIED_SETTINGS["phases"][0]
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 20, 1, "(>= Y_0 3)"))
    fields = create_certificate(tmp_path, model, query, settings)
    repeated = verifier.verify(model, query, 60, settings, reuse=tmp_path / "proof.vcert")
    assert (repeated.decided_by, repeated.stats.phase_splits) == ("reuse", 0)
    step = list_steps(fields, "cuts")[0]
    step["constants"] = step["constants"] + 1e-3
    assert "a cut does not hold" in check_fields(fields, model, query).reason


def test_merged_neurons_and_exact_ties_are_checked(tmp_path):
    rows = [[1, 2], [-1, -2], [1, 2]], [0, 0, 0]
    model = build_dense_model([rows, ([[2, -1, -1]], [0])])  # y = x0 + 2 x1
    query = format_vnnlib([(-1, 1)] * 2, 1, "(>= Y_0 (+ X_0 X_1 X_1 0.001))")
    fields = create_certificate(tmp_path, model, verifier.parse_vnnlib(query))
    assert any(step["twin"].any() for step in list_steps(fields, "reduce"))
    strict, reached = (
        verifier.parse_vnnlib(format_vnnlib([(-1, 1)], 1, f"({sign} Y_0 X_0)"))
        for sign in ("<", "<=")
    )
    fields = create_certificate(tmp_path, build_scaled_relu(1.0), strict)
    assert list_steps(fields, "ties")
    assert not check_fields(fields, build_scaled_relu(1.0), reached).stands


def test_sparse_networks_and_several_boxes_are_certified(tmp_path, monkeypatch):
    monkeypatch.setattr(input_split, "_MAX_DENSE_NEURONS", 12)
    sides = (f"(and ({sign} X_0 0.1) (>= Y_0 {MAX_OUTPUT + 0.01}))" for sign in ("<=", ">="))
    fields = create_certificate(
        tmp_path, DEEP_NETWORK.model, DEEP_NETWORK.build_query(f"(or {' '.join(sides)})")
    )
    assert len(list_steps(fields, "begin")) == 2
    assert any(len(step["at"]) for step in list_steps(fields, "split"))


def test_false_infeasibility_from_a_solver_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(
        solving, "load_solver", lambda _: lambda *_: SolverResult(Status.INFEASIBLE)
    )
    settings = Settings(strategy="milp", solver="scip", bounds="symbolic", attack=False)
    assert (
        verifier.verify(DEEP_NETWORK.model, build_threshold_query(-0.01), 60, settings).verdict
        == "unsat"
    )
    result = verifier.verify(
        DEEP_NETWORK.model, build_threshold_query(-0.01), 60, settings, certificate=tmp_path / "c"
    )
    assert result.verdict == "sat"
    assert (
        verifier.check(tmp_path / "c", DEEP_NETWORK.model, build_threshold_query(-0.01)).verdict
        == "sat"
    )
    assert not verifier.check(
        tmp_path / "c", DEEP_NETWORK.model, build_threshold_query(0.01)
    ).stands


def test_missing_certificate_gives_a_warning(tmp_path):
    settings = Settings(part=(0, 2))
    result = verifier.verify(
        DEEP_NETWORK.model, build_threshold_query(1), settings=settings, certificate=tmp_path / "c"
    )
    assert (result.verdict, result.certificate, [*tmp_path.iterdir()]) == ("unsat", None, [])
    assert result.warnings == ("no certificate was made: only a part of the query was decided",)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x80\x04K\x01.",
        pack([1]),
        pack({"kind": "vesper-certificate", "format": 1})[:-3],
        pack({"kind": "vesper-certificate", "format": 1}),
        pack([[]] * 5_000_001),
    ],
    ids=["empty", "pickle", "list", "truncated", "bare", "bomb"],
)
def test_malformed_certificate_is_rejected(data):
    assert not check_certificate(
        data, bind_query(build_threshold_query(1), DEEP_NETWORK.model), None
    ).stands
