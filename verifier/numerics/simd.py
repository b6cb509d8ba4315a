"""A 64-byte SIMD value for Numba, so that a kernel advances 16 problems (8 in float64) at once.

Numba's vectoriser cannot keep a sum in registers across a sparse row, but this type can.
Lanes support + - * / among themselves and with a scalar on the right, in strict IEEE arithmetic.
Each row of a C-contiguous array with 64-byte rows is one value.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from verifier.arrays import Array

type Lanes = Any
FLOAT32_LANES, FLOAT64_LANES = 16, 8
HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))


def _allocate_zero_lanes(count: int, dtype: Any) -> Array:
    """Return `count` rows aligned to cache lines. The default alignment would split every load."""
    memory = np.zeros(64 * (count + 1), np.uint8)
    start = 64 - np.int64(memory.ctypes.data) % 64
    values: Array = memory[start : start + 64 * count].view(dtype)
    return values.reshape(count, 64 // values.itemsize)


allocate_lanes: Callable[[int, Any], Array] = register_jitable(_allocate_zero_lanes)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, 512 // lanes.dtype.bitwidth))


register_model(_LanesType)(_LanesModel)


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    vector = context.get_value_type(_LanesType(signature.args[0].dtype))
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [row])


def _define_load(_: Any, array: Any, row: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, arguments), align=4)

    return _LanesType(array.dtype)(array, row), generate_code


def _define_store(_: Any, array: Any, row: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _broadcast_scalar(context, builder, arguments[2], value, _LanesType(array.dtype))
        builder.store(vector, _get_row_pointer(context, builder, signature, arguments), align=4)

    return types.none(array, row, value), generate_code


def _define_any_nonzero(_: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        bits = ir.IntType(vector.count)
        mask = builder.fcmp_unordered("!=", arguments[0], vector(None))
        return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))

    return types.boolean(lanes), generate_code


def _broadcast_scalar(
    context: Any, builder: Any, value: Any, value_type: Any, lanes: _LanesType
) -> Any:
    if isinstance(value_type, _LanesType):
        return value
    vector = context.get_value_type(lanes)
    index = ir.IntType(32)
    scalar = context.cast(builder, value, value_type, lanes.dtype)
    single = builder.insert_element(vector(ir.Undefined), scalar, index(0))
    return builder.shuffle_vector(single, single, ir.VectorType(index, vector.count)(None))


def _define_operation(emit: Callable[..., Any]) -> Any:
    """Return an intrinsic on lanes and scalars, whose instructions `emit` adds to a builder."""

    def infer_signature(_: Any, *operand_types: Any) -> Any:
        lanes = next(type_ for type_ in operand_types if isinstance(type_, _LanesType))

        def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            operands = []
            for index, operand_type in enumerate(operand_types):
                value = builder.extract_value(arguments[0], index)
                operands.append(_broadcast_scalar(context, builder, value, operand_type, lanes))
            return emit(builder, *operands)

        return lanes(types.StarArgTuple.from_types(operand_types)), generate_code

    return intrinsic(infer_signature)


def _create_llvm_emitter(name: str) -> Callable[..., Any]:
    def emit_call(builder: Any, *operands: Any) -> Any:
        vector = operands[0].type
        signature = ir.FunctionType(vector, [vector] * len(operands))
        full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
        declared = builder.module.globals.get(full_name)
        return builder.call(declared or ir.Function(builder.module, signature, full_name), operands)

    return emit_call


def _emit_select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


def _overload_operator(symbol: Any, instruction: str) -> None:
    operation = _define_operation(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(
        lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, _LanesType) else None
    )


load: Callable[[Any, Any], Lanes] = intrinsic(_define_load)
store: Callable[[Any, Any, Any], None] = intrinsic(_define_store)
any_nonzero: Callable[[Lanes], bool] = intrinsic(_define_any_nonzero)
multiply_add = _define_operation(_create_llvm_emitter("fmuladd"))  # a * b + c
absolute = _define_operation(_create_llvm_emitter("fabs"))
square_root = _define_operation(_create_llvm_emitter("sqrt"))
if_greater = _define_operation(_emit_select)  # (a, b, then, otherwise)
maximum = _define_operation(lambda builder, a, b: _emit_select(builder, a, b, a, b))
minimum = _define_operation(lambda builder, a, b: _emit_select(builder, b, a, a, b))
fill = _define_operation(lambda builder, like, value: value)  # (lanes that give the type, a scalar)

for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _overload_operator(getattr(operator, _name), _instruction)
    _overload_operator(getattr(operator, f"i{_name}"), _instruction)
