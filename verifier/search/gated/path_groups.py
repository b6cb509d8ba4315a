"""Decides a query on a gated network that has too many paths to unfold at once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from verifier.network.builder import Builder
from verifier.network.gates.paths import MAX_UNFOLDED_WEIGHTS, TooManyPaths, enumerate_paths
from verifier.result import Result, Verdict
from verifier.search.context import SearchContext, Undecided
from verifier.search.gated.gate_bounds import BoundedAssignment, GateBounds
from verifier.spec import formula
from verifier.spec.counterexample import CounterexampleValidator
from verifier.spec.problem_builder import build_problem
from verifier.spec.query import Query

_MAX_GROUP_PATHS = 16


def decide_in_groups(
    query: Query, context: SearchContext, decide: Callable[[Query, SearchContext], Result]
) -> Result:
    """Fix gates by bounds and by branching, and call `decide` on each group of few paths."""
    network = query.network
    # The input box is that of the query without its conditions on outputs.
    input_conditions = formula.map_atoms(query.unsafe, _keep_input_atom, _keep_input_atom)
    identity = Builder(network.input_count).build()
    input_query = replace(query, network=identity, unsafe=input_conditions)
    if not len(problem := build_problem(input_query)):
        return decide(input_query, context)
    targets: list[int] = []
    for output in query.outputs:
        placeholder = network.output_placeholders.get(output)
        targets.extend([output] if placeholder is None else placeholder.logits)
    box = CounterexampleValidator(input_query, problem).compute_enclosing_box()
    bounds = GateBounds(network, box, np.array(targets, int))
    # Machines may differ in the gates that their bounds decide, so parts might not cover the query.
    context = replace(context, settings=replace(context.settings, part=None))
    stack = [bounds.root]
    result = Result(Verdict.UNSAT, decided_by="bounds")
    last_undecided: Undecided | None = None
    while stack:
        if not (state := bounds.tighten_to_fixed_point(stack.pop(), context)):
            continue
        if not _has_few_paths(bounds, state):
            gate = int(bounds.find_open_gates(state)[0])
            children = bounds.branch_on_gate(state, gate)
            # The decision at the box's midpoint is searched first.
            stack += children if bounds.midpoint_values[gate] else reversed(children)
            continue
        try:
            result = decide(replace(query, decided=state), context)
        except Undecided as undecided:  # another group may still have a counterexample
            last_undecided = undecided.without_traceback()
        if result.verdict is Verdict.SAT:
            return result
    if last_undecided:
        raise last_undecided.without_traceback()
    return result


def _keep_input_atom(atom: formula.Formula) -> formula.Formula:
    return atom if min(formula.list_columns(atom), default=0) >= 0 else formula.TRUE


def _has_few_paths(bounds: GateBounds, state: BoundedAssignment) -> bool:
    max_paths = min(_MAX_GROUP_PATHS, MAX_UNFOLDED_WEIGHTS // (8 * bounds.network.weights.nnz))
    try:
        enumerate_paths(bounds.network, state.known, bounds.build_target_mask(state), max_paths)
    except TooManyPaths:
        return False
    return True
