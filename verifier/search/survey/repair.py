"""Reluplex: repair one violated ReLU at a time by simplex, and split one that fails repeatedly."""

import numpy as np

from verifier.search.survey.slack_program import VIOLATION_TOLERANCE, SlackProgram

_MAX_FAILURES, _MAX_REPAIRS = 3, 20


def repair_relus(program: SlackProgram) -> int | None:
    """Return the ReLU to split, if any. A ReLU fails each time that it needs a repair."""
    failure_counts = np.zeros(len(program.encoding.relus), int)
    for _ in range(_MAX_REPAIRS):
        if not (is_violated := program.gaps > VIOLATION_TOLERANCE).any():
            break
        relu = int(np.argmax((1 + failure_counts) * is_violated))  # ties go to the earliest
        failure_counts[relu] += 1
        if failure_counts[relu] == _MAX_FAILURES:
            return relu
        pattern = np.where(np.arange(len(failure_counts)) == relu, program.pattern, 0)
        program.context.add_counts(repairs=1)
        if program.minimise_slacks(pattern) > VIOLATION_TOLERANCE:
            program.minimise_slacks(-pattern)
    return None
