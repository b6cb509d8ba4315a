"""The reader of VNN-LIB 1.0 and 2.0."""

import operator
import re
from fractions import Fraction
from functools import reduce
from itertools import cycle, product
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import format_vnnlib

from verifier import InputError, load_property, parse_vnnlib
from verifier.spec.formula import Atom, is_satisfied, list_conjuncts

HEADER_1 = format_vnnlib([], 1) + "(declare-const X_0 Real)\n(declare-const X_1 Real)\n"
HEADER_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input X float32 [1, 2])
  (declare-output Y float32 []))
"""
NAMES_2 = {"X_0": "X[0,0]", "X_1": "X [0, 1]", "Y_0": "Y"}
OPERATORS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "==": operator.eq,
    "!=": operator.ne,
    "+": lambda *terms: sum(terms),
    "-": lambda first, *rest: first - sum(rest) if rest else -first,
    "*": lambda *terms: prod(terms),
    "/": operator.truediv,
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
    "not": operator.not_,
    "=>": lambda premise, conclusion: conclusion or not premise,
}


def generate_applications(heads, arguments, max_size=3):
    argument_lists = st.lists(arguments, min_size=1, max_size=max_size)
    return st.builds(lambda head, rest: (head, *rest), st.sampled_from(heads), argument_lists)


numbers = st.sampled_from(["0", "1", "-1.0", "+2.", ".5", "-25e-2", "1E0"])
terms = st.recursive(
    numbers | st.sampled_from(list(NAMES_2)),
    lambda inner: (
        generate_applications("+-", inner)
        | st.tuples(st.just("*"), numbers, inner)
        | st.tuples(st.just("*"), inner, numbers)
        | st.tuples(st.just("/"), inner, st.just("-2"))
    ),
    max_leaves=4,
)
conditions = st.recursive(
    st.tuples(st.sampled_from(list(OPERATORS)[:6]), terms, terms),
    lambda inner: (
        generate_applications(["and", "or"], inner)
        | st.tuples(st.just("not"), inner)
        | st.tuples(st.just("=>"), inner, inner)
    ),
    max_leaves=5,
)
separators = st.lists(st.sampled_from([" ", "\t", "\r\n", "\r", '; ("a[\n']), min_size=1).map(cycle)


def format_tree(tree, names, spaces):
    if isinstance(tree, str):
        return names.get(tree, tree)
    return f"({''.join(format_tree(part, names, spaces) + next(spaces) for part in tree)})"


def evaluate_tree(tree, values):
    if isinstance(tree, str):
        return Fraction(values.get(tree, tree))
    return OPERATORS[tree[0]](*(evaluate_tree(part, values) for part in tree[1:]))


@settings(max_examples=150)
@given(conditions, separators, st.sampled_from([(HEADER_1, {}), (HEADER_2, NAMES_2)]))
def test_parsed_condition_matches_reference_evaluation(tree, spaces, version):
    header, names = version
    unsafe = parse_vnnlib(header + format_tree(("assert", tree), names, spaces)).unsafe
    for point in product([-1.0, 0.0, 0.5, 1.0], repeat=3):
        assert is_satisfied(unsafe, point) == evaluate_tree(
            tree, dict(zip(NAMES_2, point, strict=True))
        )


@settings(max_examples=300)
@given(st.sampled_from([HEADER_1, HEADER_2]), st.data())
def test_corrupted_query_parses_or_raises_one_line_error(header, data):
    text = header + "(assert (or (<= 1 (* 2 (- 3))) (> 0.5 1e1)))"
    start = data.draw(st.integers(0, len(text)))
    stop = data.draw(st.integers(start, start + 12))
    try:
        parse_vnnlib(
            text[:start] + data.draw(st.text('()[],;" \n\0-.1eXé', max_size=4)) + text[stop:]
        )
    except InputError as error:
        assert re.fullmatch(r"query(:[1-9]\d*)?: .+", str(error))


def test_white_space_and_comments_are_ignored(tmp_path):
    clean = format_vnnlib([(0, 1)], 1, "(or (and (<= Y_0 1) (> Y_0 0)) (< Y_0 -1))")
    tight = re.sub(r"\s*([()])\s*", r"\1", clean)
    saved = "\ufeff; propriété\r\n\r\n" + clean.replace(" ", " ; note\r\n\t")
    path = tmp_path / "ma propriété.vnnlib"
    path.write_bytes(saved.encode())
    assert parse_vnnlib(tight).unsafe == load_property(path).unsafe == parse_vnnlib(clean).unsafe


def test_tiny_numbers_are_preserved():
    text = HEADER_1 + "(assert (> Y_0 5e-324)) (assert (<= (* 1e-300 X_1) 0))"
    expected = [Atom((~0,), (-1,), 5e-324, True), Atom((1,), (1e-300,), 0)]
    assert list_conjuncts(parse_vnnlib(text).unsafe) == expected


def test_deeply_nested_sum_is_parsed():
    chain = reduce(lambda rest, _: f"(+ X_0 {rest})", range(4999), "X_0")
    unsafe = parse_vnnlib(f"{HEADER_1}(assert (<= {chain} 0))").unsafe
    assert list_conjuncts(unsafe) == [Atom((0,), (5000,), 0)]


def test_hidden_tensor_accepts_any_name():
    hidden = '(declare-hidden H real [2] "/a (1); [0, 1] 5%20") (declare-output'
    (network,) = parse_vnnlib(HEADER_2.replace("(declare-output", hidden)).networks
    assert network.hidden[0].onnx_name == "/a (1); [0, 1] 5%20"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "query: declares no input"),
        ("<html>", "query:1: expected '('"),
        ("(declare-const X_1 Real)", "X_0 is not declared"),
        ("(declare-const X_0 Int)", "of type Real"),
        ("(vnnlib-version <3.0>)", "version <3.0> is not supported"),
        (HEADER_1 + "\n(assert (<= X_0 1)", "query:5: this '(' is never closed"),
        (HEADER_1 + "(assert (<= X_0 1)))", "query:4: expected '(' but found ')'"),
        (HEADER_1 + "(assert (and (<= X_0 1)\r\n(<= X_2 1)))", "query:5: 'X_2' is neither"),
        (HEADER_1 + "(assert (<= X_0 0,5))", "'0,5' is neither a number"),
        (HEADER_1 + "(assert (<= X_0 nan))", "'nan' is neither a number"),
        (HEADER_1 + "(assert (<= X_0 1e999))", "not a finite number"),
        (HEADER_1 + "(assert (<= (^ X_0 X_1) 1))", "an exponent must be an integer"),
        (HEADER_1 + "(assert (<= (/ X_0 0) 1))", "a divisor must be"),
        (HEADER_1 + "(assert (<= X_0 1) (<= X_1 1))", "exactly one condition"),
        (HEADER_1 + f"(assert {'(not ' * 300}(<= X_0 1){')' * 301}", "more than 200 deep"),
        (HEADER_1 + "(" * 30_000, "more than 20,000 deep"),
        (f"(declare-network f {'(' * 9000}{')' * 9001}", "malformed entry"),
        (HEADER_2 + "(assert (<= X[0,2] 1))", "query:4: 'X[0,2]' is not an element of X[1, 2]"),
        (HEADER_2 + "(assert (<= X[0,0 1] 1))", "is malformed"),
        (HEADER_2 + HEADER_2, "network 'f' is declared twice"),
        (HEADER_2 + HEADER_1, "cannot be mixed"),
        (HEADER_2.replace("X float32", "X int64"), "query:2: 'X' has type 'int64'"),
        (HEADER_2.replace("f (", "f (equal-to g) ("), "'g' is not an earlier network"),
    ],
    ids=lambda text: text[-30:],
)
def test_errors_report_line_and_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_vnnlib(text)


def test_other_encodings_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "query.vnnlib"
    path.write_text(HEADER_1, "utf-16")
    with pytest.raises(InputError, match=r"query\.vnnlib:1: is not UTF-8"):
        load_property(path)
    monkeypatch.setattr("verifier.files.MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        load_property(path)
