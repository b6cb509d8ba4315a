"""The formulas of backends/formulas.py as Triton functions, from the same source."""

from types import FunctionType
from typing import Any, TypeAlias

import triton
import triton.language as tl

from verifier.bounds.backends import formulas

# Values or pointers. Triton evaluates annotations, and does not accept a `type` statement.
Block: TypeAlias = tl.tensor  # noqa: UP040


@triton.jit
def if_greater(a: Block, b: Block, then: Block, otherwise: Block) -> Block:
    return tl.where(a > b, then, otherwise)


@triton.jit
def maximum(a: Block, b: Block) -> Block:
    return tl.where(a > b, a, b)


@triton.jit
def minimum(a: Block, b: Block) -> Block:
    return tl.where(b > a, a, b)


@triton.jit
def absolute(a: Block) -> Block:
    return tl.abs(a)


@triton.jit
def square_root(a: Block) -> Block:
    return tl.sqrt(a)


def _translate_formula(formula: Any) -> Any:
    """Bind the code of a Numba function to Triton's primitives, in place of the SIMD ones."""
    constants = {
        name: tl.constexpr(value)
        for name, value in vars(formulas).items()
        if isinstance(value, float)
    }
    primitives = if_greater, maximum, minimum, absolute, square_root
    namespace = constants | {primitive.__name__: primitive for primitive in primitives}
    namespace |= {"__name__": formulas.__name__, "tl": tl, "Lanes": tl.tensor}
    return triton.jit(FunctionType(formula.py_func.__code__, namespace))


relax_relu = _translate_formula(formulas.relax_relu)
compute_alpha_gradient = _translate_formula(formulas.compute_alpha_gradient)
compute_excess = _translate_formula(formulas.compute_excess)
compute_adam_step = _translate_formula(formulas.compute_adam_step)
move_alpha = _translate_formula(formulas.move_alpha)
move_beta = _translate_formula(formulas.move_beta)
compute_step_share = _translate_formula(formulas.compute_step_share)
score_split = _translate_formula(formulas.score_split)
