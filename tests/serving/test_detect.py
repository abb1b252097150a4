"""`SceneClient` and `serving.detect` with the shipped scene model, through a server."""

import itertools
import json
from fractions import Fraction
from unittest import mock

import grpc
import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from pipeline.evaluation.exported_model import ExportedModel
from roadcraft.errors import UserError
from roadcraft.images import PictureError
from roadcraft.video import VideoReader, open_video_writer
from serving import limits
from serving.client import Client, Prediction, ServingError
from serving.detect import DetectConfig, main
from serving.scenes import SceneClient
from serving.signs import SignClient
from serving.tracking import Tracker
from tests.roadcraft.test_video import write_noise_video
from tests.scenes import draw_background, street
from tests.streams import PASSWORD, serve_mjpeg
from tests.support import EXPORTS, NO_ENTRY, encode_image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(server):
    with SceneClient(server) as scene_client:
        yield scene_client


@pytest.fixture(scope="module")
def shipped_model():
    return ExportedModel(EXPORTS / "scenes" / "1").loaded_model


@pytest.fixture
def detect_command(server, capsys, monkeypatch):
    """A function that runs the command with --json, and returns its exit status and its parsed lines."""
    monkeypatch.setattr("roadcraft.cli._ConsoleHandler.min_stderr_level", 0)  # As `run_command` does for --json.

    def run_detect(*paths, **flags):
        exit_status = main(DetectConfig(server=server, json=True, paths=tuple(map(str, paths)), **flags))
        return exit_status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_detect


def assert_boxes_close(actual, expected):
    assert np.abs(np.subtract(actual, expected)).max() <= 0.15 * (expected[2] - expected[0])


def has_drawn_box(rgb_pixels, min_green_excess):
    pixels = np.asarray(rgb_pixels, int)
    return (pixels[..., 1] - pixels[..., 0] > min_green_excess).any()


@pytest.mark.parametrize(
    ("size", "box", "image_format"),
    [
        ((640, 400), (500, 100, 524, 124), "JPEG"),
        ((333, 777), (40, 500, 140, 600), "PNG"),
        ((900, 900), (60, 70, 860, 870), "WEBP"),
        ((50, 50), (5, 5, 45, 45), "PPM"),
        ((4032, 3024), (3000, 900, 3200, 1100), "JPEG"),
    ],
)
def test_sign_of_any_size_is_detected_once_in_original_pixels(client, size, box, image_format):
    [sign] = client.detect(encode_image(street(size, box), image_format)).signs
    assert sign.class_id == NO_ENTRY
    assert sign.label == "No entry"
    assert_boxes_close(sign.box, box)


def test_export_returns_original_pixels_for_an_image_that_it_downscales(client, tmp_path):
    box = (5000, 900, 5200, 1100)
    path = tmp_path / "wide.jpg"
    street((6000, 1500), box).save(path)
    assert_boxes_close(client.predict("scenes", [path]).outputs["box"][:4], box)


def test_exif_orientation_is_applied_and_reported(client):
    box = (200, 60, 250, 110)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    result = client.detect(encode_image(street((300, 500), box).rotate(90, expand=True), "JPEG", exif=exif))
    assert result.size == (300, 500)
    assert result.turned is True
    assert_boxes_close(result.signs[0].box, box)


def test_one_request_accepts_images_of_different_sizes(client):
    two_signs = street((400, 200), (20, 20, 60, 60), (300, 100, 350, 150))
    images = [two_signs, Image.new("RGB", (1, 1)), Image.new("L", (900, 3)), two_signs.convert("RGBA")]
    outputs = client.predict("scenes", [encode_image(image) for image in images]).outputs
    is_confident = np.reshape(outputs["confidence"], (4, -1)) >= 0.5
    assert is_confident.sum(axis=1).tolist() == [2, 0, 0, 2]
    assert np.count_nonzero(np.reshape(outputs["class_id"], (4, -1)) >= 0, axis=1).tolist() == outputs["count"]


@pytest.mark.parametrize(
    "images",
    [[], [b"text"], [limits.PNG_HEADER + (9000).to_bytes(4) * 2], [encode_image(Image.new("L", (1, 1)))] * 1025],
    ids=["empty", "not an image", "too large", "too many"],
)
def test_export_and_server_both_enforce_request_limits(client, shipped_model, images):
    with pytest.raises(tf.errors.InvalidArgumentError):
        shipped_model.predict(images)
    with pytest.raises(ServingError) as error:
        client.predict("scenes", images)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_directory_is_annotated_and_invalid_files_do_not_stop_the_others(tmp_path, detect_command):
    input_directory = tmp_path / "input"
    output_directory = tmp_path / "output"
    for name, image in (("a", street((320, 200), (100, 50, 150, 100))), ("b", draw_background((320, 200)))):
        (input_directory / name).mkdir(parents=True)
        image.save(input_directory / name / "same.png")
    for name in ("broken.jpg", "broken.mp4"):
        (input_directory / name).write_text("text")

    exit_status, results = detect_command(input_directory, output=str(output_directory))
    assert exit_status == 1
    assert ["error" in result for result in results] == [True, True, False, False]
    assert [[sign["label"] for sign in result["signs"]] for result in results[2:]] == [["No entry"], []]
    assert has_drawn_box(Image.open(output_directory / "same-signs.jpg"), 150)
    assert not has_drawn_box(Image.open(output_directory / "same-signs-2.jpg"), 150)

    _, [result] = detect_command(input_directory / "a", min_confidence=1)
    assert result["signs"] == []


def test_output_never_overwrites_the_input(tmp_path, detect_command):
    path = tmp_path / "image.png"
    draw_background((40, 40)).save(path)
    with pytest.raises(UserError, match="would overwrite"):
        detect_command(path, output=str(path))


@pytest.fixture
def video_path(tmp_path):
    """A video of 45 frames at 10 fps, with one sign in frames 5 to 14 and another in frames 35 to 44."""
    path = tmp_path / "drive.mp4"
    with open_video_writer(path, (320, 180), 10) as write_frame:
        for index in range(45):
            step = index - 5 if index < 20 else index - 35
            boxes = [(150 + 8 * step, 60, 180 + 10 * step, 90 + 2 * step)] if 0 <= step < 10 else []
            write_frame(np.ascontiguousarray(np.asarray(street((320, 180), *boxes))[..., ::-1]))
    return path


def test_each_sign_in_a_video_is_reported_once_with_its_times(tmp_path, video_path, detect_command):
    output_path = tmp_path / "annotated.mp4"
    exit_status, [result] = detect_command(video_path, output=str(output_path))
    tracks = [(sign["class_id"], sign["first_seen"], sign["last_seen"]) for sign in result["signs"]]
    assert exit_status == 0
    assert np.round(tracks, 2).tolist() == [[NO_ENTRY, 0.5, 1.4], [NO_ENTRY, 3.5, 4.4]]
    rgb_frames = [frame.pixels[..., ::-1] for frame in VideoReader(output_path).read_frames()]
    assert len(rgb_frames) == 45
    assert not has_drawn_box(rgb_frames[2], 130)
    assert has_drawn_box(rgb_frames[10], 130)


def test_truncated_video_is_reported_as_an_error(video_path, detect_command):
    video_path.write_bytes(video_path.read_bytes()[: video_path.stat().st_size * 2 // 3])
    exit_status, [result] = detect_command(video_path)
    assert exit_status == 1
    assert result["error"].startswith("truncated or damaged: only")


@pytest.fixture
def image_path(tmp_path):
    street((80, 80), (10, 10, 60, 60)).save(tmp_path / "b.jpg")
    return tmp_path / "b.jpg"


def test_output_from_an_expanded_wildcard_is_rejected(tmp_path, image_path, detect_command):
    draw_background((40, 40)).save(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="may be an original"):
        detect_command(image_path, output=str(tmp_path / "a.jpg"))


@pytest.mark.parametrize("output_name", ["drawn", "."])
def test_rerun_neither_reads_nor_backs_up_its_own_output(tmp_path, image_path, detect_command, output_name):
    for min_confidence in (0.5, 1):
        _, results = detect_command(tmp_path, output=str(tmp_path / output_name), min_confidence=min_confidence)
    assert [result["path"] for result in results] == [str(image_path)]
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["b-signs.jpg", "b.jpg"]


@pytest.mark.parametrize("changed_name", ["b.jpg", "drawn/b-signs.jpg"])
def test_output_that_cannot_be_generated_again_is_kept(tmp_path, image_path, detect_command, changed_name):
    detect_command(image_path, output=str(tmp_path / "drawn"))
    draw_background((40, 40)).save(tmp_path / changed_name)
    expected = (tmp_path / "drawn/b-signs.jpg").read_bytes()
    detect_command(image_path, output=str(tmp_path / "drawn"))
    assert (tmp_path / "drawn/b-signs.backup.jpg").read_bytes() == expected


def test_incomplete_copy_does_not_replace_a_complete_one(tmp_path, detect_command):
    path = write_noise_video(tmp_path / "a.mp4", frame_count=6)
    detect_command(path, output=str(tmp_path / "drawn.mp4"))
    expected = (tmp_path / "drawn.mp4").read_bytes()
    path.write_bytes(path.read_bytes()[:-3000])
    detect_command(path, output=str(tmp_path / "drawn.mp4"))
    assert (tmp_path / "drawn.mp4").read_bytes() == expected
    assert len(list(VideoReader(tmp_path / "drawn.partial.mp4").read_frames())) < 6


def test_sign_in_a_later_frame_of_an_animation_is_found(tmp_path, detect_command):
    frames = [street((80, 80)), street((80, 80), (10, 10, 60, 60))]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=500)
    _, [result] = detect_command(tmp_path / "a.gif")
    assert [(sign["class_id"], sign["first_seen"]) for sign in result["signs"]] == [(NO_ENTRY, 0.5)]


def test_sign_in_anamorphic_video_is_found_in_stored_pixels(tmp_path, client):
    with open_video_writer(tmp_path / "a.mp4", (160, 180), 1, Fraction(2)) as write_frame:
        image = street((320, 180), (100, 40, 180, 120)).resize((160, 180))
        write_frame(np.ascontiguousarray(np.asarray(image)[..., ::-1]))
    [sign] = client.detect_video(tmp_path / "a.mp4")
    assert_boxes_close(sign.box, (50, 40, 90, 120))


@pytest.fixture
def inject_timeouts(monkeypatch):
    """A function that makes each request time out for which `should_time_out(first image)` is true."""
    original_predict = Client.predict

    def patch_predict(should_time_out):
        def predict(client, model, images, **options):
            return original_predict(client, model, images, **options, timeout=0 if should_time_out(images[0]) else 30)

        monkeypatch.setattr(Client, "predict", predict)

    return patch_predict


def test_one_timeout_does_not_change_the_result(image_path, detect_command, inject_timeouts):
    expected = detect_command(image_path)
    outcomes = iter([True, False])
    inject_timeouts(lambda _: next(outcomes))
    assert detect_command(image_path) == expected


def test_repeated_timeout_fails_only_its_file(tmp_path, image_path, detect_command, inject_timeouts):
    write_noise_video(tmp_path / "a.mp4", frame_count=1)
    draw_background((40, 40)).save(tmp_path / "a.png")
    inject_timeouts(lambda image: image != image_path.read_bytes())
    exit_status, results = detect_command(tmp_path)
    assert exit_status == 1
    assert ["took over" in result.get("error", "") for result in results] == [True, True, False]


def test_hung_server_ends_the_run(image_path, detect_command, inject_timeouts):
    inject_timeouts(lambda _: True)
    with pytest.raises(ServingError, match="16 requests in a row"):
        detect_command(*[image_path] * 20)


def test_repeated_timeout_fails_only_its_classification_batch(server, image_path, inject_timeouts, monkeypatch):
    monkeypatch.setattr("serving.signs._BATCH_SIZE", 1)
    inject_timeouts(lambda image: image != image_path.read_bytes())
    with SignClient(server) as sign_client:
        results = list(sign_client.classify_many([draw_background((40, 40)), image_path]))
    assert [isinstance(result, PictureError) for result in results] == [True, False]


@pytest.mark.parametrize(
    ("extra_outputs", "expected"),
    [
        ({"sign_confidence": [0.75, 0.875, 0.375, 0]}, [(-1, "Unknown sign", 0.875), (14, "Stop", 0.5)]),
        ({}, [(14, "Stop", 0.5)]),
    ],
    ids=["current export", "export of 0.2.0"],
)
def test_sign_with_an_unconfident_class_is_unknown(image_path, detect_command, monkeypatch, extra_outputs, expected):
    outputs = {
        "count": [3],
        "box": [10, 10, 60, 60] * 4,
        "class_id": [14, 0, 13, -1],
        "label": [b"Stop", b"Speed limit (20km/h)", b"Yield", b""],
        "confidence": [0.5, 0.25, 0.125, 0],
    }
    monkeypatch.setattr(Client, "predict", lambda *_, **__: Prediction(1, outputs | extra_outputs))
    _, [result] = detect_command(image_path)
    assert [(sign["class_id"], sign["label"], sign["confidence"]) for sign in result["signs"]] == expected


def test_signs_of_a_stream_are_printed_without_its_password(tmp_path, server, capsys, monkeypatch):
    output_path = tmp_path / "live.mp4"
    update_tracks = mock.create_autospec(Tracker.update_tracks, side_effect=Tracker.update_tracks)
    monkeypatch.setattr(Tracker, "update_tracks", update_tracks)
    # Frames are skipped while the detector is busy, so the stream lasts until enough have been processed.
    frames = itertools.repeat(street((80, 80), (10, 10, 60, 60)))
    with serve_mjpeg(itertools.takewhile(lambda _: update_tracks.call_count < 4, frames)) as url:
        assert main(DetectConfig(server=server, paths=(url,), output=str(output_path))) == 0
        with pytest.raises(UserError, match=r"only input; got http://127\.0\.0\.1:\d+ among 2$"):
            main(DetectConfig(server=server, paths=(url, "a.jpg")))
    output = "".join(capsys.readouterr())
    assert output.count("No entry") == 1
    assert PASSWORD not in output
    assert has_drawn_box(next(VideoReader(output_path).read_frames()).pixels[..., ::-1], 130)


def test_interrupt_prints_the_signs_in_view_and_keeps_the_video(tmp_path, detect_command, monkeypatch):
    original_predict = Client.predict
    request_indices = itertools.count()

    def predict_until_interrupt(*arguments, **options):
        if next(request_indices) == 4:
            raise KeyboardInterrupt
        return original_predict(*arguments, **options)

    monkeypatch.setattr(Client, "predict", predict_until_interrupt)
    with serve_mjpeg(itertools.repeat(street((80, 80), (10, 10, 60, 60)))) as url:
        _, [result] = detect_command(url, output=str(tmp_path / "live.mp4"))
    assert [sign["class_id"] for sign in result["signs"]] == [NO_ENTRY]
    assert len(list(VideoReader(tmp_path / "live.mp4").read_frames())) == 4
