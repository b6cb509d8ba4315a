"""The checker's bounds on unrelaxed networks, and the step `nonlinear-boxes`."""

import copy

import numpy as np
import pytest
from support.certificates import create_certificate, mutate_value
from support.models import build_dense_model, format_vnnlib
from support.nonlinear_boxes import (
    INPUT_COUNT,
    build_gated_model,
    build_mixed_problem,
    build_square_query,
    draw_boxes,
    evaluate_on_grid,
    sample_box,
)

import verifier
from verifier import Settings
from verifier.checker import nonlinear_boxes
from verifier.checker.box_relaxation import BoxRelaxation, LayeredModel
from verifier.checker.certificate import check_certificate, compute_digests
from verifier.checker.proof import ProofChecker
from verifier.network.nonlinear_operators import OPERATORS
from verifier.packing import pack, unpack
from verifier.spec.query import bind_query

MODEL = build_gated_model()


def check_fields(fields, query, model=MODEL):
    bound = bind_query(query, model)
    return check_certificate(pack(fields | compute_digests(bound, None)), bound, None)


@pytest.fixture(autouse=True)
def limit_residue(monkeypatch):
    """A false claim is then rejected sooner."""
    monkeypatch.setattr(nonlinear_boxes, "_MIN_EXTRA_BOXES", 50)
    monkeypatch.setattr(nonlinear_boxes, "_MAX_EXTRA_BOXES", 1)


@pytest.fixture(scope="module")
def proof(tmp_path_factory):
    """The certificate, the query that it proves, and a false one with a lower threshold."""
    outputs = evaluate_on_grid(MODEL)
    limit = np.median(outputs[:, 1])
    maximum = outputs[outputs[:, 1] < limit, 0].max()
    true_query, false_query = (
        build_square_query(f"(>= Y_0 {maximum + offset})", f"(<= Y_1 {limit})")
        for offset in (0.02, -1e-4)
    )
    fields = create_certificate(tmp_path_factory.mktemp("proof"), MODEL, true_query)
    assert [step["do"] for step in fields["goals"][0]] == ["begin", "nonlinear-boxes"]
    return fields, true_query, false_query


@pytest.mark.parametrize("kind", OPERATORS, ids=lambda kind: OPERATORS[kind].name)
def test_relaxation_encloses_samples(kind):
    rng = np.random.default_rng(kind)
    problem = build_mixed_problem(kind, kind)
    checker = ProofChecker(problem, lambda case: case.box, True, lambda: None)
    model = LayeredModel(
        checker._build_initial_state(np.arange(2)).system, problem.network.starts, None
    )
    boxes = draw_boxes(8, rng)
    weights = rng.uniform(size=(3, len(boxes)))
    with np.errstate(all="ignore"):
        relaxation = BoxRelaxation(model, np.arange(INPUT_COUNT), boxes)
        forms = relaxation.bound_atom_sums(weights, np.arange(len(boxes)))
    assert relaxation.is_valid[:4].all() and np.isnan(forms[~relaxation.is_valid]).all()
    for index in np.flatnonzero(relaxation.is_valid):
        points, values, atoms = sample_box(problem, boxes[index], rng)
        values = np.r_[values, atoms]
        assert (relaxation.lower[:, [index]] <= values).all()
        assert (values <= relaxation.upper[:, [index]]).all()
        assert (forms[index, 0] + points @ forms[index, 1:] <= weights[:, index] @ atoms).all()


def test_proof_stands_only_for_a_true_claim(proof):
    fields, true_query, false_query = proof
    assert check_fields(fields, true_query).stands
    assert "is not refuted" in check_fields(fields, false_query).reason


def change_blocks(fields, name, change):
    fields = copy.deepcopy(fields)
    step = fields["goals"][0][1]
    blocks = map(unpack, step["blocks"])
    step["blocks"] = [pack(block | {name: change(block[name])}) for block in blocks]
    return fields


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("hulls", lambda hulls: hulls[:, [0, 0]], "crossed|not refuted"),
        ("hulls", lambda hulls: hulls[:, ::-1], "crossed"),
        ("open", np.zeros_like, "not refuted"),
        ("weights", lambda weights: -1 - weights, "negative"),
        ("links", lambda links: links | 1, "each half once"),
    ],
)
def test_changed_tree_does_not_prove_a_false_claim(proof, name, change, reason):
    fields, _, false_query = proof
    check = check_fields(change_blocks(fields, name, change), false_query)
    assert any(part in check.reason for part in reason.split("|"))


def test_mutated_proof_does_not_prove_a_false_claim(proof):
    fields, _, false_query = proof
    rng = np.random.default_rng(0)
    begin, step = fields["goals"][0]
    for _ in range(20):
        blocks = mutate_value(step["blocks"], rng)
        goals = [[begin, step | {"blocks": blocks}]]
        assert not check_fields(fields | {"goals": goals}, false_query).stands


@pytest.mark.parametrize(
    ("scale", "threshold"), [(1, np.tanh(1) + 4e-7), (3e38, 2)], ids=["rounding", "overflow"]
)
def test_real_proof_does_not_cover_the_runtime(scale, threshold, tmp_path):
    model = build_dense_model([([[scale]], [0]), ([[1]], [0])], "Tanh")
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1)], 1, f"(>= Y_0 {threshold})"))
    fields = create_certificate(tmp_path, model, query, Settings(arithmetic="real"))
    assert fields["goals"][0][-1]["do"] == "nonlinear-boxes"
    assert not check_fields(fields | {"arithmetic": "float32"}, query, model).stands
