"""The ReLU-splitting engine."""

import numpy as np
from support.oracle import enumerate_network
from support.survey import create_search_context

from verifier.search.neuron_split import engine as neuron_split


def test_extra_steps_on_stalled_leaves_shrink_the_tree(monkeypatch):
    enumeration = enumerate_network(4, (3, 12, 12, 12, 1))
    splits = []
    network, _ = enumeration.build_reduced(f"(>= Y_0 {enumeration.outputs.max() + 0.01})")
    for steps in (neuron_split._STALLED_STEPS, 0):
        monkeypatch.setattr(neuron_split, "_STALLED_STEPS", steps)
        neuron_split.ReluSplitSearch(network, search_context := create_search_context()).run(np.inf)
        splits.append(search_context.stats.phase_splits)
    assert splits[0] < 0.5 * splits[1]
