"""Checks a certificate against a query. This is the checker's entry point."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier.arrays import Floats
from verifier.checker.fields import Fields, Rejected, read_floats, require
from verifier.checker.proof import ProofChecker
from verifier.checker.released_layout import convert_query
from verifier.errors import InputError, check_format_version
from verifier.files import hash_file
from verifier.network.float_types import FLOAT_TYPES
from verifier.network.gates.masks import MASKED_OVERFLOW, may_overflow_behind_mask
from verifier.packing import unpack
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import Query

KIND, FORMAT = "vesper-certificate", 1


@dataclass(frozen=True)
class Check:
    """The result of a check. `stands` is True if the evidence is valid."""

    stands: bool
    verdict: str | None = None  # the confirmed verdict: sat or unsat
    arithmetic: str | None = None  # the arithmetic that an unsat covers
    reason: str | None = None  # the cause of a rejection

    def summary(self) -> str:
        if not self.stands:
            return f"rejected: {self.reason}"
        if self.verdict == "sat":
            return "stands: the counterexample replays in onnxruntime"
        return f"stands: the property holds in {self.arithmetic} arithmetic"


def compute_digests(query: Query, property_file: Path | None) -> Fields:
    """Return the SHA-256 digests. An in-memory model has that of its serialised form."""
    networks = [
        hash_file(source)
        if isinstance(source, Path)
        else hashlib.sha256(source.SerializeToString()).hexdigest()
        for source in (model.source for model in query.models)
    ]
    return {"networks": networks, "property": property_file and hash_file(property_file)}


def read_certificate(data: bytes) -> Fields:
    try:
        fields = unpack(data)
    except ValueError as error:
        raise Rejected(f"it is not a certificate, or is damaged: {error}") from error
    require(isinstance(fields, dict) and fields.get("kind") == KIND, "it is not a certificate")
    check_format_version(fields.get("format"), FORMAT, "the certificate")
    return dict(fields)


def check_certificate(
    data: bytes,
    query: Query,
    property_file: Path | None,
    check_deadline: Callable[[], None] = lambda: None,
) -> Check:
    """Check the certificate `data`. `check_deadline` is called periodically, and may raise."""
    try:
        fields = read_certificate(data)
        digests = compute_digests(query, property_file)
        require(fields["networks"] == digests["networks"], "it is for another network")
        if fields["property"] and property_file:
            require(fields["property"] == digests["property"], "it is for another property")
        if fields["verdict"] == "sat":
            return check_counterexample(query, read_floats(fields, "inputs", None))
        is_real = fields["arithmetic"] == "real"
        model_arithmetic = FLOAT_TYPES[query.network.roundoff].name
        require(
            is_real or fields["arithmetic"] == model_arithmetic,
            f"it is for another arithmetic: {fields['arithmetic']!r}, expected {model_arithmetic}",
        )
        if any("forgiven" in step for steps in fields["goals"][:1] for step in steps):
            query = convert_query(query, is_real)  # only version 0.1 wrote that field
        if fields.get("probabilities") is True:
            query = replace(query, computes_probabilities=True)
        with np.errstate(all="ignore"):
            problem = build_problem(query)
            if not is_real and query.network.is_gated and len(problem):
                box = CounterexampleValidator(query, problem).compute_enclosing_box()
                require(not may_overflow_behind_mask(query.network, *box), MASKED_OVERFLOW)
            checker = ProofChecker(
                problem,
                lambda case: CounterexampleValidator(query, case).compute_proof_box(),
                is_real,
                check_deadline,
            )
            checker.check(fields["goals"])
        return Check(True, "unsat", fields["arithmetic"])
    except Rejected as error:
        return Check(False, reason=str(error))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, MemoryError) as error:
        return Check(False, reason=f"it is malformed ({type(error).__name__}: {error})")


def check_counterexample(query: Query, inputs: Any) -> Check:
    """Replay `inputs`, the concatenated inputs of all the networks, in onnxruntime."""
    values: Floats = np.asarray(inputs, np.float64)
    point = np.zeros(query.network.input_count)
    if values.shape == query.inputs.shape and np.isfinite(values).all():
        point[query.inputs] = values
        if (point[query.inputs] == values).all() and query.replay(point):
            return Check(True, "sat")
    return Check(False, reason="the counterexample does not replay")
