"""Reads delimited text files as lines and cells, with limits on their size."""

import csv
import re
from itertools import islice
from pathlib import Path

from pipeline.data.sources import explain_unreadable_file
from roadcraft.errors import UserError
from roadcraft.filesystem import decode_text

MAX_TABLE_BYTES = 100 * 10**6
MAX_LINES = 500_000
MAX_LINE_LENGTH = 10_000
SEPARATORS = ",;\t|"
# The characters that are stripped from both ends of a cell.
PADDING = " \t\xa0\"'\0\ufeff"
_PREVIEW_BYTES = 2**16
_PREVIEW_LINES = 500
# A file that was converted to Windows line endings twice has two carriage returns before each newline.
_LINE_END = re.compile(r"\r{0,2}\n|\r")


class TableError(UserError):
    """A table cannot be read. The message omits the table's name, which the caller prepends."""


def read_table_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """Returns the content of `path`. Raises `TableError` if it is unreadable or over `max_bytes` or the limit."""
    if cause := explain_unreadable_file(path):
        raise TableError(f"it is {cause}")
    if max_bytes and path.stat().st_size > max_bytes:
        raise TableError(f"it is over the limit of {max_bytes:,} bytes")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise TableError(f"it is over the limit of {MAX_TABLE_BYTES // 10**6} MB for a table; split it")
    return path.read_bytes()


def read_lines(path: Path) -> list[str]:
    """Returns the lines of `path` without line endings. The last is empty if the file ends with a line ending.

    Raises:
        TableError: If the file is unreadable, or exceeds `MAX_TABLE_BYTES`, `MAX_LINES` or `MAX_LINE_LENGTH`.
    """
    lines = _LINE_END.split(decode_text(read_table_bytes(path)), maxsplit=MAX_LINES)
    if len(lines) > MAX_LINES and lines[-1]:
        raise TableError(f"it is over the limit of {MAX_LINES:,} lines for a table; split it")
    for index, line in enumerate(lines):
        if len(line) > MAX_LINE_LENGTH:
            # A power failure leaves a run of NUL bytes, which does not count toward the line's length.
            lines[index] = line.replace("\0", "")
            if len(lines[index]) > MAX_LINE_LENGTH:
                raise TableError(f"line {index + 1} is over the limit of {MAX_LINE_LENGTH:,} characters")
    return lines


def read_first_lines(path: Path) -> list[str]:
    """Returns the first non-blank, non-comment lines of `path`, for format detection. An unreadable file has none."""
    if explain_unreadable_file(path):
        return []
    with path.open("rb") as file:
        content = file.read(_PREVIEW_BYTES)
    lines = _LINE_END.split(decode_text(content))
    if len(content) == _PREVIEW_BYTES:
        lines.pop()  # The last line may be truncated.
    non_blank_lines = islice(filter(str.strip, lines), _PREVIEW_LINES)
    return [line[:MAX_LINE_LENGTH] for line in non_blank_lines if not is_comment(line)]


def is_comment(line: str) -> bool:
    """Returns whether `line` is a # comment. A spreadsheet error such as #N/A or #DIV/0! starts a corrupt row."""
    return bool(re.match(r"\s*#(?!N/A|[A-Z/0]+[!?])", line))


def detect_separator(line: str) -> str:
    """Returns the most frequent of `SEPARATORS` outside quotes in `line`, or a space if there is none.

    The comma loses ties, since it may be a decimal mark or part of a column name.
    """
    unquoted = re.sub(r'"[^"]*"', "", line)
    return max(SEPARATORS[::-1], key=unquoted.count) if re.search(f"[{SEPARATORS}]", unquoted) else " "


def split_cells(line: str, separator: str) -> list[str]:
    """Splits `line` at `separator` by the CSV quoting rules, and strips `PADDING` from each cell."""
    [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip(PADDING) for cell in cells]


def normalize_column_name(column_name: str) -> str:
    """Keeps the lowercased ASCII letters and `%`, so that `Steering Angle` equals `steering_angle`."""
    return re.sub("[^a-z%]", "", column_name.lower())
