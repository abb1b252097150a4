"""Cameras and network streams. The camera is a stub, and the streams are served locally."""

import threading
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from roadcraft.images import PictureError
from roadcraft.live_video import LiveVideoReader, format_source_name, is_live_source
from tests.roadcraft.test_video import write_noise_video
from tests.streams import serve_mjpeg, serve_response
from tests.support import wait_until


def make_gray_images(levels):
    return [Image.new("RGB", (64, 48), (level,) * 3) for level in levels]


def test_slow_caller_gets_only_the_newest_frame():
    with serve_mjpeg(make_gray_images(range(0, 201, 4))) as url, LiveVideoReader(url) as reader:
        wait_until(lambda: reader.frame_count == 51)
        [frame] = reader.read_frames()
    assert frame.pixels.mean() == pytest.approx(200, abs=1.5)
    assert reader.size == (64, 48)
    assert reader.read_error is None


def test_stalled_stream_ends_with_an_error(monkeypatch):
    monkeypatch.setattr("roadcraft.live_video._STREAM_TIMEOUT_SECONDS", 1)
    is_finished = threading.Event()

    def generate_images():
        yield from make_gray_images([0] * 20)
        is_finished.wait(60)

    with serve_mjpeg(generate_images()) as url, LiveVideoReader(url) as reader:
        frames = list(reader.read_frames())
        is_finished.set()
    assert frames
    assert reader.read_error == "the stream sent no frame for 1 s"


def test_file_behind_a_url_is_played_at_its_own_rate(tmp_path):
    path = write_noise_video(tmp_path / "a.mp4", frame_count=4)
    with serve_response("video/mp4", [path.read_bytes()]) as url, LiveVideoReader(url) as reader:
        *_, last_frame = reader.read_frames()
    assert last_frame.seconds > 0.05


@pytest.mark.parametrize(("status", "message"), [(200, "no video stream"), (401, "401"), (404, "404")])
def test_error_names_the_cause_and_not_the_url(status, message):
    with serve_response("text/html", [b"<html>"], status) as url, pytest.raises(PictureError, match=message) as error:
        LiveVideoReader(url)
    assert "127.0.0.1" not in str(error.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://admin:se@cret@camera:554/live", "rtsp://camera:554"),
        ("rtsp://camera/user=admin&password=secret", "rtsp://camera"),
        ("http://camera?pwd=secret", "http://camera"),
        ("http://admin:se/cret@camera/", "http://..."),
        ("0", "camera 0"),
    ],
)
def test_source_name_has_no_credentials(source, expected):
    assert format_source_name(source) == expected


def test_number_is_a_camera_unless_it_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    assert list(filter(is_live_source, ["0", "1", "0.jpg", "C://a.jpg", "rtsp://a"])) == ["0", "rtsp://a"]


def test_disconnected_camera_is_reported_and_released(monkeypatch):
    open_camera = mock.Mock()
    open_camera.return_value.read.side_effect = [(True, np.zeros((48, 64, 3), np.uint8)), (False, None), (False, None)]
    monkeypatch.setattr("cv2.VideoCapture", open_camera)
    with LiveVideoReader("2") as reader:
        assert len(list(reader.read_frames())) == 1
    assert reader.read_error == "the camera stopped sending frames"
    open_camera.assert_called_once_with(2)
    open_camera.return_value.release.assert_called_once()
    with pytest.raises(PictureError, match="cannot be opened"):
        LiveVideoReader("2")
