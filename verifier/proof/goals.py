"""A proof as a tree of goals. Only the steps that lead to a refutation are ever written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from verifier.arrays import Ints
from verifier.proof.steps import ProofStep, StoredStep


@dataclass(frozen=True, eq=False)
class ProofNode:
    """The state after one step. A goal's first state has no step."""

    goal: Goal
    previous: ProofNode | None = None
    step: ProofStep | None = None
    labels: Ints | None = None  # of the disjuncts that the step keeps
    subgoals: Sequence[Goal] = ()


class Goal:
    """Some disjuncts on a part of the input set, and the nodes that have refuted them."""

    def __init__(self, labels: Ints) -> None:
        self.labels = labels
        self.refutations: dict[int, ProofNode] = {}
        # For each open disjunct, the latest reduced network, from which it can be proved again.
        self.checkpoints: dict[int, Any] = {}

    @property
    def open_labels(self) -> list[int]:
        return [label for label in self.labels.tolist() if label not in self.refutations]

    def add_refutation(self, labels: Ints, node: ProofNode) -> None:
        for label in labels.tolist():
            self.refutations.setdefault(label, node)
            self.checkpoints.pop(label, None)

    def list_needed_nodes(self) -> list[ProofNode]:
        """The nodes that lead to a refutation, each after the one that it starts from."""
        needed: dict[ProofNode, None] = {}
        for node in self.refutations.values():
            path = []
            while node.previous and node not in needed:
                path.append(node)
                node = node.previous
            needed |= dict.fromkeys(reversed(path))
        return list(needed)

    def iterate_subgoals(self) -> Iterator[Goal]:
        """This goal and all that it needs, parents first. The caller may add steps meanwhile."""
        pending = [self]
        while pending:
            goal = pending.pop()
            yield goal
            pending += [subgoal for node in goal.list_needed_nodes() for subgoal in node.subgoals]

    def serialise(self) -> list[list[StoredStep]]:
        """The steps of this goal and of its subgoals, as a certificate stores them."""
        goal_indices = {goal: index for index, goal in enumerate(self.iterate_subgoals())}
        return [goal._serialise_steps(goal_indices) for goal in goal_indices]

    def _serialise_steps(self, goal_indices: dict[Goal, int]) -> list[StoredStep]:
        nodes = self.list_needed_nodes()
        node_indices: dict[ProofNode | None, int] = {node: k for k, node in enumerate(nodes)}
        return [
            node.step.serialise()
            | {
                "disjuncts": np.asarray(node.labels, np.int32),
                "after": node_indices.get(node.previous, -1),
                "goals": np.array([goal_indices[goal] for goal in node.subgoals], np.int32),
            }
            for node in nodes
            if node.step
        ]
