"""Marks: ranges of a log's lines that every command leaves out, stored beside the log without changing it.

A marks file has one JSON object a line, with the fields of `Mark`. A log is named as in `Recording.log_name`, or by a
directory or zip archive that has only that log.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import filelock
import msgspec
import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import format_truncated_list
from pipeline.data.sources import Source, open_source
from pipeline.data.tables import MAX_LINE_LENGTH, TableError, read_lines
from pipeline.tasks.steering.data.discovery import expand_source
from pipeline.tasks.steering.data.tubs import is_tub
from roadcraft.errors import UserError
from roadcraft.filesystem import write_file

MARKS_FILENAME = "marks.jsonl"
# JSON escapes a character with up to six.
_MAX_NOTE_LENGTH = MAX_LINE_LENGTH // 10
_LineNumber = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

_update_lock = threading.Lock()


class Mark(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """An inclusive range of log lines, which are record indices in a tub. Appending rows does not change them."""

    first_line: _LineNumber
    last_line: _LineNumber
    note: Annotated[str, msgspec.Meta(max_length=_MAX_NOTE_LENGTH)] = ""

    def __post_init__(self) -> None:
        if self.first_line > self.last_line:
            raise ValueError(f"first_line ({self.first_line}) is after last_line ({self.last_line})")

    def format_lines(self) -> str:
        """Returns FIRST-LAST, as --exclude takes it."""
        return f"{self.first_line}-{self.last_line}"

    def match_lines(self, line_numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns a mask of the `line_numbers` in this range."""
        return (line_numbers >= self.first_line) & (line_numbers <= self.last_line)


class MarksFile(NamedTuple):
    """The marks of one log.

    Attributes:
        path: Where they are stored.
        default_path: The file that applies until `path` exists. It differs only for a log in a zip archive, where it is
            the archive's own marks file.
    """

    path: Path
    default_path: Path

    @classmethod
    def from_log(cls, log: Path, source: Source) -> "MarksFile":
        """Returns the marks file of `log`, a table or a directory in `source`."""
        path = log / MARKS_FILENAME if log.is_dir() else log.with_name(f"{log.name}.{MARKS_FILENAME}")
        if source.display_root.is_dir():
            return cls(path, path)
        return cls(Path(f"{source.display_root}.marks", source.get_relative_path(path)), path)

    def read_marks(self) -> list[Mark]:
        """Returns the sorted marks. Raises UserError if the file is damaged."""
        path = self.path if self.path.exists() else self.default_path
        if not path.exists():
            return []
        hint = "It is unknown which rows to leave out: repair the file, or delete it"
        try:
            lines = read_lines(path)
        except TableError as error:
            raise UserError(f"cannot read {path}: {error}. {hint}") from None
        marks = set()
        for line_number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    marks.add(msgspec.json.decode(line, type=Mark))
            except (msgspec.DecodeError, RecursionError) as error:
                raise UserError(f"{path}, line {line_number} is not a valid mark ({error}). {hint}") from None
        return sorted(marks)

    def write_marks(self, marks: Sequence[Mark]) -> None:
        """Replaces the marks atomically. No file is left where none is needed."""
        if marks or (self.default_path != self.path and self.default_path.exists()):
            write_file(self.path, msgspec.json.Encoder().encode_lines(marks))
        else:
            self.path.unlink(missing_ok=True)

    @contextmanager
    def lock_updates(self) -> Iterator[None]:
        """Excludes other threads and processes, so that no update is lost."""
        lock = filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))
        with _update_lock:
            with suppress(OSError):  # Some network file systems have no locks, and writing reports any other cause.
                lock.acquire()
            try:
                yield
            finally:
                lock.release()


def find_marks_file(log_name: str | Path) -> MarksFile:
    """Returns the marks file of a log. Raises UserError unless `log_name` identifies exactly one."""
    path = Path(log_name).expanduser()
    if path.is_dir() and is_tub(path):  # This avoids searching its images.
        return MarksFile.from_log(path, Source(path, path))
    archive = next((parent for parent in path.parents if parent.is_file()), None)
    logs = {
        Path(source.get_display_name(log)): (log, source)
        for source, source_logs in expand_source(open_source(str(archive or log_name)))
        for log in source_logs
    }
    matches = [path] if path in logs else [name for name in logs if not archive or name.is_relative_to(path)]
    if not matches:
        raise UserError(f"{log_name} has no driving log or tub to mark")
    if len(matches) > 1:
        raise UserError(f"{log_name} has {len(matches)} logs; name one of {format_truncated_list(matches)}")
    return MarksFile.from_log(*logs[matches[0]])


def list_marks(log_name: str | Path) -> list[Mark]:
    """Returns the sorted marks of a log."""
    return find_marks_file(log_name).read_marks()


def add_mark(log_name: str | Path, first_line: int, last_line: int, note: str = "") -> list[Mark]:
    """Marks an inclusive range of lines, and returns all marks. They may overlap, so that each can be undone."""
    try:
        mark = msgspec.convert({"first_line": int(first_line), "last_line": int(last_line), "note": note}, Mark)
        note.encode()
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UserError(f"cannot mark lines {first_line}-{last_line}: {error}") from None
    marks_file = find_marks_file(log_name)
    with marks_file.lock_updates():
        marks = sorted([mark, *_omit_range(marks_file.read_marks(), first_line, last_line)])
        marks_file.write_marks(marks)
    return marks


def remove_mark(log_name: str | Path, first_line: int, last_line: int) -> list[Mark]:
    """Removes the mark of exactly this range, and returns the others. Raises UserError if there is none."""
    marks_file = find_marks_file(log_name)
    with marks_file.lock_updates():
        marks = marks_file.read_marks()
        remaining_marks = _omit_range(marks, first_line, last_line)
        if remaining_marks == marks:
            ranges = format_truncated_list(mark.format_lines() for mark in marks) or "none"
            raise UserError(f"{log_name} has no mark {first_line}-{last_line}; its marks: {ranges}")
        marks_file.write_marks(remaining_marks)
    return remaining_marks


def _omit_range(marks: Sequence[Mark], first_line: int, last_line: int) -> list[Mark]:
    return [mark for mark in marks if (mark.first_line, mark.last_line) != (first_line, last_line)]
