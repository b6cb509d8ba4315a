"""The exception that users catch, and the checks that several packages share."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid input. The message is one line that names the file, the location and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(part.strip() for part in message.splitlines()))


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Return a message suffix that suggests the entry of `known` closest to `name`, or ''."""
    return "".join(
        f"; did you mean '{match}'?" for match in difflib.get_close_matches(name, [*known], 1)
    )


def check_format_version(version: object, supported_version: int, source: object) -> None:
    """Raise InputError unless `version`, the `format` stored in `source`, is supported."""
    if version != supported_version:
        raise InputError(f"{source}: has format {version!r}, which needs a newer Vesper")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise InputError(f"the time limit must be above 0 seconds, not {timeout}")


class DeviceError(Exception):
    """The GPU has failed. The query's verdict is an error."""
