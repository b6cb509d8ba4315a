"""Numba decorators: how kernels are compiled and cached."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core import event

# Two optimisations use private interfaces of Numba, so they apply only to the release that they
# were tested with. Any other release gets plain `njit`: the same results, more slowly.
_IS_TESTED_RELEASE = numba.version_info.short == (0, 68)
_NO_REFERENCE_COUNTS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INNER_OPTIONS = _NO_REFERENCE_COUNTS if _IS_TESTED_RELEASE else {}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, cache it on disk, and run it without the GIL.

    Use no comprehension in a kernel: Numba then drops stores to a tuple's arrays as dead code.
    """
    # Numba names the cache file after __qualname__, and checks only the kernel's own source file.
    function.__qualname__ += "_" + _hash_namespace(function.__globals__)[:12]
    options = {"nogil": True, "error_model": "numpy"}
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable
        return cast(Function, numba.njit(**options)(function))
    if _IS_TESTED_RELEASE:
        _skip_compiler_import(dispatcher)
    return cast(Function, dispatcher)


def inner[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into kernels. It must not allocate, as it has no reference counts."""
    options = {"error_model": "numpy", "forceinline": True, **_INNER_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inner`, for a function that is too large to inline into each caller."""
    return cast(Function, numba.njit(error_model="numpy", **_INNER_OPTIONS)(function))


def _hash_namespace(namespace: Mapping[str, Any]) -> str:
    """Hash a module's source, and the constants and compiled code that it imports."""
    imports = "\n".join(_describe_globals(namespace)).encode()
    return hashlib.sha256(_read_source(namespace["__name__"]) + imports).hexdigest()


def _describe_globals(namespace: Mapping[str, Any]) -> Iterator[str]:
    package = namespace["__name__"].partition(".")[0] + "."
    for name, value in namespace.items():
        if name.startswith("__"):
            continue
        if _is_constant(value):
            yield f"{name}={value.tolist() if isinstance(value, np.ndarray) else value!r}"
        elif isinstance(value, type):
            if issubclass(value, tuple):
                yield f"{name}={value.__module__}{getattr(value, '_fields', ())}"
        elif isinstance(value, ModuleType) or callable(value):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            is_foreign = module != namespace["__name__"] and str(module).startswith(package)
            if is_foreign and (isinstance(value, ModuleType) or _imports_numba(module)):
                yield f"{name}={_hash_module(module)}"


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | np.generic | np.ndarray)


@cache
def _read_source(module: str) -> bytes:
    return Path(str(sys.modules[module].__file__)).read_bytes()


def _imports_numba(module: str) -> bool:
    return any(name in _read_source(module) for name in (b"numba", __name__.encode()))


@cache
def _hash_module(module: str) -> str:
    return _hash_namespace(vars(sys.modules[module]))


def _skip_compiler_import(dispatcher: Any) -> None:
    """Load cached machine code with Numba's runtime alone, which saves a quarter of start-up.

    A compilation still refreshes the context for itself.
    """
    from numba.core.runtime import rtsys

    load_overload = dispatcher._cache.load_overload

    def load_without_refresh(signature: Any, context: Any) -> Any:
        context.refresh = lambda: rtsys.initialize(context)
        try:
            return load_overload(signature, context)
        finally:
            del context.refresh

    dispatcher._cache.load_overload = load_without_refresh


class _CompilationListener(event.Listener):  # type: ignore[misc]
    has_reported = False

    def on_start(self, _: Any) -> None:
        if not self.has_reported:
            self.has_reported = True
            message = "Compiling Vesper's kernels. This happens once, and takes about a minute."
            print(message, file=sys.stderr)

    def on_end(self, _: Any) -> None:
        pass


def report_compilation() -> AbstractContextManager[None]:
    """Print one line on stderr if a kernel is compiled inside the context."""
    listener = event.install_listener("numba:compile", _CompilationListener())
    return cast(AbstractContextManager[None], listener)
