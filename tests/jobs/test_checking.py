"""The check of a run passes only if the evidence proves the entire job."""

import json
import shutil

import onnx
import pytest
from support.batches import (
    HARD,
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    read_records,
    write_example_files,
    write_job,
)
from support.models import format_vnnlib, run_vesper

from verifier import check_folder, run_job

OTHER = HOLDS | {"property": "other.vnnlib"}
REAL = {"arithmetic": "real"}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "other.vnnlib").write_text(format_vnnlib([(-1, 1)], 1, "(>= Y_0 3)"))
    return write_example_files(tmp_path)


def run_certified(directory, *instances, **options):
    job = write_job(directory, *instances, workers=1)
    return run_job(job, directory / "out", certificates=True, **options)


def list_rejections(directory):
    checks = check_folder(directory / "out")
    return [f"{name}: {check.reason}" for name, check in checks if not check.stands]


def write_records(directory, edited):
    lines = (json.dumps(record) + "\n" for record in edited)
    (directory / "out/results.jsonl").write_text("".join(lines))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda a, b, c: [a, c], "other.vnnlib: it has no record"),
        (lambda a, b, c: [], "violated.vnnlib: it has no record"),
        (lambda a, b, c: [a, a, c], "other.vnnlib: it has no record"),
        (lambda a, b, c: [a, b, c, a], "holds.vnnlib: the record belongs to no instance"),
        (lambda a, b, c: [a, b, c, {}], "results.jsonl:4: the line is not a record"),
        (lambda a, b, c: [a, b, c | {"network": 1}], "results.jsonl:3: the line is not a record"),
        (lambda a, b, c: [a | {"certificate": b["certificate"]}, b, c], "for another property"),
        (lambda a, b, c: [a | {"part": [0, 2]}, b, c], "only part [0, 2]"),
        (lambda a, b, c: [a | {"sha256": {}}, b, c], "changed since the run"),
        (lambda a, b, c: [a | {"verdict": "unknown"}, b, c], "undecided (unknown)"),
        (lambda a, b, c: [a, b, c | {"counterexample": {"inputs": [0]}}], "does not replay"),
        (
            lambda a, b, c: [a, b, c | {"verdict": "unsat", "certificate": a["certificate"]}],
            "violated.vnnlib: it is for another property",
        ),
    ],
)
def test_missing_extra_and_edited_records_are_named(directory, edit, expected):
    run_certified(directory, HOLDS, OTHER, VIOLATED)
    assert list_rejections(directory) == []
    write_records(directory, edit(*read_records(directory / "out")))
    assert expected in "\n".join(list_rejections(directory))


def test_check_of_killed_run_exits_1(directory):
    run_certified(directory, HOLDS, OTHER)
    path = directory / "out/results.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    process = run_vesper("check", directory / "out")
    assert process.returncode == 1
    assert "other.vnnlib: rejected: it has no record" in process.stdout


def test_timeouts_errors_and_parts_are_rejected(directory):
    missing = HOLDS | {"property": "none.vnnlib"}
    part = HOLDS | {"settings": {"part": [0, 2]}}
    run_certified(directory, HARD | {"timeout": 0.01}, missing, part)
    timed_out, partial, error = list_rejections(directory)
    assert "undecided (timed-out" in timed_out
    assert "only part [0, 2]" in partial
    assert "undecided (error" in error


def test_expectations_come_from_the_job(directory):
    (directory / "empty.vnnlib").write_text(format_vnnlib([(1, -1)], 1, "(>= Y_0 0)"))
    instances = HOLDS | {"property": "empty.vnnlib"}, VIOLATED
    run_certified(directory, *instances)
    assert list_rejections(directory) == []
    write_job(directory, *(entry | {"expect": "holds"} for entry in instances))
    write_records(
        directory, [entry | {"vacuous": False} for entry in read_records(directory / "out")]
    )
    vacuous, violated = list_rejections(directory)
    assert "vacuous" in vacuous
    assert "the job expects unsat, and it is sat" in violated


def test_real_proof_is_valid_only_if_requested(directory):
    run_certified(directory, HOLDS | {"settings": REAL})
    assert list_rejections(directory) == []
    write_job(directory, HOLDS)
    assert "over the reals" in list_rejections(directory)[0]
    run_certified(directory, HOLDS, settings=REAL)
    assert list_rejections(directory) == []
    run_certified(directory, HOLDS | {"settings": {"arithmetic": "float32"}}, settings=REAL)
    assert "over the reals" in list_rejections(directory)[0]


def test_changed_network_is_named_even_if_the_counterexample_replays(directory):
    run_certified(directory, VIOLATED)
    onnx.save(build_scaled_relu(2.0), directory / "net.onnx")
    assert list_rejections(directory)[0].endswith("changed since the run: net.onnx")


def test_properties_with_equal_names_need_separate_proofs(directory):
    def make_instance(limit):
        return HOLDS | {"property": {"name": "p", "box": [[0, 1]], "ensure": f"y[0] <= {limit}"}}

    run_certified(directory, make_instance(2), make_instance(3))
    assert list_rejections(directory) == []
    write_job(directory, make_instance(2), make_instance(0.5))
    assert len(list_rejections(directory)) == 1


@pytest.mark.parametrize("damage", ["delete", "truncate", "swap"])
def test_lost_certificates_are_regenerated(directory, damage):
    run_certified(directory, HOLDS, OTHER, VIOLATED)
    first, second = (directory / "out/certificates").iterdir()
    if damage == "delete":
        shutil.rmtree(first.parent)
    else:
        first.write_bytes(first.read_bytes()[:-9] if damage == "truncate" else second.read_bytes())
    lost_count = 2 if damage == "delete" else 1
    assert len(list_rejections(directory)) == lost_count
    assert run_certified(directory, HOLDS, OTHER, VIOLATED).resumed == 3 - lost_count
    assert list_rejections(directory) == []
