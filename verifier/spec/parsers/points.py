"""Files of input points, one point a row: NumPy arrays and delimited text."""

import io
import re
from pathlib import Path

import numpy as np

from verifier.arrays import Floats
from verifier.errors import InputError
from verifier.files import parse_rows, read_bytes, read_text

MAX_POINTS_BYTES = 2**31
_SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"  # such as #DIV/0!, which is not a comment
_COMMENT_LINE = re.compile(rf"(?:^|(?<=[\r\n]))[ \t]*(?!{_SPREADSHEET_ERROR})#[^\r\n]*")
_MISSING_VALUE = re.compile(rf"|[-+]?nan|n/?a|null|none|{_SPREADSHEET_ERROR}", re.IGNORECASE)
_INDEX_COLUMN_NAMES = "", "Unnamed: 0"  # as pandas writes them

type Rows = list[tuple[int, list[str]]]


def read_points(path: Path, header: bool | None, label_column: int | None) -> Floats:
    """Return a points x columns array. `header` is None if the user has not specified it."""
    if path.suffix.lower() == ".npy":
        return _read_array(path)
    text = read_text(path)
    rows = parse_rows(_COMMENT_LINE.sub("", text), path, delimiters=",;\t ")
    has_comments = bool(_COMMENT_LINE.match(text.lstrip()))  # before the first row
    if rows and _has_header_row(rows, path, header, has_comments):
        rows = _remove_header(rows, path, label_column)
    if not rows:
        raise InputError(f"{path}: contains no point")
    return _parse_numbers(rows, path)


def _read_array(path: Path) -> Floats:
    data = io.BytesIO(read_bytes(path, MAX_POINTS_BYTES))
    try:
        points = np.atleast_2d(np.lib.format.read_array(data)).astype(np.float64)
    except (ValueError, TypeError, MemoryError) as error:
        raise InputError(f"{path}: is not a NumPy array of numbers: {error}") from error
    if not points.size:
        raise InputError(f"{path}: contains no point")
    return points.reshape(len(points), -1)


def _has_header_row(rows: Rows, path: Path, header: bool | None, has_comments: bool) -> bool:
    """Raise InputError where the first row contradicts `header`, or could be read both ways."""
    line, cells = rows[0]
    has_names = _are_column_names(cells)
    if has_names and not header:
        name = next(filter(_is_name, cells), "")
        cause = _describe_cell(cells, cells.index(name))
        raise InputError(f"{path}:{line}: {cause}; for a row of names, set 'header: true'")
    if has_names:
        return True
    if header is False:
        return False
    if _are_column_indices(cells) and len(rows) > 1:
        if header and not has_comments:
            return True
        raise InputError(
            f"{path}:{line}: the row {','.join(cells)[:30]} may be pandas' default header or a "
            "point; set 'header: true' (in a file without '#' lines) to skip it, "
            "or 'header: false' to read it"
        )
    if header and not has_comments:  # np.savetxt writes its header as a comment
        raise InputError(
            f"{path}:{line}: 'header' is true, but this row may be a point; "
            "set 'header: false' to read it, or delete the row"
        )
    return False


def _are_column_names(cells: list[str]) -> bool:
    """Numbers among the names must look like names too: a point may have one corrupt cell."""
    numeric_cells = [cell for cell in cells if not np.isnan(_parse_number(cell))]
    if not any(map(_is_name, cells)):
        return not cells[0] and _are_column_indices(cells[1:])
    is_increasing = bool((np.diff([float(cell) for cell in numeric_cells]) > 0).all())
    return _are_column_indices(numeric_cells) or (is_increasing and cells[0] not in numeric_cells)


def _is_name(cell: str) -> bool:
    return bool(np.isnan(_parse_number(cell))) and not _MISSING_VALUE.fullmatch(cell)


def _are_column_indices(cells: list[str]) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells))


def _remove_header(rows: Rows, path: Path, label_column: int | None) -> Rows:
    """Remove the first row, and the index column if that row shows one."""
    line, names = rows[0]
    if names[0] not in _INDEX_COLUMN_NAMES:
        return rows[1:]
    if label_column is not None and label_column >= 0:
        raise InputError(
            f"{path}:{line}: the first column is an unnamed index, so 'label_column: "
            f"{label_column}' is ambiguous; delete that column (in pandas, save with index=False)"
        )
    return [(line, cells[1:]) for line, cells in rows[1:]]


def _parse_numbers(rows: Rows, path: Path) -> Floats:
    points, column_count = [], len(rows[0][1])
    for line, cells in rows:
        point = np.array([_parse_number(cell) for cell in cells])
        if invalid := np.flatnonzero(~np.isfinite(point)).tolist():
            raise InputError(f"{path}:{line}: {_describe_cell(cells, invalid[0])}")
        if len(cells) != column_count:
            raise InputError(f"{path}:{line}: has {len(cells)} numbers, not {column_count}")
        points.append(point)
    return np.array(points)


def _describe_cell(cells: list[str], column: int) -> str:
    return f"{cells[column][:30]!r} in column {column} is not a number like -1.5e-3"


def _parse_number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
