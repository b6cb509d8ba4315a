"""The result of an audit query, the names of its evidence files, and the `Decider` protocol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from verifier.arrays import Floats
from verifier.audit.query import AuditQuery, Trace
from verifier.result import Verdict

MODEL_FILE = "model.onnx"
QUERY_FILE = "query.vnnlib"
PROOF_FILE = "proof.vcert"
COUNTEREXAMPLE_FILE = "counterexample.json"
EVIDENCE_FILES = MODEL_FILE, QUERY_FILE, PROOF_FILE, COUNTEREXAMPLE_FILE
TIMEOUT_REASON = "the time limit was reached"


@dataclass(frozen=True)
class QueryResult:
    verdict: Verdict
    trace: Trace | None = None
    arithmetic: str | None = None
    reason: str | None = None  # why it is undecided
    directory: Path | None = None  # contains the evidence files
    warnings: tuple[str, ...] = ()

    @property
    def is_proof(self) -> bool:
        return self.verdict is Verdict.UNSAT


class Decider(Protocol):
    """Decides queries: by a search in an audit, and from stored evidence in `vesper check`."""

    def get_remaining_seconds(self) -> float: ...

    def decide(
        self,
        query: AuditQuery,
        seconds: float = math.inf,
        part: str | None = "",
        hints: Sequence[Floats] = (),
    ) -> QueryResult: ...
