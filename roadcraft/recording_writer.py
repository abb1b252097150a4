"""Writes a recording in the Udacity simulator's format, for the bridge and for the built-in track.

A recording is a directory with `IMG/` and the simulator's seven-column `driving_log.csv`. Unless a human drove, it
also has `drivers.jsonl`, with one line for each row: {"center": <center image file name>, "driver": <DriverType>}.
The model's last row before the simulator's own keys interrupted it also has "failure": true.
"""

import enum
import json
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from io import FileIO
from pathlib import Path

CAMERAS = ("center", "left", "right")
LOG_FILENAME = "driving_log.csv"
DRIVERS_FILENAME = "drivers.jsonl"
_TIMESTAMP_RESOLUTION = timedelta(milliseconds=1)
# The marker is part of each image's file name, so it survives when a log is copied or joined without drivers.jsonl.
_MODEL_MARKER = "model_"
_MODEL_IMAGE_NAME = re.compile(rf"({'|'.join(CAMERAS)})_{_MODEL_MARKER}\d{{4}}_[^/\\]*$", re.IGNORECASE)


class DriverType(enum.StrEnum):
    """Who steered a row of a recording."""

    HUMAN = "human"
    MODEL = "model"  # A network, through the bridge.
    EXPERT = "expert"  # The built-in track's scripted driver.


def has_model_marker(image_path: str) -> bool:
    """Returns whether the file name in `image_path`, a POSIX or Windows path, has the marker of a model's frames."""
    return bool(_MODEL_IMAGE_NAME.search(image_path))


class RecordingWriter:
    """Appends rows to a new recording.

    Args:
        directory: The output directory, which must not contain a recording.
        driver: Who steers by default. If it is a human, no other driver may follow.
    """

    def __init__(self, directory: Path, driver: DriverType) -> None:
        self.directory = directory
        self._driver = driver
        self._last_timestamp = datetime.min
        (directory / "IMG").mkdir(parents=True)
        self._log_file = FileIO(directory / LOG_FILENAME, "x")
        self._drivers_file = None if driver is DriverType.HUMAN else FileIO(directory / DRIVERS_FILENAME, "x")

    def write_row(
        self,
        timestamp: datetime,
        frames: Sequence[bytes],
        steering: float,
        throttle: float,
        speed: float,
        driver: DriverType | None = None,
        is_failure: bool = False,
    ) -> None:
        """Writes one row with its images and its driver.

        Args:
            timestamp: The capture time. It is advanced to 1 ms after the previous row's, if it is earlier than that.
            frames: JPEG images from the center camera and, optionally, the left and right cameras.
            steering: The steering, from -1 (left) to 1 (right).
            throttle: The throttle, from -1 to 1. A negative value is written to the brake column.
            speed: The speed in mph.
            driver: Who steered, if not the default driver.
            is_failure: Whether the simulator's own keys interrupted the model after this row.

        Raises:
            OSError: If a write fails. The row is then rolled back, so a full disk leaves a valid recording.
        """
        self._last_timestamp = max(timestamp, self._last_timestamp + _TIMESTAMP_RESOLUTION)
        timestamp_text = self._last_timestamp.strftime("%Y_%m_%d_%H_%M_%S_%f")[:-3]
        driver = driver or self._driver
        marker = _MODEL_MARKER if driver is DriverType.MODEL else ""
        image_names = [f"{camera}_{marker}{timestamp_text}.jpg" for camera in CAMERAS[: len(frames)]]
        image_paths = [f"IMG/{name}" for name in image_names]
        empty_cells = [""] * (len(CAMERAS) - len(frames))
        number_cells = [f"{value:.7g}" for value in (steering, max(0, throttle), max(0, -throttle), speed)]

        # The log is written last, so that no row exists without its images and its driver.
        lines = {}
        if self._drivers_file:
            entry = {"center": image_names[0], "driver": driver}
            lines[self._drivers_file] = json.dumps(entry | {"failure": True} if is_failure else entry)
        lines[self._log_file] = ",".join([*image_paths, *empty_cells, *number_cells])
        offsets = {file: file.tell() for file in lines}
        try:
            for path, frame in zip(image_paths, frames, strict=True):
                (self.directory / path).write_bytes(frame)
            for file, line in lines.items():
                _append_line(file, line)
        except OSError:
            for file, offset in offsets.items():
                file.truncate(offset)
                file.seek(offset)
            for path in image_paths:
                (self.directory / path).unlink(missing_ok=True)
            raise

    def close(self) -> None:
        """Closes the recording's files."""
        self._log_file.close()
        if self._drivers_file:
            self._drivers_file.close()


def _append_line(file: FileIO, line: str) -> None:
    content = f"{line}\n".encode()
    if file.write(content) != len(content):
        raise OSError("no space left on the disk")
