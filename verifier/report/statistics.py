"""Computes the statistics of variants that ran the same instances."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

VIRTUAL_BEST = "virtual best"
TIME_SHIFT = 1.0  # seconds
NODE_SHIFT = 100.0
_DECIDED = {"sat", "unsat"}


@dataclass(frozen=True, slots=True)
class VariantRun:
    """One variant on one instance with one seed. The fields are the columns of runs.csv."""

    variant: str
    instance: str
    repeat: int
    seed: int
    verdict: str
    seconds: float
    limit: float  # the timeout, in seconds
    expected: str | None = None
    nodes: int | None = None
    root_gap: float | None = None
    reason: str | None = None
    arithmetic: str | None = None  # that an `unsat` covers; None for an external verifier
    vacuous: bool = False
    unchecked_extensions: str | None = None  # the cuts and bounds that an `unsat` depends on


@dataclass(frozen=True)
class Contradiction:
    instance: str
    expected: str | None
    sat: tuple[str, ...]  # the variants that returned this verdict
    unsat: tuple[str, ...]


@dataclass(frozen=True)
class Score:
    variant: str
    runs: int
    solved: int
    sat: int
    unsat: int
    timed_out: int  # includes verdicts returned after the timeout
    unknown: int
    errors: int
    disputed: int
    fastest: int  # runs that no other variant solved sooner
    mean_seconds: float  # shifted geometric mean, with unsolved runs at their timeout
    lowest_mean: float  # of any one seed
    highest_mean: float
    par2: float  # mean seconds, with unsolved runs at twice their timeout
    nodes: float | None  # shifted geometric mean, over the runs that every variant solved
    root_gap: float | None  # mean, over the runs where every variant with any gaps has one
    arithmetic: str | None = None  # every arithmetic that its `unsat` verdicts cover


def compute_shifted_geometric_mean(values: Iterable[float], shift: float) -> float:
    """exp(mean(log(value + shift))) - shift"""
    return float(shift * np.expm1(np.mean(np.log1p(np.fromiter(values, float) / shift))))


class ComparisonStatistics:
    """Aggregates `runs`. Each of `rows` has one run per variant, for one instance and repeat."""

    def __init__(self, variants: Sequence[str], runs: Sequence[VariantRun]) -> None:
        self.variants = list(variants)
        self.runs = runs
        trials: dict[tuple[str, int], dict[str, VariantRun]] = defaultdict(dict)
        for run in runs:
            trials[run.instance, run.repeat][run.variant] = run
        self.rows = [[trial[name] for name in variants] for trial in trials.values()]
        self.contradictions = _find_contradictions(runs)
        self.vacuous = [run for run in runs if run.vacuous and run.expected == "unsat"]
        self.unchecked = [run for run in runs if run.unchecked_extensions]
        self._disputed = {contradiction.instance for contradiction in self.contradictions}
        self._best_runs = [min(row, key=self._rank_run) for row in self.rows]

    def get_outcome(self, run: VariantRun) -> str:
        """Return the verdict of `run`, or "disputed" if it is contradicted and not expected."""
        if run.verdict not in _DECIDED:
            return run.verdict
        if run.instance in self._disputed and run.verdict != run.expected:
            return "disputed"
        return run.verdict if run.seconds <= run.limit else "timed-out"

    def is_solved(self, run: VariantRun) -> bool:
        return self.get_outcome(run) in _DECIDED

    def list_columns(self) -> list[tuple[str, list[VariantRun]]]:
        """List the runs of each variant, and then those of the virtual best: each row's fastest."""
        columns = [
            (name, [row[index] for row in self.rows]) for index, name in enumerate(self.variants)
        ]
        return [*columns, (VIRTUAL_BEST, self._best_runs)]

    def list_solved_seconds(self, runs: Sequence[VariantRun]) -> list[float]:
        """List the seconds of each of `runs`, or infinity for an unsolved run."""
        return [run.seconds if self.is_solved(run) else np.inf for run in runs]

    def compute_scores(self) -> list[Score]:
        variants_with_gaps = {run.variant for run in self.runs if run.root_gap is not None}
        has_gaps = [
            all(run.root_gap is not None for run in row if run.variant in variants_with_gaps)
            for row in self.rows
        ]
        is_common = [all(map(self.is_solved, row)) for row in self.rows]
        *columns, (name, best) = self.list_columns()
        scores = [self._compute_score(name, runs, is_common, has_gaps) for name, runs in columns]
        return [*scores, self._compute_score(name, best, [False] * len(best), [False] * len(best))]

    def _rank_run(self, run: VariantRun) -> tuple[bool, bool, float]:
        return not self.is_solved(run), run.verdict == "error", run.seconds

    def _get_penalised_seconds(self, run: VariantRun, penalty: float) -> float:
        return run.seconds if self.is_solved(run) else penalty * run.limit

    def _compute_score(
        self, name: str, runs: Sequence[VariantRun], is_common: list[bool], has_gaps: list[bool]
    ) -> Score:
        """Score `runs`. `is_common` selects the rows for the node mean, `has_gaps` for the gap."""
        counts = Counter(map(self.get_outcome, runs))
        by_repeat = defaultdict(list)
        for run in runs:
            by_repeat[run.repeat].append(self._get_penalised_seconds(run, 1))
        means = [compute_shifted_geometric_mean(times, TIME_SHIFT) for times in by_repeat.values()]
        nodes = [run.nodes for run in compress(runs, is_common) if run.nodes is not None]
        gaps = [run.root_gap for run in compress(runs, has_gaps) if run.root_gap is not None]
        claims = {run.arithmetic or "unstated" for run in runs if run.verdict == "unsat"}
        pairs = zip(runs, self._best_runs, strict=True)
        return Score(
            name,
            runs=len(runs),
            solved=counts["sat"] + counts["unsat"],
            sat=counts["sat"],
            unsat=counts["unsat"],
            timed_out=counts["timed-out"],
            unknown=counts["unknown"],
            errors=counts["error"],
            disputed=counts["disputed"],
            fastest=sum(self.is_solved(run) and run.seconds <= best.seconds for run, best in pairs),
            mean_seconds=compute_shifted_geometric_mean(
                (self._get_penalised_seconds(r, 1) for r in runs), TIME_SHIFT
            ),
            lowest_mean=min(means),
            highest_mean=max(means),
            par2=float(np.mean([self._get_penalised_seconds(run, 2) for run in runs])),
            nodes=compute_shifted_geometric_mean(nodes, NODE_SHIFT) if nodes else None,
            root_gap=float(np.mean(gaps)) if gaps else None,
            arithmetic=", ".join(sorted(claims)) or None,
        )


def _find_contradictions(runs: Sequence[VariantRun]) -> list[Contradiction]:
    by_instance = defaultdict(list)
    for run in runs:
        by_instance[run.instance].append(run)
    contradictions = []
    for instance, instance_runs in by_instance.items():
        if {instance_runs[0].expected, *(run.verdict for run in instance_runs)} >= _DECIDED:
            sat, unsat = (
                tuple(dict.fromkeys(run.variant for run in instance_runs if run.verdict == verdict))
                for verdict in ("sat", "unsat")
            )
            contradictions.append(Contradiction(instance, instance_runs[0].expected, sat, unsat))
    return contradictions
