"""Lower bounds by weak duality, computed for one problem in each SIMD lane.

Give each equation z = W v + b any multiplier mu, and let lam = W' mu. On every run,

    sign * z[target] >= sum over the variables of  mu b - |mu| error + min(lam v - mu z),

where the target's term also has sign * z, and each minimum is over the bounds on z. That holds
for any mu, so the certificate's alpha and beta need no validation.

Rounding error. Let u = 2^-53, n be the number of variables, and for row i let

    M = |mu| + |objective|,   R = max |W| @ |v|,   S = |b| + R + max |z|.

Every term of the bound is a product mu b, mu z or lam v, and the magnitudes of all the terms add
up to at most the sum of M S over the rows. The errors, in units of u M S for each row, are:

    1   for mu + objective,
    4   for the product and the subtraction in a minimum, then the product and the sum with mu b,
    4   for the two compensated sums, and for the two subtractions between them.

A compensated sum errs by at most u |sum| + (n u)^2 times the absolute sum, to first order (Sum2 in
Ogita, Rump and Oishi, "Accurate sum and dot product", 2005). Finally, lam[j] is a plain sum with
one term for each entry in column j of W. If no column of row i has more than F entries, that adds
at most (F + 1) u M R. The slack of a row includes (16 + 8 n^2 u) u S + 2 F u R, which is more
than the total, (10 + 2 n^2 u) u S + F u R. A term of lam that underflows is covered by
UNDERFLOW_ERROR, because a row that reads a variable beyond MAX_MAGNITUDE has no finite slack.

The allowance, the sum of M * slack, has no cancellation. With E entries in W, a slack has a
relative error below (E + 12) u, and the sum and its subtraction add (n + 4) u. The allowance is
multiplied by 1 + 2 (E + n + 16) u. It includes the rows' own errors, which an LP bound takes
exactly, so a larger factor would reject valid proofs.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.checker.system import UNDERFLOW_ERROR, UNIT, System, get_entries
from verifier.network.graph import LINEAR, RELU
from verifier.numerics.jit import inner, kernel, subroutine
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import (
    Lanes,
    absolute,
    allocate_lanes,
    any_nonzero,
    fill,
    if_greater,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
)

_MAX_ALLOWANCE = 1e250  # below this, no term of the bound has overflowed
_MAX_PENDING_ROWS = 4  # `_propagate_pending_rows` is unrolled for this count


class DualWorkspace(NamedTuple):
    """One problem in each lane. Only variables with a slot have a phase, an alpha and a beta."""

    slot: Array  # of each variable, or -1
    phase: Array  # slots x lanes: 1 means z >= 0, and -1 means z <= 0
    alpha: Array  # slots x lanes
    beta: Array  # slots x lanes
    objective: Array  # variables x lanes: the coefficient of z
    lam: Array  # variables x lanes
    is_used: Array  # for each variable, whether its objective or beta is nonzero in some lane
    result: Array  # 2 x lanes: the bound, and the constant of the linear bound in lam[:inputs]
    group: Array  # of each variable. The non-empty rows of a group have the same columns.
    pending_rows: Array  # rows of one group whose mu is stored in lam, and not yet propagated


@kernel
def allocate_workspace(size: int, slot_variables: Array) -> DualWorkspace:
    """Return a workspace for `size` variables. Slot k belongs to slot_variables[k]."""
    slot_count = len(slot_variables)
    slot = np.full(size, -1)
    for index, variable in enumerate(slot_variables):
        slot[variable] = index
    phase, alpha, beta = allocate_lanes(3 * slot_count, np.float64).reshape(3, slot_count, LANES)
    return DualWorkspace(
        slot=slot,
        phase=phase,
        alpha=alpha,
        beta=beta,
        objective=allocate_lanes(size, np.float64),
        lam=allocate_lanes(size, np.float64),
        is_used=np.zeros(size, np.bool_),
        result=np.zeros((2, LANES)),
        group=np.arange(size),
        pending_rows=np.zeros(_MAX_PENDING_ROWS, np.int64),
    )


@kernel
def find_groups(system: System) -> Array:
    """Return, for each row, the first row of its run of rows with the same columns."""
    indptr, indices = system.indptr, system.indices
    first_row = 0
    groups = np.empty(len(system.bias), np.int64)
    for i in range(len(groups)):
        entry_offset = np.uint64(indptr[i] - indptr[first_row])
        if indptr[i + 1] - indptr[i] not in (0, indptr[first_row + 1] - indptr[first_row]):
            first_row = i
        for entry in get_entries(system, i, first_row < i):
            if indices[entry] != indices[entry - entry_offset]:
                first_row = i
        groups[i] = first_row
    return groups


@subroutine
def compute_bounds(
    system: System, slack: Array, workspace: DualWorkspace, stop: int, is_mu_explicit: bool
) -> None:
    """Bound each lane's objective over the variables before `stop`, into `workspace.result`.

    With `is_mu_explicit`, a slot's beta is its mu. The objective is reset to 0.
    """
    lam, pending_rows = workspace.lam, workspace.pending_rows
    pending_count = 0
    total = compensation = allowance = zero = fill(load(lam, 0), 0)
    for i in range(system.input_count):
        store(lam, i, 0)
    for i in range(stop - 1, system.input_count - 1, -1):
        if pending_count == _MAX_PENDING_ROWS or (
            pending_count and workspace.group[i] != workspace.group[pending_rows[0]]
        ):
            _propagate_pending_rows(system, workspace, pending_count)
            pending_count = 0
        if not (workspace.is_used[i] or any_nonzero(load(lam, i))):
            continue
        mu, min_value = _compute_multiplier(system, workspace, i, load(lam, i), is_mu_explicit)
        objective = load(workspace.objective, i) if workspace.is_used[i] else zero
        allowance += (absolute(mu) + absolute(objective)) * slack[i]
        term = min_value + (mu + objective) * system.bias[i]
        total, compensation = _add_compensated(total, compensation, term)
        store(lam, i, mu + objective if len(get_entries(system, i)) else zero)
        store(workspace.objective, i, 0)
        workspace.is_used[i] = False
        pending_rows[pending_count] = i
        if any_nonzero(load(lam, i)):
            pending_count += 1
    _propagate_pending_rows(system, workspace, pending_count)
    allowance_factor = 1 + UNIT * (system.indptr[stop] + stop + 16)
    total = total + compensation - allowance * allowance_factor - UNDERFLOW_ERROR
    total = if_greater(np.inf, total, total, -np.inf)  # NaN becomes -inf
    total = if_greater(_MAX_ALLOWANCE, allowance, total, -np.inf)
    store(workspace.result, 1, total)
    compensation = zero
    for i in range(system.input_count):
        term = minimum(load(lam, i) * system.lower[i], load(lam, i) * system.upper[i])
        total, compensation = _add_compensated(total, compensation, term)
    total += compensation
    store(workspace.result, 0, if_greater(np.inf, total, total, -np.inf))


@inner
def _add_compensated(total: Lanes, compensation: Lanes, term: Lanes) -> tuple[Lanes, Lanes]:
    """Return `total` + `term`, and `compensation` plus that sum's exact error (TwoSum)."""
    new_total = total + term
    added = new_total - total
    return new_total, compensation + ((total - (new_total - added)) + (term - added))


@inner
def _propagate_pending_rows(system: System, workspace: DualWorkspace, row_count: int) -> None:
    """Compute lam += W' mu for the pending rows. A full batch shares one pass over its columns."""
    lam, data, rows = workspace.lam, system.data, workspace.pending_rows
    if row_count == _MAX_PENDING_ROWS:
        a, b, c, d = rows[0], rows[1], rows[2], rows[3]
        mu_a, mu_b, mu_c, mu_d = load(lam, a), load(lam, b), load(lam, c), load(lam, d)
        offset_b = np.uint64(system.indptr[a] - system.indptr[b])
        offset_c = np.uint64(system.indptr[a] - system.indptr[c])
        offset_d = np.uint64(system.indptr[a] - system.indptr[d])
        for entry in get_entries(system, a):
            j = np.uint32(system.indices[entry])
            total = multiply_add(mu_a, data[entry], load(lam, j))
            total = multiply_add(mu_b, data[entry - offset_b], total)
            total = multiply_add(mu_c, data[entry - offset_c], total)
            store(lam, j, multiply_add(mu_d, data[entry - offset_d], total))
    for index in range(row_count):
        mu = load(lam, rows[index])
        for entry in get_entries(system, rows[index], row_count < _MAX_PENDING_ROWS):
            j = np.uint32(system.indices[entry])
            store(lam, j, multiply_add(mu, data[entry], load(lam, j)))
        store(lam, rows[index], 0)


@inner
def _compute_multiplier(
    system: System, workspace: DualWorkspace, i: int, lam: Lanes, is_mu_explicit: bool
) -> tuple[Lanes, Lanes]:
    """Return the mu of variable `i`, and the minimum of lam v - mu z over its bounds."""
    is_relu = system.kind[i] == RELU
    if not is_relu and system.kind[i] != LINEAR:  # v is unbounded
        return fill(lam, 0), if_greater(absolute(lam), 0, -np.inf, 0)
    slot = workspace.slot[i]
    if slot < 0:
        return _compute_default_multiplier(lam, is_relu, system.lower[i], system.upper[i])
    phase = load(workspace.phase, slot)
    alpha = load(workspace.alpha, slot)
    beta = load(workspace.beta, slot)
    lower = if_greater(phase, 0, max(system.lower[i], 0), system.lower[i])
    upper = if_greater(0, phase, min(system.upper[i], 0), system.upper[i])
    if not is_relu:
        mu = beta if is_mu_explicit else lam + beta
        return mu, minimum((lam - mu) * lower, (lam - mu) * upper)
    # The chord's slope applies where the upper relaxation is active, or the phase is fixed.
    positive_width = maximum(upper, 0)
    negative_width = maximum(lower * -1, 0)
    chord = positive_width / maximum(positive_width + negative_width, UNDERFLOW_ERROR)
    slope = if_greater(0, lam, chord, if_greater(absolute(phase), 0, chord, alpha))
    mu = beta if is_mu_explicit else slope * lam + beta
    # The minimum is at an endpoint, or at z = 0.
    min_value = minimum(lam * maximum(lower, 0) - mu * lower, lam * positive_width - mu * upper)
    distance_to_zero = minimum(negative_width, positive_width)
    return mu, if_greater(distance_to_zero, 0, minimum(min_value, 0), min_value)


@inner
def _compute_default_multiplier(
    lam: Lanes, is_relu: bool, lower: float, upper: float
) -> tuple[Lanes, Lanes]:
    """Return what `_compute_multiplier` does, for a linear variable or a ReLU with no slot."""
    if not is_relu or lower >= 0:
        return lam, fill(lam, 0)
    if upper <= 0:
        return fill(lam, 0), fill(lam, 0)
    mu = lam * if_greater(0, lam, upper / (upper - lower), get_default_alpha(lower, upper))
    return mu, minimum(minimum(mu * -lower, (lam - mu) * upper), 0)


@inner
def get_default_alpha(lower: float, upper: float) -> float:
    """Return the lower slope of a ReLU. For symmetric bounds it is 0, however they round."""
    return 1.0 if upper > -lower * (1 + 2.0**-20) else 0.0
