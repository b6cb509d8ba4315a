"""The paths through a gated network, and ordinary networks that compute them.

`decisions` is a table with a row for each variable and a column for each path. It holds 0 or 1
where the path's decisions give a variable that value, and OPEN elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from verifier.arrays import Array, Floats, Ints, Mask
from verifier.errors import InputError
from verifier.network.builder import ABSENT, Builder
from verifier.network.graph import GATE_KINDS, LINEAR, SELECT, STEP, Network

OPEN = -1
MAX_PATHS = 256
MAX_UNFOLDED_WEIGHTS = 2**23  # or twice the network's weight count, if larger
_MAX_TABLE_SIZE = 2**27
# Maps the builder, the rows whose gate is open and the new indices so far to those rows' indices.
type Relaxation = Callable[[Builder, Ints, Ints], Ints]


class TooManyPaths(InputError):
    pass


@dataclass(frozen=True, eq=False)
class GateAssignment:
    """The runs on which the gates take the decisions in `known`."""

    known: Array  # one path
    assumed: tuple[int, ...]  # the gates that were branched on; bounds decided the others


def get_gate_scores(network: Network, gates: Ints) -> tuple[Ints, Floats]:
    """Return the variable that each of `gates` reads, and the gate's slack."""
    return network.weights.indices[network.weights.indptr[gates]], network.bias[gates]


def build_undecided_path(network: Network) -> Array:
    """Return the decisions of one path, on which no gate is decided."""
    is_constant = (network.kind == LINEAR) & (np.diff(network.weights.indptr) == 0)
    is_constant[[*range(network.input_count), *network.output_placeholders]] = False
    is_boolean = is_constant & np.isin(network.bias, (0, 1))
    decisions = np.where(is_boolean, network.bias, OPEN).astype(np.int8)
    return propagate_decisions(network, decisions[:, None])


def propagate_decisions(network: Network, decisions: Array) -> Array:
    """Return `decisions` with all the values that they imply."""
    decisions = decisions.copy()
    for rows, operands in network.selects:
        condition, then, otherwise = decisions[operands]
        common = np.where(then == otherwise, then, OPEN)
        selected = np.where(condition == 1, then, np.where(condition == 0, otherwise, common))
        decisions[rows] = np.maximum(decisions[rows], selected)
    return decisions


def _find_needed_variables(network: Network, decisions: Array, targets: Mask) -> Mask:
    """Mark what `targets` depend on, for each path. A layer without gates is marked entirely."""
    result = np.broadcast_to(targets, decisions.shape).copy()
    for rows, kind, block in reversed(list(network.iterate_layers())):
        is_needed = result[rows]
        sources = network.sources[rows.start]
        if kind == STEP:
            np.logical_or.at(result, block.indices, is_needed & (decisions[rows] == OPEN))
        elif kind == SELECT:
            decision = decisions[sources[0]]
            uses = (decision == OPEN) & (decisions[rows] == OPEN), decision != 0, decision != 1
            for source, is_used in zip(sources, uses, strict=True):
                np.logical_or.at(result, source, is_needed & is_used)
        else:
            is_needed[:] = is_needed.any(axis=0)
            result[sources] |= is_needed[0]
    return result


def find_open_gates(network: Network, decisions: Array, targets: Mask) -> Mask:
    """Mark the undecided gates that `targets` depend on, for each path."""
    is_open: Mask = (decisions == OPEN) & (network.kind == STEP)[:, None]
    return is_open & _find_needed_variables(network, decisions, targets)


def enumerate_paths(
    network: Network, decisions: Array, targets: Mask, limit: int = MAX_PATHS
) -> Array:
    """List every assignment of the open gates that `targets` depend on, earliest gate first."""
    limit = min(limit, _MAX_TABLE_SIZE // network.size)
    while (is_split := (gates := find_open_gates(network, decisions, targets)).any(axis=0)).any():
        if decisions.shape[1] + is_split.sum() > limit:
            raise TooManyPaths(f"the network's gates give it more paths than the limit of {limit}")
        first_gates = gates[:, is_split].argmax(axis=0), np.arange(is_split.sum())
        false_paths = decisions[:, is_split]
        false_paths[first_gates] = 0
        true_paths = decisions[:, is_split]
        true_paths[first_gates] = 1
        decisions = np.hstack([decisions[:, ~is_split], false_paths, true_paths])
        decisions = propagate_decisions(network, decisions)
    return decisions


def unfold_paths(
    network: Network,
    decisions: Array,
    targets: Mask,
    builder: Builder,
    relaxation: Relaxation | None = None,
) -> Ints:
    """Add rows that compute `targets` on each path, and return a table of their indices.

    Paths share a layer as long as it reads the same variables. Each copy has exactly the model's
    arithmetic. Open gates need a `relaxation`, and then there is only one path. If that leaves a
    variable ABSENT, so is every variable that depends on it.
    """
    is_needed = _find_needed_variables(network, decisions, targets)
    max_weight_count = max(2 * network.weights.nnz, MAX_UNFOLDED_WEIGHTS)
    weight_count = 0
    new_indices = np.full(decisions.shape, ABSENT, np.int32)
    new_indices[: network.input_count] = builder.inputs[: network.input_count, None]
    builder.copy_input_types(network, builder.inputs[: network.input_count])
    for rows, kind, block in network.iterate_layers():
        if not is_needed[rows].any():
            continue
        if kind not in GATE_KINDS:
            operands = new_indices[network.sources[rows.start]]
            paths = np.flatnonzero(is_needed[rows.start] & (operands != ABSENT).all(axis=0))
            if not len(paths):
                continue
            first_paths: dict[bytes, int] = {}  # the first path that has the same operands
            representatives = [
                first_paths.setdefault(operands[:, path].tobytes(), path) for path in paths.tolist()
            ]
            distinct_paths = list(first_paths.values())
            weight_count += len(distinct_paths) * block.nnz
            if weight_count > max_weight_count:
                raise TooManyPaths(
                    f"the paths through the network's gates take over {max_weight_count:,} weights"
                )
            terms = new_indices.T[distinct_paths][:, block.indices]
            copies = builder.repeat(block, terms, network.bias[rows], kind, network.rounding[rows])
            new_indices[rows, paths] = copies[np.searchsorted(distinct_paths, representatives)].T
            continue
        is_open = decisions[rows] == OPEN
        if kind == STEP:
            new_indices[rows] = builder.get_truth_constants(decisions[rows] == 1)
        else:
            condition, then, otherwise = network.sources[rows.start]
            new_indices[rows] = np.where(
                decisions[condition] == 1, new_indices[then], new_indices[otherwise]
            )
            is_open &= decisions[condition] == OPEN
        open_rows = rows.start + np.flatnonzero((is_open & is_needed[rows]).any(axis=1))
        if len(open_rows):
            assert relaxation, f"the gates of rows {open_rows} are needed, but not decided"
            new_indices[open_rows, 0] = relaxation(builder, open_rows, new_indices[:, 0])
    return new_indices
