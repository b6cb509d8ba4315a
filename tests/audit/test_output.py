"""An audit replaces only the files that an audit wrote, and its plots mark cropped bounds."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from support.audits import ABSOLUTE, collect_findings, write_audit
from support.models import ROOT

import verifier
from verifier.audit.checking import check_audit
from verifier.audit.figures import draw_tube, list_cropped_states
from verifier.audit.signals import SystemDescription
from verifier.audit.tube import Tube
from verifier.cli import vesper

HOLDS = {"then": "y <= 3"}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_only_stale_staging_directory_is_removed(tmp_path):
    audit = write_audit(tmp_path, ABSOLUTE, [HOLDS])
    directory = tmp_path / "out"

    def copy_while_running(entry):
        with pytest.raises(verifier.InputError, match="another run"):
            verifier.run_audit(audit, directory)
        assert len(list(directory.glob(".draft-*/evidence/r0"))) == 1
        shutil.copytree(directory, tmp_path / "killed")

    verifier.run_audit(audit, directory, progress=copy_while_running)
    (tmp_path / "killed/.draft-chapter1").mkdir()
    (tmp_path / "killed/.draft-chapter1/text.md").write_text("mine")
    verifier.run_audit(audit, tmp_path / "killed")
    assert [path.name for path in tmp_path.glob("killed/.draft-*")] == [".draft-chapter1"]


@pytest.mark.parametrize(
    ("name", "text", "has_previous_audit"),
    [
        ("audit.json", '{"format": 1, "requirements": []}', False),
        ("audit.json", "[1]", False),
        ("report.html", "<p>mine</p>", False),
        ("report.html", "<p>mine</p>", True),
        ("evidence", "mine", False),
        ("results.jsonl", "{}", False),
    ],
)
def test_foreign_file_is_refused(tmp_path, name, text, has_previous_audit):
    directory = tmp_path / "out"
    directory.mkdir()
    if has_previous_audit:
        collect_findings(tmp_path, ABSOLUTE, [HOLDS])
    (directory / name).write_text(text)
    expected = read_files(directory)
    with pytest.raises(verifier.InputError, match=name):
        collect_findings(tmp_path, ABSOLUTE, [HOLDS])
    assert read_files(directory) == expected


def test_foreign_sources_directory_is_kept(tmp_path):
    path = tmp_path / "out/sources/manifest.json"
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    for _ in range(2):
        collect_findings(tmp_path, ABSOLUTE, [HOLDS])
    assert sorted(path.name for path in tmp_path.glob("out/sources*")) == ["sources", "sources-2"]
    assert path.read_text() == "mine" and check_audit(tmp_path / "out")[0][1].stands


def test_released_audit_is_reused_and_replaced(tmp_path):
    copy = shutil.copytree(ROOT / "tests/fixtures/released/0.1.0-audit", tmp_path / "copy")
    verifier.run_audit(copy / "cruise.yaml", copy / "output", reuse=copy / "output")
    assert [check.stands for _, check in check_audit(copy / "output")] == [True] * 6
    assert not list(copy.glob("output/evidence/*-2"))


def test_cost_json_does_not_replace_an_input(tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(text := '{"analyses": [{"network": "net.onnx", "box": [[0, 1]]}]}')
    result = CliRunner().invoke(vesper, ["cost", str(job), "--json", str(job)])
    assert "is not a record of costs" in str(result.exception) and job.read_text() == text


@pytest.mark.parametrize(
    ("last_bounds", "title"),
    [([38, 43], None), ([-15321, 22944], "-15,321 to 22,944"), ([39, np.inf], "39 to inf")],
)
def test_tube_that_leaves_the_axes_is_marked(last_bounds, title):
    simulated = np.array([[39.0, 41.0], [40.0, 41.0]])
    tube = Tube({"x": np.array([[39.0, 41.0], last_bounds])}, {"x": simulated})
    svg = draw_tube(
        tube, None, SystemDescription(inputs={"x": {"range": [0, 1]}}, outputs={"y": {}})
    )
    assert list_cropped_states(tube) == (["x"] if title else [])
    assert ("bounds leave the axes" in svg and title in svg) if title else "leave" not in svg


@pytest.mark.parametrize(("plant", "is_cropped"), [("x / 2", False), ("9 * (y - abs(x))", True)])
def test_tube_caption_reports_cropping(tmp_path, plant, is_cropped):
    collect_findings(tmp_path, ABSOLUTE, [{"steps": 3, "always": "x <= 1"}], plant={"x": plant})
    report = (tmp_path / "out/report.html").read_text()
    assert ("The bounds on x leave the axes" in report) == is_cropped
    assert ("No run leaves the shaded bounds" in report) != is_cropped
