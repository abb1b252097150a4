"""Tests that the growth benchmark trains on as many rows as it reports."""

from contextlib import closing
from datetime import datetime, timedelta

import numpy as np
import pytest

from benchmarks import training
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from roadcraft.recording_writer import DriverType, RecordingWriter

ROW_COUNT = 4
COPY_COUNT = 10


@pytest.fixture
def small_recording(tmp_path):
    directory = tmp_path / "original"
    with closing(RecordingWriter(directory, DriverType.HUMAN)) as writer:
        for index in range(ROW_COUNT):
            timestamp = datetime(2021, 6, 1) + timedelta(seconds=index / 10)
            frame = encode_jpeg(np.full((160, 320, 3), 50 * index, np.uint8))
            writer.write_row(timestamp, [frame], 0.1, 0.5, 20)
    return read_recordings([str(directory)])


def test_reader_keeps_every_copied_row_with_unchanged_pixels(small_recording, tmp_path):
    training.write_distinct_copies(small_recording, COPY_COUNT, tmp_path / "copies")

    copies = read_recordings([str(tmp_path / "copies")]).select_usable()
    assert len(copies) == COPY_COUNT * ROW_COUNT
    np.testing.assert_array_equal(copies.read_frame(len(copies) - 1), small_recording.read_frame(ROW_COUNT - 1))


def test_deduplicated_copies_raise_an_error(small_recording, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_add_jpeg_comment", lambda jpeg, comment: jpeg)

    with pytest.raises(UserError, match=r"expected 40 usable rows .* returned 4$"):
        training.write_distinct_copies(small_recording, COPY_COUNT, tmp_path / "copies")
