"""Each supported ONNX operator, as affine maps, ReLUs and smooth activations."""

from verifier.network.float_types import CAST, EXACT, MATRIX_PRODUCT, SUM
from verifier.network.nonlinear_operators import OPERATORS
from verifier.network.onnx.rules import (
    activations,
    arithmetic,
    attention,
    classifiers,
    contractions,
    elementary,
    gates,
    normalisation,
    norms,
    powers,
    recurrent,
    resize,
    self_gated,
    shapes,
    windows,
)

RULES = activations.RULES | arithmetic.RULES | classifiers.RULES | shapes.RULES | windows.RULES
RULES |= gates.RULES | elementary.RULES | norms.RULES | powers.RULES | self_gated.RULES
_COMPOSITE_RULES = attention.RULES | contractions.RULES | normalisation.RULES | recurrent.RULES
RULES |= _COMPOSITE_RULES | resize.RULES
PLACEHOLDER_READERS = {*shapes.RULES, "ArgMax", "ArgMin", "ArrayFeatureExtractor", "ZipMap"}
PLACEHOLDER_READERS |= {*gates.RULES, *resize.RULES, "ReduceMax", "TopK"}

_EXACT_OPERATORS = (
    *(shapes.RULES.keys() - {"Cast"}),
    *resize.RULES,  # interpolation declares its own model
    *classifiers.RULES,  # spec/classes.py has the errors of a Softmax
    *("Abs", "Neg", "Clip", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"),
    *("MaxPool", "GlobalMaxPool", "Not", "And", "Or", "Where", "If"),
    *(entry.name for entry in OPERATORS.values() if entry.runtime_error),  # it declares the error
)
_SUM_OPERATORS = (
    *_COMPOSITE_RULES,
    *elementary.RULES,
    *norms.RULES,
    *powers.RULES,
    *self_gated.RULES,
    *("Add", "Sub", "Sum", "Mean", "Mul", "Div", "BatchNormalization", "Scaler"),
    *("ReduceSum", "ReduceMean", "ReduceLogSumExp", "AveragePool", "GlobalAveragePool"),
    *("LeakyRelu", "PRelu", "HardSigmoid", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
# An operator that is not listed here is refused.
ERROR_MODELS = (
    dict.fromkeys(_EXACT_OPERATORS, EXACT)
    | dict.fromkeys(_SUM_OPERATORS, SUM)
    | dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose"), MATRIX_PRODUCT)
    | {"Cast": CAST}
)
