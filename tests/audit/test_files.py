"""Audit files as users write them, an audit's output directory, and the commands."""

import json
from fractions import Fraction

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.audits import ABSOLUTE, HALVE, collect_findings, format_verdicts, write_audit
from support.browser import MARKUP, needs_browser, open_in_browser
from support.models import ROOT, build_dense_model, run_vesper

import verifier
from verifier.audit.schema import Audit
from verifier.cli import vesper as command
from verifier.spec.formula import list_conjuncts
from verifier.validation import read_yaml

HOLDS = {"then": "y <= 3"}
FAILS = {"then": "y <= 1"}


def invoke_command(*arguments):
    command_line = list(map(str, arguments))
    return CliRunner().invoke(command, command_line, catch_exceptions=False, standalone_mode=False)


def test_cruise_audit_has_expected_verdicts(tmp_path):
    process = run_vesper("audit", ROOT / "configs/audit-cruise-control.yaml", "--out", tmp_path)
    assert (
        process.returncode == 1 and "9 of 12 requirements hold; 3 are violated." in process.stdout
    )
    record = json.loads((tmp_path / "audit.json").read_text())
    assert record["format"] == 1 and len({entry["kind"] for entry in record["requirements"]}) == 10
    assert record["sha256"].keys() >= {"audit-cruise-control.yaml", "cruise/controller.onnx"}
    held = [entry for entry in record["requirements"] if entry["status"] == "holds"]
    assert {entry["arithmetic"] for entry in held} == {"float32"}
    assert invoke_command("check", tmp_path).return_value == 0


def test_acas_xu_audit_file_parses():
    assert len(read_yaml(Audit, ROOT / "configs/audit-acasxu.yaml").requirements) == 10


def test_evidence_is_self_contained(tmp_path):
    requirements = [HOLDS, FAILS, {"range": "y"}, {"steps": 2, "always": "x <= 2.1"}]
    findings = collect_findings(tmp_path, ABSOLUTE, requirements, plant={"x": "y / 3"})
    entries = json.loads((tmp_path / "out/audit.json").read_text())["requirements"]
    assert entries[2]["evidence"] == ["evidence/r2-low", "evidence/r2-high"]
    assert entries[2]["range"] == [findings[2].range.low, findings[2].range.high]
    assert entries[1]["counterexample"]["outputs"]["y"] > 1
    for entry in entries:
        for directory in (tmp_path / "out" / path for path in entry["evidence"]):
            onnx.checker.check_model(directory / "model.onnx", full_check=True)
            result = verifier.verify(directory / "model.onnx", directory / "query.vnnlib")
            assert result.verdict == {"holds": "unsat", "violated": "sat"}[entry["status"]]
    stored = json.loads((tmp_path / "out/evidence/r1/counterexample.json").read_text())
    assert stored == {"format": 1, "inputs": list(findings[1].counterexample.point)}


def test_check_rejects_modified_query(tmp_path):
    collect_findings(tmp_path, ABSOLUTE, [HOLDS, FAILS])
    assert invoke_command("check", tmp_path / "out").return_value == 0
    query = tmp_path / "out/evidence/r0/query.vnnlib"
    query.write_text(query.read_text().replace("3.0", "1.0"))
    assert invoke_command("check", tmp_path / "out").return_value == 1


def test_proof_over_the_reals_needs_the_setting(tmp_path):
    """The margin is above the observed rounding error, but below the bound on it."""
    model = build_dense_model(
        [(np.ones((400, 1)), np.zeros(400)), (np.full((1, 400), 2.0**-9), [0])]
    )
    limits = [{"then": f"y <= {2 * 400 / 512 + margin}"} for margin in (1e-3, 5e-6)]
    loose, tight = collect_findings(tmp_path, model, limits)
    assert (loose.arithmetic, tight.arithmetic, tight.status) == ("float32", None, "undecided")
    assert invoke_command("check", tmp_path / "out").return_value == 1
    real = collect_findings(tmp_path, model, limits, settings={"arithmetic": "real"})
    assert [(finding.status, finding.arithmetic) for finding in real] == [("holds", "real")] * 2
    assert invoke_command("check", tmp_path / "out").return_value == 0


def test_query_has_exactly_the_numbers_that_were_written(tmp_path):
    collect_findings(
        tmp_path, ABSOLUTE, [{"then": "y / 3 + 0.1 * 0.7 * x <= 5"}], outputs={"y": {"mean": 0.3}}
    )
    atom = list_conjuncts(verifier.load_property(tmp_path / "out/evidence/r0/query.vnnlib").unsafe)[
        -1
    ]
    assert atom.strict and atom.constant == 5 - Fraction(0.3) / 3
    assert atom.coefficients == (Fraction(-1, 3), -Fraction(0.1) * Fraction(0.7))


@pytest.mark.parametrize(
    ("requirements", "code"),
    [([HOLDS], 0), ([HOLDS | {"when": "x > 5"}, FAILS], 1), ([HOLDS | {"when": "x > 5"}], 3)],
)
def test_exit_code_reflects_worst_status(tmp_path, requirements, code):
    audit = write_audit(tmp_path, ABSOLUTE, requirements)
    assert invoke_command("audit", audit, "--out", tmp_path / "out").return_value == code


def test_networks_resolve_by_glob_directory_and_override(tmp_path):
    several = HOLDS | {"then": "y >= -0.01", "network": "*.onnx"}
    audit = write_audit(tmp_path, ABSOLUTE, [several, FAILS], {"halve.onnx": HALVE})
    (tmp_path / "elsewhere").mkdir()
    audit = audit.rename(tmp_path / "elsewhere/audit.yaml")
    result = verifier.run_audit(
        audit, tmp_path / "out", networks=tmp_path, network=tmp_path / "halve.onnx"
    )
    assert [(entry.name, entry.status) for entry in result.requirements] == [
        ("r0 [halve.onnx]", "violated"),
        ("r0 [net.onnx]", "holds"),
        ("r1", "holds"),
    ]


def test_reuse_tries_earlier_points_on_the_new_weights(tmp_path):
    audit = write_audit(tmp_path, ABSOLUTE, [FAILS, {"range": "y"}])
    out = tmp_path / "out"
    verifier.run_audit(audit, out)
    record = json.loads((out / "audit.json").read_text())
    record["requirements"][0]["counterexample"]["point"] = [1.2345]
    (out / "audit.json").write_text(json.dumps(record))
    assert verifier.run_audit(audit, out, reuse=out)["r0"].counterexample.point == (1.2345,)
    onnx.save(
        build_dense_model([([[1], [-1]], [0, 0]), ([[0.4, 0.4]], [0])]), tmp_path / "net.onnx"
    )
    second_result = verifier.run_audit(audit, out, reuse=out)
    assert second_result["r0"].status == "holds" and 0.8 <= second_result["r1"].range.high <= 0.801
    assert not (out / "evidence/r0/counterexample.json").exists()


def test_audit_preserves_user_files(tmp_path):
    out = tmp_path / "out"
    collect_findings(tmp_path, ABSOLUTE, [HOLDS | {"name": "../A"}, HOLDS | {"name": "a!"}, HOLDS])
    assert sorted(path.name for path in (out / "evidence").iterdir()) == ["a", "a-2", "r2"]
    (out / "evidence/a/notes.txt").write_text("mine")
    before = (out / "audit.json").read_text()

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        verifier.run_audit(write_audit(tmp_path, ABSOLUTE, [FAILS]), out, progress=interrupt)
    assert (out / "audit.json").read_text() == before and not list(out.glob(".draft*"))
    assert format_verdicts(collect_findings(tmp_path, ABSOLUTE, [FAILS])) == "violated"
    assert sorted(path.name for path in (out / "evidence").iterdir()) == ["a", "r0"]
    assert [path.name for path in (out / "evidence/a").iterdir()] == ["notes.txt"]
    (out / "audit.json").unlink()
    with pytest.raises(verifier.InputError, match=r"report\.html: is not from an audit"):
        collect_findings(tmp_path, ABSOLUTE, [HOLDS])


DOUBLING = {"d0": "y > 0"} | {f"d{k + 1}": f"d{k} and d{k}" for k in range(40)}


@pytest.mark.parametrize(
    ("requirement", "system", "message"),
    [
        ({"then": "yy <= 1"}, {}, "requirement 'r0': then 'yy <= 1': unknown name 'yy'; did you"),
        ({"then": "x * y <= 1"}, {}, "a product of variables is not linear"),
        ({"then": "print(1) <= 1"}, {}, "the functions are abs"),
        ({"then": "x.real <= 1"}, {}, "'x.real' is not made of names"),
        ({"then": "y"}, {}, "'y' is not a comparison"),
        ({"then": "action == y"}, {}, "needs 'choose: highest'"),
        ({"then": "clip(y, 2, 1) < 1"}, {}, "low limit above its high one"),
        ({"then": "clip(y"}, {}, "quote text that has a comma"),
        ({"thn": "y <= 1"}, {}, r"audit.yaml:\d+: unknown key 'thn'; did you mean 'then'"),
        ({"when": "x > 0"}, {}, "needs one of these keys"),
        (HOLDS | {"when": None}, {}, "'when' is empty"),
        (HOLDS | {"steps": 3}, {}, "'steps' does not go with 'then'"),
        (HOLDS | {"map": ["z"]}, {}, "unknown name 'z'"),
        (HOLDS | {"network": "missing.onnx"}, {}, "missing.onnx: cannot be read"),
        ({"always": "x < 1"}, {}, "steps: Field required"),
        ({"always": "x < 1", "steps": 3}, {}, "needs a 'plant'"),
        ({"always": "x < 1", "steps": 5000}, {}, "less than or equal to 500"),
        ({"increasing": "y", "in": "y"}, {}, "unknown name 'y'"),
        ({"range": "y", "gap": 0}, {}, "gap: Input should be greater than 0"),
        ({"radius": {"x": 7}, "then": "y < 1"}, {}, "outside its range"),
        ({"radius": {"x": 0}}, {}, "a radius needs the condition"),
        (HOLDS, {"inputs": {"x": {"range": [2, 1]}}}, "the lower bound 2 exceeds"),
        (HOLDS, {"inputs": {"x": {"range": [0, float("inf")]}}}, "range: Input should be"),
        (HOLDS, {"inputs": {"x": {"range": [0, 1], "scale": 0}}}, "a scale cannot be 0"),
        (HOLDS, {"inputs": {"lambda": {"range": [0, 1]}}}, "'lambda' cannot be a name"),
        (HOLDS, {"outputs": {"y": {}, "z": {}}}, "has 1 outputs, but 2 are named"),
        (HOLDS, {"outputs": {"x": {}}}, "'x' is used for two things"),
        (HOLDS, {"plant": {"y": "x"}}, "'y' is not an input or a state"),
        (
            {"then": "w < 1"},
            {"disturbances": {"w": {"range": [0, 1]}}},
            "only be used by the plant",
        ),
        ({"then": "a < 1"}, {"definitions": {"a": "b", "b": "a"}}, "defined in terms of itself"),
        ({"then": "d40"}, {"definitions": DOUBLING}, "exceeds the limit of 10,000 comparisons"),
    ],
)
def test_invalid_input_is_reported_before_writing(tmp_path, requirement, system, message):
    with pytest.raises(verifier.InputError, match=message):
        collect_findings(tmp_path, ABSOLUTE, [requirement], **system)
    assert not (tmp_path / "out").exists()


def test_range_and_radius_commands_print_results(tmp_path):
    audit = write_audit(tmp_path, ABSOLUTE, [])
    model = tmp_path / "net.onnx"
    for arguments in ([audit, "y"], [model, "--lower", -1, "--upper", 2]):
        (record,) = json.loads(invoke_command("range", *arguments, "--json").output)[
            "ranges"
        ].values()
        assert record["range"] == pytest.approx([0, 2], abs=1e-3)
    for arguments in (
        [audit, "--point", "x=0", "--ensure", "y < 0.5"],
        [model, "--point", 0, "--ensure", "y[0] < 0.5"],
    ):
        assert (
            0.499
            <= json.loads(invoke_command("radius", *arguments, "--json").output)["radius"]
            < 0.5
        )
    assert "y stays between 0.999" in invoke_command("range", audit, "--when", "x >= 1").output
    assert invoke_command("range", audit, "--when", "x >= 3").return_value == 3
    with pytest.raises(verifier.InputError, match="give lower and upper limits"):
        invoke_command("range", model)


@needs_browser
def test_report_is_self_contained_and_escapes_markup(tmp_path):
    collect_findings(
        tmp_path,
        ABSOLUTE,
        [FAILS | {"name": MARKUP}, {"steps": 2, "always": "x < 3"}],
        title=MARKUP,
        inputs={"x": {"range": [-1, 2], "unit": MARKUP}},
        plant={"x": "y / 2"},
        picture_seconds=0.1,
    )
    with open_in_browser((tmp_path / "out/report.html").rename(tmp_path / "alone.html")) as browser:
        assert browser.title == MARKUP
        cells = browser.find_elements("css selector", "#verdicts tbody :is(th, .verdict)")
        assert [cell.text for cell in cells] == [MARKUP, "violated", "r1", "holds"]
        images = browser.find_elements("css selector", "img")
        assert [image.get_property("naturalWidth") > 0 for image in images] == [True] * 2
        assert browser.get_log("browser") == []
