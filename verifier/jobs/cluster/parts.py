"""Splits a query into parts for a cluster, and merges their records."""

from collections import deque
from dataclasses import replace
from time import monotonic
from typing import Any

from verifier.jobs.instances import Instance
from verifier.jobs.records import Record, describe_instance
from verifier.result import Result, Verdict

UNSPLIT = -1  # the task index of the unsplit query
# The merged verdict is the first of these that any part has.
_VERDICT_PRECEDENCE = "sat", "error", "timed-out", "unknown", "unsat"


class InstanceAttempt:
    """The tasks of one instance: the unsplit query, and its parts once workers are idle."""

    def __init__(self, instance: Instance) -> None:
        self.instance = instance
        self._start_time = monotonic()
        self.pending_indices = deque([UNSPLIT])
        self.part_count = 0
        self._records: dict[int, Record] = {}
        self._is_unsplit_running = True

    def get_elapsed_seconds(self) -> float:
        return monotonic() - self._start_time

    def can_split(self) -> bool:
        instance = self.instance
        is_splittable = not (
            self.part_count or instance.command or instance.settings.part or instance.is_certified
        )
        return is_splittable and self.get_elapsed_seconds() < instance.timeout

    def split_query(self, part_count: int, keeps_unsplit: bool) -> None:
        """Queue `part_count` parts. With `keeps_unsplit`, the unsplit task keeps running."""
        self.part_count = part_count
        self._is_unsplit_running = keeps_unsplit
        self.pending_indices.extend(range(part_count))

    def build_task_instance(self, index: int) -> Instance:
        """Return the instance for task `index`. A part gets the remainder of the timeout."""
        if index == UNSPLIT:
            return self.instance
        return replace(
            self.instance,
            settings=replace(self.instance.settings, part=(index, self.part_count)),
            saves_search=False,
            timeout=max(self.instance.timeout - self.get_elapsed_seconds(), 1e-3),
        )

    def add_record(self, index: int, record: Record) -> Record | None:
        """Add the `record` of task `index`. Return the instance's record once that is final."""
        if index == UNSPLIT:
            return record
        self._records[index] = record
        parts = list(self._records.values())
        if record["verdict"] == "sat":
            return self._merge_records(record, parts)
        if len(parts) < self.part_count:
            return None
        if len({str(part["sha256"]) for part in parts if part["sha256"]}) > 1:
            cause = {"reason": "its files changed during the run", "decided_by": None}
            return self._merge_records(
                record | cause | {"verdict": "error", "arithmetic": None}, parts
            )
        slowest_first = sorted(parts, key=lambda part: -part["seconds"])
        deciding = min(slowest_first, key=lambda part: _VERDICT_PRECEDENCE.index(part["verdict"]))
        if deciding["verdict"] != "unsat" and self._is_unsplit_running:
            return None
        # A warning about one part, such as that it is empty, need not be true of the query.
        warnings = [
            warning
            for warning in deciding["warnings"]
            if all(warning in part["warnings"] for part in parts)
        ]
        # An extension that any part's proof depends on also affects the query's.
        result = Result(Verdict(deciding["verdict"]), warnings=tuple(warnings))
        if result.verdict is Verdict.UNSAT:
            labels = {label: None for part in parts for label in part["unchecked_extensions"]}
            result = result.with_unchecked_extensions(tuple(labels))
        notes = {
            "warnings": list(dict.fromkeys(result.warnings)),
            "unchecked_extensions": result.unchecked_extensions,
        }
        return self._merge_records(deciding | notes, parts)

    def _merge_records(self, deciding: Record, parts: list[Record]) -> Record:
        stats = _merge_statistics([part["stats"] for part in parts])
        totals = {
            "seconds": round(self.get_elapsed_seconds(), 6),
            "stats": stats,
            "parts": self.part_count,
        }
        claim = {"part": None, "vacuous": all(part["vacuous"] for part in parts)}
        return deciding | describe_instance(self.instance, deciding["sha256"]) | totals | claim


def _merge_statistics(stats: list[dict[str, Any]]) -> dict[str, Any]:
    """Sum the counters in `stats`. Take the maximum of `unstable_relus` and `root_gap`."""
    merged: dict[str, Any] = {}
    for name in dict.fromkeys(name for part_stats in stats for name in part_stats):
        values = [part_stats[name] for part_stats in stats if part_stats.get(name) is not None]
        if values and isinstance(values[0], dict):
            merged[name] = _merge_statistics(values)
        elif name in ("unstable_relus", "root_gap"):
            merged[name] = max(values, default=None)
        else:
            merged[name] = sum(values)
    return merged
