"""Expands a job file into its list of instances."""

import glob
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from verifier.errors import InputError, check_timeout
from verifier.files import hash_file, is_yaml, read_rows
from verifier.jobs.paths import is_network_list, normalise_path, parse_networks
from verifier.jobs.schema import Job, JobEntry
from verifier.settings import Settings
from verifier.spec.loading import load_property
from verifier.spec.parsers.yaml_property import (
    RobustnessQuery,
    WrittenProperty,
    build_property,
    expand_property,
)
from verifier.spec.property import Property
from verifier.validation import read_yaml
from verifier.version import __version__

if TYPE_CHECKING:
    from verifier.extensions.sources import ExtensionSource

DEFAULT_TIMEOUT = 300.0
MAX_INSTANCES = 1_000_000
_VERDICT_ALIASES = {"violated": "sat", "holds": "unsat"}
# The settings of 0.2.0, which every key includes. Adding a name here changes all stored keys.
_ALWAYS_HASHED_SETTINGS = frozenset({
    "strategy", "solver", "attack", "arithmetic", "bounds", "dependency_cuts", "local_dependencies",
    "ideal_cuts", "branching", "split_candidates", "node_budget", "split_depth", "seed", "threads",
    "part", "solver_options", "preset", "local_bounds", "fixed_point", "single_loop",
    "multi_neuron", "solver_cuts", "cost_adjusted", "learn_clauses", "execution_guided",
    "lp_attack", "slack_objective", "pattern_walk", "repair", "stable_share", "abstraction",
})  # fmt: skip


@dataclass(frozen=True)
class Instance:
    """One query of a job, with its timeout and settings."""

    network: str | Mapping[str, str]  # a path, or a path per network name, as in the job
    property: str
    job_directory: Path
    yaml_property: WrittenProperty | RobustnessQuery | None = None  # None for a VNN-LIB file
    timeout: float = DEFAULT_TIMEOUT
    settings: Settings = Settings()
    expected: str | None = None
    source: str | None = None  # the instances.csv that lists it, if the job includes one
    variant: str | None = None  # the variant's name in a comparison
    command: str | None = None  # the command template of an external verifier
    local_copies: Mapping[str, Path] | None = None  # the paths of its files on a Dask worker
    explicit_settings: Mapping[str, Any] = field(default_factory=dict)  # these override a preset
    # Digests of the YAML file and the points file that `yaml_property` was read from, by path.
    property_digests: Mapping[str, str | None] = field(default_factory=dict)
    is_certified: bool = False
    saves_search: bool = False
    earlier_search: Path | None = None  # an earlier run's saved search or certificate
    earlier_point: tuple[float, ...] | None = None  # an earlier run's counterexample
    extension_sources: Mapping[str, ExtensionSource] = field(default_factory=dict)  # by setting
    extension_directory: Path | None = None  # has the files of those sources, on a Dask worker

    def get_networks(self) -> dict[str, str]:
        """Map each network name to its path. A single network has the name ''."""
        return {"": self.network} if isinstance(self.network, str) else dict(self.network)

    def get_path(self, name: str) -> Path:
        """Resolve `name`, a path as the job or its instances.csv states it."""
        if self.local_copies is not None:
            return self.local_copies[name]
        return (
            (self.job_directory / self.source).parent / name
            if self.source
            else self.job_directory / name
        )

    def get_property_path(self) -> Path | None:
        return None if self.yaml_property else self.get_path(self.property)

    def load_property(self) -> Property:
        if self.yaml_property:
            return build_property(self.yaml_property, self.property)
        return load_property(self.get_path(self.property))

    def compute_key(self) -> str:
        """Hash everything that the verdict depends on, except models and VNN-LIB files."""
        yaml_property = self.yaml_property
        content = (
            _select_hashed_fields(yaml_property)
            if isinstance(yaml_property, RobustnessQuery)
            else repr(yaml_property)
        )
        query = self.source, self.network, self.property, content, self.property_digests
        settings = _select_hashed_settings(self.settings)
        for name, source in self.extension_sources.items():
            settings[name] = settings[name], source.digest
        method = __version__, self.variant, self.command, self.timeout, settings
        return compute_short_digest([query, method])


def _select_hashed_fields(query: RobustnessQuery) -> dict[str, Any]:
    """Omit the default norm, which the keys of 0.2.0 do not include."""
    fields = vars(query) | {"point": hashlib.sha256(query.point.tobytes()).hexdigest()}
    if query.norm == RobustnessQuery.norm:
        del fields["norm"]
    return fields


def _select_hashed_settings(settings: Settings) -> dict[str, Any]:
    """Omit newer settings that have their default value, so that adding one changes no key."""
    defaults = _get_default_values(cast(type, type(settings)))
    return {
        name: value
        for name, value in vars(settings).items()
        if name in _ALWAYS_HASHED_SETTINGS or value != defaults[name]
    }


@cache
def _get_default_values(settings_type: type) -> Mapping[str, Any]:
    return dict(vars(settings_type()))


def compute_short_digest(value: Any) -> str:
    """Return the first 128 bits of the SHA-256 digest of `value` as JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def read_job[AnyJob: Job](job_type: type[AnyJob], path: Path) -> AnyJob:
    """Read the YAML job at `path`, or wrap an instances.csv in a job of one entry."""
    if path.is_dir():
        raise InputError(f"{path}: is a directory; expected a YAML job or an instances.csv")
    return (
        read_yaml(job_type, path)
        if is_yaml(path)
        else job_type(instances=[JobEntry(include=path.name)])
    )


def list_instances(
    job: Job, path: Path, timeout: float | None, changes: Mapping[str, Any]
) -> list[Instance]:
    """Expand `job`, which was read from `path`, into instances.

    In increasing precedence: the job's defaults, an instances.csv's timeouts, an entry's values,
    and the caller's `timeout` (in seconds) and setting `changes`.
    """
    check_timeout(timeout)
    instances = []
    for entry_number, entry in enumerate(job.instances, 1):
        explicit_settings = job.settings | entry.settings | dict(changes)
        settings = Settings().with_changes(explicit_settings)
        expected = entry.expect and _VERDICT_ALIASES.get(entry.expect, entry.expect)
        base = Instance(
            network="",
            property="",
            job_directory=path.parent,
            timeout=job.timeout or DEFAULT_TIMEOUT,
            settings=settings,
            expected=expected,
            explicit_settings=explicit_settings | settings.extensions,  # those can be pickled
        )
        entry_instances = (
            _read_instance_list(normalise_path(entry.include, path.parent), base)
            if entry.include
            else _expand_entry(entry, base, f"{path.name}#{entry_number}")
        )
        for instance in entry_instances:
            instances.append(
                replace(instance, timeout=timeout or entry.timeout or instance.timeout)
            )
            check_instance_count(len(instances), path)
    return instances


def check_instance_count(count: int, path: Path) -> None:
    if count > MAX_INSTANCES:
        raise InputError(f"{path}: exceeds the limit of {MAX_INSTANCES:,} instances")


# The name, the parsed YAML property, and the digests of the files that it was read from.
type _NamedProperty = tuple[str, WrittenProperty | RobustnessQuery | None, dict[str, str | None]]


def _expand_entry(entry: JobEntry, base: Instance, name: str) -> Iterator[Instance]:
    """Yield a copy of `base` per network and property. `name` labels an unnamed property."""
    networks: Sequence[str | dict[str, str]]
    if isinstance(entry.network, dict):
        networks = [
            {role: normalise_path(path, base.job_directory) for role, path in entry.network.items()}
        ]
    else:
        networks = find_matching_files(entry.network, base.job_directory)
    if isinstance(entry.property, WrittenProperty):
        queries = _expand_property(
            entry.property, entry.property.name or name, base.job_directory, None
        )
    else:
        paths = find_matching_files(entry.property, base.job_directory)
        queries = [query for path in paths for query in _read_queries(path, base.job_directory)]
    for network in networks:
        for label, yaml_property, digests in queries:
            yield replace(
                base,
                network=network,
                property=label,
                yaml_property=yaml_property,
                property_digests=digests,
            )


def _read_queries(name: str, directory: Path) -> list[_NamedProperty]:
    """List the queries of the property file `name`; a YAML sweep has several.

    An invalid file yields one query, whose error is reported when its instance runs.
    """
    path = directory / name
    if is_yaml(path):
        with suppress(ValueError):  # an InputError, or an invalid path
            return _expand_property(read_yaml(WrittenProperty, path), name, directory, Path(name))
    return [(name, None, {})]


def _expand_property(
    yaml_property: WrittenProperty, name: str, directory: Path, file: Path | None
) -> list[_NamedProperty]:
    """Expand a sweep. `file` is its path relative to `directory`, or None if it is inline."""
    parent = file.parent if file else Path()
    queries = list(expand_property(yaml_property, directory / parent))
    files = [file] if file else []
    if yaml_property.robustness:
        files.append(parent / yaml_property.robustness.points)
    digests = {str(path): hash_file(directory / path) for path in files}
    return [(name + tag, query, digests) for tag, query in queries]


def find_matching_files(patterns: str | list[str] | None, directory: Path) -> list[str]:
    """Expand glob `patterns` relative to `directory`. A literal path need not exist."""
    names = []
    for raw_pattern in [patterns] if isinstance(patterns, str) else patterns or []:
        pattern = normalise_path(raw_pattern, directory)
        if glob.escape(pattern) == pattern or (directory / pattern).exists():
            names.append(pattern)
        elif matches := glob.glob(pattern, root_dir=directory, recursive=True):  # noqa: PTH207
            names += sorted(matches)
        else:
            raise InputError(f"{directory / pattern}: no file matches")
    return names


def _read_instance_list(name: str, base: Instance) -> Iterator[Instance]:
    """Yield a copy of `base` for each query in the instances.csv at `name`."""
    path = base.job_directory / name
    rows = read_rows(path)
    if rows and not any("." in cell or cell.isdigit() for cell in rows[0][1]):
        rows = rows[1:]  # column names
    if not rows:
        raise InputError(f"{path}: lists no instance")
    for line_number, row in rows:
        cells = _join_network_list(row)
        if len(cells) not in (2, 3) or not all(cells[:2]):
            raise InputError(
                f"{path}:{line_number}: expected network,property,timeout with commas between"
            )
        try:
            timeout = float(cells[2]) if any(cells[2:]) else base.timeout
        except ValueError:
            timeout = 0
        if not timeout > 0:
            raise InputError(
                f"{path}:{line_number}: the timeout '{cells[2]}' is not a positive number"
            )
        try:
            network = parse_networks(cells[0], path.parent)
        except InputError as error:
            raise InputError(f"{path}:{line_number}: {error}") from error
        property_name = normalise_path(cells[1], path.parent)
        for label, yaml_property, digests in _read_queries(property_name, path.parent):
            yield replace(
                base,
                network=network,
                property=label,
                source=name,
                yaml_property=yaml_property,
                property_digests=digests,
                timeout=timeout,
            )


def _join_network_list(cells: list[str]) -> list[str]:
    """Rejoin a network list that spans several `cells` because it has no CSV quotes."""
    if not is_network_list(cells[0]):
        return cells
    end = next((index for index, cell in enumerate(cells, 1) if cell.endswith("]")), 1)
    return [", ".join(cells[:end]), *cells[end:]]
