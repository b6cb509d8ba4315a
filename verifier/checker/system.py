"""The constraints that hold at one step of a proof, and interval arithmetic on them.

All arithmetic is in float64. The error of a sum of n terms is less than n * 2^-53 of their
absolute sum, and each result is widened by more than that. NaN and overflow never prove a bound.

A product that underflows is off by at most 2^-1075. If it is a coefficient, such as mu * W, that
error is then multiplied by a variable. A variable beyond MAX_MAGNITUDE is therefore treated as
unbounded, and 2^31 such errors add up to less than 1e-204, which UNDERFLOW_ERROR covers.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from verifier.arrays import Array, Floats, Ints, Mask, Sparse
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.jit import inner, kernel

UNIT = 2.0**-52  # twice the unit roundoff of float64
UNDERFLOW_ERROR = 1e-200
MAX_MAGNITUDE = 1e110
_MIN_NORMAL = 2.0**-1022
BOUND, OFFSET, FACTOR = range(3)  # the rows of `System.rounding_error`


class System(NamedTuple):
    """Constraints that hold on every run of the model that is a counterexample.

    For each variable after the inputs, v = activate(kind, z), lower <= z <= upper, and

        |z - weights @ v - bias| <= fixed_error + the model's rounding error.

    That rounding error is at most rounding_error[BOUND], and also at most
    rounding_error[OFFSET] + rounding_error[FACTOR] * |weights| @ |v|.
    """

    indptr: Array  # the weights, as a strictly lower triangular CSR matrix
    indices: Array
    data: Array
    bias: Array
    kind: Array
    fixed_error: Array
    rounding_error: Array  # 3 x variables
    lower: Array
    upper: Array
    input_count: int

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def weights(self) -> Sparse:
        return csr_array((self.data, self.indices, self.indptr), (self.size, self.size))

    def copy_bounds(self) -> System:
        """Return a copy whose bounds and rounding errors may be modified in place."""
        return self._replace(
            rounding_error=self.rounding_error.copy(),
            lower=self.lower.copy(),
            upper=self.upper.copy(),
        )

    def restrict_rows(
        self, rows: Ints | slice, lower: Floats | float, upper: Floats | float
    ) -> System:
        """Return a copy with the bounds of `rows` intersected with these. NaN is no limit."""
        result = self.copy_bounds()
        np.fmax.at(result.lower, rows, lower)  # type: ignore[arg-type]
        np.fmin.at(result.upper, rows, upper)  # type: ignore[arg-type]
        return result

    def insert_rows(
        self, index: int, rows: Sparse, bias: Floats, kind: int, fixed_error: Floats
    ) -> System:
        """Insert unbounded variables before `index`. `rows` may read only earlier variables."""
        row_count = len(bias)
        first_entry = self.indptr[index]
        later_columns = self.indices[first_entry:]
        later_columns = np.where(later_columns >= index, later_columns + row_count, later_columns)
        lengths = np.insert(np.diff(self.indptr), index, np.diff(rows.indptr))
        positions = np.full(row_count, index)
        return System(
            np.r_[0, np.cumsum(lengths)].astype(np.int32),
            np.r_[self.indices[:first_entry], rows.indices, later_columns].astype(np.int32),
            np.r_[self.data[:first_entry], rows.data, self.data[first_entry:]],
            np.insert(self.bias, positions, bias),
            np.insert(self.kind, positions, kind),
            np.insert(self.fixed_error, positions, fixed_error),
            np.ascontiguousarray(np.insert(self.rounding_error, positions, 0, axis=1)),
            np.insert(self.lower, positions, -np.inf),
            np.insert(self.upper, positions, np.inf),
            self.input_count,
        )


def is_linear_or_relu(kind: Array) -> Mask:
    """Return a mask of the variables whose activation the checker can bound directly."""
    return np.asarray((kind == LINEAR) | (kind == RELU))


@inner
def get_entries(system: System, i: int, is_enabled: bool = True) -> range:
    """Return the CSR entries of row `i`, or an empty range if `is_enabled` is false.

    The indices are unsigned and the range has no branch, which keeps the callers' loops fast.
    """
    return range(np.uint64(system.indptr[i]), np.uint64(system.indptr[i + is_enabled]))


@inner
def get_value_range(system: System, i: int) -> tuple[float, float]:
    """Return bounds on v[i]. They are infinite unless the variable is linear or a ReLU."""
    lower, upper = system.lower[i], system.upper[i]
    if system.kind[i] == RELU:
        return max(lower, 0.0), max(upper, 0.0)
    if system.kind[i] == LINEAR:
        return lower, upper
    return -np.inf, np.inf


@inner
def compute_radius(lower: float, upper: float) -> float:
    """Return the radius of [`lower`, `upper`]. It is 0 only for a point, even after underflow."""
    return 0.0 if upper - lower == 0 else max(abs(upper - lower) / 2, _MIN_NORMAL)


@inner
def _has_nonzero_term(system: System, i: int, ranges: Array) -> bool:
    """Return whether any term of row `i` can be nonzero, although its product may underflow."""
    for entry in get_entries(system, i):
        j = np.uint32(system.indices[entry])
        if system.data[entry] != 0 and (ranges[0, j] != 0 or ranges[1, j] != 0):
            return True
    return False


@kernel
def compute_max_fan_out(system: System, stop: int) -> Array:
    """Return, for each row before `stop`, the maximum number of entries in any of its columns."""
    fan_out = np.zeros(stop, np.int32)
    for entry in range(np.uint64(system.indptr[stop])):
        fan_out[np.uint32(system.indices[entry])] += 1
    max_fan_out = np.zeros(stop)
    for i in range(stop):
        count = np.int32(0)
        for entry in get_entries(system, i):
            count = max(count, fan_out[np.uint32(system.indices[entry])])
        max_fan_out[i] = count
    return max_fan_out


@kernel
def propagate_intervals(
    system: System, start: int, stop: int, tighten_bounds: bool, max_fan_out: Array, slack: Array
) -> None:
    """Tighten the rounding errors of the rows `start` to `stop` in place, and write `slack`.

    With `tighten_bounds`, their bounds are tightened too. A dual bound subtracts slack[i] for
    each unit of row i's multiplier: the row's error, and the rounding error of the bound
    itself, which duality.py derives. `max_fan_out` affects only `slack`.
    """
    ranges = np.empty((2, stop))
    resume_propagation(system, 0, start, stop, tighten_bounds, max_fan_out, slack, ranges)


@inner
def resume_propagation(
    system: System,
    cached_count: int,
    start: int,
    stop: int,
    tighten_bounds: bool,
    max_fan_out: Array,
    slack: Array,
    ranges: Array,
) -> None:
    """Run `propagate_intervals` with a cache of the midpoint and radius of each value.

    `ranges` is 2 x variables. Its first `cached_count` columns are read, and the rest written.
    """
    midpoint, radius = ranges[0], ranges[1]
    rounding_error = system.rounding_error
    rounding_count = 8 + 2 * UNIT * len(slack) * len(slack)
    for i in range(cached_count, stop):
        if i >= max(start, system.input_count):
            centre = system.bias[i]
            spread = 0.0
            max_magnitude = 0.0  # of |weights| @ |v|
            for entry in get_entries(system, i):
                weight = system.data[entry]
                j = np.uint32(system.indices[entry])
                centre += weight * midpoint[j]
                spread += abs(weight) * radius[j]
                max_magnitude += abs(weight * midpoint[j])
            max_magnitude += spread
            rounding = rounding_error[OFFSET, i] + rounding_error[FACTOR, i] * max_magnitude
            if rounding < rounding_error[BOUND, i]:
                rounding_error[BOUND, i] = max(rounding, 0.0)
            error = system.fixed_error[i] + rounding_error[BOUND, i]
            absolute_sum = abs(system.bias[i]) + max_magnitude + error
            entry_count = system.indptr[i + 1] - system.indptr[i]
            spread += error + (entry_count + 4) * UNIT * absolute_sum
            if max_magnitude > 0 or _has_nonzero_term(system, i, ranges):
                spread += UNDERFLOW_ERROR
            if tighten_bounds and centre - spread > system.lower[i]:
                system.lower[i] = centre - spread
            if tighten_bounds and centre + spread < system.upper[i]:
                system.upper[i] = centre + spread
            absolute_sum += max(abs(system.lower[i]), abs(system.upper[i]))
            bound_error = UNIT * (rounding_count * absolute_sum + max_fan_out[i] * max_magnitude)
            slack[i] = error + bound_error + UNDERFLOW_ERROR
        lower, upper = get_value_range(system, i)
        midpoint[i] = (lower + upper) / 2
        is_bounded = abs(lower) <= MAX_MAGNITUDE and abs(upper) <= MAX_MAGNITUDE
        radius[i] = compute_radius(lower, upper) if is_bounded else np.inf
