"""Partitions a box into regions where a requirement is proved to hold or to fail, or neither.

Two filters are applied to cells: one for the violations, and one for their complement. The volume
that a filter removes is proved, and the remaining boxes return to the queue.
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from time import monotonic

import numpy as np
from scipy.sparse import csr_array

from verifier.api.cell_filter import FilterCell, build_cell_filter, supports_cell_filter
from verifier.arrays import Floats, Ints, Sparse
from verifier.audit.prover import Prover
from verifier.audit.query import AuditQuery
from verifier.spec import formula as f

MAX_INPUTS = 8
PIXEL_COUNT = 240
_UNDECIDED_TOLERANCE = 4e-3  # as a fraction of the smaller region's volume
_MAX_CELLS = 200_000
_SAFE, _UNSAFE = range(2)


@dataclass(frozen=True, eq=False)
class RegionMap:
    box: Mapping[str, tuple[float, float]]
    axes: tuple[str, ...]  # the one or two inputs that are drawn
    shares: Mapping[str, float]  # of the box's volume: safe, unsafe and undecided
    pixels: Floats  # volume fractions: (safe, unsafe) x first axis x second axis

    @property
    def has_hidden_inputs(self) -> bool:
        return sum(low < high for low, high in self.box.values()) > len(self.axes)


def map_regions(
    query: AuditQuery, prover: Prover, axes: tuple[str, ...], timeout: float
) -> RegionMap | None:
    """Map the solutions of `query`, which are violations, over the inputs `axes`.

    Refinement stops after `timeout` seconds. Returns None if there are too many free inputs or the
    network is too large.
    """
    deadline = monotonic() + timeout
    names = query.graph.names
    violation_problem = prover.build_problem(query)
    box = np.array(violation_problem.box)
    free = np.flatnonzero(box[0] < box[1])
    if not 0 < len(free) <= MAX_INPUTS or not supports_cell_filter(violation_problem):
        return None
    limits, remainder = _separate_input_bounds(query, box)
    satisfaction_problem = prover.build_problem(
        AuditQuery(query.states, f.All((limits, f.negate_formula(remainder))))
    )
    proved, fractions = _partition_box(
        box,
        (
            build_cell_filter(violation_problem, prover.settings),
            build_cell_filter(satisfaction_problem, prover.settings),
        ),
        deadline,
    )
    axis_indices = [names.index(name) for name in axes if names.index(name) in free]
    axis_indices = [*dict.fromkeys([*axis_indices, *_select_axes(proved[_UNSAFE], box, free)])][:2]
    pixels = np.array([_rasterise_region(region, box, axis_indices) for region in proved]).clip(
        0, 1
    )
    return RegionMap(
        {name: (low, high) for name, (low, high) in zip(names, box.T.tolist(), strict=True)},
        tuple(names[k] for k in axis_indices),
        dict(zip(("safe", "unsafe", "undecided"), fractions, strict=True)),
        pixels,
    )


def _separate_input_bounds(query: AuditQuery, box: Floats) -> tuple[f.Formula, f.Formula]:
    """Return `box` as a condition, and the condition of `query` without its input bounds."""
    remainder = (
        part
        for part in f.list_conjuncts(query.condition)
        if not (isinstance(part, f.Atom) and len(part.columns) == 1 and part.columns[0] >= 0)
    )
    limits = (
        f.Atom((i,), (sign,), -sign * limit)
        for sign, side in ((-1.0, box[0]), (1.0, box[1]))
        for i, limit in enumerate(side.tolist())
    )
    return f.All(tuple(limits)), f.All(tuple(remainder))


type SignedBoxes = tuple[Floats, Floats]  # signs and boxes: 1 adds a box, and -1 subtracts it


def _partition_box(
    box: Floats, filters: tuple[FilterCell, FilterCell], deadline: float
) -> tuple[list[SignedBoxes], list[float]]:
    """Filter cells, the largest first, until `deadline` or the tolerance is reached.

    Returns the safe and unsafe regions, and the safe, unsafe and undecided fractions of `box`.
    """
    free = box[0] < box[1]
    order = count()
    widths = (box[1] - box[0])[free]
    proved: list[list[tuple[float, Floats]]] = [[(0.0, box)], [(0.0, box)]]
    queue = [(-1.0, next(order), _SAFE, box)]
    fractions = [0.0, 0.0]
    while queue and next(order) < _MAX_CELLS and monotonic() < deadline:
        negated_fraction, _, region_index, cell = heapq.heappop(queue)
        remainder, has_candidate = filters[region_index](cell)
        proved[region_index].append((1.0, cell))
        fractions[region_index] -= negated_fraction
        # If this filter is likely to have a solution in the cell, the other one is applied next.
        next_index = 1 - region_index if has_candidate else region_index
        for part in remainder:
            fraction = float(((part[1] - part[0])[free] / widths).prod())
            proved[region_index].append((-1.0, part))
            fractions[region_index] -= fraction
            heapq.heappush(queue, (-fraction, next(order), next_index, part))
        if 1 - sum(fractions) < max(_UNDECIDED_TOLERANCE * min(fractions), 1e-9):
            break
    regions = []
    for signed_boxes in proved:
        signs, boxes = zip(*signed_boxes, strict=True)
        regions.append((np.array(signs), np.array(boxes)))
    return regions, np.clip([*fractions, 1 - sum(fractions)], 0, 1).tolist()


def _rasterise_region(region: SignedBoxes, box: Floats, axes: list[int]) -> Floats:
    """For each pixel over `axes`, return the fraction of its volume that lies in `region`."""
    signs, boxes = region
    free = box[0] < box[1]
    scaled = (boxes - box[0]) / np.where(free, box[1] - box[0], 1)
    hidden = free & ~np.isin(np.arange(len(free)), axes)
    weights = (signs * (scaled[:, 1] - scaled[:, 0])[:, hidden].prod(axis=1))[:, None]
    first, *second = (_build_coverage_differences(PIXEL_COUNT * scaled[:, :, k]) for k in axes)
    differences = (first.T @ second[0].multiply(weights)).toarray() if second else first.T @ weights
    return np.asarray(differences.cumsum(axis=0).cumsum(axis=1)[:PIXEL_COUNT, :PIXEL_COUNT])


def _build_coverage_differences(intervals: Floats) -> Sparse:
    """Return intervals x pixels. A row's cumulative sum is the covered fraction of each pixel."""
    pixel_indices, fraction = np.divmod(intervals, 1)
    differences = np.c_[(1 - fraction) * [1, -1], fraction * [1, -1]].ravel()
    indices = (
        np.repeat(np.arange(len(intervals)), 4),
        np.c_[pixel_indices, pixel_indices + 1].astype(int).ravel(),
    )
    return csr_array((differences, indices), shape=(len(intervals), PIXEL_COUNT + 2))


def _select_axes(unsafe: SignedBoxes, box: Floats, free: Ints) -> list[int]:
    """Return the two `free` inputs along which the unsafe fraction varies most, in index order."""
    if len(free) > 2:
        variation = [_rasterise_region(unsafe, box, [k]).std() for k in free.tolist()]
        free = np.sort(free[np.argsort(variation)[-2:]])
    return [int(k) for k in free]
