"""Rewrites conditions on class probabilities and labels as conditions on the logits.

The original condition, as the runtime computes it, implies the rewritten one, so a proof about
the logits covers the model. Counterexamples are replayed against the original.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import product

from verifier.errors import InputError
from verifier.network.graph import Network, OutputPlaceholder
from verifier.numerics.property_errors import (
    FLOAT16_PROBABILITY_UNDERFLOW,
    FLOAT32_PROBABILITY_UNDERFLOW,
    LABEL_TIE_ROUNDOFFS,
    bound_softmax_error,
)
from verifier.numerics.rounding import HALF, SINGLE
from verifier.spec.formula import (
    All,
    AnyOf,
    Atom,
    Formula,
    Number,
    build_ordering_atom,
    is_satisfied,
)

_UNDERFLOW_BY_ROUNDOFF = {
    HALF: FLOAT16_PROBABILITY_UNDERFLOW,
    SINGLE: FLOAT32_PROBABILITY_UNDERFLOW,
}
_MAX_LOGARITHM = 600
_MAX_LABEL_COMBINATIONS = 10_000


def has_logit_form(atom: Atom, network: Network) -> bool:
    """Return whether `rewrite_on_logits` accepts `atom`, which reads an output placeholder."""
    placeholders = list(filter(None, map(network.output_placeholders.get, atom.columns)))
    if len(placeholders) < len(atom.columns) or any(output.refusal for output in placeholders):
        return False
    if any(output.labels for output in placeholders):
        return all(output.labels for output in placeholders)
    if len({(output.logits, output.logarithmic) for output in placeholders}) > 1:
        return False
    if not placeholders[0].logarithmic:
        return True
    signs, offset = _normalise_coefficients(atom)
    return sorted(signs) in ([1], [-1], [-1, 1]) and abs(offset) <= _MAX_LOGARITHM


def is_logit_form_loose(atom: Atom, network: Network) -> bool:
    """Return whether `rewrite_on_logits` may lose more than rounding errors."""
    placeholder = network.output_placeholders[atom.columns[0]]
    is_ratio = len(atom.columns) == 2 and (placeholder.logarithmic or not atom.constant)
    return not (placeholder.labels or is_ratio or len(placeholder.logits) <= 2)


def rewrite_on_logits(atom: Atom, network: Network) -> Formula:
    """Rewrite `atom`, which is over the variables of `network` and satisfies `has_logit_form`."""
    placeholders = [network.output_placeholders[column] for column in atom.columns]
    roundoff = max(network.roundoff, SINGLE)  # a float64 LogSoftmax passes through float32
    if placeholders[0].labels:
        return _rewrite_label_condition(atom, placeholders, LABEL_TIE_ROUNDOFFS * roundoff)
    if placeholders[0].logarithmic:
        return _rewrite_log_probability_condition(atom, placeholders, roundoff)
    return _rewrite_probability_condition(atom, placeholders, roundoff)


def _normalise_coefficients(atom: Atom) -> tuple[list[Fraction], Fraction]:
    """Return the coefficients and the constant, divided by the first coefficient's magnitude."""
    scale = abs(Fraction(atom.coefficients[0]))
    return [Fraction(c) / scale for c in atom.coefficients], Fraction(atom.constant) / scale


def _rewrite_label_condition(
    atom: Atom, placeholders: Sequence[OutputPlaceholder], tolerance: float
) -> Formula:
    """Return a disjunct for each combination of predicted classes that satisfies `atom`."""
    combination_count = math.prod(len(output.labels) for output in placeholders)
    if combination_count > _MAX_LABEL_COMBINATIONS:
        raise InputError(
            f"a comparison reads {combination_count:,} combinations of labels; "
            f"the limit is {_MAX_LABEL_COMBINATIONS:,}"
        )
    label_atom = atom._replace(columns=tuple(range(len(placeholders))))
    disjuncts = []
    for classes in product(*(range(len(output.labels)) for output in placeholders)):
        predictions = list(zip(placeholders, classes, strict=True))
        if is_satisfied(label_atom, [output.labels[index] for output, index in predictions]):
            conditions = (_build_selection_condition(*pair, tolerance) for pair in predictions)
            disjuncts.append(All(tuple(conditions)))
    return AnyOf(tuple(disjuncts))


def _build_selection_condition(
    placeholder: OutputPlaceholder, class_index: int, tolerance: float
) -> Formula:
    """Return the condition that ArgMax, or ArgMin, may select `class_index`."""
    selected = placeholder.logits[class_index]
    if placeholder.sign > 0:
        pairs = [(other, selected) for other in placeholder.logits]
    else:
        pairs = [(selected, other) for other in placeholder.logits]
    return All(tuple(_build_logit_ordering(*pair, tolerance) for pair in pairs))


def _rewrite_probability_condition(
    atom: Atom, placeholders: Sequence[OutputPlaceholder], roundoff: float
) -> Formula:
    min_value = sum(Fraction(c) for c in atom.coefficients if c < 0) + Fraction(atom.constant)
    if min_value > 0 or (atom.strict and min_value == 0):  # rounded probabilities are in [0, 1]
        return AnyOf(())
    return _relax_exponential_sum(atom.coefficients, atom.constant, placeholders, roundoff)


def _rewrite_log_probability_condition(
    atom: Atom, placeholders: Sequence[OutputPlaceholder], roundoff: float
) -> Formula:
    """Rewrite log p - log q + c <= 0 as p - q / exp(c) <= 0. An absent p or q is 1."""
    signs, offset = _normalise_coefficients(atom)
    if signs == [-1] and (offset > 0 or (atom.strict and offset == 0)):
        return AnyOf(())
    weights = {True: 1.0, False: -math.exp(-offset)}
    constant = weights[signs[0] < 0] if len(signs) == 1 else 0.0
    return _relax_exponential_sum(
        [weights[sign > 0] for sign in signs], constant, placeholders, roundoff
    )


def _relax_exponential_sum(
    coefficients: Sequence[Number],
    constant: Number,
    placeholders: Sequence[OutputPlaceholder],
    roundoff: float,
) -> Formula:
    """Return a condition that is implied by sum(coefficient * probability) + constant <= 0.

    The probabilities add up to 1, so this is sum(d[i] * exp(z[i])) <= 0 over all the classes,
    with each d lowered by the rounding and underflow errors. For any shares that add up to 1,
    some negative term j then has d[i] * exp(z[i]) <= -d[j] * exp(z[j]) / share[j] for every
    positive term i. Up to rounding, that is exact for two classes, and for a comparison of two.
    """
    logits = placeholders[0].logits
    underflow = _UNDERFLOW_BY_ROUNDOFF[roundoff]
    relative_error = bound_softmax_error(roundoff, len(logits), underflow)
    exact_values = [Fraction(value) for value in (*coefficients, constant)]
    max_magnitude = max(map(abs, exact_values))
    *weights, shift = [float(value / max_magnitude) for value in exact_values]
    d = [shift - relative_error * abs(shift) - underflow * len(weights)] * len(logits)
    for placeholder, weight in zip(placeholders, weights, strict=True):
        d[placeholder.position or 0] += weight - relative_error * abs(weight)
    terms = list(zip(logits, d, strict=True))
    positive_terms = [(logit, math.log(weight)) for logit, weight in terms if weight > 0]
    negative_terms = [(logit, -weight) for logit, weight in terms if weight < 0]
    if not positive_terms:
        return All(())
    # This minimum applies to the terms that are negative only because of underflow.
    min_share = relative_error * max(-min(d), 0.0) / len(logits)
    shares = [max(weight, min_share) for _, weight in negative_terms]
    total_share = sum(shares)
    disjuncts = []
    for (dominant_logit, weight), share in zip(negative_terms, shares, strict=True):
        log_limit = math.log(weight / share * total_share)
        orderings = (
            _build_logit_ordering(logit, dominant_logit, log_limit - log_weight)
            for logit, log_weight in positive_terms
        )
        disjuncts.append(All(tuple(orderings)))
    return AnyOf(tuple(disjuncts))


def _build_logit_ordering(left: int, right: int, slack: float) -> Formula:
    """Return v[left] <= v[right] + slack. The two variables may be the same."""
    if left == right:
        return All(()) if slack >= 0 else AnyOf(())
    return build_ordering_atom(left, right, slack)
