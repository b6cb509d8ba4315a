"""Gates are read as onnxruntime runs them, and ordinary properties are decided across them."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper
from support.gated import GATE_COUNTS, OnnxBackend, apply_skipping, enumerate_gated_network
from support.models import ROOT, build_graph_model, format_vnnlib, run_vesper

from verifier import (
    InputError,
    Settings,
    box_property,
    export,
    load_model,
    output_range,
    parse_vnnlib,
    robustness,
    verify,
)
from verifier.network.gates.paths import get_gate_scores
from verifier.network.graph import STEP
from verifier.network.nonlinear_operators import PRODUCT
from verifier.search.gated import path_groups
from verifier.spec import gating

FIXTURES = ROOT / "tests" / "fixtures"


def verify_condition(model, ensure, **options):
    return verify(model, box_property([-1, -1], [1, 1], ensure=ensure), 60, Settings(**options))


@pytest.mark.parametrize("network", GATE_COUNTS)
@pytest.mark.parametrize("seed", range(4))
def test_verdicts_equal_enumeration(network, seed):
    case = enumerate_gated_network(network, seed)
    options = {"strategy": "milp"} if seed == 3 else {}
    assert (
        verify_condition(case.model, f"y[0] <= {case.max_output + 0.01}", **options).verdict
        == "unsat"
    )
    violated = verify_condition(
        case.model, f"y[0] <= {case.max_output - 0.01}", attack=False, **options
    )
    assert violated.counterexample.outputs[0] > case.max_output - 0.01


@pytest.mark.parametrize("kind", ["skipping", "exits"])
@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_pytorch_exports_verify(kind, exporter):
    model = load_model(FIXTURES / f"gated_{kind}_{exporter}.onnx")
    outputs = np.array([model.run(x) for x in np.random.default_rng(0).uniform(-1, 1, (2000, 2))])
    differences = outputs[:, 0] - outputs[:, 1]
    assert (
        verify_condition(model, f"y[0] - y[1] <= {np.quantile(differences, 0.99)}").verdict == "sat"
    )
    if kind == "skipping":
        assert verify_condition(model, f"y[0] - y[1] <= {differences.max() + 1}").verdict == "unsat"
    else:
        point = np.array([0.3, -0.2])
        assert verify(model, robustness(point, 0.001), 60).verdict == "unsat"


def test_score_weighted_output_has_products():
    assert PRODUCT in load_model(FIXTURES / "gated_halting_dynamo.onnx").network.kind


def test_gate_that_rounding_flips_is_not_proved():
    """In float32, x + 1000 > 1000 fails for a small x above 0."""
    ops = OnnxBackend(0)
    decision = ops.is_above(ops.add_node("Add", "x", 1000.0), 1000)
    model = ops.build_model(ops.where(decision, 2.0, -2.0))
    query = box_property([1e-5, 0], [1, 1], ensure="y[0] >= 0")
    assert load_model(model).run(np.array([1e-5, 0]))[0] == -2
    assert verify(model, query, 60, Settings(attack=False)).verdict != "unsat"
    assert verify(model, box_property([0.1, 0], [1, 1], ensure="y[0] >= 0"), 60).verdict == "unsat"


@pytest.mark.parametrize("threshold", [0.05, 0.4, 0.9, 0.999])
@pytest.mark.parametrize("reading", ["largest", "first", "logarithm", "sigmoid"])
def test_probability_gate_is_wrong_only_within_its_slack(threshold, reading):
    ops = OnnxBackend(0)
    if reading == "sigmoid":
        probability = ops.add_node("Gather", ops.add_node("Sigmoid", "x"), [0], axis=1)
    else:
        softmax = ops.add_node("LogSoftmax" if reading == "logarithm" else "Softmax", "x")
        first = ops.add_node("Gather", softmax, [0], axis=1)
        probability = first if reading == "first" else ops.add_node("ReduceMax", softmax)
    decision = ops.is_above(probability, np.log(threshold) if reading == "logarithm" else threshold)
    model = load_model(build_graph_model(ops.nodes, {"x": [1, 5]}, [decision], ops.constants))
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(1500, 5)) * rng.uniform(0, 8, (1500, 1))).astype(np.float32)
    (score,), (slack,) = get_gate_scores(model.network, np.flatnonzero(model.network.kind == STEP))
    scores = model.network.evaluate(points)[score]
    decisions = np.array([model.run(point)[0] for point in points], bool)
    assert decisions.any() and (scores[decisions] >= -slack).all()
    assert (scores[~decisions] <= slack).all()
    assert slack < 0.06


def test_repeated_comparison_is_one_gate():
    ops = OnnxBackend(0)
    masks = ops.is_above("x", 0.25), ops.add_node("LessOrEqual", "x", 0.25)
    repeated = ops.is_above(ops.add_node("Cast", masks[0], to=1), 0)
    total = ops.add(*(ops.where(mask, 3.0, -1.0) for mask in (repeated, masks[1])))
    assert verify_condition(ops.build_model(total), "1.9 <= y[0] <= 2.1").verdict == "unsat"


def test_branches_may_reuse_names_and_hold_weights():
    def build_branch(weight):
        nodes = [helper.make_node("Mul", ["x", "w"], ["result"])]
        graph = build_graph_model(nodes, {}, ["result"], {"w": weight}).graph
        graph.output[0].type.tensor_type.elem_type = 1
        return graph

    ops = OnnxBackend(0)
    positive = ops.is_above(ops.add_node("ReduceSum", "x"), 0)
    model = ops.build_model(
        ops.add_node("If", positive, then_branch=build_branch(2.0), else_branch=build_branch(-3.0))
    )
    assert verify_condition(model, "-0.01 <= y[0] + y[1] <= 6.01").verdict == "unsat"
    assert verify_condition(model, "y[0] + y[1] <= 5.9").verdict == "sat"
    fixed = ops.build_model(
        ops.add_node(
            "If", np.array(True), then_branch=build_branch(2.0), else_branch=build_branch(9.0)
        )
    )
    assert verify_condition(fixed, "y[0] <= 2.01").verdict == "unsat"


def test_two_runs_of_a_gated_network_take_independent_paths():
    ops = OnnxBackend(0)
    model = ops.build_model(ops.where(ops.is_above("x", 0), ops.add("x", 5.0), "x"))
    tensors = "(declare-input {} real [1,2]) (declare-output {} real [1,2])"
    box = " ".join(f"(>= {v}[0,{k}] -1.0) (<= {v}[0,{k}] 1.0)" for v in "AB" for k in (0, 1))
    query = f"""(vnnlib-version <2.0>) (declare-network f {tensors.format("A", "Y")})
        (declare-network g (equal-to f) {tensors.format("B", "Z")})
        (assert (and {box} (<= (- A[0,0] B[0,0]) 0.1) (>= (- Y[0,0] Z[0,0]) GAP)))"""
    verdicts = [verify(model, parse_vnnlib(query.replace("GAP", g)), 60) for g in ("5.0", "5.2")]
    assert [result.verdict for result in verdicts] == ["sat", "unsat"]


def test_job_runs_on_a_gated_network(tmp_path):
    case = enumerate_gated_network(apply_skipping, 1)
    onnx.save(case.model, tmp_path / "model.onnx")
    for name, limit in ("a", case.max_output + 0.01), ("b", case.max_output - 0.01):
        (tmp_path / f"{name}.vnnlib").write_text(
            format_vnnlib([(-1, 1)] * 2, 1, f"(>= Y_0 {limit})")
        )
    (tmp_path / "instances.csv").write_text("model.onnx,a.vnnlib,60\nmodel.onnx,b.vnnlib,60\n")
    assert (
        run_vesper("run", tmp_path / "instances.csv", "--out", tmp_path, "--workers", 1).returncode
        == 0
    )
    records = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert {r["property"]: r["verdict"] for r in records} == {
        "a.vnnlib": "unsat",
        "b.vnnlib": "sat",
    }
    with pytest.raises(InputError, match="with gates cannot be exported"):
        export(case.model, tmp_path / "a.vnnlib", tmp_path / "out.mps")


def test_range_of_a_gated_output_is_tight():
    case = enumerate_gated_network(apply_skipping, 6)
    (finding,) = output_range(case.model, lower=[-1, -1], upper=[1, 1], timeout=60).values()
    assert case.max_output <= finding.range.high <= case.max_output + 0.002


@pytest.mark.parametrize("seed", [1, 6])
def test_paths_in_groups_equal_enumeration(seed, monkeypatch):
    case = enumerate_gated_network(apply_skipping, seed)
    monkeypatch.setattr(gating, "enumerate_paths", partial(gating.enumerate_paths, limit=2))
    monkeypatch.setattr(path_groups, "_MAX_GROUP_PATHS", 2)
    assert verify_condition(case.model, f"y[0] <= {case.max_output + 0.01}").verdict == "unsat"
    assert verify_condition(case.model, f"y[0] <= {case.max_output - 0.01}").verdict == "sat"


def test_network_with_a_million_paths_is_decided():
    ops = OnnxBackend(1)
    model = load_model(ops.build_model(apply_skipping(ops, gates=20)))
    points = np.random.default_rng(0).uniform(0.5, 0.52, (200, 2))
    outputs = np.array([model.run(point)[0] for point in points])
    for limit, verdict in (outputs.max() + np.ptp(outputs), "unsat"), (np.median(outputs), "sat"):
        query = box_property([0.5, 0.5], [0.52, 0.52], ensure=f"y[0] <= {limit}")
        assert verify(model, query, 60).verdict == verdict
