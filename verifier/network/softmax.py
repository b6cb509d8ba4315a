"""Softmax, LogSoftmax and LogSumExp over the last axis, as exact rows.

Every form reads only differences of logits, so its bounds are invariant to a shift of them. A short
axis has the pairwise form p[i] = 1 / S[i], with S[i] the sum of exp(z[j] - z[i]), which has the
tightest bounds (Wei et al., Convex Bounds on the Softmax Function, 2023). A long axis has the form
p[i] = exp(z[i] - logsumexp(z)), whose size is linear. Neither has a product.

`offsets` are the additive masks that the logits already include. Below DROPPED_OFFSET a term is
left out. Other offsets only select the form.
"""

from typing import Any

import numpy as np

from verifier.arrays import Ints, Mask
from verifier.network.builder import ABSENT, Builder
from verifier.network.nonlinear_operators import EXP, LOG, RECIPROCAL, RELU, SIGMOID
from verifier.numerics.rounding import MAX_MAGNITUDE

MAX_PAIRWISE_LENGTH = 20
# No proof has a logit beyond MAX_MAGNITUDE, so such a term is below exp(-1e100) of the others.
DROPPED_OFFSET = -4 * MAX_MAGNITUDE
SUPPRESSED_OFFSET = -50.0  # relative to the largest offset; S[i] of such a term may overflow


def add_softmax(builder: Builder, logits: Ints, offsets: Any = 0.0) -> Ints:
    """Add the exact probabilities. Their bounds lie in [0, 1], up to the rounding allowance."""
    is_kept, is_active = _classify_terms(logits, offsets)
    result = np.empty(logits.shape, np.int64)
    with builder.use_exact_rows():
        if logits.shape[-1] == 2 and is_active.all():
            first = builder.combine([logits[..., 0], logits[..., 1]], [1, -1], kind=SIGMOID)
            return np.stack([first, builder.combine([first], [-1], 1)], -1)
        if logits.shape[-1] > MAX_PAIRWISE_LENGTH:
            surprisals = _add_surprisals(builder, logits, is_kept, is_active)
            result[is_kept] = builder.combine([surprisals], [-1], kind=EXP)
        else:
            terms = _add_pairwise_terms(builder, logits, is_kept, is_active)
            result[is_active] = builder.add_weighted_sum(terms[is_active], 1, 1, RECIPROCAL)
            is_suppressed = is_kept & ~is_active
            result[is_suppressed] = _add_suppressed(builder, logits, terms, is_active, is_kept)
        result[~is_kept] = builder.add_constants(np.zeros(int(not is_kept.all())))
    return result


def add_log_softmax(builder: Builder, logits: Ints, offsets: Any = 0.0) -> Ints:
    """Add the exact logarithms of the probabilities."""
    is_kept, is_active = _classify_terms(logits, offsets)
    if not is_kept.all():
        raise ValueError("a mask of -inf makes some of its outputs infinite")
    with builder.use_exact_rows():
        if logits.shape[-1] > MAX_PAIRWISE_LENGTH or not is_active.all():
            surprisals = _add_surprisals(builder, logits, is_kept, is_active).reshape(logits.shape)
        else:
            terms = _add_pairwise_terms(builder, logits, is_kept, is_active)
            surprisals = builder.add_weighted_sum(terms, 1, 1, LOG)
        return builder.combine([surprisals], [-1])


def add_log_sum_exp(builder: Builder, logits: Ints) -> Ints:
    """Add the exact log(sum(exp(z))), without the last axis."""
    is_kept = np.ones(logits.shape, bool)
    with builder.use_exact_rows():
        return builder.combine(_add_normaliser(builder, logits, is_kept, is_kept), [1, 1])


def restore_unit_sum(builder: Builder, probabilities: Ints) -> Ints:
    """Return equal variables whose linear bounds sum to 1: p + (1 - sum(p)) / n."""
    length = probabilities.shape[-1]
    with builder.use_exact_rows():
        deficit = builder.add_weighted_sum(probabilities, -1, 1)
        return builder.combine([probabilities, deficit[..., None]], [1, 1 / length])


def _classify_terms(logits: Ints, offsets: Any) -> tuple[Mask, Mask]:
    """Mark the terms that are not dropped, and those of them that are not suppressed either."""
    offsets = np.broadcast_to(offsets, logits.shape)
    largest = offsets.max(axis=-1, keepdims=True)
    if not (np.abs(largest) < MAX_MAGNITUDE).all():
        raise ValueError("its mask excludes every term of a distribution, or holds NaN or +inf")
    return offsets > DROPPED_OFFSET, offsets - largest > SUPPRESSED_OFFSET


def _add_pairwise_terms(builder: Builder, logits: Ints, is_kept: Mask, is_active: Mask) -> Ints:
    """Add exp(z[j] - z[i]) at [..., i, j], for active i and kept j != i. The rest is ABSENT."""
    length = logits.shape[-1]
    builder.reserve(int(is_active.sum()) * (length - 1), 0)
    is_term = is_active[..., :, None] & is_kept[..., None, :] & ~np.eye(length, dtype=bool)
    others, references = np.broadcast_arrays(logits[..., None, :], logits[..., :, None])
    terms = np.full(is_term.shape, ABSENT, np.int64)
    terms[is_term] = builder.combine([others[is_term], references[is_term]], [1, -1], kind=EXP)
    return terms


def _add_suppressed(
    builder: Builder, logits: Ints, terms: Ints, is_active: Mask, is_kept: Mask
) -> Ints:
    """Add p[j] = exp(z[j] - z[r] - log S[r]) for each suppressed j, with r an active term."""
    is_suppressed = is_kept & ~is_active
    has_suppressed = is_suppressed.any(axis=-1)
    is_reference = is_active & (is_active.cumsum(axis=-1) == 1) & has_suppressed[..., None]
    logarithms = builder.add_weighted_sum(terms[is_reference], 1, 1, LOG)
    counts = is_suppressed.sum(axis=-1)[has_suppressed]
    operands = logits[is_suppressed], logits[is_reference].repeat(counts), logarithms.repeat(counts)
    return builder.combine(operands, [1, -1, -1], kind=EXP)


def _add_normaliser(
    builder: Builder, logits: Ints, is_kept: Mask, is_active: Mask
) -> tuple[Ints, Ints]:
    """Add the mean c of the active logits, and log(sum(exp(z - c))).

    By Jensen's inequality the sum is at least 1, which a ReLU keeps in its bounds.
    """
    weights = is_active / is_active.sum(axis=-1, keepdims=True)
    mean = builder.add_weighted_sum(np.where(is_active, logits, ABSENT), weights)
    means = np.broadcast_to(mean[..., None], logits.shape)
    terms = np.full(logits.shape, ABSENT, np.int64)
    terms[is_kept] = builder.combine([logits[is_kept], means[is_kept]], [1, -1], kind=EXP)
    excess = builder.add_weighted_sum(terms, 1, -1, RELU)
    return mean, builder.combine([excess], [1], 1, LOG)


def _add_surprisals(builder: Builder, logits: Ints, is_kept: Mask, is_active: Mask) -> Ints:
    """Add -log p = logsumexp(z) - z for each kept term, flattened. A ReLU keeps it at least 0."""
    mean, logarithm = _add_normaliser(builder, logits, is_kept, is_active)
    operands = np.broadcast_arrays(mean[..., None], logarithm[..., None], logits)
    return builder.combine([operand[is_kept] for operand in operands], [1, 1, -1], kind=RELU)
