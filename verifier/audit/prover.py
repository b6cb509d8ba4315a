"""Decides audit queries by a search. Every query of an audit goes through `Prover.decide`."""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from time import monotonic

import numpy as np

from verifier.api.verification import verify
from verifier.arrays import Floats
from verifier.audit.composition import compose_model
from verifier.audit.expression_graph import ExpressionGraph
from verifier.audit.query import AuditQuery
from verifier.audit.query_result import (
    COUNTEREXAMPLE_FILE,
    MODEL_FILE,
    PROOF_FILE,
    QUERY_FILE,
    TIMEOUT_REASON,
    QueryResult,
)
from verifier.budget import DeadlineExceeded
from verifier.deadlines import run_until, start_thread, wait_until
from verifier.errors import InputError
from verifier.network.model import Model, load_model
from verifier.result import Result, Verdict
from verifier.settings import Settings
from verifier.spec.formula import TRUE
from verifier.spec.problem import Problem
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import bind_query

_MIN_TIMEOUT = 1e-3  # seconds


@dataclass(frozen=True)
class PreviousEvidence:
    """The evidence of a previous audit for one requirement. It is not trusted."""

    points: tuple[Floats, ...] = ()
    proofs: Mapping[str, Path] = field(default_factory=dict)  # by the part of the claim


class Prover:
    """Decides one requirement's queries until `deadline`. Evidence goes to `scratch_directory`."""

    def __init__(
        self,
        settings: Settings,
        deadline: float,
        scratch_directory: Path | None = None,
        previous: PreviousEvidence | None = None,
    ) -> None:
        if settings.part:
            raise InputError("the setting 'part' would leave some of a requirement unchecked")
        self.settings = settings
        self.previous = previous or PreviousEvidence()
        self._scratch_directory = scratch_directory
        self.extension_warnings: dict[str, None] = {}  # of all queries, as an ordered set
        self.deadline = deadline  # on time.monotonic()
        # Futures are cached, so that a later query resumes a load that timed out in an earlier one.
        self._start_loading = lru_cache(4)(_start_loading)

    def get_remaining_seconds(self) -> float:
        return max(self.deadline - monotonic(), 0.0)

    def build_problem(self, query: AuditQuery, computes_probabilities: bool = False) -> Problem:
        """Convert `query` to a `Problem` over all the inputs of its graph.

        This has no deadline, so callers run it within `run_until`. `computes_probabilities` is as
        in `Query`.
        """
        output_property = query.build_property()
        model = self._start_loading(query.graph, query.outputs).result()
        # Bound without its conditions, so that inputs constrained to be equal do not merge.
        bound_query = bind_query(replace(output_property, unsafe=TRUE), model)
        unsafe = output_property.unsafe
        return build_problem(
            replace(bound_query, unsafe=unsafe, computes_probabilities=computes_probabilities)
        )

    def decide(
        self,
        query: AuditQuery,
        seconds: float = math.inf,
        part: str | None = "",
        hints: Sequence[Floats] = (),
    ) -> QueryResult:
        """Decide `query` within `seconds`. The points in `hints` are tried first.

        `part` names the part of the claim that the evidence belongs to. With None, none is written.
        """
        deadline = min(monotonic() + seconds, self.deadline)
        trace = next(filter(None, map(query.replay, (*hints, *self.previous.points))), None)
        if trace and (part is None or not self._scratch_directory):
            return QueryResult(Verdict.SAT, trace)
        try:
            if monotonic() >= deadline:
                raise DeadlineExceeded
            model = wait_until(deadline, self._start_loading(query.graph, query.outputs))
            directory = None if part is None else self._write_query_files(query, model, deadline)
            source = (
                directory / QUERY_FILE if directory else run_until(deadline, query.build_property)
            )
        except DeadlineExceeded:
            return QueryResult(Verdict.TIMED_OUT, reason=TIMEOUT_REASON)
        if trace is None:
            if directory:
                result = self._verify_with_certificate(
                    model, directory, deadline, self.previous.proofs.get(part or "")
                )
            else:
                result = verify(model, source, _compute_timeout(deadline), self.settings)
                if result.unchecked_extensions and part is None:  # no certificate will confirm it
                    settings = self.settings.without_unchecked_extensions()
                    result = verify(model, source, _compute_timeout(deadline), settings)
                self._collect_extension_warnings(result)
            if not result.counterexample:
                reason = _get_reason(result)
                return QueryResult(
                    result.verdict, None, result.arithmetic, reason, directory, result.warnings
                )
            trace = query.replay(np.array(result.counterexample.inputs))
        if trace is None:
            reason = "a numerical tie: a counterexample did not replay step by step"
            return QueryResult(Verdict.UNKNOWN, reason=reason, directory=directory)
        if directory:
            (directory / COUNTEREXAMPLE_FILE).write_text(
                json.dumps({"format": 1, "inputs": trace.point})
            )
        return QueryResult(Verdict.SAT, trace, directory=directory)

    def _verify_with_certificate(
        self, model: Model, directory: Path, deadline: float, reuse: Path | None
    ) -> Result:
        seconds = _compute_timeout(deadline)
        proof = directory / PROOF_FILE
        result = verify(
            model, directory / QUERY_FILE, seconds, self.settings, certificate=proof, reuse=reuse
        )
        self._collect_extension_warnings(result)
        if result.counterexample:  # counterexample.json replaces it
            proof.unlink(missing_ok=True)
        # One part of a claim can be vacuous, so only the warnings about certificates are kept.
        return replace(result, warnings=tuple(w for w in result.warnings if "certificate" in w))

    def _collect_extension_warnings(self, result: Result) -> None:
        self.extension_warnings |= dict.fromkeys(
            warning for warning in result.warnings if "the extension" in warning
        )

    def _write_query_files(self, query: AuditQuery, model: Model, deadline: float) -> Path | None:
        if not self._scratch_directory:
            return None
        assert not isinstance(model.source, Path)
        text = run_until(deadline, query.format_vnnlib)
        directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        (directory / MODEL_FILE).write_bytes(model.source.SerializeToString())
        (directory / QUERY_FILE).write_text(text, encoding="utf-8")
        return directory


def _start_loading(graph: ExpressionGraph, outputs: tuple[int, ...]) -> Future[Model]:
    return start_thread(lambda: load_model(compose_model(graph, outputs)))


def _compute_timeout(deadline: float) -> float:
    return max(deadline - monotonic(), _MIN_TIMEOUT)


def _get_reason(result: Result) -> str | None:
    return TIMEOUT_REASON if result.verdict is Verdict.TIMED_OUT else result.reason
