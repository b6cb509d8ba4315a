"""What the scheduler asks of an engine."""

from collections.abc import Callable, Iterator
from typing import Protocol

from verifier.arrays import Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.search.context import SearchContext


class Engine(Protocol):
    stage: str  # its name in results and statistics

    def run(self, work_limit: float) -> Ints:
        """Search for about `work_limit`, and return the labels of the disjuncts refuted so far.

        Candidates go to `SearchContext.try_points`, and proof steps to the context's recorder.
        Raises NumericalTie where the bounds reach 0 and no candidate replays.
        """


class RefinementNeeded(Exception):
    """The envelopes of smooth activations are too coarse for a proof."""


class TighteningNeeded(Exception):
    """The envelopes should be built again, on tighter bounds of their arguments."""


# Runs engines until no disjunct can hold. After each time slice it yields that engine's stage.
type Strategy = Callable[[BoundedNetwork, SearchContext], Iterator[str]]
