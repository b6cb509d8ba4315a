"""Launches the kernels of the descent, on chunks of points."""

import math
from functools import cached_property

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.attack.descent import AttackObjective, StepSchedule, compute_step
from verifier.attack.gpu import kernels
from verifier.attack.gpu.kernels import DescentState, DeviceObjective
from verifier.bounds.backends.gpu.backend import GpuBackend
from verifier.bounds.backends.gpu.launcher import TILE, launch_kernel, merge_tiles
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.budget import Budget
from verifier.network.graph import RELU

_MAX_CHUNK_VALUES = 2**25
_LAYER_WORK, _OPERATION_WORK, _COORDINATE_WORK = 4e-5, 3e-13, 2e-9


class GpuDescent:
    def __init__(
        self, network: BoundedNetwork, objective: AttackObjective, backend: GpuBackend
    ) -> None:
        """`network` has only linear rows and ReLUs."""
        self._network = network
        self._host_objective = objective
        self._device = backend.device
        self._matrices = backend.get_matrices(network.system)
        self._inputs, *layers = self._matrices.layers
        self._layers = [layer for layer in layers if layer]
        self.evaluation_work = _OPERATION_WORK * (network.weights.nnz + 20 * network.size)

    def estimate_work(self, point_count: int, pass_count: int) -> float:
        launch_work = _LAYER_WORK * (len(self._layers) + 1)
        pass_work = max(launch_work, point_count * self.evaluation_work)
        transfer_work = _COORDINATE_WORK * point_count * self._network.input_count
        return (pass_count + 2) * pass_work + transfer_work

    def descend_points(
        self, points: Floats, target_disjuncts: Ints, schedule: StepSchedule, budget: Budget
    ) -> Floats:
        """Overwrite `points` with their best iterates, and return their margins."""
        margins = np.empty(len(points), np.float32)
        chunk_size = TILE * max(_MAX_CHUNK_VALUES // (self._network.size * TILE), 1)
        for start in range(0, len(points), chunk_size):
            budget.check()
            chunk = slice(start, start + chunk_size)
            with self._device.acquire():
                result = self._descend_chunk(points[chunk], target_disjuncts[chunk], schedule)
            points[chunk], margins[chunk] = result
        work = self.estimate_work(len(points), 2 * schedule.step_count + 1)
        budget.charge(work + self._matrices.collect_work())
        return margins

    @cached_property
    def _objective(self) -> DeviceObjective:
        lower, upper, indptr, atoms = self._host_objective
        rows = self._network.bias.astype(np.float32), (self._network.kind == RELU).astype(np.int8)
        arrays = *rows, lower, upper, indptr.astype(np.int32), atoms.astype(np.int32)
        return DeviceObjective._make(map(self._device.upload, arrays))

    def _descend_chunk(
        self, points: Floats, target_disjuncts: Ints, schedule: StepSchedule
    ) -> tuple[Array, Array]:
        state = self._load_points(points, target_disjuncts)
        for step in range(schedule.step_count):
            self._take_step(state, *compute_step(schedule, step))
        self._take_step(state, 0.0, 0.0)  # evaluates the last iterate
        best_points = merge_tiles(self._device.download(state.best_points))
        return best_points[: len(points)], self._device.download(state.margins)[: len(points)]

    def _load_points(self, points: Floats, target_disjuncts: Ints) -> DescentState:
        device, network = self._device, self._network
        tile_count = math.ceil(len(points) / TILE)
        point_count = tile_count * TILE  # the last tile is filled with repeats
        tiles = np.resize(points, (tile_count, TILE, network.input_count))
        state = DescentState(
            activations=device.allocate((tile_count, network.size, TILE), np.float32),
            gradient=device.allocate((tile_count, network.size, TILE), np.float32),
            best_points=device.upload(tiles.transpose(0, 2, 1)),
            margins=device.upload(np.full(point_count, np.inf, np.float32)),
            is_best=device.allocate((point_count,), np.int32),
            target_disjuncts=device.upload(np.resize(target_disjuncts, point_count)),
        )
        state.activations[:, : network.input_count] = state.best_points
        state.gradient[:, : network.input_count] = 0
        return state

    def _take_step(self, state: DescentState, step_size: float, leak: float) -> None:
        network = self._network
        tile_count = len(state.activations)
        forward = self._matrices.forward, self._objective, state
        backward = self._matrices.backward, self._objective, state
        for layer in self._layers:
            grid = len(layer), tile_count
            launch_kernel(kernels.evaluate_layer, grid, *forward, layer.start, network.size)
        sizes = network.size, network.first_atom, network.disjuncts.shape[0]
        launch_kernel(kernels.update_margins, (tile_count, 1), self._objective, state, *sizes)
        for layer in reversed(self._layers[:-1]):
            grid = len(layer), tile_count
            arguments = *backward, layer.start, network.size, leak
            launch_kernel(kernels.differentiate_layer, grid, *arguments)
        grid = len(self._inputs), tile_count
        arguments = *backward, network.size, network.input_count, step_size
        launch_kernel(kernels.move_inputs, grid, *arguments)
