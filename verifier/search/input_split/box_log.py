"""What the input-splitting kernel did in one visit. checker/boxes.py replays it."""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.numerics.jit import inner
from verifier.packing import pack
from verifier.proof.steps import BoxStep

EMPTY, DEFERRED_TO_SUBGOAL = -1, -2  # in place of an axis
SUMS_PER_DISJUNCT = 3  # that one box may log
_CAPACITY = 8192  # boxes, and sums, in one visit


class BoxLog(NamedTuple):
    """Without recording its arrays are empty, but it still counts, so that visits end alike."""

    boxes: Array  # x (axis, side, midpoint, how many sums there were by its end)
    hulls: Array  # each box, as it has shrunk
    used: Array  # how many boxes, and how many sums
    owners: Array  # the disjunct of each sum
    weights: Array
    slopes: Array


def allocate_log(network: BoundedNetwork, is_recording: bool) -> BoxLog:
    capacity = _CAPACITY + SUMS_PER_DISJUNCT * len(network.labels) if is_recording else 0
    return BoxLog(
        boxes=np.empty((capacity, 4)),
        hulls=np.zeros((capacity, 2, network.input_count)),
        used=np.zeros(2, np.int64),
        owners=np.empty(capacity, np.int32),
        weights=np.zeros((capacity, np.diff(network.disjuncts.indptr).max())),
        slopes=np.zeros((capacity, network.size), np.uint8),
    )


@inner
def is_full(log: BoxLog) -> bool:
    return bool(max(log.used[0], log.used[1]) >= _CAPACITY)


@inner
def log_box(log: BoxLog, hull: Array, axis: int, side: int, midpoint: float) -> None:
    index = log.used[0]
    log.used[0] += 1
    if len(log.boxes):
        for k in range(hull.shape[1]):
            for end in range(2):
                log.hulls[index, end, k] = hull[end, k] if axis != EMPTY else 0
        box = log.boxes[index]
        box[0], box[1], box[2], box[3] = axis, side, midpoint, log.used[1]


def build_box_step(log: BoxLog, network: BoundedNetwork) -> BoxStep:
    """Also clears the log's arrays for the next visit."""
    box_count, sum_count = log.used
    axes, sides, midpoints, ends = log.boxes[:box_count].T
    division = {
        "starts": network.system.starts[1:-1].astype(np.int32),
        "axes": axes.astype(np.int32),
        "sides": sides.astype(np.uint8),
        "middles": midpoints,
        "hulls": log.hulls[:box_count],
        "sums": np.diff(ends, prepend=0).astype(np.int32),
        "owners": log.owners[:sum_count],
        "weights": log.weights[:sum_count],
        "slopes": log.slopes[:sum_count],
    }
    step = BoxStep(pack(division))
    log.weights[:sum_count] = 0
    log.slopes[:sum_count] = 0
    return step
