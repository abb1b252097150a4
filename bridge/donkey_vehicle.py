"""The Donkey simulator's car: its speed, its speed control and the scores that the simulator reports."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from bridge.donkey_protocol import get_number
from bridge.speed_control import METERS_PER_SECOND_PER_MPH, FixedThrottle, SpeedController
from bridge.telemetry import TelemetryError
from roadcraft.control_protocol import TrackScores

# The simulator moves a full-size car, and reports its speed divided by this. The controller is tuned for full size.
_SCALE = 8
# gym-donkeycar takes a larger cross-track error for a glitch of the scene's start.
_MAX_CROSS_TRACK_ERROR = 16
_MAX_METERS_PER_SECOND = 50
_MAX_LAP_COUNT = 100
_MAX_NAME_LENGTH = 100


class DonkeyVehicle:
    """Implements `Vehicle`. Speeds are a model car's mph, and a negative throttle is only a brake."""

    def __init__(self, controller: SpeedController | FixedThrottle) -> None:
        self._controller = controller
        self._cross_track_error: float | None = None
        self._cross_track_sum = 0.0
        self._cross_track_count = 0
        self._collision_count = 0
        self._last_collision: str | None = None
        self._is_colliding = False
        self._lap_start_seconds: float | None = None
        self._lap_seconds: deque[float] = deque(maxlen=_MAX_LAP_COUNT)
        if isinstance(controller, SpeedController):
            self.set_target_speed(controller.target_speed)

    @property
    def scores(self) -> TrackScores:
        mean_error = self._cross_track_sum / self._cross_track_count if self._cross_track_count else None
        return TrackScores(
            self._cross_track_error, mean_error, self._collision_count, self._last_collision, tuple(self._lap_seconds)
        )

    def score_telemetry(self, message: dict[str, Any]) -> None:
        """Adds a "telemetry" message to the scores. Contact over consecutive frames is one collision."""
        error = get_number(message, "cte")
        if error is not None and abs(error) <= _MAX_CROSS_TRACK_ERROR:
            self._cross_track_error = error
            self._cross_track_sum += abs(error)
            self._cross_track_count += 1
        else:
            self._cross_track_error = None
        hit = message.get("hit")
        is_colliding = isinstance(hit, str) and hit not in ("", "none")
        if is_colliding and not self._is_colliding:
            self._collision_count += 1
            self._last_collision = str(hit)[:_MAX_NAME_LENGTH]
        self._is_colliding = is_colliding

    def score_line_crossing(self, message: dict[str, Any]) -> float | None:
        """Handles "collision_with_starting_line", and returns the seconds of the lap that it ends, if any."""
        start_seconds = self._lap_start_seconds
        self._lap_start_seconds = get_number(message, "timeStamp")
        if start_seconds is None or self._lap_start_seconds is None or self._lap_start_seconds <= start_seconds:
            return None
        self._lap_seconds.append(self._lap_start_seconds - start_seconds)
        return self._lap_seconds[-1]

    def read_speed(self, payload: object, elapsed_seconds: float) -> float:
        speed = get_number(payload, "speed")
        if speed is None or not 0 <= speed <= _MAX_METERS_PER_SECOND:
            raise TelemetryError('telemetry has no valid "speed" field')
        sign = -1 if (get_number(payload, "vel_z") or 0) < -speed / 2 else 1
        return sign * speed / METERS_PER_SECOND_PER_MPH

    def set_target_speed(self, speed: float) -> None:
        self._controller = self._controller.with_target_speed(_SCALE * speed)

    def compute_throttle(self, speed: float, steering: float, elapsed_seconds: float, path: Sequence[float]) -> float:
        # A model car's path has no known scale, so only the steering tells of a curve.
        return self._controller.compute_throttle(_SCALE * speed, steering, elapsed_seconds)

    def adjust_throttle(self, throttle: float, speed: float, elapsed_seconds: float) -> float:
        return throttle

    def get_brake_throttle(self, speed: float) -> float:
        return -1.0

    def record_throttle(self, throttle: float | None) -> None:
        """Does nothing, since the telemetry gives the direction."""

    def reset_controller(self) -> None:
        self._controller.reset()
