"""The boxes that the kernel has visited, as a proof step. checker/nonlinear_boxes.py checks it."""

import numpy as np

from verifier.packing import pack
from verifier.search.input_split.nonlinear.kernel import AXIS, LIMITS, LINK, SPLIT_VALUE
from verifier.search.input_split.nonlinear.workspace import NonlinearWorkspace


def pack_visit(workspace: NonlinearWorkspace, first_number: int, box_count: int) -> bytes:
    """Return the block for the latest visit, whose boxes are numbered from `first_number`."""
    log = workspace.search.log[:box_count]
    input_count = workspace.system.input_count
    first_disjunct = LIMITS + 2 * input_count
    first_weight = workspace.search.stack.shape[1]
    is_split = log[:, AXIS] >= 0
    split_log = log[is_split]
    block = {
        "first": np.array([first_number]),
        "links": log[:, LINK].astype(np.int64),
        "axes": log[:, AXIS].astype(np.int32),
        "weights": np.nan_to_num(log[:, first_weight:]).astype(np.float32),
        "middles": split_log[:, SPLIT_VALUE],
        "hulls": split_log[:, LIMITS:first_disjunct].reshape(-1, 2, input_count),
        "open": split_log[:, first_disjunct:first_weight].astype(np.uint8),
    }
    return pack(block)
