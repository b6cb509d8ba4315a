"""A user's model, with the scaling between its inputs and outputs and the named signals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from verifier.arrays import Floats
from verifier.audit.signals import SystemDescription
from verifier.errors import InputError
from verifier.network.graph import OutputPlaceholder
from verifier.network.model import Model, flatten_variables, load_proto


@dataclass(frozen=True, eq=False)
class Controller:
    model: Model
    system: SystemDescription

    def __post_init__(self) -> None:
        for role, signals, count in (
            ("inputs", self.system.inputs, self.model.network.input_count),
            ("outputs", self.system.outputs, len(flatten_variables(self.model.outputs))),
        ):
            if len(signals) != count:
                raise InputError(
                    f"{self.model.name} has {count} {role}, but {len(signals)} are named"
                )

    @cached_property
    def normalisation(self) -> tuple[Floats, Floats]:
        """The inputs' means and scales."""
        means, scales = np.array([(s.mean, s.scale) for s in self.system.inputs.values()]).T
        return means, scales

    @cached_property
    def output_placeholders(self) -> dict[str, OutputPlaceholder | None]:
        """For each output, its placeholder, or None if the lowered network computes it."""
        variables = flatten_variables(self.model.outputs).tolist()
        placeholders = map(self.model.network.output_placeholders.get, variables)
        return dict(zip(self.system.outputs, placeholders, strict=True))

    @cached_property
    def proto(self) -> onnx.ModelProto:
        return load_proto(self.model)[1]

    def run(self, inputs: Floats) -> Floats:
        """Return the model's unscaled outputs for `inputs` in physical units."""
        means, scales = self.normalisation
        return self.model.run((inputs - means) / scales)
