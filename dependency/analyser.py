"""Finds dependencies within and between layers, by fixing one phase and bounding another neuron.

A conclusion needs a strict sign, because both phases hold at z = 0.
"""

import numpy as np

from verifier.arrays import Floats, Ints, Mask
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, Nodes, build_problems
from verifier.bounds.evaluation import evaluate_pre_activations
from verifier.bounds.splits import convert_phases
from verifier.budget import Budget
from verifier.dependency.graph import Dependencies, compute_closure

_CALL_WORK, _PAIR_WORK = 1.5e-3, 5e-8
_STEPS = 5
_MAX_RELUS, _PROBES_PER_RELU = 300, 20
_BATCH_PROBES = 1024
_INTRA_LAYER_FACTOR, _INTER_LAYER_FACTOR = 8.0, 2.0  # of a premise's initial multiplier
_MIDPOINTS_PER_LITERAL = 4


class DependencyAnalyser:
    """ReLUs and literals are indexed over `network.unstable`."""

    def __init__(
        self, network: BoundedNetwork, context: BoundContext, rng: np.random.Generator
    ) -> None:
        self._network = network
        self._relus = network.unstable
        self._rng = rng
        self._dual = DualBound(network, context, network.first_atom)

    def find_global_dependencies(self, budget: Budget) -> Dependencies:
        """Return dependencies between the ReLUs that are closest to being stable."""
        lower, upper = self._network.lower[self._relus], self._network.upper[self._relus]
        candidates = np.argsort(np.minimum(-lower, upper) / (upper - lower))[:_MAX_RELUS]
        max_probes = _PROBES_PER_RELU * len(candidates)
        return self.find_dependencies(np.zeros(len(lower), int), candidates, max_probes, budget)

    def find_dependencies(
        self, phases: Ints, candidates: Ints, max_probes: int, budget: Budget
    ) -> Dependencies:
        """Probe up to `max_probes` pairs of the ReLUs `candidates`, assuming `phases`."""
        candidates = np.sort(candidates)
        literals = np.column_stack([2 * candidates, 2 * candidates + 1]).ravel()
        rows = self._relus[literals // 2]
        signs = 2 * (literals % 2) - 1
        nodes = self._allocate_nodes(phases, len(literals))
        indices = np.arange(len(literals))
        # Literal k holds wherever signs[k] * z > 0, and node k stores that bound's multipliers.
        options = SolveOptions(_STEPS, value_count=self._network.input_count)
        problems = build_problems(rows, signs, indices, indices)
        solution = self._dual.solve(problems, options, budget, nodes)
        bounds = solution.bound
        budget.charge(_CALL_WORK + _PAIR_WORK * len(literals) ** 2)

        is_open = np.repeat((bounds <= 0).reshape(-1, 2).all(axis=1), 2)
        is_plausible = self._find_unrefuted_pairs(solution.values, rows, signs, phases)
        is_plausible &= is_open & is_open[:, None] & (rows[:, None] < rows)
        premises, conclusions = np.nonzero(is_plausible)
        # The likeliest pairs have a premise that rarely holds, and a conclusion that usually does.
        shortfalls = -bounds / (self._network.upper - self._network.lower)[rows]
        selected = np.argsort(shortfalls[conclusions] + shortfalls[premises ^ 1])[:max_probes]
        selected = selected[np.argsort(conclusions[selected], kind="stable")]
        premises, conclusions = premises[selected], conclusions[selected]

        # A few steps cannot raise the premise's multiplier from 0, especially within a layer. It
        # starts above the value at which the premise's shortfall cancels the conclusion's.
        layers = self._network.get_layer_indices(rows)
        is_intra_layer = layers[premises] == layers[conclusions]
        initial_betas = np.where(is_intra_layer, _INTRA_LAYER_FACTOR, _INTER_LAYER_FACTOR)
        initial_betas *= bounds[conclusions] / np.minimum(bounds[premises], -1e-30)
        is_proved = np.zeros(len(premises), bool)
        for start in range(0, len(premises), _BATCH_PROBES):
            batch = slice(start, start + _BATCH_PROBES)
            assumed, targets = premises[batch], conclusions[batch]
            multipliers = nodes.multipliers.read(targets)
            indices = np.arange(len(assumed))
            slots = self._dual.slot[rows[assumed]]
            multipliers.beta[indices, slots] = -signs[assumed] * initial_betas[batch]
            probe_nodes = self._allocate_nodes(phases, len(assumed))
            probe_nodes.multipliers.write(indices, multipliers)
            split = slots, *convert_phases(signs[assumed])
            problems = build_problems(rows[targets], signs[targets], indices, split=split)
            options = SolveOptions(_STEPS, goal=0.0)
            is_proved[batch] = self._dual.solve(problems, options, budget, probe_nodes).bound > 0
        true_literals = literals[bounds > 0]
        return compute_closure(
            len(self._relus),
            np.r_[literals[premises[is_proved]], true_literals ^ 1],
            np.r_[literals[conclusions[is_proved]], true_literals],
        )

    def _allocate_nodes(self, phases: Ints, count: int) -> Nodes:
        """Return `count` nodes that all have `phases` and the default multipliers."""
        nodes = self._dual.allocate_nodes(count)
        nodes.multipliers.write(np.arange(count), self._dual.default_multipliers)
        fixed = np.flatnonzero(phases)
        slots = np.tile(self._dual.slot[self._relus[fixed]], count)
        nodes.splits.add_phases(
            np.arange(count).repeat(len(fixed)), slots, np.tile(phases[fixed], count)
        )
        return nodes

    def _find_unrefuted_pairs(self, corners: Floats, rows: Ints, signs: Ints, phases: Ints) -> Mask:
        """Mask the premises x conclusions that hold at `corners` and at some of their midpoints."""
        if not len(corners):
            return np.zeros((0, 0), bool)
        pairs = self._rng.integers(len(corners), size=(2, _MIDPOINTS_PER_LITERAL * len(corners)))
        midpoints = (corners[pairs[0]] + corners[pairs[1]]) / 2
        z = evaluate_pre_activations(self._network, np.r_[corners, midpoints])
        z = z[:, (z[self._relus] * phases[:, None] >= 0).all(axis=0)]
        truth_values = (signs[:, None] * z[rows] > 0).astype(np.float32)
        return np.asarray(truth_values @ (1 - truth_values).T == 0)
