"""Conditions written as in Python, such as `x[0] + 2 * x[1] <= y[0]`. Parsed, never evaluated."""

import ast
from collections.abc import Callable
from functools import reduce
from itertools import pairwise

from verifier.errors import InputError
from verifier.spec import formula as f
from verifier.spec.nonlinear_terms import TermBuilder

MAX_CONDITION_LENGTH = 1_000_000
_COMPARISONS = {
    ast.LtE: "<=",
    ast.Lt: "<",
    ast.GtE: ">=",
    ast.Gt: ">",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


def parse_condition(text: str, input_count: int) -> f.Formula:
    """Parse `text`, where x[i] is element i of the flattened inputs, and y[k] of the outputs."""
    return parse_expression(text, _IndexedGrammar(input_count).convert_condition, "condition")


def parse_expression[Value](text: str, convert: Callable[[ast.expr], Value], role: str) -> Value:
    """Return `convert` of the syntax tree of `text`. An error quotes `role` and `text`."""
    try:
        if len(text) > MAX_CONDITION_LENGTH:
            raise InputError(f"it is longer than {MAX_CONDITION_LENGTH:,} characters")
        return convert(ast.parse(" ".join(text.split()), mode="eval").body)
    except (RecursionError, MemoryError) as error:
        raise InputError(f"{role} '{text[:60]}': it is nested too deeply") from error
    except (SyntaxError, ValueError, OverflowError) as error:
        raise InputError(f"{role} '{text[:60]}': {getattr(error, 'msg', error)}") from error


class Grammar:
    """Numbers, linear arithmetic, comparisons and logic. A subclass adds the variables."""

    expected = "a linear term"

    def convert_condition(self, node: ast.expr, depth: int = 0) -> f.Formula:
        if depth > f.MAX_NESTING:
            raise InputError("it is nested too deeply")
        match node:
            case ast.BoolOp(operator, values):
                parts = tuple(self.convert_condition(value, depth + 1) for value in values)
                return f.All(parts) if isinstance(operator, ast.And) else f.AnyOf(parts)
            case ast.UnaryOp(ast.Not(), operand):
                return f.negate_formula(self.convert_condition(operand, depth + 1))
            case ast.Compare(left, signs, rest) if all(type(s) in _COMPARISONS for s in signs):
                pairs = zip(signs, pairwise(map(self.convert_term, (left, *rest))), strict=True)
                return f.All(
                    tuple(f.build_comparison(_COMPARISONS[type(s)], *pair) for s, pair in pairs)
                )
        raise InputError(f"'{ast.unparse(node)[:60]}' is not a comparison")

    def convert_term(self, node: ast.expr) -> f.Linear:
        match node:
            case ast.Constant(int(value) | float(value)):
                return f.build_constant(value)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                term = self.convert_term(operand)
                return f.negate_term(term) if isinstance(sign, ast.USub) else term
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                apply = f.multiply_terms if isinstance(operator, ast.Mult) else f.divide_terms
                return apply(self.convert_term(left), self.convert_term(right))
            case ast.BinOp(_, ast.Add() | ast.Sub(), _):
                return self._parse_sum(node)
        raise InputError(f"'{ast.unparse(node)[:60]}' is not {self.expected}")

    def _parse_sum(self, node: ast.expr) -> f.Linear:
        """Parse a sum iteratively, because a long one would exceed the recursion limit."""
        terms = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            term = self.convert_term(node.right)
            terms.append(term if isinstance(node.op, ast.Add) else f.negate_term(term))
            node = node.left
        return f.add_terms([self.convert_term(node), *terms])


class _IndexedGrammar(Grammar):
    expected = "made of x[i], y[k], numbers, + - * / **, abs, min and max"

    def __init__(self, input_count: int) -> None:
        self._input_count = input_count
        self._terms = TermBuilder()

    def convert_condition(self, node: ast.expr, depth: int = 0) -> f.Formula:
        if not isinstance(node, ast.Compare):
            return super().convert_condition(node, depth)
        self._terms = TermBuilder()
        return self._terms.attach_operations(super().convert_condition(node, depth))

    def convert_term(self, node: ast.expr) -> f.Linear:
        match node:
            case ast.Subscript(ast.Name("x" | "X"), ast.Constant(int(index))):
                if index >= self._input_count:
                    raise InputError(f"x[{index}] is past the {self._input_count} inputs")
                return f.Linear({index: 1.0})
            case ast.Subscript(ast.Name("y" | "Y"), ast.Constant(int(index))):
                return f.Linear({~index: 1.0})
            case ast.BinOp(left, ast.Mult(), right):
                return self._terms.multiply(self.convert_term(left), self.convert_term(right))
            case ast.BinOp(left, ast.Pow(), right):
                return self._terms.raise_to_power(self.convert_term(left), self.convert_term(right))
            case ast.BinOp(_, ast.BitXor(), _):
                raise InputError("'^' is not an operator here; write a power as x[0] ** 2")
            case ast.Call(ast.Name("abs"), [argument], []):
                term = self.convert_term(argument)
                return self._terms.take_maximum(term, f.negate_term(term))
            case ast.Call(ast.Name("max" | "min" as function), [_, _, *_] as arguments, []):
                apply = self._terms.take_maximum if function == "max" else self._terms.take_minimum
                return reduce(apply, map(self.convert_term, arguments))
        return super().convert_term(node)
