"""Detects a property whose conditions are contradictory for every network."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from verifier.spec.derived_columns import DerivedColumns, bound_term
from verifier.spec.expansion import Term, expand_to_dnf
from verifier.spec.formula import All, AnyOf, Atom, Formula, has_nonlinear_atom, map_atoms

_OPTIMAL, _INFEASIBLE = 0, 2  # statuses of linprog
_MAX_CUT_ROUNDS, _MAX_CUT_OPERATIONS = 20, 64


def is_vacuous(unsafe: Formula) -> bool:
    """Return True if no inputs and outputs satisfy `unsafe`, and False if that is not shown."""
    derived = DerivedColumns()
    if has_nonlinear_atom(unsafe):
        unsafe = map_atoms(unsafe, lambda atom: atom, derived.convert_atom)
    if (first := _select_first_term(unsafe)) is not None and _is_satisfiable(first, derived):
        return False
    terms = expand_to_dnf(unsafe, collapse=lambda _: ())
    return not any(_is_satisfiable(term, derived) for term in terms)


def _select_first_term(formula: Formula) -> Term | None:
    atoms = []
    pending = [formula]
    while pending:
        part = pending.pop()
        if isinstance(part, Atom):
            atoms.append(part)
        elif isinstance(part, All):
            pending += part.parts
        elif isinstance(part, AnyOf) and part.parts:
            pending.append(part.parts[0])
        else:
            return None
    return tuple(atoms)


def _is_satisfiable(term: Term, derived: DerivedColumns) -> bool:
    # limits[column, is_upper] is the minimum c in sign * x <= c.
    limits: dict[tuple[int, bool], float] = {}
    rows = []
    for atom in term:
        columns, coefficients, constant, strict = atom
        if len(columns) > 1:
            rows.append(atom)
        elif columns:
            limit = float(-constant) / abs(float(coefficients[0]))
            limit = math.nextafter(limit, -math.inf) if strict else limit
            key = columns[0], coefficients[0] > 0
            limits[key] = min(limit, limits.get(key, math.inf))
        elif constant > 0 or (strict and constant == 0):
            return False
    derived.add_limits(limits)
    for (column, is_upper), limit in limits.items():
        if is_upper and limit < -limits.get((column, False), math.inf):
            return False
    rows = _drop_free_rows(rows, limits)
    if derived.operations:
        if any(bound_term(row, limits)[0] > 0 for row in rows):
            return False
        if len(rows) > 1:  # intervals are exact for one ball, and need no solver
            return _is_feasible_with_cuts(rows, limits, derived)
        return True
    return not rows or _find_feasible_point(rows, limits) is not None


def _is_feasible_with_cuts(
    rows: list[Atom], limits: dict[tuple[int, bool], float], derived: DerivedColumns
) -> bool:
    """Refine a linear relaxation of the operations where its solution violates them."""
    if len(derived.operations) > _MAX_CUT_OPERATIONS or not derived.has_moderate_values(limits):
        return True
    for _ in range(_MAX_CUT_ROUNDS):
        if (point := _find_feasible_point(rows, limits, derived.list_columns())) is None:
            return False
        if not (cuts := derived.list_cuts(point)):
            break
        rows = rows + cuts
    return True


def _list_sides(atom: Atom) -> Iterator[tuple[int, bool]]:
    """Yield each column, and whether `atom` limits it from above."""
    return ((column, c > 0) for column, c in zip(atom.columns, atom.coefficients, strict=True))


def _drop_free_rows(rows: list[Atom], limits: dict[tuple[int, bool], float]) -> list[Atom]:
    """Drop the rows with a variable that can move without limit to satisfy them."""
    while True:
        sides = {side for row in rows for side in _list_sides(row)}
        free = {
            (column, is_upper)
            for column, is_upper in sides
            if (column, not is_upper) not in sides and (column, not is_upper) not in limits
        }
        if not free:
            return rows
        rows = [row for row in rows if free.isdisjoint(_list_sides(row))]


def _find_feasible_point(
    rows: list[Atom], limits: dict[tuple[int, bool], float], extra_columns: Iterable[int] = ()
) -> dict[int, float] | None:
    """Maximise t in [0, 1], where each strict row must hold with a margin of t.

    Return the values by column, None if there are none, and no value if the solver fails.
    """
    from scipy.optimize import linprog  # slow to import, and seldom needed

    columns = sorted({column for row in rows for column in row.columns}.union(extra_columns))
    lower = np.array([-limits.get((column, False), math.inf) for column in columns])
    upper = np.array([limits.get((column, True), math.inf) for column in columns])
    matrix = np.zeros((len(rows), len(columns) + 1))
    for index, row in enumerate(rows):
        matrix[index, np.searchsorted(columns, row.columns)] = row.coefficients
        matrix[index, -1] = row.strict
    constants = np.array([row.constant for row in rows], float)
    cost = np.r_[np.zeros(len(columns)), -1]
    solution = linprog(cost, matrix, -constants, bounds=np.c_[np.r_[lower, 0], np.r_[upper, 1]])
    if solution.status != _OPTIMAL:
        return None if solution.status == _INFEASIBLE else {}
    return None if solution.fun >= 0 else dict(zip(columns, solution.x.tolist(), strict=False))
