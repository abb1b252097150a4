"""The messages of the bridge's control protocol, which is JSON over HTTP on the bridge's port (docs/bridge.md).

Speeds are in mph. Steering and throttle are from -1 to 1, positive to the right and forward.
"""

import enum
from typing import Annotated

from msgspec import Meta, Struct

CONTROL_PATH = "/control"
# During a takeover, the car brakes if no `DriverInput` has arrived for this long.
INPUT_TIMEOUT_SECONDS = 0.5
MAX_TARGET_SPEED = 200

_UnitValue = Annotated[float, Meta(ge=-1, le=1)]


class PilotState(enum.StrEnum):
    """Who or what controls the car."""

    DRIVING = "driving"  # The model steers.
    TAKEOVER = "takeover"  # A person steers, through the control protocol.
    PAUSED = "paused"  # A takeover has no input. The car brakes until input resumes or the person hands back.
    MANUAL = "manual"  # A person steers with the simulator's own keys, and no frames arrive.
    IDLE = "idle"  # No frames arrive: the simulator is paused or in its menu.
    BRAKING = "braking"  # An error occurred. This lasts until a frame is steered again.
    STOPPING = "stopping"  # The bridge is shutting down. This state is final.


class _Request(Struct, frozen=True, tag_field="type", forbid_unknown_fields=True):
    """A message to the bridge."""


class SetSpeed(_Request, frozen=True, tag="set_speed"):
    """Sets the target speed of every car, replacing a fixed throttle."""

    speed: Annotated[float, Meta(ge=0, le=MAX_TARGET_SPEED)]


class TakeOver(_Request, frozen=True, tag="take_over"):
    """Begins a takeover. The steering is held until the first `DriverInput`."""


class DriverInput(_Request, frozen=True, tag="input"):
    """The person's controls. Outside a takeover it is ignored, so a late one cannot undo a `HandBack`."""

    steering: _UnitValue
    throttle: _UnitValue | None = None  # None leaves the speed to the bridge's controller.


class Pause(_Request, frozen=True, tag="pause"):
    """Brakes at once during a takeover, as the input timeout does. Outside a takeover it is ignored."""


class HandBack(_Request, frozen=True, tag="hand_back"):
    """Ends a takeover. The recording is complete on disk when the reply arrives."""


ControlRequest = SetSpeed | TakeOver | DriverInput | Pause | HandBack


class TrackScores(Struct, frozen=True):
    """The closed-loop scores that the Donkey simulator reports, since the car was loaded."""

    cross_track_error: float | None = None  # Signed, in the simulator's units, of which 8 are a model car's meter.
    mean_cross_track_error: float | None = None  # The mean of its absolute value.
    collision_count: int = 0
    last_collision: str | None = None  # The name of the object.
    lap_seconds: tuple[float, ...] = ()


class CarState(Struct, frozen=True):
    """One car's latest frame, and the command that answered it."""

    pilot_state: PilotState
    frame_index: int = 0  # Increases with every frame of any car; 0 before this car's first.
    frame: bytes = b""  # JPEG, which is base64 in JSON. Empty in the reply to a request.
    path: tuple[float, ...] = ()  # The predicted waypoints, flattened: meters to the right, then meters ahead.
    steering: float = 0
    throttle: float = 0
    speed: float = 0  # Negative in reverse.
    latency_seconds: float = 0  # From telemetry to command.
    model_steering: float | None = None  # Also during a takeover. None if the model gave no prediction.
    model_version: int | None = None
    error: str | None = None  # Why the bridge is braking or, during a takeover, why there is no prediction.
    takeover_count: int = 0
    failure_count: int = 0  # Interruptions of the model by the simulator's own keys.
    corrections_directory: str | None = None  # The recording of this car's takeovers, once it exists.
    corrected_seconds: float = 0  # The person's driving in that recording.
    recording_error: str | None = None
    scores: TrackScores | None = None


class BridgeState(Struct, frozen=True):
    """The reply to every valid request."""

    simulator: str  # "udacity" or "donkey"
    model_name: str
    target_speed: float | None  # None while the throttle is fixed.
    car: CarState | None  # None while no simulator is connected.


class ErrorReply(Struct, frozen=True):
    """The body of a reply whose status is not 200."""

    error: str
