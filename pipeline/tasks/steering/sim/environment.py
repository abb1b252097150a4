"""The closed-loop interface: a policy drives environments, and the resulting rollout has the metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from roadcraft.concurrency import CPU_COUNT, map_parallel
from roadcraft.images import BgrImage, encode_jpeg

# The time that the PilotNet paper charges for a person to take over, recenter the car and hand it back.
_SECONDS_PER_INTERVENTION = 6
_MAX_BATCH_SIZE = 64


class Action(NamedTuple):
    """A policy's command."""

    steering: float  # from -1 to 1, positive to the right
    throttle: float | None = None  # from -1 to 1; None leaves the speed to the environment


class RolloutStep(NamedTuple):
    """The result of one action."""

    seconds: float  # the step's duration
    offset: float  # meters to the right of the target line at its end
    clearance: float  # meters from the car's center to the nearer limit of the road; negative beyond it
    steering: float  # NaN, which counts as a departure, if the policy gave no number
    reference_steering: float  # the recorded or the expert's steering
    speed: float  # mph
    is_departure: bool  # the car left the road, and was put back on it
    location: str  # for reports
    row: int | None = None  # of the recording, in a replay
    frame: bytes = b""  # a JPEG of what the policy saw, if `run_rollout` kept it


class LanePose(NamedTuple):
    """A car's pose relative to its lane."""

    offset: float  # meters to the right of the center
    yaw: float  # radians to the right of the lane's direction
    curvature: float  # of the lane just ahead, in 1/meters


class Environment(Protocol):
    """One car on one segment of road."""

    @property
    def is_finished(self) -> bool: ...

    @property
    def speed(self) -> float: ...

    def render_view(self) -> BgrImage:
        """Returns the center camera's current frame."""

    def apply_action(self, action: Action) -> RolloutStep:
        """Advances the environment by one step."""


class PhysicsEnvironment(Environment, Protocol):
    """An environment with a known lane and its own dynamics, which can be recorded and stepped at any rate."""

    rig: Rig

    @property
    def lane_pose(self) -> LanePose: ...

    def render_view(self, camera: int = 0) -> BgrImage: ...

    def apply_action(self, action: Action, seconds: float = ...) -> RolloutStep: ...


class DelayedEnvironment:
    """Wraps `environment` so that each action takes effect one step after its frame."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._pending_action = Action(0)

    @property
    def is_finished(self) -> bool:
        return self._environment.is_finished

    @property
    def speed(self) -> float:
        return self._environment.speed

    def render_view(self) -> BgrImage:
        return self._environment.render_view()

    def apply_action(self, action: Action) -> RolloutStep:
        step = self._environment.apply_action(self._pending_action)
        self._pending_action = action
        return step


class Observation:
    """A car's sensor readings. The image is rendered only if the policy reads it."""

    def __init__(self, environment: Environment) -> None:
        self.speed = environment.speed  # mph
        self._render_view = environment.render_view
        self._image: BgrImage | None = None

    @property
    def is_rendered(self) -> bool:
        return self._image is not None

    @property
    def image(self) -> BgrImage:
        """The center camera's view."""
        if self._image is None:
            self._image = self._render_view()
        return self._image

    def encode_frame(self) -> bytes:
        """Returns the center camera's view as a JPEG."""
        return encode_jpeg(self.image)


# Returns an action for each observation. It takes several cars at once, so that a model runs on batches.
Policy = Callable[[Sequence[Observation]], Sequence[Action]]


def steer_straight(observations: Sequence[Observation]) -> list[Action]:
    """The trivial policy."""
    return [Action(0)] * len(observations)


@dataclass(frozen=True)
class Rollout:
    """The steps that a policy took in each of several environments."""

    episodes: Sequence[Sequence[RolloutStep]]

    @property
    def steps(self) -> list[RolloutStep]:
        return [step for episode in self.episodes for step in episode]

    @property
    def departures(self) -> list[RolloutStep]:
        return [step for step in self.steps if step.is_departure]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def meters(self) -> float:
        return sum(step.seconds * step.speed for step in self.steps) * METERS_PER_SECOND_PER_MPH

    @property
    def cross_track_error(self) -> float:
        """The mean distance from the target line, in meters."""
        return float(np.mean([abs(step.offset) for step in self.steps]))

    @property
    def min_clearance(self) -> float:
        return min(step.clearance for step in self.steps)

    @property
    def steering_rate(self) -> float:
        """The total absolute change of the steering per second."""
        changes = [np.nansum(np.abs(np.diff([step.steering for step in episode]))) for episode in self.episodes]
        return float(sum(changes)) / self.seconds

    def to_json(self) -> dict[str, Any]:
        """Returns the metrics under the keys that --json prints."""
        departures = self.departures
        return {
            "seconds": round(self.seconds, 1),
            "interventions": len(departures),
            "autonomy": round(max(0, 1 - _SECONDS_PER_INTERVENTION * len(departures) / self.seconds), 4),
            "mean_offset_metres": round(self.cross_track_error, 3),
            "steering_change_per_second": round(self.steering_rate, 3),
            "intervention_places": [step.location for step in departures],
        }


def run_rollout(environments: Sequence[Environment], policy: Policy, keeps_all_frames: bool = False) -> Rollout:
    """Drives every environment to its end, in lockstep so that `policy` gets batches.

    A step keeps its frame if it is the first of its episode or a departure, or if `keeps_all_frames` is set.
    """
    episodes: list[list[RolloutStep]] = [[] for _ in environments]

    def run_batch(indices: Sequence[int]) -> None:
        while indices := [index for index in indices if not environments[index].is_finished]:
            observations = [Observation(environments[index]) for index in indices]
            for index, observation, action in zip(indices, observations, policy(observations), strict=True):
                step = _apply_clipped_action(environments[index], action)
                if observation.is_rendered and (keeps_all_frames or step.is_departure or not episodes[index]):
                    step = step._replace(frame=observation.encode_frame())
                episodes[index].append(step)

    batch_count = max(CPU_COUNT, len(environments) // _MAX_BATCH_SIZE)
    batches = [range(first, len(environments), batch_count) for first in range(batch_count)]
    map_parallel(run_batch, batches, chunk_size=1)
    return Rollout(episodes)


def _apply_clipped_action(environment: Environment, action: Action) -> RolloutStep:
    if math.isfinite(action.steering):
        return environment.apply_action(action._replace(steering=min(1.0, max(-1.0, float(action.steering)))))
    step = environment.apply_action(action._replace(steering=0.0))
    return step._replace(steering=math.nan, is_departure=True)
