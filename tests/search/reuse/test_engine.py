"""Reusing an earlier search saves work, and never changes a verdict."""

import numpy as np
import onnx
import pytest
from support.batches import (
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    read_records,
    write_example_files,
    write_job,
)
from support.certificates import (
    CERTIFIED_SETTINGS,
    DEEP_NETWORK,
    build_threshold_query,
    create_certificate,
    mutate_value,
)
from support.models import build_dense_model

import verifier
from verifier import InputError
from verifier.api import verification
from verifier.packing import pack
from verifier.search import scheduler

PHASES = CERTIFIED_SETTINGS["phases"][0].with_changes({"attack": False})


@pytest.fixture(autouse=True)
def _disable_milp(monkeypatch):
    """The MILP would decide these small networks, and it records no tree to reuse."""
    monkeypatch.setattr(scheduler, "_MAX_LONG_MILP_RELUS", -1)


def perturb_model(change, shift=0.0):
    rng = np.random.default_rng(0)
    layers = [(w * (1 + change * rng.normal(size=w.shape)), b) for w, b in DEEP_NETWORK.layers]
    return build_dense_model([*layers[:-1], (layers[-1][0], layers[-1][1] + shift)])


@pytest.mark.parametrize("engine", ["phases", "trees"])
def test_small_weight_change_needs_few_new_splits_and_is_certified(engine, tmp_path):
    settings = CERTIFIED_SETTINGS[engine][0]
    earlier = tmp_path / "proof.vcert"
    create_certificate(tmp_path, DEEP_NETWORK.model, build_threshold_query(0.02), settings)
    baseline = verifier.verify(perturb_model(1e-4), build_threshold_query(0.02), 60, PHASES)
    repeated = verifier.verify(
        perturb_model(1e-4),
        build_threshold_query(0.02),
        60,
        settings,
        reuse=earlier,
        certificate=tmp_path / "new",
    )
    assert (repeated.verdict, repeated.decided_by, repeated.warnings) == ("unsat", "reuse", ())
    assert repeated.stats.phase_splits < baseline.stats.phase_splits / 2
    assert verifier.check(tmp_path / "new", perturb_model(1e-4), build_threshold_query(0.02)).stands


@pytest.mark.parametrize("engine", ["phases", "trees"])
def test_reused_steps_are_verified_again(engine, tmp_path):
    fields = create_certificate(
        tmp_path, DEEP_NETWORK.model, build_threshold_query(0.02), CERTIFIED_SETTINGS[engine][0]
    )
    rng = np.random.default_rng(0)
    raised = verifier.load_model(perturb_model(0, 0.021))
    for index in range(25):
        goals = mutate_value(fields["goals"], rng) if index else fields["goals"]
        (tmp_path / "hints").write_bytes(pack(fields | {"goals": goals}))
        result = verifier.verify(
            raised, build_threshold_query(0.02), 60, PHASES, reuse=tmp_path / "hints"
        )
        assert result.verdict == "sat", result.reason
    for change in (0.01, 0.1, 1):
        verdicts = {
            verifier.verify(
                perturb_model(change), build_threshold_query(0.02), 60, PHASES, reuse=reuse
            ).verdict
            for reuse in (None, tmp_path / "proof.vcert")
        }
        assert verdicts in ({"sat"}, {"unsat"})


def test_job_reuses_searches_and_counterexamples_of_renamed_networks(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_MIN_SAVED_WORK", 0)
    hard = {"box": [[-1, 1]] * 3, "ensure": f"y[0] <= {DEEP_NETWORK.outputs.max() + 0.02}"}
    write_example_files(tmp_path)
    for name, change in (("before", 0), ("after", 1e-4)):
        onnx.save(perturb_model(change), tmp_path / f"{name}.onnx")
        onnx.save(build_scaled_relu(1 + change), tmp_path / "net.onnx")
        entry = {"network": f"{name}.onnx", "property": hard, "settings": {"strategy": "phases"}}
        job = write_job(tmp_path, entry, VIOLATED, HOLDS)
        verifier.run_job(job, tmp_path / name, reuse=tmp_path / "before" if change else None)
    outcomes = sorted(
        (record["verdict"], record["decided_by"]) for record in read_records(tmp_path / "after")
    )
    assert outcomes == [("sat", "reuse"), ("unsat", "bounds"), ("unsat", "reuse")]


def test_invalid_reuse_path_raises_input_error(tmp_path):
    job = write_job(write_example_files(tmp_path), HOLDS)
    with pytest.raises(InputError, match=r"holds no results\.jsonl"):
        verifier.run_job(job, tmp_path / "out", reuse=tmp_path)
    with pytest.raises(InputError, match="neither a certificate nor a saved search"):
        verifier.verify(DEEP_NETWORK.model, build_threshold_query(1), reuse=job)
