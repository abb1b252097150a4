"""The validated rows of one or more driving logs, and diagnostics about their quality as training data."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import Diagnostic, InvalidImages, format_truncated_list, pluralize
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.takeovers import RowRole
from roadcraft.errors import UserError
from roadcraft.images import BgrImage, read_bgr
from roadcraft.recording_writer import DriverType

# The column of the center camera in `Recording.images`.
CENTER = 0
# A longer interval between two rows starts a new segment.
MAX_FRAME_INTERVAL_SECONDS = 0.5
# A takeover log with less driving than this, apart from its corrections, is too short to calibrate or validate on.
_MIN_STANDALONE_SECONDS = 60
_MIN_RECOMMENDED_SECONDS = 180
_MIN_RECOMMENDED_STILL_IMAGES = 100


class AppliedMark(NamedTuple):
    """A mark that left rows out of a recording."""

    log_name: str
    lines: str  # FIRST-LAST
    row_count: int
    note: str


@dataclass(frozen=True)
class Recording:
    """The rows of one or more logs, as arrays of equal length with one row per timestep, in driving order.

    Attributes:
        log: The name of each row's log.
        line: The line number in that log, or the record index in a tub.
        images: The center, left and right image paths, with shape [rows, 3]; "" where there is no usable image.
        seconds: The timestamp, interpolated where none was recorded.
        steering: The steering, from -1 (left) to 1 (right).
        throttle: The throttle minus the brake; NaN where it was not recorded.
        speed: The speed in mph; NaN where it was not recorded.
        driver: The `DriverType` that steered.
        role: The `RowRole`.
        has_timestamp: False for the rows of a log whose frame rate the reader had to assume.
        invalid_images: The images that are missing or cannot be decoded.
        diagnostics: What the reader assumed or skipped, apart from `invalid_images`.
        rigs: The rig of each log, by log name.
        applied_marks: The marks whose rows are absent.
    """

    log_name: NDArray[np.object_]
    line_number: NDArray[np.int64]
    images: NDArray[np.object_]
    seconds: NDArray[np.float64]
    steering: NDArray[np.float64]
    throttle: NDArray[np.float64]
    speed: NDArray[np.float64]
    driver: NDArray[np.object_]
    role: NDArray[np.int64]
    has_timestamp: NDArray[np.bool_]
    invalid_images: InvalidImages
    diagnostics: list[Diagnostic]
    rigs: dict[str, Rig]
    applied_marks: tuple[AppliedMark, ...] = ()

    def __len__(self) -> int:
        return len(self.line_number)

    @property
    def rig(self) -> Rig:
        """The rig of the first row's log."""
        return self.rigs[self.log_name[0]]

    @property
    def columns(self) -> dict[str, Any]:
        """The per-row arrays, by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def is_lead_in(self) -> NDArray[np.bool_]:
        """A mask of the model's rows in logs with takeovers or failures, which are never imitated."""
        return np.isin(self.role, (RowRole.LEAD_IN, RowRole.FAILURE))

    def find_correction_logs(self) -> list[str]:
        """Returns the logs that consist of short takeovers."""
        log_names = dict.fromkeys(self.log_name[self.role != RowRole.ORDINARY])
        return [
            log_name
            for log_name in log_names
            if self.select((self.log_name == log_name) & (self.role == RowRole.TAKEOVER)).compute_duration()
            < _MIN_STANDALONE_SECONDS
        ]

    def find_reference_rows(self) -> NDArray[np.bool_]:
        """Returns a mask of the rows on which a model can be validated or evaluated.

        A correction starts from a pose that another model is to blame for, so it is used only if there is nothing else.
        """
        is_reference = np.isin(self.role, (RowRole.ORDINARY, RowRole.TAKEOVER))
        for log_name in self.find_correction_logs():
            is_reference &= self.log_name != log_name
        return is_reference if is_reference.any() else ~self.is_lead_in

    def get_rig(self, row: int) -> Rig:
        """Returns the rig of the log that contains `row`."""
        return self.rigs[self.log_name[row]]

    def read_frame(self, row: int, camera: int = CENTER) -> BgrImage:
        """Decodes the image of `camera` in `row`, resized to the frame size of its rig."""
        return read_bgr(self.images[row, camera], self.get_rig(row).frame_size)

    def select(self, rows: NDArray[Any]) -> "Recording":
        """Returns a recording of `rows`, a boolean mask or an array of row indices."""
        return dataclasses.replace(self, **{name: column[rows] for name, column in self.columns.items()})

    def select_usable(self) -> "Recording":
        """Returns the rows that have a center image. Raises `UserError` if none has, or too many images are invalid."""
        self.invalid_images.validate_limit()
        has_center_image = self.images[:, CENTER] != ""
        if not has_center_image.any():
            raise UserError(f"none of the {len(self):,} rows has an image from the center camera")
        return self.select(has_center_image)

    def find_segments(self, rows: NDArray[np.bool_] | None = None) -> list[NDArray[np.int64]]:
        """Returns the row indices of each continuous segment of driving, within the mask `rows` if it is given."""
        indices = np.arange(len(self)) if rows is None else np.flatnonzero(rows)
        if not len(indices):
            return []
        intervals = np.diff(self.seconds[indices])
        is_boundary = (np.diff(indices) > 1) | (intervals <= 0) | (intervals > MAX_FRAME_INTERVAL_SECONDS)
        is_boundary |= self.log_name[indices[1:]] != self.log_name[indices[:-1]]
        return np.split(indices, np.flatnonzero(is_boundary) + 1)

    def compute_duration(self) -> float:
        """Returns the total duration of all segments in seconds."""
        return float(sum(np.ptp(self.seconds[segment]) for segment in self.find_segments()))

    def format_location(self, row: int) -> str:
        """Returns the center image's file name and the log line of `row`, for messages."""
        return f"{Path(self.images[row, CENTER]).name} (line {self.line_number[row]})"

    def match_logs(self, pattern: str) -> list[str]:
        """Returns the logs that `pattern`, a part of a log's path in --exclude or --weights, refers to.

        Logs whose path has `pattern` as complete components take precedence, so `tub_1` does not match `tub_10`
        when `tub_1` exists. Otherwise any substring matches. Slashes and backslashes are equivalent.
        """
        pattern = pattern.replace("\\", "/")
        paths = {log: "/" + log.replace("\\", "/") + "/" for log in dict.fromkeys(self.log_name)}
        substring_matches = [log for log, path in paths.items() if pattern in path]
        components = pattern.strip("/")
        component_matches = [log for log in substring_matches if components and f"/{components}/" in paths[log]]
        return component_matches or substring_matches

    def exclude_lines(self, ranges: Sequence[str]) -> "Recording":
        """Returns the recording without the log lines in `ranges`, the items of --exclude.

        Args:
            ranges: Inclusive ranges, each FIRST-LAST, or PATTERN:FIRST-LAST to select one log by `match_logs`.

        Raises:
            UserError: If a range is malformed, does not identify exactly one log or matches no row, or no row remains.
        """
        is_kept = np.ones(len(self), bool)
        for text in ranges:
            match = re.fullmatch(r"(?:(.+):)?(\d+)-(\d+)", text)
            if not match:
                raise UserError(f"--exclude takes ranges of log lines such as 120-340; got {text!r}")
            pattern, first_line, last_line = match.groups(default="")
            logs = self.match_logs(pattern)
            if len(logs) != 1:
                raise UserError(
                    f"--exclude={text} matches {len(logs)} logs; prefix it with a part of one log's path, "
                    f"as in NAME:{first_line}-{last_line}"
                )
            is_excluded = (
                (self.log_name == logs[0])
                & (self.line_number >= int(first_line))
                & (self.line_number <= int(last_line))
            )
            if not is_excluded.any():
                raise UserError(f"--exclude={text} matches no row")
            is_kept &= ~is_excluded
        if not is_kept.any():
            raise UserError(f"--exclude leaves no rows; got {','.join(ranges)!r}")
        return self.select(is_kept)


def diagnose_recording(recording: Recording) -> Iterator[Diagnostic]:
    """Yields the reader's diagnostics, then those about the quality of `recording` as training data."""
    yield from recording.invalid_images.get_diagnostics()
    yield from recording.diagnostics
    duration = recording.compute_duration()
    # Separate still images have no duration.
    if duration < _MIN_RECOMMENDED_SECONDS and (duration or len(recording) < _MIN_RECOMMENDED_STILL_IMAGES):
        message = (
            f"Too little data: {duration:.0f} s of driving."
            if duration
            else f"Too little data: {pluralize(len(recording), 'still image')}."
        )
        yield Diagnostic(message, "Record three laps or more, in both directions.")
    if lead_in_count := int(recording.is_lead_in.sum()):
        person_count = int(np.isin(recording.role, (RowRole.CORRECTION, RowRole.TAKEOVER)).sum())
        yield Diagnostic(
            f"Takeovers: a person steered {pluralize(person_count, 'row')}, and a model {lead_in_count:,} around them.",
            "Training learns from the person's rows only.",
        )
    logs = list(dict.fromkeys(recording.log_name))
    for log in logs:
        for diagnostic in _diagnose_log(recording.select(recording.log_name == log)):
            if len(logs) == 1:
                yield diagnostic
            else:
                yield diagnostic._replace(what=f"{diagnostic.what.removesuffix('.')}, in {log}.")


def _diagnose_log(recording: Recording) -> Iterator[Diagnostic]:
    if len(failure_lines := recording.line_number[recording.role == RowRole.FAILURE]):
        yield Diagnostic(
            f"The simulator's keys interrupted the model after line {format_truncated_list(failure_lines)}.",
            "That driving cannot be recorded. Correct those locations by taking over through the bridge.",
        )
    if recording.is_lead_in.any():  # Corrections are expected to have a model's rows, and one camera.
        return
    if model_row_count := int(np.sum(recording.driver == DriverType.MODEL)):
        yield Diagnostic(
            f"A model did the steering in {pluralize(model_row_count, 'row')} of {len(recording):,}.",
            "Training on them copies its errors, and they are no reference for a verdict. Record your own driving.",
        )

    has_side_images = (recording.images[:, 1:] != "").any()
    if not has_side_images and recording.rig.has_shape_of(Rig()):
        yield Diagnostic(
            "No side cameras.",
            "Warped center images replace them, less accurately. The simulator's training mode records all three.",
        )
