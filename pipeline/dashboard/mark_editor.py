"""Leaves rows of an open recording out, restores them, and undoes either."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from pipeline.dashboard.timeline import LineRange, Timeline
from pipeline.dashboard.workspace import Workspace
from pipeline.tasks.steering.data.marks import Mark, MarksFile
from roadcraft.errors import UserError


class _Change(NamedTuple):
    marks_file: MarksFile
    added_marks: set[Mark]
    removed_marks: set[Mark]

    def revert_marks(self, marks: set[Mark]) -> set[Mark]:
        return (marks - self.added_marks) | self.removed_marks


class MarkEditor:
    """Edits one recording's marks. An undo keeps the marks that another program has added since."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._history: list[list[_Change]] = []

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    def set_excluded(self, timeline: Timeline, first_row: int, last_row: int, is_excluded: bool) -> None:
        """Marks an inclusive range of rows, or removes that range from every mark that overlaps it."""
        edit = _add_range if is_excluded else _subtract_range
        changes = []
        try:
            for line_range in timeline.find_line_ranges(first_row, last_row):
                change = self._update_marks(timeline.marks_files[line_range.log_name], partial(edit, line_range))
                if change.added_marks or change.removed_marks:
                    changes.append(change)
        finally:
            if changes:
                self._history.append(changes)

    def undo_edit(self) -> None:
        """Reverts the latest `set_excluded` that has not been undone, or raises UserError if there is none."""
        if not self._history:
            raise UserError("there is no change of this recording's marks to undo")
        for change in reversed(self._history[-1]):
            self._update_marks(change.marks_file, change.revert_marks)
        self._history.pop()

    def _update_marks(self, marks_file: MarksFile, edit: Callable[[set[Mark]], set[Mark]]) -> _Change:
        self._workspace.validate_path(marks_file.path)
        with marks_file.lock_updates():
            previous_marks = set(marks_file.read_marks())
            marks = edit(previous_marks)
            marks_file.write_marks(sorted(marks))
        return _Change(marks_file, marks - previous_marks, previous_marks - marks)


def _add_range(line_range: LineRange, marks: set[Mark]) -> set[Mark]:
    return marks | {Mark(line_range.first_line, line_range.last_line)}


def _subtract_range(line_range: LineRange, marks: set[Mark]) -> set[Mark]:
    remaining_marks = set()
    for mark in marks:
        if mark.first_line < line_range.first_line:
            remaining_marks.add(replace(mark, last_line=min(mark.last_line, line_range.first_line - 1)))
        if mark.last_line > line_range.last_line:
            remaining_marks.add(replace(mark, first_line=max(mark.first_line, line_range.last_line + 1)))
    return remaining_marks
