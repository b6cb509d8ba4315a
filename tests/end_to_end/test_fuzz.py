"""A short run of the fuzzer, and injected faults that it must detect."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import get_args, get_type_hints

import fuzz
import numpy as np
import pytest
from click.testing import CliRunner
from fuzz import main
from fuzzing import trials
from fuzzing.failures import FAILURES
from fuzzing.graphs import round_to_type
from fuzzing.networks import KINDS, NONLINEAR, NONLINEAR_KINDS, draw_network
from fuzzing.oracle import draw_oracle
from fuzzing.queries import draw_query
from fuzzing.trials import QUERIES_PER_NETWORK, run_trial

import verifier
from verifier import InputError, Result, Settings, Verdict
from verifier.bounds.search_trees import SearchTreeBatch
from verifier.bounds.symbolic import Symbolic
from verifier.network.nonlinear_operators import OPERATORS
from verifier.network.onnx.lowering import lower_model
from verifier.search.milp.callbacks import MilpCallbacks
from verifier.spec import query
from verifier.spec.balls import Ball

BASE_SETTINGS = {"bounds": "symbolic", "threads": 1, "branching": "dependency"}
LINEAR_KINDS = [kind for kind in KINDS if kind not in NONLINEAR_KINDS]
WRONG_PROOFS = "false unsat", "unsat that onnxruntime contradicts"


def list_seeds(network_count, query_count):
    return [QUERIES_PER_NETWORK * n + k for n in range(network_count) for k in range(query_count)]


def iterate_findings(fixed_settings):
    return (
        trial
        for seed in list_seeds(100, 10)
        if (trial := run_trial(seed, fixed_settings, 1, "plain")).fault
    )


def test_short_run_reaches_every_engine_without_findings():
    completed_trials = [
        run_trial(seed, {}, 0.25, LINEAR_KINDS[seed // QUERIES_PER_NETWORK % len(LINEAR_KINDS)])
        for seed in list_seeds(28, 6)
    ]
    assert [(trial.seed, trial.fault) for trial in completed_trials if trial.fault] == []
    assert {(trial.result.verdict, trial.result.decided_by) for trial in completed_trials} >= {
        (verdict, stage)
        for verdict in ("sat", "unsat")
        for stage in ("input-split", "relu-split", "milp")
    }


@pytest.mark.parametrize("failure", FAILURES)
def test_failing_solver_causes_no_wrong_verdict(failure, monkeypatch):
    monkeypatch.setattr(trials, "FAILURES", [failure])
    monkeypatch.setattr(trials, "_FAILING_SHARE", 1)
    completed_trials = (
        run_trial(seed, BASE_SETTINGS | {"strategy": "milp"}, 1, "plain")
        for seed in list_seeds(100, 5)
    )
    affected_trials = (trial for trial in completed_trials if trial.failure)
    assert [next(affected_trials).fault for _ in range(3)] == [None] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_oracle_agrees_with_onnxruntime(kind):
    """The typical error at a random input is small, and no input exceeds the enumerated range."""
    rng = np.random.default_rng(0)
    median_errors = []
    for _ in range(3 if kind in NONLINEAR_KINDS else 9):
        oracle = draw_oracle(rng, kind)
        network = oracle.network
        samples = rng.uniform(network.inputs.lower, network.inputs.upper, (50, oracle.input_count))
        inputs = round_to_type(samples, oracle.input_type)
        actual = oracle.run_default_session(inputs)[:, oracle.input_count :]
        magnitudes = oracle.magnitudes[oracle.input_count :] + 1e-300
        errors = np.abs(actual - network.graph.evaluate(inputs)) / magnitudes
        median_errors.append(np.median(np.fmin(errors, 1)))
        if not network.is_smooth:
            outputs = network.graph.evaluate(samples)
            enumerated = oracle.values[:, oracle.input_count :]
            assert (outputs <= enumerated.max(axis=0) + 1e-4 * magnitudes).all()
            assert (outputs >= enumerated.min(axis=0) - 1e-4 * magnitudes).all()
    assert np.median(median_errors) < 0.01


def test_every_choice_of_every_setting_is_drawn():
    rng = np.random.default_rng(0)
    drawn = [trials.draw_settings(rng, {}) for _ in range(1000)]
    for name in ("strategy", "bounds", "branching"):
        assert {getattr(s, name) for s in drawn} == set(get_args(get_type_hints(Settings)[name]))
    constant = {name for name in vars(Settings()) if len({str(vars(s)[name]) for s in drawn}) == 1}
    undrawn = {"attack", "cuts", "part", "solver_options"}  # `cuts` takes only a user's class
    assert constant == undrawn, "add to trials._EXPLICIT_CHOICES"
    assert not drawn[0].attack


def test_bound_that_is_too_tight_is_detected_and_reproducible(monkeypatch, tmp_path):
    original = Symbolic.__call__

    def tighten_wrongly(method, network, rows, *arguments):
        network = original(method, network, rows, *arguments)
        lower, upper = network.lower[rows], network.upper[rows]
        return network.restrict_rows(rows, lower, upper - 0.02 * (upper - lower))

    monkeypatch.setattr(Symbolic, "__call__", tighten_wrongly)
    finding = next(iterate_findings(BASE_SETTINGS | {"strategy": "milp"}))
    arguments = [f"--seed={finding.seed}", "--count=1", "--set=strategy=milp"]
    arguments += [f"--set={name}={value}" for name, value in BASE_SETTINGS.items()]
    arguments.append("--kind=plain")
    process = CliRunner().invoke(main, [*arguments, "--timeout=60", "--save", str(tmp_path)])
    assert process.exit_code == 1
    assert process.output.startswith(finding.fault)
    assert finding.fault in WRONG_PROOFS
    assert " ".join(arguments) in process.output
    assert (tmp_path / f"{finding.seed}.vnnlib").read_text() == finding.vnnlib


def test_drawn_networks_reach_every_entry_of_the_operator_table():
    rng = np.random.default_rng(0)
    missing_kinds = set(OPERATORS)
    for kind in ("activation", "activation", "singular") * 300:
        with suppress(InputError):  # onnxruntime lacks some operators in float64
            model = draw_network(rng, kind).graph.build_model()
            missing_kinds -= set(lower_model(model)[0].kind.tolist())
        if not missing_kinds:
            break
    assert not missing_kinds


def test_short_nonlinear_run_has_no_findings():
    completed_trials = [run_trial(seed, {}, 0.15, NONLINEAR) for seed in list_seeds(15, 3)]
    assert [(trial.seed, trial.fault) for trial in completed_trials if trial.fault] == []
    assert {trial.result.verdict for trial in completed_trials} >= {"sat", "unsat"}


def test_ball_whose_box_is_too_small_is_detected(monkeypatch):
    list_limits = Ball.list_limits
    monkeypatch.setattr(
        Ball, "list_limits", lambda ball: list_limits(replace(ball, radii=ball.radii / 9))
    )
    faults = (run_trial(seed, BASE_SETTINGS, 0.15, "polynomial").fault for seed in range(1000))
    assert any(fault in WRONG_PROOFS for fault in faults)


def test_cut_that_is_too_deep_is_detected(monkeypatch):
    original = MilpCallbacks.separate

    def deepen_cuts(*arguments):
        return [replace(cut, limit=cut.limit - 0.05) for cut in original(*arguments)]

    monkeypatch.setattr(MilpCallbacks, "separate", deepen_cuts)
    fixed_settings = BASE_SETTINGS | {"strategy": "milp", "ideal_cuts": True}
    assert next(iterate_findings(fixed_settings)).fault in WRONG_PROOFS


def test_split_that_drops_a_child_is_detected(monkeypatch):
    original = SearchTreeBatch.split_leaves

    def drop_one_child(trees, *arguments):
        children = original(trees, *arguments)
        trees.remove_leaves(children[0][::2])
        return children

    monkeypatch.setattr(SearchTreeBatch, "split_leaves", drop_one_child)
    # The checker may reject an incomplete tree first, on a query that is truly `unsat`.
    findings = iterate_findings(BASE_SETTINGS | {"strategy": "phases"})
    assert "false unsat" in (trial.fault for trial in findings)


def test_counterexample_that_was_not_replayed_is_detected(monkeypatch):
    monkeypatch.setattr(query, "is_satisfied", lambda *_: True)
    assert next(iterate_findings(BASE_SETTINGS)).fault == "false sat"


def test_float64_queries_distinguish_real_and_floating_point_claims():
    """Proofs over the reals allow for float64 rounding, so `judge_unsat` is called directly."""
    rng = np.random.default_rng(0)
    oracles = (draw_oracle(rng, "float64") for _ in range(10))
    queries = (draw_query(oracle, rng) for oracle in oracles for _ in range(20))
    faults = ((drawn.judge_unsat(True), drawn.judge_unsat(False)) for drawn in queries)
    assert (None, "unsat that onnxruntime contradicts") in faults


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "float64"])
def test_proof_without_the_error_model_is_detected(kind, monkeypatch):
    verify = verifier.verify

    def verify_over_the_reals(model, query, timeout, settings, **keywords):
        return verify(model, query, timeout, replace(settings, arithmetic="real"), **keywords)

    monkeypatch.setattr(verifier, "verify", verify_over_the_reals)
    fixed_settings = BASE_SETTINGS | {"arithmetic": "auto"}
    completed_trials = (run_trial(seed, fixed_settings, 0.3, kind) for seed in list_seeds(30, 10))
    faults = (trial.fault for trial in completed_trials if not trial.query.is_typed)
    assert "unsat that onnxruntime contradicts" in faults


@pytest.mark.parametrize(
    ("arithmetic", "expected_faults"),
    [
        ("auto", {None, "false unsat", "unsat that onnxruntime contradicts"}),
        ("real", {None, "false unsat"}),
    ],
)
def test_only_floating_point_unsat_is_judged_by_onnxruntime(
    arithmetic, expected_faults, monkeypatch
):
    result = Result(Verdict.UNSAT, arithmetic="real")
    monkeypatch.setattr(verifier, "verify", lambda *_, **__: result)
    fixed_settings = {"arithmetic": arithmetic}
    assert {
        run_trial(seed, fixed_settings, 1, "offset").fault for seed in list_seeds(3, 20)
    } == expected_faults


def test_typed_constant_that_is_read_as_float64_is_detected(monkeypatch):
    parse_vnnlib = verifier.parse_vnnlib

    def parse_as_real(text):
        return parse_vnnlib(re.sub(r"float\d+", "real", text))

    monkeypatch.setattr(verifier, "parse_vnnlib", parse_as_real)
    assert next(iterate_findings(BASE_SETTINGS)).query.is_typed


def test_interrupted_run_reports_its_count(monkeypatch):
    def run_until_interrupt(seed, *arguments):
        if seed == 3:
            raise KeyboardInterrupt
        return run_trial(seed, *arguments)

    monkeypatch.setattr(fuzz, "run_trial", run_until_interrupt)
    assert "\n3 queries, " in CliRunner().invoke(main, ["--count=10"]).output
