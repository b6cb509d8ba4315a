"""Local functions and opset imports, compared with onnxruntime on the original model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, parser

from verifier import InputError
from verifier.network.model import flatten_variables, load_model
from verifier.network.onnx.loading import read_model

OPSETS = '"": 17, "local": 1'
WITH_DEFAULT = "F <a: float = 0.5> (i) => (o) { o = LeakyRelu <alpha: float = @a> (i) }"
WITHOUT_DEFAULT = "F <a> (i) => (o) { o = LeakyRelu <alpha: float = @a> (i) }"
FORWARDING = "G <%s> (i) => (o) { o = local.F <a: float = @b> (i) }"
CLIP = "F (i, low, high) => (o) { o = Clip (i, low, high) }"
SOFTMAX = "F (i) => (o) { o = Softmax <axis = 0> (i) }"
SCALER = "ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]>"
# Some are far outside the range of the points that loading compares.
POINTS = np.array([[-1000, 2], [3, -0.5], [1000, -1000]], np.float32)


def make_if(then_operator):
    return f"""
        zero = Constant <value = float {{0}}> ()  total = ReduceSum <keepdims = 0> (i)
        c = Less (total, zero)
        o = If (c) <then_branch = t () => (float[1,2] r) {{ r = {then_operator} (i) }},
                    else_branch = e () => (float[1,2] r) {{ r = Neg (i) }}>"""


def parse_model(body, *functions, opsets=OPSETS, function_opsets=OPSETS):
    header = f'<domain: "local", opset_import: [{function_opsets}]>'
    definitions = "\n".join(text if text[0] == "<" else header + text for text in functions)
    graph = f"main (float[1,2] x) => (float[1,2] y) {{ {body} }}"
    return parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {graph} {definitions}")


def run_onnxruntime(model, point):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": point[None]})[0].ravel()


CASES = {
    "default": parse_model("y = local.F (x)", WITH_DEFAULT),
    "two calls": parse_model("t = local.F <a = 0.25> (x)  y = local.F (t)", WITH_DEFAULT),
    "unresolved reference": parse_model("y = local.F (x)", WITHOUT_DEFAULT),
    "inner default": parse_model("y = local.G (x)", WITH_DEFAULT, FORWARDING % "b"),
    "outer default": parse_model("y = local.G (x)", WITH_DEFAULT, FORWARDING % "b: float = 0.25"),
    "no default": parse_model("y = local.G (x)", WITHOUT_DEFAULT, FORWARDING % "b"),
    "tensor default": parse_model(
        "y = local.F (x)",
        "F <a: tensor = float {100}> (i) => (o) "
        '{ high = Constant <value: tensor = @a> ()  o = Clip (i, "", high) }',
    ),
    "default in a subgraph": parse_model(
        "y = local.F (x)",
        f"F <a: float = 0.5> (i) => (o) {{ {make_if('LeakyRelu <alpha: float = @a>')} }}",
    ),
    "call in a function's subgraph": parse_model(
        "y = local.G (x)",
        WITH_DEFAULT,
        f"G <b> (i) => (o) {{ {make_if('local.F <a: float = @b>')} }}",
    ),
    "call in a subgraph": parse_model(
        f"i = Identity (x) {make_if('local.F')} y = Identity (o)", WITH_DEFAULT
    ),
    "overload": parse_model(
        "t = local.F:other (x)  y = local.F (t)",
        WITH_DEFAULT,
        '<domain: "local", overload: "other", opset_import: ["": 17]> '
        + WITH_DEFAULT.replace("0.5", "-2.0"),
    ),
    "omitted last inputs": parse_model("y = local.F (x)", CLIP),
    "omitted inner input": parse_model(
        'low = Constant <value = float {100}> ()  y = local.F (x, "", low)', CLIP
    ),
    "omitted output": parse_model(
        '"", y = local.F (x)', "F (i) => (o, p) { o = Neg (i)  p = Relu (o) }"
    ),
    "colliding names": parse_model(
        "t__1 = Abs (x)  t = local.F (x)  y = Add (t, t__1)",
        "F (i) => (o) { t = Neg (i)  x = Relu (t)  o = Add (x, i) }",
    ),
    "built-in operator of the same name": parse_model(
        "y = Relu (x)", '<domain: "", opset_import: ["": 17]> Relu (i) => (o) { o = Neg (i) }'
    ),
    "older function opset": parse_model("y = local.F (x)", WITH_DEFAULT, function_opsets='"": 11'),
    "newer function opset": parse_model("y = local.F (x)", WITH_DEFAULT, function_opsets='"": 21'),
    "default domain only in a function": parse_model(
        "y = local.F (x)", WITH_DEFAULT, opsets='"local": 1'
    ),
    "ml only in a function": parse_model(
        "y = local.F (x)", f"F (i) => (o) {{ o = {SCALER} (i) }}", function_opsets='"ai.onnx.ml": 1'
    ),
    "ml alone": parse_model(f"y = {SCALER} (x)", opsets='"ai.onnx.ml": 1'),
}


@pytest.mark.parametrize("name", CASES)
def test_network_equals_onnxruntime(name):
    model = load_model(CASES[name])
    values = model.network.evaluate(POINTS.astype(float))[flatten_variables(model.outputs)].T
    expected = [run_onnxruntime(CASES[name], point) for point in POINTS]
    np.testing.assert_allclose(values, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("opsets", "function_opset"),
    [('"": 17', 11), ('"": 11', 17), ('"": 11, "": 17', 11), ('"": 17, "ai.onnx": 11', 17)],
)
def test_body_has_the_last_opset_that_the_model_imports(opsets, function_opset):
    """Softmax normalises one axis from opset 13, and all the remaining axes before it."""
    model = parse_model(
        "y = local.F (x)",
        SOFTMAX,
        opsets=f'{opsets}, "local": 1',
        function_opsets=f'"": {function_opset}',
    )
    inlined = read_model(model).proto
    assert [opset.domain for opset in inlined.opset_import] == ["", "local"]
    assert (run_onnxruntime(inlined, POINTS[1]) == run_onnxruntime(model, POINTS[1])).all()


def test_onnxruntime_gets_the_original_functions():
    model = CASES["outer default"]
    assert read_model(model).serialised == model.SerializeToString()
    with_hidden = onnx.load_model_from_string(read_model(model, hidden=["x"]).serialised)
    assert with_hidden.functions == model.functions
    assert len(model.functions) == 2


def make_call_chain(depth, body):
    """F0 is a ReLU, and each further function has `body`, in which CALL is the previous one."""
    bodies = ["o = Relu (i)", *(body.replace("CALL", f"local.F{k}") for k in range(depth - 1))]
    functions = [f"F{k} (i) => (o) {{ {text} }}" for k, text in enumerate(bodies)]
    return parse_model(f"y = local.F{depth - 1} (x)", *functions)


def make_repeated_constant():
    model = make_call_chain(14, "t = CALL (i)  o = CALL (t)")
    constant = helper.make_node("Constant", [], ["unused"], value_string=bytes(2**20))
    model.functions[0].node.append(constant)
    return model


def make_nested_ifs(depth):
    model = parse_model("y = Relu (x)")
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (parse_model("y = local.F (x)", "F (i) => (o) { o = local.F (i) }"), "'F' is recursive"),
        (make_call_chain(60, "t = CALL (i)  o = CALL (t)"), "limit of 1,000,000 nodes"),
        (make_repeated_constant(), "past the limit .* bytes"),
        (make_call_chain(101, "o = CALL (i)"), "limit of 100 nested calls"),
        (make_call_chain(34, make_if("CALL")), "limit of 32 nested subgraphs"),
        (make_nested_ifs(40), "limit of 32 nested subgraphs"),
        (parse_model("y = local.F (x, x)", WITH_DEFAULT), "more inputs or outputs"),
        (parse_model("y = local.F:missing (x)", WITH_DEFAULT), "not supported"),
        (parse_model("y = local.F (x)", WITH_DEFAULT, WITHOUT_DEFAULT), "onnxruntime refuses"),
        (parse_model("y = LeakyRelu <alpha: float = @a> (x)"), "LeakyRelu.*reference"),
        (parse_model("y = local.F <a: float = @b> (x)", WITH_DEFAULT), "LeakyRelu.*reference"),
        (
            parse_model(
                "y = local.F <g = t () => (float[1,2] r) { r = Abs (x) }> (x)",
                "F <g> (i) => (o) { c = Constant <value = bool {1}> () "
                "o = If (c) <then_branch: graph = @g, else_branch: graph = @g> }",
            ),
            "attribute 'g' is a graph",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_its_cause(model, cause):
    with pytest.raises(InputError, match=cause):
        load_model(model)


def test_nesting_at_the_limits_is_inlined():
    assert len(read_model(make_call_chain(100, "o = CALL (i)")).proto.graph.node) == 1
    assert not read_model(make_call_chain(33, make_if("CALL"))).proto.functions
