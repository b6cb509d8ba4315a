"""Builds a certificate from recorded proof steps, and searches again for goals without any."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from verifier.budget import DeadlineExceeded
from verifier.checker.certificate import FORMAT, KIND, check_certificate, compute_digests
from verifier.network.gates.paths import TooManyPaths
from verifier.packing import MAX_BYTES, pack
from verifier.proof.recorder import ProofRecorder, Purpose
from verifier.proof.saved_search import EarlierSearch
from verifier.result import Result, Stats, Verdict
from verifier.search.context import CounterexampleFound, LooseProblem, SearchContext, Undecided
from verifier.search.pipeline import refute_problem
from verifier.search.scheduler import Scheduler
from verifier.settings import Settings
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem import Problem
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import Query

# The second search has a timeout even if the query has none: a multiple of the first's duration.
_MIN_SECONDS = 300.0
_TIMEOUT_FACTOR = 20
_ROOT_WORK = 0.01  # assumed for the root bounds of a checkpoint


class Certifier:
    """Certifies results of `query`. A certificate includes the digest of `property_file`."""

    def __init__(self, query: Query, property_file: Path | None) -> None:
        self._query = query
        self._property_file = property_file

    def certify_result(self, result: Result, context: SearchContext) -> Result:
        """Return `result`, whose search `context` recorded, with a certificate or a warning.

        The verdict changes only if the second search finds a counterexample.
        """
        if result.counterexample:
            inputs = np.array(result.counterexample.inputs)
            return replace(result, proof=self._pack_certificate(result, {"inputs": inputs}))
        if result.verdict is not Verdict.UNSAT:
            return result
        if context.settings.part:
            return result.without_certificate("only a part of the query was decided")
        try:
            with np.errstate(all="ignore"):
                return self._complete_proof(result, _create_second_context(context))
        except TooManyPaths:
            return result.without_certificate("the network's gates have too many paths")
        except CounterexampleFound as signal:  # the first proof was unsound
            warnings = tuple(
                f"a proof that used the extension {label} was wrong: its results may be unsound"
                for label in result.unchecked_extensions
            )
            sat = Result(
                Verdict.SAT,
                decided_by=signal.stage,
                counterexample=signal.counterexample,
                warnings=warnings,
            )
            return self.certify_result(sat, context)
        except DeadlineExceeded:
            return result.without_certificate("the time ran out while it was proved again")
        except LooseProblem:
            return result.without_certificate("a point meets the conditions on the logits")
        except Undecided as undecided:
            return result.without_certificate(str(undecided))

    def _complete_proof(self, result: Result, context: SearchContext) -> Result:
        """Prove the open goals of the recorded proof. If that fails, prove the query again."""
        computes_probabilities = context.recorder.computes_probabilities
        query = replace(self._query, computes_probabilities=computes_probabilities)
        problem = build_problem(query)
        with suppress(Undecided):
            self._prove_open_goals(problem, context)
            return self._check_proof(result, context)
        context = replace(context, recorder=ProofRecorder(Purpose.CERTIFICATE))
        context.recorder.computes_probabilities = computes_probabilities
        try:
            refute_problem(query, problem, context)
            self._prove_open_goals(problem, context)
            return self._check_proof(result, context)
        finally:
            context.recorder.clear()

    def _prove_open_goals(self, problem: Problem, context: SearchContext) -> None:
        """Search again where a solver or a technique refuted a disjunct without proof steps."""
        context.recorder.root.labels = problem.labels
        for goal in context.recorder.root.iterate_subgoals():
            while goal.open_labels:
                label = goal.open_labels[0]
                if not (network := goal.checkpoints.pop(label, None)):
                    raise Undecided(f"the refutation of disjunct {label} has no checkable step")
                network = network.select_disjuncts(np.flatnonzero(network.labels == label))
                validator = CounterexampleValidator(self._query, problem.select(np.array([label])))
                scheduler = Scheduler(
                    network, context.with_validator(validator.confirm), _ROOT_WORK
                )
                for _ in scheduler.iterate_slices():
                    context.budget.check()
                goal.checkpoints.pop(label, None)

    def _check_proof(self, result: Result, context: SearchContext) -> Result:
        body: dict[str, Any] = {"goals": context.recorder.root.serialise()}
        if context.recorder.computes_probabilities:
            body["probabilities"] = True
        proof = self._pack_certificate(result, body)
        if len(proof) > MAX_BYTES:
            return result.without_certificate(f"it would be over {MAX_BYTES // 2**30} GiB")
        try:
            with context.measure_stage("checking"):
                check = check_certificate(proof, self._query, None, context.budget.check)
        except DeadlineExceeded:
            warning = "the time ran out before the certificate could be checked"
            if result.unchecked_extensions:
                return result.without_certificate(warning)
            return replace(result, proof=proof, warnings=(*result.warnings, warning))
        if not check.stands:
            raise Undecided(f"the checker did not accept the proof: {check.reason}")
        return replace(result, proof=proof).with_unchecked_extensions(())

    def _pack_certificate(self, result: Result, body: dict[str, Any]) -> bytes:
        claim = {"verdict": result.verdict.value, "arithmetic": result.arithmetic}
        digests = compute_digests(self._query, self._property_file)
        return pack({"kind": KIND, "format": FORMAT} | digests | claim | body)


def _create_second_context(context: SearchContext) -> SearchContext:
    """Return `context` with default settings, no extensions and only certifiable techniques."""
    settings = Settings(arithmetic=context.settings.arithmetic, attack=False, dependency_cuts=False)
    seconds = max(_MIN_SECONDS, _TIMEOUT_FACTOR * sum(context.stats.seconds.values()))
    return replace(
        context,
        settings=settings,
        stats=Stats(seconds=context.stats.seconds),  # the reported counts are the first search's
        budget=context.budget.with_time_limit(seconds),
        earlier=EarlierSearch(),
        is_certifiable_only=True,
        extensions={},
    )
