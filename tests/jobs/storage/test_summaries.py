"""The CSV and JUnit summaries of a run."""

import csv
import shutil
from xml.etree import ElementTree

import pytest
from support.batches import HOLDS, VIOLATED, write_example_files, write_job
from support.models import run_vesper

from verifier import compare, run_job


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def test_expectations_determine_exit_code_and_junit(directory):
    job = write_job(directory, HOLDS | {"expect": "holds"}, VIOLATED | {"expect": "unsat"})
    process = run_vesper("run", job, "--out", directory / "out")
    assert process.returncode == 1
    assert "expected unsat (holds)" in process.stdout
    suite = ElementTree.parse(directory / "out/junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase[failure]").get("name") == "violated.vnnlib"


def test_names_stay_text_in_the_spreadsheet_and_the_xml(directory):
    name = "=1+1<b>\x01.vnnlib"
    shutil.copy(directory / "holds.vnnlib", directory / name)
    run_job(write_job(directory, HOLDS | {"property": name}), directory / "out")
    with (directory / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["property"] == "'" + name
    case = ElementTree.parse(directory / "out/junit.xml").find("testcase")
    assert case.get("name") == "=1+1<b>?.vnnlib"


def test_every_summary_states_the_arithmetic(directory):
    job = write_job(directory, HOLDS, HOLDS | {"settings": {"arithmetic": "real"}})
    stdout = run_vesper("run", job, "--out", directory / "out").stdout
    assert "1 unsat (holds) in float32 arithmetic, 1 unsat (holds) in real arithmetic" in stdout
    with (directory / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert [row["arithmetic"] for row in csv.DictReader(file)] == ["float32", "real"]
    outputs = ElementTree.parse(directory / "out/junit.xml").findall("testcase/system-out")
    assert [output.text.split()[2] for output in outputs] == ["float32", "real"]
    result = compare(job, directory / "compared")
    assert result.scores[0].arithmetic == "float32, real"
    assert "<td>float32, real</td>" in result.report.read_text()


def test_duplicate_instances_get_distinct_junit_names(directory):
    (directory / "a.csv").write_text("net.onnx,holds.vnnlib\n" * 2)
    (directory / "b.csv").write_text("net.onnx,holds.vnnlib\n")
    run_job(write_job(directory, {"include": "a.csv"}, {"include": "b.csv"}), directory / "out")
    cases = ElementTree.parse(directory / "out/junit.xml").findall("testcase")
    names = [case.get("name").removeprefix("holds.vnnlib ") for case in cases]
    assert names == ["(a.csv)", "(a.csv) (2)", "(b.csv)"]
