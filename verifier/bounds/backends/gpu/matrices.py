"""A network's weights on the device. Networks that differ only in their bounds share them."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from verifier.arrays import Ints, Sparse
from verifier.bounds.backends.gpu.buffers import PANEL, Panels
from verifier.bounds.backends.gpu.device import Device
from verifier.bounds.blocked_matrix import pack_matrix
from verifier.bounds.system import LayeredSystem

_PACKING_ENTRY_WORK = 2e-8


class DeviceMatrices:
    """Each direction is uploaded on first use, which needs `device` to be acquired."""

    def __init__(self, system: LayeredSystem, device: Device) -> None:
        self._weights = system.weights
        self._starts = system.starts
        self._device = device
        self._uncharged_work = 0.0
        panel_counts = -(-np.diff(system.starts) // PANEL.value)
        # The panels of each layer, from the inputs to the atoms.
        self.layers = [range(*ends) for ends in pairwise([0, *panel_counts.cumsum().tolist()])]
        self.panel_count = self.layers[-1].stop

    @cached_property
    def fan_out(self) -> Ints:
        return np.asarray(np.diff(self._transposed.indptr), np.int64)

    @cached_property
    def forward(self) -> Panels:
        return self._upload_panels(self._weights)

    @cached_property
    def backward(self) -> Panels:
        return self._upload_panels(self._transposed)

    def collect_work(self) -> float:
        """Return the work of the uploads since the last call."""
        work = self._uncharged_work
        self._uncharged_work = 0.0
        return work

    @cached_property
    def _transposed(self) -> Sparse:
        return self._weights.tocsc()

    def _upload_panels(self, matrix: Sparse) -> Panels:
        packed = pack_matrix(matrix, self._starts, PANEL.value)
        self._uncharged_work += _PACKING_ENTRY_WORK * matrix.nnz
        indptr = packed.indptr.astype(np.int32)
        arrays = packed.rows, indptr, packed.columns.view(np.int32), packed.values
        return Panels(*map(self._device.upload, arrays))
