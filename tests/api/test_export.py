import re
import subprocess
import sys

import highspy
import numpy as np
import onnx
import pyomo.environ as pyo
import pyscipopt
import pytest
from support.models import ROOT, build_dense_model, draw_layers, format_vnnlib
from support.oracle import enumerate_network

import verifier


@pytest.mark.parametrize("ending", [".mps", ".lp"])
def test_the_exported_minimum_is_the_true_margin(tmp_path, ending):
    exact, path = enumerate_network(0), tmp_path / f"model{ending}"
    verifier.export(exact.model, exact.build_query("(or (>= Y_0 9) (<= Y_1 -9))"), path)
    scip = pyscipopt.Model()
    scip.hideOutput()
    scip.readProblem(str(path))
    scip.optimize()
    margin = min(9 - exact.outputs[:, 0].max(), exact.outputs[:, 1].min() + 9)
    assert scip.getObjVal() == pytest.approx(margin, abs=1e-4)
    values = {variable.name: scip.getVal(variable) for variable in scip.getVars()}
    outputs = verifier.load_model(exact.model).run(
        exact.vertices[0] * 0 + [values[f"X_{i}"] for i in range(3)]
    )
    assert [values["Y_0"], values["Y_1"]] == pytest.approx(outputs, abs=1e-4)


def test_each_disjunct_keeps_its_own_box(tmp_path):
    either = "(or (and (<= X_0 0.2) (>= Y_0 0.5)) (and (>= X_0 0.9) (<= Y_0 0.5)))"
    query = verifier.parse_vnnlib(format_vnnlib([(-1, 1)], 1, either))
    verifier.export(build_dense_model([([[1]], [0]), ([[1]], [0])]), query, tmp_path / "model.mps")
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.readModel(str(tmp_path / "model.mps"))
    highs.run()
    assert highs.getInfo().objective_function_value == pytest.approx(0.15)


def test_the_pyomo_block_models_the_network():
    exact, model = enumerate_network(0), pyo.ConcreteModel()
    model.network = verifier.pyomo_block(exact.model, exact.build_query("(>= Y_0 0)"))
    model.goal = pyo.Objective(expr=model.network.outputs[1] + model.network.inputs[0])
    pyo.SolverFactory("highs").solve(model)
    least = (exact.outputs[:, 1] + exact.vertices[:, 0]).min()
    assert pyo.value(model.goal) == pytest.approx(least, abs=1e-4)


def test_another_ending_is_refused(tmp_path):
    with pytest.raises(verifier.InputError, match=r"\.mps or \.lp"):
        verifier.export(
            enumerate_network(0).model,
            enumerate_network(0).build_query("(>= Y_0 0)"),
            tmp_path / "a.txt",
        )


@pytest.mark.parametrize("ending", [".mps", ".lp"])
def test_only_an_exported_milp_is_replaced(tmp_path, ending):
    exact, path = enumerate_network(0), tmp_path / f"model{ending}"
    verifier.export(exact.model, exact.build_query("(>= Y_0 0)"), path)
    first_contents = path.read_text()
    verifier.export(exact.model, exact.build_query("(>= Y_1 1)"), path)
    assert path.read_text() != first_contents
    path.write_text("min\n obj: +1 profit\nend\n")
    with pytest.raises(verifier.InputError, match="is not a MILP that Vesper exported"):
        verifier.export(exact.model, exact.build_query("(>= Y_0 0)"), path)
    assert "profit" in path.read_text()


EXPORT_WITH_SIZE_LIMIT = """
import resource, verifier
query = verifier.box_property([-1] * 3, [1] * 3, ensure="y[0] < 0")
for name in ("old.mps", "old.lp"):
    verifier.export("model.onnx", query, name)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for name in ("old.mps", "old.lp", "new.mps"):
    try:
        verifier.export("model.onnx", query, name)
    except verifier.InputError as error:
        print(error)
"""


def test_a_full_disk_is_an_error_and_leaves_no_partial_file(tmp_path):
    onnx.save(build_dense_model(draw_layers(0, [3, 20, 20, 1])), tmp_path / "model.onnx")
    command = [sys.executable, "-c", EXPORT_WITH_SIZE_LIMIT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.count("cannot be written in full") == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "old.lp", "old.mps"]
    assert (tmp_path / "old.mps").read_text().endswith("ENDATA\n")


def solve_at_point(block, point, output_index, sense=pyo.minimize):
    model = pyo.ConcreteModel()
    model.network = block.clone()
    for index, value in enumerate(point):
        model.network.inputs[index].fix(value)
    variables = model.network.outputs if len(block.outputs) else model.network.logits
    model.goal = pyo.Objective(expr=variables[output_index], sense=sense)
    pyo.SolverFactory("highs").solve(model)
    return model.network


@pytest.mark.parametrize("activation", ["Tanh", "Sigmoid"])
@pytest.mark.parametrize("radius", [0, 0.01, 2])
def test_smooth_outputs_are_within_their_error_bounds(activation, radius):
    model, point = (
        build_dense_model(draw_layers(2, [2, 4, 3, 2]), activation),
        np.array([0.5, -0.25]),
    )
    query = verifier.box_property(point - radius, point + radius, ensure="y[0] < 9")
    block, expected = verifier.pyomo_block(model, query), verifier.load_model(model).run(point)
    for index in range(2):
        assert block.output_errors[index] <= (0.01 if radius > 1 else 1e-4)
        for sense in (pyo.minimize, pyo.maximize):
            value = solve_at_point(block, point, index, sense).outputs[index].value
            assert abs(value - expected[index]) <= block.output_errors[index] + 1e-5


def test_an_error_above_the_target_gives_a_warning():
    model = build_dense_model(draw_layers(2, [2, 4, 1]), "Tanh")
    query = verifier.box_property([-2, -2], [2, 2], ensure="y[0] < 9")
    with pytest.warns(UserWarning, match="above max_error=1e-09"):
        block = verifier.pyomo_block(model, query, max_error=1e-9)
    assert 1e-9 < block.output_errors[0] < 1e-4


def load_classifier(name):
    model = verifier.load_model(ROOT / "tests" / "fixtures" / f"{name}.onnx")
    point = np.full(model.network.input_count, 0.25)
    return model, point, verifier.box_property(point - 0.5, point + 0.5, ensure="y[1] < 0.9")


def test_a_softmax_classifier_has_logits_and_no_outputs(tmp_path):
    model, point, query = load_classifier("sklearn_classes")
    block, (_, *probabilities) = verifier.pyomo_block(model, query), model.run(point)
    for index, meaning in enumerate(["class label", "Softmax"]):
        with pytest.raises(verifier.InputError, match=f"output {index} is .*{meaning}.*logits"):
            block.outputs[index]
    exponentials = np.exp([each.value for each in solve_at_point(block, point, 0).logits.values()])
    assert exponentials / exponentials.sum() == pytest.approx(probabilities, abs=1e-4)
    errors = verifier.export(model, query, tmp_path / "model.lp")
    assert errors == {f"logit_{index}": 0 for index in range(len(probabilities))}
    assert set(re.findall(r"Y_\d|logit_\d", (tmp_path / "model.lp").read_text())) == set(errors)


def test_a_binary_classifier_keeps_the_numbering_of_its_probabilities():
    model, point, query = load_classifier("sklearn_binary")
    block = solve_at_point(verifier.pyomo_block(model, query), point, 1)
    assert list(block.outputs) == [1, 2]
    for index in (1, 2):
        difference = block.outputs[index].value - model.run(point)[index]
        assert abs(difference) <= block.output_errors[index] + 1e-5


def test_hidden_tensors_are_not_outputs():
    query = verifier.parse_vnnlib("""(vnnlib-version <2.0>)
    (declare-network f (declare-input X real [1,1]) (declare-hidden H real [1,1] "z0")
      (declare-output Y real [1,1]))
    (assert (and (>= X[0,0] 0.0) (<= X[0,0] 1.0) (>= H[0,0] 0.5)))""")
    block = verifier.pyomo_block(build_dense_model([([[1]], [0]), ([[2]], [3])]), query)
    assert solve_at_point(block, [1], 0).outputs.extract_values() == {0: pytest.approx(5)}
