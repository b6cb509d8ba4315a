"""Checks a bisection of the input box, on a network whose smooth functions are not yet relaxed.

Each box of the tree is bounded on its own. An open disjunct keeps only the region where the linear
lower bounds of its atoms, and of the listed weighted sum of them, are at most 0. The box's two
children cover the listed hull, for the listed disjuncts. These bounds differ slightly from the
search's, so some of a region may lie elsewhere. The checker refutes that residue by bisection.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints, Mask
from verifier.checker.box_relaxation import BoxRelaxation, LayeredModel, minimise_forms
from verifier.checker.fields import Fields, read_array, read_floats, read_integers, require
from verifier.packing import unpack

_MAX_INPUTS = 64
_MAX_VALUES, _MAX_WEIGHTS = 200_000, 4_000_000  # of variables, and of atoms, in one batch of boxes
_SHRINK_PASSES = 2
# The residue may take this many rounds of bisection, and this many boxes for each of the tree's.
_MAX_ROUNDS, _MAX_EXTRA_BOXES, _MIN_EXTRA_BOXES = 200, 50, 20_000


class _Tree(NamedTuple):
    """A node's box is a half of its parent's hull. Node 0 is the root."""

    parents: Ints
    sides: Ints  # 0 for the lower half
    axes: Ints  # the input to bisect, or -1 for a leaf
    weights: Floats  # nodes x the atoms of all the disjuncts
    hull_indices: Ints  # of each node in the arrays below, which omit the leaves
    split_values: Floats
    hulls: Floats
    is_open: Mask  # x disjuncts


class _Regions(NamedTuple):
    """Boxes in which one disjunct each remains to be refuted."""

    limits: Floats  # regions x (lower, upper) x inputs
    disjuncts: Ints
    nodes: Ints  # whose weights apply

    def select(self, selection: Ints | Mask | slice) -> _Regions:
        return _Regions(self.limits[selection], self.disjuncts[selection], self.nodes[selection])


def _concatenate_regions(parts: list[_Regions]) -> _Regions:
    return _Regions(*map(np.concatenate, zip(*parts, strict=True)))


def check_nonlinear_boxes(
    model: LayeredModel, disjuncts: list[Ints], step: Fields, check_deadline: Callable[[], None]
) -> None:
    """Raise `Rejected` unless `step` refutes `disjuncts`, each of which lists atom variables."""
    system = model.system
    inputs = read_integers(step, "inputs", 0, system.input_count)
    is_set = 0 < len(inputs) == len(set(inputs.tolist())) <= _MAX_INPUTS
    require(is_set, f"'inputs' must be from 1 to {_MAX_INPUTS} different inputs")
    tree = _read_tree(step["blocks"], len(inputs), disjuncts)
    checker = _TreeChecker(model, inputs, disjuncts, tree)
    weight_count = tree.weights.shape[1] * (system.size - model.layers[-1].rows.start)
    batch_size = min(_MAX_VALUES // system.size, _MAX_WEIGHTS // weight_count) + 1
    node_count = len(tree.axes)
    box_allowance = _MIN_EXTRA_BOXES + _MAX_EXTRA_BOXES * node_count
    residues = []
    for start in range(0, node_count, batch_size):
        check_deadline()
        residues.append(checker.find_residue(np.arange(start, min(start + batch_size, node_count))))
    residue = _concatenate_regions(residues)
    for _ in range(_MAX_ROUNDS):
        box_allowance -= len(residue.nodes)
        if not len(residue.nodes) or box_allowance < 0:
            break
        residues = []
        for start in range(0, len(residue.nodes), batch_size):
            check_deadline()
            residues.append(
                checker.bisect_residue(residue.select(slice(start, start + batch_size)))
            )
        residue = _concatenate_regions(residues)
    require(not len(residue.nodes), f"box {min(residue.nodes, default=0)} is not refuted")


def _read_block(data: bytes, input_count: int, disjuncts: list[Ints]) -> tuple[Array, ...]:
    fields = unpack(data)
    axes = read_integers(fields, "axes", -1, input_count)
    split_count = int((axes >= 0).sum())
    weights = read_array(fields, "weights", "f", (len(axes), sum(map(len, disjuncts))))
    require((weights >= 0).all(), "'weights' has a negative entry, or a NaN")
    return (
        read_integers(fields, "first", 0, 2**61, 1) + np.arange(len(axes)),
        read_integers(fields, "links", -1, 2**62, len(axes)),
        axes,
        weights,
        read_floats(fields, "middles", split_count),
        read_floats(fields, "hulls", split_count, 2, input_count),
        read_array(fields, "open", "u", (split_count, len(disjuncts))) > 0,
    )


def _read_tree(blocks: list[bytes], input_count: int, disjuncts: list[Ints]) -> _Tree:
    require(isinstance(blocks, list) and blocks, "'blocks' is empty, or is not a list")
    parts = [_read_block(block, input_count, disjuncts) for block in blocks]
    numbers, links, axes, weights, *split_fields = map(np.concatenate, zip(*parts, strict=True))
    require(len(numbers) and (np.diff(numbers) > 0).all(), "the boxes' numbers do not ascend")
    halves = (2 * numbers[axes >= 0, None] + np.arange(2)).ravel()
    is_tree = links[0] == -1 and np.array_equal(np.sort(links[1:]), halves)
    require(is_tree and (links // 2 < numbers).all(), "'links' must list each half once, in order")
    parents = np.searchsorted(numbers, links // 2)
    return _Tree(parents, links % 2, axes, weights, np.cumsum(axes >= 0) - 1, *split_fields)


class _TreeChecker:
    def __init__(
        self, model: LayeredModel, inputs: Ints, disjuncts: list[Ints], tree: _Tree
    ) -> None:
        self._model = model
        self._inputs = inputs
        self._tree = tree
        self._root_box = np.array([model.system.lower[inputs], model.system.upper[inputs]])
        self._atom_rows = model.layers[-1].rows
        self._lengths = np.array([len(atoms) for atoms in disjuncts])
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._atoms = np.concatenate(disjuncts) - self._atom_rows.start

    def find_residue(self, nodes: Ints) -> _Regions:
        """Return what neither the bounds nor the children of `nodes` exclude."""
        tree = self._tree
        boxes, is_open = self._get_boxes(nodes)
        box_indices, disjuncts = np.nonzero(is_open)
        regions = _Regions(boxes[box_indices], disjuncts, nodes[box_indices])
        regions = self._shrink_regions(regions, boxes, box_indices)
        is_deferred = tree.axes[regions.nodes] >= 0
        deferred = regions.select(is_deferred)
        is_deferred[is_deferred] = tree.is_open[
            tree.hull_indices[deferred.nodes], deferred.disjuncts
        ]
        deferred = regions.select(is_deferred)
        hulls = tree.hulls[tree.hull_indices[deferred.nodes]]
        residues = [regions.select(~is_deferred)]
        for side, is_outside in enumerate([np.less, np.greater]):
            indices, axes = np.nonzero(is_outside(deferred.limits[:, side], hulls[:, side]))
            slabs = deferred.select(indices)
            slabs.limits[np.arange(len(axes)), 1 - side, axes] = hulls[indices, side, axes]
            residues.append(slabs)
        return _concatenate_regions(residues)

    def bisect_residue(self, regions: _Regions) -> _Regions:
        """Return the halves of what the bounds leave of `regions`."""
        regions = self._shrink_regions(
            regions, regions.limits.copy(), np.arange(len(regions.nodes))
        )
        node_boxes, _ = self._get_boxes(regions.nodes)
        shares = np.diff(regions.limits, axis=1) / np.diff(node_boxes, axis=1)
        axes = np.nan_to_num(shares[:, 0]).argmax(axis=1)
        indices = np.arange(len(axes))
        midpoints = regions.limits[indices, :, axes].mean(axis=1)
        halves = [regions.select(indices), regions.select(indices)]
        for side, half in enumerate(halves):
            half.limits[indices, side, axes] = midpoints
        return _concatenate_regions(halves)

    def _get_boxes(self, nodes: Ints) -> tuple[Floats, Mask]:
        """Return the box of each of `nodes`, and the mask of its disjuncts."""
        tree = self._tree
        boxes = np.tile(self._root_box, (len(nodes), 1, 1))
        is_open = np.ones((len(nodes), len(self._lengths)), bool)
        children = np.flatnonzero(nodes)
        parents = tree.parents[nodes[children]]
        hull_indices = tree.hull_indices[parents]
        boxes[children] = tree.hulls[hull_indices]
        limits = 1 - tree.sides[nodes[children]]
        boxes[children, limits, tree.axes[parents]] = tree.split_values[hull_indices]
        is_open[children] = tree.is_open[hull_indices]
        require((boxes[:, 0] <= boxes[:, 1]).all(), "a box has crossed limits")
        return boxes, is_open

    def _shrink_regions(self, regions: _Regions, boxes: Floats, box_indices: Ints) -> _Regions:
        """Return the non-empty parts of `regions`. Region k lies in boxes[box_indices[k]]."""
        relaxation = BoxRelaxation(self._model, self._inputs, boxes)
        # Shorter disjuncts repeat their last atom.
        lengths = self._lengths[regions.disjuncts, None]
        positions = np.arange(self._lengths.max())
        entries = self._starts[regions.disjuncts, None] + np.minimum(positions, lengths - 1)
        atoms = self._atoms[entries]
        is_positive = (relaxation.lower[self._atom_rows] > 0) & relaxation.is_valid
        remaining = np.flatnonzero(~is_positive[atoms, box_indices[:, None]].any(axis=1))
        keys = atoms[remaining] * len(boxes) + box_indices[remaining, None]
        keys, form_indices = np.unique(keys, return_inverse=True)
        weights = np.equal.outer(np.arange(len(is_positive)), keys // len(boxes))
        forms = relaxation.bound_atom_sums(weights.astype(float), keys % len(boxes))
        limits = regions.limits[remaining]
        is_open = np.ones(len(regions.nodes), bool)
        for indices in [*form_indices.T] * _SHRINK_PASSES:
            is_open[remaining] &= _shrink_boxes(forms[indices], limits)
        regions.limits[remaining] = limits
        remaining = remaining[is_open[remaining]]
        sums = remaining[lengths[remaining, 0] > 1]
        weights = np.zeros((len(is_positive), len(sums)))
        listed = self._tree.weights[regions.nodes[sums, None], entries[sums]]
        weights[atoms[sums], np.arange(len(sums))[:, None]] = listed
        limits = regions.limits[sums]
        is_open[sums] = _shrink_boxes(
            relaxation.bound_atom_sums(weights, box_indices[sums]), limits
        )
        regions.limits[sums] = limits
        return regions.select(remaining[is_open[remaining]])


def _shrink_boxes(forms: Floats, boxes: Floats) -> Mask:
    """Shrink each box in place around form @ [1, x] <= 0. Return where that may not be empty."""
    max_increase = -minimise_forms(forms, boxes)[:, None]
    slopes = forms[:, 1:]
    lower, upper = boxes[:, 0].copy(), boxes[:, 1].copy()
    steps = max_increase / slopes  # a NaN changes nothing
    boxes[:, 0] = np.where(slopes < 0, np.fmax(upper + steps, lower), lower)
    boxes[:, 1] = np.where(slopes > 0, np.fmin(lower + steps, upper), upper)
    return np.asarray(~(max_increase[:, 0] < 0))
