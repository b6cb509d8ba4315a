"""Points files as NumPy, pandas and spreadsheets write them."""

import numpy as np
import pytest

from verifier import InputError
from verifier.spec.parsers.points import read_points

POINTS = [[0.5, 1.5, -2.0], [3.0, 4.0, 5.0]]
DATA = "0.5,1.5,-2\n3,4,5\n"
INDEXED_DATA = "0,0.5,1.5,-2\n1,3,4,5\n"


def parse_points(directory, text, header, label_column=None):
    (directory / "points.csv").write_bytes(text.encode())
    return read_points(directory / "points.csv", header, label_column).tolist()


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ", "])
@pytest.mark.parametrize("number_format", ["%.18e", "%8.2f"])
@pytest.mark.parametrize(
    ("comment", "header"), [("", None), ("a b c", None), ("a,b,c", True), ("two\nlines", False)]
)
def test_savetxt_output_is_read(tmp_path, delimiter, number_format, comment, header):
    path = tmp_path / "points.txt"
    np.savetxt(path, POINTS, number_format, delimiter, header=comment, footer=comment)
    assert read_points(path, header, None).tolist() == POINTS


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n" + DATA,
        "0,1,2\n" + DATA,
        "label,0,1\n" + DATA,
        "0,1,label\n" + DATA,
        "label,400,412.5\n" + DATA,
        "# source\n# date\na,b,c\n" + DATA,
        ",0,1,2\n" + INDEXED_DATA,
        "Unnamed: 0,a,b,c\n" + INDEXED_DATA,
        "\ta\tb\tc\n" + INDEXED_DATA.replace(",", "\t"),
    ],
)
def test_header_and_index_column_are_skipped(tmp_path, text, newline):
    assert parse_points(tmp_path, text.replace("\n", newline), True) == POINTS


def test_header_false_reads_row_of_column_indices(tmp_path):
    assert parse_points(tmp_path, "0,1,2\n" + DATA, False) == [[0, 1, 2], *POINTS]


@pytest.mark.parametrize(
    ("text", "header", "label_column", "message"),
    [
        (DATA, True, None, "csv:1: 'header' is true, but this row may be a point"),
        ("0.5,NA,1\n" + DATA, True, None, "csv:1: 'header' is true"),
        ("1,about 2,3\n" + DATA, True, None, "csv:1: 'header' is true"),
        ("1,about 2,3\n" + DATA, None, None, "csv:1: 'about 2' in column 1 .* like -1.5e-3$"),
        (DATA + "#DIV/0!,1,2\n", None, None, "csv:3: '#DIV/0!' in column 0"),
        (DATA + "# footer\n", True, None, "csv:1: 'header' is true"),
        ("0,1,2\n" + DATA, None, None, "csv:1: .*pandas' default header"),
        (",0,1,2\n" + INDEXED_DATA, None, None, "csv:1: .*'header: true'"),
        (",a,b,c\n" + INDEXED_DATA, True, 0, "csv:1: .*'label_column: 0' is ambiguous"),
        ("# comment\n1 2\n3\n", None, None, "csv:3: has 1 numbers, not 2"),
        ("a,b\n", True, None, "contains no point"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, text, header, label_column, message):
    with pytest.raises(InputError, match=message):
        parse_points(tmp_path, text, header, label_column)
