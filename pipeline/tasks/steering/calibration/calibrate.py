"""Chooses a log's rig from its measurement, the simulator's known values and the user's flags."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.tasks.steering.calibration.checks import (
    CalibrationIssue,
    CalibrationIssueType,
    check_camera_order,
    check_reliability,
    check_speed_column,
    check_steering_column,
    is_simulator_at_any_speed,
    match_simulator_rig,
)
from pipeline.tasks.steering.calibration.measurement import (
    CalibrationLog,
    RigMeasurement,
    compute_cornering_speed,
    find_moving_rows,
    measure_horizon_and_bonnet,
    measure_rig,
)
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, FloatArray, Rig

RigOverrides = Mapping[str, Any]  # the values of the rig's fields that flags set

# Close to the median of the Donkeycars that were measured, with a high horizon so that the crop loses no road.
_DEFAULT_MODEL_CAR_RIG = Rig(160, 120, 120, 75, 28, wheelbase=1.8, steering_delay=0.2, barrel=0.25, nominal_speed=13)
_PLACEHOLDER_MPH = 20.0  # the speed at which a log without a usable one is measured
_MAX_MODEL_CAR_MPH = 10.0
_MAX_MODEL_CAR_ROAD_SCALE = 0.18
# Flags are rejected at this multiple of the tolerance within which two rigs count as equal.
_CONTRADICTION_TOLERANCE = 3


class RigSource(enum.StrEnum):
    """Where a rig's values come from. The values are those of `rig.source` in --json."""

    SIMULATOR = "simulator"
    MEASURED = "measured"
    BUILTIN = "built-in"
    ASSUMED = "assumed"  # defaults, apart from the horizon and the bonnet where those could be measured


class Calibration(NamedTuple):
    """The rig of one log, and what calibration found out about it."""

    rig: Rig
    source: RigSource
    uncertainty: CalibrationIssue | None = None  # why no verdict can rest on this rig
    inconsistency: CalibrationIssue | None = None  # how the frames contradict the log or the flags
    steering_delay: float | None = None  # as measured, even where the rig keeps a known value
    cornering_speed: float = math.inf  # mph
    speeds: FloatArray | None = None  # mph at this rig's scale, where the log has no speed or a model car's


def calibrate(log: CalibrationLog, overrides: RigOverrides) -> Calibration:
    """Measures the rig of `log`, checks the log against it, and applies `overrides`."""
    rows_with_speed = np.flatnonzero(np.isfinite(log.speed))
    if len(rows_with_speed) < len(log.speed) / 2:
        return _calibrate_without_scale(log, _PLACEHOLDER_MPH * find_moving_rows(log), overrides)
    log = log._replace(speed=np.interp(np.arange(len(log.speed)), rows_with_speed, log.speed[rows_with_speed]))
    median_speed = np.median(np.r_[log.speed[log.speed > 0], 0])
    if 0 < median_speed < _MAX_MODEL_CAR_MPH:
        speeds = log.speed * _PLACEHOLDER_MPH / median_speed
        measurement = measure_rig(log._replace(speed=speeds))
        if measurement and measurement.rig.road_scale * median_speed / _PLACEHOLDER_MPH < _MAX_MODEL_CAR_ROAD_SCALE:
            return _calibrate_without_scale(log, speeds, overrides)
    return _resolve_calibration(log, measure_rig(log), overrides, log.speed)


def assume_calibration(log: CalibrationLog, overrides: RigOverrides, uncertainty: CalibrationIssue) -> Calibration:
    """Returns the default rig for the frame size of `log`: a model car's if it has another shape and no speed."""
    rig = SIMULATOR_RIG.resize_frame(*log.frame_size)
    if not rig.has_shape_of(SIMULATOR_RIG):
        if not np.isfinite(log.speed).any():
            rig = _DEFAULT_MODEL_CAR_RIG.resize_frame(*log.frame_size)
        rig = dataclasses.replace(rig, bonnet_row=rig.height)
    if rig.profile.is_scale_normalized:
        return Calibration(_normalize_scale(rig, overrides), RigSource.ASSUMED, uncertainty)
    return Calibration(dataclasses.replace(rig, **overrides), RigSource.ASSUMED, uncertainty)


def _calibrate_partially(
    log: CalibrationLog, speeds: FloatArray, overrides: RigOverrides, uncertainty: CalibrationIssue
) -> Calibration:
    """Returns the default rig with the horizon and the bonnet that the frames show, which decide the crop."""
    calibration = assume_calibration(log, overrides, uncertainty)
    rows = measure_horizon_and_bonnet(log._replace(speed=speeds))
    if rows is None:
        return calibration
    horizon_row, bonnet_row = rows
    if calibration.rig.frame_size == SIMULATOR_RIG.frame_size:
        is_simulator = not dataclasses.replace(SIMULATOR_RIG, horizon_row=horizon_row).find_difference(SIMULATOR_RIG)
        if is_simulator:
            return calibration
    return assume_calibration(log, {"horizon_row": horizon_row, "bonnet_row": bonnet_row, **overrides}, uncertainty)


def _calibrate_without_scale(log: CalibrationLog, speeds: FloatArray, overrides: RigOverrides) -> Calibration:
    """Calibrates from `speeds` that are correct up to a factor, which follows from fixing the camera's height."""
    placeholder_log = log._replace(speed=speeds)
    measurement = measure_rig(placeholder_log) if log.frame_size == SIMULATOR_RIG.frame_size else None
    if measurement and not check_reliability(measurement) and is_simulator_at_any_speed(measurement):
        scaled_log = log._replace(speed=speeds * SIMULATOR_RIG.road_scale / measurement.rig.road_scale)
        calibration = _resolve_calibration(scaled_log, measure_rig(scaled_log), overrides, speeds)
        if calibration.source is RigSource.SIMULATOR:
            return calibration._replace(speeds=scaled_log.speed)

    measurement = measure_rig(placeholder_log, fits_lens=True)
    if measurement:
        # A tight turn would need more lock than wheels have, so it is attributed to a short wheelbase.
        rig = dataclasses.replace(
            measurement.rig,
            nominal_speed=_PLACEHOLDER_MPH,
            full_lock=SIMULATOR_RIG.full_lock,
            wheelbase=math.radians(SIMULATOR_RIG.full_lock) / measurement.rig.steering_gain,
        )
        measurement = measurement._replace(rig=_normalize_scale(rig, {}))
    calibration = _resolve_calibration(log, measurement, overrides, speeds)
    if calibration.source is RigSource.ASSUMED:
        return calibration
    return calibration._replace(speeds=speeds * calibration.rig.nominal_speed / _PLACEHOLDER_MPH)


def _resolve_calibration(
    log: CalibrationLog, measurement: RigMeasurement | None, overrides: RigOverrides, speeds: FloatArray
) -> Calibration:
    """Checks `measurement`, and combines it with `overrides`. `speeds` only tells the rows in which the car moves."""
    if not measurement:
        return assume_calibration(log, overrides, CalibrationIssue(CalibrationIssueType.TOO_LITTLE_DRIVING))
    uncertainty = check_reliability(measurement)
    inconsistency = check_camera_order(measurement) or check_steering_column(measurement, is_reliable=not uncertainty)
    if uncertainty:
        return _calibrate_partially(log, speeds, overrides, uncertainty)._replace(inconsistency=inconsistency)

    simulator_rig = None
    cornering_speed = math.inf
    if measurement.rig.profile.is_scale_normalized:
        rig = _normalize_scale(measurement.rig, overrides)
    else:
        simulator_rig = match_simulator_rig(measurement)
        rig = _apply_overrides(simulator_rig or measurement.rig.round_values(), overrides)
        cornering_speed = compute_cornering_speed(log, rig)
        keeps_simulator_camera = all(
            overrides.get(name) in (None, getattr(SIMULATOR_RIG, name)) for name in ("focal_length", "camera_height")
        )
        if keeps_simulator_camera and log.has_timestamps:
            inconsistency = inconsistency or check_speed_column(measurement)

    if overrides and (difference := rig.find_difference(measurement.rig, _CONTRADICTION_TOLERANCE)):
        inconsistency = inconsistency or CalibrationIssue(
            CalibrationIssueType.FLAGS_CONTRADICTED, difference=difference
        )
    elif overrides and (difference := rig.find_difference(simulator_rig or measurement.rig)):
        uncertainty = CalibrationIssue(CalibrationIssueType.FLAGS_DIFFER, difference=difference)
    source = RigSource.SIMULATOR if simulator_rig else RigSource.MEASURED
    steering_delay = measurement.rig.round_values().steering_delay
    return Calibration(rig, source, uncertainty, inconsistency, steering_delay, cornering_speed)


def _normalize_scale(rig: Rig, overrides: RigOverrides) -> Rig:
    """Applies `overrides`, whose lengths are the real vehicle's, and scales to the simulator's camera height."""
    rig = _apply_overrides(rig, {name: value for name, value in overrides.items() if name == "focal_length"})
    rig = rig.scale_to_camera_height(overrides.get("camera_height", SIMULATOR_RIG.camera_height))
    return _apply_overrides(rig, overrides).scale_to_camera_height(SIMULATOR_RIG.camera_height).round_values()


def _apply_overrides(rig: Rig, overrides: RigOverrides) -> Rig:
    """Frames determine only products of these values, so overriding one factor adjusts the others."""
    lens_scale = 1
    if "focal_length" in overrides:
        lens_scale = overrides["focal_length"] / rig.focal_length
    elif "camera_height" in overrides:
        lens_scale = rig.camera_height / overrides["camera_height"]
    vehicle_scale = 1
    if "full_lock" in overrides:
        vehicle_scale = overrides["full_lock"] * lens_scale / rig.full_lock
    elif "wheelbase" in overrides:
        vehicle_scale = overrides["wheelbase"] / rig.wheelbase
    implied = {
        "focal_length": rig.focal_length * lens_scale,
        **{name: getattr(rig, name) / lens_scale for name in ("camera_height", "left_camera", "right_camera")},
        "wheelbase": rig.wheelbase * vehicle_scale,
        "full_lock": rig.full_lock * vehicle_scale / lens_scale,
    }
    return dataclasses.replace(rig, **{**implied, **overrides})
