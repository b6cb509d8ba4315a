"""The public interface for users' branching rules, cuts and bounds. See docs/extending.md."""

from verifier.extensions.protocols import (
    BoundsProvider,
    Brancher,
    CutGenerator,
    LeafBatch,
    NetworkView,
)
from verifier.extensions.references import ExtensionError

__all__ = [
    "BoundsProvider",
    "Brancher",
    "CutGenerator",
    "ExtensionError",
    "LeafBatch",
    "NetworkView",
]
