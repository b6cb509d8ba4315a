"""A condition on onnxruntime's probabilities or labels implies its rewritten form on logits."""

from itertools import permutations

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from support.models import build_graph_model

from verifier import InputError, box_property, load_model, robustness, verify
from verifier.network.model import flatten_variables
from verifier.spec.classes import rewrite_on_logits
from verifier.spec.formula import Atom, is_satisfied
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

OUTPUT_LAYERS = {
    "softmax": [node("Softmax", ["x"], ["y"])],
    "log": [node("LogSoftmax", ["x"], ["y"])],
    "argmax": [node("ArgMax", ["x"], ["y"], axis=1)],
    "argmin": [node("ArgMin", ["x"], ["y"], axis=1, select_last_index=1)],
    "softmax argmax": [node("Softmax", ["x"], ["p"]), node("ArgMax", ["p"], ["y"], axis=1)],
    "log argmax": [node("LogSoftmax", ["x"], ["p"]), node("ArgMax", ["p"], ["y"], axis=1)],
    "normalised softmax": [
        node("ReduceLogSumExp", ["x"], ["total"], axes=[-1]),
        node("Sub", ["x", "total"], ["shifted"]),
        node("Softmax", ["shifted"], ["y"]),
    ],
}


def build_classifier(name, class_count=3, element_type=TensorProto.FLOAT):
    model = build_graph_model(OUTPUT_LAYERS[name], {"x": [1, class_count]})
    model.graph.input[0].type.tensor_type.elem_type = element_type
    return load_model(model)


def generate_edge_case_logits(dtype):
    """Yield two nearly equal logits, and a third near each rounding and underflow threshold."""
    rng = np.random.default_rng(0)
    for gap in (0, 1, -3, 9, 16, 17.5, 60, 86, 88, 102, 105, 700, 744, 3e4):
        for difference in (0, 2**-26, 2**-23, 1e-5, 1e-3, 0.5):
            logits = rng.choice([0, 0.1, -50]) + np.array([0, difference, gap])
            yield rng.permutation(logits).astype(dtype).astype(float)


def list_tight_atoms(name, outputs):
    """Return atoms that `outputs` satisfy, mostly with equality."""
    if "arg" in name:
        return [((0,), (sign,), -sign * outputs[0]) for sign in (1.0, -1.0)]
    atoms = [((k,), (sign,), -sign * y) for k, y in enumerate(outputs) for sign in (1.0, -1.0)]
    for a, b in permutations(range(3), 2):
        atoms += [((a, b), (1.0, -1.0), shift) for shift in (0.0, outputs[b] - outputs[a])]
    if name != "log":
        atoms.append(((0, 1, 2), (2.0, -1.0, 0.5), -np.dot([2, -1, 0.5], outputs)))
    return [atom for atom in atoms if abs(atom[2]) < 600 and is_satisfied(Atom(*atom), outputs)]


@pytest.mark.parametrize("element_type", ["FLOAT16", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("name", OUTPUT_LAYERS)
def test_runtime_outputs_imply_rewritten_condition(name, element_type):
    model = build_classifier(name, element_type=getattr(TensorProto, element_type))
    variables = flatten_variables(model.outputs).tolist()
    for logits in generate_edge_case_logits(model.inputs[0].dtype):
        for columns, *rest in list_tight_atoms(name, model.run(logits).tolist()):
            atom = Atom(tuple(variables[k] for k in columns), *rest)
            assert is_satisfied(rewrite_on_logits(atom, model.network), logits.tolist()), (
                logits,
                atom,
            )


@pytest.mark.parametrize(("name", "third"), [("softmax", 200), ("log", 1e9)])
def test_tie_far_below_top_class_is_counterexample(name, third):
    prop = box_property([1, 0, third], [2, 0.5, third], ensure="y[0] > y[1]")
    assert verify(build_classifier(name), prop, 30).verdict == "sat"


@pytest.mark.parametrize(
    ("name", "ensure", "verdict"),
    [
        ("softmax", "y[0] <= 0.89", "unsat"),  # sigmoid(2) = 0.881
        ("softmax", "y[0] <= 0.87", "sat"),
        ("softmax", "0 <= y[1] <= 1", "unsat"),
        ("softmax", "0.99 <= y[0] + y[1] <= 1.01", "unsat"),
        ("log", "y[0] >= -2.13", "unsat"),
        ("log", "y[0] >= -2.12", "sat"),
        ("log", "y[0] - y[1] <= 2.01", "unsat"),
        ("log", "y[0] <= 0", "unsat"),
    ],
)
def test_two_class_probability_thresholds_are_decided(name, ensure, verdict):
    prop = box_property([-1, -1], [1, 1], ensure=ensure)
    assert verify(build_classifier(name, 2), prop, 30).verdict == verdict


def test_softmax_robustness_has_one_disjunct_per_other_class():
    assert (
        len(
            build_problem(
                bind_query(robustness(np.arange(10), 0.1), build_classifier("softmax", 10))
            )
        )
        == 9
    )


@pytest.mark.parametrize("ensure", ["y[0] <= x[0]", "y[0] ** 2 <= 1"])
def test_label_as_a_number_is_rejected(ensure):
    with pytest.raises(InputError, match="label may be compared only with numbers"):
        verify(build_classifier("argmax"), box_property([0] * 3, [1] * 3, ensure=ensure))
