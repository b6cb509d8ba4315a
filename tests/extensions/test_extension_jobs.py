"""Extensions in commands, jobs, comparisons and audits, and the manual's example."""

import csv
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import onnx
import pytest
from support.batches import read_records, write_job
from support.extensions import InvalidBounds, RandomRule
from support.models import ROOT, format_vnnlib, run_vesper
from support.oracle import enumerate_network

import verifier
from verifier.jobs.cluster.parts import InstanceAttempt
from verifier.jobs.instances import Instance
from verifier.jobs.records import build_record

HOLDS = {"network": "model.onnx", "property": "holds.vnnlib"}
RULE_SOURCE = """
from {name}_helper import select


class Rule:
    def select_relus(self, leaves):
        return select(leaves.is_splittable)
"""
HELPER_SOURCE = "def select(mask):\n    return mask.argmax(axis=1)\n"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    exact = enumerate_network(0)
    onnx.save(exact.model, tmp_path / "model.onnx")
    assertion = f"(>= Y_0 {exact.outputs[:, 0].max() + 0.003})"
    (tmp_path / "holds.vnnlib").write_text(format_vnnlib([(-1, 1)] * 3, 2, assertion))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def write_rule(directory, name):
    (directory / f"{name}.py").write_text(RULE_SOURCE.format(name=name))
    (directory / f"{name}_helper.py").write_text(HELPER_SOURCE)
    return f"{name}:Rule"


def read_table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_manual_example_runs_and_uses_both_extensions(directory):
    verifier.init()
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    (directory / "techniques.py").write_text(source)
    process = subprocess.run([sys.executable, "techniques.py"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert min(map(int, process.stdout.split())) > 0


def test_built_in_settings_import_no_extension_code():
    code = (
        "import sys, verifier; verifier.Settings(branching='impact', bounds='lp');"
        "print([m for m in sys.modules if m.startswith(('verifier.ext', 'importlib.metadata'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("changed_file", ["{}.py", "{}_helper.py"])
def test_run_does_not_resume_after_source_changes(directory, changed_file):
    name = f"rule_{len(changed_file)}"
    job = write_job(directory, HOLDS, settings={"branching": write_rule(directory, name)})
    assert verifier.run_job(job, "out").resumed == 0
    (record,) = read_records(directory / "out")
    assert record["settings"]["branching"] == f"{name}:Rule"
    assert record["stats"]["extension_branchings"] > 0
    assert verifier.run_job(job, "out").resumed == 1
    with (directory / changed_file.format(name)).open("a") as file:
        file.write("CHANGED = True\n")
    assert verifier.run_job(job, "out").resumed == 0


@dataclass
class ParameterisedRule(RandomRule):
    weights: tuple = ()
    power: int = 1


def test_run_does_not_resume_after_object_state_changes(directory):
    job = write_job(directory, HOLDS)
    resumed_counts = [
        verifier.run_job(job, "out", settings={"branching": ParameterisedRule(weights)}).resumed
        for weights in ((1,), (1,), (2,))
    ]
    assert resumed_counts == [0, 1, 0]


def test_entry_point_runs_and_check_needs_no_extension(directory):
    site = directory / "site"
    metadata = site / "plugin-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    path = write_rule(site, "plugin")
    (metadata / "entry_points.txt").write_text(f"[vesper.branching]\nfirst-relu = {path}\n")
    job = write_job(directory, HOLDS, settings={"branching": "first-relu"})
    python_path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": python_path}
    process = run_vesper("run", job, "--out", "out", "--certificates", env=environment)
    assert process.returncode == 0, process.stderr
    (record,) = read_records(directory / "out")
    assert record["settings"]["branching"] == "first-relu"
    assert record["stats"]["extension_branchings"] > 0
    assert [check.stands for _, check in verifier.check_folder("out")] == [True]


def test_import_error_stops_run_before_output_is_written(directory):
    (directory / "broken_rule.py").write_text("raise RuntimeError('no licence')\n")
    job = write_job(directory, HOLDS, settings={"branching": "broken_rule:Rule"})
    with pytest.raises(verifier.InputError, match=r"broken_rule:Rule .*no licence.*rule\.py:1"):
        verifier.run_job(job, "out")
    assert not (directory / "out").exists()


def test_run_marks_unchecked_proof_in_every_output(directory):
    label = "bounds=support.extensions:InvalidBounds"
    verifier.run_job(write_job(directory, HOLDS), "out", settings={"bounds": InvalidBounds})
    assert read_records(directory / "out")[0]["unchecked_extensions"] == [label]
    assert read_table(directory / "out/results.csv")[0]["unchecked_extensions"] == label
    assert label in (directory / "out/junit.xml").read_text()
    assert not verifier.check_folder("out")[0][1].stands


def test_comparison_accepts_objects_and_reports_unchecked_proofs(directory):
    class LocalBounds(InvalidBounds):
        pass

    result = verifier.compare(
        write_job(directory, HOLDS),
        "out",
        matrix={"branching": [ParameterisedRule(power=1), ParameterisedRule(power=2)]},
        settings={"bounds": LocalBounds},
        workers=1,
    )
    runs = read_table(directory / "out/runs.csv")
    assert [run["variant"].rpartition(":")[2] for run in runs] == [
        "ParameterisedRule(power=1)",
        "ParameterisedRule(power=2)",
    ]
    assert all(run["unchecked_extensions"].endswith("LocalBounds") for run in runs)
    assert "2 unchecked proofs" in result.report.read_text()


def test_audit_confirms_proofs_and_names_unsound_extension(directory):
    limit = enumerate_network(0).outputs[:, 0].max()
    audit = {
        "network": "model.onnx",
        "inputs": {name: {"range": [-1, 1]} for name in "abc"},
        "outputs": {"y": {}, "z": {}},
        "requirements": [
            {"name": "holds", "then": f"y <= {limit + 0.003}"},
            {"name": "violated", "then": f"y <= {limit - 0.003}"},
        ],
        "picture_seconds": 0,
    }
    (directory / "audit.yaml").write_text(json.dumps(audit))
    verifier.run_audit("audit.yaml", "out", settings={"bounds": InvalidBounds, "attack": False})
    record = json.loads((directory / "out/audit.json").read_text())
    assert record["settings"]["bounds"] == "support.extensions:InvalidBounds"
    holds, violated = record["requirements"]
    assert (holds["status"], holds["notes"], violated["status"]) == ("holds", [], "violated")
    assert "InvalidBounds was wrong" in violated["notes"][0]


def test_merged_proof_is_unchecked_if_any_part_is(directory):
    instance = Instance(**HOLDS, job_directory=directory)
    attempt = InstanceAttempt(instance)
    attempt.split_query(2, keeps_unsplit=False)
    unchecked = verifier.Result(verifier.Verdict.UNSAT).with_unchecked_extensions(("cuts=a:B",))
    slowest = verifier.Result(verifier.Verdict.UNSAT, seconds=1)
    attempt.add_record(0, build_record(instance, unchecked, {}))
    record = attempt.add_record(1, build_record(instance, slowest, {}))
    assert record["unchecked_extensions"] == ("cuts=a:B",)
    assert record["warnings"] == list(unchecked.warnings)


def test_cluster_workers_receive_current_source(directory):
    distributed = pytest.importorskip("distributed")
    # The workers start before the module exists, in a directory that does not contain it.
    (directory / "worker").mkdir()
    os.chdir(directory / "worker")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": "."}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        os.chdir(directory)
        job = write_job(directory, HOLDS, settings={"branching": write_rule(directory, "remote")})
        verifier.run_job(job, "out", scheduler=cluster.scheduler_address)
        assert read_records(directory / "out")[0]["stats"]["extension_branchings"] > 0
        (directory / "remote_helper.py").write_text("def select(mask):\n    raise OSError('new')\n")
        (outcome,) = verifier.run_job(job, "out", scheduler=cluster.scheduler_address).outcomes
        assert outcome.verdict == "error"
        assert "branching=remote:Rule failed in select_relus: OSError: new" in outcome.reason
