"""Removes the parts of an input cell that provably contain no counterexample."""

from collections.abc import Callable

from verifier.arrays import Floats
from verifier.budget import Budget
from verifier.search.context import create_context
from verifier.search.input_split.cell_filter import CellFilter
from verifier.settings import Settings
from verifier.spec.problem import Problem

# Maps a cell (2 x inputs) to disjoint boxes that contain all of its counterexamples, and to
# whether the cell is likely to contain one.
type FilterCell = Callable[[Floats], tuple[list[Floats], bool]]


def supports_cell_filter(problem: Problem) -> bool:
    """Whether the network of `problem` is small enough for `build_cell_filter`."""
    return CellFilter.applies_to(problem)


def build_cell_filter(problem: Problem, settings: Settings) -> FilterCell:
    """A filter for cells within the box of `problem`, in the arithmetic of `settings`."""
    return CellFilter(problem, create_context(settings, Budget())).filter_cell
