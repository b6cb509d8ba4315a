"""Job files, their validation, and the records of a run."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jsonschema
import numpy as np
import onnx
import pytest
import yaml
from support.batches import (
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    get_verdicts,
    save_with_side_file,
    write_example_files,
    write_job,
)
from support.models import ROOT, build_dense_model, format_vnnlib, run_vesper

from verifier import InputError, run_job
from verifier.files import hash_file
from verifier.jobs.instances import list_instances, read_job
from verifier.jobs.schema import Job


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def list_job_instances(path, timeout=None, **changes):
    return list_instances(read_job(Job, path), path, timeout, changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeot: 3\ninstances: [{include: a}]", r":1: unknown key 'timeot'.*'timeout'"),
        ("instances:\n- network: a\n  propery: b", r":3: .*did you mean 'property'"),
        ("instances: [{include: a}]\nsettings:\n  solvr: highs", r":3: .*did you mean 'solver'"),
        ("instances: [{include: a}]\nsettings: {solver: gurobi}", r":2: .*solver must be"),
        ("instances:\n- include: a\n  timeout: -1", r":3: timeout"),
        ("instances:\n- include: a\n  expect: maybe", r":3: expect"),
        ("instances:\n- include: a\n  expect:", r":2: .*'expect' is empty"),
        ("instances:\n- include: a\n- network: a", r":3: .*either 'network' and 'property'"),
        ("format: 2\ninstances: [{include: a}]", r":1: format"),
        ("instances: []", r":1: instances"),
        ("instances: [{network: '*.pb', property: b}]", r"\*\.pb: no file matches"),
        ("instances: [{include: none.csv}]", r"none.csv: cannot be read"),
    ],
)
def test_invalid_job_error_names_location_and_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        run_job(tmp_path / "job.yaml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_directory_is_rejected_as_job(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        run_job(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        ("job", "quickstart.yaml"),
        ("comparison", "compare-solvers.yaml"),
        ("cost", "adaptive-cost.yaml"),
    ],
)
def test_json_schema_accepts_examples_and_rejects_typo(kind, example):
    validator = jsonschema.Draft202012Validator(json.loads(run_vesper("schema", kind).stdout))
    job = yaml.safe_load((ROOT / "configs" / example).read_text())
    validator.validate(job)
    assert not validator.is_valid(job | {"settings": {"solvr": "highs"}})


def test_globs_cross_networks_with_properties(directory):
    job = write_job(directory, {"network": "*.onnx", "property": ["ho*.vnnlib", "violated.vnnlib"]})
    assert [(instance.network, instance.property) for instance in list_job_instances(job)] == [
        (network, name)
        for network in ("hard.onnx", "net.onnx")
        for name in ("holds.vnnlib", "violated.vnnlib")
    ]


def test_overrides_take_precedence_over_defaults(directory):
    (directory / "list.csv").write_text("net.onnx,holds.vnnlib,7\nnet.onnx,violated.vnnlib\n")
    entry = HOLDS | {"timeout": 9, "settings": {"seed": 2}}
    defaults = {"timeout": 5, "settings": {"seed": 1, "solver": "highs"}}
    job = write_job(directory, {"include": "list.csv"}, entry, **defaults)
    actual = [
        (instance.timeout, instance.settings.seed, instance.settings.solver)
        for instance in list_job_instances(job)
    ]
    assert actual == [(7, 1, "highs"), (5, 1, "highs"), (9, 2, "highs")]
    assert {
        (instance.timeout, instance.settings.seed)
        for instance in list_job_instances(job, 3, seed=4)
    } == {(3, 4)}


def test_sweep_runs_every_point_at_every_radius(directory):
    onnx.save(build_dense_model([(np.eye(2), [0, 0])]), directory / "two.onnx")
    np.save(directory / "points.npy", [[1.0, 0.0], [0.0, 0.3]])
    sweep = {"name": "s", "robustness": {"points": "points.npy", "radius": [0.1, 0.2]}}
    result = run_job(
        write_job(directory, {"network": "two.onnx", "property": sweep}), directory / "out"
    )
    assert get_verdicts(result) == {
        "s[row 0, radius 0.1]": "unsat",
        "s[row 0, radius 0.2]": "unsat",
        "s[row 1, radius 0.1]": "unsat",
        "s[row 1, radius 0.2]": "sat",
    }


def test_run_records_settings_digests_and_versions(directory):
    result = run_job(write_job(directory, VIOLATED), directory / "out", settings={"seed": 5})
    (record,) = result.records()
    assert record["counterexample"]["outputs"][0] >= 0.5
    assert record["settings"]["seed"] == 5
    assert record["sha256"] == {name: hash_file(directory / name) for name in VIOLATED.values()}
    run = json.loads((directory / "out/runs.jsonl").read_text())
    assert run["versions"]["onnx"] == onnx.__version__
    assert run["job_sha256"] == hash_file(directory / "job.yaml")


def test_vacuous_query_fails_its_expectation(directory):
    (directory / "empty.vnnlib").write_text(format_vnnlib([(1, -1)], 1, "(>= Y_0 0)"))
    job = write_job(directory, HOLDS | {"property": "empty.vnnlib", "expect": "Holds"})
    process = run_vesper("run", job, "--out", directory / "out")
    assert process.returncode == 1
    assert "expected unsat (holds), but the query is vacuous" in process.stdout
    failure = ElementTree.parse(directory / "out/junit.xml").find("testcase/failure")
    assert "got vacuous unsat" in failure.get("message")
    assert run_vesper("compare", job, "--out", directory / "compared").returncode == 1
    assert 'id="vacuous"' in (directory / "compared/report.html").read_text()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r"onnx\net.onnx", "onnx/net.onnx"),
        (r'''"[('f', 'a\net.onnx'), ('g', 'a\\b.onnx')]"''', {"f": "a/net.onnx", "g": "a/b.onnx"}),
        ("[('f', 'a.onnx'), ('g', 'b.onnx')]", {"f": "a.onnx", "g": "b.onnx"}),
    ],
)
def test_backslashes_and_network_lists_are_read(tmp_path, cell, expected):
    (tmp_path / "instances.csv").write_text(cell + r",vnnlib\p.vnnlib,7")
    (instance,) = list_job_instances(tmp_path / "instances.csv")
    assert (instance.network, instance.property) == (expected, "vnnlib/p.vnnlib")


@pytest.mark.parametrize("cell", ["[('f', 'a.onnx'), ('f', 'b.onnx')]", "[('f', 1)]", "[(f, a.b)]"])
def test_malformed_network_list_names_its_line(tmp_path, cell):
    (tmp_path / "instances.csv").write_text(f'"{cell}",p.vnnlib,7')
    with pytest.raises(InputError, match=r"instances\.csv:1: the network list"):
        list_job_instances(tmp_path / "instances.csv")


def test_equal_to_network_accepts_identical_model(directory):
    (directory / "pair.vnnlib").write_text(
        """(vnnlib-version <2.0>)
        (declare-network f (declare-input A real [1]) (declare-output B real [1]))
        (declare-network g (equal-to f) (declare-input C real [1]) (declare-output D real [1]))
        (assert (and (>= A[0] 0) (<= A[0] 1) (>= C[0] 2) (<= C[0] 3) (>= B[0] D[0])))"""
    )
    for name, scale in (("a", 1.0), ("copy", 1.0), ("other", 2.0)):
        (directory / name).mkdir()
        save_with_side_file(build_scaled_relu(scale), directory / name / "net.onnx")
    lists = [f"[('f', 'a/net.onnx'), ('g', '{name}/net.onnx')]" for name in ("a", "copy", "other")]
    (directory / "instances.csv").write_text(
        "".join(f'"{network_list}",pair.vnnlib,60\n' for network_list in lists)
    )
    same, copy, other = run_job(directory / "instances.csv", directory / "out").outcomes
    assert (same.verdict, copy.verdict) == ("unsat", "unsat")
    assert "'g' is declared equal-to 'f', but their models differ" in other.reason
    script = ROOT / "scripts/vnncomp/run_instance.py"
    arguments = "v1", "category", lists[0], "pair.vnnlib", "result", "60"
    subprocess.run([sys.executable, script, *arguments], cwd=directory, check=True)
    assert (directory / "result").read_text() == "unsat\n"


def test_points_file_and_its_yaml_property_are_hashed(directory):
    onnx.save(build_dense_model([(np.eye(2), [0, 0])]), directory / "two.onnx")
    (directory / "specs").mkdir()
    (directory / "specs/p.yaml").write_text("robustness: {points: p.npy, radius: 0.1, rows: [0]}")
    np.save(directory / "specs/p.npy", [[1.0, 0.0], [0.0, 1.0]])
    job = write_job(directory, {"network": "two.onnx", "property": "specs/p.yaml"})
    (record,) = run_job(job, directory / "out").records()
    names = "two.onnx", "specs/p.yaml", "specs/p.npy"
    assert record["sha256"] == {name: hash_file(directory / name) for name in names}
    assert run_job(job, directory / "out").resumed == 1
    np.save(directory / "specs/p.npy", [[1.0, 0.0], [0.0, 2.0]])
    assert run_job(job, directory / "out").resumed == 0
