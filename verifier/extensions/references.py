"""Names extensions as text, without importing them."""

import inspect
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Self

from verifier.errors import InputError

_IMPORT_PATH = re.compile(r"[\w.]+:\S.*")
_allows_uninstalled = ContextVar("allows_uninstalled", default=False)


class ExtensionError(InputError):
    """An extension cannot be loaded, raised an exception or returned an invalid value."""


class ExtensionReference(str):
    """The name of an extension, as records store it, with the means to load it.

    Exactly one of `import_path` and `definition` is set.
    """

    import_path: str | None  # package.module:Name
    definition: object  # a class or an object, or its pickle once it is in another process

    def __new__(cls, name: str, import_path: str | None = None, definition: object = None) -> Self:
        reference = super().__new__(cls, name)
        reference.import_path = import_path
        reference.definition = definition
        return reference

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the definition as bytes, so that only the process that runs it imports its code."""
        return ExtensionReference, (str(self), self.import_path, self.serialise_definition())

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def serialise_definition(self) -> bytes | None:
        if self.definition is None or isinstance(self.definition, bytes):
            return self.definition
        import cloudpickle  # unlike pickle, it supports classes from notebooks and functions

        return bytes(cloudpickle.dumps(self.definition))

    def deserialise_definition(self) -> object:
        definition = self.definition
        return pickle.loads(definition) if isinstance(definition, bytes) else definition


def create_reference(setting: str, value: object) -> ExtensionReference | None:
    """Return a reference to `value`, a value of `setting` that is not a built-in name.

    Returns None if `value` is plain data, or text that is no import path or entry point.
    """
    if isinstance(value, ExtensionReference):
        return value
    if isinstance(value, str):
        if _IMPORT_PATH.fullmatch(value):
            return ExtensionReference(value, value)
        try:
            return ExtensionReference(value, _find_entry_point(f"vesper.{setting}", value))
        except KeyError:
            return ExtensionReference(value, value) if _allows_uninstalled.get() else None
    if value is None or isinstance(value, int | float | bytes | list | dict):
        return None
    return ExtensionReference(_format_definition(value), definition=value)


@contextmanager
def allow_uninstalled_extensions() -> Iterator[None]:
    """Accept any extension name in the context, for callers that read a job without running it."""
    token = _allows_uninstalled.set(True)
    try:
        yield
    finally:
        _allows_uninstalled.reset(token)


@cache
def _find_entry_point(group: str, name: str) -> str:
    """Return the import path of the entry point `name`. Raise KeyError if it is not installed."""
    from importlib.metadata import entry_points  # slow to import

    entry_point = entry_points(group=group)[name]
    return f"{entry_point.module}:{entry_point.attr or ''}"


def get_defining_type(definition: Any) -> Any:
    """Return `definition` if it is a class or a function, and otherwise its class."""
    is_named = inspect.isclass(definition) or inspect.isfunction(definition)
    return definition if is_named else type(definition)


def _format_definition(definition: object) -> str:
    """Return `module:Name`. An object's public scalar attributes follow, to distinguish it."""
    defining_type = get_defining_type(definition)
    name = f"{defining_type.__module__}:{defining_type.__qualname__}"
    if defining_type is definition:
        return name
    parameters = [
        f"{key}={value!r}"
        for key, value in getattr(definition, "__dict__", {}).items()
        if isinstance(value, int | float | str) and not key.startswith("_")
    ]
    return f"{name}({', '.join(parameters)})" if parameters else name
