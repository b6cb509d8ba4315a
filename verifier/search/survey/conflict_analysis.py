"""Planet's conflict analysis, for the tree over LPs: elastic filtering, and backjumping."""

from collections.abc import Callable

import numpy as np

from verifier.dependency.graph import convert_literals
from verifier.search.milp.splitting import Literals
from verifier.search.survey.slack_program import SlackProgram


def minimise_conflict(
    decisions: Literals, solve_relaxation: Callable[[Literals], SlackProgram | None]
) -> Literals:
    """Return a subset of a refuted leaf's `decisions` for which `solve_relaxation` returns None.

    All but the last start as elastic. The one with the largest slack is enforced, repeatedly.
    """
    enforced = decisions[-1:]
    while elastic := [literal for literal in decisions if literal not in enforced]:
        if not (program := solve_relaxation(enforced)):
            break
        pattern = convert_literals(elastic, len(program.encoding.relus))
        program.minimise_slacks(pattern)
        slacks = program.compute_slacks(pattern)[np.array(elastic) // 2]
        selected = {*enforced, elastic[slacks.argmax()]}
        enforced = tuple(literal for literal in decisions if literal in selected)
    return enforced


def backjump(stack: list[Literals], leaf: Literals, conflict: Literals) -> list[Literals]:
    """Return `stack` after a jump to the first ancestor of `leaf` at which `conflict` is unit.

    That node replaces its pending descendants. Propagation then negates the last decision.
    """
    ancestor = leaf[: leaf.index(conflict[-2]) + 1] if len(conflict) > 1 else ()
    remaining = [node for node in stack if node[: len(ancestor)] != ancestor]
    if len(ancestor) >= len(leaf) - 1 or remaining == stack:
        return stack
    return [*remaining, ancestor]
