"""Splits a recording's rows into training and validation, and computes their sampling weights and labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.diagnostics import format_truncated_list
from pipeline.tasks.steering.calibration.measurement import compute_interval_means
from pipeline.tasks.steering.config import RowSamplingConfig
from pipeline.tasks.steering.data.recording import Recording
from pipeline.tasks.steering.data.takeovers import RowRole
from pipeline.tasks.steering.sim.incidents import Incident
from pipeline.tasks.steering.sim.replay import Segment
from roadcraft.errors import UserError

STRAIGHT_THRESHOLD = 0.005  # A smaller absolute steering value counts as straight.
# For a full-size car, the path is long enough to brake for a hairpin from the simulator's top speed.
PATH_STEP_COUNT = 6
PATH_STEP_METERS = 5.0

# A person who corrects a model responds to a frame about this much later.
REACTION_SECONDS = 0.3
# Corrections show what the model gets wrong, so they are sampled more than other driving of the same length.
_CORRECTION_WEIGHT = 2

_MIN_ROW_COUNT = 20
_MIN_VALIDATION_ROWS = 6
_MIN_BLOCK_COUNT = 3
_MIN_BLOCK_ROWS = 60
# Block positions advance by this fraction of a period, so that they never keep step with the laps.
_GOLDEN_RATIO_FRACTION = 0.618034
# The rows on each side of a validation block that are too similar to it to train on.
_GUARD_ROWS = 10
# These exclude a throttle that was touched by accident.
_THROTTLE_QUANTILES = (0.02, 0.98)
# The throttle falls toward the driver's lowest, within these fractions: a model car stalls on much less than that.
SLOWDOWN_RANGE = (0.1, 0.3)
_FULL_SLOWDOWN_QUANTILE = 0.9
_MIN_FULL_SLOWDOWN_RADIANS = 0.1


class RowSplit(NamedTuple):
    """Masks of the training and validation rows, and each row's sampling weight."""

    is_training: NDArray[np.bool_]
    is_validation: NDArray[np.bool_]
    weights: NDArray[np.float64]


def split_rows(
    recording: Recording, validation_fraction: float, config: RowSamplingConfig, incidents: Sequence[Incident] = ()
) -> RowSplit:
    """Returns the split, in which validation rows, a model's lead-ins and `incidents` have a weight of 0.

    Corrections are all trained on, and do not move the other rows between the two sets.
    """
    is_training = ~recording.is_lead_in
    if not is_training.any():
        raise UserError(f"a model steered all {len(recording):,} rows; take over through the bridge to correct it")
    is_validation = np.zeros(len(recording), bool)
    is_reference = recording.find_reference_rows()
    is_training[is_reference], is_validation[is_reference] = select_validation_rows(
        recording.select(is_reference), validation_fraction, config.has_stable_split
    )
    weights = np.zeros(len(recording))
    weights[is_training] = compute_row_weights(recording.select(is_training), config)
    for incident in incidents:
        weights[incident.rows] = 0
    for log_name, factor in _compute_log_factors(recording, weights, config).items():
        weights[recording.log_name == log_name] *= factor
    if not weights.any():
        raise UserError(
            f"all {is_training.sum():,} training rows have a sampling weight of 0 (--least_speed={config.min_speed:g}, "
            f"--zero_weight={config.zero_weight:g}, --weights={','.join(config.weights)}); does the car move?"
        )
    return RowSplit(is_training, is_validation, weights)


def select_validation_rows(
    recording: Recording, fraction: float, is_stable: bool = True
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns masks of the training rows and of the validation rows, which depend on no seed.

    If `is_stable`, each period of a log's lines has one validation block. A row's side then depends on its line number
    alone, and stays the same under --exclude and when laps or logs are added. Otherwise, and for data that is too short
    to get its `fraction` that way, the blocks are spaced evenly over the rows.
    """
    row_count = len(recording)
    if row_count < _MIN_ROW_COUNT:
        raise UserError(f"{row_count} rows are too few to train on; record a few laps (at least {_MIN_ROW_COUNT} rows)")
    block_rows = recording.rig.profile.validation_block_rows
    period = round(block_rows / fraction)
    period_indices, positions = np.divmod(recording.line_number, period)
    phases = (0.5 + period_indices * _GOLDEN_RATIO_FRACTION) % 1
    positions = positions - np.round(phases * (period - block_rows - 2 * _GUARD_ROWS)) - _GUARD_ROWS
    is_validation = (positions >= 0) & (positions < block_rows)
    if is_stable and fraction / 3 <= is_validation.mean() <= (1 + fraction) / 2:
        return (positions < -_GUARD_ROWS) | (positions >= block_rows + _GUARD_ROWS), is_validation
    return _select_evenly_spaced_blocks(recording, fraction)


def _select_evenly_spaced_blocks(recording: Recording, fraction: float) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    row_count = len(recording)
    target_count = max(round(row_count * fraction), _MIN_VALIDATION_ROWS)
    block_count = round(target_count / recording.rig.profile.validation_block_rows)
    block_count = max(block_count, min(_MIN_BLOCK_COUNT, target_count // _MIN_BLOCK_ROWS), 1)
    guard_rows = min(_GUARD_ROWS, row_count // 40)
    is_training = np.ones(row_count, bool)
    is_validation = np.zeros(row_count, bool)

    def add_block(middle: float, length: int) -> None:
        start = round(middle - length / 2)
        is_validation[start : start + length] = True
        is_training[max(0, start - guard_rows) : start + length + guard_rows] = False

    for index in range(block_count):
        add_block((index + 0.5) * row_count / block_count, target_count // block_count)
    for log_name in recording.rigs:
        rows = np.flatnonzero(recording.log_name == log_name)
        if len(rows) * fraction >= _MIN_BLOCK_ROWS and not is_validation[rows].any():
            add_block(rows.mean(), round(len(rows) * fraction))
    return is_training, is_validation


def smooth_steering(recording: Recording, std_seconds: float) -> NDArray[np.float64]:
    """Returns the steering with key presses averaged into a steady angle, by a Gaussian within each segment."""
    smoothed = recording.steering.copy()
    if not std_seconds:
        return smoothed
    for rows in recording.find_segments():
        if len(rows) > 1:
            std_rows = std_seconds / np.median(np.diff(recording.seconds[rows]))
            radius = min(round(3 * std_rows), len(rows))
            kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / std_rows) ** 2)
            window = slice(radius, radius + len(rows))
            weighted_sums = np.convolve(recording.steering[rows], kernel)[window]
            smoothed[rows] = weighted_sums / np.convolve(np.ones(len(rows)), kernel)[window]
    return smoothed


def compensate_reaction_time(recording: Recording) -> NDArray[np.float64]:
    """Returns the steering, in which each row of a correction has the value from `REACTION_SECONDS` later.

    That also discards the start of a takeover, while the steering is still partly the model's.
    """
    steering = recording.steering.copy()
    for rows in recording.find_segments(np.isin(recording.role, (RowRole.CORRECTION, RowRole.TAKEOVER))):
        corrected_rows = rows[recording.role[rows] == RowRole.CORRECTION]
        response_seconds = recording.seconds[corrected_rows] + REACTION_SECONDS
        steering[corrected_rows] = np.interp(response_seconds, recording.seconds[rows], recording.steering[rows])
    return steering


def compute_steering_labels(recording: Recording, std_seconds: float) -> NDArray[np.float64]:
    """Returns the steering to learn from training rows: compensated for reaction time, and smoothed."""
    return smooth_steering(replace(recording, steering=compensate_reaction_time(recording)), std_seconds)


def compute_row_weights(recording: Recording, config: RowSamplingConfig) -> NDArray[np.float64]:
    """Returns each row's relative sampling weight, from its speed and its steering."""
    steering = recording.steering
    weights = np.where(recording.speed < config.min_speed, 0.0, 1.0)
    if config.max_run_length:
        rows = np.arange(len(steering))
        run_starts = np.maximum.accumulate(np.where(np.diff(steering, prepend=np.inf) != 0, rows, 0))
        weights[rows - run_starts >= config.max_run_length] = 0
    is_zero = (weights > 0) & (steering == 0)
    is_nonzero = (weights > 0) & (steering != 0)
    if config.cap_zeros and is_zero.any() and is_nonzero.any():
        weights[is_zero] *= min(1, np.unique(steering[is_nonzero], return_counts=True)[1].max() / is_zero.sum())
    weights[np.abs(smooth_steering(recording, config.smoothing_seconds)) < STRAIGHT_THRESHOLD] *= config.zero_weight
    return weights


def compute_throttle_range(throttle: NDArray[np.float64]) -> tuple[float, float, float] | None:
    """Returns the minimum, mean and maximum without outliers, or None if no throttle was recorded."""
    recorded = throttle[np.isfinite(throttle)]
    if not len(recorded):
        return None
    low, high = np.quantile(recorded, _THROTTLE_QUANTILES)
    return round(float(low), 4), round(float(recorded.clip(low, high).mean()), 4), round(float(high), 4)


def compute_path_headings(recording: Recording, step_meters: float) -> NDArray[np.float64]:
    """Returns [rows, PATH_STEP_COUNT]: each step's heading on the path ahead, relative to the car; NaN past its end."""
    path_headings = np.full((len(recording), PATH_STEP_COUNT), np.nan)
    for rows in recording.find_segments(recording.speed > 0):
        if len(rows) < 2:
            continue
        segment = Segment(recording, rows)
        turns = segment.step_meters * segment.curvatures
        distances = np.r_[0, np.cumsum(segment.step_meters)]
        headings = np.r_[0, np.cumsum(turns)]
        step_ends = distances[:, None] + step_meters * np.arange(1, PATH_STEP_COUNT + 1)
        means = compute_interval_means(distances[:-1], headings[:-1] + turns / 2, step_ends - step_meters, step_ends)
        path_headings[rows] = np.where(step_ends <= distances[-1], means - headings[:, None], np.nan)
    return path_headings


def compute_curve_sharpness(path_headings: Any) -> Any:
    """Returns the radians by which each path turns over its first four steps, from an array or a tensor."""
    return abs(path_headings[:, 3] - path_headings[:, 0])


def compute_curve_slowdown(
    throttle_range: tuple[float, float, float], path_headings: NDArray[np.float64]
) -> tuple[float, float] | None:
    """Returns the fraction by which the throttle falls in the sharpest curves of `path_headings`, and their sharpness.

    Most drivers hold one throttle, so a network cannot learn this from them. None if there is no forward driving.
    """
    low, mean, _ = throttle_range
    sharpness = compute_curve_sharpness(path_headings)
    sharpness = sharpness[np.isfinite(sharpness)]
    if mean <= 0 or not len(sharpness):
        return None
    full_sharpness = max(float(np.quantile(sharpness, _FULL_SLOWDOWN_QUANTILE)), _MIN_FULL_SLOWDOWN_RADIANS)
    return round(float(np.clip(1 - low / mean, *SLOWDOWN_RANGE)), 3), round(full_sharpness, 3)


def _compute_log_factors(
    recording: Recording, weights: NDArray[np.float64], config: RowSamplingConfig
) -> dict[str, float]:
    totals = {
        log_name: float(weights[recording.log_name == log_name].sum()) for log_name in dict.fromkeys(recording.log_name)
    }
    factors = dict.fromkeys(totals, 1.0)
    if config.balances_sources:
        # Corrections are one source, however many drives they were saved from.
        correction_logs = recording.find_correction_logs()
        totals |= dict.fromkeys(correction_logs, sum(totals[log_name] for log_name in correction_logs))
        factors = {log_name: (max(totals.values()) / max(total, 1)) ** 0.5 for log_name, total in totals.items()}
        for log_name in correction_logs:
            factors[log_name] *= _CORRECTION_WEIGHT
    for text in config.weights:
        match = re.fullmatch(r"(.+):(\d{1,6}(?:\.\d*)?|\.\d+)", text)
        if not match:
            raise UserError(f"--weights takes a part of a log's path and a number, as in jungle:3; got {text!r}")
        log_names = recording.match_logs(match[1])
        if not log_names:
            raise UserError(f"--weights={text} matches none of the logs: {format_truncated_list(factors)}")
        for log_name in log_names:
            factors[log_name] *= float(match[2])
    return factors
