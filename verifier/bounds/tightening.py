"""Near-exact bounds on hidden neurons, from a small best-first tree for each side of each.

A bound improves by a like amount each time that its tree doubles, so the best use of a fixed
effort gives each tree a share in proportion to the final bound's sensitivity to it.
"""

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.backends.protocol import SolveOptions
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.bounds.context import BoundContext
from verifier.bounds.dual import DualBound, build_problems
from verifier.bounds.intervals import propagate_intervals
from verifier.bounds.search_trees import SearchParameters, TightenedBounds, bound_by_branching
from verifier.bounds.symbolic import Symbolic, bound_layer, list_both_sides
from verifier.budget import Budget

_MIN_ROOT_STEPS, _MAX_ROOT_STEPS = 6, 30
_STORE_SHARE = 0.16  # of the back end's memory for nodes, for one batch of trees
_MIN_NODES = 4096
_MIN_SHARED_OPERATIONS = 3e8
_MIN_QUOTA, _MAX_QUOTA = 0.3, 4000
_EARLY_LAYER_EXPONENT = 0.3  # early layers also act through all the bounds after them
_LOWER_LINE_WEIGHT = 0.3  # and so does a neuron whose upper line the final bound does not use


def tighten_by_trees(
    network: BoundedNetwork, context: BoundContext, splits: float, steps: int
) -> BoundedNetwork:
    """One pass over the layers, for about the work of `splits` splits on each side of each ReLU.

    Each child takes `steps` steps. With none, splits are cheapest, and gain most at first.
    """
    relus = network.unstable
    if not len(relus) or not len(network.open_disjuncts):
        return network
    sensitivity = _compute_sensitivity(network, context)
    pass_operations = network.weights.indptr + 20.0 * np.arange(network.size + 1)
    # The first ReLUs have none before them to split, but input constraints may still help them.
    start = relus[0] if len(network.input_constraints) else network.get_layer(int(relus[0])).stop
    layers = [layer for layer in network.layers if layer.stop > start and sensitivity[layer].any()]
    total_operations = sum(
        2 * splits * pass_operations[layer.stop] * np.count_nonzero(sensitivity[layer, 0])
        for layer in layers
    )
    shares = np.arange(1, len(layers) + 1) ** -_EARLY_LAYER_EXPONENT
    parameters = SearchParameters(_choose_root_steps(splits), steps)
    for layer, share in zip(layers, shares / shares.sum(), strict=True):
        layer_splits = share * total_operations / pass_operations[layer.stop]
        quotas = sensitivity * (layer_splits / sensitivity[layer].sum())
        network = _tighten_layer(network, layer, quotas, parameters, context)
    network = propagate_intervals(network, context)
    return bound_layer(network, network.layers[-1], Symbolic(20), context)


def tighten_rows(
    network: BoundedNetwork, rows: Ints, stop: int, quotas: Floats, context: BoundContext
) -> BoundedNetwork:
    """Narrow both sides of `rows`, whatever their sign, by a tree of about `quotas` splits each."""
    parameters = SearchParameters(_choose_root_steps(float(quotas.mean())), 0, goal=np.inf)
    split_counts = np.minimum(quotas, _MAX_QUOTA).astype(int).repeat(2)
    return _grow_trees(network, *list_both_sides(rows), split_counts, stop, parameters, context)


def _choose_root_steps(splits: float) -> int:
    """A whole tree depends on its root's slopes, so a larger one repays better ones."""
    return int(np.clip(3 * np.sqrt(splits), _MIN_ROOT_STEPS, _MAX_ROOT_STEPS))


def _compute_sensitivity(network: BoundedNetwork, context: BoundContext) -> Floats:
    """Variables x (lower, upper): how fast the final bounds rise as that bound closes in.

    It grows with the neuron's coefficient, and with the distance of its other bound from 0.
    """
    dual = DualBound(network, context)
    open_atoms = np.unique(network.select_disjuncts(network.open_disjuncts).disjuncts.indices)
    problems = build_problems(network.first_atom + open_atoms, 1)
    solution = dual.solve(problems, SolveOptions(10, needs_coefficients=True), context.budget)
    lam = np.nan_to_num(solution.coefficients[:, : len(dual.relus)], posinf=0, neginf=0)
    gaps = np.clip(-solution.bound, 1e-30, 1e30)
    weights = (gaps / gaps.max()) ** 2 @ np.maximum(-lam, _LOWER_LINE_WEIGHT * lam)
    sensitivity = np.zeros((network.size, 2))
    sensitivity[dual.relus] = np.column_stack([network.upper, -network.lower])[dual.relus]
    sensitivity[dual.relus] *= (weights + weights.mean() + 1e-100)[:, None]
    return np.nan_to_num(sensitivity, posinf=0)


def _tighten_layer(
    network: BoundedNetwork,
    layer: slice,
    quotas: Floats,
    parameters: SearchParameters,
    context: BoundContext,
) -> BoundedNetwork:
    network = propagate_intervals(network, context, slice(network.input_count, layer.stop))
    rows = network.unstable
    rows = rows[(rows >= layer.start) & (rows < layer.stop)]
    rows = rows[np.argsort(network.system.forward.row_panels[rows], kind="stable")]
    # Neurons that have just become stable leave their share to the others.
    scale = quotas[layer].sum() / max(quotas[rows].sum(), 1e-300)
    quotas = np.minimum(scale * quotas[rows], _MAX_QUOTA).ravel()
    selected = np.flatnonzero(quotas >= _MIN_QUOTA)
    if not len(selected):
        return network
    targets = rows[selected // 2]
    signs = np.where(selected % 2, -1, 1)
    split_counts = quotas[selected].astype(int)
    return _grow_trees(network, targets, signs, split_counts, layer.stop, parameters, context)


def _grow_trees(
    network: BoundedNetwork,
    targets: Ints,
    signs: Ints,
    split_counts: Ints,
    stop: int,
    parameters: SearchParameters,
    context: BoundContext,
) -> BoundedNetwork:
    # Betas of unsplit ReLUs suit the root alone, and would hold back the leaves that inherit them.
    dual = DualBound(network, context, stop, unsplit_share=0)

    def bound_group(group: Ints, budget: Budget) -> TightenedBounds:
        trees = targets[group], signs[group], split_counts[group]
        return bound_by_branching(dual, *trees, parameters, context.with_budget(budget))

    thread_count = dual.solver.get_batch_limits(context.budget.cores()).thread_count
    groups = _group_trees(dual, split_counts, thread_count)
    network = dual.network
    for bounds in context.budget.with_max_cores(thread_count).map_cancellable(bound_group, groups):
        network = bounds.apply(network, context.recorder)
    return network


def _group_trees(dual: DualBound, split_counts: Ints, thread_count: int) -> list[Ints]:
    """Each thread grows its own trees, so that one's bookkeeping overlaps another's kernel."""
    node_counts = np.cumsum(2 * split_counts + 1)
    capacity = max(int(_STORE_SHARE * dual.solver.max_store_bytes) // dual.node_bytes, _MIN_NODES)
    if thread_count > 1 and node_counts[-1] * dual.pass_operations > _MIN_SHARED_OPERATIONS:
        capacity = min(capacity, node_counts[-1] // (2 * thread_count) + 1)
    starts = np.flatnonzero(np.diff(node_counts // capacity)) + 1
    return np.split(np.arange(len(split_counts)), starts)
