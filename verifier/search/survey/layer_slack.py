"""PEREGRiNN's objective: the sum of slacks, weighted to concentrate them in the early layers."""

import numpy as np

from verifier.search.survey.slack_program import SlackProgram

_LAST_LAYER_WEIGHT = 1e4  # the first layer's is 1


def minimise_layer_slack(program: SlackProgram) -> None:
    encoding = program.encoding
    layers = encoding.network.get_layer_indices(encoding.relus)
    weights = _LAST_LAYER_WEIGHT ** ((layers - layers.min()) / max(int(np.ptp(layers)), 1))
    program.minimise_slacks(np.ones_like(layers), weights)
