"""The representation of a property, which is the same for every input format."""

import math
from dataclasses import dataclass

from verifier.spec.formula import Formula


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...] | None  # None accepts the model's shape
    element_type: str = "real"  # as the query spelled it
    onnx_name: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())


@dataclass(frozen=True)
class Declaration:
    """The tensors that a property declares for one network."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    hidden: tuple[Tensor, ...] = ()
    equal_to: str | None = None
    isomorphic_to: str | None = None


@dataclass(frozen=True)
class ClassRanking:
    """An additional unsafe condition: another class's score is at least that of `label`."""

    label: int | None  # None means the model's prediction at `point`
    point: tuple[float, ...]


@dataclass(frozen=True)
class Property:
    """The condition that a counterexample satisfies.

    Columns are numbered across the networks in order: their inputs from 0, and their hidden tensors
    and then outputs from ~0.
    """

    unsafe: Formula
    networks: tuple[Declaration, ...]
    source: str = "property"
    ranking: ClassRanking | None = None


def declare_flat_network(input_count: int, output_count: int | None) -> tuple[Declaration]:
    """Declare one network with an input vector X and an output vector Y."""
    outputs = Tensor("Y", None if output_count is None else (output_count,))
    return (Declaration("", (Tensor("X", (input_count,)),), (outputs,)),)
