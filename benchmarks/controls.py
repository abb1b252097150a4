"""Controls for the replay: the recorded steering, which must do well, and bare ground, on which no model should."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.environment import Action, Rollout
from pipeline.tasks.steering.sim.render import Renderer
from pipeline.tasks.steering.sim.replay import ReplayEnvironment, Segment
from pipeline.tasks.steering.sim.track import Lap
from roadcraft.images import BgrImage


class RoadlessSegment(Segment):
    """Has the path and the road edges of `segment`, but frames of bare ground."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment.recording, segment.rows)
        self.edges = segment.edges
        self._circuit = Circuit(0)
        self._renderer = Renderer(self._circuit, self.rig, has_road=False)

    def read_frame(self, index: int, camera: int = CENTER) -> BgrImage:
        # Each row has a random pose, so that the ground gives no hint of the direction to take.
        rng = np.random.default_rng(self.rows[index])
        return self._renderer.render_view(rng.choice(self._circuit.points), rng.uniform(0, math.tau), camera)


def drive_as_recorded(environments: Sequence[ReplayEnvironment | Lap]) -> Rollout:
    """Drives each of `environments` with its reference steering."""
    episodes = []
    for environment in environments:
        steps = []
        while not environment.is_finished:
            steps.append(environment.apply_action(Action(environment.reference_steering)))
        episodes.append(steps)
    return Rollout(episodes)
