"""Products, powers and extrema in properties: parsing, exact replay, lowering and verdicts."""

from fractions import Fraction

import numpy as np
import pytest
from support.models import build_dense_model, draw_layers, format_vnnlib

import verifier
from verifier import InputError, Settings, box_property, load_model, parse_vnnlib, verify
from verifier.network.nonlinear_operators import PRODUCT, SQUARE
from verifier.spec.formula import compute_margin, is_satisfied, negate_formula
from verifier.spec.parsers.expressions import parse_condition
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query
from verifier.spec.vacuity import is_vacuous

BOX = [-1, -1], [1, 1]
IDENTITY = load_model(build_dense_model([(np.eye(2), [0, 0])]))
TERMS = [
    "x[0] * y[1]",
    "(x[0] - y[1]) ** 2 - 3 * y[0] ** 3",
    "(0.3 * x[0] - x[1] / 0.7 + 0.1) * (x[1] / 3 - 1) * y[0]",
    "(x[0] - x[1]) * (x[1] - x[0]) + y[0] ** 1 + y[1] ** 0",
    "abs(x[0] / 3 - y[1]) - abs(y[1] - x[0] / 3) ** 5",
    "max(x[0] * x[1], -y[0], 0.1) * min(y[1], 0.3 - x[0])",
    "(x[0] - x[0] + 2) * (y[0] * y[1] - y[1] * y[0] + x[1])",
]


def build_unsafe_problem(ensure):
    return build_problem(bind_query(box_property(*BOX, ensure=ensure), IDENTITY))


@pytest.mark.parametrize("term", TERMS)
def test_rows_and_replay_compute_the_term(term):
    problem = build_unsafe_problem(f"{term} > 0.25")
    matrix, constants = problem.rows
    for point in np.random.default_rng(0).uniform(-1, 1, (5, 2)):
        expected = eval(term, {"x": point, "y": point}) - 0.25
        values = problem.network.evaluate(point[None])[:, 0]
        assert matrix @ values + constants == pytest.approx([expected], abs=1e-12)
        margin = compute_margin(parse_condition(f"{term} <= 0.25", 2), np.r_[point, point[::-1]])
        assert margin == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    "term", ["(y[0] - x[1]) ** 2", "(y[0] - x[1]) * (x[1] - y[0]) / 3", "2 * y[0] * y[0]"]
)
def test_square_of_a_sum_is_one_square(term):
    kinds = build_unsafe_problem(f"{term} > x[0]").network.kind
    assert ((kinds == SQUARE).sum(), (kinds == PRODUCT).sum()) == (1, 0)


def test_operand_with_inexact_coefficients_gets_exact_rows():
    problem = build_unsafe_problem("abs(x[0] / 3 + 0.1 * 0.7 * x[1] - 0.2 / 0.9) < 0.5")
    network = problem.network
    values = [Fraction(1, 2), Fraction(-1, 4)]
    for row in range(2, network.size):
        weights = network.weights[[row]].toarray()[0]
        z = sum(Fraction(w) * v for w, v in zip(weights, values, strict=False))
        z += Fraction(network.bias[row])
        values.append(max(z, 0) if network.kind[row] else z)
    ((columns, coefficients, constant, _),) = problem.atoms
    actual = sum(Fraction(c) * values[v] for v, c in zip(columns, coefficients, strict=True))
    expected = values[0] / 3 + Fraction(0.1) * Fraction(0.7) * values[1]
    expected -= Fraction(0.2) / Fraction(0.9)
    assert actual + Fraction(constant) == Fraction(0.5) - abs(expected)


def test_replay_is_exact():
    # In float64, (1 + 2^-30)^2 rounds to 1 + 2^-29, and 1e-200 squared is 0.
    condition = parse_condition(f"x[0] * x[0] <= {1 + 2**-29!r}", 1)
    assert not is_satisfied(condition, [1 + 2**-30])
    assert is_satisfied(negate_formula(condition), [1 + 2**-30])
    assert is_satisfied(parse_condition("x[0] ** 2 > 0", 1), [1e-200])


def test_replay_of_non_finite_outputs():
    condition = parse_condition("y[0] ** 2 >= 1", 1)
    assert is_satisfied(condition, [0, -np.inf])
    assert not is_satisfied(condition, [0, np.nan])
    assert not is_satisfied(negate_formula(condition), [0, np.nan])


@pytest.mark.parametrize("square", ["(* (- Y_0 Y_1) (- Y_0 Y_1))", "(^ (- Y_0 Y_1) 2)"])
@pytest.mark.parametrize(("limit", "expected"), [(3.9, "sat"), (4.1, "unsat")])
def test_vnnlib_verdict_has_a_certificate(square, limit, expected, tmp_path):
    query = parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 2, f"(>= {square} {limit})"))
    assert verify(IDENTITY, query, 60, certificate=tmp_path / "proof").verdict == expected
    assert verifier.check(tmp_path / "proof", IDENTITY, query).verdict == expected


def test_typed_constants_are_rounded_but_products_are_not():
    header = "(declare-network f (declare-input X float16 [1]) (declare-output Y float16 [1]))"
    unsafe = parse_vnnlib(f"{header} (assert (== (* X[0] (pow Y[0] 2)) (* 0.1 0.1 0.1)))").unsafe
    assert is_satisfied(unsafe, [float(np.float16(0.1))] * 2)
    assert not is_satisfied(unsafe, [0.1, 0.1])


@pytest.mark.parametrize(("rate", "expected"), [(0.7, "unsat"), (0.6, "sat")])
def test_lyapunov_decrease(rate, expected):
    model = build_dense_model([([[0.8, 0], [0, 0.5]], [0, 0])])  # V shrinks by 0.64 at worst
    decrease = box_property(
        *BOX,
        assume="x[0] ** 2 + x[1] ** 2 >= 0.1",
        ensure=f"y[0] ** 2 + y[1] ** 2 < {rate} * (x[0] ** 2 + x[1] ** 2)",
    )
    assert verify(model, decrease, 60).verdict == expected


@pytest.mark.parametrize(
    ("ensure", "expected"),
    [("(y[0] - y[1]) ** 2 >= 0", "unsat"), ("(y[0] - y[1]) ** 2 > 0", "sat")],
)
def test_sign_of_a_square_is_decided_exactly(ensure, expected):
    assert verify(IDENTITY, box_property(*BOX, ensure=ensure), 60).verdict == expected


def test_parts_cover_a_nonlinear_query():
    query = box_property(*BOX, ensure="(y[0] + 1) * (y[1] + 1) < 3.9")
    verdicts = [verify(IDENTITY, query, 60, Settings(part=(k, 4))).verdict for k in range(4)]
    assert sorted(verdicts) == ["sat", "unsat", "unsat", "unsat"]


def test_export_bounds_the_error_of_the_margin(tmp_path):
    model = build_dense_model(draw_layers(0, (2, 3, 2)))
    query = box_property(*BOX, ensure="y[0] * y[1] < 1")
    assert 0 < verifier.export(model, query, tmp_path / "query.lp")["margin"] <= 0.01


@pytest.mark.parametrize(
    ("assume", "expected"),
    [
        ("x[0] ** 2 + x[1] ** 2 >= 2.1", True),
        ("x[0] ** 2 + x[1] ** 2 >= 2", False),
        ("(x[0] - 2) ** 2 + (x[1] - 2) ** 2 <= 1.9", True),
        ("(x[0] - 2) ** 2 + (x[1] - 2) ** 2 <= 2.1", False),
        ("x[0] ** 2 + x[1] ** 2 <= 1 and x[0] + x[1] >= 1.5", True),
        ("x[0] ** 2 + x[1] ** 2 <= 1 and x[0] + x[1] >= 1.4", False),
        ("x[0] * x[1] <= 0.1 and x[0] * x[1] >= 0.2", True),
        ("abs(x[0]) + abs(x[1]) <= 0.5 and x[0] - x[1] >= 0.6", True),
        ("x[0] * x[1] > 1.1 or x[0] ** 3 < -0.9", False),
    ],
)
def test_vacuity(assume, expected):
    assert is_vacuous(box_property(*BOX, assume=assume, ensure="y[0] < 5").unsafe) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("x[0] ** 0.5 < 1", "an exponent must be an integer from 0 to 64, not 0.5"),
        ("x[0] ** -1 < 1", "not -1"),
        ("x[0] ** 1e300 < 1", r"not 1e\+300"),
        ("2 ** x[0] < 1", "not a variable"),
        ("(x[0] ** 64) ** 64 < 1", "the limit is 64"),
        ("x[0] ^ 2 < 1", r"write a power as x\[0\] \*\* 2"),
        pytest.param(
            f"({' + '.join(f'x[0] / {k}.1' for k in range(40))} + x[1]) ** 2 < 1",
            "cannot be represented exactly",
            id="many divisors",
        ),
        ("y[2] ** 2 < 1", "output 2 is past the model's 2 outputs"),
    ],
)
def test_bad_term_is_rejected(condition, message):
    with pytest.raises(InputError, match=message):
        build_unsafe_problem(condition)
