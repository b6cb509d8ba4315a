"""Comparisons: their variants and contradictions."""

import csv
import json

import pytest
from support.batches import HARD, HOLDS, VIOLATED, read_records, write_example_files, write_job
from support.models import run_vesper

from verifier import InputError, compare


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def test_variants_are_crossed_with_the_matrix_and_the_seeds(directory):
    variants = {"plain": {"ideal_cuts": False}, "cuts": {}}
    keys = {"variants": variants, "matrix": {"solver": ["highs", "scip"]}, "seeds": [3, 4]}
    job = write_job(directory, HOLDS, VIOLATED, **keys)
    output_directory = directory / "out"
    result = compare(job, output_directory)
    names = [f"{name}, solver={solver}" for name in variants for solver in ("highs", "scip")]
    scores = [(score.variant, score.sat, score.unsat) for score in result.scores]
    assert scores == [(name, 2, 2) for name in [*names, "virtual best"]]
    used = [
        record["settings"]
        for record in read_records(output_directory)
        if record["variant"] == names[0]
    ]
    actual = {
        (settings["ideal_cuts"], settings["solver"], settings["seed"], settings["threads"])
        for settings in used
    }
    assert actual == {(False, "highs", 3, 1), (False, "highs", 4, 1)}
    with (output_directory / "summary.csv").open(encoding="utf-8-sig") as file:
        assert [row["variant"] for row in csv.DictReader(file)][:4] == names
    assert {path.stem for path in output_directory.glob("*.svg")} == {
        "cactus",
        "profile",
        "scatter",
    }
    assert compare(job, output_directory, matrix={"solver": ["scip"]}).resumed == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matrix:\n  solvr: [highs]", r":3: .*did you mean 'solver'"),
        ("matrix:\n  solver:\n  - highs\n  - cplex", r":5: .*solver must be"),
        ("matrix: {solver: []}", r":2: solver"),
        ("variants:\n  a: {bonds: lp}", r":3: .*did you mean 'bounds'"),
        ("verifiers:\n  a: run {netwrk}", r":3: .*\{netwrk\} is not one of"),
        ("verifiers:\n  a: run 'open", r":3: .*No closing quotation"),
        ("variants: {a: {}}\nverifiers: {a: run}", "two variants are named 'a'"),
        ("seeds: [1]\nmatrix: {seed: [2]}", "'seeds' would override"),
        ("matrix: {solver: ['pyomo:no_such_solver']}", "Pyomo cannot find"),
    ],
)
def test_invalid_comparison_is_rejected(directory, text, message):
    job = directory / "job.yaml"
    job.write_text(f"instances: [{json.dumps(HOLDS)}]\n{text}")
    with pytest.raises(InputError, match=message):
        compare(job, directory / "out")


def test_contradiction_comes_first_and_fails_the_run(directory):
    job = write_job(directory, HOLDS, VIOLATED, verifiers={"optimist": "echo holds"})
    process = run_vesper("compare", job, "--out", directory / "out", "--vary", "solver=highs,scip")
    assert process.returncode == 1
    assert process.stdout.splitlines()[:3] == [
        "Contradiction on net.onnx, violated.vnnlib",
        "  sat: solver=highs; solver=scip",
        "  unsat: optimist",
    ]
    page = (directory / "out/report.html").read_text()
    assert page.index("Contradictory verdicts") < page.index("Summary")


def test_timeout_contradicts_no_expectation(directory):
    job = write_job(directory, HARD | {"expect": "holds"}, timeout=0.2, matrix={"seed": [0, 1]})
    result = compare(job, directory / "out")
    assert (result.contradictions, result.errors, result.scores[0].par2) == ([], [], 0.4)
