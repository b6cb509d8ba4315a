"""Type conversion, errors and logging for `solver_options`, shared by the solver adapters."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Thread

from verifier.errors import InputError

type OptionValue = bool | int | float | str

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def convert_option(value: OptionValue, default: OptionValue) -> OptionValue:
    """Return `value` in the type of `default`. Raise ValueError if that would change it."""
    if isinstance(default, bool):
        if str(value).lower() not in _BOOLEANS:
            raise ValueError(f"expected a Boolean, but got {value!r}")
        return _BOOLEANS[str(value).lower()]
    if isinstance(value, bool):
        raise ValueError(f"expected {type(default).__name__}, but got the Boolean {value}")
    if isinstance(default, str):
        return str(value)
    if isinstance(default, float):
        return float(value)
    if not float(value).is_integer():
        raise ValueError(f"expected an integer, but got {value!r}")
    return value if isinstance(value, int) else int(float(value))


def build_solver_error(solver: str, options: Mapping[str, OptionValue], cause: str) -> Exception:
    """Return the error for a failed solve. It is an InputError if the user has set options."""
    if not options:
        return RuntimeError(f"{solver} failed: {cause}")
    listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return InputError(f"{solver} failed with solver_options {listed}: {cause}")


@contextmanager
def open_log_pipe() -> Iterator[str]:
    """Yield a path whose contents are copied to stderr. The solver must close it in the block.

    The solvers' console is stdout, which is reserved for the verdict. /dev/stderr would
    have a separate file offset, so that later messages would overwrite a redirected log.
    """
    read_descriptor, write_descriptor = os.pipe()

    def copy_lines() -> None:
        with os.fdopen(read_descriptor, encoding="utf-8", errors="replace") as pipe:
            for line in pipe:
                with suppress(OSError, ValueError):  # an unread pipe would block the solver
                    sys.stderr.write(line)

    reader = Thread(target=copy_lines, daemon=True)
    reader.start()
    try:
        yield f"/dev/fd/{write_descriptor}"
    finally:
        os.close(write_descriptor)
        reader.join()
