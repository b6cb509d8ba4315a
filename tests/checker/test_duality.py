"""The checker's dual bounds against exact rational values, on systems with large cancellations."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.sparse import csr_array

from verifier.checker.fields import Rejected
from verifier.checker.reduction import KEPT, SUBSTITUTED, reduce_system
from verifier.checker.system import System, propagate_intervals
from verifier.checker.trees import check_trees
from verifier.network.graph import LINEAR, RELU, SIGMOID
from verifier.packing import pack


def build_system(weights, bias, kind, lower, upper):
    """Return a system with one input in [lower, upper], and interval bounds."""
    matrix = csr_array(weights)
    size = len(bias)
    system = System(
        indptr=matrix.indptr.astype(np.int32),
        indices=matrix.indices.astype(np.int32),
        data=matrix.data,
        bias=bias,
        kind=np.array(kind, np.int8),
        fixed_error=np.zeros(size),
        rounding_error=np.zeros((3, size)),
        lower=np.r_[lower, np.full(size - 1, -np.inf)],
        upper=np.r_[upper, np.full(size - 1, np.inf)],
        input_count=1,
    )
    propagate_intervals(system, 0, size, True, np.zeros(size), np.empty(size))
    return system


def is_claim_accepted(system, claim, sign=1):
    """Check sign * z >= claim for the last variable, with the default multipliers."""
    empty = np.empty(0, np.int32)
    step = {
        "slots": empty,
        "targets": np.array([system.size - 1]),
        "signs": np.array([sign]),
        "claims": np.array([claim]),
        "parents": empty,
        "splits": empty,
        "choices": np.array([0]),
        "multipliers": [pack({"beta": np.empty((1, 0))})],
    }
    try:
        check_trees(system, step, lambda: None)
    except Rejected:
        return False
    return True


def evaluate_exactly(system, point):
    values = [Fraction(point)]
    for i in range(1, system.size):
        entries = slice(system.indptr[i], system.indptr[i + 1])
        terms = zip(system.data[entries], system.indices[entries], strict=True)
        z = Fraction(system.bias[i]) + sum(Fraction(weight) * values[j] for weight, j in terms)
        values.append(max(z, 0) if system.kind[i] == RELU else z)
    return values[-1]


def assert_false_claims_are_rejected(system, point):
    for sign in (1, -1):
        value = sign * evaluate_exactly(system, point)
        claim = float(value) if float(value) > value else np.nextafter(float(value), np.inf)
        assert not is_claim_accepted(system, claim, sign)


@pytest.mark.parametrize("unrelated_count", [0, 1000])
def test_allowance_is_independent_of_unrelated_rows(unrelated_count):
    """The output is (2^36 x + 1) - 2^36 x. The other rows are constants that nothing reads."""
    size = 4 + unrelated_count
    weights = np.zeros((size, size))
    weights[[1, 2], 0] = 2.0**36
    weights[-1, [1, 2]] = 1, -1
    bias = np.zeros(size)
    bias[1] = 1
    system = build_system(weights, bias, [LINEAR] * size, 8e-6, 9e-6)
    assert is_claim_accepted(system, 1 - 2e-8)
    assert_false_claims_are_rejected(system, 8e-6)


def test_row_error_is_not_inflated():
    """The output is x to within 0.5, for x in [1, 2]."""
    system = build_system(np.eye(2, k=-1), np.zeros(2), [LINEAR] * 2, 1.0, 2.0)
    system.fixed_error[1] = 0.5
    system.lower[1] = 0
    assert is_claim_accepted(system, 0.5 - 1e-12)
    assert not is_claim_accepted(system, np.nextafter(0.5, 1))


@pytest.mark.parametrize("seed", range(20))
def test_bound_is_sound_on_random_systems(seed):
    rng = np.random.default_rng(seed)
    size = 40
    weights = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 0.2), -1)
    bias = rng.normal(size=size) * 10.0 ** rng.integers(-8, 9, size)
    kind = np.r_[LINEAR, rng.choice([LINEAR, RELU], size - 2), LINEAR]
    point = rng.normal() * 1e6
    assert_false_claims_are_rejected(build_system(weights, bias, kind, point, point), point)


@pytest.mark.parametrize("source", ["bias", "reader"])
def test_bound_is_sound_when_many_small_terms_are_absorbed(source):
    """The last term is 1, and is added first. A plain sum then loses all the others."""
    size = 1000
    terms = np.r_[0, np.full(size - 3, -(2.0**-55)), 1, 0]
    weights = np.zeros((size, size))
    weights[-1, 1:-1] = 1
    if source == "reader":
        weights[:, 0] = terms
    bias = terms if source == "bias" else np.zeros(size)
    system = build_system(weights, bias, [LINEAR] * size, 1.0, 1.0)
    assert_false_claims_are_rejected(system, 1.0)
    assert is_claim_accepted(system, 1 - 1e-11)


def build_chain(weights, lower, upper):
    """Return a linear system in which each variable is the previous one times a weight."""
    size = len(weights) + 1
    return build_system(np.diag(weights, -1), np.zeros(size), [LINEAR] * size, lower, upper)


@pytest.mark.parametrize(
    ("weights", "lower", "upper"),
    [
        ([1e-200, 1e-200], 0, 1e300),
        ([1e-200, 1e-200], 0, 1e100),
        ([1e200, 1e-200, 1e-200], 0, 1e100),
        ([1e-200, 1e200], 0, 1e-200),
        ([1e200], 0, 5e-324),
    ],
)
def test_bound_is_sound_when_product_underflows(weights, lower, upper):
    system = build_chain(weights, lower, upper)
    value = evaluate_exactly(system, upper)
    assert system.upper[-1] >= value
    assert not is_claim_accepted(system, -float(value / 2), sign=-1)


@pytest.mark.parametrize(
    ("weights", "upper"), [([1e-200, 1e-200], 1e300), ([1e-200, 1e-200, 1e300], 1e-200)]
)
def test_reduction_is_sound_when_product_underflows(weights, upper):
    system = build_chain(weights, 0, upper)
    action = np.r_[KEPT, np.full(system.size - 2, SUBSTITUTED), KEPT]
    step = {"fate": action, "shift": np.zeros(system.size), "twin": np.zeros(system.size, int)}
    reduced, _ = reduce_system(system, step)
    difference = abs(evaluate_exactly(system, upper) - evaluate_exactly(reduced, upper))
    assert not float(reduced.fixed_error[-1]) < difference


@pytest.mark.parametrize(("kind", "expected"), [(LINEAR, True), (SIGMOID, False), (-1, False)])
def test_other_kinds_are_not_treated_as_identity(kind, expected):
    system = build_system(np.eye(3, k=-1), np.zeros(3), [LINEAR, kind, LINEAR], 2.0, 3.0)
    assert is_claim_accepted(system, 1.5) is expected
