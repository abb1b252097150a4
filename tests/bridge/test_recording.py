import json
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft import recording_writer
from roadcraft.recording_writer import DRIVERS_FILENAME, LOG_FILENAME, DriverType, RecordingWriter, has_model_marker
from tests.support import render_frame

START = datetime(2027, 1, 2, 3, 4, 5)
LEGACY_EXPERT_START = datetime(2020, 1, 1, 0, 1)


def write_row(writer, index, start=START):
    writer.write_row(start + timedelta(seconds=index / 2), [render_frame(index)], 0.1, 0.2, 9)


def write_recording(directory, driver, start=START):
    with closing(RecordingWriter(directory, driver)) as writer:
        for index in range(3):
            write_row(writer, index, start)


@pytest.mark.parametrize("driver", DriverType)
def test_driver_and_timestamps_round_trip(tmp_path, driver):
    write_recording(tmp_path, driver)
    recording = read_recordings([str(tmp_path)])
    assert recording.driver.tolist() == [driver] * 3
    assert [has_model_marker(path) for path in recording.images[:, 0]] == [driver is DriverType.MODEL] * 3
    assert list(recording.seconds - recording.seconds[0]) == [0, 0.5, 1]
    assert recording.has_timestamp.all()
    assert recording.diagnostics == []
    assert (tmp_path / DRIVERS_FILENAME).exists() == (driver is not DriverType.HUMAN)
    assert {len(line.split(",")) for line in (tmp_path / LOG_FILENAME).read_text().splitlines()} == {7}


def test_stored_driver_takes_precedence_over_legacy_timestamps(tmp_path):
    write_recording(tmp_path, DriverType.MODEL, LEGACY_EXPERT_START)
    assert read_recordings([str(tmp_path)]).driver.tolist() == [DriverType.MODEL] * 3


@pytest.mark.parametrize(("driver", "start"), [(DriverType.MODEL, START), (DriverType.EXPERT, LEGACY_EXPERT_START)])
def test_driver_is_migrated_without_drivers_file(tmp_path, driver, start):
    write_recording(tmp_path, driver, start)
    (tmp_path / DRIVERS_FILENAME).unlink()
    assert read_recordings([str(tmp_path)]).driver.tolist() == [driver] * 3


@pytest.mark.parametrize(
    "corrupt_line",
    ['{"center": "cen', "\0\0\0", "[]", '{"center": 1, "driver": "model"}', '{"center": "a", "driver": "x"}'],
)
def test_corrupt_drivers_line_is_reported_and_affects_only_its_row(tmp_path, corrupt_line):
    write_recording(tmp_path, DriverType.EXPERT)
    path = tmp_path / DRIVERS_FILENAME
    lines = path.read_text().splitlines()
    lines[1] = corrupt_line
    path.write_text("\n".join(lines))
    recording = read_recordings([str(tmp_path)])
    assert recording.driver.tolist() == [DriverType.EXPERT, DriverType.HUMAN, DriverType.EXPERT]
    [diagnostic] = recording.diagnostics
    assert DRIVERS_FILENAME in diagnostic.what
    assert "line 2" in diagnostic.what


def test_conflicting_drivers_lines_are_reported_and_ignored(tmp_path):
    write_recording(tmp_path, DriverType.MODEL)
    path = tmp_path / DRIVERS_FILENAME
    text = path.read_text()
    conflicting_entry = json.loads(text.splitlines()[0]) | {"driver": "human"}
    path.write_text(f"{json.dumps(conflicting_entry)}\n{text}")
    recording = read_recordings([str(tmp_path)])
    assert recording.driver.tolist() == [DriverType.MODEL] * 3
    [diagnostic] = recording.diagnostics
    assert "different drivers" in diagnostic.what


@pytest.mark.parametrize("failing_filename", [DRIVERS_FILENAME, LOG_FILENAME])
def test_failed_write_rolls_back_row_driver_and_images(tmp_path, monkeypatch, failing_filename):
    append_line = recording_writer._append_line

    def append_partial_line(file, line):
        if str(file.name).endswith(failing_filename):
            file.write(line[:10].encode())
            raise OSError("disk full")
        append_line(file, line)

    with closing(RecordingWriter(tmp_path, DriverType.EXPERT)) as writer:
        write_row(writer, 0)
        with monkeypatch.context() as patch:
            patch.setattr(recording_writer, "_append_line", append_partial_line)
            with pytest.raises(OSError, match="disk full"):
                write_row(writer, 1)
        write_row(writer, 2)
    recording = read_recordings([str(tmp_path)])
    assert recording.driver.tolist() == [DriverType.EXPERT] * 2
    assert recording.diagnostics == []
    assert len((tmp_path / DRIVERS_FILENAME).read_text().splitlines()) == 2
    assert b"\0" not in (tmp_path / LOG_FILENAME).read_bytes()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"C:\drives\IMG\center_model_2027_01_02_03_04_05_006.jpg", True),
        ("Copy of center_model_2027_01_02_03_04_05_006 (1).JPG", True),
        ("center_model_2027_runs/IMG/center_2027_01_02_03_04_05_006.jpg", False),
        (r"center_model_2027_runs\center_2027_01_02_03_04_05_006.jpg", False),
        ("center_model_3.jpg", False),
        ("", False),
    ],
)
def test_model_marker_is_matched_only_in_file_name(path, expected):
    assert has_model_marker(path) == expected
