"""Imports extensions, and reports their failures under their names."""

import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from threading import Lock
from typing import Any

from verifier.budget import DeadlineExceeded
from verifier.extensions.references import ExtensionError, ExtensionReference

# For each setting, the method of its protocol and that method's parameters.
_METHODS = {
    "branching": ("select_relus", ("leaves",)),
    "cuts": ("generate_cuts", ("network", "point")),
    "bounds": ("compute_bounds", ("network",)),
}


class Extension:
    """The extension that `reference` names, loaded as the value of `setting` for one query."""

    def __init__(self, setting: str, reference: ExtensionReference) -> None:
        self.label = f"{setting}={reference}"
        self._method_name, parameters = _METHODS[setting]
        self._lock = Lock()
        with self.report_failure("cannot be loaded:"):
            self.definition = _import_definition(reference)
        with self.report_failure("cannot be instantiated without arguments:"):
            instance = self.definition() if inspect.isclass(self.definition) else self.definition
        signature = f"{self._method_name}({', '.join(parameters)})"
        method = getattr(instance, self._method_name, None)
        if not callable(method):
            raise self.build_error(f"has no method {signature}")
        self._method = method
        try:
            inspect.signature(method).bind(*parameters)
        except TypeError as error:
            raise self.build_error(f"cannot be called as {signature}: {error}") from error
        except ValueError:  # a compiled method may have no signature
            pass

    def call_method(self, *arguments: object) -> Any:
        """Call the protocol's method. The lock spares extensions from being thread-safe."""
        with self._lock, self.report_failure(f"failed in {self._method_name}:"):
            return self._method(*arguments)

    def build_error(self, cause: str) -> ExtensionError:
        return ExtensionError(f"the extension {self.label} {cause}")

    @contextmanager
    def report_failure(self, prefix: str) -> Iterator[None]:
        """Convert an exception in the context to an ExtensionError, with `prefix` before it."""
        try:
            yield
        except DeadlineExceeded, ExtensionError:
            raise
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}{_format_location(error)}"
            raise self.build_error(f"{prefix} {cause}") from error


def load_extensions(references: Mapping[str, ExtensionReference]) -> dict[str, Extension]:
    """Load `references`, which are keyed by setting. Raises ExtensionError."""
    return {setting: Extension(setting, reference) for setting, reference in references.items()}


def add_import_directory(directory: Path) -> None:
    """Make the modules in `directory` importable. They never shadow installed ones."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


def _import_definition(reference: ExtensionReference) -> Any:
    if reference.import_path is None:
        return reference.deserialise_definition()
    package = reference.import_path.partition(":")[0].partition(".")[0]
    if package not in sys.modules and not find_spec(package):
        add_import_directory(Path.cwd())  # unlike `python`, a console script does not search it
    return resolve_name(reference.import_path)


def _format_location(error: BaseException) -> str:
    """Return a message suffix with the line of the extension's outermost frame in `error`."""
    library_prefixes = "verifier", "contextlib", "importlib", "pkgutil", "_frozen_importlib"
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in library_prefixes:
            return f" ({frame.f_code.co_filename}:{line_number})"
    return ""
