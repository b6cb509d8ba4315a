"""Checks bounds that are proved by branching trees, with multipliers at each leaf.

Node k is the root of tree k. With r roots, split s divides the node parents[s] into node r + 2s,
where the variable of slot splits[s] has z >= 0, and node r + 2s + 1, where it has z <= 0. The
leaves therefore cover each root, and every leaf is checked.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from verifier.arrays import Array, Floats, Ints
from verifier.checker.duality import DualWorkspace, allocate_workspace, compute_bounds, find_groups
from verifier.checker.fields import Fields, read_array, read_floats, read_integers, require
from verifier.checker.system import System, compute_max_fan_out, propagate_intervals
from verifier.numerics.jit import inner, kernel
from verifier.numerics.simd import FLOAT64_LANES as LANES
from verifier.numerics.simd import store
from verifier.packing import unpack

DEFERRED_TO_SUBGOAL = -1  # in `Trees.choices`: the leaf is refuted by a later goal
_MAX_BATCH_WORK = 1e8  # SIMD multiply-adds between two calls of `check_deadline`


class Trees(NamedTuple):
    slots: Array  # the variable of each slot
    targets: Array  # for each tree
    signs: Array
    claims: Array  # sign * z[target] >= claim. With a sign of 0, the root is infeasible.
    parents: Array  # for each split
    splits: Array
    choices: Array  # for each node, the index of its row of multipliers

    def list_leaves(self) -> Ints:
        return np.delete(np.arange(len(self.choices)), self.parents)


def read_trees(step: Fields, input_count: int, size: int) -> Trees:
    """Validate the trees of `step`, for a system of `size` variables."""
    slots = read_integers(step, "slots", input_count, size)
    targets = read_integers(step, "targets", input_count, size)
    require(len(np.unique(slots)) == len(slots), "'slots' lists a variable twice")
    root_count = len(targets)
    parents = read_integers(step, "parents", 0, 2**31)
    first_children = root_count + 2 * np.arange(len(parents))
    require((parents < first_children).all(), "'parents' has a node that follows its children")
    require(len(np.unique(parents)) == len(parents), "'parents' lists a node twice")
    splits = read_integers(step, "splits", 0, len(slots), len(parents))
    node_count = root_count + 2 * len(parents)
    choices = read_integers(step, "choices", DEFERRED_TO_SUBGOAL, 2**31, node_count)
    signs = read_integers(step, "signs", -1, 2, root_count)
    claims = read_floats(step, "claims", root_count)
    return Trees(slots, targets, signs, claims, parents, splits, choices)


def iterate_leaf_multipliers(
    step: Fields, trees: Trees
) -> Iterator[tuple[Ints, Ints, Array, Array]]:
    """Yield (leaves, their row indices, alpha, beta) for each block. Skip deferred leaves."""
    leaves = trees.list_leaves()
    leaves = leaves[np.argsort(trees.choices[leaves], kind="stable")]
    choices = trees.choices[leaves]
    first_row = 0
    for block in map(unpack, step["multipliers"]):
        beta = read_array(block, "beta", "uf", (None, len(trees.slots)))
        if beta.dtype == np.uint16:  # bfloat16: the upper half of a float32
            beta = (beta.astype(np.uint32) << 16).view(np.float32)
        alpha = read_array(block, "alpha", "u", beta.shape) if "alpha" in block else beta[:, :0]
        batch = slice(*np.searchsorted(choices, [first_row, first_row + len(beta)]))
        rows = choices[batch] - first_row
        yield leaves[batch], rows, alpha.astype(np.uint8), beta.astype(np.float64)
        first_row += len(beta)
    last_row = choices.max(initial=-1)
    require(last_row < first_row, f"a leaf uses row {last_row} of {first_row} rows of multipliers")


def check_trees(
    system: System, step: Fields, check_deadline: Callable[[], None]
) -> tuple[System, list[System]]:
    """Return `system` with the claimed bounds, and a system for each deferred leaf."""
    trees = read_trees(step, system.input_count, system.size)
    system = system.copy_bounds()
    stop = max(trees.slots.max(initial=0), trees.targets.max(initial=0)) + 1
    slack = np.full(system.size, np.inf)
    propagate_intervals(system, 0, stop, False, compute_max_fan_out(system, stop), slack)
    workspace = allocate_workspace(system.size, trees.slots)
    workspace.group[:] = find_groups(system)
    batch_size = LANES * int(1 + _MAX_BATCH_WORK / (system.indptr[stop] + stop))
    for leaves, choices, alpha, beta in iterate_leaf_multipliers(step, trees):
        for start in range(0, len(leaves), batch_size):
            check_deadline()
            batch = slice(start, start + batch_size)
            violation = _compute_max_violation(
                system, slack, workspace, stop, trees, leaves[batch], choices[batch], alpha, beta
            )
            require(violation <= 0, f"a leaf's bound is below its claim by {violation:.3g}")
    leaves = trees.list_leaves()
    deferred_leaves = leaves[trees.choices[leaves] == DEFERRED_TO_SUBGOAL]
    subproblems = [_restrict_to_node(system, trees, leaf) for leaf in deferred_leaves]
    lower: Floats = np.where(trees.signs > 0, trees.claims, np.nan)
    lower[(trees.signs == 0) & (trees.claims > 0)] = np.inf
    upper = np.where(trees.signs < 0, -trees.claims, np.nan)
    return system.restrict_rows(trees.targets, lower, upper), subproblems


def _restrict_to_node(system: System, trees: Trees, node: int) -> System:
    phases = np.zeros((len(trees.slots), 1))
    write_node_phases(trees, node, phases, 0)
    lower = np.where(phases[:, 0] > 0, 0, np.nan)
    upper = np.where(phases[:, 0] < 0, 0, np.nan)
    return system.restrict_rows(trees.slots, lower, upper)


@kernel
def write_node_phases(trees: Trees, node: int, phases: Array, column: int) -> int:
    """Write the splits above `node` to phases[slot, column], and return the node's root."""
    while node >= len(trees.targets):
        split, side = divmod(node - len(trees.targets), 2)
        phases[trees.splits[split], column] = 1 if side == 0 else -1
        node = trees.parents[split]
    return node


@kernel
def _compute_max_violation(
    system: System,
    slack: Array,
    workspace: DualWorkspace,
    stop: int,
    trees: Trees,
    leaves: Array,
    choices: Array,
    alpha: Array,
    beta: Array,
) -> float:
    """Return the maximum of claim - bound over `leaves`. `choices` indexes `alpha` and `beta`."""
    max_violation = -np.inf
    roots = np.zeros(LANES, np.int64)
    loaded_rows = np.full(LANES, -1)
    for start in range(0, len(leaves), LANES):
        lane_count = min(LANES, len(leaves) - start)
        for slot in range(len(trees.slots)):
            store(workspace.phase, slot, 0)
        for lane in range(lane_count):
            root = write_node_phases(trees, leaves[start + lane], workspace.phase, lane)
            roots[lane] = root
            workspace.objective[trees.targets[root], lane] = trees.signs[root]
            workspace.is_used[trees.targets[root]] = True
            row = choices[start + lane]
            if loaded_rows[lane] != row:
                loaded_rows[lane] = row
                _load_multipliers(workspace, lane, alpha[row], beta[row])
        for slot, variable in enumerate(trees.slots):
            for lane in range(LANES):
                workspace.is_used[variable] |= workspace.beta[slot, lane] != 0
        compute_bounds(system, slack, workspace, stop, alpha.shape[1] == 0)
        for lane in range(lane_count):
            violation = trees.claims[roots[lane]] - workspace.result[0, lane]
            max_violation = max(max_violation, violation)
    return max_violation


@inner
def _load_multipliers(workspace: DualWorkspace, lane: int, alpha: Array, beta: Array) -> None:
    for slot in range(len(alpha)):
        workspace.alpha[slot, lane] = alpha[slot] * (1 / 255)
    for slot in range(len(beta)):
        workspace.beta[slot, lane] = beta[slot]
