"""Stores the certificates and saved searches of a run, and finds those of an earlier run."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from verifier.errors import InputError
from verifier.files import write_atomically
from verifier.jobs.instances import Instance, compute_short_digest
from verifier.jobs.records import Record, format_network_name
from verifier.jobs.storage import store

CERTIFICATES = "certificates"
SEARCHES = "searches"


def store_evidence(
    directory: Path, records: Iterable[Record], are_certified: bool
) -> Iterator[Record]:
    """Move the `proof` bytes of each record to a file in `directory`, then yield the record.

    The files are certificates if `are_certified`, and saved searches otherwise.
    """
    field = "certificate" if are_certified else "search"
    subdirectory = CERTIFICATES if are_certified else SEARCHES
    suffix = "vcert" if are_certified else "vsearch"
    for record in records:
        if proof := record.pop("proof", None):
            # The name includes the digest, so that it never replaces another record's file.
            digest = hashlib.sha256(proof).hexdigest()
            name = compute_short_digest([record["key"], record["sha256"], digest])
            record[field] = f"{subdirectory}/{name}.{suffix}"
            if are_certified:
                record["certificate_sha256"] = digest
            (directory / record[field]).parent.mkdir(exist_ok=True)
            write_atomically(directory / record[field], proof)
        yield record


def attach_earlier_evidence(instances: Sequence[Instance], directory: Path) -> list[Instance]:
    """Attach to `instances` the searches and counterexamples of the run in `directory`.

    Records match by property file name and then by network name. Networks with new names, as
    after retraining, match in sorted order.
    """
    if not (directory / store.RESULTS).is_file():
        raise InputError(f"{directory}: holds no {store.RESULTS} to reuse")
    earlier: dict[str, dict[str, Record]] = defaultdict(dict)
    try:
        for record in store.read_records(directory):
            counterexample = record.get("counterexample")
            search_file = record.get("certificate") or record.get("search")
            earlier[Path(record["property"]).name][format_network_name(record["network"])] = {
                "earlier_point": counterexample and tuple(map(float, counterexample["inputs"])),
                "earlier_search": search_file and (directory / search_file).resolve(),
            }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{directory / store.RESULTS}: is damaged: {error!r}") from error
    networks: dict[str, set[str]] = defaultdict(set)
    for instance in instances:
        networks[Path(instance.property).name].add(format_network_name(instance.network))
    matches = {}
    for name, by_network in earlier.items():
        new_names = sorted(networks[name] - by_network.keys())
        old_names = sorted(by_network.keys() - networks[name])
        matches[name] = by_network | {
            new: by_network[old] for new, old in zip(new_names, old_names, strict=False)
        }
    return [
        replace(
            instance,
            **matches.get(Path(instance.property).name, {}).get(
                format_network_name(instance.network), {}
            ),
        )
        for instance in instances
    ]
