"""Loads a property from a file, in the format that its extension indicates."""

import os
from pathlib import Path

from verifier.files import is_yaml, read_text
from verifier.spec.parsers.vnnlib import parse_vnnlib
from verifier.spec.property import Property

type PropertySource = str | os.PathLike[str] | Property


def load_property(source: PropertySource) -> Property:
    if isinstance(source, Property):
        return source
    path = Path(source)
    if is_yaml(path):
        from verifier.spec.parsers.yaml_property import read_property  # pydantic is slow to import

        return read_property(path)
    return parse_vnnlib(read_text(path), str(path))


def get_property_file(source: PropertySource) -> Path | None:
    return None if isinstance(source, Property) else Path(source)
