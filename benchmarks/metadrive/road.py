"""Adapts MetaDrive to `PhysicsEnvironment`, so that the same code records and drives it and the built-in track."""

from benchmarks.metadrive.simulator import CameraConfig, MetaDrive
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.sim.environment import Action, LanePose, RolloutStep
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, compute_expert_steering
from roadcraft.images import BgrImage, decode_bgr

# Measured from the turning radius of MetaDrive's car at 22 mph.
WHEELBASE_METERS = 2.5
_HALF_LANE_WIDTH_METERS = 2.25


def build_camera_config(rig: Rig) -> CameraConfig:
    """Returns the MetaDrive cameras that have the geometry of `rig`."""
    lateral_offsets = tuple(rig.camera_offsets.tolist())
    return CameraConfig(rig.width, rig.height, rig.focal_length, rig.horizon_row, rig.camera_height, lateral_offsets)


class MetaDriveRoad:
    """Drives the roads with consecutive seeds from `first_seed`, starting at `speed` mph, for `seconds` in total."""

    def __init__(self, simulator: MetaDrive, rig: Rig, first_seed: int, speed: float, seconds: float) -> None:
        self.rig = rig
        self.road_seed = first_seed
        self.safe_speed = speed
        self._simulator = simulator
        self._remaining_seconds = seconds
        self._state = simulator.reset(first_seed, speed)

    @property
    def is_finished(self) -> bool:
        return self._remaining_seconds <= 1e-6

    @property
    def speed(self) -> float:
        return self._state.speed

    @property
    def lane_pose(self) -> LanePose:
        return LanePose(self._state.offset, self._state.yaw, self._state.curvature)

    def render_view(self, camera: int = 0) -> BgrImage:
        """Returns the current frame of the camera with the index `camera`."""
        return decode_bgr(self._simulator.render_frame(camera))

    def apply_action(self, action: Action, seconds: float = FRAME_SECONDS) -> RolloutStep:
        """Applies `action` for `seconds`, rounded to 0.01, and starts the next road if the current one ends."""
        reference_steering = compute_expert_steering(self.rig, self.lane_pose)
        seconds = max(0.01, round(seconds, 2))
        state = self._simulator.step(action.steering, action.throttle, seconds)
        self._state = state
        self._remaining_seconds -= seconds
        location = f"road {self.road_seed}, {state.distance:.0f} m"
        if state.is_finished:
            self.road_seed += 1
            self._state = self._simulator.reset(self.road_seed, state.speed if action.throttle else self.safe_speed)
        clearance = _HALF_LANE_WIDTH_METERS - abs(state.offset)
        return RolloutStep(
            seconds,
            state.offset,
            clearance,
            action.steering,
            reference_steering,
            state.speed,
            state.has_departed,
            location,
        )
