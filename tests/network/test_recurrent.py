"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from onnx.helper import make_node
from support.layers import assert_certified_verdicts, assert_encloses_runtime, build_layer_model

import verifier
from verifier import InputError

SHAPE = 3, 2, 2  # steps, batch and features; the hidden size is 2 too
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
BIDIRECTIONAL = {"direction": "bidirectional"}
CASES = [
    *((operator, "", {}) for operator in GATE_COUNTS),
    *((operator, "bias state lengths", BIDIRECTIONAL) for operator in GATE_COUNTS),
    *(
        (operator, "bias variable", {"direction": "reverse", "clip": 0.5})
        for operator in GATE_COUNTS
    ),
    ("RNN", "bias", {"activations": ["Relu"]}),
    ("GRU", "bias", {"linear_before_reset": 1}),
    ("GRU", "bias state", {"linear_before_reset": 1, "activations": ["Tanh", "Relu"]}),
    ("LSTM", "bias state peepholes", BIDIRECTIONAL),
    ("LSTM", "peepholes", {"input_forget": 1}),
    (
        "LSTM",
        "bias",
        {
            "activations": ["HardSigmoid", "LeakyRelu", "Affine"],
            "activation_alpha": [0.2, 0.1, 0.7],
            "activation_beta": [0.5, 0.3],
        },
    ),
]


def build_recurrent(operator, options, attributes, dtype=np.float32):
    rng = np.random.default_rng(0)
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = 2 * GATE_COUNTS[operator]
    constants = {name: rng.normal(size=(directions, rows, 2)) for name in "wr"}
    optional = {
        "bias": rng.normal(size=(directions, 2 * rows)),
        "lengths": np.int32([2, 3]),
        "state": rng.normal(size=(directions, 2, 2)),
        "peepholes": rng.normal(size=(directions, 6)),
    }
    constants |= {name: value for name, value in optional.items() if name in options}
    names = ["bias", "lengths", "state", *(["state", "peepholes"] if operator == "LSTM" else [])]
    inputs = [name if name in options else "" for name in names]
    nodes = []
    if "variable" in options:
        nodes.append(make_node("ReduceMean", ["x"], ["mean"], axes=[0]))
        inputs[2] = "mean"
    outputs = ["y", "h", "c"][: 2 + (operator == "LSTM")]
    nodes.append(
        make_node(operator, ["x", "w", "r", *inputs], outputs, hidden_size=2, **attributes)
    )
    return build_layer_model(nodes, SHAPE, dtype, 17, outputs[::-1], **constants)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("operator", "options", "attributes"), CASES)
def test_enclosure_holds_runtime_values(operator, options, attributes, dtype):
    rng = np.random.default_rng(1)
    points = [rng.normal(0, scale, SHAPE) for scale in (1e-3, 1, 5, 100)]
    model = build_recurrent(operator, options, attributes, dtype)
    assert_encloses_runtime(model, points, 0.05 if dtype == np.float32 else np.inf)


@pytest.mark.parametrize("operator", GATE_COUNTS)
def test_verdicts_are_certified(operator, tmp_path):
    assert_certified_verdicts(build_recurrent(operator, "bias", {}), np.cos(range(12)), tmp_path)


def test_unsupported_activation_is_named():
    with pytest.raises(InputError, match=r"\(RNN\): the activation ThresholdedRelu"):
        verifier.load_model(build_recurrent("RNN", "", {"activations": ["ThresholdedRelu"]}))
