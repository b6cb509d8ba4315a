"""Implications between ReLU phases, closed under contraposition and transitivity.

Literal 2k says that ReLU k is inactive and 2k + 1 that it is active, so `literal ^ 1` negates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from verifier.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Dependencies:
    relu_count: int
    premise: Ints  # sorted. The literal premise[k] implies conclusion[k].
    conclusion: Ints

    @staticmethod
    def create_empty(relu_count: int) -> Dependencies:
        return Dependencies(relu_count, *np.empty((2, 0), int))

    def __len__(self) -> int:
        return len(self.clauses[0])

    @cached_property
    def clauses(self) -> tuple[Ints, Ints]:
        """The implications, without their contrapositives."""
        is_canonical = self.premise <= self.conclusion ^ 1
        return self.premise[is_canonical], self.conclusion[is_canonical]

    @cached_property
    def failed_literals(self) -> Ints:
        """The literals that imply their negation, and are therefore false."""
        return np.asarray(self.premise[self.premise == self.conclusion ^ 1])

    def propagate_phases(self, phases: Ints) -> Ints | None:
        """Return `phases` (1, -1, or 0 if free) with their implications, or None on a conflict."""
        is_true = np.column_stack([phases < 0, phases > 0]).ravel()
        is_true[self.failed_literals ^ 1] = True
        is_true[self.conclusion[is_true[self.premise]]] = True
        is_inactive, is_active = is_true[::2], is_true[1::2]
        if (is_inactive & is_active).any():
            return None
        return np.where(is_active, 1, np.where(is_inactive, -1, 0))

    def list_implications(self, literals: Ints) -> tuple[Ints, Ints]:
        """Return, for each implication from one of `literals`, its index and the conclusion."""
        starts = np.searchsorted(self.premise, literals, "left")
        stops = np.searchsorted(self.premise, literals, "right")
        indices = np.repeat(np.arange(len(literals)), stops - starts)
        offsets = np.arange(len(indices)) - np.searchsorted(indices, indices)
        return indices, self.conclusion[starts[indices] + offsets]

    def compute_degrees(self, weights: Floats) -> Floats:
        """Sum the `weights` of the other ReLUs that a phase fixes: ReLUs x (inactive, active)."""
        is_other = self.premise != self.conclusion ^ 1
        edge_weights = weights[self.conclusion // 2] * is_other
        degrees = np.bincount(self.premise, edge_weights, 2 * self.relu_count)
        return degrees.reshape(-1, 2).astype(float)


def compute_closure(relu_count: int, premises: Ints, conclusions: Ints) -> Dependencies:
    """Return all the implications that follow from premises[k] -> conclusions[k]."""
    if not len(premises):
        return Dependencies.create_empty(relu_count)
    import networkx  # slow to import, and most queries end before this

    edges = np.r_[np.c_[premises, conclusions], np.c_[conclusions ^ 1, premises ^ 1]]
    literals, vertices = np.unique(edges, return_inverse=True)
    components = networkx.condensation(networkx.DiGraph(vertices.reshape(-1, 2).tolist()))
    is_reachable = np.zeros((len(components), len(literals)), bool)
    for component in reversed(list(networkx.topological_sort(components))):
        is_reachable[component] = is_reachable[list(components[component])].any(axis=0)
        is_reachable[component, list(components.nodes[component]["members"])] = True
    is_reachable = is_reachable[[components.graph["mapping"][k] for k in range(len(literals))]]
    np.fill_diagonal(is_reachable, False)
    sources, targets = np.nonzero(is_reachable)
    return Dependencies(relu_count, literals[sources], literals[targets])


def convert_literals(literals: Sequence[int], relu_count: int) -> Ints:
    """Return the phase of each ReLU: 1 or -1 if one of `literals` fixes it, and otherwise 0."""
    indices = np.array(literals, int)
    phases = np.zeros(relu_count, int)
    phases[indices // 2] = np.where(indices % 2, 1, -1)
    return phases
