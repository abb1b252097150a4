"""Fits the rig under which the logged speed and steering best explain the ground's motion between frames.

A grid search is followed by coordinate ascent on all parameters. Fitting them to the log, and not to each pair of
frames separately, makes a road measurable even if it shows nothing but lines.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.tasks.steering.calibration.ground_match import MATCH_WIDTH, GroundMatcher, find_peak, make_forward_mapping
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, FloatArray, PixelMapping, Rig

_HORIZON_PAIR_COUNT = 24
_MAX_SHIFT = 20  # pixels
# The grid search's values: the advance per pair, the delay in seconds, and the shift in pixels in a sharp curve.
_ADVANCES = np.geomspace(0.0007, 0.04, 24)
_DELAYS = np.arange(-0.6, 1.01, 0.1)
_TURN_SHIFTS = np.r_[-np.geomspace(_MAX_SHIFT, 0.5, 24), 0, np.geomspace(0.5, _MAX_SHIFT, 24)]
# A fit with a higher steering correlation is final. Otherwise it is restarted until one exceeds the second value.
_FINAL_CORRELATION = 0.8
_ACCEPTABLE_CORRELATION = 0.7
_STEP_SIZES = {
    "horizon_row": 1.0,
    "log_flow": 0.1,
    "log_curvature": 0.15,
    "lever_arm": 0.7,
    "delay": 0.05,
    "trim": 0.012,
    "smoothing": 0.06,
}
_LENS_STEP_SIZES = {"focal_length": 12.0, "barrel": 0.08}
_BOUNDS = {"lever_arm": (-0.5, 1.8), "smoothing": (0, 0.4), "focal_length": (55, 170), "barrel": (0, 0.4)}
_INITIAL_FOCAL_LENGTH = 85.0


class FramePairs(NamedTuple):
    """Filtered frames that are a short time apart, and the driving between them."""

    first_frames: FloatArray
    second_frames: FloatArray
    meters: FloatArray
    get_steering: Callable[[float], FloatArray]  # the mean steering of each pair, as logged that many seconds earlier


class MotionFit(NamedTuple):
    """A fitted rig and the evidence for it."""

    rig: Rig  # for frames of the pairs' size
    ground_correlation: float  # the mean over the pairs, from -1 to 1
    texture_score: float  # how much of that is lost at a third of the speed; lines along the road lose none
    observed_shifts: FloatArray  # each pair's horizontal motion in pixels
    steering_correlation: float  # of those shifts with the steering's prediction; negative if the sign is reversed


class _FitParameters(NamedTuple):
    """The parameterization is chosen so that each value has little effect on the others' optimum."""

    horizon_row: float
    log_flow: float  # of the rows that the middle of the ground moves per meter
    log_curvature: float  # of the apparent curvature of a road that one unit of steering follows
    lever_arm: float  # meters from the vehicle's center of rotation to the camera
    delay: float
    trim: float
    smoothing: float  # seconds on each side of the delay, over which the vehicle averages key presses
    focal_length: float = 0  # 0 derives it with `_estimate_focal_length`
    barrel: float = 0


def fit_motion(pairs: FramePairs, bonnet_row: int, fits_lens: bool) -> MotionFit:
    """Returns the best fit. The lens is a typical one unless `fits_lens` is set."""

    def fit_from(horizon_row: float) -> MotionFit:
        return _fit_from_horizon(horizon_row, pairs, bonnet_row, fits_lens)

    fit = fit_from(_search_horizon(pairs, bonnet_row))
    if abs(fit.steering_correlation) > _FINAL_CORRELATION:
        return fit
    # The first horizon is approximate, and may have misled the search.
    fit = max(fit, fit_from(fit.rig.horizon_row), key=lambda candidate: abs(candidate.steering_correlation))
    # On a floor without texture it can be far out.
    restarts = (fit_from(fraction * bonnet_row) for fraction in (0.4, 0.2))
    for candidate in itertools.chain([fit], restarts):
        if abs(candidate.steering_correlation) > _ACCEPTABLE_CORRELATION:
            return candidate
    return fit


def compute_rank_correlation(first: FloatArray, second: FloatArray) -> float:
    """Returns Spearman's correlation, which is robust to a few mismatched pairs, or 0 if either input is constant."""
    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    ranks = [
        np.searchsorted(np.sort(values), values, "left") + np.searchsorted(np.sort(values), values, "right")
        for values in (first, second)
    ]
    return float(np.corrcoef(np.array(ranks))[0, 1])


def _search_horizon(pairs: FramePairs, bonnet_row: int) -> float:
    """Returns an approximate horizon row from the straightest pairs, each at the speed that fits it best."""
    steering = pairs.get_steering(0.1)
    indices = np.argsort(np.abs(steering - np.median(steering)))[:_HORIZON_PAIR_COUNT]
    rows = (round(0.7 * bonnet_row), bonnet_row)
    matcher = GroundMatcher(pairs.first_frames[indices], pairs.second_frames[indices], rows)
    horizon_rows = np.linspace(0, 0.68 * bonnet_row, 12)
    scores = []
    for horizon_row in horizon_rows:
        mappings = (make_forward_mapping(horizon_row, advance) for advance in _ADVANCES[4::2])
        correlations = [matcher.correlate_with_shifts(mapping, 3).max(axis=1) for mapping in mappings]
        scores.append(np.max(correlations, axis=0).mean())
    return float(np.interp(find_peak(np.array(scores)), np.arange(len(horizon_rows)), horizon_rows))


def _search_grid(matcher: GroundMatcher, pairs: FramePairs, horizon_row: float) -> tuple[float, float, float]:
    """Returns the advance per meter, the shift in pixels per meter and unit of steering, and the delay."""
    advances = _ADVANCES / np.median(pairs.meters)
    mappings = (make_forward_mapping(horizon_row, advance * pairs.meters) for advance in advances)
    correlations = np.stack([matcher.correlate_with_shifts(mapping, _MAX_SHIFT) for mapping in mappings])
    steered_meters = np.stack([pairs.get_steering(delay) * pairs.meters for delay in _DELAYS])
    turn_rates = _TURN_SHIFTS / max(np.quantile(np.abs(steered_meters), 0.95), 1e-6)

    # Each candidate's score is the mean correlation, interpolated at the shifts that it predicts.
    shifts = np.clip(turn_rates[:, None, None] * steered_meters + _MAX_SHIFT, 0, 2 * _MAX_SHIFT - 1e-6)
    lower_shifts = shifts.astype(int)
    pair_indices = np.arange(len(pairs.meters))
    lower = correlations[:, pair_indices, lower_shifts]
    upper = correlations[:, pair_indices, lower_shifts + 1]
    scores = (lower + (upper - lower) * (shifts - lower_shifts)).mean(axis=-1)
    # Lines and periodic patterns also match at a speed near 0, but then the shifts do not follow the steering.
    rank_correlations = np.array(
        [
            [compute_rank_correlation(observed, predicted) for predicted in steered_meters]
            for observed in find_peak(correlations)
        ]
    )
    scores *= 1 + 2 * rank_correlations[:, None] ** 2
    advance_index, turn_index, delay_index = np.unravel_index(scores.argmax(), scores.shape)
    return float(advances[advance_index]), float(turn_rates[turn_index]), float(_DELAYS[delay_index])


def _estimate_focal_length(focal_length_times_height: float) -> float:
    """Splits the product, which is all that gentle curves determine. Lenses vary more than camera heights do."""
    typical = SIMULATOR_RIG.resize_frame(MATCH_WIDTH // 2, MATCH_WIDTH)
    ratio = focal_length_times_height / (typical.focal_length * typical.camera_height)
    return float(typical.focal_length * ratio**0.75)


def _make_arc_mapping(rig: Rig, lever_arm: float, meters: FloatArray, curvatures: FloatArray) -> PixelMapping:
    """Returns the mapping from the later frame's ground to the earlier one's, for a vehicle that follows an arc."""
    angles = (meters * curvatures).astype(np.float32)[:, None, None]
    meters = meters.astype(np.float32)[:, None, None]
    sine = np.sin(angles)
    cosine = np.cos(angles)
    moved_right = (meters * np.sin(angles / 2) + lever_arm * sine) / rig.camera_height
    moved_ahead = (meters * np.cos(angles / 2) + lever_arm * (cosine - 1)) / rig.camera_height

    def map_pixels(columns: FloatArray, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        right, down, ahead = rig.unproject_pixel(columns, rows)
        return rig.project_ray(
            right * cosine + ahead * sine + moved_right * down, down, ahead * cosine - right * sine + moved_ahead * down
        )

    return map_pixels


def _run_coordinate_ascent(
    compute_score: Callable[[_FitParameters], float], parameters: _FitParameters, step_sizes: dict[str, float]
) -> _FitParameters:
    best_score = compute_score(parameters)
    for step_scale in (1, 1, 0.5, 0.25):
        for name, step_size in step_sizes.items():
            low, high = _BOUNDS.get(name, (-math.inf, math.inf))
            for step in (step_size * step_scale, -step_size * step_scale):
                initial_parameters = parameters
                for _ in range(8):
                    value = getattr(parameters, name) + step
                    candidate = parameters._replace(**{name: value})
                    if not low <= value <= high or (score := compute_score(candidate)) <= best_score:
                        break
                    parameters = candidate
                    best_score = score
                if parameters is not initial_parameters:
                    break
    return parameters


def _fit_from_horizon(horizon_row: float, pairs: FramePairs, bonnet_row: int, fits_lens: bool) -> MotionFit:
    rows = (round(horizon_row + 0.25 * (bonnet_row - horizon_row)), bonnet_row)
    matcher = GroundMatcher(pairs.first_frames, pairs.second_frames, rows)
    middle_row = sum(rows) / 2
    advance, turn_rate, delay = _search_grid(matcher, pairs, horizon_row)
    steering_sign = -1 if turn_rate < 0 else 1

    def build_rig(parameters: _FitParameters) -> Rig:
        rows_below_horizon = middle_row - parameters.horizon_row
        product = rows_below_horizon**2 / math.exp(parameters.log_flow)
        focal_length = parameters.focal_length or _estimate_focal_length(product)
        lever_factor = 1 + parameters.lever_arm * rows_below_horizon / product
        steering_gain = math.exp(parameters.log_curvature) / (product * focal_length * lever_factor)
        height = pairs.first_frames.shape[1]
        rig = Rig(MATCH_WIDTH, height, bonnet_row, focal_length, parameters.horizon_row, product / focal_length)
        return dataclasses.replace(
            rig,
            full_lock=math.degrees(steering_gain * rig.wheelbase),
            steering_delay=parameters.delay,
            steering_trim=parameters.trim,
            barrel=parameters.barrel,
        )

    def compute_curvatures(parameters: _FitParameters) -> FloatArray:
        delays = (parameters.delay + fraction * parameters.smoothing for fraction in (-1, -0.3, 0.3, 1))
        steering = np.mean([pairs.get_steering(delay) for delay in delays], axis=0)
        return steering_sign * build_rig(parameters).steering_gain * (steering - parameters.trim)

    def make_mapping(parameters: _FitParameters, meters: FloatArray = pairs.meters) -> PixelMapping:
        return _make_arc_mapping(build_rig(parameters), parameters.lever_arm, meters, compute_curvatures(parameters))

    initial_parameters = _FitParameters(
        horizon_row=horizon_row,
        log_flow=math.log(advance * (middle_row - horizon_row) ** 2),
        log_curvature=math.log(max(abs(turn_rate), 1e-3) / 1.1 / advance),
        lever_arm=1.0,
        delay=delay,
        trim=0.0,
        smoothing=0.03,
        focal_length=_INITIAL_FOCAL_LENGTH if fits_lens else 0.0,
    )
    parameters = _run_coordinate_ascent(
        lambda candidate: matcher.correlate(make_mapping(candidate)).mean(),
        initial_parameters,
        _STEP_SIZES | (_LENS_STEP_SIZES if fits_lens else {}),
    )

    rig = build_rig(parameters)
    correlations = matcher.correlate_with_shifts(make_mapping(parameters), _MAX_SHIFT)
    slow_correlations = matcher.correlate_with_shifts(make_mapping(parameters, pairs.meters / 3), _MAX_SHIFT)
    predicted_shifts = rig.focal_length * pairs.meters * compute_curvatures(parameters)
    observed_shifts = predicted_shifts + find_peak(correlations) - _MAX_SHIFT
    ground_correlation = float(correlations.max(axis=1).mean())
    return MotionFit(
        rig=rig,
        ground_correlation=ground_correlation,
        texture_score=ground_correlation - float(slow_correlations.max(axis=1).mean()),
        observed_shifts=observed_shifts,
        steering_correlation=compute_rank_correlation(observed_shifts, steering_sign * predicted_shifts),
    )
