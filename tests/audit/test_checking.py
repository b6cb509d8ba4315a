"""`vesper check` accepts an audit only if its evidence proves all that audit.json says."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest
from support.audits import ABSOLUTE, HALVE, write_audit
from support.models import ROOT

import verifier
from verifier.audit.checking import check_audit

RELEASED = ROOT / "tests/fixtures/released/0.1.0-audit"


@pytest.fixture(scope="module")
def current_audit(tmp_path_factory):
    """The released fixture's audit file, audited by this version."""
    directory = tmp_path_factory.mktemp("current")
    verifier.run_audit(RELEASED / "cruise.yaml", directory / "output")
    return directory


@pytest.fixture(params=["current", "released"])
def output_directory(request, tmp_path):
    source = RELEASED if request.param == "released" else request.getfixturevalue("current_audit")
    return shutil.copytree(source, tmp_path / "copy") / "output"


def list_rejections(directory, job=None):
    checks = check_audit(directory, job)
    return {name.split(" (")[0]: check.reason for name, check in checks if not check.stands}


def edit_record(directory, edit):
    path = directory / "audit.json"
    record = json.loads(path.read_text())
    entries = {entry["name"]: entry for entry in record["requirements"]}
    edit(entries)
    path.write_text(json.dumps(record | {"requirements": list(entries.values())}))


def test_unchanged_audit_is_accepted(output_directory):
    verdicts = [check.stands and check.verdict for _, check in check_audit(output_directory)]
    assert verdicts == ["unsat", "sat", "unsat", "unsat", "sat", "unsat"]


def copy_other_proof(entries):
    identity = {key: entries["never speeds up"][key] for key in ("name", "statement")}
    entries["never speeds up"] = entries["brakes"] | identity


def narrow_range(entries):
    entry = entries["range"]
    before = entry["range"][1]
    entry["range"][1] = entry["attained"][1]
    entry["summary"] = entry["summary"].replace(f"{before:.12g}", f"{entry['range'][1]:.12g}")


def build_edit(name, **values):
    return name, lambda entries: entries[name].update(values)


RECORD_EDITS = {
    "removed": ("never speeds up", lambda entries: entries.pop("never speeds up")),
    "repeated": ("brakes", lambda entries: entries.update(again=entries["brakes"])),
    "added": ("new", lambda entries: entries.update(new=entries["brakes"] | {"name": "new"})),
    "borrowed proof": ("never speeds up", copy_other_proof),
    "status": build_edit("never speeds up", status="holds"),
    "undecided": build_edit("brakes", status="undecided"),
    "statement": build_edit("brakes", statement="Everywhere: accel <= -2.5."),
    "summary": build_edit("range", summary="accel stays between -3 and -2.99 m/s²."),
    "range": ("range", narrow_range),
    "attained": build_edit("range", attained=[-3.5, 0]),
    "missing part": build_edit("range", parts=["low"], evidence=["evidence/range-low"]),
    "swapped parts": build_edit("range", parts=["high", "low"]),
    "no evidence": build_edit("loop", parts=[], evidence=[]),
    "radius": build_edit("radius", radius=3.0),
    "unsafe radius": build_edit("radius", unsafe_radius=50.0),
    "violated radius": build_edit("small radius", radius=19.0),
    "arithmetic": build_edit("brakes", arithmetic="float16"),
    "no arithmetic": build_edit("brakes", arithmetic=None),
    "counterexample": (
        "never speeds up",
        lambda entries: entries["never speeds up"]["counterexample"]["outputs"].update(accel=1e-9),
    ),
}


@pytest.mark.parametrize(("name", "edit"), RECORD_EDITS.values(), ids=RECORD_EDITS)
def test_edited_record_is_rejected(output_directory, name, edit):
    edit_record(output_directory, edit)
    assert list(list_rejections(output_directory)) == [name]


@pytest.mark.parametrize("file", ["model.onnx", "query.vnnlib"])
def test_valid_certificate_of_another_model_or_query_is_rejected(output_directory, file):
    evidence = output_directory / "evidence/brakes"
    model = evidence / "model.onnx"
    query = evidence / "query.vnnlib"
    if file == "model.onnx":
        proto = onnx.load(model)
        proto.graph.node[-1].output[0] = "before"
        proto.graph.initializer.append(onnx.helper.make_tensor("one", 11, [], [1.0]))
        proto.graph.node.append(onnx.helper.make_node("Sub", ["before", "one"], ["Y"]))
        onnx.save(proto, model)
    else:
        query.write_text(query.read_text().replace("2.5", "1.5"))
    result = verifier.verify(model, query, certificate=evidence / "proof.vcert")
    assert result.verdict == "unsat" and result.certificate
    assert list(list_rejections(output_directory)) == ["brakes"]


def test_real_certificate_does_not_prove_a_floating_point_claim(output_directory):
    model, query, proof = (
        output_directory / "evidence/brakes" / name
        for name in ("model.onnx", "query.vnnlib", "proof.vcert")
    )
    verifier.verify(model, query, settings=verifier.Settings(arithmetic="real"), certificate=proof)
    assert "float32" in list_rejections(output_directory)["brakes"]


def test_edited_audit_file_is_rejected(output_directory):
    (path,) = output_directory.parent.rglob("cruise.yaml")
    path.write_text(path.read_text().replace("accel <= 0", "accel <= 9"))
    assert list(list_rejections(output_directory)) == ["audit.json"]


def test_released_audit_without_audit_file_requires_job_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(RELEASED / "output", tmp_path / "a/b/c/output")
    (failure, *others) = check_audit(directory)
    assert "--job" in failure[1].reason and [check.stands for _, check in others] == [True] * 7
    assert not list_rejections(directory, RELEASED / "cruise.yaml")


def test_job_option_checks_against_original_networks(tmp_path):
    audit = write_audit(tmp_path, ABSOLUTE, [{"then": "y <= 3"}])
    directory = tmp_path / "out"
    verifier.run_audit(audit, directory)
    assert not list_rejections(directory, audit)
    onnx.save(HALVE, tmp_path / "net.onnx")
    assert list(list_rejections(directory, audit)) == ["r0", "net.onnx"]
    assert not list_rejections(directory)


def test_all_outcomes_are_accepted_without_original_files(tmp_path):
    radius = {"radius": {"x": 0}, "then": "y < 0.5"}
    requirements = [
        {"then": "y >= -0.01", "network": "*.onnx"},
        radius | {"then": "y < 3"},
        radius | {"then": "y > 0.1"},
        radius | {"at_least": 0.4},
        {"equivalent_to": "halve.onnx", "tolerance": 3.1},
        {"increasing": "y", "in": "x"},
        {"steps": 2, "reach": "x <= 0.3"},
        {"steps": 2, "when": "x >= 1.9", "reach": "0.6 <= x <= 0.7"},
        {"invariant": "x <= 1", "when": "x <= 0", "always": "y <= 1.1"},
        {"invariant": "x <= 1", "always": "y <= 0.5"},
    ]
    originals = tmp_path / "originals"
    directory = tmp_path / "out"
    originals.mkdir()
    audit = write_audit(
        originals, ABSOLUTE, requirements, {"halve.onnx": HALVE}, plant={"x": "y / 3"}
    )
    verifier.run_audit(audit, directory, network=originals / "net.onnx")
    shutil.rmtree(originals)
    assert len(check_audit(directory)) == 11 and not list_rejections(directory)

    def remove_parts(entries):
        del entries["r0 [halve.onnx]"], entries["r8"]["parts"][0], entries["r8"]["evidence"][0]
        entries["r4"]["witness"] = [7.0]

    edit_record(directory, remove_parts)
    assert list(list_rejections(directory)) == ["r0 [halve.onnx]", "r4", "r8"]


def test_check_imports_no_search(current_audit):
    code = """
import pathlib, sys
from verifier.audit.checking import check_audit
assert all(check.stands for _, check in check_audit(pathlib.Path(sys.argv[1])))
packages = "verifier.search", "verifier.bounds", "verifier.solvers"
print([name for name in sys.modules if name.startswith(packages)])
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code, current_audit / "output"], text=True)
        == "[]\n"
    )
