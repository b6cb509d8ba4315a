"""VNN-LIB 1.0 and 2.0. They differ only in how variables are declared and named."""

import math
import re
from functools import reduce
from itertools import pairwise

import numpy as np

from verifier.errors import InputError
from verifier.spec import formula as f
from verifier.spec.nonlinear_terms import TermBuilder
from verifier.spec.parsers.declarations import SymbolTable
from verifier.spec.parsers.sexpr import Expression, TokenError, find_line_number, parse_commands
from verifier.spec.property import Property

_COMPARISONS = ("<=", ">=", "<", ">", "=", "==", "!=")
_SIGNS = {"<=": (1.0,), "<": (1.0,), ">=": (-1.0,), ">": (-1.0,)}
_POWERS = ("^", "pow")
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
_NUMBER = re.compile(r"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d++)?")


def parse_vnnlib(text: str, source: str = "query") -> Property:
    symbols = SymbolTable()
    assertions = []
    for position, command in parse_commands(text, source):
        try:
            if len(command) == 2 and command[0] == "assert":
                assertions.append(_parse_condition(command[1], symbols, 0))
            elif not command or command[0] not in _IGNORED:
                symbols.declare(command)
        except InputError as error:
            line = find_line_number(text, position, getattr(error, "token", None))
            raise InputError(f"{source}:{line}: {error}") from error
    try:
        return Property(f.All(tuple(assertions)), symbols.get_networks(), source)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _get_operator(expression: Expression, depth: int) -> str:
    if depth > f.MAX_NESTING:
        raise InputError(f"nested more than {f.MAX_NESTING} deep")
    if isinstance(expression, str):
        raise TokenError(f"expected a comparison but found '{expression[:60]}'", expression)
    if not expression or not isinstance(expression[0], str):
        raise InputError("a '(' must be followed by an operator")
    return expression[0]


def _parse_condition(expression: Expression, symbols: SymbolTable, depth: int) -> f.Formula:
    operator = _get_operator(expression, depth)
    arguments = expression[1:]
    if (
        len(arguments) == 2
        and operator in _SIGNS
        and (limit := _parse_variable_limit(operator, arguments, symbols))
    ):
        return limit
    if operator in _COMPARISONS and len(arguments) >= 2:
        constant_type = symbols.get_constant_type(arguments)
        builder = TermBuilder()
        terms = [
            _parse_term(term, symbols, builder, depth + 1, constant_type) for term in arguments
        ]
        if len(terms) == 2:
            return builder.attach_operations(f.build_comparison(operator, *terms))
        comparisons = (f.build_comparison(operator, *pair) for pair in pairwise(terms))
        return builder.attach_operations(f.All(tuple(comparisons)))
    if (operator in ("and", "or") and arguments) or (operator, len(arguments)) in (
        ("not", 1),
        ("=>", 2),
    ):
        parts = tuple([_parse_condition(argument, symbols, depth + 1) for argument in arguments])
        if operator in ("not", "=>"):
            return f.AnyOf((f.negate_formula(parts[0]), *parts[1:]))
        return f.All(parts) if operator == "and" else f.AnyOf(parts)
    raise TokenError(f"'{operator}' with {len(arguments)} argument(s) is not a condition", operator)


def _parse_variable_limit(
    operator: str, arguments: list[Expression], symbols: SymbolTable
) -> f.Atom | None:
    """Fast path for comparing a variable with a number. Return None for any other form."""
    name, text = arguments
    if not (isinstance(name, str) and name[0].isalpha() and isinstance(text, str)):
        return None
    if not (_NUMBER.fullmatch(text) and math.isfinite(value := float(text))):
        return None
    signs = _SIGNS[operator]
    value = _round_constant(value, symbols.get_constant_type(name))
    return f.Atom((symbols.get_column(name),), signs, -signs[0] * value, operator in ("<", ">"))


def _round_constant(value: float, constant_type: str) -> float:
    """In VNN-LIB 2.0 a constant has its variable's type. One that would overflow is kept."""
    if constant_type == "float64" or abs(value) > float(np.finfo(constant_type).max):
        return value
    return float(np.dtype(constant_type).type(value))


def _parse_term(
    expression: Expression,
    symbols: SymbolTable,
    builder: TermBuilder,
    depth: int,
    constant_type: str,
) -> f.Linear:
    if isinstance(expression, str):
        if _NUMBER.fullmatch(expression):
            return f.build_constant(
                _round_constant(float(f.build_constant(expression).constant), constant_type)
            )
        return f.Linear({symbols.get_column(expression): 1.0})
    operator = _get_operator(expression, depth)
    if operator in _POWERS and len(expression) == 3:
        base = _parse_term(expression[1], symbols, builder, depth + 1, constant_type)
        exponent = _parse_term(expression[2], symbols, builder, depth + 1, "float64")
        return builder.raise_to_power(base, exponent)
    terms = [
        _parse_term(term, symbols, builder, depth + 1, constant_type) for term in expression[1:]
    ]
    min_term_count = 2 if operator == "/" else 1
    if len(terms) < min_term_count or operator not in ("+", "-", "*", "/"):
        raise TokenError(
            f"'{operator}' with {len(terms)} argument(s) is not a polynomial term", operator
        )
    if operator == "+":
        return f.add_terms(terms)
    if operator == "-":
        return (
            f.add_terms([terms[0], *map(f.negate_term, terms[1:])])
            if terms[1:]
            else f.negate_term(*terms)
        )
    return reduce(builder.multiply if operator == "*" else f.divide_terms, terms)
