"""The throttle that an export computes from the predicted path."""

import numpy as np
import pytest

from pipeline.tasks.steering.outputs import SteeringHead
from pipeline.tasks.steering.sampling import PATH_STEP_COUNT, compute_curve_slowdown

STEP_INDICES = np.arange(PATH_STEP_COUNT)
THROTTLE_RANGE = (0.32, 0.4, 0.5)


@pytest.mark.parametrize(("turn_per_step", "expected"), [(0, 0.4), (0.05, 0.36), (-0.1, 0.32), (0.3, 0.32)])
def test_throttle_falls_to_the_drivers_lowest_in_the_sharpest_curves(turn_per_step, expected):
    slowdown = compute_curve_slowdown(THROTTLE_RANGE, np.outer([0, 0.1, -0.1], STEP_INDICES))
    prediction = np.r_[0, 0, 0, turn_per_step * STEP_INDICES].astype(np.float32)[None]
    outputs = SteeringHead(THROTTLE_RANGE, 5.0, slowdown).compute_outputs(prediction)
    assert float(outputs["throttle"][0]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("throttle_range", "expected"), [(THROTTLE_RANGE, 0.32), ((0.4, 0.4, 0.4), 0.36)])
def test_slowdown_does_not_add_to_a_learned_one(throttle_range, expected):
    slowdown = compute_curve_slowdown(throttle_range, np.outer([0, 0.1, -0.1], STEP_INDICES))
    prediction = np.r_[0, -1, 0, 0.1 * STEP_INDICES].astype(np.float32)[None]
    outputs = SteeringHead(throttle_range, 5.0, slowdown).compute_outputs(prediction)
    assert float(outputs["throttle"][0]) == pytest.approx(expected, abs=1e-3)


def test_constant_throttle_still_falls_by_a_tenth():
    assert compute_curve_slowdown((0.4, 0.4, 0.4), np.outer([0, 0.1], STEP_INDICES))[0] == 0.1


def test_throttle_that_is_negative_for_forward_is_left_alone():
    assert compute_curve_slowdown((-0.5, -0.4, -0.3), np.outer([0, 0.1], STEP_INDICES)) is None
