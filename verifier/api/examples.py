"""Copies the manual's example files to a directory."""

import os
from pathlib import Path

from verifier.files import report_write_errors, write_atomically

_EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "configs"
_PATTERNS = "*.yaml", "cruise/*", "adaptive/*"


def init(folder: str | os.PathLike[str] = "configs") -> list[Path]:
    """Copy the examples to the directory `folder`, skip existing files, and return the new ones."""
    sources = sorted(path for pattern in _PATTERNS for path in _EXAMPLES_DIRECTORY.glob(pattern))
    written_paths = []
    for source in sources:
        target = Path(folder, source.relative_to(_EXAMPLES_DIRECTORY))
        if not os.path.lexists(target):
            with report_write_errors(target.parent):
                target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, source.read_bytes())
            written_paths.append(target)
    return written_paths
