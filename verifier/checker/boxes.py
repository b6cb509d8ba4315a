"""Replays a depth-first bisection of the input box.

In each box, the neurons are bounded again, layer by layer. Each open disjunct then keeps only the
part of the box where some linear lower bounds are at most 0: those of its atoms, and those of the
weighted sums of its atoms that the certificate lists. The box shrinks to the hull of those parts,
and is bisected as the certificate specifies. Any other non-empty box is deferred to a subgoal.
"""

from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Ints
from verifier.checker.duality import (
    DualWorkspace,
    allocate_workspace,
    compute_bounds,
    find_groups,
    get_default_alpha,
)
from verifier.checker.fields import Fields, read_array, read_floats, read_integers, require
from verifier.checker.system import (
    BOUND,
    UNDERFLOW_ERROR,
    UNIT,
    System,
    compute_max_fan_out,
    get_entries,
    resume_propagation,
)
from verifier.network.graph import RELU
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.packing import unpack

EMPTY, DEFERRED_TO_SUBGOAL = -1, -2  # in `BisectionTree.axes`, for a box that is not bisected
_SHRINK_PASSES = 3
_MAX_DEPTH = 1000


class BisectionTree(NamedTuple):
    """The boxes of a `boxes` step, in depth-first order."""

    layer_starts: Array  # the last layer is the atoms
    axes: Array  # for each box, the input to bisect
    hulls: Array  # boxes x 2 x inputs: the search's boxes, so that rounding cannot diverge
    split_values: Array
    sides: Array  # 1 where the lower half is visited first
    sum_starts: Array  # for each box, the index of its first weighted sum
    sum_disjuncts: Array  # for each sum, the disjunct whose atoms it adds
    sum_weights: Array  # sums x atoms of that disjunct
    sum_slopes: Array  # sums x variables: 0 for the default alpha, otherwise 1 + 4 alpha


def check_boxes(system: System, disjuncts: list[Ints], step: Fields) -> list[System]:
    """Return `system` restricted to each box that remains. `disjuncts` lists atom variables."""
    tree = _read_bisection_tree(unpack(step["division"]), system, disjuncts)
    atom_starts = np.cumsum([0, *map(len, disjuncts)])
    root = system.copy_bounds()
    root.rounding_error[BOUND, root.rounding_error[BOUND] > 0] = np.inf  # as in the search
    failed_index, remaining_boxes = _replay_tree(root, atom_starts, np.concatenate(disjuncts), tree)
    require(failed_index < 0, f"box {failed_index} is not refuted")
    return [system.restrict_rows(slice(system.input_count), *box) for box in remaining_boxes]


def _read_bisection_tree(fields: Fields, system: System, disjuncts: list[Ints]) -> BisectionTree:
    axes = read_integers(fields, "axes", DEFERRED_TO_SUBGOAL, system.input_count)
    sum_counts = read_integers(fields, "sums", 0, 2**31, len(axes))
    sum_count = int(sum_counts.sum())
    layer_starts = read_integers(fields, "starts", system.input_count, system.size)
    tree = BisectionTree(
        layer_starts=np.unique(np.r_[layer_starts, system.size]),
        axes=axes,
        hulls=read_floats(fields, "hulls", len(axes), 2, system.input_count),
        split_values=read_floats(fields, "middles", len(axes)),
        sides=read_integers(fields, "sides", 0, 2, len(axes)),
        sum_starts=np.r_[0, np.cumsum(sum_counts)],
        sum_disjuncts=read_integers(fields, "owners", 0, len(disjuncts), sum_count),
        sum_weights=read_floats(fields, "weights", sum_count, max(map(len, disjuncts))),
        sum_slopes=read_array(fields, "slopes", "u", (sum_count, system.size)).astype(np.uint8),
    )
    require((tree.sum_weights >= 0).all(), "'weights' has a negative entry")
    require(
        tree.layer_starts[0] == system.input_count,
        f"'starts' omits the first layer, which starts at {system.input_count}",
    )
    return tree


@kernel
def _replay_tree(
    root: System, atom_starts: Array, atoms: Array, tree: BisectionTree
) -> tuple[int, list[Array]]:
    """Return the index of the first box that fails, or -1, and the boxes that remain.

    Disjunct k has the atoms atoms[atom_starts[k] : atom_starts[k + 1]].
    """
    size = len(root.bias)
    disjunct_count = len(atom_starts) - 1
    workspace = allocate_workspace(size, np.arange(size))
    slack = np.full(size, np.inf)
    max_fan_out = compute_max_fan_out(root, size)  # dropping ReLUs can only lower it
    stack = [(*_drop_inactive_relus(root), _get_box(root), np.ones(disjunct_count, np.bool_))]
    remaining_boxes = [_get_box(root)][:0]  # empty, with a type that Numba can infer
    for index, axis in enumerate(tree.axes):
        if not stack or len(stack) > _MAX_DEPTH:
            return index, remaining_boxes
        parent, groups, box, is_open = stack.pop()
        system = _restrict_to_box(parent, box)
        is_open = is_open.copy()
        workspace.group[:] = groups
        workspace.slot[:] = -1
        regions = np.empty((disjunct_count, 2, root.input_count))
        for disjunct in range(disjunct_count):
            for k in range(root.input_count):
                regions[disjunct, 0, k] = system.lower[k]
                regions[disjunct, 1, k] = system.upper[k]
        if _tighten_layers(system, tree.layer_starts, max_fan_out, slack, workspace):
            _shrink_by_atoms(system, slack, workspace, atom_starts, atoms, regions, is_open)
            _shrink_by_sums(
                system, slack, workspace, atom_starts, atoms, tree, index, regions, is_open
            )
        else:
            is_open[:] = False
        if axis == EMPTY:
            if is_open.any():
                return index, remaining_boxes
            continue
        box = tree.hulls[index].copy()
        _extend_hull(box, regions, is_open)
        if axis == DEFERRED_TO_SUBGOAL:
            remaining_boxes.append(box)
            continue
        first_half = box.copy()
        side = tree.sides[index]
        first_half[side, axis] = box[1 - side, axis] = tree.split_values[index]
        system, groups = _drop_inactive_relus(system)
        stack += [(system, groups, box, is_open), (system, groups, first_half, is_open)]
    for position, (_, _, box, _) in enumerate(stack):
        remaining_boxes.insert(position, box)
    return -1, remaining_boxes


@inner
def _extend_hull(hull: Array, regions: Array, is_open: Array) -> None:
    """Widen `hull` in place to contain the region of each open disjunct."""
    for disjunct in range(len(is_open)):
        if is_open[disjunct]:
            for k in range(hull.shape[1]):
                hull[0, k] = min(hull[0, k], regions[disjunct, 0, k])
                hull[1, k] = max(hull[1, k], regions[disjunct, 1, k])


@kernel
def _get_box(system: System) -> Array:
    return np.stack((system.lower[: system.input_count], system.upper[: system.input_count]))


@kernel
def _restrict_to_box(parent: System, box: Array) -> System:
    lower, upper = parent.lower.copy(), parent.upper.copy()
    for k in range(parent.input_count):
        lower[k] = max(lower[k], box[0, k])
        upper[k] = min(upper[k], box[1, k])
    rows = parent.indptr, parent.indices, parent.data, parent.bias, parent.kind
    errors = parent.fixed_error, parent.rounding_error.copy()
    return System(*rows, *errors, lower, upper, parent.input_count)


@kernel
def _drop_inactive_relus(parent: System) -> tuple[System, Array]:
    """Return `parent` without the rows and columns of ReLUs that are 0, and its row groups."""
    indptr = np.zeros_like(parent.indptr)
    indices = np.empty_like(parent.indices)
    data = np.empty_like(parent.data)
    fixed_error = parent.fixed_error.copy()
    is_inactive = (parent.kind == RELU) & (parent.upper <= 0)
    entry_count = 0
    for i in range(len(is_inactive)):
        if is_inactive[i]:
            fixed_error[i] = np.inf  # its equation no longer holds
        for entry in get_entries(parent, i, not is_inactive[i]):
            indices[np.uint64(entry_count)] = parent.indices[entry]
            data[np.uint64(entry_count)] = parent.data[entry]
            entry_count += 0 if is_inactive[np.uint32(parent.indices[entry])] else 1
        indptr[i + 1] = entry_count
    rows = indptr, indices[:entry_count], data[:entry_count], parent.bias, parent.kind
    errors = fixed_error, parent.rounding_error
    system = System(*rows, *errors, parent.lower, parent.upper, parent.input_count)
    return system, find_groups(system)


@kernel
def _tighten_layers(
    system: System, layer_starts: Array, max_fan_out: Array, slack: Array, workspace: DualWorkspace
) -> bool:
    """Tighten all bounds in place. Return False if two cross: the box has no counterexample."""
    lower, upper = system.lower, system.upper
    batch_size = LANES // 2  # each row takes a lane for each of its bounds
    rows = np.empty(batch_size, np.int64)
    row_count = 0
    ranges = np.empty((2, len(slack)))
    for layer in range(len(layer_starts) - 1):
        start, stop = layer_starts[layer], layer_starts[layer + 1]
        cached_count = layer_starts[layer - 1] if layer else 0
        resume_propagation(system, cached_count, start, stop, True, max_fan_out, slack, ranges)
        for i in range(start, stop):
            if system.kind[i] == RELU and lower[i] < 0 < upper[i]:
                workspace.objective[i, row_count] = 1
                workspace.objective[i, batch_size + row_count] = -1
                workspace.is_used[i] = True
                rows[row_count] = i
                row_count += 1
            if row_count == batch_size or (row_count and i == stop - 1):
                compute_bounds(system, slack, workspace, i + 1, False)
                for lane in range(row_count):
                    row = rows[lane]
                    lower[row] = max(lower[row], workspace.result[0, lane])
                    upper[row] = min(upper[row], -workspace.result[0, batch_size + lane])
                row_count = 0
    return not (lower > upper).any()


@kernel
def _shrink_by_atoms(
    system: System,
    slack: Array,
    workspace: DualWorkspace,
    atom_starts: Array,
    atoms: Array,
    regions: Array,
    is_open: Array,
) -> None:
    """Shrink each disjunct's region by its atoms. Clear `is_open` where it becomes empty."""
    forms = np.empty((len(atoms), 1 + system.input_count))
    for start in range(0, len(atoms), LANES):
        for lane, atom in enumerate(atoms[start : start + LANES]):
            workspace.objective[atom, lane] = 1
            workspace.is_used[atom] = True
        compute_bounds(system, slack, workspace, len(slack), False)
        for lane in range(min(LANES, len(atoms) - start)):
            _copy_linear_bound(workspace, lane, forms[start + lane])
    for disjunct in range(len(is_open)):
        start, stop = atom_starts[disjunct], atom_starts[disjunct + 1]
        for _ in range(_SHRINK_PASSES if stop - start > 1 else 1):
            for form in forms[start:stop]:
                is_open[disjunct] = is_open[disjunct] and _shrink_box(form, regions[disjunct])


@kernel
def _shrink_by_sums(
    system: System,
    slack: Array,
    workspace: DualWorkspace,
    atom_starts: Array,
    atoms: Array,
    tree: BisectionTree,
    box_index: int,
    regions: Array,
    is_open: Array,
) -> None:
    """Shrink the regions as `_shrink_by_atoms` does, by the weighted sums of box `box_index`."""
    form = np.empty(1 + system.input_count)
    for i in range(len(slack)):  # only an unstable ReLU needs a slot
        is_unstable = system.kind[i] == RELU and system.lower[i] < 0 < system.upper[i]
        workspace.slot[i] = i if is_unstable else -1
    stop = tree.sum_starts[box_index + 1]
    for start in range(tree.sum_starts[box_index], stop, LANES):
        disjuncts = tree.sum_disjuncts[start : min(start + LANES, stop)]
        for lane, disjunct in enumerate(disjuncts):
            for k, atom in enumerate(atoms[atom_starts[disjunct] : atom_starts[disjunct + 1]]):
                workspace.objective[atom, lane] = tree.sum_weights[start + lane, k]
                workspace.is_used[atom] = True
            for i, slope in enumerate(tree.sum_slopes[start + lane]):
                if workspace.slot[i] >= 0:
                    default_alpha = get_default_alpha(system.lower[i], system.upper[i])
                    workspace.alpha[i, lane] = (slope - 1) / 4 if slope else default_alpha
        compute_bounds(system, slack, workspace, len(slack), False)
        for lane, disjunct in enumerate(disjuncts):
            _copy_linear_bound(workspace, lane, form)
            is_open[disjunct] = is_open[disjunct] and _shrink_box(form, regions[disjunct])


@inner
def _copy_linear_bound(workspace: DualWorkspace, lane: int, form: Array) -> None:
    """Write the constant, and then the input coefficients, of the bound in `lane` to `form`."""
    form[0] = workspace.result[1, lane]
    for k in range(1, len(form)):
        form[k] = workspace.lam[k - 1, lane]


@inner
def _shrink_box(form: Array, box: Array) -> bool:
    """Shrink `box` in place around form @ [1, x] <= 0. Return False if that set is empty."""
    min_value = form[0]
    absolute_sum = abs(form[0])
    for k, slope in enumerate(form[1:]):
        min_value += min(slope * box[0, k], slope * box[1, k])
        absolute_sum += abs(slope) * (abs(box[0, k]) + abs(box[1, k]))
    max_increase = 2 * (len(form) + 8) * UNIT * absolute_sum + UNDERFLOW_ERROR - min_value
    if max_increase < 0:
        return False
    for k, slope in enumerate(form[1:]):
        if abs(slope) * (box[1, k] - box[0, k]) > max_increase:
            side = 1 if slope > 0 else 0
            box[side, k] = box[1 - side, k] + max_increase / slope
    return True
