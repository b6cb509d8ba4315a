"""The onnx package's own node tests, as an independent check of every supported operator."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from verifier import InputError
from verifier.network.model import flatten_variables
from verifier.network.onnx.lowering import lower_model
from verifier.network.onnx.rules import RULES
from verifier.network.runtime import find_newest_opset, open_session, run_session

# The package has no case for these, or none with finite inputs. Other tests cover them.
OPERATORS_WITHOUT_CASES = {"Cast", "Scaler", "ZipMap", "If", "Where", "Not", "And", "Or", "Trilu"}
NEWEST_OPSET = find_newest_opset()
MODULES = {
    "ArrayFeatureExtractor": "ai_onnx_ml.array_feature_extractor",
    "BatchNormalization": "batch_normalization",
    "ReduceLogSum": "reduce_log_sum",
    "ReduceLogSumExp": "reduce_log_sum_exp",
    "InstanceNormalization": "instance_normalization",
    "GreaterOrEqual": "greater_or_equal",
    "LessOrEqual": "less_or_equal",
}
VARIADIC_OPERATORS = {"Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat"}
DOCUMENTED_REFUSALS = (
    "training mode|only its first output|nonpad_kv_seqlen|_window_size|largest mask"
)


def list_cases(operator):
    """Importing a module of cases generates them, and all the modules would take a minute."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_cases.__name__}.{MODULES.get(operator, operator.lower())}")
    return [
        case
        for case in node_cases._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator]
        and case.model.graph.input[0].type.tensor_type.elem_type in (1, 10, 11)
    ]


def convert_to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)


def embed_constants(case, operator):
    """The model with its other inputs stored in it, and the values of the inputs that remain."""
    model = onnx.ModelProto()
    values = [convert_to_array(array) for array in case.data_sets[0][0]]
    model.CopyFrom(case.model)
    count = len(values) if operator in VARIADIC_OPERATORS else 1
    for info, value in list(zip(model.graph.input, values, strict=True))[count:]:
        model.graph.initializer.append(numpy_helper.from_array(value, info.name))
    # onnxruntime, which moves the values, lags the newest opset and file version.
    model.ir_version = 10
    for opset in model.opset_import:
        opset.CopyFrom(helper.make_opsetid(opset.domain, min(opset.version, NEWEST_OPSET)))
    return model, values[:count]


def evaluate_output(network, variable, values):
    if (placeholder := network.output_placeholders.get(variable)) is None:
        return values[variable]
    logits = placeholder.sign * values[list(placeholder.logits)]
    if placeholder.labels:
        return [placeholder.labels[k] for k in np.flatnonzero(logits == logits.max())]
    logarithm = logits[placeholder.position] - np.logaddexp.reduce(logits)
    return logarithm if placeholder.logarithmic else np.exp(logarithm)


def is_contradicted_by_runtime(model, inputs, expected):
    """onnxruntime defines what a model computes, and it differs from a few cases."""
    feed = {info.name: value for info, value in zip(model.graph.input, inputs, strict=False)}
    try:
        session = open_session(model.SerializeToString())
        (actual,) = run_session(session, [model.graph.output[0].name], feed)
    except InputError as error:
        return "NOT_IMPLEMENTED" not in str(error)
    return actual.shape != expected[0].shape or not np.allclose(actual, expected[0], 2e-3, 1e-5)


def check_case(case, operator):
    """Return False if the case is refused for a documented reason, or is not applicable."""
    model, inputs = embed_constants(case, operator)
    expected = [convert_to_array(array) for array in case.data_sets[0][1]]
    if not all(array.size and np.isfinite(array).all() for array in inputs):
        return False
    if is_contradicted_by_runtime(model, inputs, expected):
        return False
    try:
        network, _, ports = lower_model(model)
    except InputError as error:
        assert re.search(DOCUMENTED_REFUSALS, str(error)), f"{case.name}: {error}"
        return False
    values = network.evaluate(np.concatenate([array.ravel() for array in inputs])[None])[:, 0]
    if operator == "LpNormalization" and np.isnan(values).any():
        return False  # a norm of 0 is outside the domain of a proof
    for port, expected_values in zip(ports, expected, strict=True):
        assert port.variables.shape == expected_values.shape, case.name
        variables = flatten_variables([port]).tolist()
        if variables and (first := network.output_placeholders.get(variables[0])) and first.refusal:
            assert re.search(DOCUMENTED_REFUSALS, first.refusal), case.name
            continue
        actual_values = [evaluate_output(network, variable, values) for variable in variables]
        if operator in ("ArgMax", "ArgMin"):
            assert all(
                k in ties for k, ties in zip(expected_values.flat, actual_values, strict=True)
            ), case.name
        else:
            np.testing.assert_allclose(
                actual_values, expected_values.ravel(), 2e-3, 1e-5, err_msg=case.name
            )
    return True


@pytest.mark.parametrize("operator", sorted(RULES.keys() - OPERATORS_WITHOUT_CASES))
def test_node_cases_agree_or_are_refused_for_a_stated_reason(operator):
    assert sum(check_case(case, operator) for case in list_cases(operator)) > 0
