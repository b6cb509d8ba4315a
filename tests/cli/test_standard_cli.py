"""The VNN-LIB 2.0 standard's command line, and VNN-COMP's scripts."""

import json
import os
import re
import shutil
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner
from onnx.helper import make_node as node
from support.models import ROOT, build_dense_model, build_graph_model, format_vnnlib, run_vesper

from verifier import InputError, __version__, cli, parse_vnnlib
from verifier.api import verification
from verifier.result import Result, Verdict
from verifier.spec.parsers.yaml_property import WrittenProperty, build_property, expand_property
from verifier.validation import read_yaml

SCRIPTS = ROOT / "scripts" / "vnncomp"
QUERY = """(vnnlib-version <2.0>)
(declare-network f
  (declare-input A float32 [1,2]) (declare-input B Real [])
  (declare-hidden H float32 [1,2] "sum")
  (declare-output Y float32 [1,2]) (declare-output L int64 [1]))
(assert (and (== A[0,0] 0.5) (== A[0,1] -3.0) (== B 1.0)))
(assert (and (<= H[0,1] -1.0) (== L[0] 0)))
"""
ASSIGNMENT = {
    "A float32 [1,2]": "0.5 -3.0",
    "B Real []": "1.0",
    "H float32 [1,2]": "1.5 -2.0",
    "Y float32 [1,2]": "1.5 0.0",
    "L int64 [1]": "0",
}
PRINTED = ["sat"] + [
    line for head, values in ASSIGNMENT.items() for line in (head, *values.split())
]


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [
        node("Add", ["a", "b"], ["sum"]),
        node("Relu", ["sum"], ["y"]),
        node("ArgMax", ["y"], ["label"], axis=1, keepdims=0),
    ]
    onnx.save(build_graph_model(nodes, {"a": [1, 2], "b": []}, ("y", "label")), "two heads.onnx")
    onnx.save(build_dense_model([([[1, -1]], [0])]), "difference.onnx")
    (tmp_path / "2.vnnlib").write_text(QUERY)
    for name, threshold in (("sat", 1), ("unsat", 1.5)):
        text = format_vnnlib([(0, 1)] * 2, 1, f"(>= Y_0 {threshold})")
        (tmp_path / f"{name}.vnnlib").write_text(f"; no (declare-network here\n{text}")


def invoke_command(*arguments):
    return CliRunner().invoke(cli.vesper, arguments, catch_exceptions=False).stdout.splitlines()


def raise_memory_error(*arguments):
    raise MemoryError


def test_internal_error_has_exit_code_1(monkeypatch, capsys):
    monkeypatch.setattr(verification, "decide_query", raise_memory_error)
    arguments = ["verify", "sat.vnnlib", "--network=difference.onnx"]
    assert cli.vesper.main(arguments, standalone_mode=False) == 1
    captured = capsys.readouterr()
    assert captured.out == "unknown\n"
    assert "MemoryError" in captured.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--json=difference.onnx", "is an input"),
        ("--json=link.json", "is an input"),
        ("--json=unsat.vnnlib", "is not a result record"),
        ("--json=results.jsonl", "is not a result record"),
        ("--json=missing/a.json", "no such directory"),
        ("--json=.", "is a directory"),
        ("--json=new --certificate=./new", "two output options"),
        ("--assignments=.", r"X\.pb: exists and is not an assignment"),
        ("--assignments=sat.vnnlib/a", "is not a directory"),
    ],
)
def test_outputs_are_checked_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "verify", raise_memory_error)
    (tmp_path / "link.json").symlink_to("sat.vnnlib")
    job_record = Result(Verdict.SAT).record("a", "b") | {"key": "0"}
    (tmp_path / "results.jsonl").write_text(json.dumps(job_record))
    shutil.copy("difference.onnx", "X.pb")
    with pytest.raises(InputError, match=message):
        invoke_command("verify", "sat.vnnlib", "--network=difference.onnx", *options.split())


def test_earlier_outputs_are_replaced(tmp_path):
    (tmp_path / "unrelated.pb").write_text("kept")
    for name in ("sat", "sat", "unsat"):
        options = "--network=difference.onnx", "--json=a.json", "--assignments=."
        assert invoke_command("verify", f"{name}.vnnlib", *options) == [name]
        assert json.loads((tmp_path / "a.json").read_text())["verdict"] == name
    assert (tmp_path / "unrelated.pb").read_text() == "kept"


def test_name_and_version_are_printed():
    assert (invoke_command("--name"), invoke_command("--version")) == (["Vesper"], [__version__])


@pytest.mark.parametrize(
    ("flag", "pattern"),
    [
        ("onnx-opset-versions", r"7 [2-9]\d"),
        ("onnx-element-types", "real float16 float32 float64"),
        ("vnnlib-versions", r"1\.0 2\.0"),
        ("hidden-node-theories", "NH H"),
        ("multiple-input-output-theories", "SIO MIO"),
        ("multiple-inputs-output-theories", "SIO MIO"),
        ("multiple-network-theories", "SNET MENET MINET MNET"),
        ("multiple-node-comparison-theories", "SNC MNC"),
        ("arithmetic-complexity-theories", "BND OUTC LIN POLY"),
        ("optimised-disjunctive-reasoning", "true"),
        ("serialise-assignments", "true"),
    ],
)
def test_supports_prints_capabilities(flag, pattern):
    assert re.fullmatch(pattern, " ".join(invoke_command("supports", f"--{flag}")))


def test_docs_list_the_supported_operators():
    page = (ROOT / "docs" / "formats.md").read_text()
    table = page.split("## Operators")[1].split("\n#")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(cells))) == invoke_command(
        "supports", "--onnx-operators"
    )


def test_docs_queries_load(tmp_path):
    page = (ROOT / "docs" / "formats.md").read_text()
    (tmp_path / "digits.csv").write_text("label,pixel\n" + "1,0.5\n" * 6)
    queries = [parse_vnnlib(text) for text in re.findall(r"(?s)```lisp\n(.*?)```", page)]
    for text in re.findall(r"(?s)```yaml\n(.*?)```", page):
        (tmp_path / "example.yaml").write_text(text)
        written = read_yaml(WrittenProperty, tmp_path / "example.yaml")
        queries += [
            build_property(query, "example") for _, query in expand_property(written, tmp_path)
        ]
    assert len(queries) == 8


def test_assignment_follows_the_declarations():
    assert (
        invoke_command("verify", "2.vnnlib", "--network", "f=two heads.onnx", "--timeout", "30")
        == PRINTED
    )


@pytest.mark.parametrize("option", ["--serialise-assignments", "--assignments"])
def test_assignments_are_serialised_as_tensors(option, tmp_path):
    assert invoke_command("verify", "2.vnnlib", "--network=f=two heads.onnx", option, "a/b") == [
        "sat"
    ]
    tensors = {}
    for path in (tmp_path / "a" / "b").iterdir():
        array = onnx.numpy_helper.to_array(onnx.load_tensor(path))
        tensors[path.name] = array.dtype.name, array.tolist()
    assert tensors == {
        "A.pb": ("float32", [[0.5, -3]]),
        "B.pb": ("float64", 1),
        "H.pb": ("float32", [[1.5, -2]]),
        "Y.pb": ("float32", [[1.5, 0]]),
        "L.pb": ("int64", [0]),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["verify", "2.vnnlib"],
        ["verify", "2.vnnlib", "--network=f=two heads.onnx", "--network=g=difference.onnx"],
        ["verify", "difference.onnx", "--network=sat.vnnlib"],
        ["supports", "--telepathy"],
    ],
)
def test_error_is_one_line_on_stderr(arguments):
    process = run_vesper(*arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert re.fullmatch("error: .+\n", process.stderr)


def run_script(path, *arguments):
    environment = os.environ | {"VESPER_PYTHON": sys.executable}
    return subprocess.run([path, *arguments], env=environment, capture_output=True).returncode


@pytest.mark.parametrize(
    ("network", "query", "timeout", "expected"),
    [
        ("difference.onnx", "sat", "30", ["sat", "((X_0 1.0)", " (X_1 0.0)", " (Y_0 1.0))"]),
        ("[('f', 'two heads.onnx')]", "2", "30", PRINTED),
        ("difference.onnx", "unsat", "30.0", ["unsat"]),
        ("difference.onnx", "unsat", "1e-9", ["timeout"]),
        ("absent.onnx", "sat", "30", ["error"]),
    ],
)
def test_competition_script_writes_result_file(network, query, timeout, expected, tmp_path):
    arguments = "v1", "category", network, f"{query}.vnnlib", "the result", timeout
    assert run_script(SCRIPTS / "run_instance.sh", *arguments) == 0
    assert (tmp_path / "the result").read_text().splitlines() == expected


def test_competition_install_script_runs_installer(tmp_path):
    copy = shutil.copytree(SCRIPTS, tmp_path / "vnncomp")
    installer = tmp_path / "with-env"  # a stub: the real script downloads packages
    installer.write_text('#!/bin/sh\ntouch installed\nexec "$@"\n')
    installer.chmod(0o755)
    assert run_script(copy / "install_tool.sh", "v1") == 0
    assert (tmp_path / "installed").exists()
    assert run_script(copy / "prepare_instance.sh", "v2", "category", "a.onnx", "a.vnnlib") == 1
