"""The MILP engine: dependencies, then one big-M model for each disjunct."""

import math
from contextlib import suppress

import numpy as np

from verifier.arrays import Ints
from verifier.bounds.bounded_network import BoundedNetwork
from verifier.budget import Budget, WorkLimitReached
from verifier.dependency.analyser import DependencyAnalyser
from verifier.dependency.graph import Dependencies
from verifier.encodings.bigm import encode_network
from verifier.search.context import SearchContext
from verifier.search.milp.callbacks import MilpCallbacks
from verifier.search.milp.lp_tree import refute_by_lp_tree
from verifier.search.milp.solving import run_solver
from verifier.search.registry import load_splitting_tree
from verifier.solvers.model import Status


def refute_by_milp(network: BoundedNetwork, context: SearchContext) -> None:
    """Returns only if no disjunct can hold."""
    MilpSearch(network, context).refute_disjuncts(context.budget)


class MilpSearch:
    """A disjunct that a time slice does not finish starts again in the next."""

    stage = "milp"

    def __init__(self, network: BoundedNetwork, context: SearchContext) -> None:
        self._network = network
        self._context = context
        self._open_disjuncts = network.open_disjuncts.tolist()
        self._analyser = None
        self._dependencies = Dependencies.create_empty(len(network.unstable))
        self._trusts_solver = not context.is_certifiable_only
        if context.settings.uses_dependencies and len(network.unstable) and self._trusts_solver:
            with context.measure_stage("dependencies"):
                self._analyser = DependencyAnalyser(network, context, context.rng)
                self._dependencies = self._analyser.find_global_dependencies(context.budget)
            context.add_counts(dependencies=len(self._dependencies))

    def run(self, work_limit: float) -> Ints:
        budget = self._context.budget
        if math.isfinite(work_limit):
            with suppress(WorkLimitReached):
                self.refute_disjuncts(budget.with_work_limit(work_limit))
        else:
            self.refute_disjuncts(budget)
        return np.delete(self._network.labels, np.array(self._open_disjuncts, int))

    def refute_disjuncts(self, budget: Budget) -> None:
        # The lowest bound is the likeliest to hide a counterexample.
        gaps = self._network.gaps
        order = sorted(self._open_disjuncts, key=lambda disjunct: -gaps[disjunct])
        budget.map_cancellable(self._refute_disjunct, order)

    def _refute_disjunct(self, disjunct: int, budget: Budget) -> None:
        context = self._context.with_budget(budget)
        encoding = encode_network(self._network.select_disjuncts([disjunct]))
        callbacks = MilpCallbacks(encoding, self._dependencies, self._analyser, context)
        may_use_solver = self._trusts_solver and len(encoding.relus)
        if not (may_use_solver and _refute_with_solver(callbacks, context)):
            refute_by_lp_tree(encoding, context)
        self._open_disjuncts.remove(disjunct)


def _refute_with_solver(callbacks: MilpCallbacks, context: SearchContext) -> bool:
    """A solver's answer counts only on a well-scaled MILP that is infeasible by a margin."""
    settings, encoding = context.settings, callbacks.encoding
    if settings.strategy != "lp" and not encoding.is_well_scaled:
        return False
    if settings.strategy == "lp" or settings.solver != "scip":
        return load_splitting_tree(settings)(callbacks, context).refute()
    status = run_solver(encoding, encoding.model, callbacks.build_callbacks(), context, None)
    return status is Status.INFEASIBLE
