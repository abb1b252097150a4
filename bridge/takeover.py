"""A person's input during a takeover, and the crossfade of the steering when control changes hands."""

import math
from dataclasses import dataclass

from roadcraft.control_protocol import INPUT_TIMEOUT_SECONDS, DriverInput

# The first is short, since a person takes over when the car is about to leave the road.
TAKEOVER_FADE_SECONDS = 0.2
HAND_BACK_FADE_SECONDS = 0.5


@dataclass
class Takeover:
    """The latest input of a takeover, and the time at which it arrived."""

    driver_input: DriverInput
    input_time: float

    def expire_input(self) -> None:
        """Makes the input stale at once."""
        self.input_time = -math.inf

    def has_fresh_input(self, now: float) -> bool:
        """Returns whether the input is at most `INPUT_TIMEOUT_SECONDS` old."""
        return now - self.input_time <= INPUT_TIMEOUT_SECONDS


@dataclass(frozen=True)
class Crossfade:
    """A linear transition from `initial_steering`. The default one has already ended."""

    initial_steering: float = 0
    start_time: float = -math.inf
    duration_seconds: float = 1

    def blend_steering(self, steering: float, now: float) -> float:
        """Returns the value to send at `now`, when the new driver asks for `steering`."""
        remaining_fraction = max(0, 1 - (now - self.start_time) / self.duration_seconds)
        return steering + remaining_fraction * (self.initial_steering - steering)
