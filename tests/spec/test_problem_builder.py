"""A Problem is satisfied exactly where its formula is."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import build_dense_model, format_vnnlib

from verifier import InputError, load_model, parse_vnnlib, verify
from verifier.spec import expansion, problem_builder
from verifier.spec.formula import All, AnyOf, Atom, is_satisfied
from verifier.spec.property import Property, declare_flat_network
from verifier.spec.query import bind_query

# y = relu(x0 - x1) - relu(x1), with no rounding on the grid.
MODEL = load_model(build_dense_model([([[1, -1], [0, 1]], [0, 0]), ([[1, -1]], [0])]))
GRID = np.array(list(product([-1, -0.5, 0, 0.5, 1], repeat=2)))
OUTPUTS = [MODEL.run(point)[0] for point in GRID]
SQUARE = [(-1, 1)] * 2
BOX = tuple(Atom((k,), (sign,), -1.0) for k in (0, 1) for sign in (1.0, -1.0))


def generate_formulas(strict):
    atoms = st.builds(
        lambda terms, *rest: Atom(tuple(terms), tuple(terms.values()), *rest),
        st.dictionaries(st.sampled_from([0, 1, ~0]), st.sampled_from([1.0, -1.0, 2.0]), max_size=2),
        st.sampled_from([-1.0, -0.5, 0.0, 0.5]),
        strict,
    )

    def combine_formulas(kind, parts):
        return st.builds(kind, st.lists(parts, min_size=1, max_size=3).map(tuple))

    leaves = atoms | combine_formulas(All, combine_formulas(AnyOf, atoms))
    return st.recursive(
        leaves, lambda f: combine_formulas(All, f) | combine_formulas(AnyOf, f), max_leaves=6
    )


def evaluate_on_grid(problem):
    """Return whether each point of GRID satisfies `problem`."""
    if not len(problem):
        return [False] * len(GRID)
    is_solution = []
    for point, values in zip(GRID, problem.network.evaluate(GRID).T, strict=True):
        failing = problem.disjuncts @ [not is_satisfied(atom, values) for atom in problem.atoms]
        varied_inputs = point[problem.varied]
        inside = (
            (problem.varied_lower <= varied_inputs) & (varied_inputs <= problem.varied_upper)
        ).all(axis=1)
        in_shared = ((problem.shared_lower <= point) & (point <= problem.shared_upper)).all()
        is_solution.append(in_shared and (inside & (failing == 0)).any())
    return is_solution


def evaluate_problem_and_formula(formula):
    problem = problem_builder.build_problem(
        bind_query(Property(All((*BOX, formula)), declare_flat_network(2, 1)), MODEL)
    )
    expected = [is_satisfied(formula, [*x, y]) for x, y in zip(GRID, OUTPUTS, strict=True)]
    return np.array(evaluate_on_grid(problem)), np.array(expected)


@settings(max_examples=100)
@given(generate_formulas(st.just(False)), st.sampled_from([1, 4, 256]), st.sampled_from([0, 10**7]))
def test_problem_equals_formula_at_every_collapse_limit(formula, max_terms, max_limits):
    with (
        patch.object(expansion, "MAX_PRODUCT_TERMS", max_terms),
        patch.object(problem_builder, "_MAX_LIMITS", max_limits),
    ):
        np.testing.assert_array_equal(*evaluate_problem_and_formula(formula))


@given(generate_formulas(st.booleans()), st.sampled_from([1, 256]))
def test_problem_keeps_all_solutions_of_strict_comparisons(formula, max_terms):
    with patch.object(expansion, "MAX_PRODUCT_TERMS", max_terms):
        actual, expected = evaluate_problem_and_formula(formula)
    assert actual[expected].all()


@pytest.mark.parametrize(("threshold", "verdict"), [(1.9, "sat"), (2.1, "unsat")])
def test_product_of_forty_disjunctions_is_decided(threshold, verdict):
    factors = [f"(or (>= Y_0 {threshold - k / 100}) (<= Y_0 {-2 - k}))" for k in range(40)]
    prop = parse_vnnlib(format_vnnlib(SQUARE, 1, *factors))
    assert (
        len(problem_builder.build_problem(bind_query(prop, MODEL))) <= expansion.MAX_PRODUCT_TERMS
    )
    assert verify(MODEL, prop, 30).verdict == verdict


def test_products_share_one_atom_limit():
    pair = AnyOf((Atom((0,), (1.0,), 0.0), Atom((1,), (1.0,), 0.0)))
    terms = expansion.expand_to_dnf(AnyOf((All((pair,) * 8),) * 5000), lambda terms: terms[0][:1])
    assert sum(map(len, terms)) < 2_000_000


def test_one_reachable_box_among_thousands_is_found():
    starts = np.linspace(-1, 0.999, 3000)
    boxes = [f"(and (>= X_0 {a}) (<= X_0 {a + 0.001}) (>= Y_0 1.9995))" for a in starts]
    result = verify(MODEL, parse_vnnlib(format_vnnlib(SQUARE, 1, f"(or {' '.join(boxes)})")), 30)
    assert result.counterexample.inputs[0] >= 0.999


def bind_query_without_box(*assertions):
    declared = "(declare-const X_0 Real)(declare-const X_1 Real)"
    return bind_query(parse_vnnlib(declared + format_vnnlib([], 1, *assertions)), MODEL)


def test_linear_constraints_bound_inputs():
    sides = [f"(<= (+ (* {a} X_0) (* {b} X_1)) 3)" for a in (1, -1) for b in (1, -1)]
    lower, upper = problem_builder.build_problem(bind_query_without_box(*sides)).box
    assert all(3 <= limit < 3.1 for limit in (*-lower, *upper))


@pytest.mark.parametrize(
    ("assertions", "message"),
    [
        (["(<= 0 X_0 1)", "(>= X_1 0)"], "input X_1 has no upper bound"),
        (["(<= 0 X_1 1)", "(or (<= 0 X_0 1) (<= X_0 -1))"], "input X_0 has no lower bound"),
        (["(<= 0 X_1 1)", "(<= 0 X_0 1e38)"], "input X_0 has no upper bound"),
        (["(>= (+ X_0 X_1) 1)", "(<= (+ X_0 X_1) 0)"], "contradict each other"),
        # The LP solver drops so small a coefficient, and would cut the set off at 0.
        (["(<= 0 X_1 1e15)", "(<= 0 X_0 (* 1e-12 X_1))"], "input X_0 has no upper bound that"),
    ],
)
def test_error_names_unbounded_input(assertions, message):
    with pytest.raises(InputError, match=message):
        problem_builder.build_problem(bind_query_without_box(*assertions))
