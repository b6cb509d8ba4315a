"""Checks cuts that bound one ReLU from above in terms of other variables."""

import numpy as np
from scipy.sparse import csr_array, diags_array

from verifier.checker.fields import Fields, read_floats, read_integers, require
from verifier.checker.system import BOUND, UNDERFLOW_ERROR, UNIT, System, is_linear_or_relu
from verifier.network.graph import LINEAR, RELU


def add_cuts(system: System, step: Fields) -> System:
    """Return `system` with a variable for each cut, v[relu] + other_terms @ v + constant <= 0.

    v[relu] = max(0, z), so a cut is valid if it holds over the bounds with 0 substituted for
    v[relu], and with z.
    """
    relus = read_integers(step, "relus", system.input_count, system.size)
    cut_count = len(relus)
    constants = read_floats(step, "constants", cut_count)
    require((system.kind[relus] == RELU).all(), "'relus' lists a variable that is not a ReLU")
    lengths = read_integers(step, "lengths", 0, system.size + 1, cut_count)
    columns = read_integers(step, "columns", 0, system.size, int(lengths.sum()))
    values = read_floats(step, "values", len(columns))
    rows = csr_array((values, columns, np.r_[0, np.cumsum(lengths)]), (cut_count, system.size))
    relu_terms = csr_array((np.ones(cut_count), relus, np.arange(cut_count + 1)), rows.shape)
    other_terms = rows - relu_terms

    floor = np.where(system.kind == RELU, 0, -np.inf)
    is_bounded = is_linear_or_relu(system.kind)
    lower = np.where(is_bounded, np.maximum(system.lower, floor), -np.inf)
    upper = np.where(is_bounded, np.maximum(system.upper, floor), np.inf)
    magnitudes = np.abs(lower) + np.abs(upper)
    weights = system.weights[relus]
    error = (system.fixed_error + system.rounding_error[BOUND])[relus]
    absolute_sum = (abs(rows) + abs(weights)) @ magnitudes + magnitudes[relus] + np.abs(constants)
    absolute_sum += np.abs(system.bias[relus]) + error
    tolerance = (lengths + np.diff(weights.indptr) + 8) * UNIT * absolute_sum + UNDERFLOW_ERROR
    for slope in (0.0, 1.0):  # of the inactive and the active phase
        form = other_terms + diags_array(np.full(cut_count, slope)) @ weights
        max_value = form.maximum(0) @ upper + form.minimum(0) @ lower + constants
        max_value += slope * (system.bias[relus] + error)
        violation = (max_value + tolerance).max(initial=-np.inf)
        require(violation <= 0, f"a cut does not hold: its maximum is {violation:.3g}")
    result = system.insert_rows(system.size, rows, constants, LINEAR, np.zeros(cut_count))
    return result.restrict_rows(slice(system.size, None), np.nan, 0)
