"""A run overwrites only the files that an earlier run wrote."""

import pytest
from support.batches import HOLDS, write_example_files, write_job

from verifier import InputError, compare, run_job
from verifier.jobs.storage import summaries
from verifier.report import comparison

LOGS = "results.jsonl", "runs.jsonl", "superseded.jsonl", ".lock", "certificates"


@pytest.fixture
def job(tmp_path):
    return write_job(write_example_files(tmp_path), HOLDS)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def assert_rejected(command, job, directory, name):
    before = read_files(directory)
    with pytest.raises(InputError, match=f"contains {name}, which no earlier run wrote"):
        command(job, directory)
    assert read_files(directory) == before


@pytest.mark.parametrize(
    ("command", "name"),
    [(run_job, name) for name in (*LOGS, *summaries.SIGNATURES)]
    + [(compare, name) for name in comparison.SIGNATURES],
)
def test_foreign_file_is_rejected_before_anything_is_written(job, command, name):
    (job.parent / name).write_text('{"notes": 1}\n')
    assert_rejected(command, job, job.parent, name)


def test_job_file_is_not_overwritten(job):
    listing = job.with_name("results.csv")
    listing.write_text("net.onnx,holds.vnnlib,60\n")
    assert_rejected(run_job, listing, job.parent, "results.csv")


@pytest.mark.parametrize(
    ("command", "names"), [(run_job, summaries.SIGNATURES), (compare, comparison.SIGNATURES)]
)
def test_foreign_file_beside_an_earlier_run_is_rejected(job, command, names):
    output_directory = job.parent / "out"
    command(job, output_directory)
    assert command(job, output_directory).resumed == 1
    for name in names:
        (output_directory / name).write_text("<svg>notes</svg>")
        assert_rejected(command, job, output_directory, name)
        (output_directory / name).unlink()


def test_summary_copied_from_another_run_is_rejected(job):
    run_job(job, job.parent / "out")
    (job.parent / "out/results.csv").copy_into(job.parent)
    assert_rejected(run_job, job, job.parent, "results.csv")


@pytest.mark.parametrize(
    "sizes",
    [
        {".lock": 0, "results.jsonl": 0},
        {"results.jsonl": 0, "runs.jsonl": 9},
        {"results.jsonl": 9, "runs.jsonl": None},
        {"results.jsonl": None, "runs.jsonl": None, "results.csv": 0},
        {"results.jsonl": None, "runs.jsonl": None, "results.csv": None, "junit.xml": 0},
    ],
)
def test_run_killed_while_writing_resumes(job, sizes):
    run_job(job, job.parent / "out")
    killed = job.parent / "killed"
    killed.mkdir()
    (job.parent / "out/.lock").touch()
    for name, size in sizes.items():
        (killed / name).write_bytes((job.parent / "out" / name).read_bytes()[:size])
    assert run_job(job, killed).resumed == (sizes["results.jsonl"] is None)
    assert run_job(job, killed).resumed == 1
