"""Measures a rig, and how its vehicle moved, from a sample of one log's frames."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.ground_match import (
    apply_bandpass_filter,
    estimate_horizon_from_flow,
    find_bonnet_row,
    measure_side_camera_offset,
    resize_for_matching,
)
from pipeline.tasks.steering.calibration.motion_fit import FramePairs, MotionFit, compute_rank_correlation, fit_motion
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, FloatArray, Rig
from roadcraft.images import BgrImage

_PAIR_COUNT = 120
_MIN_PAIR_COUNT = 30
_FLOW_PAIR_COUNT = 240
_SIDE_FRAME_COUNT = 12
_PAIR_INTERVAL_SECONDS = 0.1
# A vehicle whose view shifts by more pixels in that time is measured on frames that are closer together.
_MAX_TRACKED_SHIFT = 15
_MIN_SPEED_FRACTION = 0.3  # of the log's top speed

_MOTION_INTERVAL_SECONDS = 0.25
_MOTION_THUMBNAIL_SIZE = (24, 18)
_STATIONARY_CHANGE_FRACTION = 0.08  # of the log's typical change between two thumbnails

# The lateral acceleration in m/s^2 that any car has on a dry road, whether or not the driver used it.
_MIN_GRIP = 4.5
_CURVE_WINDOW_METERS = 12
_SHARPEST_CURVE_QUANTILE = 0.99


class CalibrationLog(NamedTuple):
    """The columns of one log that calibration uses, in driving order."""

    frame_size: tuple[int, int]
    seconds: FloatArray
    has_timestamps: bool  # False if the reader had to assume a frame rate
    steering: FloatArray
    throttle: FloatArray
    speed: FloatArray  # mph
    has_camera: NDArray[np.bool_]  # [rows, 3]
    segments: Sequence[NDArray[np.int64]]  # the row indices of each continuous segment
    read_frame: Callable[[int, int], BgrImage]  # takes a row and a camera


class RigMeasurement(NamedTuple):
    """A measured rig, with the evidence that the checks need."""

    rig: Rig
    fit: MotionFit
    side_offsets: tuple[float | None, ...]  # of the left and right cameras, in camera heights; None if not found
    throttle_correlation: float  # `fit.steering_correlation` with the throttle column in place of the steering


def compute_interval_means(times: FloatArray, values: FloatArray, starts: FloatArray, ends: FloatArray) -> FloatArray:
    """Returns the mean of a step function over each interval. The first and last values extend beyond `times`."""
    padded_times = np.concatenate([times[:1] - 1e3, times, times[-1:] + 1e3]) - times[0]
    areas = np.concatenate([values[:1], values]) * (padded_times[1:] - padded_times[:-1])
    integral = np.concatenate([[0], areas.cumsum()])
    end_integrals = np.interp(ends - times[0], padded_times, integral)
    return (end_integrals - np.interp(starts - times[0], padded_times, integral)) / (ends - starts)


def measure_rig(log: CalibrationLog, fits_lens: bool = False) -> RigMeasurement | None:
    """Returns the rig that the ground's motion implies, or None if `log` has too little driving."""
    if len(log.seconds) < _MIN_PAIR_COUNT:
        return None
    row_gap = max(1, round(_PAIR_INTERVAL_SECONDS / max(float(np.median(np.diff(log.seconds))), 1e-3)))
    measurement = _measure_with_gap(log, row_gap, fits_lens)
    if measurement and row_gap > 1 and np.quantile(np.abs(measurement.fit.observed_shifts), 0.9) > _MAX_TRACKED_SHIFT:
        return _measure_with_gap(log, row_gap // 2, fits_lens)
    return measurement


def measure_horizon_and_bonnet(log: CalibrationLog) -> tuple[float, int] | None:
    """Returns the horizon row and the bonnet row without matching the ground, or None if the frames show neither."""
    rows = _select_pair_rows(log, 1, _FLOW_PAIR_COUNT)
    if len(rows) < _MIN_PAIR_COUNT:
        return None
    first_frames = _read_resized_frames(log, rows)
    bonnet_row = find_bonnet_row(first_frames, apply_bandpass_filter(first_frames))
    horizon_row = estimate_horizon_from_flow(first_frames, _read_resized_frames(log, rows + 1))
    if horizon_row is None or horizon_row > 0.8 * bonnet_row:
        return None
    scale = log.frame_size[0] / len(first_frames[0])
    return round(horizon_row * scale, 1), round(bonnet_row * scale)


def find_moving_rows(log: CalibrationLog) -> NDArray[np.bool_]:
    """Returns a mask of the rows in which the view changes and the throttle is not in reverse."""
    changes = np.zeros(len(log.seconds))
    for segment in log.segments:
        rows = segment[log.has_camera[segment, 0]]
        if len(rows) < 2:
            continue
        step = max(1, round(_MOTION_INTERVAL_SECONDS * len(rows) / np.ptp(log.seconds[rows])))
        sampled_rows = np.unique(np.r_[rows[:-step:step], rows[0], rows[-1]])
        thumbnails = [
            cv2.resize(log.read_frame(row, 0), _MOTION_THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
            for row in sampled_rows
        ]
        differences = np.abs(np.diff(np.array(thumbnails, np.float32), axis=0)).mean(axis=(1, 2, 3))
        changes[segment] = differences[np.clip(np.searchsorted(sampled_rows, segment) - 1, 0, len(differences) - 1)]
    is_moving = changes > _STATIONARY_CHANGE_FRACTION * np.quantile(changes, 0.75)
    # Some motors are wired so that a negative throttle drives forward.
    throttle = np.nan_to_num(log.throttle)
    median_throttle = np.median(throttle[is_moving]) if is_moving.any() else 0
    return is_moving & (throttle * median_throttle >= -0.5 * median_throttle**2)


def compute_cornering_speed(log: CalibrationLog, rig: Rig) -> float:
    """Returns the mph at which the log's sharpest curves need no more grip than the driver demonstrated."""
    speeds = log.speed * METERS_PER_SECOND_PER_MPH
    distances = np.r_[0, np.cumsum(speeds[:-1] * np.clip(np.diff(log.seconds), 0, 0.5))]
    window = (distances - _CURVE_WINDOW_METERS / 2, distances + _CURVE_WINDOW_METERS / 2)
    curvatures = np.abs(compute_interval_means(distances, rig.compute_curvature(log.steering), *window))
    grip = max(_MIN_GRIP, np.quantile(curvatures * speeds**2, _SHARPEST_CURVE_QUANTILE))
    max_curvature = max(np.quantile(curvatures, _SHARPEST_CURVE_QUANTILE), 1e-4)
    return float(np.sqrt(grip / max_curvature) / METERS_PER_SECOND_PER_MPH)


def _select_pair_rows(log: CalibrationLog, row_gap: int, count: int) -> NDArray[np.int64]:
    """Returns the first rows of up to `count` pairs: half spread evenly, and half in proportion to the steering."""
    rows = np.concatenate([segment[:-row_gap] for segment in log.segments])
    is_moving = log.speed[rows] > _MIN_SPEED_FRACTION * np.quantile(log.speed, 0.9)
    rows = rows[is_moving & log.has_camera[rows, 0] & log.has_camera[rows + row_gap, 0]]
    if len(rows) <= count:
        return rows
    magnitudes = np.abs(log.steering[rows] - np.median(log.steering[rows])) + 1e-9
    cumulative_weights = np.cumsum(1 / len(rows) + magnitudes / magnitudes.sum()) / 2
    return rows[np.unique(np.searchsorted(cumulative_weights, (np.arange(count) + 0.5) / count))]


def _read_resized_frames(log: CalibrationLog, rows: NDArray[np.int64], camera: int = 0) -> list[BgrImage]:
    return [resize_for_matching(log.read_frame(row, camera)) for row in rows]


def _measure_with_gap(log: CalibrationLog, row_gap: int, fits_lens: bool) -> RigMeasurement | None:
    rows = _select_pair_rows(log, row_gap, _PAIR_COUNT)
    if len(rows) < _MIN_PAIR_COUNT:
        return None
    later_rows = rows + row_gap
    first_frames = _read_resized_frames(log, rows)
    starts = log.seconds[rows]
    ends = log.seconds[later_rows]
    pairs = FramePairs(
        first_frames=apply_bandpass_filter(first_frames),
        second_frames=apply_bandpass_filter(_read_resized_frames(log, later_rows)),
        meters=(log.speed[rows] + log.speed[later_rows]) / 2 * METERS_PER_SECOND_PER_MPH * (ends - starts),
        get_steering=lambda delay: compute_interval_means(log.seconds, log.steering, starts - delay, ends - delay),
    )
    fit = fit_motion(pairs, find_bonnet_row(first_frames, pairs.first_frames), fits_lens)

    def measure_offset(camera: int) -> float | None:
        indices = np.flatnonzero(log.has_camera[rows, camera])
        indices = indices[:: 1 + len(indices) // _SIDE_FRAME_COUNT]
        if not len(indices):
            return None
        center_frames = [first_frames[index] for index in indices]
        side_frames = _read_resized_frames(log, rows[indices], camera)
        return measure_side_camera_offset(center_frames, side_frames, fit.rig.horizon_row, fit.rig.bonnet_row)

    left_offset = measure_offset(1)
    right_offset = measure_offset(2)
    rig = dataclasses.replace(
        fit.rig.resize_frame(*log.frame_size),
        left_camera=abs(left_offset or 0) * fit.rig.camera_height or Rig.left_camera,
        right_camera=abs(right_offset or 0) * fit.rig.camera_height or Rig.right_camera,
    )
    throttle_correlation = compute_rank_correlation(fit.observed_shifts, np.nan_to_num(log.throttle[rows]))
    return RigMeasurement(rig, fit, (left_offset, right_offset), throttle_correlation)
