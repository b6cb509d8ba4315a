"""Each kind of requirement, against analytic results and dense simulation."""

import numpy as np
import pytest
from support.audits import ABSOLUTE, HALVE, collect_findings, format_verdicts
from support.models import ROOT, build_dense_model, draw_layers

import verifier

SQUARE = {"a": {"range": [-1, 1]}, "b": {"range": [-1, 1]}}
GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 401)] * 2, indexing="ij"), -1)


def evaluate_layers(layers, x):
    for weights, bias in layers[:-1]:
        x = np.maximum(x @ weights.T + bias, 0)
    return x @ layers[-1][0].T + layers[-1][1]


def test_conditions_use_physical_units(tmp_path):
    """height = 3 * |(speed - 10) / 5| + 1"""
    findings = collect_findings(
        tmp_path,
        ABSOLUTE,
        [
            {"when": "speed <= 15", "then": "height <= 7.01"},
            {"when": "speed <= 15", "then": "height <= 6.99"},
            {"when": "speed < 5 or not speed < 15", "then": "height > 3.99 and height < 7.01"},
            {"when": "abs(speed - 10) ≤ 5 / 3", "then": "max(height, 0) < min(2.01, speed)"},
            {"when": "height >= 4", "then": "2 * abs(speed - 10) >= 9.99"},
            {"when": "speed > 21", "then": "height < 0"},
            {"when": "height < 0.9", "then": "speed < 0"},
        ],
        inputs={"speed": {"range": [0, 20], "mean": 10, "scale": "10 / 2"}},
        outputs={"height": {"scale": 3, "mean": 1}},
    )
    assert format_verdicts(findings) == "holds violated holds holds holds vacuous vacuous"
    (state,) = findings[1].counterexample.states
    assert state.outputs["height"] == pytest.approx(7 - 0.6 * state.inputs["speed"])
    assert state.outputs["height"] > 6.99
    assert findings[-1].status == "undecided"


@pytest.mark.parametrize(("choose", "sign"), [("highest", 1), ("lowest", -1)])
def test_action_follows_scores_and_tie_order(tmp_path, choose, sign):
    """`left` wins up to -0.5, and `right` above 0.5. The first one listed wins a tie."""
    model = build_dense_model([(sign * np.array([[-1], [0], [1]]), sign * np.array([0, 0.5, 0]))])
    findings = collect_findings(
        tmp_path,
        model,
        [
            {"when": "x <= -0.51", "then": "action == left"},
            {"when": "x >= -0.49", "then": "action is not left"},
            {"when": "x <= 0.49", "then": "action in (left, stay)"},
            {"when": "x <= 0.51", "then": "action != right"},
            {"when": "x == -0.5", "then": "action == stay"},
            {"when": "action == stay", "then": "abs(x) <= 0.51"},
            {"radius": {"x": 0.25}},
            {"equivalent_to": "other.onnx", "of": "action", "tolerance": 0.11},
            {"equivalent_to": "other.onnx", "of": "action", "tolerance": 0.09},
        ],
        {
            "other.onnx": build_dense_model(
                [(sign * np.array([[-1], [0], [1]]), [0, sign * 0.6, 0])]
            )
        },
        outputs=dict.fromkeys(["left", "stay", "right"]),
        choose=choose,
    )
    assert (
        format_verdicts(findings)
        == "holds holds holds violated violated holds holds holds violated"
    )
    assert [findings[k].counterexample.states[0].action for k in (3, 4)] == ["right", "left"]
    assert 0.249 <= findings[6].radius.safe <= 0.25 <= findings[6].radius.unsafe


def test_value_head_is_excluded_from_actions(tmp_path):
    model = build_dense_model([([[-1], [1], [0]], [0, 0, 9])])
    outputs = dict.fromkeys("abv")
    requirement = {"when": "x >= 0.1", "then": "action == b"}
    findings = collect_findings(
        tmp_path, model, [requirement], outputs=outputs, choose="highest", actions=["a", "b"]
    )
    assert format_verdicts(findings) == "holds"


def test_radius_preserves_label_output():
    model = verifier.load_model(ROOT / "tests/fixtures/sb3_dqn.onnx")
    centre = np.full(model.network.input_count, 0.1)
    radius = verifier.safe_radius(model, centre, gap=0.01).radius
    assert model.run(np.array(radius.nearest.point)) != model.run(centre)
    inside = centre + radius.safe * np.random.default_rng(0).uniform(
        -2, 2, (200, len(centre))
    ).clip(-1, 1)
    assert {model.run(x)[0] for x in inside} == {model.run(centre)[0]}


def test_probabilities_are_compared_and_have_a_range(tmp_path):
    model = build_dense_model(
        [([[1], [-1]], [0, 0])], last_activation="Softmax"
    )  # p = sigmoid(2 x)
    outputs = {"p": {}, "q": {}}
    limits = [{"then": "p <= 0.99"}, {"then": "p <= 0.97"}]
    assert (
        format_verdicts(collect_findings(tmp_path, model, limits, outputs=outputs))
        == "holds violated"
    )
    numeric = [{"then": "2 * abs(p) < 1"}, {"then": "2 * abs(p) < 2"}]
    findings = collect_findings(tmp_path, model, numeric, outputs=outputs)
    assert format_verdicts(findings) == "violated holds"


def test_ranges_match_analytic_values(tmp_path):
    findings = collect_findings(
        tmp_path,
        ABSOLUTE,
        [{"range": "y"}, {"range": "2 * y - x", "when": "x + y >= 1", "gap": 1e-4}],
    )
    for finding, (low, high), gap in zip(findings, [(0, 2), (0.5, 2)], [1e-3, 1e-4], strict=True):
        value_range = finding.range
        assert finding.status == "holds" and value_range.gap <= gap
        assert low - gap <= value_range.low <= low and high <= value_range.high <= high + gap
    assert findings[1].range.extremes[0].states[0].inputs["x"] == pytest.approx(0.5, abs=1e-4)


def test_ranges_respect_coupled_input_constraints(tmp_path):
    requirements = [{"range": "y", "when": when} for when in ("a == b", "a + 3 * b <= 1 / 3")]
    findings = collect_findings(
        tmp_path, build_dense_model([([[1, 2]], [0])]), requirements, inputs=SQUARE
    )
    assert format_verdicts(findings) == "holds holds"
    ends = [end for finding in findings for end in (finding.range.low, finding.range.high)]
    assert ends == pytest.approx([-3, 3, -3, 5 / 9], abs=1e-3)


@pytest.mark.parametrize("attack", [True, False])
def test_ranges_and_radii_match_grid_samples(attack):
    layers = draw_layers(3, [2, 12, 12, 2])
    model = build_dense_model(layers)
    values = evaluate_layers(layers, GRID)
    settings = verifier.Settings(attack=attack)
    ranges = verifier.output_range(model, lower=-1, upper=1, settings=settings)
    for k, finding in enumerate(ranges.values()):
        value_range = finding.range
        sampled = values[..., k]
        assert value_range.low <= sampled.min() < value_range.low + 0.02
        assert value_range.high - 0.02 < sampled.max() <= value_range.high
        extreme_values = evaluate_layers(
            layers, np.array([trace.point for trace in value_range.extremes])
        )[:, k]
        assert (
            extreme_values == pytest.approx(value_range.attained, abs=1e-5)
            and value_range.gap <= 1e-3
        )
    limit = values[200, 200, 0] + 0.1
    radius = verifier.safe_radius(
        model, 0, f"y[0] <= {limit}", per=[1, 0.5], settings=settings
    ).radius
    nearest = (np.abs(GRID) / [1, 0.5]).max(axis=-1)[values[..., 0] > limit].min()
    assert radius.safe < nearest < radius.safe + 0.02
    assert 0 < radius.unsafe - radius.safe <= 1e-3


def test_range_is_an_enclosure_after_timeout():
    layers = draw_layers(1, [2, 12, 12, 1])
    (finding,) = verifier.output_range(
        build_dense_model(layers), lower=-1, upper=1, timeout=1e-9
    ).values()
    sampled = evaluate_layers(layers, GRID)
    assert finding.status == "undecided" and "time limit" in finding.summary
    assert (
        -np.inf < finding.range.low <= sampled.min()
        and sampled.max() <= finding.range.high < np.inf
    )


def test_radii_match_analytic_values(tmp_path):
    safe = {"radius": {"x": 0}, "then": "y < 0.5"}
    findings = collect_findings(
        tmp_path,
        ABSOLUTE,
        [
            safe,
            safe | {"at_least": 0.4, "per": {"x": 0.1}},
            safe | {"at_least": 0.6},
            safe | {"then": "y < 3"},
            safe | {"then": "y > 0.1"},
            safe | {"when": "x >= 1", "then": "y < 1.5"},
        ],
    )
    assert format_verdicts(findings) == "holds holds violated holds violated holds"
    radii = [finding.radius for finding in findings]
    for radius, exact in zip([*radii[:3], radii[5]], [0.5, 5, 0.5, 1.5], strict=True):
        assert exact - 1e-3 <= radius.safe < exact <= radius.unsafe + 1e-6
    assert (radii[3].safe, radii[3].unsafe, radii[4].safe, radii[4].unsafe) == (2, None, None, 0)


def test_pair_requirements_match_analytic_verdicts(tmp_path):
    noise = {"sensitivity": "y", "deltas": {"x": 0.1}}
    stretched = build_dense_model([([[1], [-1]], [0, 0]), ([[1.01, 1]], [0])])
    stretched.opset_import[0].version = 13
    findings = collect_findings(
        tmp_path,
        ABSOLUTE,
        [
            {"increasing": "y", "in": "x", "when": "x >= 0"},
            {"increasing": "y", "in": "x", "tolerance": 1.01},
            {"increasing": "y", "in": "x", "tolerance": 0.99},
            {"decreasing": "y", "in": "x", "when": "x <= 0"},
            {"decreasing": "y", "in": "x", "when": "x <= 0.01"},
            noise | {"at_most": 0.101},
            noise | {"at_most": 0.099, "when": "x <= 0"},
            {"equivalent_to": "other.onnx", "tolerance": 0.021},
            {"equivalent_to": "other.onnx", "tolerance": 0.019},
            {"equivalent_to": "other.onnx", "when": "x <= 0.09"},
        ],
        {"other.onnx": stretched},
    )
    assert (
        format_verdicts(findings)
        == "holds holds violated holds violated holds violated holds violated holds"
    )
    first, second = findings[2].counterexample.states
    assert first.inputs["x"] < second.inputs["x"]
    assert abs(first.inputs["x"]) - abs(second.inputs["x"]) > 0.99


def test_saturated_loop_matches_analytic_trajectory(tmp_path):
    """From 4 the state goes to 3, 2, 1, 0.5, 0.25; from 1 it halves."""
    findings = collect_findings(
        tmp_path,
        HALVE,
        [
            {"when": "abs(x) <= 1", "steps": 3, "reach": "abs(x) <= 0.126"},
            {"when": "abs(x) <= 1", "steps": 3, "reach": "abs(x) <= 0.124"},
            {"when": "x >= 3", "steps": 5, "always": "x >= 0.124"},
            {"when": "x >= 3", "steps": 5, "always": "x >= 0.126"},
            {"when": "x >= 3", "steps": 5, "reach": "0.7 <= x <= 1.6"},
            {"invariant": "abs(x) <= 2", "when": "0 <= x <= 1", "always": "abs(u) <= 1.01"},
            {"invariant": "abs(x) <= 2", "when": "x >= 0"},
            {"invariant": "abs(x) <= 2", "always": "abs(u) <= 0.99"},
            {"invariant": "x >= 1"},
        ],
        inputs={"x": {"range": [-4, 4]}},
        outputs={"u": {}},
        plant={"x": "x + clip(u, -1, 1)"},
    )
    assert (
        format_verdicts(findings)
        == "holds violated holds violated holds holds violated violated violated"
    )
    run = [state.inputs["x"] for state in findings[3].counterexample.states]
    assert run == pytest.approx([3, 2, 1, 0.5, 0.25, 0.125], abs=0.01) and run[-1] < 0.126
    assert "step 5" in findings[3].summary
    (halving,) = collect_findings(
        tmp_path,
        HALVE,
        [{"when": "x <= 1", "steps": 3, "always": "x <= 2"}],
        plant={"x": "x + y"},
        picture_seconds=20,
    )
    exact = np.outer(0.5 ** np.arange(4), [-1, 1])
    assert halving.tube.bounds["x"] == pytest.approx(exact, abs=0.04)


def test_disturbances_are_new_at_each_step_and_ranges_bind_only_the_first(tmp_path):
    """x tends to 0.2 at worst, and `odometer` gains 1 in each step."""
    start = {"when": "x == 0 and odometer == 0", "steps": 3}
    findings = collect_findings(
        tmp_path,
        HALVE,
        [
            start | {"always": "x <= 0.176"},
            start | {"always": "x <= 0.174"},
            start | {"always": "x - before <= 0.174"},  # needs a push one way, then the other
            start | {"always": "odometer <= 2.5"},
            {"invariant": "abs(x) <= 0.21"},
        ],
        states={"odometer": {"range": [0, 1]}, "before": {"range": [0, 0]}},
        disturbances={"wind": {"range": [-0.1, 0.1]}},
        plant={"x": "x + y + wind", "odometer": "odometer + 1", "before": "x"},
    )
    assert format_verdicts(findings) == "holds violated violated violated violated"
    assert "odometer from step 2" in " ".join(findings[0].notes)
    assert "odometer at step 2" in " ".join(findings[3].notes)


def test_constant_set_point_causes_no_numerical_tie(tmp_path):
    findings = collect_findings(
        tmp_path,
        build_dense_model([([[-0.5, 0.5]], [0])]),
        [{"invariant": "abs(a - b) <= 1"}, {"steps": 3, "always": "b <= 1"}],
        inputs=SQUARE | {"a": {"range": [-3, 3]}},
        plant={"a": "a + y", "b": "b"},
    )
    assert format_verdicts(findings) == "holds holds"


def test_tube_and_verdicts_match_simulation(tmp_path):
    layers = draw_layers(5, [2, 8, 8, 1])
    state = GRID[::4, ::4].reshape(-1, 2)
    runs = []
    for _ in range(7):
        runs.append(state)
        (a, b) = state.T
        u = evaluate_layers(layers, state)[:, 0].clip(-0.5, 0.5)
        state = np.c_[a + 0.1 * b, 0.9 * b + 0.3 * u]
    runs = np.array(runs)
    peak = runs[..., 0].max()
    holds, fails = collect_findings(
        tmp_path,
        build_dense_model(layers),
        [{"steps": 6, "always": f"a <= {peak + margin}"} for margin in (0.01, -0.01)],
        inputs=SQUARE,
        plant={"a": "a + 0.1 * b", "b": "0.9 * b + 0.3 * clip(y, -0.5, 0.5)"},
        picture_seconds=0.2,
    )
    assert format_verdicts([holds, fails]) == "holds violated"
    for k, name in enumerate("ab"):
        low, high = holds.tube.bounds[name].T
        assert (low <= runs[..., k].min(axis=1)).all() and (runs[..., k].max(axis=1) <= high).all()
    for now, then in zip(
        fails.counterexample.states, fails.counterexample.states[1:], strict=False
    ):
        a, b = now.inputs.values()
        u = evaluate_layers(layers, np.array([a, b]))[0].clip(-0.5, 0.5)
        assert [*then.inputs.values()] == pytest.approx([a + 0.1 * b, 0.9 * b + 0.3 * u], abs=1e-6)


def test_map_matches_grid_samples(tmp_path):
    layers = draw_layers(3, [2, 12, 12, 1])
    centres = (np.arange(240) + 0.5) / 120 - 1
    grid = np.stack(np.meshgrid(centres, centres, indexing="ij"), -1)
    values = evaluate_layers(layers, grid)[..., 0]
    limit = np.median(values)
    requirement = {"when": "a + b <= 1", "then": f"y <= {limit}", "map": ["b", "a"]}
    (finding,) = collect_findings(
        tmp_path, build_dense_model(layers), [requirement], inputs=SQUARE, picture_seconds=20
    )
    fails = ((values > limit) & (grid.sum(axis=-1) <= 1)).T
    safe, unsafe = finding.map.pixels > 1 - 1e-9
    assert not (safe & fails).any() and not (unsafe & ~fails).any() and (safe | unsafe).mean() > 0.9
    assert finding.map.shares["unsafe"] == pytest.approx(fails.mean(), abs=0.004)
    assert finding.map.shares["undecided"] < 2e-3
    assert sum(finding.map.shares.values()) == pytest.approx(1)


def test_map_selects_relevant_axes(tmp_path):
    """a + c > 1 on an eighth of the square, whatever b is."""
    model = build_dense_model([([[1, 0, 1]], [0])])
    inputs = SQUARE | {"c": {"range": [-1, 1]}}
    (finding,) = collect_findings(
        tmp_path, model, [{"then": "y <= 1"}], inputs=inputs, picture_seconds=20
    )
    assert finding.map.axes == ("a", "c")
    assert finding.map.shares["unsafe"] == pytest.approx(1 / 8, abs=1e-3)


@pytest.mark.parametrize(
    "name", ["sb3_dict", "sb3_sac", "sb3_ppo_continuous_dynamo", "torch_side_file", "torch_float64"]
)
def test_exported_models_are_composed_as_they_run(name):
    path = ROOT / f"tests/fixtures/{name}.onnx"
    model = verifier.load_model(path)
    point = np.linspace(0.1, 0.6, model.network.input_count)
    value_range = verifier.output_range(path, "y[0]", lower=point, upper=point, gap=0.01)[
        "y[0]"
    ].range
    assert value_range.low <= model.run(point)[0] <= value_range.high <= value_range.low + 0.02


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
@pytest.mark.parametrize("start", [[-1, 1], [0.5, 1]])
def test_tube_contains_trajectories_with_positive_first_state(tmp_path, activation, start):
    """The first bounded term is the input x. It must not be taken for the constraint x <= 0."""
    model = build_dense_model(draw_layers(2, [1, 6, 6, 1]), activation)
    requirement = {"steps": 2, "always": "x <= 99"}
    system = {"inputs": {"x": {"range": start}}, "plant": {"x": "x / 2 + y"}}
    (finding,) = collect_findings(tmp_path, model, [requirement], **system)
    controller = verifier.load_model(model)
    states = np.linspace(*start, 41)
    for lower, upper in finding.tube.bounds["x"]:
        assert lower <= states.min() and states.max() <= upper
        states = states / 2 + np.concatenate([controller.run(state) for state in states[:, None]])
