"""What every bounding function is given beside its network."""

from dataclasses import dataclass, field, replace
from typing import Self

from verifier.bounds.backends.cpu.backend import CpuBackend
from verifier.bounds.backends.protocol import BoundBackend
from verifier.budget import Budget
from verifier.proof.recorder import ProofRecorder


@dataclass(frozen=True, kw_only=True)
class BoundContext:
    budget: Budget = field(default_factory=Budget)
    backend: BoundBackend = field(default_factory=CpuBackend)
    recorder: ProofRecorder = field(default_factory=ProofRecorder)

    def with_budget(self, budget: Budget) -> Self:
        return replace(self, budget=budget)

    def with_one_core(self) -> Self:
        return replace(self, budget=self.budget.with_one_core())

    def without_recording(self) -> Self:
        return replace(self, recorder=ProofRecorder())
