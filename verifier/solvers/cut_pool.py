"""Collects the cuts that HiGHS finds at the root of a MILP. The caller must validate them."""

from typing import Any

import numpy as np

from verifier.budget import Budget
from verifier.solvers import highs
from verifier.solvers.model import Cut, SparseModel


def collect_root_cuts(model: SparseModel, budget: Budget) -> list[Cut]:
    """Return the cut pool after the root node, or no cuts if `budget` expires before that."""
    options = {"time_limit": budget.get_remaining_seconds(), "mip_max_nodes": 1, "mip_rel_gap": 0.0}
    solver = highs.load_model(model, True, highs.NO_HEURISTICS | options)
    cuts: list[Cut] = []

    def on_pool(event: Any) -> None:
        pool = event.data_out
        starts = np.array(pool.cutpool_start)
        columns = np.array(pool.cutpool_index)
        values = np.array(pool.cutpool_value)
        for start, stop, limit in zip(starts, starts[1:], pool.cutpool_upper, strict=False):
            cuts.append(Cut(columns[start:stop], values[start:stop], float(limit)))

    def on_interrupt(event: Any) -> None:
        if cuts or not budget.get_remaining_seconds():
            event.interrupt()

    solver.cbMipGetCutPool.subscribe(on_pool)
    solver.cbMipInterrupt.subscribe(on_interrupt)
    solver.run()
    return cuts
