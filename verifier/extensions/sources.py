"""Finds and hashes the source files of extensions, for resume keys and for cluster workers."""

import ast
import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4
from weakref import WeakKeyDictionary

from verifier.extensions.loading import Extension
from verifier.extensions.references import ExtensionReference, get_defining_type

_INSTALLATION_DIRECTORIES = "site-packages", "dist-packages"
# A process keeps running the code that it imported, even after the files have changed.
_digests_at_import: WeakKeyDictionary[object, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class ExtensionSource:
    """The code of one extension, as the process that started a run found it."""

    digest: str  # changes with the source files, and with the state of an object
    files_digest: str | None  # that a worker's files must have; None if the code is pickled
    files: Mapping[str, bytes]  # by path relative to the import root; empty if it is installed


def read_source(setting: str, reference: ExtensionReference) -> ExtensionSource:
    """Load the extension, and read its source. Raises ExtensionError."""
    extension = Extension(setting, reference)
    defining_type = get_defining_type(extension.definition)
    files, is_installed = _read_files(extension, reference)
    files_digest = _hash_files(files)
    digest = hashlib.sha256(files_digest.encode())
    digest.update(_digests_at_import.setdefault(defining_type, files_digest).encode())
    digest.update(reference.import_path.encode() if reference.import_path else b"")
    if not files:  # as in a notebook: a change cannot be detected, so no result is reused
        digest.update(uuid4().bytes)
    if reference.import_path is None:
        with extension.report_failure("cannot be sent to a worker process:"):
            digest.update(_serialise_state(reference))
    if defining_type.__module__ == "__main__":
        return ExtensionSource(digest.hexdigest(), None, {})
    return ExtensionSource(digest.hexdigest(), files_digest, {} if is_installed else files)


def require_same_source(
    setting: str, reference: ExtensionReference, source: ExtensionSource
) -> None:
    """Raise ExtensionError unless this process imports the files that `source` was read from."""
    if source.files_digest is not None:
        extension = Extension(setting, reference)
        if _hash_files(_read_files(extension, reference)[0]) != source.files_digest:
            raise extension.build_error("has other source files on the worker than on the client")


def _serialise_state(reference: ExtensionReference) -> bytes:
    """Prefer pickle: cloudpickle gives a class in `__main__` other bytes in each process."""
    try:
        return pickle.dumps(reference.definition)
    except pickle.PicklingError, AttributeError:
        return reference.serialise_definition() or b""


def _hash_files(files: Mapping[str, bytes]) -> str:
    digests = sorted((name, hashlib.sha256(data).hexdigest()) for name, data in files.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _read_files(
    extension: Extension, reference: ExtensionReference
) -> tuple[dict[str, bytes], bool]:
    """Return the extension's files by relative path, and whether any of them is installed.

    They are the top-level packages that name it and define it. For a package that is not
    installed, they include the modules in the same directory that it imports, transitively.
    """
    modules = [get_defining_type(extension.definition).__module__]
    if reference.import_path:
        modules.append(reference.import_path.partition(":")[0])
    pending = [path for module in modules for path in _locate_package(module.partition(".")[0])]
    files: dict[str, bytes] = {}
    has_installed_file = False
    with extension.report_failure("has source files that cannot be read:"):
        while pending:
            package = pending.pop()
            root = package.parent
            is_installed = root.name in _INSTALLATION_DIRECTORIES
            has_installed_file |= is_installed
            for path in package.rglob("*.py") if package.is_dir() else [package]:
                name = path.relative_to(root).as_posix()
                if name not in files and path.is_file():
                    files[name] = path.read_bytes()
                    if not is_installed and path.suffix == ".py":
                        pending += _find_imported_siblings(files[name], root)
    return files, has_installed_file


def _locate_package(name: str) -> list[Path]:
    """Return the directories of the imported top-level package `name`, or its one file."""
    module = sys.modules.get(name)
    paths = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
    return [Path(path).absolute() for path in paths if path]


def _find_imported_siblings(code: bytes, root: Path) -> Iterator[Path]:
    """Yield the modules and packages in the directory `root` that `code` imports."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except SyntaxError:  # a file of the package that is never imported
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.module
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module and not node.level
    ]
    for package in {name.partition(".")[0] for name in names} - {"verifier"}:
        yield from filter(Path.exists, (root / package, root / f"{package}.py"))
