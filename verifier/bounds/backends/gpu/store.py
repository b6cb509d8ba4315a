"""The multipliers of a search's nodes, on the device."""

import numpy as np

from verifier.arrays import Ints
from verifier.bounds.backends.gpu.device import Buffer, Device
from verifier.bounds.backends.protocol import Multipliers

_GROWTH = 4
_MIN_BYTES = 2**24


class DeviceMultipliers:
    """Nodes are used from index 0 upwards, so the array grows only as far as the search does."""

    def __init__(self, device: Device, node_count: int, slot_count: int) -> None:
        self._device = device
        self._node_count = node_count
        self._slot_count = slot_count
        self._buffer: Buffer = None

    def read(self, nodes: Ints) -> Multipliers:
        with self._device.acquire():
            rows = self.reserve_nodes(nodes)[self._device.upload(nodes.astype(np.int64))]
            values = self._device.download(rows)
        return Multipliers(values[:, 0], values[:, 1])

    def write(self, nodes: Ints, multipliers: Multipliers) -> None:
        values = np.stack(multipliers, axis=1, dtype=np.float32)
        with self._device.acquire():
            indices = self._device.upload(nodes.astype(np.int64))
            self.reserve_nodes(nodes)[indices] = self._device.upload(values)

    def reserve_nodes(self, nodes: Ints) -> Buffer:
        """Return the array of nodes x (alpha, beta) x slots, long enough for `nodes`."""
        required_count = int(nodes.max(initial=0)) + 1
        if self._buffer is None or required_count > len(self._buffer):
            min_count = _MIN_BYTES // (8 * self._slot_count + 1)
            count = min(max(_GROWTH * required_count, min_count), self._node_count)
            shape = max(count, required_count), 2, self._slot_count
            buffer = self._device.allocate(shape, np.float32)
            if self._buffer is not None:
                buffer[: len(self._buffer)] = self._buffer
            self._buffer = buffer
        return self._buffer
