"""Conditions on the values of a final Softmax or LogSoftmax."""

import numpy as np
import pytest
from scipy.special import softmax
from support.models import build_dense_model

import verifier
from verifier import Settings, box_property, load_model, verify
from verifier.packing import unpack
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

# The logits are x, -x and 0, so y[2] has its maximum 1/3 at x = 0.
LAYERS = [([[1], [-1], [0]], [0, 0, 0])]
MODELS = {
    name: load_model(build_dense_model(LAYERS, last_activation=name))
    for name in ("Softmax", "LogSoftmax")
}
GRID = np.linspace(-1, 1, 2001)
PROBABILITIES = softmax([GRID, -GRID, 0 * GRID], axis=0)
VALUES = {"Softmax": PROBABILITIES, "LogSoftmax": np.log(PROBABILITIES)}


@pytest.mark.parametrize(("offset", "expected"), [(-0.005, "sat"), (0.005, "unsat")])
@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("Softmax", "y[2]"),
        ("Softmax", "y[0] * y[1]"),
        ("Softmax", "y[2] - 0.1 * x[0]"),
        ("LogSoftmax", "y[2]"),
        ("LogSoftmax", "y[0] + 2 * y[1]"),
    ],
)
def test_threshold_near_the_maximum_is_decided(name, term, offset, expected, tmp_path):
    maximum = eval(term, {"x": [GRID], "y": VALUES[name]}).max()
    query = box_property([-1], [1], ensure=f"{term} < {maximum + offset}")
    assert verify(MODELS[name], query, 60, certificate=tmp_path / "proof").verdict == expected
    assert verifier.check(tmp_path / "proof", MODELS[name], query).verdict == expected


@pytest.mark.parametrize(("limit", "has_rows"), [(0.6, False), (0.4, True)])
def test_rows_are_added_only_if_the_logits_do_not_decide(limit, has_rows, tmp_path):
    model = MODELS["Softmax"]
    query = box_property([-1], [1], ensure=f"y[2] < {limit}")
    assert build_problem(bind_query(query, model)).network is model.network
    assert verify(model, query, 60, certificate=tmp_path / "proof").verdict == "unsat"
    assert ("probabilities" in unpack((tmp_path / "proof").read_bytes())) == has_rows


def test_parts_decide_a_threshold():
    query = box_property([-1], [1], ensure="y[2] < 0.4")
    results = [verify(MODELS["Softmax"], query, 60, Settings(part=(k, 2))) for k in range(2)]
    assert [result.verdict for result in results] == ["unsat", "unsat"]


@pytest.mark.parametrize("name", MODELS)
def test_bounds_enclose_the_runtime_values(name):
    bounds = verifier.compute_bounds(MODELS[name], 0.2, 0.3)
    outputs = np.array([MODELS[name].run(np.array([x])) for x in np.linspace(0.2, 0.3, 11)])
    assert (bounds.lower <= outputs).all()
    assert (outputs <= bounds.upper).all()
    assert (bounds.upper - bounds.lower < np.ptp(outputs, axis=0) + 0.02).all()


def test_range_of_a_probability():
    finding = verifier.output_range(MODELS["Softmax"], "y[2]", lower=-1, upper=1, gap=0.01)["y[2]"]
    assert finding.status == "holds"
    assert PROBABILITIES[2].min() - 0.01 <= finding.range.low <= PROBABILITIES[2].min()
    assert 1 / 3 <= finding.range.high <= 1 / 3 + 0.01
