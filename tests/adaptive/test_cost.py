"""The cost analysis, against enumeration and onnxruntime."""

import json

import numpy as np
import onnx
import pytest
from support.audits import collect_findings, format_verdicts
from support.gated import (
    GATE_COUNTS,
    OnnxBackend,
    apply_early_exit,
    apply_skipping,
    enumerate_gated_network,
)
from support.models import ROOT, build_dense_model, draw_layers, run_vesper

from verifier import InputError, Settings, cost, load_model, run_costs
from verifier.adaptive import proof
from verifier.adaptive.cost_model import load_cost_model

FIXTURES = ROOT / "tests" / "fixtures"
EXAMPLES = ROOT / "configs" / "adaptive"
DIGITS = np.loadtxt(EXAMPLES / "digits.csv", delimiter=",")[:, 1:]
SQUARE = {"box": (-1, 1), "timeout": 60}


@pytest.mark.parametrize("network", GATE_COUNTS)
@pytest.mark.parametrize("seed", [2, 3, 6, 9])
@pytest.mark.parametrize("strategy", ["auto", "milp"])
def test_worst_cost_and_bound_equal_enumeration(network, seed, strategy, monkeypatch):
    if strategy == "milp":  # the binaries must decide it alone
        monkeypatch.setattr(proof, "_MIN_MILP_TIME_SLICE", 60)
        monkeypatch.delattr(proof.GateAnalysis, "branch_on_gate")
    case = enumerate_gated_network(network, seed)
    result = cost(case.model, **SQUARE, settings=Settings(strategy=strategy, attack=False))
    assert result.worst.cost == result.bound == max(case.costs)
    assert result.nominal.cost in case.costs and result.reason is None


@pytest.mark.parametrize("network", GATE_COUNTS)
def test_attack_and_replay_equal_enumeration(network):
    for seed in (2, 3, 6, 9):
        case = enumerate_gated_network(network, seed)
        assert cost(case.model, **SQUARE).attack.cost == max(case.costs)
    cost_model = load_cost_model(case.model)
    points = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    assert {cost_model.measure_cost(point) for point in points} == case.costs


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
@pytest.mark.parametrize(
    ("kind", "possible"),
    [("skipping", {6, 22, 38, 54}), ("exits", {22, 44, 66}), ("halting", {20, 30, 40, 50, 60})],
)
def test_pytorch_exports_cost_their_multiply_adds(kind, possible, exporter):
    path = FIXTURES / f"gated_{kind}_{exporter}.onnx"
    cost_model = load_cost_model(path)
    rng = np.random.default_rng(1)
    observed = set()
    for centre in rng.uniform(-6, 6, (4, 2)):
        sampled = {
            cost_model.measure_cost(centre + step) for step in rng.uniform(-0.5, 0.5, (60, 2))
        }
        result = cost(path, centre, 0.5, timeout=60, settings=Settings(attack=False))
        assert max(sampled) <= result.worst.cost == result.bound
        observed |= sampled
    assert len(observed) > 1 and observed <= possible


@pytest.mark.parametrize("name", ["skipping", "early-exit"])
def test_attack_cost_exceeds_noise_cost_on_digits(name):
    results = [
        cost(EXAMPLES / f"{name}.onnx", x, 0.05, box=(0, 1), timeout=60) for x in DIGITS[6:12]
    ]
    assert sum(r.attack.cost for r in results) > sum(r.noise.cost for r in results)
    assert all(result.is_exact for result in results)
    for result, x in zip(results, DIGITS[6:], strict=False):
        assert np.abs(result.worst.inputs - x).max() <= 0.05 + 1e-12


def test_penalty_trades_cost_for_distance():
    point = DIGITS[0]
    options = {"box": (0, 1), "timeout": 60}
    weak, strong, free = (
        cost(EXAMPLES / "early-exit.onnx", point, **options, penalty=weight)
        for weight in (1e-4, 1.0, None)
    )
    assert weak.attack.cost == weak.nominal.cost < strong.attack.cost == strong.bound
    assert strong.noise.cost < strong.attack.cost
    assert 0 < strong.attack.distance < free.attack.distance / 2


def test_budget_holds_is_violated_or_stays_undecided():
    case = enumerate_gated_network(apply_skipping, 2)
    worst = max(case.costs)
    assert cost(case.model, **SQUARE, budget=worst).status == "holds"
    assert cost(case.model, **SQUARE, budget=worst - 1).status == "violated"
    timed_out = cost(case.model, box=(-1, 1), budget=worst, timeout=1e-9)
    assert (timed_out.status, timed_out.reason) == ("undecided", "the time limit was reached")
    assert timed_out.bound > worst


def build_score_model():
    """Outputs the two input coordinates as scores, and logits. Its caller takes the decisions."""
    ops = OnnxBackend(0)
    first = ops.add_node("Gemm", "x", np.array([[1.0], [0.0]]))
    second = ops.add_node("Gemm", "x", np.array([[0.0], [1.0]]))
    logits = ops.add_node("Gemm", "x", np.array([[2.0, 0, 0], [0, 2.0, 0]]))
    return ops.build_model(first, second, logits), first, second, logits


@pytest.mark.parametrize(
    ("kind", "assume", "expected"),
    [
        ("skip", (), 1.3),
        ("skip", "x[0] + x[1] <= 0.9", 1.2),
        ("exit", "x[1] >= 0.6", 1.1),
        ("exit", "x[0] >= 0.6", 1.0),
        ("halt", "x[0] + x[1] >= 0.6", 1.1),
        ("halt", "x[0] + x[1] >= 0.4", 1.3),
    ],
)
def test_gates_file_defines_costs(kind, assume, expected):
    model, *scores, _ = build_score_model()
    gates = [
        {"tensor": t, "threshold": 0.5, "cost": c} for t, c in zip(scores, (0.1, 0.2), strict=True)
    ]
    specification = {"kind": kind, "base": 1, "gates": gates}
    result = cost(model, **SQUARE, assume=assume, gates=specification, budget=expected)
    assert result.worst.cost == result.bound == expected and result.status == "holds"


@pytest.mark.parametrize(
    ("score", "lowest"), [("max", 1.6), ("margin", 1.2), ("confidence", 0.666)]
)
def test_exit_scores_use_logits(score, lowest):
    """The logits are (2 x0, 2 x1, 0), and each score is lowest at x = (0.8, 0.2)."""
    model, *_, logits = build_score_model()
    for threshold, expected in (lowest - 0.015, 0), (lowest + 0.015, 1):
        gate = {"tensor": logits, "score": score, "threshold": threshold, "cost": 1}
        options = {"gates": {"kind": "exit", "gates": [gate]}, "settings": Settings(attack=False)}
        result = cost(model, box=([0.8, -1], [1, 0.2]), timeout=60, **options)
        assert result.worst.cost == result.bound == expected


def test_gates_file_reuses_model_gates():
    case = enumerate_gated_network(apply_skipping, 6)
    scores = [node.input[0] for node in case.model.graph.node if node.op_type == "Greater"]
    ends = [node.input[1] for node in case.model.graph.node if node.op_type == "Where"]
    gates = [{"tensor": s, "threshold": 0, "until": e} for s, e in zip(scores, ends, strict=True)]
    result = cost(case.model, **SQUARE, gates={"kind": "skip", "gates": gates})
    assert result.worst.cost == result.bound == max(case.costs)


def test_gates_file_names_gates_inside_ifs():
    case = enumerate_gated_network(apply_early_exit, 3)
    graph = enumerate_gated_network(apply_early_exit, 3).model.graph
    gates = []
    while (last := graph.node[-1]).op_type != "Gemm":
        if last.op_type == "Identity" and (last := graph.node[-2]).op_type != "If":
            break
        gates.append({"tensor": last.input[0], "cost": 18})
        graph = next(attribute.g for attribute in last.attribute if attribute.name == "else_branch")
    result = cost(case.model, **SQUARE, gates={"kind": "exit", "base": 18, "gates": gates})
    assert len(gates) == 3 and result.worst.cost == result.bound == max(case.costs)


def test_gate_at_its_threshold_counts_both_ways():
    ops = OnnxBackend(0)
    model = ops.build_model(
        ops.where(ops.is_above(ops.add_node("ReduceMax", "x"), 1), ops.add_dense("x", 2, 2), "x")
    )
    result = cost(model, **SQUARE, budget=0)
    assert (result.worst.cost, result.bound, result.status) == (0, 4, "undecided")
    assert "tie" in result.reason


def test_cheapest_path_counts_when_no_input_is_known_yet():
    ops = OnnxBackend(0)
    model = ops.build_model(
        ops.where(ops.is_above("x", 0), ops.add_node("MatMul", "x", np.ones((2, 2))), "x")
    )
    options = {"settings": Settings(strategy="milp", attack=False), "point": [1, 1], **SQUARE}
    gates = build_exit_gates(model.graph.node[0].output[0], cost=100) | {"kind": "skip"}
    assume = [
        "2 * x[0] + x[1] <= -1.5",
        "x[0] + 2 * x[1] <= -1.5",
        "x[0] - x[1] <= 0.1",
        "x[1] - x[0] <= 0.1",
    ]
    result = cost(model, assume=assume, gates=gates, **options)
    assert (result.nominal.cost, result.worst.cost, result.bound) == (100, 0, 0)


def test_score_that_overflows_decides_nothing():
    """Over the reals the score is above 0. In float32 it is -inf, so the block runs."""
    ops = OnnxBackend(0)
    huge = ops.add_node("Mul", ops.add_relu(ops.add_node("Mul", ops.add("x", -100.0), 1e19)), 1e20)
    score = ops.add_node("Sub", 1e37, ops.add_node("Mul", ops.add_relu(huge), 1e-3))
    model = ops.build_model(ops.where(ops.is_above(score, 0), "x", ops.add_dense("x", 2, 2)))
    options = {"point": [100.25, 100.25], "box": (100.25, 101), "settings": Settings(attack=False)}
    assert load_cost_model(model).measure_cost(np.full(2, 101.0)) == 4
    assert cost(model, **options, timeout=2).bound == 4


def build_unsupported_gate_model():
    ops = OnnxBackend(0)
    return ops.build_model(
        ops.where(ops.is_above(ops.add_node("Acos", "x"), 0), ops.add_dense("x", 2, 2), "x"), "x"
    )


def build_straight_through_model():
    ops = OnnxBackend(0)
    soft = ops.add_node("Sigmoid", "x")
    mask = ops.add(
        ops.add_node("Sub", ops.add_node("Cast", ops.is_above(soft, 0.5), to=1), soft), soft
    )
    return ops.build_model(ops.add_node("Mul", mask, ops.add_dense("x", 2, 2)))


def build_einsum_model():
    ops = OnnxBackend(0)
    result = ops.add_node("Einsum", "x", np.eye(2), equation="ij,jk->ik")
    return ops.build_model(ops.where(ops.is_above("x", 0), result, "x"))


def build_exit_gates(tensor, **more):
    return {"kind": "exit", "gates": [{"tensor": tensor, "cost": 1, **more}]}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            build_dense_model(draw_layers(0, (2, 3, 1))),
            SQUARE,
            "no gate in it skips any computation",
        ),
        (build_unsupported_gate_model(), SQUARE, r"gate '\w+' cannot be read, because of .*Acos"),
        (build_straight_through_model(), SQUARE, "no gate in it skips any computation"),
        (build_einsum_model(), SQUARE, r"\(Einsum\): its multiply-adds cannot be counted"),
        (None, {}, "give a point and a radius, or a box"),
        (None, {"point": [0, 0, 0], "radius": 1}, "has 3 numbers, but the model has 2"),
        (None, {"point": [0, 2], **SQUARE}, "input 1, at 2, is not from -1 to 1"),
        (None, {**SQUARE, "assume": "y[0] > 0"}, "only to the inputs"),
        (None, {**SQUARE, "assume": "x[0] > 2"}, "no input meets"),
        (None, {**SQUARE, "budget": float("nan")}, "the budget must be finite"),
        (None, {**SQUARE, "settings": Settings(part=(0, 2))}, "cannot be divided"),
        (
            None,
            {**SQUARE, "gates": build_exit_gates("t11x", threshold=0)},
            "no tensor 't11x'.*mean 't11'",
        ),
        (None, {**SQUARE, "gates": build_exit_gates("t2")}, "is a threshold missing"),
        (None, {**SQUARE, "gates": build_exit_gates("t2", treshold=0)}, "did you mean 'threshold'"),
    ],
)
def test_invalid_input_is_reported(model, options, message):
    with pytest.raises(InputError, match=message):
        cost(model or enumerate_gated_network(apply_skipping, 2).model, **options)


def test_cost_command_reports_budgets(tmp_path):
    case = enumerate_gated_network(apply_skipping, 2)
    job = tmp_path / "job.yaml"
    onnx.save(case.model, tmp_path / "net.onnx")
    (tmp_path / "points.csv").write_text("0,0\n0.5,0.5\n")
    job.write_text("""analyses:
  - {name: "[bold]square", network: net.onnx, box: [[-1, 1], [-1, 1]], budget: 43}
  - {network: net.onnx, around: {points: points.csv, radius: [0, 2], clip: [-1, 1]}, budget: 44}
""")
    process = run_vesper("cost", job, "--json", tmp_path / "out.json")
    assert process.returncode == 1 and "[bold]square [box]: an input costs 44" in process.stdout
    box_analysis, around = json.loads((tmp_path / "out.json").read_text())["analyses"]
    assert [result["status"] for result in around["results"]] == ["holds"] * 4
    (result,) = box_analysis["results"]
    assert (
        load_cost_model(load_model(case.model)).measure_cost(np.array(result["worst"]["inputs"]))
        == 44
    )
    job.write_text("analyses:\n  - {network: net.onnx, box: [[0, 1], [0, 1]], budget: }\n")
    with pytest.raises(InputError, match=r"job\.yaml:2: .*'budget' is empty"):
        run_costs(job)


def test_audit_checks_cost_budget(tmp_path):
    """The block runs where the model's first input, (speed - 10) / -5, is above 0.5."""
    ops = OnnxBackend(0)
    runs = ops.is_above(ops.add_node("Gather", "x", [0], axis=1), 0.5)
    model = ops.build_model(ops.add_dense(ops.where(runs, ops.add_dense("x", 2, 2), "x"), 2, 1))
    signals = {
        "inputs": {"speed": {"range": [0, 20], "mean": 10, "scale": -5}, "gap": {"range": [0, 1]}},
        "outputs": {"accel": {}},
    }
    requirements = [
        {"cost": 6},
        {"cost": 5},
        {"cost": 2, "when": "speed >= 7.6"},
        {"cost": 2, "when": "speed + gap >= 8.6"},
        {"cost": 2, "when": "speed + gap >= 8.4"},
        {"cost": 0.5, "gates": {"kind": "skip", "gates": [{"tensor": runs, "cost": 0.5}]}},
    ]
    findings = collect_findings(tmp_path, model, requirements, **signals)
    assert format_verdicts(findings) == "holds violated holds holds violated holds"
    assert 7.4 <= findings[4].counterexample.states[0].inputs["speed"] < 7.5
    with pytest.raises(InputError, match="linear in the network's inputs"):
        collect_findings(tmp_path, model, [{"cost": 2, "when": "accel >= 0"}], **signals)
