"""Finds where a recorded driver crashed, turned round, left the road or swerved."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.measurement import compute_interval_means
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, FloatArray
from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.data.takeovers import RowRole
from roadcraft.concurrency import map_parallel

# An incident includes the error that led to it. What follows it is a recovery, which is worth learning.
_LEADING_SECONDS = 1.5
_TRAILING_SECONDS = 0.3
# No brake loses this much speed in this time.
_CRASH_MPH = 9
_CRASH_SECONDS = 0.25
_LOW_SPEED_FRACTION = 0.15
_FULL_LOCK_THRESHOLD = 0.8
_TINT_INTERVAL_SECONDS = 0.4
# Grass, sand and earth have less blue than a road, and shade has more. This is the logarithm of that ratio.
_OFF_ROAD_TINT = 0.3
_MAX_OFF_ROAD_FRACTION = 0.25  # Above this, the tint is treated as the segment's road surface.
# A swerve exceeds both of these to each side in turn: a lateral acceleration in m/s^2, and a multiple of the local
# RMS acceleration, which distinguishes it from the curves of a winding road.
_SWERVE_ACCELERATION = 5.0
_SWERVE_RMS_FACTOR = 2.5
_SWERVE_SECONDS = 1.5
_RMS_WINDOW_SECONDS = 15


class IncidentType(enum.StrEnum):
    """The values are those of `kind` in `describe --json`."""

    CRASH = "a crash"
    STUCK = "turning round, or stuck"
    OFF_ROAD = "off the road"
    SWERVE = "a swerve"


class Incident(NamedTuple):
    """Consecutive rows of driving that should not be imitated."""

    type: IncidentType
    rows: NDArray[np.int64]
    peak_row: int  # the row that shows it best


def find_incidents(recording: Recording) -> list[Incident]:
    """Returns disjoint incidents in driving order. A log needs a speed in every row to have any.

    A model's lead-in has none. A correction has only crashes, since leaving the verge or swerving back is its purpose.
    """
    incidents = []
    is_searched = (recording.images[:, CENTER] != "") & ~recording.is_lead_in
    for log_name in dict.fromkeys(recording.log_name):
        rows = np.flatnonzero((recording.log_name == log_name) & is_searched)
        if len(rows) and np.isfinite(recording.speed[rows]).all():
            for incident in _find_log_incidents(recording.select(rows)):
                incidents.append(Incident(incident.type, rows[incident.rows], rows[incident.peak_row]))
    return incidents


def _find_log_incidents(log: Recording) -> Iterator[Incident]:
    segments = [rows for rows in log.find_segments() if len(rows) > 2]
    typical_speed = float(np.quantile(log.speed, 0.75))
    is_off_road = _find_off_road_rows(log, segments)
    for rows in segments:
        times = log.seconds[rows]
        speed = log.speed[rows]
        speed_loss = speed - np.interp(times + _CRASH_SECONDS, times, speed)
        has_accelerated = np.maximum.accumulate(speed) > 3 * _LOW_SPEED_FRACTION * typical_speed
        is_slow = has_accelerated & (speed < _LOW_SPEED_FRACTION * typical_speed)
        is_at_full_lock = np.abs(_compute_moving_mean(times, log.steering[rows], -0.5, 0.5)) > _FULL_LOCK_THRESHOLD
        masks = {
            IncidentType.CRASH: (speed_loss > _CRASH_MPH) & log.rig.profile.detects_crashes,
            IncidentType.STUCK: is_slow & is_at_full_lock,
            IncidentType.OFF_ROAD: is_off_road[rows],
            IncidentType.SWERVE: _find_swerves(times, log.rig.compute_curvature(log.steering[rows]), speed),
        }
        for incident_type in masks.keys() - {IncidentType.CRASH}:
            masks[incident_type] &= log.role[rows] != RowRole.CORRECTION
        is_detected = np.any(list(masks.values()), axis=0)
        is_adjacent = _compute_moving_mean(times, is_detected, -_TRAILING_SECONDS, _LEADING_SECONDS) > 1e-6
        indices = np.flatnonzero(is_detected | is_adjacent)
        if not len(indices):
            continue
        for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
            incident_type = next(incident_type for incident_type, mask in masks.items() if mask[run].any())
            detected = run[masks[incident_type][run]]
            yield Incident(incident_type, rows[run], int(rows[detected[len(detected) // 2]]))


def _find_swerves(times: FloatArray, curvatures: FloatArray, speed: FloatArray) -> NDArray[np.bool_]:
    """Returns a mask of the rows in which the car accelerates hard to one side, and soon afterwards to the other."""
    acceleration = _compute_moving_mean(times, curvatures, -0.2, 0.2) * (speed * METERS_PER_SECOND_PER_MPH) ** 2
    rms = np.sqrt(_compute_moving_mean(times, acceleration**2, -_RMS_WINDOW_SECONDS, _RMS_WINDOW_SECONDS).clip(0))
    threshold = np.maximum(_SWERVE_ACCELERATION, _SWERVE_RMS_FACTOR * rms)
    is_left = -acceleration > threshold
    is_right = acceleration > threshold
    precedes_left = _compute_moving_mean(times, is_left, 0, _SWERVE_SECONDS) > 1e-6
    precedes_right = _compute_moving_mean(times, is_right, 0, _SWERVE_SECONDS) > 1e-6
    return (is_left & precedes_right) | (is_right & precedes_left)


def _compute_moving_mean(times: FloatArray, values: FloatArray, start: float, end: float) -> FloatArray:
    """Returns the mean of `values` from `start` to `end` seconds after each time."""
    return compute_interval_means(times, values.astype(float), times + start, times + end)


def _find_off_road_rows(log: Recording, segments: list[NDArray[np.int64]]) -> NDArray[np.bool_]:
    """Returns a mask of the rows in which the ground just ahead has less blue than in the rest of the log."""
    is_off_road = np.zeros(len(log), bool)
    if not segments:
        return is_off_road
    rig = log.rig
    top = round(rig.bonnet_row - 0.45 * (rig.bonnet_row - rig.horizon_row))
    ground_ahead = np.s_[top : rig.bonnet_row : 3, rig.width * 3 // 8 : rig.width * 5 // 8 : 3]

    def measure_tint(row: int) -> float:
        blue, green, red = np.median(log.read_frame(row)[ground_ahead].reshape(-1, 3), axis=0) + 10
        return float(np.log((red + green) / 2 / blue))

    samples = [rows[np.unique(log.seconds[rows] // _TINT_INTERVAL_SECONDS, return_index=True)[1]] for rows in segments]
    sampled_rows = np.concatenate(samples)
    tints = np.array(map_parallel(measure_tint, sampled_rows.tolist()))
    is_tinted = tints > np.median(tints) + _OFF_ROAD_TINT
    for rows, segment_samples in zip(segments, samples, strict=True):
        is_sample_tinted = is_tinted[np.searchsorted(sampled_rows, segment_samples)]
        if is_sample_tinted.mean() < _MAX_OFF_ROAD_FRACTION:
            is_off_road[rows] = is_sample_tinted[np.searchsorted(segment_samples, rows, side="right") - 1]
    return is_off_road
