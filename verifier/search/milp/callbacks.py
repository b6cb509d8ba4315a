"""The dependencies, bounds and cuts that guide one disjunct's MILP, as a solver's callbacks."""

from collections import deque
from copy import copy

import numpy as np

from verifier.arrays import Floats, Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.dependency.analyser import DependencyAnalyser
from verifier.dependency.graph import Dependencies
from verifier.encodings.bigm import Encoding
from verifier.encodings.cuts import separate_bound_cuts, separate_dependency_cuts
from verifier.search.branching.dependency import compute_open_costs, rank_by_dependency
from verifier.search.branching.leaves import LpLeaf
from verifier.search.branching.rule import rank_splits
from verifier.search.context import SearchContext
from verifier.search.registry import list_cut_sources, load_branching_rule, load_local_tightening
from verifier.solvers.model import Callbacks, Cut, Node, SparseModel

_LOCAL_RELUS, _LOCAL_PROBES = 24, 128
_CACHED_NODES = 256
_SEPARATION_WORK = 1e-3


class MilpCallbacks:
    def __init__(
        self,
        encoding: Encoding,
        dependencies: Dependencies,
        analyser: DependencyAnalyser | None,
        context: SearchContext,
    ) -> None:
        self.encoding = encoding
        self.dependencies = dependencies
        self._root = encoding
        self._analyser = analyser
        self._context = context.with_one_core()
        self._settings = context.settings
        self._cut_sources = list_cut_sources(context)
        self._rule = load_branching_rule(context)
        self._tightening = load_local_tightening(context.settings)
        self._cached_bounds: deque[tuple[Ints, BoundedNetwork]] = deque(maxlen=_CACHED_NODES)

    def with_encoding(self, encoding: Encoding) -> MilpCallbacks:
        """For a subproblem with the same binaries."""
        result = copy(self)
        result.encoding = encoding
        return result

    def build_callbacks(self) -> Callbacks:
        settings = self._settings
        return Callbacks(
            self.try_solution,
            self.separate if settings.dependency_cuts or self._cut_sources else None,
            self.propagate_phases if settings.dependency_cuts and len(self.dependencies) else None,
            self.rank_binaries if settings.branching != "solver" else None,
            lambda: self._context.add_counts(dependency_branchings=1),
        )

    def try_solution(self, values: Floats) -> None:
        self._context.try_points([self.encoding.decode_input(values)], "milp")

    def separate(self, node: Node) -> list[Cut]:
        self._context.budget.charge(_SEPARATION_WORK)
        cuts = []
        if self._settings.dependency_cuts:
            cuts = separate_dependency_cuts(self.encoding, node, self.dependencies)
            if node.depth and node.round == 0:
                cuts += self._separate_local_cuts(node)
            self._context.add_counts(dependency_cuts=len(cuts))
        for name, source in self._cut_sources.items():
            source_cuts = source(self.encoding, node, self._context)
            self._context.add_counts(**{name: len(source_cuts)})
            cuts += source_cuts
        return cuts

    def propagate_phases(self, phases: Ints) -> Ints | None:
        implied = self.dependencies.propagate_phases(phases)
        count = 1 if implied is None else (implied != phases).sum()
        self._context.add_counts(dependency_propagations=count)
        return implied

    def rank_binaries(self, node: Node, model: SparseModel | None = None, count: int = 0) -> Ints:
        """Up to `count` binaries to split, the best first. `model` has the cuts that `node` has."""
        self.try_solution(node.values)
        encoding = self.encoding
        count = count or self._settings.split_candidates
        if not self._rule:
            return rank_by_dependency(encoding, node, self.dependencies, count)
        if not compute_open_costs(encoding, node).any():
            return np.empty(0, int)
        leaf = LpLeaf(encoding, node, model or encoding.model, self._context)
        ranked = rank_splits(self._rule, leaf, count)[0]
        return np.compress(ranked >= 0, ranked)

    def tighten_bounds(self, phases: Ints) -> BoundedNetwork:
        """The bounds under `phases`. It starts from the latest that held under some of them."""
        ancestors = (
            network
            for cached_phases, network in list(self._cached_bounds)
            if ((cached_phases == 0) | (cached_phases == phases)).all()
        )
        network = next(ancestors, self._root.network).with_phases(self._root.relus, phases)
        if self._tightening and len(network.open_disjuncts):
            network = self._tightening(network, self._context)
        self._cached_bounds.appendleft((phases, network))
        return network

    def _separate_local_cuts(self, node: Node) -> list[Cut]:
        """Probe again under the node's phases, among the ReLUs whose relaxation costs most."""
        if not (self._analyser and self._settings.local_dependencies):
            return []
        costs = compute_open_costs(self.encoding, node)
        relus = np.argsort(-costs)[: min(_LOCAL_RELUS, np.count_nonzero(costs))]
        dependencies = self._analyser.find_dependencies(
            node.fixed, relus, _LOCAL_PROBES, self._context.budget
        )
        cuts = separate_dependency_cuts(self.encoding, node, dependencies, is_local=True)
        if self._settings.solver == "scip":  # for the others, the model itself is narrowed
            cuts += separate_bound_cuts(self.encoding, node, self.tighten_bounds(node.fixed))
        fixed_count = sum(len(cut.columns) == 1 for cut in cuts)
        self._context.add_counts(local_dependencies=len(dependencies) + fixed_count)
        return cuts
