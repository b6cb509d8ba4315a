"""A faulty extension causes an error that names it and the cause."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array
from support.extensions import STRATEGIES, verify_near_maximum

from verifier import InputError, Settings
from verifier.extensions import ExtensionError


def build_rule(select_relus):
    return {"branching": SimpleNamespace(select_relus=select_relus)}


def build_cuts(generate_cuts):
    return {"cuts": SimpleNamespace(generate_cuts=lambda n, _: generate_cuts(n.variable_count))}


def build_bounds(compute_bounds):
    return {"bounds": SimpleNamespace(compute_bounds=compute_bounds)}


def select_split_relu(leaves):
    return np.abs(leaves.phases).argmax(axis=1)


class NeedsArgument:
    def __init__(self, size):
        self.size = size


FAULTS = [
    ({"branching": "no_such_module:Rule"}, "no_such_module:Rule cannot be loaded.*No module"),
    ({"cuts": "support.extensions:Missing"}, "cannot be loaded.*no attribute 'Missing'"),
    ({"bounds": "support.extensions:RandomRule"}, r"has no method compute_bounds\(network\)"),
    ({"cuts": NeedsArgument}, "NeedsArgument cannot be instantiated.*size"),
    (build_rule(lambda: 0), r"cannot be called as select_relus\(leaves\)"),
    (build_rule(lambda _: 1 / 0), r"ZeroDivisionError.*test_extension_errors.py:\d+"),
    (build_rule(lambda _: sys.exit(3)), "SystemExit: 3"),
    (build_rule(lambda _: None), "not real numbers: None"),
    (build_rule(lambda _: 0), r"shape \(\); expected shape \(1,\)"),
    (build_rule(lambda _: [np.nan]), "contain NaN"),
    (build_rule(lambda _: [0.5]), "expected integers"),
    (build_rule(lambda _: [-1]), "index -1 for leaf 0, which is not an unstable"),
    (build_rule(lambda _: [999]), "index 999 for leaf 0"),
    (build_rule(select_split_relu), "not an unstable, unsplit ReLU"),
    (build_rule(lambda leaves: leaves.phases.fill(1)), "read-only"),
    (build_cuts(lambda n: 7), r"must return the pair \(matrix, limits\)"),
    (build_cuts(lambda n: (np.ones((1, n + 1)), [1])), "coefficients of shape"),
    (build_cuts(lambda n: (csr_array((2, n)), [1])), "coefficients of shape"),
    (build_cuts(lambda n: (np.ones((1, n)), 1)), "expected one dimension"),
    (build_cuts(lambda n: (csr_array(np.full((1, n), np.nan)), [1])), "contain NaN"),
    (build_cuts(lambda n: (np.ones((1, n)), [-np.inf])), "magnitude inf"),
    (build_bounds(lambda n: (n.lower[1:], n.upper)), "lower bounds of shape"),
    (build_bounds(lambda n: (n.lower, n.upper * np.nan)), "upper bounds that contain NaN"),
    (build_bounds(lambda n: (n.upper, n.lower)), "empty interval"),
    (build_bounds(lambda n: n.lower.fill(1)), "read-only"),
    (build_bounds(lambda n: n.weights.data.fill(0)), "read-only"),
    (build_bounds(lambda n: n.upper.setflags(write=True)), "WRITEABLE"),
]


@pytest.mark.parametrize(("changes", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_fault_is_reported_with_name_and_cause(changes, cause):
    (setting,) = changes
    with pytest.raises(ExtensionError, match=f"^the extension {setting}=.*{cause}"):
        verify_near_maximum(0, 0.003, **changes)


@pytest.mark.parametrize("strategy", ["highs", "scip", "lp"])
@pytest.mark.parametrize("changes", [build_rule(lambda _: 1 / 0), build_cuts(lambda _: 1 / 0)])
def test_exception_passes_through_solver(strategy, changes):
    with pytest.raises(ExtensionError, match="ZeroDivisionError"):
        verify_near_maximum(0, 0.003, bounds="interval", **changes, **STRATEGIES[strategy])


@pytest.mark.parametrize("value", ["imapct", 3, None])
def test_invalid_value_lists_built_in_names(value):
    with pytest.raises(InputError, match="branching must be one of dependency, solver"):
        Settings(branching=value)
    with pytest.raises(InputError, match="branching: Input should be 'dependency', 'solver'"):
        Settings().with_changes({"branching": value})


def test_unknown_cuts_name_is_rejected():
    with pytest.raises(InputError, match=r"cuts must be package\.module:Name .*'gomory'"):
        Settings().with_changes({"cuts": "gomory"})
