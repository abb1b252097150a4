"""Tests of recordings that consist of a video and a table."""

import numpy as np
import pytest

from pipeline.data import sources
from pipeline.data.sources import open_source
from pipeline.tasks.steering.data.discovery import find_video, is_recording
from roadcraft.errors import UserError
from roadcraft.provenance import append_stamp, validate_not_original
from roadcraft.video import open_video_writer
from tests.pipeline.data.trees import compute_steering, read_test_recording, write

FRAME_COUNT = 10
BRIGHTNESS_STEP = 20


def write_video(path, height=24):
    """Writes a 10 fps video in which the brightness of a frame identifies its index."""
    with open_video_writer(path, (32, height), 10) as write_frame:
        for index in range(FRAME_COUNT):
            write_frame(np.full((height, 32, 3), BRIGHTNESS_STEP * (index + 1), np.uint8))


def write_table(path, header, row_format, indices=range(FRAME_COUNT)):
    rows = [
        row_format.format(index=index, number=index + 1, ms=round(100 * index), steering=compute_steering(index))
        for index in indices
    ]
    write(path.parent, {path.name: "\n".join([header, *rows]) + "\n"})


def get_frame_indices(recording):
    return [round(recording.read_frame(row).mean() / BRIGHTNESS_STEP) - 1 for row in range(len(recording))]


@pytest.mark.parametrize(
    ("header", "row_format", "indices"),
    [
        ("ts_micro,frame,wheel", "{ms},{number},{steering}", range(10)),
        ("ts_micro,frame,wheel", "{ms},{number},{steering}", range(8)),
        ("frame_index;steering", "{index}.0;{steering}", [0, 1, 2, 6, 7]),
        ("steering,throttle", "{steering},0.5", range(10)),
        ("time_ms,steering", "{ms},{steering}", [0, 3, 6, 9]),
    ],
)
def test_each_row_gets_its_frame(tmp_path, header, row_format, indices):
    write_video(tmp_path / "out-video.mp4")
    write_table(tmp_path / "out-key.csv", header, row_format, indices)
    recording = read_test_recording(tmp_path)
    assert is_recording(str(tmp_path))
    assert get_frame_indices(recording) == [*indices]
    assert recording.steering.tolist() == [*map(compute_steering, indices)]
    assert recording.seconds == pytest.approx(np.array(indices) / 10)


def test_each_frame_gets_the_nearest_row_of_a_faster_table(tmp_path):
    write_video(tmp_path / "drive.mp4")
    write_table(tmp_path / "drive.csv", "time_ms,steering", "{ms},{steering}", np.arange(37) / 4)
    recording = read_test_recording(tmp_path / "drive.csv")
    assert recording.steering.tolist() == [*map(compute_steering, range(FRAME_COUNT))]


def test_tables_are_paired_with_videos_by_number(tmp_path):
    for number, height in ((1, 24), (2, 32)):
        write_video(tmp_path / f"epoch{number}_front.mp4", height)
        write_table(tmp_path / f"epoch{number}_steering.csv", "frame,wheel", "{index},{steering}")
    assert [rig.height for rig in read_test_recording(tmp_path).rigs.values()] == [24, 32]


@pytest.mark.parametrize(
    ("video_names", "indices", "cause"),
    [(["a.mp4"], range(4), "which frame belongs to which row"), (["a.mp4", "b.mp4"], range(10), "under the same name")],
)
def test_ambiguous_pairing_is_rejected(tmp_path, video_names, indices, cause):
    for name in video_names:
        write_video(tmp_path / name)
    write_table(tmp_path / "log.csv", "time_ms,steering", "{ms},{steering}", indices)
    with pytest.raises(UserError, match=cause):
        read_test_recording(tmp_path)


def test_unreadable_video_is_named(tmp_path):
    write_table(write(tmp_path, {"drive.mp4": b"text"}) / "log.csv", "frame,steering", "{index},{steering}")
    with pytest.raises(UserError, match=r"log.csv: drive.mp4: "):
        read_test_recording(tmp_path)


def test_oversized_video_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ARCHIVE_BYTES", 1000)
    write_video(tmp_path / "drive.mp4")
    write_table(tmp_path / "log.csv", "frame,steering", "{index},{steering}")
    with pytest.raises(UserError, match="over the limit"):
        read_test_recording(tmp_path)


def test_annotated_copy_is_not_taken_for_the_recording(tmp_path):
    write_table(tmp_path / "log.csv", "frame,steering", "{index},{steering}")
    write_video(tmp_path / "camera.mp4")
    write_video(tmp_path / "log.mp4")
    append_stamp(tmp_path / "log.mp4")
    assert find_video(tmp_path / "log.csv", open_source(str(tmp_path))) == tmp_path / "camera.mp4"


@pytest.mark.parametrize("source_name", [".", "log.csv"])
def test_recorded_video_is_rejected_as_an_output(tmp_path, source_name):
    write_table(tmp_path / "log.csv", "frame,steering", "{index},{steering}")
    write_video(tmp_path / "camera.mp4")
    with pytest.raises(UserError, match="may be an original"):
        validate_not_original(tmp_path / "camera.mp4", [tmp_path / source_name])
