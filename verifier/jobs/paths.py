"""Parses paths and network lists in the notation of jobs and VNN-COMP."""

import ast
import os
import re
from pathlib import Path

from verifier.errors import InputError

_NETWORK_LIST = re.compile(r"\[\s*\(")


def normalise_path(name: str, directory: Path) -> str:
    """Replace Windows separators in `name`, unless `directory` has a file of that name."""
    if "\\" not in name or os.path.lexists(directory / name):
        return name
    return re.sub(r"\\+", "/", name)


def is_network_list(text: str) -> bool:
    return bool(_NETWORK_LIST.match(text))


def parse_networks(text: str, directory: Path) -> str | dict[str, str]:
    """Parse `text` as one path, or as a list such as [('f', 'a.onnx'), ('g', 'b.onnx')]."""
    if not is_network_list(text):
        return normalise_path(text, directory)
    error = InputError(
        f"the network list {text[:200]} is not of the form [('f', 'a.onnx'), ('g', 'b.onnx')], "
        "with each name once"
    )
    try:
        # A backslash is a path separator here, and not an escape character.
        pairs = ast.literal_eval(text.replace("\\", "\\\\"))
        networks = dict(pairs)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as cause:
        raise error from cause
    is_text = all(item and isinstance(item, str) for pair in pairs for item in pair)
    if not is_text or len(networks) != len(pairs):
        raise error
    return {name: normalise_path(path, directory) for name, path in networks.items()}
