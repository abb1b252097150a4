"""A longitudinal model of a car on a straight road, with the simulator's throttle and brake behavior."""

import base64
from collections import deque
from dataclasses import dataclass

ENGINE_ACCELERATION = 11  # mph per second
BRAKE_DECELERATION = 15  # mph per second
DRAG_COEFFICIENT = 0.1  # per second
MIN_BRAKING_MPH = 5
TOP_SPEED_MPH = 30
INTEGRATION_STEP_SECONDS = 0.005


def make_telemetry(speed):
    return {"speed": f"{abs(speed):.4f}", "image": base64.b64encode(b"frame").decode()}


@dataclass
class Car:
    speed: float = 0  # mph, negative when moving backward
    slope: float = 0  # acceleration from gravity, in mph per second
    # Recordings show the full braking force from 0.2 up, and have too little data below that.
    locking_pressure: float = 0.2
    locked_seconds: float = 0

    def apply_throttle(self, throttle, seconds):
        step_count = round(seconds / INTEGRATION_STEP_SECONDS)
        for _ in range(step_count):
            acceleration = ENGINE_ACCELERATION * throttle
            if throttle < 0 and self.speed > MIN_BRAKING_MPH:
                acceleration = -BRAKE_DECELERATION * min(1, -throttle / self.locking_pressure)
                if acceleration == -BRAKE_DECELERATION:
                    self.locked_seconds += seconds / step_count
            self.speed += (acceleration + self.slope - DRAG_COEFFICIENT * self.speed) * seconds / step_count
            self.speed = max(-TOP_SPEED_MPH, min(TOP_SPEED_MPH, self.speed))

    def simulate_drive(self, get_throttle, seconds, frame_seconds=0.04, frames_in_flight=2):
        """Runs in lockstep with `get_throttle`, which takes telemetry. Returns the speed after each frame."""
        frames = deque([make_telemetry(self.speed)] * frames_in_flight)
        speeds = []
        for _ in range(round(seconds / frame_seconds)):
            throttle = get_throttle(frames.popleft())
            frames.append(make_telemetry(self.speed))
            self.apply_throttle(throttle, frame_seconds)
            speeds.append(self.speed)
        return speeds
