"""A run that is stopped, or whose inputs change, ends with one current record per instance."""

import json
import os
import shutil
import signal
from functools import partial

import numpy as np
import onnx
import pytest
from support.batches import (
    HARD,
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    get_verdicts,
    has_exited,
    read_records,
    save_with_side_file,
    start_vesper,
    wait_for_busy_child,
    wait_until,
    write_example_files,
    write_job,
)
from support.models import build_dense_model, draw_layers, format_vnnlib, run_vesper

from verifier import InputError, run_job


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def run_saved_job(directory, **options):
    return run_job(directory / "job.yaml", directory / "out", **options)


@pytest.mark.parametrize("stop", ["ctrl-c", "kill -9"])
def test_stopped_run_leaves_no_process_and_resumes(directory, stop):
    job = write_job(directory, HOLDS, HARD, VIOLATED, workers=1)
    output_directory = directory / "out"
    # A child of a background process would inherit an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start_vesper(
        "run", job, "--out", output_directory, process_group=0, preexec_fn=restore_sigint
    ) as run:
        wait_until(lambda: read_records(output_directory))
        worker = wait_for_busy_child(run)
        if stop == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
            assert run.wait(60) == 130
        else:
            run.kill()
        wait_until(lambda: has_exited(worker), 30)
    before = read_records(output_directory)
    (directory / "hard.vnnlib").write_text(format_vnnlib([(0, 0)] * 30, 1, "(>= Y_0 25)"))
    assert run_saved_job(directory).resumed == 1
    assert read_records(output_directory)[:1] == before
    assert [record["verdict"] for record in read_records(output_directory)] == [
        "unsat",
        "unsat",
        "sat",
    ]


def test_truncated_record_is_run_again(directory):
    write_job(directory, HOLDS, VIOLATED)
    run_saved_job(directory)
    path = directory / "out/results.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    assert run_saved_job(directory).resumed == 1
    assert sorted(record["verdict"] for record in read_records(directory / "out")) == [
        "sat",
        "unsat",
    ]


def change_network(directory):
    status = (directory / "net.onnx").stat()
    onnx.save(build_scaled_relu(3.0), directory / "net.onnx")
    os.utime(directory / "net.onnx", ns=(status.st_atime_ns, status.st_mtime_ns))


def change_property(directory):
    shutil.copy(directory / "violated.vnnlib", directory / "holds.vnnlib")


@pytest.mark.parametrize("change", [change_network, change_property])
def test_changed_file_is_run_again(directory, change):
    write_job(directory, HOLDS)
    assert get_verdicts(run_saved_job(directory)) == {"holds.vnnlib": "unsat"}
    change(directory)
    assert [outcome.verdict for outcome in run_saved_job(directory).outcomes] == ["sat"]
    assert json.loads((directory / "out/superseded.jsonl").read_text())["verdict"] == "unsat"


def test_changed_side_file_is_run_again(directory):
    write_job(directory, HOLDS)
    save_with_side_file(build_scaled_relu(1.0), directory / "net.onnx")
    model = (directory / "net.onnx").read_bytes()
    assert get_verdicts(run_saved_job(directory)) == {"holds.vnnlib": "unsat"}
    save_with_side_file(build_scaled_relu(3.0), directory / "net.onnx")
    assert (directory / "net.onnx").read_bytes() == model
    assert get_verdicts(run_saved_job(directory)) == {"holds.vnnlib": "sat"}


def test_changed_points_and_written_properties_are_run_again(directory):
    def write_inputs(point, limit):
        np.save(directory / "points.npy", [[point] * 30])
        sweep = {"robustness": {"points": "points.npy", "radius": 0}}
        box = {"box": [[-1, 1]], "ensure": f"y[0] <= {limit}"}
        write_job(directory, {"network": "two.onnx", "property": sweep}, HOLDS | {"property": box})

    onnx.save(build_dense_model(draw_layers(0, [30, 2])), directory / "two.onnx")
    write_inputs(0.0, 2)
    assert [run_saved_job(directory).resumed for _ in range(2)] == [0, 2]
    write_inputs(1.0, 3)
    assert run_saved_job(directory).resumed == 0


def test_changed_settings_are_run_again_but_a_changed_expectation_is_not(directory):
    write_job(directory, HOLDS)
    run_saved_job(directory)
    write_job(directory, HOLDS | {"expect": "sat"})
    result = run_saved_job(directory)
    assert (result.resumed, len(result.failures)) == (1, 1)
    assert run_saved_job(directory, settings={"seed": 1}).resumed == 0
    assert run_saved_job(directory, settings={"seed": 1}, timeout=9).resumed == 0


def test_error_is_retried(directory):
    write_job(directory, HOLDS | {"property": "late.vnnlib"})
    assert get_verdicts(run_saved_job(directory)) == {"late.vnnlib": "error"}
    shutil.copy(directory / "holds.vnnlib", directory / "late.vnnlib")
    assert get_verdicts(run_saved_job(directory)) == {"late.vnnlib": "unsat"}


def test_duplicate_names_and_rows_have_separate_records(directory):
    for name, scale in (("a", 1.0), ("b", 3.0)):
        (directory / name).mkdir()
        onnx.save(build_scaled_relu(scale), directory / name / "net.onnx")
        (directory / name / "list.csv").write_text("net.onnx,../holds.vnnlib,60\n" * 2)
    write_job(directory, {"include": "a/list.csv"}, {"include": "b/list.csv"})
    run_saved_job(directory)
    assert run_saved_job(directory).resumed == 4
    actual = sorted(
        (record["source"], record["verdict"]) for record in read_records(directory / "out")
    )
    assert actual == [("a/list.csv", "unsat")] * 2 + [("b/list.csv", "sat")] * 2


def test_concurrent_run_in_same_directory_is_rejected(directory):
    job = write_job(directory, HOLDS, HARD, workers=1)
    output_directory = directory / "out"
    with start_vesper("run", job, "--out", output_directory):
        before = wait_until(lambda: read_records(output_directory))
        second = run_vesper("run", job, "--out", output_directory)
        assert (second.returncode, read_records(output_directory)) == (2, before)
        assert "another run is writing here" in second.stderr


def test_results_of_newer_format_are_not_modified(directory):
    write_job(directory, HOLDS)
    (directory / "out").mkdir()
    (directory / "out/results.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(InputError, match="needs a newer Vesper"):
        run_saved_job(directory)
    assert read_records(directory / "out") == [{"format": 2}]
