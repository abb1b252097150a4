"""Builds a `Recording` from a parsed log: resolves and validates images, removes duplicates and fills timestamps."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import MAX_INVALID_FRACTION, Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.data.duplicates import compute_digest
from pipeline.data.paths import resolve_image_paths
from pipeline.data.sources import Source
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.log import DrivingLog, LogRow, get_file_name
from pipeline.tasks.steering.data.recording import CENTER, MAX_FRAME_INTERVAL_SECONDS, Recording
from pipeline.tasks.steering.data.takeovers import RowRole, assign_roles
from pipeline.tasks.steering.data.timestamps import (
    interpolate_timestamps,
    measure_frame_interval,
    parse_filename_timestamp,
)
from roadcraft.concurrency import map_parallel
from roadcraft.images import PictureError, read_image_bytes, verify_image
from roadcraft.preload import call_with_preload
from roadcraft.progress import open_frame_counter
from roadcraft.recording_writer import CAMERAS, DriverType, has_model_marker

_SIMULATOR_SIZE = (Rig.width, Rig.height)
_MIN_LONG_FRAME_COUNT = 12_000  # Validating this many takes longer than calibration.
_MIN_FRAME_SIDE = 16
_MAX_FRAME_SIDE = 8192
_ASPECT_TOLERANCE_PIXELS = 2
# A side camera's row is merged into the center row whose timestamp is within this tolerance.
_CAMERA_SYNC_TOLERANCE_SECONDS = 0.05
# In releases 0.1.0 and 0.2.0, the expert's timestamps are exact tenths of a second within this period.
_LEGACY_EXPERT_START_SECONDS = datetime(2020, 1, 1, tzinfo=UTC).timestamp()
_LEGACY_EXPERT_PERIOD_SECONDS = 2 * 86_400


class FrameCheck(NamedTuple):
    """The result of validating one camera frame."""

    error: str | None = None  # Why the frame cannot be used.
    size: tuple[int, int] | None = None  # Width and height of a valid frame.
    digest: bytes | None = None  # Content hash of a valid frame.


def inspect_frames(paths: Sequence[str | None]) -> tuple[tuple[int, int], list[FrameCheck]]:
    """Validates camera frames in parallel. A frame whose aspect ratio differs from the most common size's is invalid.

    Args:
        paths: The path of each frame; None for a frame that is missing, and "" for one that was not recorded.

    Returns:
        The most common width and height, and the result for each of `paths`.
    """
    with open_frame_counter("Reading", sum(map(bool, paths))) as frame_counter:

        def inspect_and_count(path: str | None) -> FrameCheck:
            frame_counter.update(bool(path))
            return _inspect_frame(path)

        checks = map_parallel(inspect_and_count, paths)
    size_counts = Counter(check.size for check in checks if check.size)
    common_size = max(size_counts, key=size_counts.__getitem__, default=_SIMULATOR_SIZE)
    width, height = common_size
    mismatches: dict[tuple[int, int] | None, FrameCheck] = {
        size: FrameCheck(f"{size[0]}x{size[1]}, not the aspect ratio of the other frames' {width}x{height}")
        for size in size_counts
        if not _has_aspect_ratio(size, common_size)
    }
    return common_size, [mismatches.get(check.size, check) for check in checks]


def _has_aspect_ratio(size: tuple[int, int], reference_size: tuple[int, int]) -> bool:
    return abs(size[0] - size[1] * reference_size[0] / reference_size[1]) <= _ASPECT_TOLERANCE_PIXELS


def _inspect_frame(path: str | None) -> FrameCheck:
    if path is None:
        return FrameCheck("missing")
    if not path:
        return FrameCheck()
    try:
        content = read_image_bytes(path)
        width, height = verify_image(content)
    except PictureError as error:
        return FrameCheck(str(error))
    if min(width, height) < _MIN_FRAME_SIDE or max(width, height) > _MAX_FRAME_SIDE:
        return FrameCheck(f"{width}x{height}; a frame's sides must be {_MIN_FRAME_SIDE} to {_MAX_FRAME_SIDE} pixels")
    return FrameCheck(size=(width, height), digest=compute_digest(content))


class RecordingBuilder:
    """Builds one `Recording` per log, and tracks frames across logs so that duplicates cannot leak into validation.

    Attributes:
        used_paths: The full path of every file that a log has accounted for.
    """

    def __init__(self, reads_side_cameras: bool = True) -> None:
        self._reads_side_cameras = reads_side_cameras
        self.used_paths: set[str] = set()
        # The first log that contained each (digest, timestamp).
        self._logs_by_timestep: dict[tuple[bytes, float], str] = {}
        # The first log that contained each digest, and the file names under which that digest has occurred.
        self._occurrences: dict[bytes, tuple[str, set[str]]] = {}

    def build_recording(self, log: DrivingLog, log_name: str, source: Source, directory: Path) -> Recording:
        """Returns the recording of `log`, whose images are searched for under `directory` in `source`."""
        resolved_paths, diagnostics = self._resolve_images(log, log_name, source, directory)
        rows = _merge_camera_rows(log.rows)
        listed_images = np.array([row.images for row in rows], object).reshape(-1, len(CAMERAS))
        if not self._reads_side_cameras:
            listed_images[:, np.arange(len(CAMERAS)) != CENTER] = ""
        paths = [resolved_paths.get(image) if image else "" for image in listed_images.flat]
        size, checks = call_with_preload(inspect_frames, paths, is_long=sum(map(bool, paths)) >= _MIN_LONG_FRAME_COUNT)
        # Rescaled simulator frames still have the simulator's rig.
        is_simulator = log.is_simulator_format and _has_aspect_ratio(size, _SIMULATOR_SIZE)
        width, height = _SIMULATOR_SIZE if is_simulator else size
        usable_paths = ["" if check.error else path for path, check in zip(paths, checks, strict=True)]
        invalid_images, side_camera_diagnostics = _collect_invalid_images(log_name, listed_images, paths, checks)

        values = np.array([(row.steering, row.throttle, row.brake, row.speed, row.seconds) for row in rows])
        steering, throttle, brake, speed, seconds = values.reshape(-1, 5).T
        recording = Recording(
            log_name=np.full(len(rows), log_name, object),
            line_number=np.array([row.line_number for row in rows], np.int64),
            images=np.array(usable_paths, object).reshape(listed_images.shape),
            seconds=seconds,
            steering=steering,
            throttle=throttle - brake,
            speed=speed,
            driver=np.array([_get_driver(row, log.drivers) for row in rows], object),
            role=np.full(len(rows), RowRole.ORDINARY, np.int64),  # The roles depend on the rows' final order.
            has_timestamp=np.ones(len(rows), bool),  # `_fill_timestamps` clears it if it assumes a frame rate.
            invalid_images=invalid_images,
            diagnostics=diagnostics + side_camera_diagnostics,
            rigs={log_name: Rig(width=width, height=height)},
        )
        center_digests = [check.digest for check in checks[CENTER :: len(CAMERAS)]]
        recording = self._remove_duplicates(recording, log_name, source, center_digests)
        recording = _fill_timestamps(recording, log, log_name)
        failure_lines = [row.line_number for row in rows if get_file_name(row.images[CENTER]) in log.failure_images]
        is_failure = np.isin(recording.line_number, failure_lines)
        roles = assign_roles(
            recording.seconds, recording.driver, is_failure, log.drivers.values(), MAX_FRAME_INTERVAL_SECONDS
        )
        return dataclasses.replace(recording, role=roles)

    def _resolve_images(
        self, log: DrivingLog, log_name: str, source: Source, directory: Path
    ) -> tuple[dict[str, str], list[Diagnostic]]:
        """Returns the local path of each listed image that exists, and the diagnostics of parsing and resolution."""
        listed_paths = [image for row in log.rows for image in row.images]
        listed_paths += [image for diagnostic in log.diagnostics for image in diagnostic.files]
        resolved_paths, resolution_diagnostics = resolve_image_paths(
            listed_paths, source.get_images_under(directory), log_name, is_unique=parse_filename_timestamp
        )
        self.used_paths.update(resolved_paths.values())
        diagnostics = []
        for diagnostic in log.diagnostics:
            paths = [resolved_paths[image] for image in diagnostic.files if image in resolved_paths]
            diagnostics.append(diagnostic._replace(files=tuple(map(source.get_display_name, paths))))
        return resolved_paths, diagnostics + resolution_diagnostics

    def _remove_duplicates(
        self, recording: Recording, log_name: str, source: Source, digests: list[bytes | None]
    ) -> Recording:
        """Drops each row that repeats an earlier center frame and timestamp.

        A row that repeats only the frame is kept, with its images cleared.
        """
        # Both map a row index to the log that has the original.
        duplicate_rows: dict[int, str] = {}
        duplicate_frames: dict[int, str] = {}
        for row, (digest, timestamp) in enumerate(zip(digests, recording.seconds.tolist(), strict=True)):
            if digest is None:
                continue
            if (digest, timestamp) in self._logs_by_timestep:
                duplicate_rows[row] = self._logs_by_timestep[digest, timestamp]
                continue
            if not math.isnan(timestamp):
                self._logs_by_timestep[digest, timestamp] = log_name
            original_log, file_names = self._occurrences.setdefault(digest, (log_name, set()))
            file_name = recording.images[row, CENTER].rpartition(os.sep)[2]
            # A stationary car records identical frames under new names in one log. Those are not duplicates.
            if file_name in file_names or original_log != log_name:
                duplicate_frames[row] = original_log
            file_names.add(file_name)

        for original_logs, outcome in (
            (duplicate_rows, "They count once."),
            (duplicate_frames, "They are counted, but not used."),
        ):
            if not original_logs:
                continue
            rows = list(original_logs)
            log_names = format_truncated_list(dict.fromkeys(original_logs.values()))
            message = f"Repeated frames: {pluralize(len(rows), 'row')} of {log_name} already occurred in {log_names}."
            files = tuple(source.get_display_name(path) for path in recording.images[rows].ravel().tolist() if path)
            recording.diagnostics.append(Diagnostic(message, f"{outcome} A copy would leak into validation.", files))
            recording.images[rows] = ""
        return recording.select(~np.isin(np.arange(len(recording)), list(duplicate_rows)))


def _collect_invalid_images(
    log_name: str, listed_images: NDArray[np.object_], paths: list[str | None], checks: list[FrameCheck]
) -> tuple[InvalidImages, list[Diagnostic]]:
    """Returns the invalid images among `listed_images` [rows, 3], whose flattened order `paths` and `checks` share.

    If many side images are missing from rows with a valid center image, the side cameras were not saved. Those
    images then get a diagnostic, and do not count as invalid.
    """
    errors = np.array([check.error for check in checks], object).reshape(listed_images.shape)
    is_invalid = errors.astype(bool)
    is_listed = listed_images != ""
    is_missing = np.array([path is None for path in paths], bool).reshape(listed_images.shape)
    is_missing_side = is_missing & ~is_invalid[:, [CENTER]]
    diagnostics = []
    if is_missing_side.sum() > MAX_INVALID_FRACTION * is_listed.sum():
        examples = format_truncated_list(listed_images[is_missing_side], max_count=2)
        message = f"{log_name} names {pluralize(is_missing_side.sum(), 'side camera image')} that are missing"
        advice = "Those rows are trained on with the cameras that they have."
        diagnostics.append(Diagnostic(f"{message} ({examples}).", advice))
        is_listed &= ~is_missing_side
        is_invalid &= ~is_missing_side
    causes = dict(zip(listed_images[is_invalid], errors[is_invalid], strict=True))
    return InvalidImages(len(set(listed_images[is_listed])), causes), diagnostics


def _get_driver(row: LogRow, stored_drivers: Mapping[str, DriverType]) -> DriverType:
    return stored_drivers.get(get_file_name(row.images[CENTER])) or _migrate_legacy_driver(row)


def _migrate_legacy_driver(row: LogRow) -> DriverType:
    """Infers the driver of a row that drivers.jsonl does not cover, by the conventions of releases 0.1.0 and 0.2.0.

    Those releases stored no driver. The expert is identified by its timestamps, and a model by the marker in its
    image names. Any other row was steered by a human.
    """
    elapsed = row.seconds - _LEGACY_EXPERT_START_SECONDS
    if 0 <= elapsed < _LEGACY_EXPERT_PERIOD_SECONDS and abs(elapsed * 10 - round(elapsed * 10)) < 1e-3:
        return DriverType.EXPERT
    return DriverType.MODEL if has_model_marker(row.images[CENTER]) else DriverType.HUMAN


def _merge_camera_rows(rows: list[LogRow]) -> list[LogRow]:
    """Merges each side-camera row into the simultaneous center row, for logs that have one row per camera.

    A side row without a center row within `_CAMERA_SYNC_TOLERANCE_SECONDS` is kept as it is.
    """
    timed_indices = [index for index, row in enumerate(rows) if not math.isnan(row.seconds)]
    center_indices = [index for index in timed_indices if rows[index].images[CENTER]]
    side_indices = [index for index in timed_indices if not rows[index].images[CENTER]]
    if not center_indices or not side_indices:
        return rows
    center_indices.sort(key=lambda index: rows[index].seconds)
    center_times = np.array([rows[index].seconds for index in center_indices])
    midpoints = (center_times[1:] + center_times[:-1]) / 2
    nearest_positions = np.searchsorted(midpoints, [rows[index].seconds for index in side_indices])

    merged_rows = dict(enumerate(rows))
    for side_index, position in zip(side_indices, nearest_positions, strict=True):
        center_index = center_indices[position]
        center_row = merged_rows[center_index]
        side_row = rows[side_index]
        image_pairs = list(zip(center_row.images, side_row.images, strict=True))
        has_conflict = any(first and second for first, second in image_pairs)
        if abs(center_row.seconds - side_row.seconds) <= _CAMERA_SYNC_TOLERANCE_SECONDS and not has_conflict:
            images = tuple(first or second for first, second in image_pairs)
            merged_rows[center_index] = center_row._replace(images=images)
            del merged_rows[side_index]
    return list(merged_rows.values())


def _fill_timestamps(recording: Recording, log: DrivingLog, log_name: str) -> Recording:
    """Returns `recording` in driving order, with a distinct timestamp in every row and `has_timestamp` set."""
    if not len(recording):
        return recording
    if not log.is_sequence:
        # This interval makes each image a segment of its own, so nothing is smoothed, measured or replayed across two.
        seconds = np.arange(len(recording), dtype=np.float64) * 2 * MAX_FRAME_INTERVAL_SECONDS
        return dataclasses.replace(recording, seconds=seconds, has_timestamp=np.zeros(len(recording), bool))
    if not log.is_chronological:
        # A spreadsheet may have sorted the rows by another column. A row without a timestamp follows its predecessor.
        sort_keys = interpolate_timestamps(recording.seconds, recording.line_number, default_interval=0)
        recording = recording.select(np.argsort(sort_keys, kind="stable"))
    is_repeated = np.diff(recording.seconds, prepend=np.nan) == 0
    known_seconds = np.where(is_repeated, np.nan, recording.seconds)
    is_estimated = np.isnan(known_seconds)
    # A gap in a tub's indices is deleted driving, but a gap in a table's line numbers may be blank lines.
    frame_indices = recording.line_number if log.has_frame_indices else np.arange(len(recording))
    is_rate_assumed = is_estimated.any() and measure_frame_interval(known_seconds, frame_indices) is None
    recording = dataclasses.replace(
        recording,
        seconds=interpolate_timestamps(known_seconds, frame_indices, log.default_frame_seconds),
        has_timestamp=np.full(len(recording), not is_rate_assumed),
    )
    recording.diagnostics.extend(_diagnose_timestamps(recording, log_name, is_estimated, log.default_frame_seconds))
    return recording


def _diagnose_timestamps(
    recording: Recording, log_name: str, is_estimated: NDArray[np.bool_], default_interval: float
) -> Iterator[Diagnostic]:
    if is_estimated.all():
        message = f"{log_name} has no times, so its frames are taken to be {default_interval:g} s apart."
        yield Diagnostic(message, "Durations and smoothing depend on that assumption.")
    elif is_estimated.any():
        line_numbers = recording.line_number[is_estimated]
        message = (
            f"In {log_name}: {pluralize(len(line_numbers), 'row')} with no time, or the same as the previous row "
            f"({format_truncated_list(line_numbers)})."
        )
        yield Diagnostic(message, "Their times are interpolated from the adjacent rows.")
    if len(recording) > 2:
        median_interval = np.median(np.diff(recording.seconds))
        if median_interval > MAX_FRAME_INTERVAL_SECONDS:
            message = f"The frames of {log_name} are {median_interval:.2g} s apart, too far for a continuous segment."
            yield Diagnostic(message, "Record five frames a second or more.")
