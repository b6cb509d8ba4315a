"""Merging the records of the parts of a split query."""

from pathlib import Path

import pytest
from support.batches import HOLDS

from verifier import Result, Verdict
from verifier.jobs.cluster.parts import UNSPLIT, InstanceAttempt
from verifier.jobs.instances import Instance
from verifier.jobs.records import build_record


@pytest.mark.parametrize(
    ("parts", "keeps_unsplit", "expected"),
    [
        (["unsat", "unsat", "unsat"], True, "unsat"),
        (["unsat", "unsat"], False, None),
        (["error", "sat"], True, "sat"),
        (["unsat", "timed-out", "unsat"], False, "timed-out"),
        (["unknown", "unsat", "unsat"], False, "unknown"),
        (["unsat", "error", "unsat"], False, "error"),
        (["unsat", "timed-out", "unsat"], True, None),
    ],
)
def test_part_verdicts_are_merged_by_precedence(parts, keeps_unsplit, expected):
    attempt = InstanceAttempt(Instance(**HOLDS, job_directory=Path()))
    attempt.split_query(3, keeps_unsplit)
    *early, last = (
        attempt.add_record(
            index, build_record(attempt.build_task_instance(index), Result(Verdict(verdict)), {})
        )
        for index, verdict in enumerate(parts)
    )
    assert not any(early)
    assert (last and last["verdict"]) == expected
    assert not last or (last["key"], last["part"]) == (
        attempt.build_task_instance(UNSPLIT).compute_key(),
        None,
    )
