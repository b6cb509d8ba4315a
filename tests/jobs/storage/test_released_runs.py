"""What version 0.1.0 stored opens, checks, resumes and is reusable."""

import json
import shutil

import pytest
from support.batches import read_records
from support.models import ROOT, run_vesper

import verifier


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/released/0.1.0/runs", tmp_path / "released")


def list_claims(directory):
    checks = [check for _, check in verifier.check_folder(directory)]
    assert [check.reason for check in checks if not check.stands] == []
    return sorted(check.arithmetic or check.verdict for check in checks)


def test_released_proofs_are_valid_in_recorded_arithmetic(released):
    assert list_claims(released / "certified") == ["float32", "real", "real", "real", "sat", "sat"]
    process = run_vesper("check", released / "certified")
    assert process.returncode == 0
    assert process.stdout.endswith("do not cover rounding: 3.\n6 of 6 stand.\n")


def test_real_proof_is_rejected_where_the_job_states_float32(released):
    job = released / "job.yaml"
    job.write_text(job.read_text() + "settings: {arithmetic: float32}\n")
    reasons = [check.reason for _, check in verifier.check_folder(released / "certified")]
    assert sum("over the reals" in str(reason) for reason in reasons) == 3


@pytest.mark.parametrize(
    ("settings", "resumed_count", "arithmetic"),
    [({}, 3, "float32"), ({"arithmetic": "real"}, 6, "real")],
)
def test_resuming_keeps_only_the_evidence_that_rechecks(
    released, settings, resumed_count, arithmetic
):
    job = released / "job.yaml"
    output_directory = released / "certified"
    old_lines = (output_directory / "results.jsonl").read_text()
    old_certificates = {path: path.read_bytes() for path in output_directory.glob("certificates/*")}
    result = verifier.run_job(job, output_directory, settings=settings, certificates=True)
    assert (result.resumed, result.failures) == (resumed_count, [])
    assert list_claims(output_directory) == ["float32", *[arithmetic] * 3, "sat", "sat"]
    assert (output_directory / "superseded.jsonl").read_text() == old_lines
    assert all(path.read_bytes() == data for path, data in old_certificates.items())
    assert (
        verifier.run_job(job, output_directory, settings=settings, certificates=True).resumed == 6
    )


def test_counterexample_that_does_not_replay_is_not_kept(released):
    output_directory = released / "certified"
    edited = [
        record | {"counterexample": {"inputs": [-5, -50]}} if record["counterexample"] else record
        for record in read_records(output_directory)
    ]
    (output_directory / "results.jsonl").write_text("\n".join(map(json.dumps, edited)))
    assert verifier.run_job(released / "job.yaml", output_directory).resumed == 1


def test_unsat_without_a_certificate_is_proved_again(released):
    settings = {"arithmetic": "real"}
    result = verifier.run_job(released / "search.yaml", released / "searched", settings=settings)
    assert (result.resumed, result.failures) == (0, [])


def test_saved_search_is_reused(released):
    result = verifier.run_job(
        released / "search.yaml", released / "new", reuse=released / "searched"
    )
    (record,) = result.records()
    assert (record["verdict"], record["arithmetic"]) == ("unsat", "float32")
    assert record["stats"]["reused_leaves"] > 0


def test_certificates_and_counterexamples_are_reused(released):
    result = verifier.run_job(released / "job.yaml", released / "new", reuse=released / "certified")
    assert not result.failures
    old, new = (
        {record["property"]: record["counterexample"] for record in read_records(released / name)}
        for name in ("certified", "new")
    )
    assert new["gentle near the set gap"]["inputs"] == old["gentle near the set gap"]["inputs"]


def test_counterexample_certificate_is_valid(released):
    query = released / "cruise/never-speeds-up-when-close.vnnlib"
    network = released / "cruise/controller.onnx"
    assert verifier.check(released / "counterexample.vcert", network, query).verdict == "sat"


def test_cost_file_gives_every_stored_key_and_the_same_costs(released):
    (old,) = json.loads((released / "cost.json").read_text())["analyses"][0]["results"]
    (new,) = verifier.run_costs(released / "cost.yaml")[0].record()["results"]
    assert new.keys() >= old.keys()
    assert all(new[key] == old[key] for key in ("set", "status", "bound"))


def test_false_proof_is_rejected_and_not_resumed(released):
    directory = released / "false-proof"
    assert verifier.load_model(directory / "model.onnx").session.run(None, {"x": [-60.0]})[0] == -5
    ((_, check),) = verifier.check_folder(directory / "certified")
    assert not check.stands
    result = verifier.run_job(directory / "job.yaml", directory / "certified")
    assert (result.resumed, result.outcomes[0].verdict) == (0, "sat")


@pytest.mark.parametrize("arithmetic", ["real", "float16"])
def test_certificate_of_a_model_with_casts_is_valid(arithmetic):
    directory = ROOT / "tests/fixtures/released/0.1.0/casts"
    files = (directory / name for name in (f"{arithmetic}.vcert", "model.onnx", "property.yaml"))
    check = verifier.check(*files)
    assert (check.reason, check.arithmetic) == (None, arithmetic)
