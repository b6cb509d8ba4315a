"""L2 balls: their boxes, their projection, and the `norm` of a radius."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from onnx.helper import make_node
from support.models import build_dense_model, build_graph_model

from verifier import InputError, box_property, cost, load_model, load_property, robustness, verify
from verifier.jobs.instances import Instance
from verifier.network.gates.paths import enumerate_paths
from verifier.search.gated import path_groups
from verifier.spec import gating
from verifier.spec.parsers.yaml_property import RobustnessQuery
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

SUM_MODEL = load_model(build_dense_model([([[3, 4], [0, 0]], [0, 5])]))
UNBOUNDED = [-np.inf] * 2, [np.inf] * 2


def bind_assumption(assume):
    return bind_query(box_property(*UNBOUNDED, assume=assume, ensure="y[0] < 0"), SUM_MODEL)


@pytest.mark.parametrize(
    "assume",
    [
        "(x[0] - 1) ** 2 + (x[1] / 2) ** 2 <= 0.25",
        "4 * x[0] * x[0] - 8 * x[0] + x[1] * x[1] + 3 < 0",
        "-(2 * x[0] - 1) * (2 * x[0] - 3) >= x[1] ** 2",
    ],
)
def test_box_is_derived_from_the_ball(assume):
    lower, upper = build_problem(bind_assumption(assume)).box
    assert np.r_[lower, upper] == pytest.approx([0.5, -1, 1.5, 1], abs=1e-14)
    assert (lower <= [0.5, -1]).all()
    assert (upper >= [1.5, 1]).all()


@pytest.mark.parametrize(
    "assume",
    [
        "x[0] ** 2 + x[1] ** 2 >= 1",
        "x[0] ** 2 - x[1] ** 2 <= 1",
        "x[0] ** 2 + x[1] <= 1",
        "x[0] ** 2 + x[1] ** 2 <= y[0]",
        "(x[0] - x[1]) ** 2 <= 1",
    ],
)
def test_other_quadratic_gives_no_box(assume):
    with pytest.raises(InputError, match="has no lower bound"):
        build_problem(bind_assumption(assume))


@pytest.mark.parametrize(("limit", "expected"), [(4.99, "sat"), (5.01, "unsat")])
def test_yaml_needs_no_box(limit, expected, tmp_path):
    path = tmp_path / "ball.yaml"
    path.write_text(f"assume: x[0]**2 + x[1]**2 <= 1\nensure: y[0] < {limit}\n")
    assert verify(SUM_MODEL, path, 60).verdict == expected


@pytest.mark.parametrize(
    ("norm", "expected"), [("2", "unsat"), ("L2", "unsat"), ("inf", "sat"), (".inf", "sat")]
)
def test_norm_in_yaml(norm, expected, tmp_path):
    (tmp_path / "points.csv").write_text("0.0,0.0\n")
    path = tmp_path / "robust.yaml"
    path.write_text(f"robustness: {{points: points.csv, radius: 0.9, norm: {norm}}}")
    assert verify(SUM_MODEL, path, 60).verdict == expected


def test_other_norm_is_rejected(tmp_path):
    with pytest.raises(InputError, match="norm must be 2 or infinity, but is 1"):
        robustness([0, 0], 1, norm=1)
    (tmp_path / "robust.yaml").write_text("robustness: {points: p.csv, radius: 1, norm: 3}")
    with pytest.raises(InputError, match="expected 2 or inf, not 3"):
        load_property(tmp_path / "robust.yaml")


def test_attack_reaches_the_surface_of_a_ball_in_784_dimensions():
    """Only a cap with an angle of 0.14 is unsafe. The signs of the gradient miss it by far."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=784) ** 3
    weights /= np.linalg.norm(weights)
    centre = rng.uniform(0, 1, 784)
    model = build_dense_model([([weights, 0 * weights], [-weights @ centre, 0.99 * 0.5])])
    result = verify(model, robustness(centre, 0.5, label=1, norm=2), 60)
    assert (result.verdict, result.decided_by) == ("sat", "attack")
    pairs = zip(result.counterexample.inputs, centre.tolist(), strict=True)
    assert sum((Fraction(x) - Fraction(c)) ** 2 for x, c in pairs) <= 0.25


def build_gated_model():
    """y is x[0] + x[1] where that exceeds 1.2, and else 0. Only the first branch has a Gemm."""
    nodes = [
        make_node("MatMul", ["x", "ones"], ["total"]),
        make_node("Greater", ["total", "threshold"], ["is_large"]),
        make_node("Gemm", ["x", "ones"], ["then"]),
        make_node("Where", ["is_large", "then", "zero"], ["y"]),
    ]
    constants = {"ones": np.ones((2, 1)), "threshold": 1.2, "zero": 0.0}
    return build_graph_model(nodes, {"x": [1, 2]}, constants=constants)


@pytest.mark.parametrize("max_paths", [256, 1])
@pytest.mark.parametrize(("limit", "expected"), [(1.9, "sat"), (2.1, "unsat")])
def test_gated_network_on_a_ball(limit, expected, max_paths, monkeypatch):
    monkeypatch.setattr(gating, "enumerate_paths", partial(enumerate_paths, limit=max_paths))
    monkeypatch.setattr(path_groups, "_MAX_GROUP_PATHS", 1)
    query = box_property(*UNBOUNDED, assume="x[0]**2 + x[1]**2 <= 1", ensure=f"y[0]**2 < {limit}")
    assert verify(build_gated_model(), query, 60).verdict == expected


def test_cost_on_a_ball():
    """The gate opens at a distance of 0.6 in the L-infinity norm, and of 0.85 in the L2 norm."""
    model = build_gated_model()
    results = [cost(model, [0, 0], 0.7, norm=norm, timeout=60) for norm in (2, np.inf)]
    assert results[0].bound == results[0].nominal.cost < results[1].worst.cost


def test_norm_is_part_of_the_resume_key(tmp_path):
    queries = (RobustnessQuery(np.zeros(2), 0.1, None, None, norm) for norm in (2, np.inf))
    assert len({Instance("a.onnx", "p", tmp_path, query).compute_key() for query in queries}) == 2
