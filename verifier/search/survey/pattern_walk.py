"""Marabou's sum of infeasibilities, minimised by a Metropolis walk over phase patterns.

The sum over the ReLUs of min(v - z, v) is 0 exactly on the network's runs. A pattern selects one of
the two terms for each ReLU, which makes the sum linear, and an LP gives its minimum.
"""

import math

from verifier.search.survey.slack_program import VIOLATION_TOLERANCE, SlackProgram

_MAX_REJECTIONS, _MAX_PROPOSALS = 2, 20
_INVERSE_TEMPERATURE = 10.0


def walk_patterns(program: SlackProgram) -> None:
    rng = program.context.rng
    pattern = program.pattern
    cost = program.minimise_slacks(pattern)
    rejection_count = 0
    for _ in range(_MAX_PROPOSALS):
        if cost <= VIOLATION_TOLERANCE or rejection_count == _MAX_REJECTIONS:
            return
        previous_values = program.values
        slacks = program.compute_slacks(pattern).clip(0)
        proposal = pattern.copy()
        proposal[rng.choice(len(slacks), p=slacks / slacks.sum())] *= -1
        proposal_cost = program.minimise_slacks(proposal)
        if rng.random() < math.exp(min(_INVERSE_TEMPERATURE * (cost - proposal_cost), 0)):
            pattern = proposal
            cost = proposal_cost
            program.context.add_counts(pattern_moves=1)
        else:
            program.values = previous_values
            rejection_count += 1
