"""Pairs the rows of a table with the frames of its video, which are extracted to a temporary directory."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data import sources, tables
from pipeline.data.diagnostics import Diagnostic
from pipeline.data.tables import TableError
from pipeline.tasks.steering.data.log import DrivingLog, LogRow
from roadcraft.filesystem import create_temp_directory
from roadcraft.images import PictureError
from roadcraft.video import VideoReader

# A table and a video that differ by more than this in duration may not have started together.
_DURATION_TOLERANCE_SECONDS = 0.25


class _ExtractedVideo(NamedTuple):
    directory: Path
    seconds: list[float]  # Of each frame.
    read_error: str | None


def attach_video_frames(log: DrivingLog, log_name: str, video: Path) -> tuple[DrivingLog, Path]:
    """Returns `log` with a frame of `video` in each row, and the directory of those frames.

    The center image of each row in `log` must be a frame number, or empty if the table has no such column.

    Raises:
        TableError: If `video` is unreadable or too large, or it is unknown which frame belongs to which row.
    """
    status = video.stat()
    directory, frame_seconds, read_error = _extract_frames(video, (status.st_mtime_ns, status.st_size))
    rows = log.rows
    frame_count = len(frame_seconds)
    if all(row.images[0].isdecimal() for row in rows):
        numbers = [int(row.images[0]) for row in rows]
        if len(set(numbers)) < len(numbers) / 2:
            raise TableError(f"its frame numbers repeat, so they do not identify the frames of {video.name}")
        first_number = min(numbers)
        if max(numbers) - first_number + 1 != frame_count:
            first_number = int(first_number == 1 or (first_number > 0 and max(numbers) == frame_count))
        pairs = [(row, number - first_number) for row, number in zip(rows, numbers, strict=True)]
        method = f"by their frame numbers, of which {first_number} is the first frame"
    elif len(rows) == frame_count:
        pairs = list(zip(rows, range(frame_count), strict=True))
        method = "in order"
    else:
        pairs = _pair_by_time(rows, frame_seconds, video.name)
        method = "by their times, from a common start"

    has_times = not all(math.isnan(row.seconds) for row in rows)
    rows = [
        row._replace(
            images=(_format_frame_name(index), "", ""),
            seconds=row.seconds if has_times or index >= frame_count else frame_seconds[index],
        )
        for row, index in pairs
    ]
    message = f"In {log_name}: {len(rows):,} rows were paired with the {frame_count:,} frames of {video.name} {method}."
    diagnostics = [*log.diagnostics, Diagnostic(message, "`python -m pipeline.video` shows the result.")]
    if read_error:
        diagnostics.append(Diagnostic(f"The video of {log_name} is {read_error}.", "Copy it again from its source."))
    return dataclasses.replace(log, rows=rows, diagnostics=diagnostics), directory


def _pair_by_time(rows: list[LogRow], frame_seconds: list[float], video_name: str) -> list[tuple[LogRow, int]]:
    """Returns the nearest row of each frame, or the nearest frame of each row if the rows are fewer."""
    rows = sorted((row for row in rows if not math.isnan(row.seconds)), key=lambda row: row.seconds)
    row_times = np.array([row.seconds - rows[0].seconds for row in rows])
    frame_times = np.array(frame_seconds) - frame_seconds[0]
    if not rows or abs(row_times[-1] - frame_times[-1]) > _DURATION_TOLERANCE_SECONDS:
        raise TableError(
            f"neither its row count nor its duration is that of {video_name} ({len(frame_times):,} frames, "
            f"{frame_times[-1]:.1f} s), so it is unknown which frame belongs to which row; add a column named frame"
        )
    nearest_rows = np.interp(frame_times, row_times, np.arange(len(rows))).round().astype(int)
    distances = np.abs(row_times[nearest_rows] - frame_times)
    # Of the frames that share a row, the nearest is assigned last.
    frames_by_row = {nearest_rows[index]: int(index) for index in np.argsort(-distances, kind="stable")}
    return [(rows[row_index], frame_index) for row_index, frame_index in sorted(frames_by_row.items())]


def _format_frame_name(index: int) -> str:
    return f"frame_{index:06}.jpg"


@functools.cache
def _extract_frames(video: Path, cache_key: tuple[int, int]) -> _ExtractedVideo:
    directory = create_temp_directory()
    seconds: list[float] = []
    total_bytes = 0
    try:
        reader = VideoReader(video)
        for index, frame in enumerate(reader.read_frames()):
            total_bytes += (directory / _format_frame_name(index)).write_bytes(frame.encode_jpeg())
            seconds.append(frame.seconds)
            if index >= tables.MAX_LINES or total_bytes > sources.MAX_ARCHIVE_BYTES:
                raise TableError(
                    f"{video.name} is over the limit of {tables.MAX_LINES:,} frames and "
                    f"{sources.MAX_ARCHIVE_BYTES // 10**9} GB as images; split it, or reduce its resolution"
                )
    except PictureError as error:
        raise TableError(f"{video.name}: {error}") from None
    except OSError as error:
        raise TableError(f"cannot extract the frames of {video.name} to {directory}: {error.strerror}") from None
    return _ExtractedVideo(directory, seconds, reader.read_error)
