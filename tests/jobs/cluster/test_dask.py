"""Jobs on a real scheduler and two worker processes, all on the loopback address."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import onnx
import psutil
import pytest
from support.batches import (
    HARD,
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    has_exited,
    read_records,
    save_with_side_file,
    start_process,
    start_vesper,
    wait_for_busy_child,
    wait_until,
    write_example_files,
    write_job,
)
from support.models import build_dense_model, draw_layers, format_vnnlib

from verifier import InputError, compare, run_job

distributed = pytest.importorskip("distributed")
DASK = Path(sys.executable).with_name("dask")
LOCAL = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    file = home / "scheduler.json"
    options = {"cwd": home, "env": os.environ | {"DASK_TEMPORARY_DIRECTORY": str(home)}}
    with ExitStack() as stack:
        command = DASK, "scheduler", *LOCAL, "--port", 0, "--scheduler-file", file
        stack.enter_context(start_process(*command, **options))
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        command = DASK, "worker", address, *LOCAL, "--nthreads", 1
        workers = [
            stack.enter_context(start_process(*command, nanny, **options))
            for nanny in ("--no-nanny", "--nanny")
        ]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield SimpleNamespace(address=address, workers=workers)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Use paths relative to a directory that is not the workers', so they cannot read them."""
    monkeypatch.chdir(write_example_files(tmp_path))
    return Path()


def test_job_files_are_transferred_to_workers(cluster, directory):
    save_with_side_file(build_scaled_relu(3.0), directory / "side.onnx")
    onnx.save(build_dense_model(draw_layers(0, [1, 300, 300, 1])), directory / "large.onnx")
    (directory / "corrupt.onnx").write_text("not a model")
    (directory / "far.vnnlib").write_text(format_vnnlib([(-1, 1)], 1, "(>= Y_0 1000)"))
    names = ["net.onnx", "side.onnx", "corrupt.onnx", "missing.onnx"]
    large = {"network": "large.onnx", "property": ["far.vnnlib"] * 3}
    job = write_job(directory, HOLDS | {"network": names}, large)
    result = run_job(job, "out", scheduler=cluster.address)
    outcomes = {outcome.network: outcome for outcome in result.outcomes}
    assert [outcomes[name].verdict for name in names] == ["unsat", "sat", "error", "error"]
    assert outcomes["corrupt.onnx"].reason.startswith("corrupt.onnx: is not an ONNX model")
    assert [outcome.verdict for outcome in result.outcomes if outcome.network == "large.onnx"] == [
        "unsat"
    ] * 3
    assert run_job(job, "out").resumed == 5  # the hashes are those of a local run


def test_comparison_runs_on_the_cluster(cluster, directory):
    job = write_job(directory, HOLDS, matrix={"seed": [1, 2]}, verifiers={"echo": "echo unsat"})
    result = compare(job, "out", scheduler=cluster.address)
    assert [score.solved for score in result.scores] == [1] * 4


def test_hard_query_is_split_across_idle_workers(cluster, directory):
    (record,) = run_job(
        write_job(directory, HARD, timeout=4), "out", scheduler=cluster.address
    ).records()
    assert record["verdict"] == "timed-out"
    assert record["parts"] > 1
    assert (record["settings"]["part"], record["timeout"]) == (None, 4)


def test_killed_run_stops_its_searches(cluster, directory):
    job = write_job(directory, HARD, HARD)
    with start_vesper("run", job, "--out", "out", "--scheduler", cluster.address) as run:
        search = wait_for_busy_child(cluster.workers[0])
        run.kill()
        wait_until(lambda: has_exited(search), 60)
    assert read_records(directory / "out") == []


def test_killed_dask_worker_loses_no_instance(cluster, directory):
    """This leaves the cluster with one worker, so it is the last to use it."""
    job = write_job(directory, *[HARD | {"timeout": 1.5}] * 3, *[HOLDS, VIOLATED] * 5)
    with start_vesper("run", job, "--out", "out", "--scheduler", cluster.address) as run:
        search = wait_for_busy_child(cluster.workers[0])
        cluster.workers[0].kill()
        assert run.wait(120) == 0
    verdicts = sorted(record["verdict"] for record in read_records(directory / "out"))
    assert verdicts == ["sat"] * 5 + ["timed-out"] * 3 + ["unsat"] * 5
    assert has_exited(search)


def test_worker_under_nanny_exits_normally_with_its_child(directory):
    """The nanny kills a worker that does not exit in time, which gives a non-zero exit code."""
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=(directory / "scratch").resolve(),
    ) as local_cluster:
        result = run_job(
            write_job(directory, HOLDS), "out", scheduler=local_cluster.scheduler_address
        )
        assert result.outcomes[0].verdict == "unsat"
        (nanny,) = local_cluster.workers.values()
        worker_process = nanny.process.process
        (child,) = psutil.Process(nanny.pid).children()
        local_cluster.sync(nanny.close, timeout=60)
        assert worker_process.exitcode == 0
        assert has_exited(child)


def test_unusable_address_is_an_input_error(directory):
    with pytest.raises(InputError, match="no Dask scheduler answers"):
        run_job(write_job(directory, HOLDS), "out", scheduler="nonsense://127.0.0.1")
