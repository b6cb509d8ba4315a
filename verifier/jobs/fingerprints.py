"""Finds the files that an instance reads, and computes their SHA-256 digests."""

from contextlib import suppress
from pathlib import Path

from verifier.files import hash_file
from verifier.jobs.instances import Instance
from verifier.network.onnx.loading import find_side_files

Digests = dict[str, str | None]  # by file name; None where a file cannot be read
InstanceDigests = dict[str, Digests]  # by path in the job: that file and its side files
_FileSignatures = list[tuple[int, ...]]


def hash_regular_file(path: Path) -> str | None:
    """Return the SHA-256 digest of `path`, or None if it is not a readable regular file."""
    with suppress(OSError, ValueError):  # ValueError: an invalid path
        return hash_file(path) if path.is_file() else None  # a pipe would block
    return None


def flatten_digests(file_digests: InstanceDigests) -> Digests:
    """Merge `file_digests` into one mapping, keyed by path relative to the job."""
    return {
        str(Path(name).parent / file): digest
        for name, digests in file_digests.items()
        for file, digest in digests.items()
    }


class Fingerprints:
    """Computes file digests, and caches those of a model until one of its files changes."""

    def __init__(self) -> None:
        self._cache: dict[Path, tuple[Digests, _FileSignatures]] = {}

    def hash_instance(self, instance: Instance) -> InstanceDigests:
        """Hash the models and the VNN-LIB file of `instance`."""
        file_digests = {
            name: self.hash_model(instance.get_path(name))
            for name in instance.get_networks().values()
        }
        if not instance.yaml_property:
            path = instance.get_path(instance.property)
            file_digests.setdefault(instance.property, {path.name: hash_regular_file(path)})
        return file_digests

    def hash_model(self, path: Path) -> Digests:
        """Hash the model at `path` and its side files. The model is the first entry."""
        digests, signatures = self._cache.get(path, ({}, []))
        if not signatures or signatures != _read_signatures(
            [path.parent / name for name in digests]
        ):
            signatures = _read_signatures([path])  # before hashing, to detect a concurrent write
            digests = {path.name: hash_regular_file(path)}
            for name in find_side_files(path) if digests[path.name] else ():
                signatures += _read_signatures([path.parent / name])
                digests[name] = hash_regular_file(path.parent / name)
            self._cache[path] = digests, signatures
        return digests


def _read_signatures(paths: list[Path]) -> _FileSignatures:
    """Return the inode, size and timestamps of each of `paths`, or [] if one is inaccessible."""
    try:
        statuses = [path.stat() for path in paths]
    except OSError, ValueError:
        return []
    return [
        (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for status in statuses
    ]
