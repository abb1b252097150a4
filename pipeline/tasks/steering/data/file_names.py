"""Parses a directory of images whose file names hold the steering, as JetRacer, JetBot and DeepPiCar write them."""

import math
import re
import uuid
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.diagnostics import Diagnostic
from pipeline.data.tables import TableError
from pipeline.tasks.steering.data.log import DrivingLog, LogRow, report_corrupt_rows
from pipeline.tasks.steering.data.steering_scale import SteeringScale, normalize_steering
from roadcraft.images import PictureError, read_image_bytes, verify_image

# JetRacer's X_Y_UUID and JetBot's xy_X_Y_UUID, where X and Y locate the point that the car should head for.
_TARGET_STEM = re.compile(r"(xy_)?(-?\d{1,4})_(-?\d{1,4})_([\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12})", re.IGNORECASE)
# JetBot's first notebooks wrote X and Y as percentages. The later ones, and JetRacer, write pixels.
_PERCENT_RANGE = 100
_NUMBER = r"(?P<steering>[-+]?\d{1,4}(?:\.\d+)?(?:e-\d+)?)"
_INDEX = r"(?P<prefix>(?:.*?\D)??)(?P<index>\d{1,19})"
_ANGLE_STEMS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_INDEX}[_-](?:(?:ttl|throttle)_[-\d.]+_)?(?P<keyword>steer(?:ing)?|angle|agl)[_=]?{_NUMBER}(?:_.*)?",
        rf"(?P<prefix>)(?P<index>\d{{13}})_{_NUMBER}_\d+",  # Unix milliseconds, angle and speed.
        rf"{_INDEX}_{_NUMBER}",  # DeepPiCar's VIDEO_INDEX_ANGLE.
    )
)
_MIN_SEQUENCE_LENGTH = 10
_MAX_PROBED_NAMES = 200
_MIN_AUTOCORRELATION = 0.3
_DEFAULT_FRAME_SECONDS = 0.05
_UNIX_MILLISECONDS = range(10**12, 10**13)
_MAX_FRAME_INDEX = 10**9
# The line numbers of each sequence start at a multiple of this, at least this far after the previous sequence.
_SEQUENCE_GAP = 1000
# The SunFounder PiCar, which these names come from, steers from 45 to 135 degrees.
_PICAR_CENTER = 90
_PICAR_DEFLECTION = 45


class _AngleName(NamedTuple):
    prefix: str  # Identifies a sequence of frames.
    frame_index: int
    steering: float
    keyword: str | None  # The word before the number.
    name: str


def has_steering_names(image_names: Sequence[str]) -> bool:
    """Returns whether most of `image_names`, the images of one directory, hold a steering label."""
    names = image_names[:_MAX_PROBED_NAMES]
    if 2 * len(_match_targets(names)) > len(names):
        return True
    return 2 * len(_parse_angle_names(names)) > len(names) and _is_steering_sequence(_parse_angle_names(image_names))


def read_file_names(directory: Path, image_names: Sequence[str], log_name: str, scale: SteeringScale) -> DrivingLog:
    """Parses `image_names` in `directory`, for which `has_steering_names` is true.

    Raises:
        TableError: If no image is readable, or the steering's unit is unknown.
    """
    targets = _match_targets(image_names)
    frames = _parse_angle_names(image_names)
    is_sequence = len(frames) > len(targets)
    if is_sequence:
        rows = _build_sequence_rows(frames)
        message = f"the steering was read from the file names, as {frames[0].steering:g} in {frames[0].name}"
        advice = "If that number is not the steering, list the images and their steering in a table."
        if _has_picar_degrees(frames):
            scale = SteeringScale(
                scale.full_scale * (_PICAR_DEFLECTION if abs(scale.full_scale) == 1 else 1),
                _PICAR_CENTER if scale.center is None else scale.center,
            )
    else:
        width = _find_target_range(directory, targets)
        rows = [
            LogRow(line_number, (name, "", ""), min(max(2 * int(match[2]) / width - 1, -1), 1))
            for line_number, (name, match) in enumerate(targets.items(), start=1)
        ]
        message = f"the steering was read from the x in the file names, from 0 (left) to {width} (right)"
        advice = (
            "These are separate still images, which closed-loop evaluation cannot use: its verdict is 'cannot tell'."
        )
    rows, errors, steering_diagnostics = normalize_steering(rows, scale, log_name, "frame", not is_sequence)
    diagnostics = [
        Diagnostic(f"In {log_name}: {message}.", advice),
        *report_corrupt_rows(log_name, {f"frame {number}": error for number, error in errors.items()}, len(rows)),
        *steering_diagnostics,
    ]
    return DrivingLog(
        rows,
        diagnostics,
        _DEFAULT_FRAME_SECONDS,
        is_chronological=True,
        has_frame_indices=True,
        is_sequence=is_sequence,
    )


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0]


def _match_targets(image_names: Sequence[str]) -> dict[str, re.Match[str]]:
    """Returns the match of each name that holds a target point, in the order of capture that its UUID records."""
    matches = {name: match for name in image_names if (match := _TARGET_STEM.match(name))}
    return dict(sorted(matches.items(), key=lambda item: uuid.UUID(item[1][4]).time))


def _find_target_range(directory: Path, targets: dict[str, re.Match[str]]) -> int:
    """Returns the x that stands for the right edge of the image."""
    if all(match[1] and max(int(match[2]), int(match[3])) <= _PERCENT_RANGE for match in targets.values()):
        return _PERCENT_RANGE
    cause = None
    for name in targets:
        try:
            return verify_image(read_image_bytes(directory / name))[0]
        except PictureError as error:
            cause = f"{name}: {error}"
    raise TableError(f"none of its images can be read ({cause})")


def _parse_angle_names(image_names: Sequence[str]) -> list[_AngleName]:
    """Returns the names that hold a frame index and a number, sorted by sequence and index."""
    frames = []
    for name in image_names:
        if match := next(filter(None, (pattern.fullmatch(_get_stem(name)) for pattern in _ANGLE_STEMS)), None):
            keyword = match.groupdict().get("keyword")
            frames.append(_AngleName(match["prefix"], int(match["index"]), float(match["steering"]), keyword, name))
    return sorted(frames)


def _has_picar_degrees(frames: Sequence[_AngleName]) -> bool:
    low, median, high = np.quantile([frame.steering for frame in frames], (0, 0.5, 1))
    return bool(
        0 <= low <= _PICAR_CENTER <= high <= 2 * _PICAR_CENTER and abs(median - _PICAR_CENTER) <= _PICAR_DEFLECTION
    )


def _is_steering_sequence(frames: Sequence[_AngleName]) -> bool:
    """Distinguishes steering from the class ids, counters, sizes, scores and rotations in other images' names."""
    frame_count = len(frames)
    if frame_count < _MIN_SEQUENCE_LENGTH or len({frame[:2] for frame in frames}) < 0.9 * frame_count:
        return False
    values = np.array([frame.steering for frame in frames])
    keyword = frames[0].keyword
    if keyword and keyword.lower().startswith("steer"):
        return True
    is_signed = values.min() < 0 or (values.min() == 0 and (values % 1).any())
    if not (keyword or is_signed or _has_picar_degrees(frames)):
        return False
    is_counter = np.mean(np.diff(values) == 1) > 0.8
    if is_counter or not np.ptp(values):
        return False
    # Steering changes little from one frame to the next.
    deviations = values - values.mean()
    autocorrelation = deviations[1:] @ deviations[:-1] / (deviations @ deviations)
    return bool(autocorrelation > max(_MIN_AUTOCORRELATION, 2 / math.sqrt(frame_count)))


def _build_sequence_rows(frames: Sequence[_AngleName]) -> list[LogRow]:
    """Returns rows whose line number is the frame index, offset for each sequence after the first."""
    rows: list[LogRow] = []
    for _, group in groupby(frames, key=lambda frame: frame.prefix):
        offset = (rows[-1].line_number // _SEQUENCE_GAP + 2) * _SEQUENCE_GAP if rows else 0
        sequence = list(group)
        has_frame_indices = sequence[-1].frame_index < _MAX_FRAME_INDEX
        for position, frame in enumerate(sequence, start=1):
            line_number = offset + (frame.frame_index if has_frame_indices else position)
            seconds = frame.frame_index / 1000 if frame.frame_index in _UNIX_MILLISECONDS else math.nan
            rows.append(LogRow(line_number, (frame.name, "", ""), frame.steering, seconds=seconds))
    return rows
