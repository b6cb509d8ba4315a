"""By how much each row's z may differ from weights @ v + bias."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from verifier.arrays import Floats

# The runtime's rounding of a row is at most BOUND, and at most OFFSET + FACTOR * |weights| @ |v|.
# So it falls as bounds tighten.
BOUND, OFFSET, FACTOR = range(3)


@dataclass(frozen=True, eq=False)
class RowErrors:
    fixed: Floats  # from envelopes and reductions
    rounding: Floats  # (BOUND, OFFSET, FACTOR) x variables

    @classmethod
    def build_zeros(cls, size: int) -> RowErrors:
        return cls(np.zeros(size), np.zeros((3, size)))

    @cached_property
    def total(self) -> Floats:
        return np.asarray(self.fixed + self.rounding[BOUND])
