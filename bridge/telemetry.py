"""Parses the simulator's telemetry and serializes its commands, independently of its machine's locale."""

import base64
import re
from contextlib import suppress
from typing import NamedTuple

# Any punctuation between the digits is the locale's decimal separator, since no speed has a thousands separator.
_SPEED_PATTERN = re.compile(r"(?P<integer>\d{1,3})(?:[^\w\s](?P<fraction>\d{1,20}))?")


class TelemetryError(Exception):
    """A frame cannot be turned into a steering command."""


class ControlCommand(NamedTuple):
    """A steering and a throttle value, each from -1 to 1."""

    steering: float
    throttle: float

    def to_payload(self) -> dict[str, str]:
        """Returns the payload of a "steer" event.

        The numbers have no decimal separator: "0.1234" is full lock in a German locale and stalls the car in French.
        """
        steering, throttle = (f"{round(value * 10_000)}e-4" for value in self)
        return {"steering_angle": steering, "throttle": throttle}


def parse_speed(payload: object) -> float:
    """Returns the unsigned speed in mph from a "telemetry" payload, or raises TelemetryError."""
    speed = payload.get("speed") if isinstance(payload, dict) else None
    match = _SPEED_PATTERN.fullmatch(str(speed).strip())
    if not match:
        raise TelemetryError('telemetry has no valid "speed" field')
    return float(f"{match['integer']}.{match['fraction'] or 0}")


def parse_image(payload: object) -> bytes:
    """Returns the encoded camera frame from a "telemetry" payload, or raises TelemetryError."""
    base64_text = payload.get("image") if isinstance(payload, dict) else None
    if isinstance(base64_text, str):
        with suppress(ValueError):
            if image := base64.b64decode(base64_text):
                return image
    raise TelemetryError('telemetry has no valid "image" field')
