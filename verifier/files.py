"""Reads input files, optionally gzipped, up to a size limit, and writes outputs safely."""

import csv
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from verifier.errors import InputError

MAX_TEXT_BYTES = 128 * 2**20
_MAX_OUTPUT_BYTES = 2**31  # a larger file is not read to find its type


def read_bytes(path: Path, limit: int) -> bytes:
    """Read `path`, decompressing a .gz file. Raise InputError above `limit` bytes."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {cause}") from error
    if len(data) > limit:
        raise InputError(f"{path}: is larger than the limit of {limit // 2**20} MiB")
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text; save it as UTF-8") from error


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return the line number and the stripped cells of each non-blank row of a CSV file."""
    return parse_rows(read_text(path), path)


def parse_rows(text: str, path: Path, delimiters: str = ",;\t") -> list[tuple[int, list[str]]]:
    """Like `read_rows`, for the `text` of `path`, with the first of `delimiters` in row one."""
    first_row = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0].strip()
    delimiter = next((candidate for candidate in delimiters if candidate in first_row), ",")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}") from error
    width = max((index + 1 for _, row in rows for index, cell in enumerate(row) if cell), default=0)
    return [(line_number, row[:width]) for line_number, row in rows if any(row)]


@contextmanager
def replace_atomically(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path, ending in `suffix`, that replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.new{suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the context to an InputError that names the output `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


def write_atomically(path: Path, data: bytes) -> None:
    with report_write_errors(path), replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def require_replaceable(
    path: Path, file_type: str, has_type: Callable[[bytes], bool], inputs: Iterable[Path] = ()
) -> None:
    """Raise InputError unless the output `path` is new, is empty or already is a `file_type`.

    `has_type` recognises the contents of such a file. `path` must not be one of `inputs`.
    """
    with report_write_errors(path):
        if not path.parent.is_dir():
            raise InputError(f"{path}: cannot be written: there is no such directory")
        if path.is_dir():
            raise InputError(f"{path}: cannot be written: it is a directory")
        if not path.is_file():
            return
        if any(input_path.exists() and path.samefile(input_path) for input_path in inputs):
            raise InputError(f"{path}: is an input of this command; name another file")
        size = path.stat().st_size
        if size > _MAX_OUTPUT_BYTES or (size and not has_type(path.read_bytes())):
            raise InputError(f"{path}: exists and is not {file_type}; name another file")


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def hash_file(path: Path) -> str | None:
    """Return the SHA-256 digest of `path` in hexadecimal, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
