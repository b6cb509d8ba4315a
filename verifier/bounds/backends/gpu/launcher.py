"""Launches the kernels that solve one chunk of problems, on one SlotLayout."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from verifier.arrays import Array
from verifier.bounds.backends.float32_rows import round_rows
from verifier.bounds.backends.gpu import buffers, passes, transfers
from verifier.bounds.backends.gpu.buffers import DeviceRelaxation, Panels, Workspace
from verifier.bounds.backends.gpu.device import Buffer, Device
from verifier.bounds.backends.gpu.matrices import DeviceMatrices
from verifier.bounds.backends.protocol import DualSolution, ProblemBatch, SlotLayout, SolveOptions
from verifier.bounds.splits import SplitTable

TILE = buffers.TILE.value
_PANEL = buffers.PANEL.value
_WARP_COUNT = 4
_MIN_RECORDED_STEPS = 3  # recording a CUDA graph costs about as much as launching two steps


class KernelLauncher:
    """`device` must be acquired for every call."""

    def __init__(self, layout: SlotLayout, matrices: DeviceMatrices, device: Device) -> None:
        self._layout = layout
        self._matrices = matrices
        self._device = device
        network = layout.network
        self._size = network.size
        self._slot_count = len(layout.rows)
        starts = network.system.starts
        layer_count = int(np.searchsorted(starts[:-1], layout.stop))
        self._layers = [layer for layer in matrices.layers[:layer_count] if layer]
        self._is_prefix = layer_count < len(matrices.layers)
        if self._is_prefix and self._slot_count > layout.relu_count:
            self._layers.append(matrices.layers[-1])
        self.layer_count = len(self._layers)
        self._workspace: Workspace | None = None
        self._recorded_steps: dict[tuple[int, int], Callable[[], None]] = {}

    def count_tile_bytes(self, value_count: int) -> int:
        state_count = self._slot_count * buffers.STATE_FIELDS.value
        value_count += 2 * self._size + state_count + 2 * self._matrices.panel_count + 16
        return int(4 * TILE * value_count)

    def release_workspace(self) -> None:
        self._workspace = None
        self._recorded_steps.clear()

    def solve_chunk(
        self, problems: ProblemBatch, splits: SplitTable, store: Buffer, options: SolveOptions
    ) -> DualSolution:
        """All allocations come before `store` is written, so a MemoryError leaves it unchanged."""
        count = len(problems.target)
        tile_count = round_tile_count(math.ceil(count / TILE))
        workspace = self._reserve_workspace(tile_count, options.value_count)
        table = self._load_problems(workspace, tile_count, problems, splits, store, options.goal)
        if options.steps:
            self._run_backward_pass(workspace, tile_count, is_final=False)
            run_step = self._prepare_step(workspace, tile_count, options)
            for _ in range(options.steps):
                run_step()
        self._run_backward_pass(workspace, tile_count, is_final=True)
        branches = self._rank_splits(workspace, tile_count, options.branch_count)
        solution = DualSolution(
            self._device.download(workspace.bound[:count]),
            branches[:count],
            self._download_values(workspace, tile_count, options)[:count],
            self._download_coefficients(workspace, tile_count, options)[:count],
        )
        if problems.child[0] >= 0 and self._slot_count:
            grid = math.ceil(self._slot_count / _PANEL), tile_count
            launch_kernel(
                transfers.save_multipliers, grid, workspace, table, store, self._slot_count
            )
        return solution

    @cached_property
    def _relaxation(self) -> DeviceRelaxation:
        layout = self._layout
        *fields, underflow_error = rows = round_rows(layout, self._matrices.fan_out)
        limits = rows.lower[layout.rows], rows.upper[layout.rows]
        slots = np.column_stack([*layout.step_sizes, *limits, layout.is_enforced])
        arrays = np.column_stack(fields), layout.slot, slots.astype(np.float32)
        return DeviceRelaxation(*map(self._device.upload, (*arrays, np.array([underflow_error]))))

    def _reserve_workspace(self, tile_count: int, value_count: int) -> Workspace:
        if workspace := self._workspace:
            has_tiles = tile_count <= len(workspace.mu)
            if has_tiles and tile_count * value_count <= len(workspace.mean_values):
                return workspace
        del workspace
        self.release_workspace()
        shapes = (
            (tile_count, self._size, TILE),
            (tile_count, self._size, TILE),
            (max(tile_count * value_count, 1), TILE),
            (tile_count, max(self._slot_count, 1), buffers.STATE_FIELDS.value, TILE),
            (tile_count, self._matrices.panel_count, 2, TILE),
            (tile_count, buffers.OBJECTIVE_FIELDS.value, TILE),
        )
        floats = [self._device.allocate(shape, np.float32) for shape in shapes]
        target = self._device.allocate((tile_count * TILE,), np.int32)
        bound = self._device.allocate((tile_count * TILE,), np.float64)
        workspace = self._workspace = Workspace._make([*floats, target, bound])
        if self._is_prefix:  # the later layers are read, and never written
            for buffer in (workspace.mu, workspace.activations, workspace.totals):
                buffer[...] = 0
        return workspace

    def _load_problems(
        self,
        workspace: Workspace,
        tile_count: int,
        problems: ProblemBatch,
        splits: SplitTable,
        store: Buffer,
        goal: float,
    ) -> Buffer:
        """Return the uploaded problems."""
        split_rows, parent_splits = _gather_splits(problems.parent, splits)
        limits = problems.lower.view(np.int32), problems.upper.view(np.int32)
        fields = problems.target, problems.sign, problems.parent, problems.child, split_rows
        host_table = np.full((tile_count * TILE, buffers.PROBLEM_FIELDS.value), -1, np.int32)
        for index, values in enumerate((*fields, problems.slot, *limits)):
            host_table[: len(values), index] = values
        table = self._device.upload(host_table)
        grid = max(math.ceil(self._slot_count / _PANEL), 1), tile_count
        launch_kernel(
            transfers.load_problems,
            grid,
            self._relaxation,
            workspace,
            table,
            store,
            self._slot_count,
            float(goal),
        )
        if width := parent_splits.shape[2]:
            launch_kernel(
                transfers.apply_splits,
                (width, tile_count),
                workspace,
                table,
                self._device.upload(parent_splits),
                self._slot_count,
                width,
            )
        return table

    def _prepare_step(
        self, workspace: Workspace, tile_count: int, options: SolveOptions
    ) -> Callable[[], None]:
        forward = self._matrices.forward  # an upload cannot be recorded

        def run_step() -> None:
            for layer in self._layers[0 if options.value_count else 1 :]:
                self._run_forward_layer(forward, workspace, layer, tile_count, options.value_count)
            self._run_backward_pass(workspace, tile_count, is_final=False)

        key = tile_count, options.value_count
        if key not in self._recorded_steps and options.steps >= _MIN_RECORDED_STEPS:
            self._recorded_steps[key] = self._device.record_launches(run_step)
        return self._recorded_steps.get(key, run_step)

    def _run_forward_layer(
        self, panels: Panels, workspace: Workspace, layer: range, tile_count: int, value_count: int
    ) -> None:
        sizes = layer.start, self._size, self._slot_count, value_count
        launch_kernel(
            passes.run_forward_layer,
            (len(layer), tile_count),
            panels,
            self._relaxation,
            workspace,
            *sizes,
        )

    def _run_backward_pass(self, workspace: Workspace, tile_count: int, is_final: bool) -> None:
        panel_count = self._matrices.panel_count
        arrays = self._matrices.backward, self._relaxation, workspace
        for layer in reversed(self._layers):
            has_readers = int(layer is not self._layers[-1])
            sizes = layer.start, self._size, self._slot_count, panel_count, has_readers
            launch_kernel(
                passes.run_backward_layer, (len(layer), tile_count), *arrays, *sizes, is_final
            )
        launch_kernel(
            passes.update_bounds,
            (tile_count, 1),
            self._relaxation,
            workspace,
            panel_count,
            is_final,
        )

    def _rank_splits(self, workspace: Workspace, tile_count: int, branch_count: int) -> Array:
        shape = tile_count * TILE, branch_count
        if not branch_count:
            return np.empty(shape, np.int64)
        branches = self._device.allocate(shape, np.int64)
        sizes = self._slot_count, self._layout.relu_count, branch_count
        grid = TILE // transfers.RANKED_LANES.value, tile_count
        launch_kernel(transfers.rank_splits, grid, self._relaxation, workspace, branches, *sizes)
        return self._device.download(branches)

    def _download_values(
        self, workspace: Workspace, tile_count: int, options: SolveOptions
    ) -> Array:
        """With no steps, only the inputs have values."""
        count = options.value_count
        values = np.zeros((tile_count, count, TILE), np.float32)
        if count and options.steps:
            means = self._device.download(workspace.mean_values[: tile_count * count])
            values = means.reshape(values.shape)
        elif count:
            input_count = min(count, self._layout.network.input_count)
            corners = workspace.activations[:tile_count, :input_count]
            values[:, :input_count] = self._device.download(corners)
        return merge_tiles(values)

    def _download_coefficients(
        self, workspace: Workspace, tile_count: int, options: SolveOptions
    ) -> Array:
        if not options.needs_coefficients:
            return np.empty((tile_count * TILE, 0), np.float32)
        lam = workspace.state[:tile_count, : self._slot_count, buffers.LAM.value]
        return merge_tiles(self._device.download(lam))


def launch_kernel(kernel: Any, grid: tuple[int, int], *arguments: object) -> None:
    # A fused multiply-add rounds once, so the allowances cover it.
    kernel[grid](*arguments, enable_fp_fusion=True, num_warps=_WARP_COUNT)


def round_tile_count(tile_count: int) -> int:
    """Round up to three significant bits, so that chunks of like size share a CUDA graph."""
    unit = 1 << max(tile_count.bit_length() - 3, 0)
    return -(-tile_count // unit) * unit


def merge_tiles(array: Array) -> Array:
    """Convert tiles x columns x TILE to problems x columns."""
    return array.transpose(0, 2, 1).reshape(len(array) * TILE, array.shape[1])


def _gather_splits(parents: Array, splits: SplitTable) -> tuple[Array, Array]:
    """Return each problem's row, and rows of (slot, lower, upper) x width, as int32 bits.

    Consecutive problems with one parent share a row. An unused entry has slot -1.
    """
    is_first = np.r_[True, parents[1:] != parents[:-1]]
    nodes = parents[is_first]
    counts = np.where(nodes >= 0, splits.counts[nodes], 0)
    width = int(counts.max())
    rows = np.empty((len(nodes), 3, width), np.int32)
    for index, field in enumerate((splits.slots, splits.lower, splits.upper)):
        rows[:, index] = field.view(np.int32)[nodes, :width]
    rows[:, 0][np.arange(width) >= counts[:, None]] = -1
    return is_first.cumsum() - 1, rows
