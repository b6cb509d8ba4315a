"""VeriNet's local search: gradient descent on the network, from the LP's point."""

import numpy as np

from verifier.attack.descent import StepSchedule
from verifier.attack.search import Attack
from verifier.search.survey.slack_program import SlackProgram

_SCHEDULE = StepSchedule(step_count=20, first_size=0.15, last_size=0.01)


def descend_from_point(program: SlackProgram) -> None:
    network = program.encoding.network
    context = program.context
    start = (program.values[: network.size] * program.encoding.scale)[None, : network.input_count]
    attack = Attack(network, context.rng)
    candidates = attack.improve_points(start, np.zeros(1, int), _SCHEDULE, context.budget)
    context.try_points(candidates, "attack")
