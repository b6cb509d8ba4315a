"""A CUDA device, through PyTorch. Importing this module takes seconds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch
from numpy.typing import DTypeLike

from verifier.arrays import Array
from verifier.bounds.backends.gpu.device import Buffer
from verifier.errors import DeviceError


class TorchDevice:
    """The first visible card. CUDA_VISIBLE_DEVICES selects it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._stream = torch.cuda.Stream()  # a graph cannot be captured on the default stream

    @contextmanager
    def acquire(self) -> Iterator[None]:
        try:
            with self._lock, torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError as error:
            raise MemoryError("the GPU is out of memory") from error
        except RuntimeError as error:
            summary = str(error).partition("\n")[0]
            raise DeviceError(f"the GPU failed: {summary}") from error

    def get_free_bytes(self) -> int:
        cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return int(torch.cuda.mem_get_info()[0] + cached_bytes)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device="cuda")

    def upload(self, array: Array) -> Buffer:
        return torch.from_numpy(np.ascontiguousarray(array)).to("cuda")

    def download(self, buffer: Buffer) -> Array:
        return np.asarray(buffer.cpu().numpy())

    def record_launches(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay
