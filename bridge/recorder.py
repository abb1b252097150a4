"""Records a car's drive: all of it, or only its takeovers with the seconds before each."""

from collections import deque
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from roadcraft.filesystem import create_timestamped_directory
from roadcraft.recording_writer import DriverType, RecordingWriter

_LEAD_IN = timedelta(seconds=3)
# A simulator may send 60 frames a second, which are near copies.
_MIN_ROW_INTERVAL = timedelta(seconds=0.04)
_MAX_ROW_INTERVAL = timedelta(seconds=0.5)
# A lead-in is written over several frames, so that it delays no command.
_MAX_WRITES_PER_FRAME = 4


class Row(NamedTuple):
    """A frame and the command that answered it."""

    timestamp: datetime
    frame: bytes
    steering: float
    throttle: float
    speed: float  # mph
    driver: DriverType
    is_failure: bool = False


class DriveRecorder:
    """Writes rows to a new subdirectory of `parent_directory`, if that is given. A write error ends the recording.

    Attributes:
        directory: The latest recording's directory.
        error: The message of the write error, if one occurred.
    """

    _DIRECTORY_PREFIX = "drive"

    def __init__(self, parent_directory: Path | None, log_message: Callable[[str], None]) -> None:
        self._parent_directory = parent_directory
        self._log_message = log_message
        self._writer: RecordingWriter | None = None
        self.directory: Path | None = None
        self.error: str | None = None

    def write_row(self, row: Row) -> None:
        """Appends `row`, to a new recording if none is open."""
        if not self._parent_directory or self.error:
            return
        try:
            if not self._writer:
                self.directory = create_timestamped_directory(self._parent_directory, self._DIRECTORY_PREFIX)
                self._writer = RecordingWriter(self.directory, DriverType.MODEL)
                self._log_message(f"Recording in {self.directory}")
            self._writer.write_row(
                row.timestamp, [row.frame], row.steering, row.throttle, row.speed, row.driver, row.is_failure
            )
        except OSError as error:
            self.error = str(error.strerror or error)
            self._log_message(f"Recording stopped, driving continues: {self.error}")

    def close(self) -> None:
        """Closes the current recording, if there is one."""
        if self._writer:
            self._writer.close()
            self._writer = None


class CorrectionRecorder(DriveRecorder):
    """Writes a person's rows, and the model's rows in the `_LEAD_IN` before a takeover or a failure.

    Attributes:
        corrected_seconds: The duration of the person's rows in the latest recording.
    """

    _DIRECTORY_PREFIX = "takeovers"

    def __init__(self, parent_directory: Path | None, log_message: Callable[[str], None]) -> None:
        super().__init__(parent_directory, log_message)
        self._lead_in: deque[Row] = deque()
        self._unwritten_rows: deque[Row] = deque()
        self._last_timestamp = datetime.min
        self.corrected_seconds = 0.0

    def add_row(self, row: Row) -> None:
        """Saves `row` if a person steered it, and otherwise buffers it as a possible lead-in."""
        interval = row.timestamp - self._last_timestamp
        if not self._parent_directory or self.error or interval < _MIN_ROW_INTERVAL:
            return
        self._last_timestamp = row.timestamp
        self._lead_in.append(row)
        while row.timestamp - self._lead_in[0].timestamp > _LEAD_IN:
            self._lead_in.popleft()
        if row.driver is DriverType.HUMAN:
            self._save_lead_in()
            if interval <= _MAX_ROW_INTERVAL:
                self.corrected_seconds += interval.total_seconds()
        self.write_pending_rows()

    def mark_failure(self) -> None:
        """Saves the buffered rows, and flags the last as a failure."""
        if self._lead_in:
            self._lead_in[-1] = self._lead_in[-1]._replace(is_failure=True)
            self._save_lead_in()

    def _save_lead_in(self) -> None:
        if not self._writer and not self._unwritten_rows:
            self.corrected_seconds = 0
        self._unwritten_rows.extend(self._lead_in)
        self._lead_in.clear()

    def write_pending_rows(self) -> None:
        """Writes up to `_MAX_WRITES_PER_FRAME` of the saved rows."""
        for _ in range(min(_MAX_WRITES_PER_FRAME, len(self._unwritten_rows))):
            self.write_row(self._unwritten_rows.popleft())

    def flush(self) -> None:
        """Writes all saved rows."""
        while self._unwritten_rows:
            self.write_pending_rows()

    def close(self) -> None:
        self.flush()
        self._lead_in.clear()
        super().close()
