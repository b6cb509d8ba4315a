"""The basic operators: affine, piecewise linear, Sigmoid, Tanh, gates and a classifier's end.

A property that reads only outputs which these compute is verified without the model's other nodes,
whose envelopes would cost time and whose domains could prevent a proof. Certificates refer to the
rows of that network, so this set must not change.
"""

from verifier.errors import InputError
from verifier.network.onnx.rules import PLACEHOLDER_READERS
from verifier.network.onnx.rules.call import Call

_OPERATORS = frozenset(
    """
    Abs Add And ArgMax ArgMin ArrayFeatureExtractor AveragePool BatchNormalization Cast Clip Concat
    Conv ConvTranspose DepthToSpace Div Dropout Expand Flatten Gather GatherElements GatherND Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid Identity If LeakyRelu Less
    LessOrEqual LogSoftmax MatMul Max MaxPool Mean Min Mul Neg Not Or PRelu Pad ReduceMax ReduceMean
    ReduceMin ReduceSum Relu Reshape Resize Scaler Shape Sigmoid Size Slice Softmax SpaceToDepth
    Split Squeeze Sub Sum Tanh Tile TopK Transpose Unsqueeze Where ZipMap
    """.split()  # noqa: SIM905
)


def is_basic(call: Call) -> bool:
    """Whether `call` is folded, or is a basic operator with no product of two activations."""
    operator = call.node.op_type
    symbolic = [index for index in range(len(call.inputs)) if call.is_symbolic(index)]
    if not symbolic:
        return True
    if operator not in PLACEHOLDER_READERS and any(map(call.reads_placeholders, symbolic)):
        return False
    match operator:
        case "Mul":
            return len(symbolic) == 1 or any(map(call.is_decision, symbolic))
        case "MatMul" | "Gemm":
            return symbolic[:2] != [0, 1]
        case "Div" | "PRelu":
            return 1 not in symbolic
        case "Resize":
            mode = call.get_attribute("coordinate_transformation_mode")
            return bool(
                call.get_attribute("mode") in (None, "nearest") and mode != "tf_crop_and_resize"
            )
    return operator in _OPERATORS


def require_basic(call: Call) -> None:
    if not is_basic(call):
        if call.node.op_type == "Div":
            call.get_variables(0)  # certificates count the rows of a constant dividend
        raise InputError("it is not a basic operator")
