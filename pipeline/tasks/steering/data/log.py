"""The parsed form of a driving log, and the value checks that the table and tub parsers share."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.data.diagnostics import Diagnostic, format_truncated_list, pluralize
from pipeline.data.tables import TableError
from roadcraft.recording_writer import DriverType

# The minimum and maximum of each numeric column, in the simulator's column order.
VALUE_RANGES = {"steering": (-1, 1), "throttle": (-1, 1), "brake": (0, 1), "speed": (0, 200)}
# A joystick at full deflection reports slightly more than 1.
RANGE_TOLERANCE = 0.001
# The smallest number that a spreadsheet produces by reading a decimal point as a thousands separator.
_MIN_DROPPED_POINT_VALUE = 100
MAX_CORRUPT_FRACTION = 0.2


class LogRow(NamedTuple):
    """One timestep of a log. NaN marks a value that was not recorded."""

    line_number: int  # In a tub, the record index.
    images: tuple[str, ...]  # Center, left and right, as listed; "" for a camera that was not recorded.
    steering: float
    throttle: float = math.nan
    brake: float = 0.0
    speed: float = math.nan  # In mph.
    seconds: float = math.nan


@dataclass(frozen=True)
class DrivingLog:
    """A parsed table, tub or directory of labeled file names, whose images are not yet resolved or validated.

    Attributes:
        rows: The valid rows, sorted by line number.
        diagnostics: The parser's assumptions and skipped rows. Their `files` are image paths as the log lists them.
        default_frame_seconds: The frame interval to assume if the timestamps do not give one.
        is_chronological: Whether the rows are known to be in driving order, regardless of their timestamps.
        is_sequence: False for separate still images, between which the driving is unknown.
        is_simulator_format: Whether the log has the simulator's columns or image names.
        has_frame_indices: Whether a gap in the line numbers is a gap in the driving.
        auxiliary_files: The files that were read in addition to the log itself.
        drivers: The stored driver of each row that has one, by the file name of its center image.
        failure_images: The file names of the center images that are flagged as a model's failures.
    """

    rows: list[LogRow]
    diagnostics: list[Diagnostic]
    default_frame_seconds: float = 0.1
    is_chronological: bool = False
    is_sequence: bool = True
    is_simulator_format: bool = False
    has_frame_indices: bool = False
    auxiliary_files: list[Path] = field(default_factory=list)
    drivers: dict[str, DriverType] = field(default_factory=dict)
    failure_images: frozenset[str] = frozenset()


class RowError(Exception):
    """One row is invalid. The parser skips and reports it, whereas a `TableError` rejects the entire log."""


def get_file_name(listed_path: str) -> str:
    """Returns the last component of `listed_path`, which may be a POSIX or a Windows path."""
    return listed_path.replace("\\", "/").rpartition("/")[2]


def validate_value(column: str, value: float) -> float:
    """Returns `value`, clipped to the range of `column` in `VALUE_RANGES` if it exceeds that by a rounding error.

    Raises:
        RowError: If `value` is out of range.
        TableError: If a steering value is out of range in a way that suggests a unit other than [-1, 1].
    """
    minimum, maximum = VALUE_RANGES[column]
    if minimum <= value <= maximum:
        return value
    if minimum - RANGE_TOLERANCE <= value <= maximum + RANGE_TOLERANCE:
        return min(max(value, minimum), maximum)
    if abs(value) >= _MIN_DROPPED_POINT_VALUE and value == round(value):
        raise RowError(
            f"{column} is {value:.0f}, outside {minimum} to {maximum}; a spreadsheet may have dropped its decimal point"
        )
    if column == "steering":
        # Skipping such rows would keep only the small angles, and read those as fractions of full lock.
        raise TableError(
            f"steering is {value:g}, outside -1 to 1. For angles in degrees or radians, set --full_scale to the "
            "angle of full lock to the right (25 for the simulator's degrees), and --steering_center if straight "
            "ahead is not 0"
        )
    raise RowError(f"{column} is {value:g}, outside {minimum} to {maximum}")


def report_corrupt_rows(log_name: str, errors: dict[str, str], valid_row_count: int) -> list[Diagnostic]:
    """Returns a diagnostic, if needed, for `errors`, which maps the location of each corrupt row to its message.

    Raises:
        TableError: If so many rows are corrupt that the log's format was probably misdetected.
    """
    if not errors:
        return []
    descriptions = [f"{location}: {message}" for location, message in errors.items()]
    if len(errors) > MAX_CORRUPT_FRACTION * (len(errors) + valid_row_count):
        suffix = f". {pluralize(len(errors) - 1, 'other row')} cannot be read either" if len(errors) > 1 else ""
        raise TableError(descriptions[0] + suffix)
    examples = format_truncated_list(descriptions, "; ")
    message = f"Left out of {log_name}: {pluralize(len(errors), 'damaged row')} ({examples})."
    return [Diagnostic(message, "Repair any row that should be used.")]
