"""Reads the items of --data, each a directory, a table or a zip archive, into one `Recording`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.diagnostics import Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.data.sources import (
    TABLE_SUFFIXES,
    UNSUPPORTED_FORMATS,
    Source,
    explain_unreadable_file,
    open_source,
    report_unused_files,
)
from pipeline.data.tables import TableError
from pipeline.tasks.steering.data.discovery import expand_source, find_source_logs, find_video, group_image_names
from pipeline.tasks.steering.data.file_names import read_file_names
from pipeline.tasks.steering.data.marks import Mark, MarksFile
from pipeline.tasks.steering.data.recording import AppliedMark, Recording
from pipeline.tasks.steering.data.recording_builder import RecordingBuilder, inspect_frames
from pipeline.tasks.steering.data.steering_scale import SteeringScale
from pipeline.tasks.steering.data.table import FORMAT_HINT, read_log
from pipeline.tasks.steering.data.tubs import is_tub, read_tub
from pipeline.tasks.steering.data.video_frames import attach_video_frames
from roadcraft.errors import UserError
from roadcraft.recording_writer import LOG_FILENAME
from roadcraft.video import VIDEO_SUFFIXES

_ARCHIVE_SUFFIXES = (".zip", ".rar", ".7z", ".tar", ".gz")
_MAX_LISTED_CAUSES = 3
_VIDEO_HINT = "put the video beside its table, under the same name"


def read_recordings(
    data_paths: Sequence[str],
    full_scale: float = 1,
    steering_center: float | None = None,
    keeps_marked_rows: bool = False,
    reads_side_cameras: bool = True,
) -> Recording:
    """Reads every log and tub in `data_paths` and concatenates their rows.

    Args:
        data_paths: The items of --data. A log that several items contain is read once.
        full_scale: The logged steering value of full lock to the right.
        steering_center: The logged steering value for straight ahead. By default it is inferred for each log.
        keeps_marked_rows: Whether to ignore the logs' marks, as an editor of marks must.
        reads_side_cameras: If false, the side cameras' frames are neither validated nor returned.

    Raises:
        UserError: If an item contains no log, a log cannot be parsed, or no log has a valid row.
    """
    if not data_paths:
        raise UserError("--data is empty; pass a recording's directory, CSV file or zip archive")
    builder = RecordingBuilder(reads_side_cameras)
    sources = []
    sources_by_log: dict[Path, Source] = {}
    for source in map(open_source, data_paths):
        expanded_sources = expand_source(source)
        if not any(logs for _, logs in expanded_sources):
            raise UserError(_explain_missing_log(source))
        if len(expanded_sources) > 1:
            builder.used_paths.update(map(str, source.find_files(".zip")))
        for expanded_source, logs in expanded_sources:
            sources.append(expanded_source)
            for log in logs:
                sources_by_log.setdefault(log, expanded_source)

    scale = SteeringScale(full_scale, steering_center)
    recordings = []
    for log, source in sources_by_log.items():
        marks = [] if keeps_marked_rows else MarksFile.from_log(log, source).read_marks()
        recordings.append(_apply_marks(_read_recording(log, source, builder, scale), marks))
    applied_marks = tuple(mark for recording in recordings for mark in recording.applied_marks)
    diagnostics = [diagnostic for recording in recordings for diagnostic in recording.diagnostics]
    recordings = [recording for recording in recordings if len(recording)]
    if not recordings:
        raise UserError(f"--data has no usable rows. {' '.join(map(str, diagnostics))}")
    # An old log that has lost all of its frames must not prevent training on the others.
    if valid_recordings := [recording for recording in recordings if not recording.invalid_images.is_all_invalid]:
        diagnostics += [
            _report_skipped_log(recording) for recording in recordings if recording.invalid_images.is_all_invalid
        ]
        recordings = valid_recordings
    diagnostics += report_unused_files(sources, builder.used_paths, "No row of a log names them.")
    return dataclasses.replace(_concatenate_recordings(recordings, diagnostics), applied_marks=applied_marks)


def find_logs(path: Path) -> list[Path]:
    """Returns the log files and log directories under `path`, or `path` itself if it is a file."""
    return [path] if path.is_file() else find_source_logs(open_source(str(path)))


def check_frames(paths: Sequence[str | None]) -> list[str | None]:
    """Returns the error message of each frame in `paths`, or None if it is valid. A path of None is missing."""
    _, checks = inspect_frames(paths)
    return [check.error for check in checks]


def _read_recording(path: Path, source: Source, builder: RecordingBuilder, scale: SteeringScale) -> Recording:
    log_name = source.get_display_name(path)
    directory = path if path.is_dir() else path.parent
    video = None if path.is_dir() else find_video(path, source)
    try:
        if not path.is_dir():
            log = read_log(path, log_name, scale, has_video=bool(video))
        elif is_tub(path):
            log = read_tub(path, log_name, scale)
        else:
            log = read_file_names(path, group_image_names(source)[str(path)], log_name, scale)
        if video and log.rows:
            log, directory = attach_video_frames(log, log_name, video)
            source = Source(directory, Path(source.get_display_name(video)))
    except TableError as error:
        separator = "," if str(error).startswith("line") else ":"
        raise UserError(f"{log_name}{separator} {error}") from None
    if not log.rows:
        log.diagnostics.append(Diagnostic(f"{log_name} has no rows that can be used.", "It is left out."))

    builder.used_paths.update(map(str, [path, *log.auxiliary_files]))
    recording = builder.build_recording(log, log_name, source, directory)
    if not recording.invalid_images.is_within_limit:
        archive_names = [file.name for file in directory.glob("*.*") if file.suffix.lower() in _ARCHIVE_SUFFIXES]
        video_names = [file.name for file in directory.glob("*.*") if file.suffix.lower() in VIDEO_SUFFIXES]
        if archive_names:
            hint = f"They may still be in {format_truncated_list(archive_names)}: unpack it beside the log"
            recording.invalid_images.hint = hint
        elif len(video_names) > 1:
            recording.invalid_images.hint = f"If they are in one of {format_truncated_list(video_names)}, {_VIDEO_HINT}"
    return recording


def _apply_marks(recording: Recording, marks: Sequence[Mark]) -> Recording:
    """Returns the unmarked rows of `recording`, which has one log."""
    if not marks:
        return recording
    [log_name] = recording.rigs
    is_marked = np.zeros(len(recording), bool)
    applied_marks = []
    for mark in marks:
        is_in_range = mark.match_lines(recording.line_number)
        applied_marks.append(AppliedMark(log_name, mark.format_lines(), int(is_in_range.sum()), mark.note))
        is_marked |= is_in_range
    ranges = format_truncated_list(mark.lines for mark in applied_marks)
    message = f"Left out of {log_name}: {pluralize(is_marked.sum(), 'marked row')} ({ranges})."
    recording.diagnostics.append(Diagnostic(message, "`python -m pipeline.mark` lists and removes marks."))
    return dataclasses.replace(recording.select(~is_marked), applied_marks=tuple(applied_marks))


def _report_skipped_log(recording: Recording) -> Diagnostic:
    message = f"Left out: {recording.log_name[0]}, since {recording.invalid_images.format_summary()}."
    return Diagnostic(message, "The other logs are read.", tuple(recording.invalid_images.causes))


def _concatenate_recordings(recordings: Sequence[Recording], diagnostics: list[Diagnostic]) -> Recording:
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(recording, name) for recording in recordings]) for name in recordings[0].columns
    }
    rigs = {log: rig for recording in recordings for log, rig in recording.rigs.items()}
    return Recording(**columns, invalid_images=_merge_invalid_images(recordings), diagnostics=diagnostics, rigs=rigs)


def _merge_invalid_images(recordings: Sequence[Recording]) -> InvalidImages:
    merged = InvalidImages()
    for recording in recordings:
        merged.image_count += recording.invalid_images.image_count
        merged.hint = merged.hint or recording.invalid_images.hint
        for name, cause in recording.invalid_images.causes.items():
            # Two logs may each lack an image of the same name, such as 0.jpg.
            unique_name = f"{name} in {recording.log_name[0]}" if name in merged.causes else name
            merged.causes[unique_name] = cause
    return merged


def _explain_missing_log(source: Source) -> str:
    if source.single_file:
        return f"{source.get_display_name(source.single_file)} is not a driving log; {FORMAT_HINT}"
    causes = [
        f"{source.get_display_name(path)} is {explain_unreadable_file(path)}"
        for path in source.find_files(*UNSUPPORTED_FORMATS)
    ]
    if tables := [source.get_relative_path(path) for path in source.find_files(*TABLE_SUFFIXES)]:
        causes.append(
            f"None of its tables ({format_truncated_list(tables)}) has both images and steering: {FORMAT_HINT}"
        )
    if tables and source.find_files(*VIDEO_SUFFIXES):
        causes.append(f"If the frames are in a video, {_VIDEO_HINT}")
    summary = f"there is no {LOG_FILENAME}, other log or Donkeycar tub in {source.display_root}"
    return ". ".join([summary, *causes[-_MAX_LISTED_CAUSES:]])
