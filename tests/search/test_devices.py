"""The setting `device`, and whole queries on the GPU back end."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from support.interpreted_device import InterpretedDevice, create_gpu_backend, has_gpu, needs_triton
from support.models import ROOT, run_vesper
from support.oracle import enumerate_network

import verifier
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.budget import Budget
from verifier.errors import DeviceError
from verifier.search import devices
from verifier.search.neuron_split import engine

needs_no_gpu = pytest.mark.skipif(has_gpu(), reason="it needs a machine without a GPU")
CUDA = verifier.Settings(device="cuda", strategy="phases", attack=False, threads=1)


def install_backend(monkeypatch, backend):
    """Make `backend` the process's GPU, with few steps, as the interpreter is slow."""
    monkeypatch.setattr(devices, "_create_gpu_backend", lambda _: backend)
    monkeypatch.setattr("verifier.api.warm_up.require_gpu", lambda: None)
    for name in ("_ROOT_STEPS", "_CHILD_STEPS", "_STALLED_STEPS"):
        monkeypatch.setattr(engine, name, 1)


def build_query(relative_offset):
    enumeration = enumerate_network(0, (2, 4, 4, 1))
    outputs = enumeration.outputs[:, 0]
    threshold = outputs.max() + relative_offset * np.ptp(outputs)
    return enumeration.model, enumeration.build_query(f"(>= Y_0 {threshold})")


@needs_triton
def test_checker_accepts_a_certificate_from_the_gpu(monkeypatch, tmp_path):
    install_backend(monkeypatch, create_gpu_backend())
    model, query = build_query(0.02)
    result = verifier.verify(model, query, settings=CUDA, certificate=tmp_path / "proof.vcert")
    assert (result.verdict, result.warnings) == ("unsat", ())
    assert result.stats.phase_splits > 0
    assert verifier.check(result.certificate, model, query).stands


@needs_triton
@needs_no_gpu
def test_lost_device_is_an_error(monkeypatch):
    class LostDevice(InterpretedDevice):
        @contextmanager
        def acquire(self):
            raise DeviceError("the GPU failed")
            yield

    install_backend(monkeypatch, create_gpu_backend(LostDevice()))
    result = verifier.verify(*build_query(0.02), settings=CUDA)
    assert (result.verdict, result.reason) == ("error", "DeviceError: the GPU failed")


@needs_triton
@needs_no_gpu
def test_exhausted_memory_gives_smaller_chunks_and_then_an_error():
    network, _ = enumerate_network(0).build_reduced()
    problems = build_problems(np.resize(network.unstable, 200), 1)

    def solve_within(max_bytes):
        backend = create_gpu_backend(InterpretedDevice(max_bytes))
        dual = DualBound(network, BoundContext(backend=backend))
        return dual.solve(problems, SolveOptions(0), Budget()).bound

    tile_bytes = 64 * 12 * 4 * (len(network.unstable) + 1)
    assert np.array_equal(solve_within(tile_bytes), solve_within(2**30))
    with pytest.raises(MemoryError):
        solve_within(tile_bytes // 2)


@needs_no_gpu
def test_cuda_without_a_gpu_is_an_input_error(tmp_path):
    with pytest.raises(verifier.InputError, match="device=cuda needs"):
        verifier.verify(*build_query(0.02), settings=CUDA)
    arguments = "run", ROOT / "configs/quickstart.yaml", "--out", tmp_path, "--set", "device=cuda"
    completed = run_vesper(*arguments)
    assert completed.returncode == 2
    assert "device=cuda needs" in completed.stderr


def test_short_query_imports_no_gpu_library():
    program = (
        "import sys, verifier\n"
        "verifier.verify('cruise/controller.onnx', 'cruise/brakes-when-close.vnnlib')\n"
        "print([name for name in sys.modules if 'triton' in name or 'torch' in name])"
    )
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT / "configs", text=True) == "[]\n"
