"""The layout of the GPU kernels' arrays. The last axis of a workspace is a tile of problems."""

from typing import NamedTuple

import triton.language as tl

from verifier.bounds.backends import protocol
from verifier.bounds.backends.gpu.device import Buffer

TILE = tl.constexpr(64)  # problems that one program advances together
PANEL = tl.constexpr(32)  # rows that share their columns; at most FLOAT32_SUMMED_TERMS - 17

INPUT, PASSING, DEAD = map(tl.constexpr, (protocol.INPUT, protocol.PASSING, protocol.DEAD))
# The fields of `DeviceRelaxation.rows`, and of `DeviceRelaxation.slots`.
BIAS, ROW_LOWER, ROW_UPPER, SLACK, ROW_FIELDS = map(tl.constexpr, range(5))
MIN_STEP, MIN_RELATIVE_STEP, UNSPLIT_SHARE = map(
    tl.constexpr, (protocol.MIN_STEP, protocol.MIN_RELATIVE_STEP, protocol.UNSPLIT_SHARE)
)
SLOT_LOWER, SLOT_UPPER, IS_ENFORCED, SLOT_FIELDS = map(tl.constexpr, range(3, 7))
# The fields of `Workspace.state`. Each pair of moments is Adam's mean and mean square.
LOWER, UPPER, IS_FIXED, ALPHA, BETA, LAM, BEST_ALPHA, BEST_BETA = map(tl.constexpr, range(8))
ALPHA_MOMENTS, BETA_MOMENTS, STATE_FIELDS = map(tl.constexpr, (8, 10, 12))
# The fields of `Workspace.objective`. GAP is how far below 0 it could go before any search.
SIGN, RANGE, GAP, GOAL, IS_BEST, STEP_SHARE, STEP, OBJECTIVE_FIELDS = map(tl.constexpr, range(8))
# The fields of an uploaded batch of problems, in int32. SPLIT_ROW indexes the uploaded splits.
TARGET, TARGET_SIGN, PARENT, CHILD, SPLIT_ROW = map(tl.constexpr, range(5))
NEW_SLOT, NEW_LOWER, NEW_UPPER, PROBLEM_FIELDS = map(tl.constexpr, range(5, 9))


class Panels(NamedTuple):
    """A BlockedSparseMatrix with PANEL rows to the panel."""

    rows: Buffer
    indptr: Buffer
    columns: Buffer
    weights: Buffer


class DeviceRelaxation(NamedTuple):
    rows: Buffer  # variables x ROW_FIELDS
    slot_of: Buffer
    slots: Buffer  # slots x SLOT_FIELDS
    underflow_error: Buffer  # one float64


class Workspace(NamedTuple):
    mu: Buffer  # tiles x variables x TILE
    activations: Buffer  # likewise
    mean_values: Buffer  # likewise, for the variables whose values were asked for
    state: Buffer  # tiles x slots x STATE_FIELDS x TILE
    totals: Buffer  # tiles x panels x 2 x TILE: each panel's part of the bound and of its allowance
    objective: Buffer  # tiles x OBJECTIVE_FIELDS x TILE
    target: Buffer
    bound: Buffer  # float64
