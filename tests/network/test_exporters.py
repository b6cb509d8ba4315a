"""Unedited exports, made by scripts/export_fixtures.py, load and verify."""

import shutil

import numpy as np
import pytest
from support.models import ROOT

from verifier import InputError, box_property, load_model, robustness, verify
from verifier.spec.query import bind_query

FIXTURES = ROOT / "tests" / "fixtures"
# Each model, and an output that is a plain number.
NUMERIC_OUTPUTS = {
    "torch_side_file": 0,
    "torch_float16": 1,
    "torch_float64": 1,
    "sklearn_regressor": 0,
    "sklearn_binary": 2,
    "sklearn_binary_zipmap": 1,
    "sb3_ppo_continuous": 0,
    "sb3_ppo_continuous_dynamo": 1,
    "sb3_ppo_discrete": 1,
    "sb3_sac": 0,
    "sb3_dict": 0,
}
CLASSIFIERS = [
    "torch_cnn_legacy",
    "torch_cnn_dynamo",
    "keras_cnn",
    "sklearn_binary",
    "sklearn_binary_zipmap",
    "sklearn_classes",
    "sklearn_classes_zipmap",
    "sklearn_text_labels",
]
LABEL_MODELS = [*CLASSIFIERS[3:], "sb3_ppo_discrete", "sb3_ppo_discrete_dynamo", "sb3_dqn"]
GATED = [f"gated_{k}_{e}" for k in ("skipping", "exits", "halting") for e in ("legacy", "dynamo")]


def load_fixture(name):
    model = load_model(FIXTURES / f"{name}.onnx")
    return model, np.linspace(0.9, -0.7, model.network.input_count)


def test_every_fixture_is_used_and_names_no_source_file():
    names = {path.stem for path in FIXTURES.glob("*.onnx")}
    assert names == {*NUMERIC_OUTPUTS, *CLASSIFIERS, *LABEL_MODELS, *GATED}
    assert not [path for path in FIXTURES.glob("*.onnx") if b".py" in path.read_bytes()]


@pytest.mark.parametrize(("name", "output"), NUMERIC_OUTPUTS.items())
def test_thresholds_around_the_sampled_maximum_are_decided(name, output):
    model, point = load_fixture(name)
    box = point - 0.2, point + 0.2
    samples = np.random.default_rng(0).uniform(*box, (300, len(point)))
    values = [model.run(sample)[output] for sample in samples]
    high = max(values)
    spread = np.ptp(values)
    above, below = (f"y[{output}] <= {high + shift * spread}" for shift in (1, -0.1))
    assert verify(model, box_property(*box, ensure=above), 30).verdict == "unsat"
    assert verify(model, box_property(*box, ensure=below), 30).verdict == "sat"


@pytest.mark.parametrize("name", [*CLASSIFIERS, "sb3_ppo_discrete", "sb3_dqn"])
def test_predicted_class_is_robust(name):
    model, point = load_fixture(name)
    assert verify(model, robustness(point, 1e-3), 30).verdict == "unsat"
    assert "sat" in {verify(model, robustness(point, 1e-3, k), 30).verdict for k in (0, 1)}


@pytest.mark.parametrize("name", LABEL_MODELS)
def test_predicted_label_is_verified(name):
    model, point = load_fixture(name)
    box = (point - 1e-3, point + 1e-3)
    label = model.run(point)[0]
    assert verify(model, box_property(*box, ensure=f"y[0] == {label}"), 30).verdict == "unsat"
    result = verify(model, box_property(*box, ensure=f"y[0] != {label}"), 30)
    assert (result.verdict, result.counterexample.outputs[0]) == ("sat", label)


def test_labels_read_as_their_number_or_their_alphabetical_index():
    first_is_largest = np.array([1.0, -1, -1])
    assert load_fixture("sklearn_classes")[0].run(first_is_largest)[0] == 10
    assert load_fixture("sklearn_text_labels")[0].run(first_is_largest)[0] == 2  # down, left, up


def test_log_probability_is_in_the_network_only_if_the_property_reads_it():
    model, point = load_fixture("sb3_ppo_continuous")
    sizes = [
        bind_query(box_property(point, point + 1, ensure=f"y[{index}] <= 0"), model).network.size
        for index in range(3)
    ]
    assert sizes == [25, 25, model.network.size]  # stored certificates refer to these 25 rows
    limit = model.run(point)[2] + 0.1
    assert (
        verify(model, box_property(point, point + 0.01, ensure=f"y[2] <= {limit}")).verdict
        == "unsat"
    )


def test_missing_or_short_side_file_is_named(tmp_path):
    path = shutil.copy(FIXTURES / "torch_side_file.onnx", tmp_path)
    with pytest.raises(InputError, match=r"side file.*torch_side_file\.onnx\.data"):
        load_model(path)
    (tmp_path / "torch_side_file.onnx.data").write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"side file|damaged"):
        load_model(path)


def test_nonlinear_nodes_that_give_only_a_shape_are_not_in_the_network():
    model, point = load_fixture("sb3_sac")
    query = bind_query(box_property(point, point + 1, ensure="y[0] <= 0"), model)
    assert query.network.size == 21  # stored certificates refer to these rows
