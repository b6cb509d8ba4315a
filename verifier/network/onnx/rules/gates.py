"""Comparisons, logical operators and selections, which form the gates of an adaptive network."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from verifier.arrays import Floats, Ints
from verifier.network.builder import Builder
from verifier.network.nonlinear_operators import SIGMOID, get_operator
from verifier.network.onnx.rules.call import Call, Rule, UnsupportedTensor, Value
from verifier.numerics.rounding import SINGLE
from verifier.numerics.runtime_errors import SOFTMAX_ROUNDOFFS

_MIN_THRESHOLD = 1e-3  # on a probability; underflow is negligible compared with it
# C in `_add_probability_score`. A larger value is more accurate, but multiplies rounding errors.
_SATURATION = 64.0


def rewrite_gate_idiom(call: Call) -> Call:
    """Replace an If on a constant by its branch, `any` by a maximum, and `all` by a minimum.

    PyTorch exports `any` and `all` through integer tensors, which are not lowered.
    """
    operator = call.node.op_type
    first = call.inputs[0] if call.inputs else None
    if operator == "If" and isinstance(first, np.ndarray):
        return _replace_operator("Identity", call, [call.inputs[1 if first.item() else 2]])
    if operator == "Cast" and call.get_attribute("to") == onnx.TensorProto.BOOL:
        reduction = call.find_producer(0, "ReduceMax", "ReduceMin")
    elif (
        operator == "Greater" and isinstance(first, UnsupportedTensor) and _is_zero(call.inputs[-1])
    ):
        reduction = call.find_producer(0, "ReduceSum")
    else:
        return call
    cast = reduction and reduction.find_producer(0, "Cast")
    if not (reduction and cast and cast.is_decision(0)):
        return call
    if cast.get_attribute("to") not in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
        return call
    name = "ReduceMin" if reduction.node.op_type == "ReduceMin" else "ReduceMax"
    return _replace_operator(name, reduction, [cast.inputs[0], *reduction.inputs[1:]])


def _is_zero(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.shape == () and value.item() == 0


def _replace_operator(operator: str, call: Call, inputs: Sequence[Value]) -> Call:
    node = onnx.NodeProto()
    node.CopyFrom(call.node)
    node.op_type = operator
    return replace(call, node=node, inputs=inputs)


def _lower_comparison(call: Call, larger_index: int, is_strict: bool) -> Ints:
    """Lower a > b, where a is input `larger_index`. a >= b is lowered as not b > a."""
    builder = call.builder
    left_index = larger_index if is_strict else 1 - larger_index
    right_index = 1 - left_index
    left, right = (
        call.get_variables(index) if call.is_symbolic(index) else call.get_floats(index)
        for index in (left_index, right_index)
    )
    # Both values of a mask are exact, so its comparison with a constant needs no slack.
    if call.is_decision(left_index) and not call.is_symbolic(right_index):
        outcomes = (builder.get_truth_constants((value > right) == is_strict) for value in (1, 0))
        return builder.select(call.get_variables(left_index), *outcomes)
    if call.is_decision(right_index) and not call.is_symbolic(left_index):
        outcomes = (builder.get_truth_constants((left > value) == is_strict) for value in (1, 0))
        return builder.select(call.get_variables(right_index), *outcomes)
    operands = np.broadcast_arrays(left, right)
    key = tuple((array.dtype.kind, array.shape, array.tobytes()) for array in operands)
    if key not in builder.comparisons:
        builder.comparisons[key] = builder.add_steps(*_add_score(call, left_index))
    steps = builder.comparisons[key]
    return steps if is_strict else builder.negate_decisions(steps)


def _add_score(call: Call, larger_index: int) -> tuple[Ints, Floats | float]:
    """Add a score that is positive where input `larger_index` is larger. Also return its slack."""
    builder = call.builder
    if call.is_symbolic(0) and call.is_symbolic(1):
        if call.reads_placeholders(0) or call.reads_placeholders(1):
            raise ValueError("a Softmax's output may be compared only with a constant")
        terms = [call.get_variables(larger_index), call.get_variables(1 - larger_index)]
        return builder.combine(terms, [1, -1]), 0.0
    symbolic_index = 0 if call.is_symbolic(0) else 1
    sign = 1 if symbolic_index == larger_index else -1
    constant = call.get_constant(1 - symbolic_index)
    if constant.dtype.kind != "f":
        raise ValueError(f"only floating-point values may be compared, not {constant.dtype}")
    x, threshold = np.broadcast_arrays(call.get_variables(symbolic_index), constant.astype(float))
    if call.reads_placeholders(symbolic_index):
        pairs = zip(x.ravel().tolist(), threshold.ravel().tolist(), strict=True)
        results = [_add_probability_score(builder, *pair) for pair in pairs]
        scores, slack = (np.reshape(column, x.shape) for column in zip(*results, strict=True))
        return builder.combine([scores], [sign]), slack
    # sigmoid(z) > t is z > logit(t), which needs no envelope.
    runtime_error = get_operator(SIGMOID).runtime_error
    assert runtime_error
    error = float(runtime_error.bound_absolute_error(call.roundoff))
    logits = builder.find_argument(x, SIGMOID)
    if logits is None or (np.abs(threshold - 0.5) > 0.499 - error).any():
        return builder.combine([x], [sign], -sign * threshold), 0.0
    lower, upper = (np.log(t / (1 - t)) for t in (threshold - error, threshold + error))
    return builder.combine([logits], [sign], -sign * (lower + upper) / 2), (upper - lower) / 2


def _add_probability_score(builder: Builder, variable: int, threshold: float) -> tuple[Ints, float]:
    """Add a score on the logits for p > `threshold`. p is one class's probability, or the largest.

    That is T < 1, with T the sum of exp(u[j]) over the other classes, u[j] = z[j] - z - log(odds)
    and odds = 1 / threshold - 1. The score uses C sigmoid(u - log C) = e / (1 + e / C) instead of
    each e = exp(u). This is concave in e and below it, so the sum lies from T / (1 + T / C) to T.
    """
    placeholder = builder.output_placeholders.get(variable)
    if placeholder is None or (placeholder.position is None and not placeholder.is_largest):
        raise ValueError("a gate may read a Softmax's outputs, but not with labels or other values")
    threshold = math.exp(min(threshold, 0)) if placeholder.logarithmic else threshold
    if not _MIN_THRESHOLD <= threshold < 1:
        raise ValueError(
            f"a threshold on a probability must be from {_MIN_THRESHOLD} to below 1, "
            f"not {threshold}"
        )
    logits = np.array(placeholder.logits)
    shift = -math.log(_SATURATION * (1 / threshold - 1))
    if placeholder.position is None:  # the largest logit is among the terms, and its u is constant
        reference = builder.reduce_maximum(logits)
        reference_term = _SATURATION / (1 + math.exp(-shift))
    else:
        reference = logits[placeholder.position]
        reference_term = 0.0
        logits = np.delete(logits, placeholder.position)
    terms = builder.combine([logits, reference], [1, -1], shift, SIGMOID)
    roundoff = max(builder.max_roundoff, SINGLE)
    rounding_error = (SOFTMAX_ROUNDOFFS + len(logits)) * roundoff / (1 - threshold)
    half_band = 0.5 / (_SATURATION + 1)
    score = builder.add_weighted_sum(terms, -_SATURATION, reference_term + 1 - half_band)
    return score, half_band + 2 * rounding_error


def _get_operand(call: Call, index: int) -> Ints:
    if call.is_symbolic(index):
        return call.get_variables(index)
    values = call.get_constant(index)
    if values.dtype.kind not in "bf":
        raise ValueError(
            f"a gate may select only floating-point or Boolean values, not {values.dtype}"
        )
    is_boolean = np.isin(values, (0, 1)).all()
    return call.builder.get_truth_constants(values) if is_boolean else call.get_variables(index)


def _get_condition(call: Call) -> Ints:
    if not call.is_decision(0):
        raise ValueError("its condition must come from comparisons alone")
    return call.get_variables(0)


def _lower_where(call: Call) -> Ints:
    then = _get_operand(call, 1)
    otherwise = _get_operand(call, 2)
    if not call.is_symbolic(0):
        return np.where(call.get_constant(0), then, otherwise)
    condition = _get_condition(call)
    if call.node.op_type == "If":
        if then.shape != otherwise.shape:
            raise ValueError(f"its branches have the shapes {then.shape} and {otherwise.shape}")
        condition = condition.reshape(())
    if call.reads_placeholders(1) or call.reads_placeholders(2):
        return _select_placeholders(call.builder, *np.broadcast_arrays(condition, then, otherwise))
    return call.builder.select(condition, then, otherwise)


def _select_placeholders(builder: Builder, condition: Ints, then: Ints, otherwise: Ints) -> Ints:
    """Lower a selection between two Softmaxes or ArgMaxes as that operator on selected logits."""
    logits: dict[object, tuple[int, ...]] = {}
    placeholders = []
    for decision, *pair in np.stack([condition, then, otherwise], -1).reshape(-1, 3).tolist():
        a, b = map(builder.output_placeholders.get, pair)
        if not (a and b and len(a.logits) == len(b.logits) and replace(b, logits=a.logits) == a):
            raise ValueError(
                "both sides of a gate must end in matching Softmax or ArgMax nodes, or neither"
            )
        if (key := (decision, a.logits, b.logits)) not in logits:
            logits[key] = tuple(builder.select(*map(np.array, key)).tolist())
        placeholders.append(replace(a, logits=logits[key]))
    return builder.add_placeholders(placeholders).reshape(then.shape)


def _lower_logical_operator(call: Call, sign: int) -> Ints:
    return call.builder.maximum(_get_operand(call, 0), _get_operand(call, 1), sign)


RULES: dict[str, Rule] = {
    "Greater": partial(_lower_comparison, larger_index=0, is_strict=True),
    "GreaterOrEqual": partial(_lower_comparison, larger_index=0, is_strict=False),
    "Less": partial(_lower_comparison, larger_index=1, is_strict=True),
    "LessOrEqual": partial(_lower_comparison, larger_index=1, is_strict=False),
    "Not": lambda call: call.builder.negate_decisions(_get_condition(call)),
    "And": partial(_lower_logical_operator, sign=-1),
    "Or": partial(_lower_logical_operator, sign=1),
    "Where": _lower_where,
    "If": _lower_where,
}
