"""Tests of recordings whose steering is in the image names."""

import uuid

import numpy as np
import pytest

from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.discovery import is_recording
from pipeline.tasks.steering.data.file_names import has_steering_names
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.sampling import smooth_steering
from pipeline.tasks.steering.sim.replay import find_replay_segments
from tests.pipeline.data.trees import format_warnings, make_frame_name, make_image, read_test_recording, write

ANGLES = np.round(90 + 36 * np.sin(np.arange(24) / 3)).astype(int)
FRACTIONS = (ANGLES - 90) / 45


def write_targets(directory, x_values, prefix="", y=120):
    """Writes images 200 pixels wide, whose UUIDs are in the order of `x_values`."""
    contents = {
        f"{prefix}{x:03}_{y:03}_{uuid.UUID(fields=(index, 0, 0x1000, 0x80, 0, 1))}.jpg": make_image(index, (200, 150))
        for index, x in enumerate(x_values)
    }
    return write(directory, contents)


def write_names(directory, names):
    return write(directory, {name: seed for seed, name in enumerate(names)})


@pytest.mark.parametrize(
    ("prefix", "x_values", "y"), [("", [150, 0, 100], 120), ("xy_", [150, 0, 100], 120), ("xy_", [75, 0, 50], 50)]
)
def test_target_x_is_the_steering_in_capture_order(tmp_path, prefix, x_values, y):
    write_targets(tmp_path / "apex", x_values, prefix, y)
    assert is_recording(str(tmp_path))
    assert read_test_recording(tmp_path).steering.tolist() == [0.5, -1, 0]


def test_still_images_are_not_calibrated_replayed_or_smoothed(tmp_path):
    dataset = load_dataset([str(write_targets(tmp_path, range(60, 140, 2)))], CalibrationConfig()).select_usable()
    assert dataset.main_calibration.uncertainty
    assert find_replay_segments(dataset.recording) == []
    assert smooth_steering(dataset.recording, 1).tolist() == dataset.recording.steering.tolist()


@pytest.mark.parametrize(
    "name_format",
    [
        "video01_{index:03}_{angle:03}.png",
        "{milliseconds}_{angle}_35.png",
        "frame_{index}_{fraction:.4f}.jpg",
        "{index}_steer_{fraction:.4f}_throttle_0.3.jpg",
        "frame_{index:05}_ttl_0.25_agl_{fraction:.4f}_mil_0.0.jpg",
    ],
)
def test_angle_in_name_is_read_in_frame_order(tmp_path, name_format):
    names = [
        name_format.format(index=index, milliseconds=16 * 10**11 + 50 * index, angle=angle, fraction=FRACTIONS[index])
        for index, angle in enumerate(ANGLES)
    ]
    recording = read_test_recording(write_names(tmp_path, names))
    assert recording.steering == pytest.approx(FRACTIONS, abs=1e-4)
    assert recording.compute_duration() == pytest.approx(1.15, abs=1e-4)


def test_each_video_is_a_segment_and_other_images_are_reported(tmp_path):
    names = [f"video{video}_{index:03}_{angle:03}.png" for video in (1, 2) for index, angle in enumerate(ANGLES)]
    recording = read_test_recording(write_names(tmp_path, [*names, "plot.png"]))
    assert [len(segment) for segment in recording.find_segments()] == [24, 24]
    assert "plot.png" in format_warnings(recording)


@pytest.mark.parametrize(
    "names",
    [
        [f"00014_{index // 30:05}_{index % 30:05}.png" for index in range(90)],
        [f"014_1_{index:04}.png" for index in range(180)],
        [f"sign_{index}_{index % 180:03}.png" for index in range(360)],
        [f"sign_{index}_{index // 10}.png" for index in range(90)],
        [f"sign_{index}_090.png" for index in range(30)],
        [f"crop_{index}_{0.5 + index / 100:.2f}.png" for index in range(30)],
        [f"stop_{index}_angle_{angle}.png" for index in range(10) for angle in (-10, 0, 10)],
        [f"stop_{index}_angle_{index * 17 % 31 - 15}.png" for index in range(60)],
        [make_frame_name(index) for index in range(90)],
    ],
)
def test_other_numbers_in_names_are_not_steering(names):
    assert not has_steering_names(sorted(names))


@pytest.mark.parametrize("label_name", ["labels/{stem}.txt", "annotations.json"])
def test_annotated_images_are_not_a_recording(tmp_path, label_name):
    image = next(write_targets(tmp_path / "images", [10, 20]).iterdir())
    write(tmp_path, {label_name.format(stem=image.stem): f'["{image.name}"]' if "json" in label_name else ""})
    assert not is_recording(str(tmp_path))


def test_table_takes_precedence_over_names(tmp_path):
    names = [path.name for path in write_targets(tmp_path / "apex", [10, 20]).iterdir()]
    write(tmp_path, {"log.csv": "".join(f"apex/{name},0.25\n" for name in names)})
    assert read_test_recording(tmp_path).steering.tolist() == [0.25, 0.25]
