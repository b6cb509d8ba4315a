"""Properties against their models: VNN-LIB's corner cases, Python and YAML."""

from itertools import permutations

import numpy as np
import pytest
from onnx.helper import make_node as node
from support.models import build_dense_model, build_graph_model, draw_layers, format_vnnlib

from verifier import (
    InputError,
    Settings,
    box_property,
    load_property,
    parse_vnnlib,
    robustness,
    verify,
)

DIFFERENCE = build_dense_model([([[1, -1]], [0])])
IDENTITY = build_dense_model([(np.eye(2), [0, 0])])
SQUARE = [(0, 1)] * 2


def get_verdict(model, text):
    return verify(model, parse_vnnlib(text), 30, Settings(attack=False)).verdict


@pytest.mark.parametrize("order", list(permutations(["(>= Y_0 0.9)", "(>= Y_0 2)", "(< Y_0 -2)"])))
def test_reachable_disjunct_is_found_at_any_index(order):
    assert get_verdict(DIFFERENCE, format_vnnlib(SQUARE, 1, f"(or {' '.join(order)})")) == "sat"


def test_empty_box_is_unsat_with_warning():
    result = verify(DIFFERENCE, parse_vnnlib(format_vnnlib([(1.5, 0.5), (0, 1)], 1)))
    assert result.verdict == "unsat"
    assert "no input meets" in result.warnings[0]


def test_cancelled_variable_on_point_box_is_sat():
    assert (
        get_verdict(DIFFERENCE, format_vnnlib([(5, 5), (0.1, 0.1)], 1, "(= (- X_0 X_0) 0)"))
        == "sat"
    )


def test_strictness_decides_tie():
    model = build_dense_model([([[1]], [0]), ([[-1]], [0])])
    assert get_verdict(model, format_vnnlib([(-1, 1)], 1, "(>= Y_0 0)")) == "sat"
    assert get_verdict(model, format_vnnlib([(-1, 1)], 1, "(> Y_0 0)")) == "unsat"


def test_linear_input_constraints_are_enforced():
    assert (
        get_verdict(DIFFERENCE, format_vnnlib(SQUARE, 1, "(<= X_0 X_1)", "(>= Y_0 0.1)")) == "unsat"
    )


def declare_network(name, inputs="real [2]", outputs="real [1]", extra=""):
    tensors = f"(declare-input {name}x {inputs}) (declare-output {name}y {outputs})"
    return f"(declare-network {name} {extra} {tensors})"


def format_two_network_query(relation, unsafe):
    same = "".join(f"(assert (<= 0 fx[{k}] 1)) (assert (== fx[{k}] gx[{k}]))" for k in (0, 1))
    return f"{declare_network('f')}{declare_network('g', extra=relation)}{same}(assert {unsafe})"


def test_network_equals_permuted_copy_but_not_shifted_copy():
    (w, b), (v, c) = layers = draw_layers(0, [2, 4, 1])
    text = format_two_network_query(
        "(isomorphic-to f)", "(or (> (- fy[0] gy[0]) 0.01) (> (- gy[0] fy[0]) 0.01))"
    )
    for shift, expected in ((0, "unsat"), (0.02, "sat")):
        copy = build_dense_model([(w[::-1], b[::-1]), (v[:, ::-1], c + shift)])
        assert get_verdict({"f": build_dense_model(layers), "g": copy}, text) == expected
    with pytest.raises(InputError, match="does not have the same graph"):
        get_verdict({"f": build_dense_model(layers), "g": DIFFERENCE}, text)


def test_equal_to_network_needs_no_separate_model():
    text = format_two_network_query("(equal-to f)", "(>= (- fy[0] gy[0]) 1)")
    assert get_verdict({"f": DIFFERENCE}, text) == "unsat"
    assert get_verdict({"f": DIFFERENCE, "g": DIFFERENCE}, text) == "unsat"
    with pytest.raises(InputError, match="their models differ"):
        get_verdict({"f": DIFFERENCE, "g": IDENTITY}, text)
    with pytest.raises(InputError, match="needs exactly these networks: f=MODEL"):
        get_verdict({"f": DIFFERENCE, "h": DIFFERENCE}, text)


def test_labels_of_two_networks_are_compared():
    def build_argmax_model(bias):
        nodes = [node("Add", ["x", "b"], ["z"]), node("ArgMax", ["z"], ["y"])]
        return build_graph_model(nodes, {"x": [2]}, constants={"b": [bias, 0.0]})

    text = format_two_network_query("", "(!= fy[0] gy[0])")
    assert get_verdict({"f": build_argmax_model(2), "g": build_argmax_model(3)}, text) == "unsat"
    assert get_verdict({"f": build_argmax_model(2), "g": build_argmax_model(0)}, text) == "sat"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (
            declare_network("f", "real [5]", "real [6]"),
            "declares 5 input elements for fx, but there are 6",
        ),
        (declare_network("f", "real [6]", "real [1]"), "declares 1 output elements"),
        (declare_network("f", "real [3,2]", "real [6]"), r"fx as \[3, 2\], but it is \[1, 2, 3\]"),
        (declare_network("f", "float64 [6]", "real [6]"), "fx as float64, but it is float32"),
        (declare_network("f", extra='(declare-hidden h real [1] "absent")'), "the tensor 'absent'"),
        (declare_network("f", "real [2,3]", "real [6]"), r"input fx\[0,0\] has no lower bound"),
    ],
)
def test_mismatched_declaration_is_rejected(declared, message):
    with pytest.raises(InputError, match=message):
        get_verdict(build_graph_model([node("Relu", ["x"], ["y"])], {"x": [1, 2, 3]}), declared)


@pytest.mark.parametrize(
    ("ensure", "assume", "expected"),
    [
        ("-1.1 < y[0] < 1.1", (), "unsat"),
        ("y[0] <= 0.1", (), "sat"),
        ("y[0] <= 0.1", "x[0] <= x[1]", "unsat"),
        (["y[0] < 2", "not (y[0] / 2 > 0.3 or x[0] > 3)"], ["2 * x[0] - 1 <= 0"], "unsat"),
    ],
)
def test_python_conditions_are_decided(ensure, assume, expected):
    prop = box_property([0, 0], [1, 1], ensure=ensure, assume=assume)
    assert verify(DIFFERENCE, prop, 30).verdict == expected


@pytest.mark.parametrize(
    ("ensure", "message"),
    [
        ("y[0] / x[0] < 1", "a divisor must be a constant"),
        ("sin(y[0]) < 1", "is not made of"),
        ("y[0]", "not a comparison"),
        ("x[2] < 1", "past the 2 inputs"),
        ("y[1] < 1", "past the model's 1 outputs"),
        ("y[0] <", "invalid syntax"),
        ("not " * 5000 + "y[0] < 1", "nested too deeply"),
        ("not " * 300 + "y[0] < 1", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_condition_is_rejected(ensure, message):
    with pytest.raises(InputError, match=message):
        verify(DIFFERENCE, box_property([0, 0], [1, 1], ensure=ensure))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"radius": 0.4}, "unsat"),
        ({"radius": 0.5}, "sat"),  # a tie violates robustness
        ({"radius": 0.1, "label": 1}, "sat"),
        ({"radius": 9, "clip": ([0.6, 0], [1, 0.5])}, "unsat"),
    ],
)
def test_robustness_respects_radius_label_and_clip(options, expected):
    assert verify(IDENTITY, robustness([1, 0], **options), 30).verdict == expected


@pytest.mark.parametrize(
    ("lower", "upper"),
    [([0, -1], [1, -10]), ([0, np.inf], [1, np.inf]), ([0, -np.inf], [1, -np.inf])],
)
def test_empty_box_raises_input_error(lower, upper):
    with pytest.raises(InputError, match="input 1 is empty"):
        box_property(lower, upper, ensure="y[0] < 1")


@pytest.mark.parametrize("clip", [(), (0,), ([0, 0, 0], 1), (1, 0)])
def test_invalid_clip_raises_input_error(clip):
    with pytest.raises(InputError, match="clip"):
        robustness([1, 0], 0.1, clip=clip)


def write_and_load_property(directory, text, points="0,1,0\n"):
    (directory / "mes données.csv").write_bytes(points.encode())
    (directory / "property.yaml").write_bytes(text.encode())
    return load_property(directory / "property.yaml")


SWEEP = "robustness:\n  points: mes données.csv\n  radius: 1e-3\n  label_column: 0\n"


def test_yaml_and_csv_accept_bom_crlf_and_padding(tmp_path):
    text = "\ufeff\r\n" + (SWEEP + "  header: true\n").replace("\n", " \r\n")
    prop = write_and_load_property(
        tmp_path, text, '\ufefflabel,a,b,\r\n\r\n 1, "1.0" ,5E-1,\r\n,,,\r\n'
    )
    expected = robustness([1, 0.5], 0.001, 1)
    assert (prop.unsafe, prop.ranking) == (expected.unsafe, expected.ranking)


@pytest.mark.parametrize("delimiter", ";\t")
def test_points_accept_semicolons_and_tabs(tmp_path, delimiter):
    prop = write_and_load_property(tmp_path, SWEEP, delimiter.join(["0", "1.5", "2"]))
    assert prop.ranking.point == (1.5, 2)


def test_yaml_numbers_are_decimal(tmp_path):
    prop = write_and_load_property(tmp_path, "box: [[-1e1, 010]]\nensure: y[0] < 1")
    assert prop.unsafe == box_property([-10], [10], ensure="y[0] < 1").unsafe


def test_points_are_read_from_npy_file(tmp_path):
    np.save(tmp_path / "images.npy", np.arange(8).reshape(2, 2, 2))
    prop = write_and_load_property(
        tmp_path, "robustness: {points: images.npy, radius: 1, rows: [1], label: [0, 3]}"
    )
    assert (prop.ranking.point, prop.ranking.label) == ((4, 5, 6, 7), 3)


@pytest.mark.parametrize(
    ("text", "points", "message"),
    [
        (
            "box: [[0, 1]]\nensur: y[0] < 1",
            "",
            r"yaml:2: unknown key 'ensur'; did you mean 'ensure'",
        ),
        ("box: [[0, 1]]\nbox: [[0, 2]]", "", "yaml:2: key 'box' is given twice"),
        ("box: [[0, 1]\n", "", "yaml:2: "),
        ("box: [[0, 1:30]]\nensure: y[0] < 1", "", "yaml:1: box: .*valid number"),
        ("box: " + "[" * 99 + "]" * 99, "", "exceeds the limit"),
        ("box: &a [*a]", "", "exceeds the limit"),
        (SWEEP, "0;0,5;1\n", "csv:1: '0;0' in column 0 is not a number"),
        ("robustness:\n\tradius: 1", "", "line 2 has a tab"),
        ("name:\xa0a\nbox: []", "", "line 1 has a no-break space"),
        (SWEEP, "label,a\n0,1\n", "csv:1: .*'header: true'"),
        (SWEEP, "0,1,0\n0,1\n", "csv:2: has 2 numbers, not 3"),
        (SWEEP, "0,1,0\n0,nan,1\n", "csv:2: 'nan' in column 1"),
        (SWEEP, "0.5,1,0\n", "label that is not an integer"),
        (SWEEP, "0,1,0\n0,1,0\n", "contains 2 queries"),
        ("box: [[0, 100], [-1, -10]]\nensure: y[0] < 1", "", "yaml:1: box: .*input 1 is empty"),
        ("box: [[.inf, .inf]]\nensure: y[0] < 1", "", "yaml:1: box: .*input 0 is empty"),
        ("box: [[0, 1]]\nensure: []", "", "needs either 'box' and 'ensure'"),
        (SWEEP + "  rows: []", "0,1,0\n", "yaml:5: rows: the list is empty"),
        (SWEEP.replace("1e-3", "[]"), "0,1,0\n", "yaml:3: radius: the list is empty"),
        (SWEEP.replace("1e-3", "-1"), "0,1,0\n", "yaml:3: radius: .*greater than or equal to 0"),
        (SWEEP + "  clip: [1, 0]", "0,1,0\n", "outside clip"),
        (SWEEP + "  clip: [0, 0.5]", "0,1,0\n", "outside clip"),
    ],
)
def test_invalid_yaml_property_is_rejected(tmp_path, text, points, message):
    with pytest.raises(InputError, match=message):
        write_and_load_property(tmp_path, text, points)
