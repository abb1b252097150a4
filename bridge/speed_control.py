"""Longitudinal control: plans a speed for the curvature ahead, and computes the throttle that tracks it.

Speeds are in mph, and negative when the car moves backward. In the simulator, a negative throttle brakes a car that is
moving forward at over 5 mph, and drives any other in reverse.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

METERS_PER_SECOND_PER_MPH = 0.44704

# Speed planning.
_MAX_LATERAL_ACCELERATION = 6.5  # m/s^2
_PLANNED_DECELERATION = 3.0  # m/s^2, which leaves DecelerationController a margin
# A model underestimates the curvature of a distant curve: by half, at this distance.
_CURVATURE_HALVING_METERS = 7.0
_REACTION_SECONDS = 0.4
_MIN_PLANNED_MPH = 9.0

# Speed control.
_PROPORTIONAL_GAIN = 0.15  # throttle per mph
_INTEGRAL_GAIN = 0.08  # throttle per mph-second
# Time constants of the low-pass filter on the speed reduction. The fast one applies when the path shows a new curve.
_SLOW_FILTER_SECONDS = 0.4
_FAST_FILTER_SECONDS = 0.1
# Without a path, steering beyond the dead band reduces the target speed, by at most this fraction.
_STEERING_DEAD_BAND = 0.15
_MAX_REDUCTION_FRACTION = 0.5

# Braking. The minimum speed exceeds the simulator's 5 mph, because the car slows while a command is in flight.
_MIN_BRAKING_MPH = 6.0
# From this pressure up, the brake has its full force and the wheels probably lock. They may lock at far less.
_LOCKING_PRESSURE = 0.2
_MIN_PRESSURE = 0.002
_MAX_PRESSURE = 0.15
_PRESSURE_PER_MPH = 0.03
_COASTING_MARGIN_MPH = 0.5
_DECELERATION_TIME_CONSTANT_SECONDS = 0.8
_MAX_DECELERATION_MPH_PER_SECOND = 6.0
_CURVE_DECELERATION_SCALE = 2.0

# Direction estimation. Up to three frames are in flight, so the car may be executing any of the last four commands.
_THROTTLE_HISTORY_LENGTH = 4
_REVERSAL_THRESHOLD_MPH = 1.0
_DIRECTION_RESET_MPH = 2.0
_TOP_SPEED_MPH = 29.9

# Brake release.
_STATIONARY_MPH = 0.1
_STUCK_TIMEOUT_SECONDS = 1.5
_RELEASE_THROTTLE = -0.001


def compute_speed_limit(path: Sequence[float], speed: float) -> float:
    """Returns the highest speed, in mph, from which the car can still decelerate for every curve in `path`.

    Args:
        path: The predicted waypoints, flattened: meters to the right and then meters ahead, for each.
        speed: The current speed, which determines the reaction distance.
    """
    waypoints = zip(path[::2], path[1::2], strict=True)
    segments = [(end[0] - start[0], end[1] - start[1]) for start, end in pairwise(waypoints)]
    speed_limit = math.inf  # m/s
    distance = -max(speed, 0) * METERS_PER_SECOND_PER_MPH * _REACTION_SECONDS
    for index, (segment, next_segment) in enumerate(pairwise(segments)):
        length = math.hypot(*segment)
        heading_change = abs(math.remainder(math.atan2(*next_segment) - math.atan2(*segment), math.tau))
        heading_change *= 1 + index * length / _CURVATURE_HALVING_METERS
        # The turn between two segments begins at the middle of the first.
        braking_distance = max(0, distance + length / 2)
        squared_curve_speed = _MAX_LATERAL_ACCELERATION * length / max(heading_change, 1e-6)
        speed_limit = min(speed_limit, math.sqrt(squared_curve_speed + 2 * _PLANNED_DECELERATION * braking_distance))
        distance += length
    return max(_MIN_PLANNED_MPH, speed_limit / METERS_PER_SECOND_PER_MPH)


def get_emergency_throttle(speed: float) -> float:
    """Returns full brake, or 0 at a `speed` where a negative throttle would drive the car in reverse."""
    return -1.0 if speed > _MIN_BRAKING_MPH else 0.0


@dataclass
class FixedThrottle:
    """Has the interface of `SpeedController`, and always returns `throttle`."""

    throttle: float

    def reset(self) -> None:
        """Does nothing, since there is no state."""

    def with_target_speed(self, speed: float) -> "SpeedController":
        """Returns a controller that tracks `speed`."""
        return SpeedController(speed)

    def compute_throttle(
        self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float] = ()
    ) -> float:
        """Returns `throttle`, whatever the arguments."""
        return self.throttle


@dataclass
class DecelerationController:
    """Adjusts the brake pressure by feedback on the measured deceleration, so the brake's force need not be known."""

    _pressure: float = 0.0

    def compute_throttle(
        self, excess_speed: float, speed_change: float, elapsed_seconds: float, deceleration_scale: float = 1
    ) -> float:
        """Returns a throttle of at most 0.

        Args:
            excess_speed: The mph to lose.
            speed_change: The mph gained during `elapsed_seconds`.
            elapsed_seconds: The time since the previous frame.
            deceleration_scale: Multiplies the target deceleration.
        """
        target_deceleration = min(excess_speed / _DECELERATION_TIME_CONSTANT_SECONDS, _MAX_DECELERATION_MPH_PER_SECOND)
        target_speed_loss = target_deceleration * deceleration_scale * elapsed_seconds
        pressure = self._pressure + _PRESSURE_PER_MPH * (speed_change + target_speed_loss)
        min_pressure = _MIN_PRESSURE if excess_speed > 0 else 0
        self._pressure = min(_MAX_PRESSURE, max(pressure, min_pressure))
        return -self._pressure


@dataclass
class SpeedController:
    """A proportional-integral controller that tracks `target_speed`, reduced for curves."""

    target_speed: float
    _integral: float = 0.0
    _speed_reduction: float = 0.0
    _previous_speed: float | None = None
    _brake: DecelerationController = field(default_factory=DecelerationController)

    def reset(self) -> None:
        """Clears the integral and all other state."""
        self._integral = 0.0
        self._speed_reduction = 0.0
        self._previous_speed = None
        self._brake = DecelerationController()

    def with_target_speed(self, speed: float) -> "SpeedController":
        """Returns a controller that tracks `speed`, and continues from this one's state."""
        return replace(self, target_speed=speed)

    def compute_throttle(
        self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float] = ()
    ) -> float:
        """Advances the controller by one frame, and returns a throttle from -1 to 1.

        Args:
            speed: The signed speed in mph.
            steering: The steering command, from -1 to 1.
            elapsed_seconds: The time since the previous frame.
            path: Waypoints as for `compute_speed_limit`. Without them, a curve is known only from `steering`.
        """
        speed_change = 0 if self._previous_speed is None else speed - self._previous_speed
        self._previous_speed = speed
        error = self._update_setpoint(speed, steering, elapsed_seconds, path) - speed
        throttle = _PROPORTIONAL_GAIN * error + self._integral
        # Anti-windup: integrating at full throttle would cause an overshoot after a start from rest.
        if throttle < 1:
            self._integral = min(1, max(0, self._integral + _INTEGRAL_GAIN * error * elapsed_seconds))
        is_curve_near = bool(path) and self._speed_reduction > _COASTING_MARGIN_MPH and error < -_COASTING_MARGIN_MPH
        if (throttle < 0 or is_curve_near) and speed > _MIN_BRAKING_MPH:
            excess_speed = min(-error, speed - _MIN_BRAKING_MPH) - _COASTING_MARGIN_MPH
            deceleration_scale = _CURVE_DECELERATION_SCALE if is_curve_near else 1
            return self._brake.compute_throttle(excess_speed, speed_change, elapsed_seconds, deceleration_scale)
        self._brake = DecelerationController()
        return min(1, max(throttle, 0))

    def _update_setpoint(self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float]) -> float:
        """Filters the speed reduction for curves, and returns the reduced target speed."""
        if path:
            reduction = self.target_speed - min(self.target_speed, compute_speed_limit(path, speed))
            max_reduction = self.target_speed
            time_constant = _FAST_FILTER_SECONDS if reduction > self._speed_reduction else _SLOW_FILTER_SECONDS
        else:
            reduction = self.target_speed * (abs(steering) - _STEERING_DEAD_BAND)
            max_reduction = self.target_speed * _MAX_REDUCTION_FRACTION
            time_constant = _SLOW_FILTER_SECONDS
        reduction_change = reduction - self._speed_reduction
        self._speed_reduction += reduction_change * elapsed_seconds / (time_constant + elapsed_seconds)
        return self.target_speed - min(max(0, self._speed_reduction), max_reduction)


class DirectionEstimator:
    """Infers the sign of the simulator's unsigned speed. A car that gains speed while braking is moving backward.

    The direction is forward again once the car has almost stopped, or gains speed under a positive throttle.
    """

    def __init__(self) -> None:
        self._sign = 1
        self._previous_speed = 0.0
        self._reversal_evidence = 0.0  # mph gained against the throttle
        self._recent_throttles = deque([0.0], _THROTTLE_HISTORY_LENGTH)

    def record_throttle(self, throttle: float) -> None:
        """Records a throttle that was sent to the car."""
        self._recent_throttles.append(throttle)

    def estimate_signed_speed(self, speed: float, elapsed_seconds: float) -> float:
        """Updates the estimate with one frame's unsigned `speed`, and returns that speed with its sign."""
        speed_change = speed - self._previous_speed
        self._previous_speed = speed
        # At top speed the car cannot accelerate, so failing to decelerate counts as evidence instead.
        if speed > _TOP_SPEED_MPH:
            speed_change += _REVERSAL_THRESHOLD_MPH * elapsed_seconds
        # Evidence is weighted by the opposing throttle, since a slope can outweigh a light one.
        weight = min(1, *(-self._sign * throttle / _LOCKING_PRESSURE for throttle in self._recent_throttles))
        self._reversal_evidence = max(0, self._reversal_evidence + speed_change * weight) if weight > 0 else 0
        if self._reversal_evidence > _REVERSAL_THRESHOLD_MPH:
            self._sign = -self._sign
            self._reversal_evidence = 0
        if speed < _DIRECTION_RESET_MPH:
            self._sign = 1
        return self._sign * speed


@dataclass
class BrakeRelease:
    """Frees the brake of a stationary car, which the simulator releases only on a negative throttle."""

    _stuck_seconds: float = 0.0

    def adjust_throttle(self, throttle: float, speed: float, elapsed_seconds: float) -> float:
        """Returns `throttle` or, once the car is stuck, a single negative throttle too weak to move it."""
        is_stuck = throttle > 0 and speed < _STATIONARY_MPH
        self._stuck_seconds = self._stuck_seconds + elapsed_seconds if is_stuck else 0
        if self._stuck_seconds < _STUCK_TIMEOUT_SECONDS:
            return throttle
        self._stuck_seconds = 0
        return _RELEASE_THROTTLE
