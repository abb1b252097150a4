"""An open recording: its columns, its frames, and the events that the page shows on its timeline."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.dashboard.camera import serialize_view
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.marks import MarksFile, find_marks_file
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER, MAX_FRAME_INTERVAL_SECONDS, Recording, diagnose_recording
from pipeline.tasks.steering.data.takeovers import RowRole
from roadcraft.filesystem import list_temp_directories
from roadcraft.images import load_full_image
from roadcraft.recording_writer import DriverType

COLUMN_NAMES = ("seconds", "line", "steering", "throttle", "speed", "predicted")


class LineRange(NamedTuple):
    """An inclusive range of one log's lines, and what happens in it."""

    log_name: str
    first_line: int
    last_line: int
    label: str


class LogPredictions(NamedTuple):
    """A model's outputs, by name, for `line_numbers` of one log."""

    log_name: str
    line_numbers: NDArray[np.int64]
    outputs: dict[str, NDArray[Any]]


class Analysis(NamedTuple):
    """Each log's calibrated rig, and the driver's incidents."""

    rigs: dict[str, Rig]
    incidents: list[LineRange]


@dataclass
class Timeline:
    """A recording with its marked rows. Reading a row takes constant time.

    Attributes:
        marks_files: Each log's marks, by log name.
        temp_directories: Those into which the reader extracted frames, from a zip archive or a video.
        analysis: None until it has been computed, which takes much longer than opening.
        predictions: A model's outputs for each row, by name; NaN for the rows that it was not evaluated on.
        failures: Where that model left the road in the replay.
    """

    recording: Recording
    findings: list[str]
    marks_files: dict[str, MarksFile]
    temp_directories: list[Path]
    analysis: Analysis | None = None
    predictions: dict[str, NDArray[Any]] = field(default_factory=dict)
    failures: list[LineRange] = field(default_factory=list)
    _rows_by_log: dict[str, NDArray[np.int64]] = field(init=False)

    def __post_init__(self) -> None:
        self._rows_by_log = {}
        for log_name in self.marks_files:
            rows = np.flatnonzero(self.recording.log_name == log_name)
            self._rows_by_log[log_name] = rows[np.argsort(self.recording.line_number[rows], kind="stable")]

    def serialize_columns(self) -> bytes:
        """Returns the columns of `COLUMN_NAMES` in turn, as little-endian float32. The seconds skip every gap."""
        recording = self.recording
        intervals = np.diff(recording.seconds, prepend=recording.seconds[0]).clip(0, MAX_FRAME_INTERVAL_SECONDS)
        predicted = self.predictions.get("steering", np.full(len(recording), np.nan))
        columns = (intervals.cumsum(), recording.line_number, recording.steering, recording.throttle, recording.speed)
        return np.array([*columns, predicted], "<f4").tobytes()

    def get_image_path(self, row: int) -> str:
        """Returns the path of the center frame, or "" if `row` has no usable one."""
        return self.recording.images[row, CENTER]

    def is_extracted(self, image_path: str) -> bool:
        """Returns whether `image_path` is in one of `temp_directories`."""
        return any(map(Path(image_path).is_relative_to, self.temp_directories))

    def serialize_frame(self, row: int) -> dict[str, Any]:
        """Returns the center frame of `row` with its overlays, and who steered."""
        rig = self.analysis.rigs.get(self.recording.log_name[row]) if self.analysis else None
        predictions = {name: values[row] for name, values in self.predictions.items()}
        image = load_full_image(self.get_image_path(row)).encoded
        steering = self.recording.steering[row]
        view = serialize_view(image, rig, steering, predictions.get("steering"), predictions.get("path", ()))
        return view | {"driver": self.recording.driver[row]}

    def set_predictions(self, logs: list[LogPredictions], failures: list[LineRange]) -> None:
        """Replaces the model's outputs and failures. Lines that this recording lacks are ignored."""
        predictions: dict[str, NDArray[Any]] = {}
        for log_name, line_numbers, outputs in logs:
            rows = self._rows_by_log.get(log_name, np.zeros(0, np.int64))
            _, positions, indices = np.intersect1d(self.recording.line_number[rows], line_numbers, return_indices=True)
            for name, values in outputs.items():
                shape = (len(self.recording), *values.shape[1:])
                predictions.setdefault(name, np.full(shape, np.nan, np.float32))[rows[positions]] = values[indices]
        self.predictions = predictions
        self.failures = failures

    def find_line_ranges(self, first_row: int, last_row: int) -> Iterator[LineRange]:
        """Yields the fewest ranges of lines that hold exactly these rows. A log's lines may be in any order."""
        for log_name, rows in self._rows_by_log.items():
            lines = self.recording.line_number[rows]
            for first, last in _find_runs(np.flatnonzero((rows >= first_row) & (rows <= last_row))):
                yield LineRange(log_name, int(lines[first]), int(lines[last]), "")

    def list_events(self) -> list[dict[str, Any]]:
        """Returns the marks, the incidents, the failures and the takeovers as ranges of rows, in driving order."""
        marks = [
            LineRange(log_name, mark.first_line, mark.last_line, f"left out: {mark.note}" if mark.note else "left out")
            for log_name, marks_file in self.marks_files.items()
            for mark in marks_file.read_marks()
        ]
        incidents = self.analysis.incidents if self.analysis else []
        lines_by_log = {log_name: self.recording.line_number[rows] for log_name, rows in self._rows_by_log.items()}
        events = []
        for event_type, line_ranges in (("mark", marks), ("incident", incidents), ("failure", self.failures)):
            for log_name, first_line, last_line, label in line_ranges:
                if log_name in lines_by_log:
                    start, end = np.searchsorted(lines_by_log[log_name], [first_line, last_line + 1])
                    events.append((event_type, label, np.sort(self._rows_by_log[log_name][start:end])))
        if (self.recording.driver == DriverType.MODEL).any():
            events.append(("takeover", "a person steers", np.flatnonzero(self.recording.driver == DriverType.HUMAN)))
        failure_rows = np.flatnonzero(self.recording.role == RowRole.FAILURE)
        events.append(("failure", "the simulator's keys interrupted the model", failure_rows))
        json_objects = [
            {"type": event_type, "label": label, "first_row": first_row, "last_row": last_row}
            for event_type, label, rows in events
            for first_row, last_row in _find_runs(rows)
        ]
        return sorted(json_objects, key=lambda event: event["first_row"])


def read_timeline(data_path: Path) -> Timeline:
    """Reads the recording at `data_path`, which validates every frame."""
    recording = read_recordings([str(data_path)], keeps_marked_rows=True)
    marks_files = {log_name: find_marks_file(log_name) for log_name in dict.fromkeys(recording.log_name)}
    temp_directories = [
        directory
        for directory in list_temp_directories()
        if any(path.startswith(str(directory)) for path in recording.images[:, CENTER])
    ]
    return Timeline(recording, list(map(str, diagnose_recording(recording))), marks_files, temp_directories)


def _find_runs(indices: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Returns the first and the last value of each run of consecutive integers in the sorted `indices`."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs if len(run)]
