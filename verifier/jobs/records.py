"""Builds the records of results.jsonl, one per instance."""

import math
from collections.abc import Mapping
from typing import Any

from verifier.jobs.instances import Instance
from verifier.result import Result, Verdict

type Record = dict[str, Any]


def build_record(instance: Instance, result: Result, hashes: Mapping[str, str | None]) -> Record:
    return result.record(instance.network, instance.property) | describe_instance(instance, hashes)


def describe_instance(instance: Instance, hashes: Mapping[str, str | None]) -> Record:
    """Return the record fields that identify `instance`, whose files have the digests `hashes`."""
    optional = {"source": instance.source, "variant": instance.variant, "command": instance.command}
    return {name: value for name, value in optional.items() if value} | {
        "expected": instance.expected,
        "timeout": instance.timeout if math.isfinite(instance.timeout) else None,
        "settings": dict(vars(instance.settings)),
        "sha256": hashes and {**hashes, **instance.property_digests},
        "key": instance.compute_key(),
    }


def build_error_record(instance: Instance, reason: str, seconds: float = 0.0) -> Record:
    return build_record(instance, Result(Verdict.ERROR, seconds, reason=reason), {})


def format_unchecked_extensions(record: Record) -> str | None:
    """Return the extensions that the verdict of `record` depends on, as one cell of a table."""
    return "; ".join(record.get("unchecked_extensions", ())) or None


def format_network_name(network: str | Mapping[str, str]) -> str:
    return (
        network
        if isinstance(network, str)
        else " ".join(f"{role}={path}" for role, path in network.items())
    )
