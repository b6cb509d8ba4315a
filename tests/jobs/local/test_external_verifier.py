"""External verifiers: their arguments, failures and termination."""

import gzip
import json
import shlex
import subprocess
import sys

import psutil
import pytest
from support.batches import (
    HOLDS,
    has_exited,
    start_vesper,
    wait_until,
    write_example_files,
    write_job,
)
from support.models import ROOT

from verifier import compare
from verifier.jobs.local.external_verifier import run_external_verifier


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def build_python_command(code, *placeholders):
    return " ".join([shlex.join([sys.executable, "-c", code]), *placeholders])


def test_external_verifier_gets_decompressed_files_as_single_arguments(directory):
    network = directory / "a b; $(touch x) {result}.onnx.gz"
    network.write_bytes(gzip.compress(b"sat"))
    template = build_python_command(
        "import shutil, sys; shutil.copy(*sys.argv[1:])", "{network}", "{result}"
    )
    assert (
        run_external_verifier(
            template, network, directory / "holds.vnnlib", 60, cwd=directory
        ).verdict
        == "sat"
    )
    assert not (directory / "x").exists()


def test_external_failures_are_errors_with_a_reason(directory):
    crash = build_python_command("raise SystemExit('no licence')")
    job = write_job(directory, HOLDS, verifiers={"crash": crash, "absent": "./no-such-program"})
    crashed, absent = compare(job, directory / "out").errors
    assert crashed.reason.endswith("exited with 1: no licence")
    assert absent.reason.startswith("./no-such-program: cannot be run")


# Starts a child, writes the child's process ID to the file `pid`, and waits.
PARENT_AND_CHILD_COMMAND = build_python_command(
    "import os, subprocess; child = subprocess.Popen(['sleep', '600']);"
    "open('new', 'w').write(str(child.pid)); os.rename('new', 'pid'); child.wait()"
)


def has_child_exited(directory):
    try:
        return has_exited(psutil.Process(int((directory / "pid").read_text())))
    except psutil.NoSuchProcess:
        return True


def test_external_verifier_and_children_are_killed_at_timeout(directory):
    result = run_external_verifier(
        PARENT_AND_CHILD_COMMAND,
        directory / "net.onnx",
        directory / "holds.vnnlib",
        1.5,
        cwd=directory,
    )
    assert result.verdict == "timed-out"
    wait_until(lambda: has_child_exited(directory), 30)


def test_external_verifier_exits_when_comparison_is_killed(directory):
    job = write_job(directory, HOLDS, verifiers={"slow": PARENT_AND_CHILD_COMMAND})
    with start_vesper("compare", job, "--out", directory / "out") as run:
        wait_until((directory / "pid").exists)
        assert not has_child_exited(directory)
        run.kill()
        wait_until(lambda: has_child_exited(directory), 30)


def test_benchmark_script_times_a_peer_and_plots_it(directory):
    (directory / "instances.csv").write_text("net.onnx,holds.vnnlib,60\n")
    script = [sys.executable, ROOT / "scripts/benchmark.py"]
    output_path = directory / "times.jsonl"
    peer = "peer=" + build_python_command(
        "import sys; open(sys.argv[1], 'w').write('holds')", "{result}"
    )
    subprocess.run(
        [*script, "time", directory, "--out", output_path, "--through", "none", "--peer", peer]
    )
    assert json.loads(output_path.read_text())["verdict"] == "unsat"
    subprocess.run([*script, "report", output_path, "--plot", directory / "plot.svg"])
    assert "peer (1 of 1)" in (directory / "plot.svg").read_text()
