"""Input splitting on networks with smooth functions and products."""

from itertools import chain

import numpy as np
import pytest
from onnx import helper
from support.certificates import create_certificate
from support.models import build_dense_model, build_graph_model, draw_layers, format_vnnlib
from support.nonlinear_boxes import (
    INPUT_COUNT,
    build_gated_model,
    build_mixed_problem,
    build_square_query,
    draw_boxes,
    evaluate_on_grid,
    sample_box,
)

import verifier
from verifier import Settings
from verifier.budget import Budget
from verifier.network.builder import Builder
from verifier.network.nonlinear_operators import FLOOR, OPERATORS, RELU, SIGMOID, SQRT
from verifier.search.context import NumericalTie, create_context
from verifier.search.input_split.nonlinear import row_bounds, time_sharing
from verifier.search.input_split.nonlinear.engine import create_nonlinear_search
from verifier.search.input_split.nonlinear.row_system import build_row_system
from verifier.search.input_split.nonlinear.workspace import NonlinearWorkspace, create_root_records
from verifier.search.root_bounds import build_root
from verifier.spec.formula import Atom
from verifier.spec.problem import build_box_problem

NO_ATTACK = Settings(attack=False, threads=1)


@pytest.fixture
def without_envelopes(monkeypatch):
    """Leave every verdict to input splitting."""
    monkeypatch.setattr(time_sharing._EnvelopeSearch, "iterate_slices", lambda *_, **__: iter(()))


def create_real_root(problem, cores=1):
    context = create_context(Settings(arithmetic="real"), Budget(cores=lambda: cores))
    return build_root(problem, problem.box, context), context


def bound_batch(problem, boxes):
    """Return the workspace after one batch, with boxes[k] in lane k."""
    root, _ = create_real_root(problem)
    system = build_row_system(root, np.arange(INPUT_COUNT))
    workspace = NonlinearWorkspace(system, problem.disjuncts, np.array(problem.box))
    records = np.concatenate([create_root_records(box, len(problem)) for box in boxes])
    assert workspace.visit(records, 0, 1e-12).box_count == len(boxes)
    return workspace


@pytest.mark.parametrize("kind", OPERATORS, ids=lambda kind: OPERATORS[kind].name)
def test_bounds_and_hulls_enclose_samples(kind):
    rng = np.random.default_rng(kind)
    problem = build_mixed_problem(kind, kind)
    boxes = draw_boxes(8, rng)
    workspace = bound_batch(problem, boxes)
    fields = workspace.rows.fields.reshape(-1, workspace.rows.stride, 8)
    is_valid = workspace.rows.failure[row_bounds.FAILED_ROW] < 0
    assert is_valid[:4].all()
    for lane, box in enumerate(boxes):
        points, values, atoms = sample_box(problem, box, rng)
        if not is_valid[lane]:
            assert workspace.disjuncts.is_open[:, lane].all()
            continue
        values = np.r_[values, atoms]
        lower, upper = fields[:, [row_bounds.LOWER, row_bounds.UPPER], lane].T
        assert (lower[:, None] <= values).all() and (values <= upper[:, None]).all()
        offsets = (points - box.mean(axis=0)) / np.diff(box, axis=0) * 2
        slopes = fields[:, row_bounds.SLOPES : row_bounds.SLOPES + INPUT_COUNT, lane]
        forms = fields[:, [row_bounds.CENTRE], lane] + slopes @ offsets.T
        assert (np.abs(values - forms) <= fields[:, [row_bounds.ERROR], lane]).all()
        is_satisfied = np.array([(atoms[:2] <= 0).all(axis=0), atoms[2] <= 0])
        assert (workspace.disjuncts.is_open[:, lane] >= is_satisfied.any(axis=1)).all()
        hull = workspace.disjuncts.hull[:, lane].reshape(2, -1)
        violations = points[is_satisfied.any(axis=0)]
        assert (hull[0] <= violations).all() and (violations <= hull[1]).all()


def test_error_falls_quadratically_with_the_box():
    radii = 1e-3 * 0.5 ** np.arange(8)
    boxes = 0.3 + np.multiply.outer(radii, [[-1] * INPUT_COUNT, [1] * INPUT_COUNT])
    rows = bound_batch(build_mixed_problem(SIGMOID), boxes).rows
    errors = rows.fields[-rows.stride + row_bounds.ERROR]
    assert np.allclose(errors[:3] / errors[1:4], 4, rtol=0.1)


@pytest.mark.usefixtures("without_envelopes")
@pytest.mark.parametrize("activation", ["Tanh", "Softplus", "Relu"])
@pytest.mark.parametrize("has_level_set", [False, True])
def test_thresholds_on_either_side_of_the_maximum(activation, has_level_set):
    model = build_gated_model(activation)
    outputs = evaluate_on_grid(model)
    low, high = np.quantile(outputs[:, 1], [0.3, 0.5]) if has_level_set else (-99, 99)
    level_set = [f"(>= Y_1 {low})", f"(<= Y_1 {high})"] * has_level_set
    maximum = outputs[(low < outputs[:, 1]) & (outputs[:, 1] < high), 0].max()
    for offset, expected in [(0.03 if has_level_set else 0.001, "unsat"), (-1e-5, "sat")]:
        query = build_square_query(f"(>= Y_0 {maximum + offset})", *level_set)
        result = verifier.verify(model, query, 20, NO_ATTACK)
        assert (result.verdict, result.decided_by) == (expected, "input-split")


@pytest.mark.usefixtures("without_envelopes")
@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_margin_within_the_runtime_rounding_is_not_unsat(arithmetic):
    model = build_dense_model([([[1]], [0]), ([[1]], [0])], "Tanh")
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1)], 1, f"(>= Y_0 {np.tanh(1) + 4e-7})"))
    result = verifier.verify(model, query, 20, Settings(arithmetic=arithmetic, attack=False))
    assert result.verdict == ("unsat" if arithmetic == "real" else "unknown")
    assert arithmetic == "real" or "holds over the real numbers" in result.reason


@pytest.mark.usefixtures("without_envelopes")
@pytest.mark.parametrize("pinned_values", [[0.125, -0.5], [0.1] * 20], ids=["exact", "widened"])
def test_pinned_inputs_are_folded(pinned_values, tmp_path):
    """The first branch, and one factor of the product, depend on pinned inputs alone."""
    input_count = len(pinned_values) + 2
    (free, bias), (last, _) = draw_layers(5, (input_count, 6, 1))
    pinned = free * (np.arange(input_count) < len(pinned_values))
    nodes = [
        helper.make_node("Gemm", ["x", "pinned", "bias"], ["a"], transB=1),
        helper.make_node("Gemm", ["x", "free", "bias"], ["b"], transB=1),
        helper.make_node("Sigmoid", ["a"], ["c"]),
        helper.make_node("Tanh", ["b"], ["d"]),
        helper.make_node("Mul", ["c", "d"], ["e"]),
        helper.make_node("Add", ["e", "c"], ["f"]),
        helper.make_node("Gemm", ["f", "last"], ["y"], transB=1),
    ]
    constants = {"pinned": pinned, "free": free, "bias": bias, "last": last}
    model = build_graph_model(nodes, {"x": [1, input_count]}, constants=constants)
    run = verifier.load_model(model).run
    steps = np.linspace(-1, 1, 41)
    maximum = max(float(run(np.array([*pinned_values, x, y]))[0]) for x in steps for y in steps)
    box = [(value, value) for value in pinned_values] + [(-1, 1)] * 2
    for offset, expected in [(0.002, "unsat"), (-1e-5, "sat")]:
        query = verifier.parse_vnnlib(format_vnnlib(box, 1, f"(>= Y_0 {maximum + offset})"))
        result = verifier.verify(model, query, 20, NO_ATTACK, certificate=tmp_path / expected)
        assert (result.verdict, result.warnings) == (expected, ())


def build_logarithm_model():
    """log(x0 x1 + 1/4)."""
    nodes = [
        helper.make_node("Split", ["x"], ["a", "b"], axis=1),
        helper.make_node("Mul", ["a", "b"], ["c"]),
        helper.make_node("Add", ["c", "shift"], ["d"]),
        helper.make_node("Log", ["d"], ["y"]),
    ]
    return build_graph_model(nodes, {"x": [1, 2]}, constants={"shift": 0.25})


@pytest.mark.usefixtures("without_envelopes")
def test_function_outside_its_domain_is_named():
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 1, "(>= Y_0 5)"))
    result = verifier.verify(build_logarithm_model(), query, 20, NO_ATTACK)
    assert result.verdict == "unknown" and "the argument of Log" in result.reason


@pytest.mark.usefixtures("without_envelopes")
def test_input_constraints_keep_a_function_in_its_domain(tmp_path):
    near_diagonal = "(<= (- X_0 X_1) 0.5)", "(<= (- X_1 X_0) 0.5)"
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)] * 2, 1, "(>= Y_0 5)", *near_diagonal))
    result = verifier.verify(build_logarithm_model(), query, 20, certificate=tmp_path / "proof")
    assert (result.verdict, result.warnings) == ("unsat", ())


@pytest.mark.usefixtures("without_envelopes")
@pytest.mark.parametrize(("arithmetic", "expected"), [("real", "unsat"), ("float32", "unknown")])
def test_overflow_is_not_unsat(arithmetic, expected):
    model = build_dense_model([([[1e30]], [0]), ([[1]], [0])], "Tanh")
    query = verifier.parse_vnnlib(format_vnnlib([(0, 1e10)], 1, "(>= Y_0 2)"))
    result = verifier.verify(model, query, 20, Settings(arithmetic=arithmetic, attack=False))
    assert result.verdict == expected and (expected == "unsat" or "overflow" in result.reason)


def run_to_completion(builder, atom, cores=1):
    problem = build_box_problem(builder.build(), (atom,), [[0]], -np.ones(2), np.ones(2))
    return create_nonlinear_search(*create_real_root(problem, cores)).run(np.inf).tolist()


@pytest.mark.parametrize("cores", [1, 2])
def test_jump_ends_the_search(cores):
    """With z = 2 x0 + x1, the difference of two copies of floor(z) is unknown at each jump."""
    builder = Builder(2)
    floors = tuple(builder.add_weighted_sum(builder.inputs, [[2, 1]] * 2, kind=FLOOR).tolist())
    assert run_to_completion(builder, Atom(floors, (1.0, -1.0), 1.5), cores) == [0]
    with pytest.raises(NumericalTie):
        run_to_completion(builder, Atom(floors, (1.0, -1.0), 0.5), cores)


def test_root_of_a_sum_of_relus_is_defined_at_0():
    builder = Builder(2)
    relus = builder.add_weighted_sum(builder.inputs, np.eye(2), kind=RELU)
    roots = builder.add_weighted_sum(relus, [[1, 2]], kind=SQRT)
    assert run_to_completion(builder, Atom(tuple(roots.tolist()), (-1.0,), 1.74)) == [0]


def test_one_thread_gives_one_certificate(tmp_path):
    model = build_gated_model()
    query = build_square_query(f"(>= Y_0 {evaluate_on_grid(model)[:, 0].max() + 0.001})")
    for name in "ab":
        verifier.verify(model, query, 20, Settings(threads=1), certificate=tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("strategy", ["auto", "phases", "milp"])
def test_only_the_automatic_strategy_splits_inputs(strategy):
    query = build_square_query("(>= Y_0 10)")
    result = verifier.verify(build_gated_model(), query, 20, Settings(strategy=strategy))
    assert (result.verdict, result.stats.boxes) == ("unsat", int(strategy == "auto"))


def test_envelopes_may_finish_first(monkeypatch, tmp_path):
    monkeypatch.setattr(time_sharing.NonlinearSplitSearch, "run", lambda *_: [])
    model = build_gated_model()
    query = build_square_query(f"(>= Y_0 {evaluate_on_grid(model)[:, 0].max() + 0.05})")
    steps = chain.from_iterable(create_certificate(tmp_path, model, query)["goals"])
    assert "envelope" in {step["do"] for step in steps}
