"""Runs named checks in parallel, for a run directory or an audit directory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from verifier.budget import count_usable_cores
from verifier.checker.certificate import Check
from verifier.errors import InputError
from verifier.numerics.jit import report_compilation

type CheckTask = tuple[str, Callable[[], Check]]


class NamedCheck(NamedTuple):
    name: str
    check: Check


def run_checks(tasks: Sequence[CheckTask]) -> list[NamedCheck]:
    """Return one result for each of `tasks`, in order. Malformed evidence fails its check."""
    with report_compilation(), ThreadPoolExecutor(count_usable_cores()) as executor:
        return list(executor.map(_run_check, tasks))


def _run_check(task: CheckTask) -> NamedCheck:
    name, run_task = task
    try:
        return NamedCheck(name, run_task())
    except (KeyError, TypeError, ValueError, InputError) as error:
        return NamedCheck(name, Check(False, reason=str(error)))


def require_claim(check: Check, verdict: str, arithmetic: str | None) -> Check:
    """Return `check`, or a failed check if it does not establish `verdict` in `arithmetic`.

    A floating-point proof covers the reals too.
    """
    if check.stands and check.verdict != verdict:
        return Check(False, reason=f"the record says {verdict}, and the evidence {check.verdict}")
    if check.stands and verdict == "unsat" and arithmetic not in ("real", check.arithmetic):
        return Check(False, reason=f"the proof does not cover {arithmetic} arithmetic")
    return check
