import dataclasses
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.data import sources
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import diagnose_recording
from roadcraft.errors import UserError
from tests.pipeline.data.trees import write_drive
from tests.support import SHARED, make_recording

SINE_STEERING = np.sin(np.arange(3000) / 20 + 0.1) / 4


@pytest.fixture
def laps_copy(laps, tmp_path):
    return shutil.copytree(laps, tmp_path / "copy")


@pytest.mark.parametrize("log", sorted(SHARED.glob("logs/*.csv")), ids=lambda path: path.stem)
def test_real_logs_give_documented_values(log, shared, tmp_path):
    (tmp_path / "IMG").symlink_to(shared / "udacity-sample" / "IMG")
    shutil.copyfile(log, tmp_path / "driving_log.csv")
    recording = read_recordings([str(tmp_path)])
    assert len(recording) == 40
    assert recording.invalid_images.causes == {}
    assert recording.steering.mean() == pytest.approx(0.067762, abs=1e-6)
    assert recording.speed.mean() == pytest.approx(
        np.nan if "three-columns" in log.stem else 30.18558, abs=1e-5, nan_ok=True
    )


@pytest.mark.slow
def test_directory_csv_and_zip_give_same_rows(laps, tmp_path):
    archive = shutil.make_archive(tmp_path / "laps", "zip", laps.parent)
    expected = read_recordings([str(laps)])
    for source in (laps / "driving_log.csv", laps.parent, archive):
        assert read_recordings([str(source)]).steering.tolist() == expected.steering.tolist()


def test_concatenated_recordings_keep_separate_segments(tmp_path):
    first = write_drive(tmp_path / "a", range(10))
    second = write_drive(tmp_path / "b", range(10, 20))
    recording = read_recordings([str(first), str(second), str(first)])
    assert len(recording) == 20
    assert len(recording.find_segments()) == 2
    assert recording.diagnostics == []


@pytest.mark.slow
def test_reordered_rows_are_sorted_by_timestamp(laps, laps_copy):
    log = laps_copy / "driving_log.csv"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[::-1]))
    assert read_recordings([str(laps_copy)]).steering.tolist() == read_recordings([str(laps)]).steering.tolist()


@pytest.mark.slow
def test_invalid_images_are_counted_and_named(laps_copy):
    missing, truncated, empty, square, upscaled, corrupt = sorted(laps_copy.glob("IMG/center*"))[:6]
    corrupt.write_bytes(corrupt.read_bytes()[:1500] + corrupt.read_bytes()[-500:])
    missing.unlink()
    truncated.write_bytes(truncated.read_bytes()[:2000])
    empty.write_bytes(b"")
    Image.new("RGB", (200, 200)).save(square)
    Image.open(upscaled).resize((640, 320)).save(upscaled)
    recording = read_recordings([str(laps_copy)])
    causes = {Path(name).name: cause for name, cause in recording.invalid_images.causes.items()}
    assert causes.keys() == {missing.name, truncated.name, empty.name, square.name, corrupt.name}
    assert causes[missing.name] == "missing"
    assert "200x200" in causes[square.name]
    assert len(recording.select_usable()) == len(recording) - 5


@pytest.mark.slow
def test_too_many_invalid_images_are_rejected(laps_copy):
    shutil.rmtree(laps_copy / "IMG")
    with pytest.raises(UserError, match=r"cannot be used \(IMG/center_.*missing"):
        read_recordings([str(laps_copy)]).select_usable()


def test_archive_is_extracted_only_inside_output_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("../up.txt", "..\\back.txt", f"{tmp_path}/absolute.txt"):
            archive.writestr(name, "x")
    sources.extract_archive(tmp_path / "a.zip", tmp_path / "inside")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.zip", "inside"]


def test_oversized_archive_is_rejected_before_extraction(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ARCHIVE_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big", bytes(2000))
    with pytest.raises(UserError, match="over the limit"):
        sources.extract_archive(tmp_path / "a.zip", tmp_path / "inside")
    assert not (tmp_path / "inside").exists()


def test_exclude_removes_lines_and_splits_segment():
    recording = make_recording(np.zeros(50)).exclude_lines(["11-20"])
    assert [len(segment) for segment in recording.find_segments()] == [10, 30]
    with pytest.raises(UserError, match="matches no row"):
        recording.exclude_lines(["900-950"])


def make_recording_with_logs(logs, rows_per_log=10):
    recording = make_recording(np.zeros(len(logs) * rows_per_log))
    return dataclasses.replace(
        recording,
        log_name=np.repeat(np.array(logs, object), rows_per_log),
        line_number=np.tile(np.arange(1, rows_per_log + 1), len(logs)),
    )


LOG_PATHS = ["/car/tub_1", "/car/tub_10", r"data\b-sh\track2\driving_log.csv", "data/recovery_laps/driving_log.csv"]


@pytest.mark.parametrize(
    ("pattern", "expected_indices"),
    [
        ("tub_1", [0]),
        ("tub_1/", [0]),
        (r"car\tub_1", [0]),
        ("/car/tub_1", [0]),
        ("tub_10", [1]),
        ("tub", [0, 1]),
        ("b-sh/track2", [2]),
        ("sh/track", [2]),
        ("recovery", [3]),
        ("data", [2, 3]),
        ("", [0, 1, 2, 3]),
        ("desert", []),
    ],
)
def test_match_logs_prefers_complete_path_components(pattern, expected_indices):
    assert make_recording_with_logs(LOG_PATHS).match_logs(pattern) == [LOG_PATHS[index] for index in expected_indices]


def test_exclude_selects_log_whose_name_is_prefix_of_another():
    recording = make_recording_with_logs(["tub_1", "tub_10"]).exclude_lines(["tub_1:1-4"])
    assert recording.log_name.tolist() == ["tub_1"] * 6 + ["tub_10"] * 10


@pytest.mark.parametrize(
    ("recording", "expected"),
    [
        (make_recording(SINE_STEERING), []),
        (make_recording(SINE_STEERING[:500]), ["Too little data"]),
        (make_recording(SINE_STEERING - 0.2), []),
        (make_recording(SINE_STEERING, sides=False), ["No side cameras."]),
        (
            dataclasses.replace(make_recording(SINE_STEERING), driver=np.repeat(["human", "model"], [2000, 1000])),
            ["A model did the steering in 1,000 rows of 3,000."],
        ),
        (make_recording(SINE_STEERING * (np.arange(3000) % 10 < 3)), []),
    ],
)
def test_diagnose_recording_reports_data_quality(recording, expected):
    assert [diagnostic.what.split(":")[0] for diagnostic in diagnose_recording(recording)] == expected


def test_diagnostic_names_its_log_when_there_are_several():
    logs = np.repeat(np.array(["fine", "autopilot"], object), len(SINE_STEERING))
    drivers = np.repeat(["human", "model"], len(SINE_STEERING))
    recording = dataclasses.replace(make_recording(np.tile(SINE_STEERING, 2)), log_name=logs, driver=drivers)
    [diagnostic] = diagnose_recording(recording)
    assert diagnostic.what.startswith("A model did the steering")
    assert diagnostic.what.endswith("in autopilot.")
