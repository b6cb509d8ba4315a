"""Rewrites a condition on a gated network for an ungated network that contains all its paths."""

from functools import partial

import numpy as np

from verifier.arrays import Array, Ints
from verifier.network.builder import Builder
from verifier.network.gates.paths import (
    GateAssignment,
    build_undecided_path,
    enumerate_paths,
    get_gate_scores,
    unfold_paths,
)
from verifier.network.graph import STEP, Network
from verifier.spec import formula as f
from verifier.spec.passed_inputs import propagate_threshold


def unfold_gated_condition(
    network: Network, unsafe: f.Formula, start: GateAssignment | None, rounded_inputs: list[int]
) -> tuple[Network, f.All]:
    """Return the unfolded network, and a condition with one disjunct for each path.

    A disjunct states that the gates select its path and that `unsafe` holds on it.
    `start` has the gate decisions that are already fixed. What a gate passes on of
    `rounded_inputs` gets its own variable, as passed_inputs.py explains.
    """
    known = build_undecided_path(network)
    start = start or GateAssignment(known, ())
    known[: len(start.known)] = start.known  # a nonlinear property's rows follow the model's
    is_read = np.zeros((network.size, 1), bool)
    assumed = np.array(start.assumed, int)
    is_read[get_gate_scores(network, assumed)[0]] = True

    def mark_columns(atom: f.Atom) -> f.Atom:
        is_read[list(atom.columns)] = True
        return atom

    f.map_atoms(unsafe, mark_columns)
    paths = enumerate_paths(network, known, is_read)
    is_decided = (paths != known) & (network.kind == STEP)[:, None]
    is_decided[assumed] = True
    is_required = is_read.repeat(paths.shape[1], axis=1)
    gates, path_indices = np.nonzero(is_decided)
    is_required[get_gate_scores(network, gates)[0], path_indices] = True
    builder = Builder(network.input_count)
    variable_maps = unfold_paths(network, paths, is_required, builder)
    is_passed = np.isin(variable_maps, rounded_inputs)
    is_passed[: network.input_count] = False
    variable_maps[is_passed] = builder.add_weighted_sum(variable_maps[is_passed][:, None], 1.0)
    unfolded = builder.build()
    disjuncts = []
    for decisions, variable_map, gate_mask in zip(
        paths.T, variable_maps.T, is_decided.T, strict=True
    ):
        gate_atoms = build_decision_atoms(
            network, np.flatnonzero(gate_mask), decisions, variable_map
        )
        path_condition = f.map_atoms(
            unsafe, partial(_map_atom_to_path, variable_map, unfolded, rounded_inputs)
        )
        disjuncts.append(f.All((*gate_atoms, path_condition)))
    return unfolded, f.All((f.AnyOf(tuple(disjuncts)),))


def build_decision_atoms(
    network: Network, gates: Ints, decisions: Array, variable_map: Ints
) -> list[f.Atom]:
    """Return the atoms that hold if `gates` have the values in `decisions`.

    `variable_map` gives the atoms' column for each variable. Within its slack of the threshold,
    a gate may take either value.
    """
    scores, slack = get_gate_scores(network, gates)
    rows = variable_map[scores].tolist(), (1.0 - 2 * decisions[gates]).tolist(), slack.tolist()
    return [
        f.Atom((score,), (sign,), -tolerance) for score, sign, tolerance in zip(*rows, strict=True)
    ]


def _map_atom_to_path(
    variable_map: Ints, unfolded: Network, rounded_inputs: list[int], atom: f.Atom
) -> f.Formula:
    mapped = f.remap_columns(atom, variable_map[list(atom.columns)].tolist())
    if not isinstance(mapped, f.Atom):
        return mapped
    return propagate_threshold(mapped, unfolded, lambda: rounded_inputs)
