"""Bounds on terms of an expression graph, over a box of its inputs. They have no certificate."""

from collections.abc import Sequence
from time import monotonic

import numpy as np

from verifier.api.linear_bounds import LinearTermBounder
from verifier.arrays import Floats
from verifier.audit.composition import compose_model
from verifier.audit.expression_graph import ExpressionGraph
from verifier.network.model import flatten_variables, load_model
from verifier.settings import Settings
from verifier.spec.formula import Atom, Linear
from verifier.spec.probabilities import extend_by_probabilities
from verifier.spec.problem import build_atom_rows


class TermBounds:
    def __init__(self, graph: ExpressionGraph, terms: Sequence[Linear], settings: Settings) -> None:
        columns = sorted({column for term in terms for column in term.terms}, reverse=True) or [0]
        model = load_model(compose_model(graph, columns))
        variables = dict(zip(columns, flatten_variables(model.outputs).tolist(), strict=True))
        atoms = tuple(
            Atom(tuple(variables[c] for c in t.terms), tuple(t.terms.values()), t.constant)
            for t in terms
        )
        self._network, self._atoms = extend_by_probabilities(model.network, atoms)
        domain = np.array(graph.limits).T
        self._bounder = LinearTermBounder(self._network, self._atoms, domain, settings)

    def compute_bounds(self, box: Floats, seconds: float) -> Floats:
        """Return bounds (2 x terms) on `box`. After `seconds`, they come from intervals."""
        return self._bounder.compute_bounds(box, monotonic() + seconds)

    def evaluate_terms(self, points: Floats) -> Floats:
        """Return the values (terms x points) at `points` (points x inputs)."""
        rows, constants = build_atom_rows(self._atoms, self._network.size)
        with np.errstate(all="ignore"):
            return np.asarray(rows @ self._network.evaluate(points) + constants[:, None])
