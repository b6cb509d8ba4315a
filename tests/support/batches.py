"""Input files and process helpers for the tests of batch jobs."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress

import onnx
import psutil
import yaml

from support.models import VESPER, build_dense_model, draw_layers, format_vnnlib

# With these settings, hard.onnx and hard.vnnlib run longer than any test.
HARD = {
    "network": "hard.onnx",
    "property": "hard.vnnlib",
    "settings": {"strategy": "milp", "bounds": "interval", "attack": False},
}
HOLDS = {"network": "net.onnx", "property": "holds.vnnlib"}
VIOLATED = {"network": "net.onnx", "property": "violated.vnnlib"}


def build_scaled_relu(scale):
    """y = scale * relu(x)"""
    return build_dense_model([([[1.0]], [0.0]), ([[scale]], [0.0])])


def write_example_files(directory):
    onnx.save(build_scaled_relu(1.0), directory / "net.onnx")
    onnx.save(build_dense_model(draw_layers(0, [30, 60, 60, 60, 60, 1])), directory / "hard.onnx")
    (directory / "holds.vnnlib").write_text(format_vnnlib([(-1, 1)], 1, "(>= Y_0 2)"))
    (directory / "violated.vnnlib").write_text(format_vnnlib([(-1, 1)], 1, "(>= Y_0 0.5)"))
    (directory / "hard.vnnlib").write_text(format_vnnlib([(-1, 1)] * 30, 1, "(>= Y_0 25)"))
    return directory


def save_with_side_file(model, path):
    (path.parent / "weights.bin").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)


def write_job(directory, *instances, **keys):
    path = directory / "job.yaml"
    path.write_text(yaml.safe_dump({**keys, "instances": list(instances)}, sort_keys=False))
    return path


def read_records(output_directory):
    """Return the complete lines of results.jsonl in `output_directory`."""
    path = output_directory / "results.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def get_verdicts(result):
    return {outcome.property: outcome.verdict for outcome in result.outcomes}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.02)
    return value


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_for_busy_child(process, name=None):
    """Wait for a child of `process`, or a descendant named `name`, to use 0.3 s of CPU."""
    initial_cpu_seconds = {}
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            initial_cpu_seconds[child] = child.cpu_times().user

    def find_busy_child():
        with suppress(psutil.NoSuchProcess):
            for child in process.children(recursive=bool(name)):
                is_busy = child.cpu_times().user > initial_cpu_seconds.get(child, 0) + 0.3
                if is_busy and name in (None, child.name()):
                    return child
        return None

    return wait_until(find_busy_child)


@contextmanager
def start_process(*command, **options):
    """Start `command`, and kill it and its descendants when the context exits."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with psutil.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def start_vesper(*arguments, **options):
    return start_process(VESPER, *arguments, **options)
