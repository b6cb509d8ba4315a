"""Matches the instances of a job with stored records of any version."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from verifier.jobs.instances import Instance
from verifier.jobs.records import Record, format_network_name

type _InstanceName = tuple[str | None, str, str]  # source, network and property


def match_records(
    instances: Sequence[Instance], records: Iterable[Record]
) -> tuple[list[list[Record]], list[Record]]:
    """Return the candidate records of each instance, and the records that match no instance.

    Records match by key, and the remainder by name. Instances that share a name are
    indistinguishable by it, so all records with that name are candidates for each of them.
    """
    by_key: dict[str, deque[Record]] = defaultdict(deque)
    for record in records:
        by_key[str(record.get("key"))].append(record)
    candidates: list[list[Record]] = []
    for instance in instances:
        keyed_records = by_key[instance.compute_key()]
        is_match = keyed_records and _get_record_name(keyed_records[0]) == _get_instance_name(
            instance
        )
        candidates.append([keyed_records.popleft()] if is_match else [])

    by_name: dict[_InstanceName, list[Record]] = defaultdict(list)
    for remaining in by_key.values():
        for record in remaining:
            by_name[_get_record_name(record)].append(record)
    used_counts: dict[_InstanceName, int] = defaultdict(int)
    for index, instance in enumerate(instances):
        name = _get_instance_name(instance)
        if not candidates[index] and used_counts[name] < len(by_name[name]):
            candidates[index] = by_name[name]
            used_counts[name] += 1
    extra = [
        record
        for name, named_records in by_name.items()
        for record in named_records[used_counts[name] :]
    ]
    return candidates, extra


def _get_instance_name(instance: Instance) -> _InstanceName:
    return instance.source, format_network_name(instance.network), instance.property


def _get_record_name(record: Record) -> _InstanceName:
    return record.get("source"), format_network_name(record["network"]), record["property"]
