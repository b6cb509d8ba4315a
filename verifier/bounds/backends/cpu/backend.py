"""Divides batches of dual bounds among the CPU's cores."""

import math
from dataclasses import dataclass

import numpy as np

from verifier.arrays import Ints
from verifier.bounds.backends.cpu.kernel import solve_problems
from verifier.bounds.backends.cpu.workspace import Relaxation
from verifier.bounds.backends.float32_rows import round_rows
from verifier.bounds.backends.protocol import (
    BatchLimits,
    DualSolution,
    Multipliers,
    MultiplierStore,
    ProblemBatch,
    SlotLayout,
    SolveOptions,
    allocate_solution,
)
from verifier.bounds.splits import SplitTable
from verifier.budget import Budget
from verifier.numerics.simd import FLOAT32_LANES

_MAX_STORE_BYTES = 400 * 2**20
# In multiply-adds of one problem:
_BATCH_OPERATIONS = 1e8  # one pass over a batch of leaves
_CHUNK_OPERATIONS = 3e8  # one kernel call, of about 10 ms
_MIN_CHUNK_OPERATIONS_PER_VARIABLE = 3e4  # each call clears arrays of the network's size
_MIN_SHARED_OPERATIONS = 2e7  # less is not worth waking another thread for
_CALL_WORK, _PREPARE_WORK, _PREPARE_ENTRY_WORK = 4e-5, 1.5e-4, 4e-9


class CpuBackend:
    def prepare_solver(self, layout: SlotLayout) -> CpuSolver:
        return CpuSolver(layout)

    def get_gpu(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class HostMultipliers:
    arrays: Multipliers

    def read(self, nodes: Ints) -> Multipliers:
        return Multipliers(self.arrays.alpha[nodes], self.arrays.beta[nodes])

    def write(self, nodes: Ints, multipliers: Multipliers) -> None:
        self.arrays.alpha[nodes] = multipliers.alpha
        self.arrays.beta[nodes] = multipliers.beta


class CpuSolver:
    def __init__(self, layout: SlotLayout) -> None:
        self._relaxation = _build_relaxation(layout)
        self._pass_operations = layout.pass_operations
        self._uncharged_work = _PREPARE_WORK + _PREPARE_ENTRY_WORK * self._pass_operations
        self.node_bytes = 8 * len(layout.rows) + 1
        self.max_store_bytes = _MAX_STORE_BYTES

    def get_batch_limits(self, cores: int) -> BatchLimits:
        size = int(np.clip(_BATCH_OPERATIONS / self._pass_operations, 16, 1024))
        return BatchLimits(FLOAT32_LANES * cores, size * cores, cores)

    def allocate_multipliers(self, node_count: int) -> HostMultipliers:
        shape = 2, node_count, len(self._relaxation.rows)
        return HostMultipliers(Multipliers(*np.zeros(shape, np.float32)))

    def solve(
        self,
        problems: ProblemBatch,
        splits: SplitTable,
        store: MultiplierStore,
        options: SolveOptions,
        budget: Budget,
    ) -> DualSolution:
        assert isinstance(store, HostMultipliers)
        count = len(problems.target)
        solution = allocate_solution(count, len(self._relaxation.rows), options)
        arguments = self._relaxation, splits, store.arrays, problems, solution
        cores = budget.cores()
        chunk_size = self._choose_chunk_size(count, options.steps, cores)

        def solve_chunk(start: int) -> float:
            stop = min(start + chunk_size, count)
            return solve_problems(*arguments, start, stop, options.steps, float(options.goal))

        work = budget.map(solve_chunk, range(0, count, chunk_size))
        parallel_work = sum(work) / max(min(cores, len(work)), 1)
        budget.charge(self._uncharged_work + _CALL_WORK + parallel_work)
        self._uncharged_work = 0.0
        return solution

    def _choose_chunk_size(self, problem_count: int, steps: int, cores: int) -> int:
        operations = problem_count * self._pass_operations * (2 * steps + 1)
        min_operations = _MIN_CHUNK_OPERATIONS_PER_VARIABLE * len(self._relaxation.bias)
        chunk_count = max(math.ceil(operations / max(_CHUNK_OPERATIONS, min_operations)), 1)
        if operations > _MIN_SHARED_OPERATIONS:
            chunk_count = cores * math.ceil(chunk_count / cores)
        return FLOAT32_LANES * max(math.ceil(problem_count / chunk_count / FLOAT32_LANES), 1)


def _build_relaxation(layout: SlotLayout) -> Relaxation:
    network = layout.network
    forward, backward = network.system.forward, network.system.backward
    fan_out = np.diff(backward.indptr)[backward.row_panels]
    rows = round_rows(layout, fan_out)
    return Relaxation(
        forward,
        backward,
        rows.bias,
        rows.lower,
        rows.upper,
        rows.slack,
        layout.slot,
        layout.rows,
        layout.relu_count,
        layout.is_enforced,
        layout.step_sizes,
        rows.underflow_error,
    )
