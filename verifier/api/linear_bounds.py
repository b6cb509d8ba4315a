"""Bounds on linear terms of a network's variables, over a box. They have no certificate."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.affine_forms import compute_affine_lower_bounds
from verifier.bounds.symbolic import Symbolic
from verifier.budget import Budget, DeadlineExceeded
from verifier.network.graph import Network
from verifier.search.context import create_context
from verifier.search.gated.gate_bounds import GateBounds
from verifier.search.root_bounds import RootBounds, build_root, compute_root_bounds
from verifier.settings import Settings
from verifier.spec.formula import TRUE, Atom
from verifier.spec.probabilities import extend_by_probabilities
from verifier.spec.problem import build_box_problem


class LinearTermBounder:
    """Bounds the left-hand sides of `terms` on any box within `domain` (2 x inputs)."""

    def __init__(
        self, network: Network, terms: Sequence[Atom], domain: Floats, settings: Settings
    ) -> None:
        network, terms = extend_by_probabilities(network, terms)
        self._network = network
        self._terms = terms
        self._settings = settings
        if not network.is_gated:
            # Bounds may assume the atoms of a disjunct, so the only disjunct has none of `terms`.
            problem = build_box_problem(network, (*terms, TRUE), [[len(terms)]], *domain)
            self._root = build_root(problem, problem.box, create_context(settings, Budget()))

    def compute_bounds(self, box: Floats, deadline: float) -> Floats:
        """Lower and upper bounds (2 x terms) on `box`, in the arithmetic of the settings.

        After `deadline` they come from interval arithmetic, or are infinite if there are gates.
        """
        context = create_context(self._settings, Budget(deadline))
        if self._network.is_gated:
            targets = np.array([column for term in self._terms for column in term.columns], int)
            gate_bounds = GateBounds(self._network, (box[0], box[1]), targets)
            return gate_bounds.bound_atoms(self._terms, context)
        bounded, failure = self._compute_root_bounds(box, deadline)
        if failure:
            return self._build_infinite_bounds()
        rows = bounded.first_atom + np.arange(len(self._terms))
        with suppress(DeadlineExceeded), np.errstate(all="ignore"):
            bounded = Symbolic()(bounded, rows, bounded.size, context)
        return np.array([bounded.lower[rows], bounded.upper[rows]])

    def compute_affine_bounds(self, box: Floats, deadline: float) -> tuple[Floats, Floats]:
        """Lower and upper matrices (2 x terms x inputs) and offsets (2 x terms) on `box`.

        The network must have no gates. After `deadline`, the matrices are zero.
        """
        bounded, failure = self._compute_root_bounds(box, deadline)
        zero_matrices = np.zeros((2, len(self._terms), box.shape[1]))
        if failure:
            return zero_matrices, self._build_infinite_bounds()
        rows = bounded.first_atom + np.arange(len(self._terms))
        budget = Budget(deadline)
        try:
            with np.errstate(all="ignore"):  # an overflow leaves an offset infinite
                lower_matrix, lower_offset = compute_affine_lower_bounds(bounded, rows, 1, budget)
                negated_matrix, negated_offset = compute_affine_lower_bounds(
                    bounded, rows, -1, budget
                )
        except DeadlineExceeded:
            return zero_matrices, np.array([bounded.lower[rows], bounded.upper[rows]])
        return np.array([lower_matrix, -negated_matrix]), np.array([lower_offset, -negated_offset])

    def _compute_root_bounds(self, box: Floats, deadline: float) -> RootBounds:
        """Bound every layer by back-substitution, or after `deadline` by interval arithmetic."""
        root = self._root.restrict_box(box)
        try:
            return compute_root_bounds(root, create_context(self._settings, Budget(deadline)))
        except DeadlineExceeded:
            return compute_root_bounds(root, create_context(self._settings, Budget()), method=None)

    def _build_infinite_bounds(self) -> Floats:
        return np.full((2, len(self._terms)), [[-np.inf], [np.inf]])
