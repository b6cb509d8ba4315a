"""Finds the audit file and the networks that a stored audit was made from."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from verifier.audit.records import StoredAudit
from verifier.audit.schema import Audit
from verifier.audit.sources import Manifest, NetworkLoader, read_manifest
from verifier.checker.fields import Rejected, require
from verifier.errors import InputError
from verifier.jobs.fingerprints import hash_regular_file
from verifier.jobs.instances import find_matching_files
from verifier.validation import read_yaml

_MAX_PARENT_LEVELS = 3  # searched above an output directory that has no copies


def load_originals(
    directory: Path, record: StoredAudit, job: Path | None
) -> tuple[Audit, NetworkLoader]:
    """Load the audit file `job` and the networks beside it, or else the copies in `directory`.

    Version 0.1 stored no copies, so its files are located by their recorded names and digests.
    """
    require(bool(record.sha256), "it records no audit file")
    name, digest = next(iter(record.sha256.items()))
    copies = directory / record.sources if record.sources else None
    manifest = read_manifest(copies) if copies else None
    path = job or (copies / manifest.audit if copies and manifest else None)
    roots = [*([job.parent] if job else []), *_list_roots(directory)]
    if not (path := path or _find_file(name, digest, roots)):
        raise Rejected(f"its audit file {name} was not found; give it with --job")
    file = read_yaml(Audit, path)
    require(hash_regular_file(path) == digest, f"{path} is not the audit file that was audited")
    if copies and manifest:
        main = manifest.main and (manifest.main[0], copies / manifest.main[1])
        return file, NetworkLoader(file, _CopyLocator(copies, manifest, job and job.parent), main)
    locator = _DigestLocator(record, [path.parent, *roots])
    return file, NetworkLoader(file, locator, _infer_main_network(file, record, locator))


class _CopyLocator:
    """The stored copies. A network that exists in `original_directory` is read from there."""

    def __init__(self, copies: Path, manifest: Manifest, original_directory: Path | None) -> None:
        self._copies = copies
        self._manifest = manifest
        self._originals = original_directory

    def match_pattern(self, pattern: str) -> list[str]:
        existing = _match_existing_files(pattern, self._originals)
        names = existing or self._manifest.matches.get(pattern)
        if not names:
            raise Rejected(f"its manifest lists no network for {pattern}")
        return names

    def locate_network(self, name: str) -> Path:
        if self._originals and (self._originals / name).exists():
            return self._originals / name
        require(name in self._manifest.networks, f"it holds no copy of {name}")
        return self._copies / self._manifest.networks[name]


class _DigestLocator:
    """The files that have the recorded names and digests, in or just below one of `roots`."""

    def __init__(self, record: StoredAudit, roots: Sequence[Path]) -> None:
        self._digests = record.sha256
        self._roots = roots

    def match_pattern(self, pattern: str) -> list[str]:
        if names := _match_existing_files(pattern, self._roots[0]):
            return names
        return sorted(n for n in self._digests if PurePath(n).full_match(pattern)) or [pattern]

    def locate_network(self, name: str) -> Path:
        if path := _find_file(name, self._digests.get(str(Path(name))), self._roots):
            return path
        raise Rejected(f"no network {self._roots[0] / name} with the recorded SHA-256 was found")


def _match_existing_files(pattern: str, directory: Path | None) -> list[str]:
    if glob.escape(pattern) == pattern:
        return [pattern]
    with suppress(InputError):  # the networks were in another directory
        return find_matching_files(pattern, directory) if directory else []
    return []


def _infer_main_network(
    file: Audit, record: StoredAudit, locator: _DigestLocator
) -> tuple[str, Path] | None:
    """Return the name and path of `--network`, which version 0.1 recorded only in each result."""
    names = {requirement.name for requirement in file.requirements if not requirement.network}
    network = next((entry.network for entry in record.requirements if entry.name in names), None)
    return (
        None
        if network in (None, file.network)
        else (str(network), locator.locate_network(str(network)))
    )


def _list_roots(directory: Path) -> list[Path]:
    return [Path(), directory, *directory.resolve().parents[:_MAX_PARENT_LEVELS]]


def _find_file(name: str, digest: str | None, roots: Sequence[Path]) -> Path | None:
    def list_candidates() -> Iterator[Path]:
        yield from (root / name for root in roots)
        yield from (child / name for root in roots for child in sorted(root.glob("*/")))

    return next(
        (path for path in list_candidates() if digest and hash_regular_file(path) == digest), None
    )
