"""Worker processes: failures, limits, the model cache and the division of cores."""

from contextlib import closing

import onnx
import psutil
import pytest
from support.batches import (
    HARD,
    HOLDS,
    VIOLATED,
    build_scaled_relu,
    read_records,
    start_vesper,
    wait_for_busy_child,
    write_example_files,
    write_job,
)

from verifier import load_model, run_job
from verifier.jobs.instances import Instance
from verifier.jobs.local import pool
from verifier.jobs.local.worker import Worker
from verifier.jobs.local.worker_process import WorkerProcess, create_shared_integer


@pytest.fixture
def directory(tmp_path):
    return write_example_files(tmp_path)


def test_corrupt_files_and_killed_worker_do_not_affect_other_instances(directory):
    (directory / "corrupt.onnx").write_bytes((directory / "hard.onnx").read_bytes()[:999])
    broken = [HOLDS | {"network": "corrupt.onnx"}, HOLDS | {"property": "missing.vnnlib"}]
    job = write_job(directory, HARD, *broken, HOLDS, VIOLATED, workers=1)
    with start_vesper("run", job, "--out", directory / "out") as run:
        wait_for_busy_child(run).kill()
        assert run.wait(120) == 1
    killed, corrupt, missing, *others = read_records(directory / "out")
    assert "killed by SIGKILL" in killed["reason"]
    assert "corrupt.onnx: is not an ONNX model" in corrupt["reason"]
    assert "missing.vnnlib: cannot be read" in missing["reason"]
    assert [record["verdict"] for record in others] == ["unsat", "sat"]


def test_hung_worker_is_killed_at_timeout(directory):
    job = write_job(directory, HARD | {"timeout": 2}, HOLDS, workers=1)
    with start_vesper("run", job, "--out", directory / "out") as run:
        wait_for_busy_child(run).suspend()
        assert run.wait(120) == 0
    assert [record["verdict"] for record in read_records(directory / "out")] == [
        "timed-out",
        "unsat",
    ]


def test_worker_is_terminated_at_memory_limit(directory):
    (outcome,) = run_job(write_job(directory, HARD, memory=20), directory / "out").outcomes
    assert outcome.reason == "the worker exceeded its memory limit of 20 MiB"


def test_worker_killed_while_idle_is_replaced(directory):
    instance = Instance(**HOLDS, job_directory=directory)
    before = psutil.Process().children()
    with closing(WorkerProcess(create_shared_integer(1), 2**40)) as worker_process:
        worker_process.solve_instance(instance, lambda: False)
        (worker,) = set(psutil.Process().children()) - set(before)
        worker.kill()
        assert worker_process.solve_instance(instance, lambda: False)["verdict"] == "unsat"


def test_idle_cores_are_reassigned_to_remaining_instances(directory, monkeypatch):
    count = create_shared_integer(0)
    monkeypatch.setattr(pool, "count_usable_cores", lambda: 4)
    monkeypatch.setattr(pool, "create_shared_integer", lambda value: count)
    solving = pool.solve_locally([Instance(**HOLDS, job_directory=directory)] * 5, 99, None)
    assert [count.value for _ in solving] == [1, 1, 1, 2, 4]


@pytest.mark.parametrize(("max_weights", "expected"), [(0, "abacab"), (1, "abcb"), (2, "abc")])
def test_model_cache_evicts_least_recently_used(directory, monkeypatch, max_weights, expected):
    loaded_names = []

    def load_and_record(path):
        loaded_names.append(path.name)
        return load_model(path)

    monkeypatch.setattr("verifier.jobs.local.worker.load_model", load_and_record)
    monkeypatch.setattr("verifier.jobs.local.worker._estimate_model_size", lambda model: 1)
    monkeypatch.setattr("verifier.jobs.local.worker._MAX_CACHED_WEIGHTS", max_weights)
    worker = Worker(lambda: 1)
    for name in "aabacab":
        (directory / "net.onnx").copy(directory / name)
        assert (
            worker.solve_instance(Instance(name, "holds.vnnlib", directory))["verdict"] == "unsat"
        )
    assert "".join(loaded_names) == expected


def test_model_cache_reloads_changed_file(directory):
    worker = Worker(lambda: 1)
    instance = Instance(**HOLDS, job_directory=directory)
    assert worker.solve_instance(instance)["verdict"] == "unsat"
    onnx.save(build_scaled_relu(3.0), directory / "net.onnx")
    assert worker.solve_instance(instance)["verdict"] == "sat"
