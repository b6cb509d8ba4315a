"""What the engines of one query share, and the exceptions by which they end it."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np

from verifier.arrays import Floats
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.budget import Budget
from verifier.proof.recorder import ProofRecorder
from verifier.proof.saved_search import EarlierSearch
from verifier.result import Counterexample, Stats
from verifier.search.devices import create_backend
from verifier.settings import Settings
from verifier.spec.balls import Ball

if TYPE_CHECKING:
    from verifier.extensions.loading import Extension

_MAX_CANDIDATES = 64
_TIE = "a numerical tie: the best margin is within rounding of 0"


class CounterexampleFound(Exception):
    def __init__(self, counterexample: Counterexample, stage: str) -> None:
        self.counterexample = counterexample
        self.stage = stage


class LooseProblem(Exception):
    """A point satisfies the conditions on the logits, but not those on the probabilities."""


class Undecided(Exception):
    """More time would not help. The message says why."""

    def without_traceback(self) -> Undecided:
        """A copy that can be stored without keeping the search's arrays alive.

        `copy.copy` would not do: once Dask is imported, it copies tracebacks too.
        """
        return type(self)(*self.args)


class NumericalTie(Undecided):
    """The bounds reach 0, but no point replays."""

    def __init__(self, reason: str = _TIE) -> None:
        super().__init__(reason)


@dataclass(frozen=True, kw_only=True)
class SearchContext(BoundContext):
    settings: Settings
    rng: np.random.Generator
    stats: Stats = field(default_factory=Stats)
    confirm: Callable[[Floats], Counterexample | None] = lambda _: None
    ball: Ball | None = None  # that contains every counterexample
    candidates: deque[Floats] = field(default_factory=partial(deque, maxlen=_MAX_CANDIDATES))
    earlier: EarlierSearch = field(default_factory=EarlierSearch)  # of a like query
    is_certifiable_only: bool = False  # whether every technique must have a proof step
    extensions: Mapping[str, Extension] = field(default_factory=dict)  # by setting
    _lock: Lock = field(default_factory=Lock)

    @property
    def is_real(self) -> bool:
        return self.settings.arithmetic == "real"

    def with_validator(self, confirm: Callable[[Floats], Counterexample | None]) -> SearchContext:
        return replace(self, confirm=confirm, candidates=deque(maxlen=_MAX_CANDIDATES))

    def try_points(self, points: Iterable[Floats], stage: str) -> None:
        """Raise CounterexampleFound if one of `points` replays as a counterexample."""
        for point in points:
            self.candidates.append(point)
            if counterexample := self.confirm(point):
                raise CounterexampleFound(counterexample, stage)

    def add_counts(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                setattr(self.stats, name, getattr(self.stats, name) + int(amount))

    def report_root(self, network: BoundedNetwork) -> None:
        self.stats.unstable_relus = len(network.unstable)
        self.stats.root_gap = abs(network.gap) if np.isfinite(network.gap) else None

    def list_unchecked_extensions(self) -> tuple[str, ...]:
        """Return the labels of the extensions whose cuts or bounds the search has used."""
        counts = {"cuts": self.stats.extension_cuts, "bounds": self.stats.extension_bounds}
        return tuple(self.extensions[setting].label for setting, count in counts.items() if count)

    def copy_stats(self) -> Stats:
        with self._lock:
            return replace(self.stats, seconds=dict(self.stats.seconds))

    @contextmanager
    def measure_stage(self, name: str) -> Iterator[None]:
        """Add the elapsed time to the statistics. The search never reads it."""
        start = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                seconds = self.stats.seconds.get(name, 0) + time.monotonic() - start
                self.stats.seconds[name] = round(seconds, 6)


def create_context(
    settings: Settings, budget: Budget, recorder: ProofRecorder | None = None
) -> SearchContext:
    rng = np.random.default_rng(settings.seed)
    return SearchContext(
        settings=settings,
        rng=rng,
        budget=budget,
        backend=create_backend(settings.device),
        recorder=recorder or ProofRecorder(),
    )
