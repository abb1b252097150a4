"""Tests of the unit and the center of logged steering."""

import numpy as np
import pytest

from pipeline.tasks.steering.data.log import LogRow
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.steering_scale import SteeringScale, normalize_steering
from roadcraft.errors import UserError
from tests.pipeline.data.trees import format_warnings, write

FRACTIONS = np.tile([0, 0, 0.2, 0.4, 0, -0.2, -0.6, 0], 4)


def normalize_values(values, full_scale=1, center=None, **options):
    rows = [LogRow(index, ("a.jpg", "", ""), float(value)) for index, value in enumerate(values)]
    return normalize_steering(rows, SteeringScale(full_scale, center), "log", **options)


def get_steering(result):
    return [row.steering for row in result.rows]


@pytest.mark.parametrize(
    ("logged_center", "deflection", "full_scale", "center"),
    [
        (90, 90, 1, None),
        (90, 90, 180, None),
        (90, 90, 90, None),
        (90, 45, 135, None),
        (90, 45, 45, None),
        (90, -45, -135, None),
        (90, -90, -1, None),
        (1500, 500, 1, None),
        (1500, 400, 1900, None),
        (370, 90, 460, 370),
        (0.5, 0.5, 1, 0.5),
        (0, 25, 25, None),
    ],
)
def test_steering_is_centered_and_scaled(logged_center, deflection, full_scale, center):
    result = normalize_values(logged_center + deflection * FRACTIONS, full_scale, center)
    assert get_steering(result) == pytest.approx(FRACTIONS)


@pytest.mark.parametrize(
    ("values", "full_scale"),
    [(0.5 + FRACTIONS / 2, 1), (370 + 90 * FRACTIONS, 1), (370 + 90 * FRACTIONS, 460), ([0, 128, 128, 255] * 8, 255)],
)
def test_steering_with_unknown_center_is_rejected(values, full_scale):
    with pytest.raises(UserError, match="does not appear to be 0"):
        normalize_values(values, full_scale)


@pytest.mark.parametrize("options", [{"center": 0}, {"is_zero_centered": True}])
def test_one_sided_steering_with_known_center_is_unchanged(options):
    values = 0.5 + FRACTIONS / 2
    assert get_steering(normalize_values(values, **options)) == values.tolist()


def test_nonstandard_center_needs_full_scale():
    with pytest.raises(UserError, match="needs --full_scale"):
        normalize_values(370 + 90 * FRACTIONS, center=370)


def test_slight_overshoot_is_full_lock_and_counted():
    result = normalize_values([0, -1.028, 0.5, 1.01])
    assert get_steering(result) == [0, -1, 0.5, 1]
    assert "2 angles beyond --full_scale, up to -1.028" in format_warnings(result)


def test_servo_degrees_of_three_digits_are_not_corrupt_rows(tmp_path):
    angles = [90, 135, 108, 45, 90]
    log = "image,steering\n" + "".join(f"{index}.jpg,{angle}\n" for index, angle in enumerate(angles))
    write(tmp_path, {f"{index}.jpg": index for index in range(5)} | {"log.csv": log})
    recording = read_recordings([str(tmp_path)])
    assert recording.steering == pytest.approx([0, 0.5, 0.2, -0.5, 0])
    assert "90 is read as straight ahead, and 180 as full lock" in format_warnings(recording)
