"""The tree over LPs with the survey's point searches, execution guidance and clause learning."""

from dataclasses import replace

import numpy as np

from verifier.arrays import Ints
from verifier.dependency.conflicts import Conflicts
from verifier.dependency.graph import Dependencies, convert_literals
from verifier.search.context import SearchContext
from verifier.search.milp.callbacks import MilpCallbacks
from verifier.search.milp.splitting import Literals, NodeRelaxation, SplittingTree
from verifier.search.survey.conflict_analysis import backjump, minimise_conflict
from verifier.search.survey.execution_guided import find_execution_path
from verifier.search.survey.layer_slack import minimise_layer_slack
from verifier.search.survey.pattern_walk import walk_patterns
from verifier.search.survey.point_descent import descend_from_point
from verifier.search.survey.repair import repair_relus
from verifier.search.survey.slack_program import PointSearch, SlackProgram
from verifier.solvers.model import Node


class SurveySplittingTree(SplittingTree):
    def __init__(self, root: MilpCallbacks, context: SearchContext) -> None:
        super().__init__(root, context)
        settings = context.settings
        dependencies = root.dependencies
        if not settings.dependency_cuts:  # then they serve only the branching rule
            dependencies = Dependencies.create_empty(dependencies.relu_count)
        self._conflicts = (
            Conflicts.from_dependencies(dependencies) if settings.learn_clauses else None
        )
        # Each starts from the previous one's point, and the last may propose the split.
        searches: list[tuple[PointSearch, bool]] = [
            (descend_from_point, settings.lp_attack and settings.attack),
            (minimise_layer_slack, settings.slack_objective),
            (walk_patterns, settings.pattern_walk),
            (repair_relus, settings.repair),
        ]
        self._point_searches = [search for search, is_enabled in searches if is_enabled]

    def _propagate_literals(self, literals: Literals) -> Ints | None:
        if not self._conflicts:
            return super()._propagate_literals(literals)
        phases = convert_literals(literals, len(self._root.encoding.relus))
        (implied,), (is_conflict,) = self._conflicts.propagate_phases(phases[None])
        count = 1 if is_conflict else (implied != phases).sum()
        self._context.add_counts(dependency_propagations=count)
        return None if is_conflict else np.asarray(implied)

    def _choose_path(
        self, relaxation: NodeRelaxation, node: Node, context: SearchContext
    ) -> list[int]:
        callbacks, program, model, _ = relaxation
        proposed_binary = None
        if self._point_searches:
            callbacks.try_solution(node.values)
            slack_program = SlackProgram(callbacks.encoding, program, node.values, context)
            for search in self._point_searches:
                proposed_binary = search(slack_program)
            node = replace(node, values=slack_program.values)
        is_guided = self._settings.execution_guided
        binaries = callbacks.rank_binaries(node, model, len(node.fixed) if is_guided else 1)
        if proposed_binary is not None and node.fixed[proposed_binary] == 0:
            binaries = np.r_[proposed_binary, binaries]
        if is_guided:
            shrinks_box = self._settings.single_loop
            return find_execution_path(
                callbacks.encoding, node.values, binaries, shrinks_box, context
            )
        return [2 * int(binary) + 1 for binary in binaries[:1]]

    def _explain_conflict(self, literals: Literals, context: SearchContext) -> Literals | None:
        def solve_relaxation(kept: Literals) -> SlackProgram | None:
            phases = self._propagate_literals(kept)
            if phases is None:
                return None
            if not (relaxation := self._solve_relaxation(phases, len(kept), context)):
                return None
            callbacks, program, model, node = relaxation
            values = node.values if node else np.zeros(len(model.cost))
            return SlackProgram(callbacks.encoding, program, values, context)

        return minimise_conflict(literals, solve_relaxation) if self._conflicts else None

    def _learn_conflict(
        self, stack: list[Literals], leaf: Literals, conflict: Literals
    ) -> list[Literals]:
        if not self._conflicts:
            return stack
        self._conflicts = self._conflicts.with_conflicts([conflict])
        remaining = backjump(stack, leaf, conflict)
        self._context.add_counts(learned_clauses=1, backjumps=remaining != stack)
        return remaining
