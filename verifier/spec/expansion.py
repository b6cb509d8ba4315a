"""Conversion to disjunctive normal form, with a limit on the size of the result."""

from collections.abc import Callable

from verifier.spec.formula import AnyOf, Atom, Formula, NonlinearAtom, list_conjuncts

type Term = tuple[Atom, ...]
type Collapse = Callable[[list[Term]], Term]
_MAX_SHORT_TERM_LENGTH = 16
MAX_PRODUCT_TERMS = 256  # in the expansion of one product of disjunctions
_MAX_COPIED_ATOMS = 1_000_000  # added by expansion, in the entire formula


def expand_to_dnf(formula: Formula, collapse: Collapse) -> list[Term]:
    """Return `formula` as a disjunction of terms, which are conjunctions of atoms.

    A factor that would make a product too large is passed to `collapse`, which returns one short
    term to replace it.
    """
    return _expand_formula(formula, collapse, _MAX_COPIED_ATOMS)


def _expand_formula(formula: Formula, collapse: Collapse, max_copied_atoms: int) -> list[Term]:
    if isinstance(formula, Atom):
        return [(formula,)]
    if isinstance(formula, NonlinearAtom):
        raise TypeError("a NonlinearAtom must be replaced by a linear one before expansion")
    if isinstance(formula, AnyOf):
        part_limit = max_copied_atoms // max(len(formula.parts), 1)
        return [
            term for part in formula.parts for term in _expand_formula(part, collapse, part_limit)
        ]
    parts = list_conjuncts(formula)
    shared_atoms = [part for part in parts if isinstance(part, Atom)]
    if len(shared_atoms) == len(parts):
        return [tuple(shared_atoms)]
    disjunctions = [part for part in parts if not isinstance(part, Atom)]
    factors = [
        _expand_formula(part, collapse, max_copied_atoms // len(disjunctions))
        for part in disjunctions
    ]
    if not all(factors):
        return []
    terms, *other_factors = sorted(factors, key=len, reverse=True)
    for factor in other_factors:
        if len(factor) == 1:
            shared_atoms += factor[0]
        elif (
            len(terms) * len(factor) > MAX_PRODUCT_TERMS
            or _count_copied_atoms(terms, factor) > max_copied_atoms
        ):
            shared_atoms += collapse(factor)
        else:
            terms = [term + other for term in terms for other in factor]
    shared_term = tuple(shared_atoms)
    if (
        len(shared_term) > _MAX_SHORT_TERM_LENGTH
        and _count_copied_atoms(terms, [shared_term]) > max_copied_atoms
    ):
        shared_term = collapse([shared_term])
    return [shared_term + term for term in terms]


def _count_copied_atoms(left: list[Term], right: list[Term]) -> int:
    """Return how many more atoms the product has than `left` and `right` together."""
    return sum(map(len, left)) * (len(right) - 1) + sum(map(len, right)) * (len(left) - 1)
