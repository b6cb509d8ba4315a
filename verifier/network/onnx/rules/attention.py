"""The Attention and RotaryEmbedding operators."""

import math

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.network.nonlinear_operators import TANH
from verifier.network.onnx.rules.call import Call, Rule, SymbolicTensor, Value
from verifier.network.onnx.rules.products import add_bilinear_product
from verifier.network.onnx.rules.softmax import add_mask, add_rounded_softmax, check_offsets

_ATTENTION_ATTRIBUTES = {
    *("is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode"),
    *("scale", "softcap", "softmax_precision"),
}


def _split_heads(x: Ints, head_count: int) -> Ints:
    """Return batch x head x position x feature, also from batch x position x features."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)


def _merge_heads(x: Ints, rank: int) -> Ints:
    return x if rank == 4 else x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def _read_keys_or_values(call: Call, index: int, past_index: int) -> Ints:
    current = _split_heads(call.read_operand(index), call.get_attribute("kv_num_heads"))
    if not call.has_input(past_index):
        return current
    return np.concatenate([call.read_operand(past_index), current], axis=2)


def _build_mask(call: Call, query_count: int, key_count: int, past_count: int) -> Floats:
    """Return the constant offsets of the scores."""
    offsets = np.zeros((query_count, key_count))
    if call.has_input(3) and not (
        call.is_symbolic(3) and call.get_input_type(3) == call.output_type
    ):
        mask = call.get_constant(3)
        mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        if mask.shape[-1] != key_count:
            raise ValueError(f"attn_mask must cover all {key_count} keys, not {mask.shape[-1]}")
        offsets = offsets + mask
    if call.get_attribute("is_causal"):
        if query_count == 1 and past_count and key_count > past_count + 1:
            raise ValueError("onnxruntime ignores is_causal for one query and several new keys")
        offsets = np.where(np.tri(query_count, key_count, past_count, bool), offsets, -np.inf)
    return offsets


def _lower_attention(call: Call) -> list[Value]:
    builder = call.builder
    unknown = {attribute.name for attribute in call.node.attribute} - _ATTENTION_ATTRIBUTES
    if unknown or call.has_input(6):
        raise ValueError(f"{min(unknown, default='nonpad_kv_seqlen')} is not supported")
    packed_queries = call.read_operand(0)
    queries = _split_heads(packed_queries, call.get_attribute("q_num_heads"))
    keys = _read_keys_or_values(call, 1, 4)
    values = _read_keys_or_values(call, 2, 5)
    group_size = queries.shape[1] // keys.shape[1]
    head_size = queries.shape[3]
    shape = (*queries.shape[:3], keys.shape[2])
    scale = call.get_attribute("scale") or 1 / math.sqrt(head_size)
    transposed_keys = keys.repeat(group_size, axis=1).swapaxes(2, 3)
    scores = add_bilinear_product(call, queries, transposed_keys, scale, 0, shape)
    if (cap := call.get_attribute("softcap", 0.0)) > 0:
        bounded = builder.combine([builder.combine([scores], [1 / cap])], [1], kind=TANH)
        scores = builder.combine([bounded], [cap])
    past_count = call.get_variables(4).shape[2] if call.has_input(4) else 0
    offsets = np.broadcast_to(_build_mask(call, shape[2], shape[3], past_count), shape)
    if call.has_input(3) and call.is_symbolic(3):
        scores = builder.combine([scores, call.get_variables(3)], [1, 1])
    check_offsets(offsets, call.roundoff)
    scores = add_mask(call, scores, offsets, offsets)
    probabilities = add_rounded_softmax(builder, scores, call.roundoff, offsets)
    result_shape = (*shape[:3], values.shape[3])
    shared_values = values.repeat(group_size, axis=1)
    result = add_bilinear_product(call, probabilities, shared_values, 1, 0, result_shape)
    return list(map(SymbolicTensor, (_merge_heads(result, packed_queries.ndim), keys, values)))


def _lower_rotary_embedding(call: Call) -> Ints:
    """Rotate each pair (a, b) to (a cos - b sin, a sin + b cos)."""
    packed = call.get_variables(0)
    x = _split_heads(packed, call.get_attribute("num_heads"))
    width = call.get_attribute("rotary_embedding_dim") or x.shape[3]
    positions = call.get_constant(3) if call.has_input(3) else slice(None)
    cos, sin = (call.get_floats(index)[positions][:, None, :, : width // 2] for index in (1, 2))
    if call.get_attribute("interleaved"):
        first, second = slice(0, width, 2), slice(1, width, 2)
    else:
        first, second = slice(width // 2), slice(width // 2, width)
    weights = [np.stack([cos, sin]), np.stack([-sin, cos])]
    result = x.copy()
    result[..., first], result[..., second] = call.builder.combine(
        [x[..., first], x[..., second]], weights
    )
    return _merge_heads(result, packed.ndim)


RULES: dict[str, Rule] = {"Attention": _lower_attention, "RotaryEmbedding": _lower_rotary_embedding}
