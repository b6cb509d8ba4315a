"""Transfers the files of an instance to a worker that shares no file system with the client."""

import hashlib
import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from cachetools import LRUCache

from verifier.errors import InputError
from verifier.jobs.fingerprints import Fingerprints
from verifier.jobs.instances import Instance

_MAX_INLINE_BYTES = 2**18  # sending this much is cheaper than a round trip for a cache miss
_MAX_CACHED_BUNDLES = 64


@dataclass(frozen=True)
class FileBundle:
    """A file that the job names, with its side files."""

    digest: str  # a digest of their names and contents
    files: Mapping[str, bytes] | None  # None if the worker may have them cached


def pack_files(
    instance: Instance, fingerprints: Fingerprints, include_all: bool
) -> dict[str, FileBundle]:
    """Bundle the files of `instance`. Large bundles have no contents unless `include_all`."""
    bundles = {}
    for name, digests in fingerprints.hash_instance(instance).items():
        path = instance.get_path(name)
        if not digests[path.name]:
            raise InputError(f"{path}: cannot be read: it is missing, or is not a readable file")
        paths = {file: path.parent / file for file, digest in digests.items() if digest}
        try:
            is_sent = (
                include_all
                or sum(file_path.stat().st_size for file_path in paths.values())
                <= _MAX_INLINE_BYTES
            )
            files = (
                {file: file_path.read_bytes() for file, file_path in paths.items()}
                if is_sent
                else None
            )
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from error
        bundles[name] = FileBundle(hashlib.sha256(json.dumps(digests).encode()).hexdigest(), files)
    return bundles


class FileCache:
    """Stores the most recently used bundles in subdirectories of `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # By digest. No maxsize: an instance keeps all of its bundles, whatever their number.
        self._subdirectories: LRUCache[str, Path] = LRUCache(math.inf)

    def unpack_files(
        self, instance: Instance, bundles: Mapping[str, FileBundle]
    ) -> Instance | None:
        """Return `instance` with local paths, or None if a bundle is neither sent nor cached."""
        local_copies = {}
        for name, bundle in bundles.items():
            if bundle.digest not in self._subdirectories:
                if bundle.files is None:
                    return None
                self._write_bundle(bundle.digest, bundle.files)
            local_copies[name] = self._subdirectories[bundle.digest] / Path(name).name
        while len(self._subdirectories) > max(_MAX_CACHED_BUNDLES, len(bundles)):
            _, subdirectory = self._subdirectories.popitem()
            shutil.rmtree(subdirectory, ignore_errors=True)
        return replace(instance, local_copies=local_copies)

    def _write_bundle(self, digest: str, files: Mapping[str, bytes]) -> None:
        subdirectory = self._directory / digest
        for name, data in files.items():
            path = subdirectory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        self._subdirectories[digest] = subdirectory
