"""The files that an audit reads, and their copies in its output directory."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import AfterValidator, BaseModel

from verifier.audit.controller import Controller
from verifier.audit.kinds.base import Requirement
from verifier.audit.schema import AuditDescription
from verifier.errors import InputError
from verifier.files import hash_file, read_text
from verifier.jobs.fingerprints import Digests, Fingerprints, flatten_digests
from verifier.jobs.instances import find_matching_files
from verifier.network.model import load_model

SOURCES_DIRECTORY = "sources"
MANIFEST_FILE = "manifest.json"


def _require_relative_path(path: str) -> str:
    if Path(path).anchor or ".." in Path(path).parts:
        raise ValueError(f"'{path}' leads out of the directory")
    return path


_RelativePath = Annotated[str, AfterValidator(_require_relative_path)]


class Manifest(BaseModel):
    """The index of the copies. Its paths are relative to its own directory."""

    audit: _RelativePath
    networks: dict[str, _RelativePath]  # by the name that the audit file gives
    matches: dict[str, list[str]]  # the networks' names for each path or glob
    main: tuple[str, _RelativePath] | None  # the name and the copy of `--network`
    files: list[_RelativePath]


def read_manifest(directory: Path) -> Manifest:
    return Manifest.model_validate_json(read_text(directory / MANIFEST_FILE))


class Locator(Protocol):
    """Finds the networks that an audit file names."""

    def match_pattern(self, pattern: str) -> list[str]: ...

    def locate_network(self, name: str) -> Path: ...


class DirectoryLocator:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def match_pattern(self, pattern: str) -> list[str]:
        return find_matching_files(pattern, self._directory)

    def locate_network(self, name: str) -> Path:
        return self._directory / name


class NetworkLoader:
    """Loads each network once, and records the files' names and digests."""

    def __init__(
        self, description: AuditDescription, locator: Locator, main: tuple[str, Path] | None
    ) -> None:
        """`main` is the name and the path of a network in place of the file's main one."""
        self._description = description
        self._locator = locator
        self._main = main
        self._loaded: dict[Path, Controller] = {}
        self._bundles: dict[Path, Digests] = {}  # each network's file and its side files
        self._paths: dict[str, Path] = {}
        self._matches: dict[str, list[str]] = {}
        self.digests: Digests = {}

    def load_network(self, name: str) -> Controller:
        self._paths[name] = self._locator.locate_network(name)
        return self._load_file(name, self._paths[name])

    def load_controllers(self, requirement: Requirement) -> Iterator[tuple[str, str, Controller]]:
        """For each network of `requirement`: the result's name, the network's, and the network."""
        if self._main and not requirement.network:
            controllers = {self._main[0]: self._load_file(*self._main)}
        elif patterns := requirement.network or self._description.network:
            patterns = [patterns] if isinstance(patterns, str) else patterns
            self._matches |= {pattern: self._locator.match_pattern(pattern) for pattern in patterns}
            controllers = {
                n: self.load_network(n) for pattern in patterns for n in self._matches[pattern]
            }
        else:
            raise InputError("it has no 'network', and neither has the file")
        for name, controller in controllers.items():
            title = f"{requirement.name} [{name}]" if len(controllers) > 1 else requirement.name
            yield title, name, controller

    def write_sources(self, directory: Path, audit_name: str, audit_data: bytes) -> None:
        """Copy the audit file and every loaded network into `directory`, with a manifest."""
        directory.mkdir()
        audit_copy = f"audit/{audit_name}"
        (directory / "audit").mkdir()
        (directory / audit_copy).write_bytes(audit_data)
        files = [audit_copy]
        copies = {}
        for index, (path, bundle) in enumerate(self._bundles.items()):
            copies[path] = f"network-{index}/{path.name}"
            for name, digest in bundle.items():
                files.append(f"network-{index}/{name}")
                copy = directory / files[-1]
                copy.parent.mkdir(parents=True, exist_ok=True)
                if hash_file(shutil.copyfile(path.parent / name, copy)) != digest:
                    raise InputError(f"{path.parent / name}: changed while the audit read it")
        main = self._main
        manifest = Manifest(
            audit=audit_copy,
            networks={name: copies[path] for name, path in self._paths.items()},
            matches=self._matches,
            main=(main[0], copies[main[1]]) if main and main[1] in copies else None,
            files=files,
        )
        (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def _load_file(self, name: str, path: Path) -> Controller:
        if path not in self._loaded:
            self._bundles[path] = Fingerprints().hash_model(path)
            self._loaded[path] = Controller(load_model(path), self._description)
        self.digests |= flatten_digests({name: self._bundles[path]})
        return self._loaded[path]
