"""Writing and checking certificates through commands and jobs."""

import json
import subprocess
import sys

import onnx
from onnx import helper
from support.batches import (
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    read_records,
    write_example_files,
    write_job,
)
from support.models import build_graph_model, run_vesper

import verifier


def test_commands_write_and_check_a_certificate(tmp_path):
    write_example_files(tmp_path)
    query = "holds.vnnlib", "--network", "net.onnx"
    rejected = run_vesper("verify", *query, "--certificate", "net.onnx", cwd=tmp_path)
    assert (rejected.returncode, "is not a certificate" in rejected.stderr) == (2, True)
    assert run_vesper("verify", *query, "--certificate", "c", cwd=tmp_path).stdout == "unsat\n"
    assert run_vesper("check", "c", *query, cwd=tmp_path).returncode == 0
    other = run_vesper("check", "c", "violated.vnnlib", *query[1:], cwd=tmp_path)
    assert (other.returncode, other.stdout) == (1, "rejected: it is for another property\n")


def test_every_result_of_a_job_is_checked(tmp_path):
    inline = {"network": "net.onnx", "property": {"box": [[0, 1]], "ensure": "y[0] <= 3"}}
    job = write_job(write_example_files(tmp_path), HOLDS, VIOLATED, inline)
    output_directory = tmp_path / "out"

    def list_validities():
        return sorted(check.stands for _, check in verifier.check_folder(output_directory))

    verifier.run_job(job, output_directory)
    assert list_validities() == [False, False, True]
    assert verifier.run_job(job, output_directory, certificates=True).resumed == 1
    assert list_validities() == [True] * 3
    lines = [record | {"arithmetic": "float16"} for record in read_records(output_directory)]
    (output_directory / "results.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in lines)
    )
    assert list_validities() == [False, False, True]
    onnx.save(build_scaled_relu(0.1), tmp_path / "net.onnx")
    assert list_validities() == [False] * 3


def test_checking_imports_no_solver_and_no_search(tmp_path):
    model = build_graph_model([helper.make_node("Abs", ["x"], ["y"])], {"x": [1]})
    onnx.save(model, write_example_files(tmp_path) / "net.onnx")
    verifier.run_job(write_job(tmp_path, HOLDS), tmp_path / "out", certificates=True)
    code = (
        "import sys, verifier; assert verifier.check_folder('out')[0].check.stands;"
        "print(*sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    loaded = process.stdout.split()
    assert "verifier.checker.proof" in loaded
    assert not {"highspy", "pyscipopt", "verifier.search", "verifier.bounds"} & set(loaded)
