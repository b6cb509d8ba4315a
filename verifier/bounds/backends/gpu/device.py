"""What the GPU solver needs from the library that manages the card."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import DTypeLike

from verifier.arrays import Array

type Buffer = Any  # an array on the device, which can be sliced, indexed and assigned to


class Device(Protocol):
    def acquire(self) -> AbstractContextManager[None]:
        """Give this thread sole use of the device. Raises MemoryError if an allocation fails."""

    def get_free_bytes(self) -> int: ...

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        """The contents are undefined."""

    def upload(self, array: Array) -> Buffer: ...

    def download(self, buffer: Buffer) -> Array:
        """Wait for the kernels that have been launched, and copy `buffer`."""

    def record_launches(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the kernel launches of `launch`, without running them."""
