"""Attaches the source of their extensions to instances, and provides it on cluster workers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from verifier.jobs.instances import Instance


def attach_extension_sources(instances: Sequence[Instance]) -> list[Instance]:
    """Load each extension of `instances` once, and attach its source. Raises ExtensionError."""
    sources = {}
    attached = []
    for instance in instances:
        instance_sources = {}
        for setting, reference in instance.settings.extensions.items():
            from verifier.extensions.sources import read_source

            key = setting, reference, id(reference.definition)
            if key not in sources:
                sources[key] = read_source(setting, reference)
            instance_sources[setting] = sources[key]
        attached.append(
            replace(instance, extension_sources=instance_sources) if instance_sources else instance
        )
    return attached


def require_client_extensions(instance: Instance) -> None:
    """In a cluster's worker process, import the client's extensions or raise ExtensionError."""
    from verifier.extensions.loading import add_import_directory
    from verifier.extensions.sources import require_same_source

    assert instance.extension_directory
    add_import_directory(instance.extension_directory)
    for setting, source in instance.extension_sources.items():
        require_same_source(setting, instance.settings.extensions[setting], source)


def write_extension_files(instance: Instance, directory: Path) -> Instance:
    """Write the source files that came with `instance` to `directory`, and refer to it."""
    for source in instance.extension_sources.values():
        for name, data in source.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(data)
    return replace(instance, extension_directory=directory)
