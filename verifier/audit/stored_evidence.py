"""Decides a requirement's queries from the evidence that an audit stored."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from verifier.api.checking import check
from verifier.arrays import Floats
from verifier.audit.composition import compose_model
from verifier.audit.query import AuditQuery
from verifier.audit.query_result import (
    COUNTEREXAMPLE_FILE,
    MODEL_FILE,
    PROOF_FILE,
    QUERY_FILE,
    QueryResult,
)
from verifier.checker.certificate import Check, check_counterexample
from verifier.checker.fields import Rejected, require
from verifier.files import read_bytes, read_text
from verifier.network.model import load_model
from verifier.network.onnx.loading import MAX_MODEL_BYTES
from verifier.result import Verdict
from verifier.spec.loading import load_property
from verifier.spec.query import bind_query


class StoredEvidence:
    """A `Decider`. Evidence is used only if its model and query files match the query."""

    def __init__(self, directories: Mapping[str, Path]) -> None:
        self._directories = directories  # by the part of the claim

    def get_remaining_seconds(self) -> float:
        return math.inf

    def decide(
        self,
        query: AuditQuery,
        seconds: float = math.inf,
        part: str | None = "",
        hints: Sequence[Floats] = (),
    ) -> QueryResult:
        """Raise Rejected if the evidence for `query` is invalid."""
        expected_query = query.format_vnnlib().splitlines()
        expected_model = compose_model(query.graph, query.outputs).SerializeToString()
        for directory in self._directories.values():
            if read_text(directory / QUERY_FILE).splitlines() != expected_query:
                continue
            if read_bytes(directory / MODEL_FILE, MAX_MODEL_BYTES) == expected_model:
                return _read_result(directory, query)
        return QueryResult(Verdict.UNKNOWN, reason="it has no evidence")


def check_files(directory: Path) -> Check:
    """Check the certificate or counterexample in `directory` against the model and query there."""
    model = load_model(directory / MODEL_FILE)
    query = directory / QUERY_FILE
    if (directory / COUNTEREXAMPLE_FILE).exists():
        return check_counterexample(bind_query(load_property(query), model), _read_point(directory))
    return check(directory / PROOF_FILE, model, query)


def _read_result(directory: Path, query: AuditQuery) -> QueryResult:
    if (directory / COUNTEREXAMPLE_FILE).exists():
        trace = query.replay(_read_point(directory))
        require(trace is not None, f"the counterexample in {directory.name} does not replay")
        return QueryResult(Verdict.SAT, trace, directory=directory)
    outcome = check_files(directory)
    if not outcome.stands or outcome.verdict != "unsat":
        raise Rejected(f"{directory.name}/{PROOF_FILE}: {outcome.reason or 'it is no proof'}")
    return QueryResult(Verdict.UNSAT, arithmetic=outcome.arithmetic, directory=directory)


def _read_point(directory: Path) -> Floats:
    return np.array(json.loads(read_text(directory / COUNTEREXAMPLE_FILE))["inputs"], np.float64)
