"""The shapes of tensors that cannot be lowered, where no input value can change them."""

from collections.abc import Mapping
from functools import cached_property

import onnx
from onnx import helper, shape_inference

type Shape = tuple[int, ...]


class StaticShapes:
    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Shape]) -> None:
        self._model = model
        self._inputs = inputs

    def get(self, name: str) -> Shape | None:
        return self._shapes.get(name)

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        # The exporter's annotations are for any batch size, and may be wrong.
        model.graph.ClearField("value_info")
        model.graph.ClearField("output")
        for info in model.graph.input:
            if (shape := self._inputs.get(info.name)) is not None:
                element_type = info.type.tensor_type.elem_type
                info.type.CopyFrom(helper.make_tensor_type_proto(element_type, shape))
        try:
            inferred = shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        except shape_inference.InferenceError, onnx.checker.ValidationError:
            return {}
        types = {info.name: info.type.tensor_type for info in inferred}
        return {
            name: tuple(dim.dim_value for dim in tensor_type.shape.dim)
            for name, tensor_type in types.items()
            if tensor_type.HasField("shape")
            and all(dim.HasField("dim_value") for dim in tensor_type.shape.dim)
        }
