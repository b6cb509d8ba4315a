"""The reachable tube of a closed loop: bounds on every state at every step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic

import numpy as np

from verifier.arrays import Floats
from verifier.audit.state import SymbolicState
from verifier.audit.term_bounds import TermBounds
from verifier.budget import DeadlineExceeded
from verifier.deadlines import run_until
from verifier.numerics.boxes import bisect_box
from verifier.settings import Settings

_SAMPLE_COUNT = 256
_MAX_CELLS = 256
_EXCESS_TOLERANCE = 0.02  # of a state's simulated spread
_SYMBOLIC_TIME_FRACTION = 0.7  # of the remaining time; interval arithmetic uses the rest


@dataclass(frozen=True, eq=False)
class Tube:
    bounds: Mapping[str, Floats]  # for each state: steps x (low, high)
    simulated: Mapping[
        str, Floats
    ]  # the same for sampled trajectories, to show the bounds' tightness


def compute_reachable_tube(
    states: Sequence[SymbolicState],
    box: Floats,
    settings: Settings,
    refinement_seconds: float,
    deadline: float,
) -> Tube:
    """Return the hull of the bounds on cells of `box`.

    For `refinement_seconds`, the cell whose bounds most exceed the simulated values is bisected.
    Raises DeadlineExceeded if `box` itself has no bounds at `deadline`.
    """
    bisection_deadline = min(monotonic() + refinement_seconds, deadline)
    names = list(states[0].variables)
    variables = [term for state in states for term in state.variables.values()]
    term_bounds = run_until(deadline, partial(TermBounds, states[0].graph, variables, settings))
    # Extremes are usually at corners, so the samples are biased towards the faces.
    fractions = np.random.default_rng(0).uniform(-1, 2, (_SAMPLE_COUNT, box.shape[1])).clip(0, 1)
    values = run_until(
        deadline, partial(term_bounds.evaluate_terms, box[0] + fractions * (box[1] - box[0]))
    )
    simulated = np.array([values.min(axis=1), values.max(axis=1)])
    spread = np.tile(np.ptp(simulated.reshape(-1, len(names)), axis=0), len(states)) + 1e-12

    def bound_cell(cell: Floats, parent: Floats) -> tuple[float, Floats, Floats]:
        timeout = _SYMBOLIC_TIME_FRACTION * (deadline - monotonic())
        bounds = np.clip(
            run_until(deadline, partial(term_bounds.compute_bounds, cell, timeout)), *parent
        )
        excess = (np.maximum(simulated[0] - bounds[0], bounds[1] - simulated[1]) / spread).max()
        return float(np.nan_to_num(excess, nan=np.inf)), cell, bounds

    cells = [bound_cell(box, np.array([-np.inf, np.inf]))]
    extents = (box[1] - box[0])[: len(names)]
    while len(cells) < _MAX_CELLS and monotonic() < bisection_deadline and extents.any():
        cells.sort(key=lambda bounded_cell: bounded_cell[0])
        if cells[-1][0] <= _EXCESS_TOLERANCE:
            break
        _, cell, bounds = cells[-1]
        axis = np.argmax((cell[1] - cell[0])[: len(names)] / np.where(extents, extents, 1))
        lower_half, upper_half = bisect_box(cell, int(axis))
        try:
            cells[-1:] = bound_cell(upper_half, bounds), bound_cell(lower_half, bounds)
        except DeadlineExceeded:
            break
    lower_bounds, upper_bounds = np.array([bounds for _, _, bounds in cells]).swapaxes(0, 1)

    def group_by_name(bounds_array: Floats) -> dict[str, Floats]:
        return {name: bounds_array[:, k :: len(names)].T for k, name in enumerate(names)}

    return Tube(
        group_by_name(np.array([lower_bounds.min(axis=0), upper_bounds.max(axis=0)])),
        group_by_name(simulated),
    )
