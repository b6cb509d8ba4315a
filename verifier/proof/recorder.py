"""Collects the steps that the engines report. The search never depends on what it holds.

It knows a network by the identity of its bounds. Selecting disjuncts keeps those. Any other change
makes new bounds, which have a proof only if a step is recorded for them. What is refuted without
one is proved again, from the last checkpoint, when a certificate is written.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from verifier.arrays import Ints
from verifier.proof.goals import Goal, ProofNode
from verifier.proof.steps import ProofStep


class RecordedNetwork(Protocol):
    @property
    def bounds(self) -> object: ...

    @property
    def labels(self) -> Ints: ...

    @property
    def refuted_labels(self) -> Ints: ...


class Purpose(Enum):
    NONE = auto()
    SAVED_SEARCH = auto()  # the steps after the root bounds, without those of input splitting
    CERTIFICATE = auto()


class ProofRecorder:
    """With the default purpose it records nothing."""

    def __init__(self, purpose: Purpose = Purpose.NONE) -> None:
        self.purpose = purpose
        self._nodes: WeakKeyDictionary[object, ProofNode] = WeakKeyDictionary()
        self._goals: WeakSet[Goal] = WeakSet()
        self.root = self.create_goal(np.empty(0, int))
        self.computes_probabilities = False  # as in the Query that the steps are about

    def restart_with_probabilities(self) -> None:
        """Discard the steps, as the search turns to a problem with rows for the probabilities."""
        self.clear()
        self.root = self.create_goal(np.empty(0, int))
        self.computes_probabilities = True

    def create_goal(self, labels: Ints) -> Goal:
        goal = Goal(labels)
        self._goals.add(goal)
        return goal

    def get_node(self, network: RecordedNetwork) -> ProofNode | None:
        """The node that proves the bounds of `network`, if they are recorded."""
        return None if self.purpose is Purpose.NONE else self._nodes.get(network.bounds)

    def is_recording(self, network: RecordedNetwork) -> bool:
        return self.get_node(network) is not None

    def set_node(self, network: RecordedNetwork, node: ProofNode | None) -> None:
        if node:
            self._nodes[network.bounds] = node

    def start_root(self, network: RecordedNetwork, purpose: Purpose) -> None:
        """Make `network` a first state of the root goal, if the recorder has that `purpose`."""
        if purpose is self.purpose:
            self.set_node(network, ProofNode(self.root))

    def start_subgoals(
        self, parent: RecordedNetwork, parts: Sequence[RecordedNetwork]
    ) -> list[Goal]:
        """Give each of `parts` of the input set a goal of its own, if `parent` is recorded."""
        goals = []
        for part in parts if self.is_recording(parent) else ():
            goals.append(self.create_goal(np.setdiff1d(part.labels, part.refuted_labels)))
            self.set_node(part, ProofNode(goals[-1]))
        return goals

    def record_step(self, before: RecordedNetwork, after: RecordedNetwork, step: ProofStep) -> None:
        """`step` derives the bounds of `after` from those of `before`."""
        if previous := self.get_node(before):
            node = ProofNode(previous.goal, previous, step, after.labels)
            self.set_node(after, node)
            node.goal.add_refutation(after.refuted_labels, node)

    def record_refutation(
        self, network: RecordedNetwork, step: ProofStep, subgoals: Sequence[Goal] = ()
    ) -> None:
        """`step` refutes all the disjuncts of `network`, provided that `subgoals` are proved."""
        if previous := self.get_node(network):
            node = ProofNode(previous.goal, previous, step, network.labels, subgoals)
            node.goal.add_refutation(network.labels, node)

    def save_checkpoint(self, network: RecordedNetwork) -> None:
        if node := self.get_node(network):
            labels = set(network.labels.tolist()) - node.goal.refutations.keys()
            node.goal.checkpoints |= dict.fromkeys(labels, network)

    def clear(self) -> None:
        """Break the cycles between goals and nodes, which would wait for garbage collection."""
        for goal in list(self._goals):
            goal.refutations.clear()
            goal.checkpoints.clear()
        self._nodes.clear()
