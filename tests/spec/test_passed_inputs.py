import numpy as np
import pytest
from onnx import helper
from support.models import build_graph_model, format_vnnlib

import verifier

ROUNDED = float(np.float32(0.1))  # just above 0.1


def verify_identity(box, *assertions):
    model = build_graph_model([helper.make_node("Identity", ["x"], ["y"])], {"x": [1, 1]})
    return verifier.verify(model, verifier.parse_vnnlib(format_vnnlib([box], 1, *assertions)))


@pytest.mark.parametrize(
    "assertion", ["(> Y_0 0.1)", f"(>= Y_0 {ROUNDED})", "(or (>= Y_0 0.1000000001) (<= Y_0 0))"]
)
@pytest.mark.parametrize("box", [(0.1, 0.1), (0.0999999999, 0.1)])
def test_passed_input_is_rounded_where_its_box_has_no_float(box, assertion):
    result = verify_identity(box, assertion)
    assert result.verdict == "sat"
    assert result.counterexample.outputs == (ROUNDED,)


def test_passed_input_is_rounded_in_one_disjunct():
    pinned = "(and (>= X_0 0.1) (<= X_0 0.1) (> Y_0 0.1))"
    assert verify_identity((0, 1), f"(or {pinned} (> Y_0 2))").verdict == "sat"


@pytest.mark.parametrize(("box", "assertion"), [((0.1, 0.1), "(> Y_0 0.2)"), ((0, 1), "(> Y_0 1)")])
def test_passed_input_is_still_proved(box, assertion):
    assert verify_identity(box, assertion).verdict == "unsat"


@pytest.mark.parametrize("operator", ["Relu", "Max"])
def test_threshold_is_not_propagated_to_a_rounded_input(operator):
    operands = ["x", "floor"] if operator == "Max" else ["x"]
    nodes = [helper.make_node(operator, operands, ["y"])]
    model = build_graph_model(nodes, {"x": [1, 1]}, constants={"floor": 0.0625})
    query = verifier.parse_vnnlib(format_vnnlib([(0.1, 0.1)], 1, f"(>= Y_0 {ROUNDED})"))
    assert verifier.verify(model, query).verdict == "sat"


def test_gate_does_not_pass_a_threshold_to_a_rounded_input():
    nodes = [
        helper.make_node("Greater", ["x", "zero"], ["is_positive"]),
        helper.make_node("Where", ["is_positive", "x", "zero"], ["y"]),
    ]
    model = build_graph_model(nodes, {"x": [1, 1]}, constants={"zero": 0.0})
    query = verifier.parse_vnnlib(format_vnnlib([(0.1, 0.1)], 1, f"(>= Y_0 {ROUNDED})"))
    assert verifier.verify(model, query).verdict == "sat"


def test_gate_decides_on_the_rounded_input():
    nodes = [
        helper.make_node("GreaterOrEqual", ["x", "limit"], ["is_high"]),
        helper.make_node("Where", ["is_high", "limit", "zero"], ["y"]),
    ]
    model = build_graph_model(nodes, {"x": [1, 1]}, constants={"zero": 0.0, "limit": ROUNDED})
    query = verifier.parse_vnnlib(format_vnnlib([(0.1, 0.1)], 1, "(>= Y_0 0.05)"))
    assert verifier.verify(model, query).verdict == "sat"
