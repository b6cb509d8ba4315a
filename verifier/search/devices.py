"""The back end that the setting `device` names. PyTorch is imported only to use a GPU."""

import os
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from verifier.bounds.backends.cpu.backend import CpuBackend
from verifier.bounds.backends.protocol import BoundBackend
from verifier.errors import DeviceError, InputError

if TYPE_CHECKING:
    from verifier.bounds.backends.gpu.backend import GpuBackend


def create_backend(device: str) -> BoundBackend:
    """Raises InputError if `device` is "cuda" and there is no usable GPU.

    "auto" is the CPU, as no measurement shows yet where a GPU would repay its start-up.
    """
    return load_gpu_backend() if device == "cuda" else CpuBackend()


def require_gpu() -> None:
    """Raise InputError unless a GPU is visible. A process forked later can still use it."""
    if not all(find_spec(name) for name in ("triton", "torch")):
        raise InputError("device=cuda needs the extra `gpu`: pip install 'vesper-verifier[gpu]'")
    import torch

    if not torch.cuda.device_count():
        raise InputError("device=cuda needs an NVIDIA GPU, and PyTorch finds none")


def load_gpu_backend() -> GpuBackend:
    """Start the GPU and load its kernels, once. Raises InputError if that fails."""
    return _create_gpu_backend(os.getpid())


def has_started_gpu() -> bool:
    """Whether this process has begun to use CUDA, which its forked children then cannot."""
    return _create_gpu_backend.cache_info().currsize > 0


@cache
def _create_gpu_backend(process_id: int) -> GpuBackend:
    """One back end for each `process_id`, as a forked process cannot use its parent's."""
    require_gpu()
    from verifier.bounds.backends.gpu.backend import GpuBackend
    from verifier.bounds.backends.gpu.torch_device import TorchDevice
    from verifier.search.gpu_warm_up import warm_up_backend

    try:
        backend = GpuBackend(TorchDevice())
        warm_up_backend(backend)
    except (RuntimeError, MemoryError, DeviceError) as error:
        raise InputError(f"device=cuda: the GPU is not usable: {error}") from error
    return backend
