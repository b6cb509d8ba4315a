"""The survey's branching rules on fixed tables of costs and slacks."""

from types import SimpleNamespace

import numpy as np
from support.survey import build_reduced_case, create_search_context, propagate_errors_forward

from verifier.search.branching.rule import rank_splits
from verifier.search.survey.branching.active_constraint import (
    CostAdjusted,
    score_active_constraints,
)
from verifier.search.survey.branching.earliest import (
    score_earliest_by_slack,
    score_earliest_by_width,
)
from verifier.search.survey.branching.impact import compute_impact_scores, compute_split_scores


def test_rules_rank_by_their_documented_scores():
    network, _ = build_reduced_case(0)
    relus = network.unstable
    count = len(network.unstable)
    first = np.count_nonzero(relus < network.layers[0].stop)
    increasing = np.arange(1.0, count + 1)[None]
    phases = np.zeros((1, count), int)
    tables = {"compute_costs": lambda: 1 / increasing, "compute_slacks": lambda: increasing}
    leaves = SimpleNamespace(
        network=network, relus=relus, phases=phases, context=create_search_context(), **tables
    )
    leaves.targets = np.array([network.size - 1])

    def choose_split(rule):
        return rank_splits(rule, leaves, 1)[0, 0]

    assert choose_split(score_earliest_by_slack) == first - 1
    assert (
        choose_split(score_earliest_by_width)
        == (network.upper - network.lower)[relus[:first]].argmax()
    )
    assert (
        choose_split(compute_impact_scores)
        == propagate_errors_forward(network)[-1, 1 + relus].argmin()
    )
    indirect = (compute_split_scores(leaves) - compute_impact_scores(leaves))[0]
    assert indirect[:first].min() > 0 == indirect[-1]
    assert np.diff(CostAdjusted(lambda _: np.ones((1, count)))(leaves)[0])[first - 1] > 0
    for slopes, expected in ((1e3 * np.eye(count)[[4]], 4), (0 * increasing, 0)):
        leaves.compute_cut_slopes = slopes.copy
        assert choose_split(score_active_constraints) == expected
    phases[0, :first] = 1
    assert (
        first <= choose_split(score_earliest_by_width)
        and relus[choose_split(score_earliest_by_width)] < network.layers[1].stop
    )
    phases[:] = 1
    assert choose_split(compute_impact_scores) == -1
