"""Closed-loop tests of a steering model: the speed sweep, recovery from an offset, and the check of synthetic views."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.tasks.steering.calibration.measurement import compute_interval_means
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, FloatArray, Rig
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.sim.environment import Environment, Policy, Rollout, RolloutStep, run_rollout
from pipeline.tasks.steering.sim.replay import Segment
from roadcraft.concurrency import map_parallel
from roadcraft.images import BgrImage
from roadcraft.recording_writer import CAMERAS

# Returns the steering for each image.
SteeringFunction = Callable[[Sequence[BgrImage]], FloatArray]

MAX_RECOVERY_FAILURE_RATE = 0.08

# The lowest is the speed of Udacity's stock driving script.
_TEST_SPEEDS_MPH = (*range(200, 14, -5), 12, 9)
# At this many departures per km, a slightly lower speed does not help, so the sweep skips to the lowest.
_MAX_DEPARTURE_RATE_FOR_SWEEP = 8
# Steering changes within this window are oscillation once their lateral acceleration has this std, in m/s^2.
_OSCILLATION_WINDOW_SECONDS = 1.5
_MAX_OSCILLATION_ACCELERATION = 4.0

_SAMPLES_PER_BATCH = 16
_RECOVERY_FRAME_COUNT = 320
# The pose is mild enough to be inside a narrow lane wherever the driver was.
_RECOVERY_OFFSET = 0.5  # camera heights
_RECOVERY_YAW = 0.06  # radians away from the road, with the simulator's lens
# A correction must reach this fraction of the model's median one, and this curvature in 1/meters at full size.
_MIN_CORRECTION_RATIO = 0.3
_MIN_CORRECTION_CURVATURE = 0.007
_MAX_REQUIRED_CORRECTION = 0.1  # of full lock, which is enough for a slow vehicle
_FULL_LOCK_THRESHOLD = 0.9

_LEFT = CAMERAS.index("left")
_RIGHT = CAMERAS.index("right")
_VIEW_CHECK_FRAME_COUNT = 64
_MIN_VIEW_CHECK_FRAME_COUNT = 20
_FAITHFUL_RATIO_RANGE = (0.6, 1.4)
_NEGLIGIBLE_RESPONSE_DIFFERENCE = 0.03


class _View(NamedTuple):
    """A camera's frame, or that frame as seen from another pose."""

    camera: int
    pose: tuple[float, float] | None = None  # meters and radians to the right


class ClosedLoopResult(NamedTuple):
    """A rollout at the speed that decided a sweep."""

    speed: float  # mph
    rollout: Rollout
    rig: Rig
    faster_result: "ClosedLoopResult | None" = None  # the failure at the previous speed, if there was one

    @property
    def is_oscillating(self) -> bool:
        return any(_is_oscillating(episode, self.rig) for episode in self.rollout.episodes)

    @property
    def is_clean(self) -> bool:
        return not self.rollout.departures and not self.is_oscillating

    @property
    def departure_rate(self) -> float:
        """The departures per km, at a longitudinal scale of 1."""
        return 1000 * self.rig.profile.longitudinal_scale * len(self.rollout.departures) / self.rollout.meters


class ViewCheck(NamedTuple):
    """A model's response: its mean steering on the left camera's view minus that on the right camera's."""

    real_response: float
    synthetic_response: float  # with one of the two views synthesized from the other

    @property
    def ratio(self) -> float | None:
        return self.synthetic_response / self.real_response if self.real_response else None

    @property
    def is_faithful(self) -> bool:
        """Whether the model responds to synthetic views as it does to real ones."""
        if abs(self.synthetic_response - self.real_response) < _NEGLIGIBLE_RESPONSE_DIFFERENCE:
            return True
        return self.ratio is not None and _FAITHFUL_RATIO_RANGE[0] <= self.ratio <= _FAITHFUL_RATIO_RANGE[1]


def list_test_speeds(max_speed: float) -> list[float]:
    """Returns descending speeds in mph, from `max_speed` to 9."""
    first_speed = max(1, round(max_speed))
    return [first_speed, *(speed for speed in _TEST_SPEEDS_MPH if speed < first_speed - 1)]


def run_speed_sweep(
    make_environments: Callable[[float], Sequence[Environment]], policy: Policy, speeds: Sequence[float], rig: Rig
) -> ClosedLoopResult:
    """Drives at each of the descending `speeds` until a result is clean, and returns the last one.

    `make_environments` returns the same roads for every speed. A road that was driven cleanly is not driven again.
    """
    episodes: dict[int, Sequence[RolloutStep]] = {}
    result = None
    for speed in speeds:
        if result and result.departure_rate >= _MAX_DEPARTURE_RATE_FOR_SWEEP and speed != speeds[-1]:
            continue
        pending = {
            index: environment
            for index, environment in enumerate(make_environments(speed))
            if index not in episodes or not ClosedLoopResult(speed, Rollout([episodes[index]]), rig).is_clean
        }
        episodes |= zip(pending, run_rollout(list(pending.values()), policy).episodes, strict=True)
        result = ClosedLoopResult(speed, Rollout(list(episodes.values())), rig, faster_result=result)
        if result.is_clean:
            break
    assert result  # The first speed is never skipped.
    return result


def compute_recovery_failure_rate(segments: Sequence[Segment], predict_steering: SteeringFunction) -> float:
    """Returns the fraction of offset poses whose corrective steering is weak, or far below the model's median.

    A drive that goes well never needs such a correction, but a model that lacks it often leaves a similar road.
    """
    rig = segments[0].rig
    yaw = _RECOVERY_YAW * rig.angle_scale
    offset = _RECOVERY_OFFSET * rig.camera_height
    samples = _sample_frames(segments, _RECOVERY_FRAME_COUNT)
    views = tuple(_View(CENTER, (side * offset, side * yaw)) for side in (-1, 0, 1))
    left, center, right = _predict_on_views(samples, views, predict_steering)
    corrections = np.stack([left - center, center - right], axis=1)
    min_correction = _MIN_CORRECTION_CURVATURE / (rig.steering_gain * rig.profile.longitudinal_scale**2)
    threshold = max(_MIN_CORRECTION_RATIO * np.median(corrections), min(min_correction, _MAX_REQUIRED_CORRECTION))
    is_failure = (corrections <= threshold) & (np.abs(center) < _FULL_LOCK_THRESHOLD)[:, None]
    return float(is_failure.mean())


def check_synthetic_views(segments: Sequence[Segment], predict_steering: SteeringFunction) -> ViewCheck | None:
    """Compares the model's response on synthetic views with that on real ones. None without both side cameras."""
    samples = [
        (segment, index)
        for segment, index in _sample_frames(segments, _VIEW_CHECK_FRAME_COUNT)
        if (segment.recording.images[segment.rows[index]] != "").all()
    ]
    if len(samples) < _MIN_VIEW_CHECK_FRAME_COUNT:
        return None
    rig = segments[0].rig
    baseline = rig.left_camera + rig.right_camera
    views = (_View(_LEFT), _View(_RIGHT), _View(_RIGHT, (-baseline, 0)), _View(_LEFT, (baseline, 0)))
    steering = _predict_on_views(samples, views, predict_steering).mean(axis=1)
    if not np.isfinite(steering).all():
        return None
    left, right, synthetic_left, synthetic_right = steering.tolist()
    return ViewCheck(left - right, ((synthetic_left - right) + (left - synthetic_right)) / 2)


def _sample_frames(segments: Sequence[Segment], count: int) -> list[tuple[Segment, int]]:
    """Returns about `count` evenly spaced frames, each as a segment and an index in it."""
    frames = [(segment, index) for segment in segments for index in range(len(segment.step_meters))]
    return frames[:: max(1, round(len(frames) / count))]


def _predict_on_views(
    samples: Sequence[tuple[Segment, int]], views: tuple[_View, ...], predict_steering: SteeringFunction
) -> FloatArray:
    """Returns the steering for each view of each sample: [views, samples]."""

    def predict_batch(start: int) -> FloatArray:
        batch = samples[start : start + _SAMPLES_PER_BATCH]
        return predict_steering([image for sample in batch for image in _render_views(*sample, views)])

    steering = map_parallel(predict_batch, range(0, len(samples), _SAMPLES_PER_BATCH), chunk_size=1)
    return np.concatenate(steering).reshape(len(samples), -1).T


def _render_views(segment: Segment, index: int, views: tuple[_View, ...]) -> list[BgrImage]:
    """Returns each of `views` at `index` within `segment`."""
    frames = {camera: segment.read_frame(index, camera) for camera in {view.camera for view in views}}
    return [segment.rig.synthesize_view(frames[camera], *pose) if pose else frames[camera] for camera, pose in views]


def _is_oscillating(episode: Sequence[RolloutStep], rig: Rig) -> bool:
    """Returns whether the steering alternates hard enough to destabilize a real car."""
    if len(episode) < 2:
        return False
    times = np.cumsum([step.seconds for step in episode])
    speeds = np.array([step.speed for step in episode]) * METERS_PER_SECOND_PER_MPH

    def compute_acceleration_std(steering: Sequence[float]) -> float:
        values = np.nan_to_num(steering)
        half_window = _OSCILLATION_WINDOW_SECONDS / 2
        high_pass = values - compute_interval_means(times, values, times - half_window, times + half_window)
        return float(np.std(high_pass * rig.steering_gain * speeds**2))

    limit = _MAX_OSCILLATION_ACCELERATION
    if rig.profile.allows_driver_oscillation:
        limit = max(limit, compute_acceleration_std([step.reference_steering for step in episode]))
    return compute_acceleration_std([step.steering for step in episode]) > limit
