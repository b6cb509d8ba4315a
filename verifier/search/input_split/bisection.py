"""Halves a network's input box as a step of the proof."""

import numpy as np

from verifier.bounds.bounded_network import BoundedNetwork
from verifier.proof.recorder import ProofRecorder
from verifier.proof.steps import SplitStep


def bisect_into_subgoals(
    network: BoundedNetwork, axis: int, recorder: ProofRecorder
) -> list[BoundedNetwork]:
    """The caller must refute both halves."""
    halves = network.bisect_input(axis)
    step = SplitStep(row=np.array([axis]), points=halves[0].upper[[axis]])
    recorder.record_refutation(network, step, recorder.start_subgoals(network, halves))
    return halves
