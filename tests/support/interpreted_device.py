"""Host memory in place of a GPU, so that Triton's interpreter runs the GPU back end's kernels."""

import os
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from threading import Lock

import numpy as np
import pytest

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is built for Linux only")


class HostBuffer(np.ndarray):
    """The methods by which the interpreter would copy a PyTorch tensor. None needs to copy."""

    def data_ptr(self):
        return self.ctypes.data

    def _get_self(self, *arguments, **keywords):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _get_self


class InterpretedDevice:
    def __init__(self, max_allocation_bytes=2**30):
        self.max_allocation_bytes = max_allocation_bytes
        self._lock = Lock()

    @contextmanager
    def acquire(self):
        with self._lock, np.errstate(all="ignore"):
            yield

    def get_free_bytes(self):
        return 2**30

    def allocate(self, shape, dtype):
        """Filled with NaN or -1, to expose a read of anything that was never written."""
        size = np.prod(shape) * np.dtype(dtype).itemsize
        if size > self.max_allocation_bytes:
            raise MemoryError
        return np.full(size, 0xFF, np.uint8).view(dtype).reshape(shape).view(HostBuffer)

    def upload(self, array):
        return np.array(array, order="C").view(HostBuffer)

    def download(self, buffer):
        return np.array(buffer)

    def record_launches(self, launch):
        return launch


@cache
def has_gpu():
    from verifier import InputError
    from verifier.search.devices import require_gpu

    try:
        require_gpu()
    except InputError:
        return False
    return True


def create_gpu_backend(device=None):
    """On the machine's GPU if it has one, and otherwise on `device` or a new interpreted one."""
    if has_gpu():
        from verifier.search.devices import load_gpu_backend

        return load_gpu_backend()
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from verifier.bounds.backends.gpu.backend import GpuBackend

    return GpuBackend(device or InterpretedDevice())
