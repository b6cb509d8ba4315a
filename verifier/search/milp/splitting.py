"""A depth-first tree over one disjunct's LPs, for solvers that cannot branch or cut for us.

With HiGHS this is Venus's scheme: stop a MILP at its node budget, split it, and solve the children.
With the strategy `lp` no MILP is solved, and the tree goes all the way down.
"""

from typing import NamedTuple

from verifier.arrays import Ints
from verifier.budget import Budget
from verifier.dependency.graph import convert_literals
from verifier.encodings.bigm import encode_network
from verifier.search.context import SearchContext
from verifier.search.milp.callbacks import MilpCallbacks
from verifier.search.milp.lp_tree import refute_by_lp_tree
from verifier.search.milp.solving import run_solver
from verifier.solvers.lp import LinearProgram
from verifier.solvers.model import Callbacks, Node, SparseModel, Status

type Literals = tuple[int, ...]  # the decisions from the root down to a node

_CUT_ROUNDS = 3
_MAX_UNSPLIT_BINARIES = 20
_NODE_WORK, _ENCODING_ENTRY_WORK = 1.5e-3, 1.5e-7


class NodeRelaxation(NamedTuple):
    callbacks: MilpCallbacks
    program: LinearProgram
    model: SparseModel  # with its cuts
    node: Node | None  # None if the LP solver failed


class NodeResult(NamedTuple):
    children: list[Literals]
    conflict: Literals | None = None  # the decisions that suffice to refute it, if they are known


class SplittingTree:
    def __init__(self, root: MilpCallbacks, context: SearchContext) -> None:
        self._root = root
        self._context = context
        self._settings = context.settings
        self._basis: object = None  # of the latest node before its cuts, which is a near relative

    def refute(self) -> bool:
        """False if a solver's answer cannot be trusted."""
        stack: list[Literals] = [()]
        while stack:
            count = self._context.budget.cores()
            stack, batch = stack[:-count], stack[-count:]
            outcomes = self._context.budget.map_cancellable(self._solve_node, batch)
            results = [result for result in outcomes if result is not None]
            if len(results) < len(batch):
                return False
            stack += [child for result in results for child in result.children]
            for leaf, result in zip(batch, results, strict=True):
                if result.conflict:
                    stack = self._learn_conflict(stack, leaf, result.conflict)
        return True

    def _solve_node(self, literals: Literals, budget: Budget) -> NodeResult | None:
        context, settings = self._context.with_budget(budget), self._settings
        if (phases := self._propagate_literals(literals)) is None:
            return NodeResult([])
        if not (relaxation := self._solve_relaxation(phases, len(literals), context)):
            context.add_counts(milp_nodes=1)
            return NodeResult([], self._explain_conflict(literals, context))
        callbacks, _, model, node = relaxation
        encoding = callbacks.encoding
        can_interrupt = settings.branching != "solver" and settings.solver == "highs"
        may_split = node and (can_interrupt or settings.strategy == "lp")
        path = self._choose_path(relaxation, node, context) if node and may_split else []
        # HiGHS's root alone costs as much as dozens of LPs, so a large problem is split beforehand.
        is_large = len(encoding.network.unstable) > _MAX_UNSPLIT_BINARIES
        splits_first = is_large or "branching" in context.extensions  # HiGHS cannot call a rule
        if path and (
            settings.strategy == "lp" or (splits_first and len(literals) < settings.split_depth)
        ):
            context.add_counts(milp_nodes=1)
        elif settings.strategy == "lp":
            refute_by_lp_tree(encoding, context)
            return NodeResult([], literals)
        elif not encoding.is_well_scaled:  # narrower bounds have changed its scales
            return None
        else:
            node_limit = settings.node_budget if path else None
            hooks = Callbacks(callbacks.try_solution)
            status = run_solver(encoding, model, hooks, context, node_limit)
            if status is not Status.NODE_LIMIT or not path:
                return NodeResult([], literals) if status is Status.INFEASIBLE else None
        context.add_counts(dependency_branchings=len(path))
        siblings = [(*literals, *path[:k], literal ^ 1) for k, literal in enumerate(path)]
        return NodeResult([*siblings, (*literals, *path)])

    def _propagate_literals(self, literals: Literals) -> Ints | None:
        """The phases that `literals` imply, or None if they contradict each other."""
        phases = convert_literals(literals, len(self._root.encoding.relus))
        if literals and self._settings.dependency_cuts:
            return self._root.propagate_phases(phases)
        return phases

    def _solve_relaxation(
        self, phases: Ints, depth: int, context: SearchContext
    ) -> NodeRelaxation | None:
        """None if bounds or the LP refute it. These solvers take cuts only before a solve."""
        callbacks = self._root
        if phases.any():
            network = callbacks.tighten_bounds(phases)
            if not len(network.open_disjuncts):
                return None
            callbacks = callbacks.with_encoding(encode_network(network, callbacks.encoding.relus))
            depth = max(depth, 1)
        model, node = callbacks.encoding.model, None
        context.budget.charge(_NODE_WORK + _ENCODING_ENTRY_WORK * model.matrix.nnz)
        program = LinearProgram(model, self._basis)
        fixed = (model.lower + model.upper)[model.binaries].astype(int) - 1
        for round_index in range(_CUT_ROUNDS):
            solution = program.solve(context.budget)
            if solution.bound > 0:
                return None
            if solution.values is None or solution.duals is None:
                break
            if round_index == 0:
                self._basis = program.basis
            model = program.model
            node = Node(depth, fixed, solution.values, solution.duals.take, round_index)
            if round_index == _CUT_ROUNDS - 1 or not (cuts := callbacks.separate(node)):
                break
            program.add(cuts)
        return NodeRelaxation(callbacks, program, model, node)

    def _choose_path(
        self, relaxation: NodeRelaxation, node: Node, context: SearchContext
    ) -> list[int]:
        """The literals to descend by, while the other side of each waits. There may be none."""
        binaries = relaxation.callbacks.rank_binaries(node, relaxation.model, 1)
        return [2 * int(binary) + 1 for binary in binaries]

    def _explain_conflict(self, literals: Literals, context: SearchContext) -> Literals | None:
        """A subclass that learns returns those of a refuted node's `literals` that refute it."""
        return None

    def _learn_conflict(
        self, stack: list[Literals], leaf: Literals, conflict: Literals
    ) -> list[Literals]:
        """A subclass that learns returns the nodes that are still open."""
        return stack
