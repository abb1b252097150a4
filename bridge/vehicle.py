"""What a pilot must know about a simulator's car, and the implementation for Udacity's."""

from collections.abc import Sequence
from typing import Protocol

from bridge.speed_control import (
    BrakeRelease,
    DirectionEstimator,
    FixedThrottle,
    SpeedController,
    get_emergency_throttle,
)
from bridge.telemetry import parse_speed
from roadcraft.control_protocol import TrackScores


class Vehicle(Protocol):
    """The speed sensor and the speed control of one car. Speeds are in mph, and negative in reverse."""

    @property
    def scores(self) -> TrackScores | None:
        """The simulator's closed-loop scores, if it reports any."""

    def read_speed(self, payload: object, elapsed_seconds: float) -> float:
        """Returns the speed in a telemetry `payload`, or raises TelemetryError."""

    def set_target_speed(self, speed: float) -> None:
        """Makes `compute_throttle` track `speed`."""

    def compute_throttle(self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float]) -> float:
        """Advances the speed controller by one frame, and returns its throttle."""

    def adjust_throttle(self, throttle: float, speed: float, elapsed_seconds: float) -> float:
        """Returns what to send for a `throttle` that the controller or a person chose."""

    def get_brake_throttle(self, speed: float) -> float:
        """Returns the throttle that stops the car soonest from `speed`."""

    def record_throttle(self, throttle: float | None) -> None:
        """Records the throttle that was sent, or None if the simulator's own keys drove instead."""

    def reset_controller(self) -> None:
        """Clears the controller's state, which is invalid once the car has not followed its output."""


class UdacityVehicle:
    """Implements `Vehicle` for a car whose speed is unsigned, and whose brake is also its reverse."""

    scores = None
    get_brake_throttle = staticmethod(get_emergency_throttle)

    def __init__(self, controller: SpeedController | FixedThrottle) -> None:
        self._controller = controller
        self._direction_estimator = DirectionEstimator()
        self._brake_release = BrakeRelease()

    def read_speed(self, payload: object, elapsed_seconds: float) -> float:
        return self._direction_estimator.estimate_signed_speed(parse_speed(payload), elapsed_seconds)

    def set_target_speed(self, speed: float) -> None:
        self._controller = self._controller.with_target_speed(speed)

    def compute_throttle(self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float]) -> float:
        return self._controller.compute_throttle(speed, steering, elapsed_seconds, path)

    def adjust_throttle(self, throttle: float, speed: float, elapsed_seconds: float) -> float:
        return self._brake_release.adjust_throttle(throttle, abs(speed), elapsed_seconds)

    def record_throttle(self, throttle: float | None) -> None:
        if throttle is None:  # The user may turn the car around.
            self._direction_estimator = DirectionEstimator()
        else:
            self._direction_estimator.record_throttle(throttle)

    def reset_controller(self) -> None:
        self._controller.reset()
