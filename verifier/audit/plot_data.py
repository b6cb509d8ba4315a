"""Computes a finding's map and tube, within the requirement's time limit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic

import numpy as np

from verifier.audit.findings import Finding
from verifier.audit.prover import Prover
from verifier.audit.query import AuditQuery
from verifier.audit.regions import map_regions
from verifier.audit.tube import Tube, compute_reachable_tube
from verifier.budget import DeadlineExceeded
from verifier.deadlines import run_until

_MAP_TIME_FRACTION = 0.7  # of the remaining time, for partitioning; then it rasterises
_TUBE_TIME_FRACTION = 0.25  # of the time limit


class PlotDataBuilder:
    def __init__(self, get_seconds: Callable[[], float]) -> None:
        """`get_seconds` returns the refinement time, and is called before each map or tube."""
        self._get_seconds = get_seconds

    def add_map(
        self, finding: Finding, query: AuditQuery, axes: tuple[str, ...], prover: Prover
    ) -> Finding:
        if not (seconds := self._get_seconds()):
            return finding
        seconds = min(seconds, _MAP_TIME_FRACTION * prover.get_remaining_seconds())
        try:
            regions = run_until(prover.deadline, partial(map_regions, query, prover, axes, seconds))
        except DeadlineExceeded:
            return replace(finding, notes=(*finding.notes, "The time limit left no map."))
        return replace(finding, map=regions)

    def compute_tube(self, start: AuditQuery, prover: Prover) -> Tube | None:
        """Bound the trajectories from `start`. Return None on a timeout."""
        deadline = monotonic() + _TUBE_TIME_FRACTION * prover.get_remaining_seconds()
        try:
            box = np.array(run_until(deadline, partial(prover.build_problem, start)).box)
            return compute_reachable_tube(
                start.states, box, prover.settings, self._get_seconds(), deadline
            )
        except DeadlineExceeded:
            return None
