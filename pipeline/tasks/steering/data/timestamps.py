"""Parses frame timestamps, and interpolates the missing ones."""

import math
import re
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

# Maps the length of each time unit, in seconds, to its name.
TIME_UNIT_NAMES = {1.0: "seconds", 1e-3: "milliseconds", 1e-6: "microseconds", 1e-9: "nanoseconds"}
_FILENAME_TIMESTAMP = re.compile(r"(\d{4})_(\d\d)_(\d\d)_(\d\d)_(\d\d)_(\d\d)_(\d{3})\.\w+$")
_FILENAME_SEARCH_LENGTH = 32
# SullyChen's logs put a colon before the milliseconds.
_CELL_TIMESTAMP = re.compile(
    r"(?:(\d{4})\D(\d\d)\D(\d\d)\D)?(\d\d?)\D(\d\d)\D(\d\d)(?:[.,](\d+)|[:_](\d{1,3}))?(?:Z|[-+].*)?"
)
# No camera is faster, so a smaller interval implies a larger unit.
_MIN_FRAME_INTERVAL_SECONDS = 0.002


def parse_filename_timestamp(image_path: str) -> float | None:
    """Returns the Unix time in the simulator-style file name of `image_path`, read as UTC, or None if it has none."""
    match = _FILENAME_TIMESTAMP.search(image_path[-_FILENAME_SEARCH_LENGTH:])
    if not match:
        return None
    *fields, milliseconds = map(int, match.groups())
    seconds = _compute_unix_time(*fields)
    return None if math.isnan(seconds) else seconds + milliseconds / 1000


def parse_cell_timestamp(text: str) -> float:
    """Returns the seconds of the time of day in `text`, with or without a date, or NaN for any other text."""
    match = _CELL_TIMESTAMP.fullmatch(text)
    if not match:
        return math.nan
    *fields, decimals, milliseconds = match.groups()
    fraction = float(f"0.{decimals}") if decimals else int(milliseconds or 0) / 1000
    return _compute_unix_time(*(int(field or 1) for field in fields)) + fraction


def infer_time_unit(timestamps: NDArray[np.float64]) -> float:
    """Returns the unit of `timestamps` in seconds: the smallest that makes their median interval plausible."""
    intervals = np.diff(np.unique(timestamps[~np.isnan(timestamps)]))
    median_interval = np.median(intervals) if len(intervals) else 0
    return min((unit for unit in TIME_UNIT_NAMES if median_interval * unit >= _MIN_FRAME_INTERVAL_SECONDS), default=1.0)


def measure_frame_interval(seconds: NDArray[np.float64], frame_indices: NDArray[np.int64]) -> float | None:
    """Returns the median positive interval per frame between the non-NaN `seconds`, or None if there is none."""
    is_known = ~np.isnan(seconds)
    intervals = np.diff(seconds[is_known]) / np.maximum(np.diff(frame_indices[is_known]), 1)
    return float(np.median(intervals[intervals > 0])) if (intervals > 0).any() else None


def interpolate_timestamps(
    seconds: NDArray[np.float64], frame_indices: NDArray[np.int64], default_interval: float
) -> NDArray[np.float64]:
    """Returns `seconds` with each NaN replaced by a time derived from the neighboring rows.

    Args:
        seconds: The timestamp of each row, or NaN.
        frame_indices: The frame index of each row, in ascending order.
        default_interval: The seconds per frame to assume if `seconds` does not give an interval.
    """
    known_rows = np.flatnonzero(~np.isnan(seconds))
    if not len(known_rows):
        return (frame_indices - frame_indices[0]) * default_interval
    interval = measure_frame_interval(seconds, frame_indices) or default_interval
    previous_rows = known_rows[np.maximum(np.searchsorted(known_rows, np.arange(len(seconds)), side="right") - 1, 0)]
    extrapolated = seconds[previous_rows] + (frame_indices - frame_indices[previous_rows]) * interval
    interpolated = np.interp(frame_indices, frame_indices[known_rows], seconds[known_rows])
    # Interpolate up to the next known time, unless that follows a pause or a clock that was set back.
    estimated = np.where(interpolated > seconds[previous_rows], np.minimum(interpolated, extrapolated), extrapolated)
    return np.where(np.isnan(seconds), estimated, seconds)


def _compute_unix_time(*fields: int) -> float:
    year, month, day, hour, minute, second = fields
    try:
        return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
    except ValueError:
        return math.nan
