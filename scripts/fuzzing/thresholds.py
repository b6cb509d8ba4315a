"""Lowers thresholds, so that tiny networks run the code for large networks and long searches."""

from unittest.mock import patch

from verifier.bounds import symbolic
from verifier.bounds.backends.cpu import backend
from verifier.search import pipeline
from verifier.search.input_split import engine as input_split
from verifier.search.milp import splitting
from verifier.search.neuron_split import cut_selection
from verifier.search.neuron_split import engine as neuron_split
from verifier.search.scheduler import Scheduler
from verifier.search.survey import concurrent_cuts

_create_relu_search = Scheduler._create_relu_search


def _create_search_with_dependencies(scheduler, network, round_work):
    return _create_relu_search(scheduler, network, 60)


_LOWERED_THRESHOLDS = [
    (symbolic, "_MANY_ROWS", 1),
    (input_split, "_MAX_DENSE_NEURONS", 7),
    (splitting, "_MAX_UNSPLIT_BINARIES", 1),
    (concurrent_cuts, "_INITIAL_WORK", 0),
    (pipeline, "_MAX_CASE_DISJUNCTS", 1),
    (pipeline, "_CONCURRENT_CASES", 1),
    (neuron_split, "_MAX_NODES", 1),
    (backend, "_BATCH_OPERATIONS", 1),
    (cut_selection, "_MIN_GAIN", 0),
    (cut_selection, "_MAX_EXTRA_SHARE", 100),
    (Scheduler, "_create_relu_search", _create_search_with_dependencies),
]


def lower_thresholds(stack, rng):
    """Lower a random subset until the ExitStack `stack` closes. Return their names."""
    chosen = [entry for entry in _LOWERED_THRESHOLDS if rng.random() < 0.7]
    for entry in chosen:
        stack.enter_context(patch.object(*entry))
    return tuple(name for _, name, _ in chosen)
