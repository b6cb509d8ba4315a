"""Each affine operator against its CSR form, and the graph that holds the operators."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import make_node
from support.models import build_graph_model

from verifier import InputError, load_model
from verifier.network.affine_operators import (
    AffineOperator,
    ConvolutionOperator,
    CsrOperator,
    DenseOperator,
    DiagonalOperator,
    GatherOperator,
)
from verifier.network.builder import Builder
from verifier.network.float_types import EXACT, MATRIX_PRODUCT
from verifier.network.graph import RELU
from verifier.network.self_check import check_against_runtime
from verifier.network.windows import ABSENT, WindowAxis


def generate_weights(rng, *shape):
    """Small integers, so that every order of summation gives the same result."""
    return rng.integers(-3, 4, shape).astype(float)


def generate_diagonal(rng):
    return DiagonalOperator(generate_weights(rng, rng.integers(1, 6)))


def generate_dense(rng):
    return DenseOperator(generate_weights(rng, *rng.integers(1, 5, 2)), *rng.integers(1, 4, 2))


def generate_gather(rng):
    row_count, fan_in, column_count = rng.integers((1, 0, 1), 6)
    columns = rng.integers(ABSENT, column_count, (row_count, fan_in))
    return GatherOperator(generate_weights(rng, row_count, fan_in), columns, column_count)


def generate_csr(rng):
    indptr = np.r_[0, rng.integers(0, 4, rng.integers(1, 6)).cumsum()]
    return CsrOperator(generate_weights(rng, indptr[-1]), rng.integers(0, 5, indptr[-1]), indptr, 5)


def generate_convolution(rng):
    is_transposed = bool(rng.integers(2))
    axes = tuple(
        WindowAxis(*rng.integers((1, 1, 1, 1, 1, 0), (6, 6, 4, 4, 3, 4)).tolist(), is_transposed)
        for _ in range(rng.integers(1, 4))
    )
    weights = generate_weights(rng, *rng.integers(1, 4, 3), *(axis.kernel_size for axis in axes))
    return ConvolutionOperator(weights, axes, int(rng.integers(1, 3)))


@pytest.mark.parametrize(
    "generate",
    [generate_diagonal, generate_dense, generate_gather, generate_csr, generate_convolution],
)
@given(seed=st.integers(0, 2**32), sample_count=st.integers(0, 3))
def test_operator_equals_its_csr_form(generate, seed, sample_count):
    rng = np.random.default_rng(seed)
    operator = generate(rng)
    matrix = operator.to_csr()
    x = generate_weights(rng, matrix.shape[1], sample_count)
    y = generate_weights(rng, matrix.shape[0], sample_count)
    assert matrix.shape == operator.shape
    assert np.diff(matrix.indptr).max() <= operator.fan_in
    np.testing.assert_array_equal(operator.apply(x), matrix @ x)
    np.testing.assert_array_equal(operator.apply_transpose(y), matrix.T @ y)
    matrix.data = np.abs(matrix.data)  # abs(matrix) would merge repeated columns first
    np.testing.assert_array_equal(operator.apply_absolute(x), matrix @ x)


def build_convolutional_model():
    rng = np.random.default_rng(0)
    nodes = [
        make_node("Conv", ["x", "kernel"], ["a"], pads=[1] * 4, strides=[2, 1], group=2),
        make_node("Relu", ["a"], ["b"]),
        make_node("ConvTranspose", ["b", "kernel"], ["c"], dilations=[1, 2], group=2),
        make_node("Flatten", ["c"], ["d"]),
        make_node("MatMul", ["d", "matrix"], ["y"]),
    ]
    constants = {"kernel": rng.normal(size=(6, 2, 3, 3)), "matrix": rng.normal(size=(180, 2))}
    return build_graph_model(nodes, {"x": [1, 4, 6, 5]}, constants=constants)


def test_layers_keep_operator_shape_and_type():
    layers = load_model(build_convolutional_model()).network.tensor_layers
    assert [(layer.operator_name, layer.shape, type(layer.affine)) for layer in layers[1:]] == [
        ("Conv", (1, 6, 3, 5), ConvolutionOperator),
        ("Relu", (1, 6, 3, 5), DiagonalOperator),
        ("ConvTranspose", (1, 4, 5, 9), ConvolutionOperator),
        ("MatMul", (1, 2), DenseOperator),
    ]
    assert layers[0].shape == (1, 4, 6, 5)
    assert {layer.element_type for layer in layers} == {TensorProto.FLOAT}
    assert [layer.rounding["model"][0] for layer in layers[1:3]] == [MATRIX_PRODUCT, EXACT]
    assert layers[2].kind == RELU
    with pytest.raises(ValueError, match="read-only"):
        layers[1].affine.weights[...] = 0


def test_loading_and_evaluation_expand_no_product(monkeypatch):
    def fail(*_):
        pytest.fail("an operator was expanded")

    with monkeypatch.context() as patch:
        patch.setattr(AffineOperator, "to_csr", fail)
        patch.setattr(ConvolutionOperator, "_list_terms", fail)
        patch.setattr(DenseOperator, "_list_terms", fail)
        network = load_model(build_convolutional_model()).network
        values = network.evaluate(np.random.default_rng(0).normal(size=(2, network.input_count)))
    z = network.weights @ values + network.bias[:, None]
    np.testing.assert_allclose(z[-2:], values[-2:])


def test_included_network_shares_its_operators():
    network = load_model(build_convolutional_model()).network
    builder = Builder(network.input_count)
    builder.include(network, builder.inputs)
    copy = builder.build()
    assert copy.tensor_layers[1].affine is network.tensor_layers[1].affine
    assert (copy.weights != network.weights).nnz == 0
    assert (copy.rounding == network.rounding).all()


def test_self_check_detects_a_misread_convolution():
    model = load_model(build_convolutional_model())
    variables = model.outputs[0].variables.ravel()
    with pytest.raises(InputError, match="was misread: output"):
        check_against_runtime(model.network, variables, lambda point: 1.01 * model.run(point))
