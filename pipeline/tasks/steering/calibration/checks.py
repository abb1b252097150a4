"""Checks a rig measurement: whether it is reliable, whether it contradicts its log, and whether it is the simulator."""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np

from pipeline.tasks.steering.calibration.measurement import RigMeasurement
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, Rig, RigDifference

_MIN_GROUND_CORRELATION = 0.3
_MIN_TEXTURE_SCORE = 0.15
_MAX_UNRELATED_CORRELATION = 0.25
_MAX_ROAD_SCALE = 3.2  # No road vehicle has a larger `Rig.road_scale`.
_MIN_NOMINAL_MPH = 2.0
_MIN_WHEELBASE_METERS = 0.05  # A fit to steering that hardly varies can turn arbitrarily fast.

# The ranges in which measurements of real recordings from the simulator lie, relative to its known values.
_SIMULATOR_SIDE_OFFSET_TOLERANCE = 0.2
# In rows, by ground correlation: hills lower the correlation and displace the horizon.
_SIMULATOR_HORIZON_TOLERANCES = {0.72: 9, 0.8: 4}
_SIMULATOR_ROAD_SCALE_RANGE = (0.75, 1.33)
_SIMULATOR_GAIN_RANGE = (0.65, 1.4)
_SIMULATOR_CURVATURE_SCALE_RANGE = (0.35, 1.5)  # This is wider, because a wrong speed also biases the lens.
_SIMULATOR_MAX_DELAY = 0.15
_SIMULATOR_MAX_TRIM = 0.05
# A few seconds of keyboard steering are too noisy to override the known values. That takes one of these.
_OVERRIDE_CORRELATION = 0.85
_OVERRIDE_PAIR_COUNT = 100


class CalibrationIssueType(enum.Enum):
    """Why a calibration is uncertain, or how the frames contradict the log or the flags."""

    NOT_MEASURED = enum.auto()
    TOO_LITTLE_DRIVING = enum.auto()
    GROUND_NOT_TRACKED = enum.auto()
    STEERING_NOT_CORRELATED = enum.auto()
    FLAGS_DIFFER = enum.auto()
    # The rest are inconsistencies.
    CAMERAS_SWAPPED = enum.auto()
    LEFT_CAMERA_MISPLACED = enum.auto()
    RIGHT_CAMERA_MISPLACED = enum.auto()
    STEERING_NEGATED = enum.auto()
    STEERING_AND_THROTTLE_SWAPPED = enum.auto()
    STEERING_UNRELATED = enum.auto()
    SPEED_MISMATCH = enum.auto()
    FLAGS_CONTRADICTED = enum.auto()


class CalibrationIssue(NamedTuple):
    """An issue's type, and the values that its message needs."""

    type: CalibrationIssueType
    speed_ratio: float | None = None  # the logged speed over the observed one
    difference: RigDifference | None = None  # between the flags and the measurement


def check_reliability(measurement: RigMeasurement) -> CalibrationIssue | None:
    """Returns why `measurement` cannot be trusted, or None if it can."""
    rig = measurement.rig
    is_implausible = rig.road_scale > _MAX_ROAD_SCALE or 0 < rig.nominal_speed < _MIN_NOMINAL_MPH
    is_implausible |= rig.wheelbase < _MIN_WHEELBASE_METERS
    if measurement.fit.ground_correlation < _MIN_GROUND_CORRELATION or is_implausible:
        return CalibrationIssue(CalibrationIssueType.GROUND_NOT_TRACKED)
    if abs(measurement.fit.steering_correlation) < _compute_min_correlation(measurement):
        return CalibrationIssue(CalibrationIssueType.STEERING_NOT_CORRELATED)
    return None


def check_camera_order(measurement: RigMeasurement) -> CalibrationIssue | None:
    """Returns an issue if a side camera is not on its side of the center camera."""
    left_offset, right_offset = measurement.side_offsets
    if left_offset is not None and right_offset is not None and left_offset > 0.1 and right_offset < -0.1:
        return CalibrationIssue(CalibrationIssueType.CAMERAS_SWAPPED)
    if left_offset is not None and left_offset > -0.05:
        return CalibrationIssue(CalibrationIssueType.LEFT_CAMERA_MISPLACED)
    if right_offset is not None and right_offset < 0.05:
        return CalibrationIssue(CalibrationIssueType.RIGHT_CAMERA_MISPLACED)
    return None


def check_steering_column(measurement: RigMeasurement, is_reliable: bool) -> CalibrationIssue | None:
    """Returns an issue if the vehicle does not turn as the steering column says."""
    fit = measurement.fit
    if is_reliable and fit.steering_correlation < 0:
        return CalibrationIssue(CalibrationIssueType.STEERING_NEGATED)
    if fit.texture_score < _MIN_TEXTURE_SCORE:
        return None
    correlation = abs(fit.steering_correlation)
    if abs(measurement.throttle_correlation) > max(_compute_min_correlation(measurement), correlation + 0.2):
        return CalibrationIssue(CalibrationIssueType.STEERING_AND_THROTTLE_SWAPPED)
    is_turning = np.subtract(*np.quantile(fit.observed_shifts, [0.8, 0.2])) > 1
    if correlation < _MAX_UNRELATED_CORRELATION and is_turning:
        return CalibrationIssue(CalibrationIssueType.STEERING_UNRELATED)
    return None


def check_speed_column(measurement: RigMeasurement) -> CalibrationIssue | None:
    """Returns an issue if the speed is not in mph. Only the simulator's scale is known well enough to tell."""
    speed_ratio = measurement.rig.road_scale / SIMULATOR_RIG.road_scale
    if is_simulator_at_any_speed(measurement) and not _is_in_range(speed_ratio, _SIMULATOR_ROAD_SCALE_RANGE):
        return CalibrationIssue(CalibrationIssueType.SPEED_MISMATCH, speed_ratio=speed_ratio)
    return None


def match_simulator_rig(measurement: RigMeasurement) -> Rig | None:
    """Returns the simulator's rig, with any value that the log clearly lacks replaced, or None for another rig."""
    rig = measurement.rig.round_values()
    has_road_scale = _is_in_range(rig.road_scale / SIMULATOR_RIG.road_scale, _SIMULATOR_ROAD_SCALE_RANGE)
    if not (_has_simulator_cameras(measurement) and has_road_scale):
        return None
    fit = measurement.fit
    if abs(fit.steering_correlation) < _OVERRIDE_CORRELATION and len(fit.observed_shifts) < _OVERRIDE_PAIR_COUNT:
        return SIMULATOR_RIG
    gain = rig.turn_scale / SIMULATOR_RIG.turn_scale
    return dataclasses.replace(
        SIMULATOR_RIG,
        full_lock=SIMULATOR_RIG.full_lock * (1 if _is_in_range(gain, _SIMULATOR_GAIN_RANGE) else round(gain, 2)),
        steering_delay=rig.steering_delay if abs(rig.steering_delay) > _SIMULATOR_MAX_DELAY else 0.0,
        steering_trim=rig.steering_trim if abs(rig.steering_trim) > _SIMULATOR_MAX_TRIM else 0.0,
    )


def is_simulator_at_any_speed(measurement: RigMeasurement) -> bool:
    """Tests the road's apparent curvature per unit of steering, which does not depend on the logged speed."""
    rig = measurement.rig
    curvature_scale = rig.road_scale * rig.turn_scale / (SIMULATOR_RIG.road_scale * SIMULATOR_RIG.turn_scale)
    return _has_simulator_cameras(measurement) and _is_in_range(curvature_scale, _SIMULATOR_CURVATURE_SCALE_RANGE)


def _compute_min_correlation(measurement: RigMeasurement) -> float:
    """Returns a steering correlation that the search would not reach by chance with this many pairs."""
    chance_level = 3.8 / math.sqrt(len(measurement.fit.observed_shifts))
    return max(measurement.rig.profile.min_steering_correlation, chance_level)


def _has_simulator_cameras(measurement: RigMeasurement) -> bool:
    expected_offsets = SIMULATOR_RIG.camera_offsets[1:] / SIMULATOR_RIG.camera_height
    tolerances = _SIMULATOR_HORIZON_TOLERANCES
    horizon_tolerance = np.interp(measurement.fit.ground_correlation, list(tolerances), list(tolerances.values()))
    return bool(
        measurement.rig.frame_size == SIMULATOR_RIG.frame_size
        and abs(measurement.rig.horizon_row - SIMULATOR_RIG.horizon_row) < horizon_tolerance
        and all(
            offset is None or abs(offset / expected - 1) < _SIMULATOR_SIDE_OFFSET_TOLERANCE
            for offset, expected in zip(measurement.side_offsets, expected_offsets, strict=True)
        )
    )


def _is_in_range(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] < value < bounds[1]
