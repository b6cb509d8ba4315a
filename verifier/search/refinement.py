"""Where a smooth network's envelopes prevent a proof, it is searched again with finer ones."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from verifier.arrays import Ints
from verifier.network.nonlinear_operators import is_smooth
from verifier.proof.recorder import ProofRecorder
from verifier.search.argument_bounds import ArgumentEffort
from verifier.search.input_split.bisection import bisect_into_subgoals
from verifier.search.input_split.dimension import MAX_SPLIT_INPUTS
from verifier.search.root_bounds import FIRST_PIECE_COUNT, OPTIMISED_SLOPES, RootNetwork
from verifier.settings import Settings

_PIECES_BEFORE_BISECTION, _MAX_PIECE_COUNT, _MAX_BISECTIONS_PER_INPUT = 16, 1024, 10
_FIRST_TIGHTENED_PIECES = 3
_FIRST_SPLITS, _SPLIT_GROWTH, _MAX_SPLITS = 4, 4, 1000


class BisectionNeeded(Exception):
    """The bounds leave a function's domain or a type's range, which those on a half may not."""


class RefinementLevel(NamedTuple):
    root: RootNetwork
    piece_count: int = FIRST_PIECE_COUNT
    bisection_count: int = 0
    splits: float = 0.0  # in the tree for each side of a smooth neuron

    @classmethod
    def create_first(cls, root: RootNetwork, settings: Settings) -> RefinementLevel:
        """With many inputs, few pieces on tight bounds prove most, as their slopes converge."""
        level = cls(root)
        has_many_inputs = len(level._free_inputs) > MAX_SPLIT_INPUTS
        if has_many_inputs and settings.bounds == "auto":
            return cls(root, _FIRST_TIGHTENED_PIECES, splits=_FIRST_SPLITS)
        return level

    @property
    def can_tighten(self) -> bool:
        return 0 < self.splits < _MAX_SPLITS

    def list_efforts(self) -> list[ArgumentEffort]:
        """To try in turn at the root. Back-substitution alone is quick, and often enough."""
        if not self.splits:
            return [OPTIMISED_SLOPES]
        is_first = (self.piece_count, self.splits) == (_FIRST_TIGHTENED_PIECES, _FIRST_SPLITS)
        trees = ArgumentEffort(splits=self.splits)
        return [ArgumentEffort(), trees] if is_first and self.is_smooth else [trees]

    def tighten_arguments(self) -> RefinementLevel:
        return self._replace(splits=_SPLIT_GROWTH * self.splits)

    @property
    def is_smooth(self) -> bool:
        return bool(is_smooth(self.root.network.kind).any())

    @property
    def can_refine(self) -> bool:
        if not self.is_smooth:
            return False
        return self.can_bisect if self._should_bisect else self.piece_count < _MAX_PIECE_COUNT

    @property
    def can_bisect(self) -> bool:
        count = len(self._free_inputs)
        has_few_inputs = self.is_smooth and count <= MAX_SPLIT_INPUTS
        return has_few_inputs and self.bisection_count < _MAX_BISECTIONS_PER_INPUT * count

    def list_refinements(self, recorder: ProofRecorder) -> list[RefinementLevel]:
        """More pieces or, where inputs are few, the halves of the box, where curves bend less."""
        if not self._should_bisect:
            growth = 1.5 if self.splits else 2
            return [self._replace(piece_count=math.ceil(growth * self.piece_count))]
        return self.bisect_box(recorder)

    def bisect_box(self, recorder: ProofRecorder) -> list[RefinementLevel]:
        axis = int(self._free_inputs[self.bisection_count % len(self._free_inputs)])
        halves = bisect_into_subgoals(self.root.network, axis, recorder)
        roots = [replace(self.root, network=half) for half in halves]
        return [RefinementLevel(root, self.piece_count, self.bisection_count + 1) for root in roots]

    @property
    def _free_inputs(self) -> Ints:
        return np.flatnonzero(np.less(*self.root.network.box))

    @property
    def _should_bisect(self) -> bool:
        has_few_inputs = 0 < len(self._free_inputs) <= MAX_SPLIT_INPUTS
        return self.piece_count >= _PIECES_BEFORE_BISECTION and has_few_inputs
