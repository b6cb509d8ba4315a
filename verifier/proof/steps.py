"""The steps of a proof. docs/certificates.md describes their stored form."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from verifier.arrays import Array, Floats, Ints

type StoredStep = dict[str, Any]  # as in a file, so not trusted

# The attributes whose key in a file differs from their name.
_STORED_KEYS = {
    "actions": "fate",
    "duplicates": "twin",
    "fixed_error": "band",
    "initial_multipliers": "prices",
    "points": "at",
}


@dataclass(frozen=True, eq=False)
class ProofStep:
    action: ClassVar[str]

    def serialise(self) -> StoredStep:
        values = {
            _STORED_KEYS.get(field.name, field.name): getattr(self, field.name)
            for field in fields(self)
        }
        return {"do": self.action} | values


@dataclass(frozen=True, eq=False)
class BeginStep(ProofStep):
    action = "begin"


@dataclass(frozen=True, eq=False)
class IntervalStep(ProofStep):
    action = "intervals"
    rows: Ints  # start and stop


@dataclass(frozen=True, eq=False)
class TreeStep(ProofStep):
    """Tree k proves signs[k] * z[targets[k]] >= claims[k]."""

    action = "trees"
    slots: Ints
    targets: Ints
    signs: Ints
    claims: Floats
    parents: Ints
    splits: Ints
    choices: Ints
    multipliers: list[bytes]


@dataclass(frozen=True, eq=False)
class ReductionStep(ProofStep):
    action = "reduce"
    actions: Ints  # 0 keeps a variable, -1 makes it a constant, and -2 substitutes it
    duplicates: Ints
    shift: Floats
    origin: Ints


@dataclass(frozen=True, eq=False)
class CutStep(ProofStep):
    action = "cuts"
    relus: Ints
    lengths: Ints
    columns: Ints
    values: Floats
    constants: Floats
    initial_multipliers: Array


@dataclass(frozen=True, eq=False)
class EnvelopeStep(ProofStep):
    action = "envelope"
    rows: Ints  # start and stop
    bias: Floats
    slopes: Floats
    fixed_error: Floats
    owners: Ints
    knots: Floats
    changes: Floats


@dataclass(frozen=True, eq=False)
class ProductStep(ProofStep):
    action = "products"
    rows: Ints  # start and stop
    centres: Floats  # of the first factors, and then of the second
    exponents: Ints


@dataclass(frozen=True, eq=False)
class SplitStep(ProofStep):
    action = "split"
    row: Ints  # one variable
    points: Floats


@dataclass(frozen=True, eq=False)
class BoxStep(ProofStep):
    action = "boxes"
    division: bytes


@dataclass(frozen=True, eq=False)
class NonlinearBoxStep(ProofStep):
    action = "nonlinear-boxes"
    inputs: Ints  # those that are split
    blocks: list[bytes]


@dataclass(frozen=True, eq=False)
class TieStep(ProofStep):
    action = "ties"
