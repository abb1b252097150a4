"""Lists the workspace's recordings and datasets, without reading their rows."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pipeline.dashboard.workspace import NotFoundError, Workspace, compute_id
from pipeline.data.sources import TABLE_SUFFIXES, open_source
from pipeline.tasks.steering.data.discovery import find_source_logs
from roadcraft.errors import UserError

_MAX_CACHED_SCANS = 4096


class DataEntry(NamedTuple):
    """One recording, or other data, such as a dataset of signs.

    Attributes:
        path: The entry as an item of --data.
        format: "log", "tub" (any log that is a directory), "zip", or None if it holds no recording.
        modified: The time of its latest change, in seconds since the epoch.
        error: Why it cannot be used.
    """

    path: Path
    format: str | None
    modified: float
    error: str | None = None

    @property
    def id(self) -> str:
        return compute_id(self.path)


def list_data(workspace: Workspace) -> list[DataEntry]:
    """Returns an entry for each log in --record_dir and --data, and for each item without one, newest first."""
    paths = dict.fromkeys([*list_children(workspace.record_directory), *workspace.data_paths])
    entries = {entry.path: entry for path in paths for entry in _list_entries(workspace, path)}
    return sorted(entries.values(), key=lambda entry: entry.modified, reverse=True)


def find_data(workspace: Workspace, data_ids: list[str]) -> list[DataEntry]:
    """Returns the entry of each of `data_ids`.

    Raises:
        UserError: If one does not exist or cannot be used.
    """
    entries = {entry.id: entry for entry in list_data(workspace)}
    for data_id in data_ids:
        if data_id not in entries:
            raise NotFoundError(f"no recording has the ID {data_id!r}; it may have been moved or deleted")
        if error := entries[data_id].error:
            raise UserError(error)
    return [entries[data_id] for data_id in data_ids]


def list_children(directory: Path) -> list[Path]:
    """Returns the paths in `directory` that are not hidden, in sorted order. A missing directory has none."""
    return sorted(path for path in directory.glob("*") if not path.name.startswith("."))


def _list_entries(workspace: Workspace, path: Path) -> Iterator[DataEntry]:
    try:
        workspace.validate_path(path)
        modified = _get_modified_time(path)
        if path.is_file() and path.suffix.lower() == ".zip":
            yield DataEntry(path, "zip", modified)
        elif path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES:
            logs = _find_logs(path, (modified, path.stat().st_mtime))
            yield from (_make_log_entry(workspace, log, logs) for log in logs)
            if not logs and path.is_dir():
                yield DataEntry(path, None, modified)
    except (UserError, OSError) as error:
        yield DataEntry(path, "log", 0, str(error))


def _make_log_entry(workspace: Workspace, log: Path, all_logs: list[Path]) -> DataEntry:
    """The entry is a table's directory, as a user would give it, unless that holds other logs too."""
    is_only_log = sum(other_log.is_relative_to(log.parent) for other_log in all_logs) == 1
    is_listed_file = log in workspace.data_paths or log.parent == workspace.record_directory
    path = log.parent if log.is_file() and is_only_log and not is_listed_file else log
    try:
        for linkable_path in (log, *_list_subdirectories(path)):
            workspace.validate_path(linkable_path)
    except (UserError, OSError) as error:
        return DataEntry(path, "log", 0, str(error))
    return DataEntry(path, "tub" if log.is_dir() else "log", _get_modified_time(path))


def _list_subdirectories(path: Path) -> list[Path]:
    if not path.is_dir():
        return []
    with os.scandir(path) as entries:
        return [Path(entry) for entry in entries if entry.is_dir()]


@lru_cache(_MAX_CACHED_SCANS)
def _find_logs(path: Path, cache_key: object) -> list[Path]:
    """Walks every file under `path`, so the result is cached until `cache_key` changes."""
    source = open_source(str(path))
    return [Path(source.get_display_name(log)) for log in find_source_logs(source)]


def _get_modified_time(path: Path) -> float:
    """Returns the latest modification time of the directories and tables directly in `path`, or else its own.

    A directory's own time changes with its marks, which need no new reading of the recording.
    """
    times = []
    if path.is_dir():
        with os.scandir(path) as entries:
            for entry in entries:
                with suppress(OSError):  # It is a broken link, or was just deleted.
                    if entry.is_dir() or entry.name.lower().endswith(TABLE_SUFFIXES):
                        times.append(entry.stat().st_mtime)
    return max(times, default=path.stat().st_mtime)
