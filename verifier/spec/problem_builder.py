"""Converts a Query to a Problem."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.network.builder import Builder
from verifier.network.graph import Network
from verifier.spec import formula as f
from verifier.spec.balls import find_ball
from verifier.spec.classes import has_logit_form, is_logit_form_loose, rewrite_on_logits
from verifier.spec.expansion import Term, expand_to_dnf
from verifier.spec.gating import unfold_gated_condition
from verifier.spec.nonlinear_rows import NonlinearEncoder
from verifier.spec.passed_inputs import (
    list_rounded_inputs,
    propagate_threshold,
    separate_rounded_outputs,
)
from verifier.spec.polytopes import bound_inputs
from verifier.spec.problem import (
    Problem,
    build_atom_rows,
    build_incidence_matrix,
    extract_input_limits,
)
from verifier.spec.query import Query

_MAX_LIMITS = 10_000_000  # disjuncts times the inputs that any of them limits


def build_problem(query: Query) -> Problem:
    """Return `query` in disjunctive normal form, without the disjuncts whose box is empty."""
    query = separate_rounded_outputs(query)
    try:
        mapper = _AtomMapper(query)
        network, formula = mapper.map_formula(query.unsafe)
        parts = f.list_conjuncts(formula)
        input_count = query.network.input_count
        lower, upper, other_atoms = extract_input_limits(
            (p for p in parts if isinstance(p, f.Atom)), input_count
        )
        disjunctions = [part for part in parts if not isinstance(part, f.Atom)]
        unsafe = f.All((*other_atoms, *disjunctions))
        if network.is_gated:
            network, unsafe = unfold_gated_condition(
                network, unsafe, query.decided, list_rounded_inputs(query)
            )
        encoder = _DisjunctionEncoder(network)
        terms = _deduplicate_terms(expand_to_dnf(unsafe, encoder.collapse))
        box = (
            _build_limit_vector(lower, input_count, -np.inf),
            _build_limit_vector(upper, input_count, np.inf),
        )
        problem = bound_inputs(_assemble_problem(encoder.build_network(), terms, *box), query)
        return replace(problem, is_loose=True) if mapper.is_loose else problem
    except InputError as error:
        raise type(error)(f"{query.source}: {error}") from error


class _AtomMapper:
    """Maps an atom over a property's columns to a formula over the network's variables."""

    def __init__(self, query: Query) -> None:
        self._list_rounded_inputs = cache(partial(list_rounded_inputs, query))
        self._network = query.network
        self._output_count = len(query.outputs)
        self._variables = np.r_[query.inputs, query.outputs[::-1]].tolist()
        self._computes_probabilities = query.computes_probabilities
        self._cache: dict[f.Atom, f.Formula] = {}
        self._encoder: NonlinearEncoder | None = None
        self.is_loose = False  # whether more than rounding separates an atom from its result

    def map_formula(self, formula: f.Formula) -> tuple[Network, f.Formula]:
        """Return the network with the rows that `formula` needs, and a linear formula over it."""
        mapped = f.map_atoms(formula, self._map_cached_atom, self._map_nonlinear_atom)
        return self._encoder.build_network(mapped) if self._encoder else (self._network, mapped)

    def _map_nonlinear_atom(self, condition: f.NonlinearAtom) -> f.Formula:
        self._check_columns(condition.list_columns())
        self._encoder = self._encoder or NonlinearEncoder(self._network)
        encoded = self._encoder.add_atom(condition, self._variables)
        ball = find_ball(condition, self._variables)
        if not ball or ball.columns.max() >= self._network.input_count:
            return encoded
        return f.All((encoded, *ball.list_limits()))

    def _check_columns(self, columns: Sequence[int]) -> None:
        if columns and ~min(columns) >= self._output_count:
            raise InputError(
                f"output {~min(columns)} is past the model's {self._output_count} outputs"
            )

    def _map_cached_atom(self, atom: f.Atom) -> f.Formula:
        if len(atom.columns) == 1 and self._is_unchanged_input(atom.columns[0]):
            return atom
        if (mapped := self._cache.get(atom)) is None:
            mapped = self._cache[atom] = self._map_atom(atom)
        return mapped

    def _is_unchanged_input(self, column: int) -> bool:
        return column >= 0 and self._variables[column] == column

    def _map_atom(self, atom: f.Atom) -> f.Formula:
        self._check_columns(atom.columns)
        mapped = f.remap_columns(atom, [self._variables[column] for column in atom.columns])
        if not isinstance(mapped, f.Atom):
            return mapped
        if self._network.output_placeholders.keys().isdisjoint(mapped.columns):
            return propagate_threshold(mapped, self._network, self._list_rounded_inputs)
        if not has_logit_form(mapped, self._network):
            return self._map_nonlinear_atom(f.NonlinearAtom(atom, ()))
        on_logits = rewrite_on_logits(mapped, self._network)
        if on_logits == f.AnyOf(()) or not is_logit_form_loose(mapped, self._network):
            return on_logits
        if self._computes_probabilities:  # the logits still decide most disjuncts more quickly
            return f.All((on_logits, self._map_nonlinear_atom(f.NonlinearAtom(atom, ()))))
        self.is_loose = True
        return on_logits


class _DisjunctionEncoder:
    """Adds layers that compute an `or` of `and`s as the minimum of the maxima of its atoms."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._builder: Builder | None = None

    def build_network(self) -> Network:
        return self._builder.build() if self._builder else self._network

    def collapse(self, terms: list[Term]) -> Term:
        input_count = self._network.input_count
        if self._builder is None:
            self._builder = Builder(input_count)
            self._builder.include(self._network, self._builder.inputs)
        builder = self._builder
        terms = [term or (f.TRUE,) for term in terms]
        matrix, constants = build_atom_rows([atom for term in terms for atom in term], builder.size)
        values = builder.add_linear_map(matrix, np.arange(builder.size), constants)
        maxima = []
        lengths = np.array([len(term) for term in terms])
        starts = np.cumsum(lengths) - lengths
        for length in np.unique(lengths):
            maxima.append(
                builder.reduce_maximum(values[starts[lengths == length, None] + range(length)])
            )
        minimum = builder.reduce_maximum(np.concatenate(maxima), sign=-1)
        return (f.Atom((int(minimum),), (1.0,), 0.0), *_compute_hull_atoms(terms, input_count))


def _compute_hull_atoms(terms: list[Term], input_count: int) -> list[f.Atom]:
    """Return the input limits that every one of `terms` implies."""
    lowers, uppers, _ = zip(
        *(extract_input_limits(term, input_count) for term in terms), strict=True
    )
    return [
        f.Atom((column,), (sign,), -max(sign * term_limits[column] for term_limits in limits))
        for sign, limits in ((-1.0, lowers), (1.0, uppers))
        for column in set.intersection(*map(set, limits))
    ]


def _deduplicate_terms(terms: list[Term]) -> list[Term]:
    """Drop duplicates. Of single atoms that differ only in their constant, keep the weakest."""
    unique_terms: dict[object, Term] = {}
    for term in terms:
        if len(term) != 1:
            unique_terms[term] = term
            continue
        (atom,) = term
        key = atom.columns, atom.coefficients, atom.strict
        if key not in unique_terms or atom.constant < unique_terms[key][0].constant:
            unique_terms[key] = term
    return list(unique_terms.values())


def _build_limit_vector(limits: dict[int, float], input_count: int, default: float) -> Floats:
    result = np.full(input_count, default)
    result[list(limits)] = list(limits.values())
    return result


def _assemble_problem(network: Network, terms: list[Term], lower: Floats, upper: Floats) -> Problem:
    parsed_terms = [extract_input_limits(term, network.input_count) for term in terms]
    varied = sorted(
        {
            column
            for term_lower, term_upper, _ in parsed_terms
            for column in (*term_lower, *term_upper)
        }
    )
    if len(terms) * len(varied) > _MAX_LIMITS:  # the limits stay atoms, inside one box
        hull_lower, hull_upper, _ = extract_input_limits(
            _compute_hull_atoms(terms, network.input_count), network.input_count
        )
        lower = np.maximum(lower, _build_limit_vector(hull_lower, len(lower), -np.inf))
        upper = np.minimum(upper, _build_limit_vector(hull_upper, len(upper), np.inf))
        parsed_terms = [({}, {}, list(term)) for term in terms]
        varied = []
    varied_lower = np.maximum(
        _build_limit_matrix([term_lower for term_lower, _, _ in parsed_terms], varied, -np.inf),
        lower[varied],
    )
    varied_upper = np.minimum(
        _build_limit_matrix([term_upper for _, term_upper, _ in parsed_terms], varied, np.inf),
        upper[varied],
    )
    atom_indices: dict[f.Atom, int] = {}
    members = [
        sorted(
            {atom_indices.setdefault(atom, len(atom_indices)) for atom in other_atoms or [f.TRUE]}
        )
        for _, _, other_atoms in parsed_terms
    ]
    disjuncts = build_incidence_matrix(members, len(atom_indices))
    columns = np.array(varied, int)
    problem = Problem(
        network, tuple(atom_indices), disjuncts, lower, upper, columns, varied_lower, varied_upper
    )
    is_nonempty = np.asarray((varied_lower <= varied_upper).all(axis=1) & (lower <= upper).all())
    return problem if is_nonempty.all() else replace(problem.select(is_nonempty), numbers=None)


def _build_limit_matrix(
    limits: list[dict[int, float]], columns: list[int], default: float
) -> Floats:
    result = np.full((len(limits), len(columns)), default)
    rows = np.repeat(np.arange(len(limits)), [len(term_limits) for term_limits in limits])
    positions = np.searchsorted(
        columns, [column for term_limits in limits for column in term_limits]
    )
    result[rows, positions] = [limit for term_limits in limits for limit in term_limits.values()]
    return result
