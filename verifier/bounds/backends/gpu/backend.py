"""Divides batches of dual bounds into chunks that fit the GPU's memory."""

from weakref import WeakKeyDictionary

import numpy as np

from verifier.bounds.backends.gpu.device import Device
from verifier.bounds.backends.gpu.launcher import TILE, KernelLauncher
from verifier.bounds.backends.gpu.matrices import DeviceMatrices
from verifier.bounds.backends.gpu.store import DeviceMultipliers
from verifier.bounds.backends.protocol import (
    BatchLimits,
    DualSolution,
    MultiplierStore,
    ProblemBatch,
    SlotLayout,
    SolveOptions,
    allocate_solution,
)
from verifier.bounds.splits import SplitTable
from verifier.bounds.system import LayeredSystem
from verifier.budget import Budget

# A search's nodes and a solver's workspace may each take this share of the memory that is free, so
# that several processes can use one card.
_MEMORY_SHARE = 0.125
_MAX_STORE_BYTES = 8 * 2**30
_MAX_WORKSPACE_BYTES = 2**31
_MAX_TILES = 512
_MIN_LEAVES, _MAX_LEAVES = 256, 8192
_BATCH_OPERATIONS = 1e10  # multiply-adds of one pass over a batch of leaves
_CHUNK_OPERATIONS = 1e12  # between two checks of the deadline
_MAX_THREADS = 4  # the bookkeeping of more threads would only wait for the GIL
_CALL_WORK, _LAYER_WORK, _PROBLEM_WORK, _OPERATION_WORK = 4e-4, 3e-5, 2e-7, 3e-13
_PREPARE_WORK, _PREPARE_ENTRY_WORK = 5e-4, 2e-9


class GpuBackend:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._matrices: WeakKeyDictionary[LayeredSystem, DeviceMatrices] = WeakKeyDictionary()

    def prepare_solver(self, layout: SlotLayout) -> GpuSolver:
        return GpuSolver(layout, self.get_matrices(layout.network.system), self.device)

    def get_gpu(self) -> GpuBackend:
        return self

    def get_matrices(self, system: LayeredSystem) -> DeviceMatrices:
        return self._matrices.setdefault(system, DeviceMatrices(system, self.device))


class GpuSolver:
    def __init__(self, layout: SlotLayout, matrices: DeviceMatrices, device: Device) -> None:
        self._device = device
        self._matrices = matrices
        self._launcher = KernelLauncher(layout, matrices, device)
        self._slot_count = len(layout.rows)
        self._pass_operations = layout.pass_operations
        self._uncharged_work = _PREPARE_WORK + _PREPARE_ENTRY_WORK * self._pass_operations
        with device.acquire():
            available_bytes = int(_MEMORY_SHARE * device.get_free_bytes())
        self._max_workspace_bytes = min(available_bytes, _MAX_WORKSPACE_BYTES)
        self.max_store_bytes = min(available_bytes, _MAX_STORE_BYTES)
        self.node_bytes = 8 * self._slot_count + 1

    def get_batch_limits(self, cores: int) -> BatchLimits:
        size = int(np.clip(_BATCH_OPERATIONS / self._pass_operations, _MIN_LEAVES, _MAX_LEAVES))
        return BatchLimits(_MIN_LEAVES, size, min(cores, _MAX_THREADS))

    def allocate_multipliers(self, node_count: int) -> DeviceMultipliers:
        return DeviceMultipliers(self._device, node_count, self._slot_count)

    def solve(
        self,
        problems: ProblemBatch,
        splits: SplitTable,
        store: MultiplierStore,
        options: SolveOptions,
        budget: Budget,
    ) -> DualSolution:
        assert isinstance(store, DeviceMultipliers)
        count = len(problems.target)
        solution = allocate_solution(count, self._slot_count, options)
        start = 0
        while start < count:
            budget.check()
            part = slice(start, start + TILE * self._choose_tile_count(options))
            chunk = ProblemBatch._make(field[part] for field in problems)
            if chunk_solution := self._solve_chunk(chunk, splits, store, options):
                for field, values in zip(solution, chunk_solution, strict=True):
                    field[part] = values
                self._charge_chunk(len(chunk.target), options.steps, budget)
                start = part.stop
        return solution

    def _choose_tile_count(self, options: SolveOptions) -> int:
        fitting_count = self._max_workspace_bytes // self._launcher.count_tile_bytes(
            options.value_count
        )
        timely_count = _CHUNK_OPERATIONS / (TILE * self._pass_operations * (2 * options.steps + 1))
        count = int(np.clip(min(fitting_count, timely_count), 1, _MAX_TILES))
        return 1 << (count.bit_length() - 1)  # the launcher rounds other counts up

    def _solve_chunk(
        self,
        problems: ProblemBatch,
        splits: SplitTable,
        store: DeviceMultipliers,
        options: SolveOptions,
    ) -> DualSolution | None:
        """None if the memory ran out and a smaller chunk should be tried."""
        try:
            with self._device.acquire():
                multipliers = store.reserve_nodes(np.maximum(problems.parent, problems.child))
                return self._launcher.solve_chunk(problems, splits, multipliers, options)
        except MemoryError:
            tile_bytes = self._launcher.count_tile_bytes(options.value_count)
            if self._max_workspace_bytes <= tile_bytes:
                raise
            chunk_bytes = tile_bytes * len(problems.target) // TILE
            self._max_workspace_bytes = min(self._max_workspace_bytes, chunk_bytes) // 2
            with self._device.acquire():
                self._launcher.release_workspace()
            return None

    def _charge_chunk(self, problem_count: int, steps: int, budget: Budget) -> None:
        pass_work = _LAYER_WORK * self._launcher.layer_count
        pass_work += _OPERATION_WORK * self._pass_operations * problem_count
        work = _CALL_WORK + _PROBLEM_WORK * problem_count + (2 * steps + 1) * pass_work
        work += self._uncharged_work + self._matrices.collect_work()
        self._uncharged_work = 0.0
        budget.charge(work * budget.thread_count)  # threads take turns on the device
