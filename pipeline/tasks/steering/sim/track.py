"""The built-in track: a bicycle-model car on a circuit, and the scripted expert that records laps of it."""

import math
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from pipeline.tasks.steering.sim.circuit import POINT_SPACING_METERS, Circuit
from pipeline.tasks.steering.sim.environment import Action, LanePose, RolloutStep
from pipeline.tasks.steering.sim.render import Renderer
from roadcraft.concurrency import concurrent_cached_property, map_parallel
from roadcraft.images import BgrImage, encode_jpeg
from roadcraft.recording_writer import CAMERAS, DriverType, RecordingWriter

MAX_SPEED_MPH = 30.0
FRAME_SECONDS = 0.1
# Short runs on many circuits give more varied textures than full laps of a few.
DEFAULT_CIRCUIT_COUNT = 24
DEFAULT_LAP_COUNT = 0.4

_HALF_CAR_WIDTH_METERS = 0.9
_PHYSICS_STEP_SECONDS = 0.02
_THROTTLE_MPH_PER_SECOND = 14.0
# As recorded in the simulator, any brake value from `_SATURATING_BRAKE` up decelerates at this rate.
_BRAKE_MPH_PER_SECOND = 15.5
_SATURATING_BRAKE = 0.2
_GRAVITY_MPH_PER_SECOND = 9.81 / METERS_PER_SECOND_PER_MPH
_DRAG_PER_SECOND = 0.12
_MAX_REVERSING_MPH = 5

_EXPERT_LOOKAHEAD_METERS = 9
_EXPERT_BRAKING_METERS = 25
_EXPERT_GRIP_FRACTION = 0.7
_EXPERT_OFFSET_AMPLITUDE_METERS = 0.3
_EXPERT_BRAKE_PER_MPH = 0.1
_SIMULATOR_JPEG_QUALITY = 75
_RECORDING_START_TIME = datetime(2020, 1, 1)


def compute_expert_steering(rig: Rig, pose: LanePose, target_offset: float = 0) -> float:
    """Returns the steering for the lane's curvature, plus a correction toward `target_offset` meters to the right."""
    lookahead_error = pose.offset - target_offset + _EXPERT_LOOKAHEAD_METERS * pose.yaw
    correction = 2 * lookahead_error / _EXPERT_LOOKAHEAD_METERS**2
    return float(np.clip(rig.compute_steering(np, pose.curvature - correction), -1, 1))


def compute_safe_speed(circuit: Circuit, curvatures: NDArray[np.float64]) -> float:
    """Returns the expert's mph for `curvatures` of `circuit`, which leaves a margin of grip."""
    meters_per_second = math.sqrt(_EXPERT_GRIP_FRACTION * circuit.grip / np.abs(curvatures).max())
    return min(MAX_SPEED_MPH, meters_per_second / METERS_PER_SECOND_PER_MPH)


class Lap:
    """A car that drives `lap_count` laps of `circuit`. A wheel over the edge puts it back on the centerline."""

    _VERGE_METERS = 0.0  # How far a wheel may go over the edge before that.

    def __init__(self, circuit: Circuit, rig: Rig, lap_count: float = 1, speed: float = MAX_SPEED_MPH) -> None:
        self.circuit = circuit
        self.rig = rig
        self.speed = speed  # mph; negative in reverse
        self._lap_count = lap_count
        self._point_index = 0
        self._reset_to_centerline()

    @property
    def meters(self) -> float:
        return self._point_index * POINT_SPACING_METERS

    @property
    def is_finished(self) -> bool:
        return self.meters >= self._lap_count * self.circuit.length

    @property
    def lane_pose(self) -> LanePose:
        yaw = math.remainder(self.heading - self.circuit.headings.take(self._point_index, mode="wrap"), math.tau)
        return LanePose(self.offset, yaw, self.circuit.curvatures.take(self._point_index + 2, mode="wrap"))

    @property
    def reference_steering(self) -> float:
        return compute_expert_steering(self.rig, self.lane_pose)

    @property
    def safe_speed(self) -> float:
        """The expert's mph for the road within its braking distance."""
        indices = self._point_index + np.arange(round(_EXPERT_BRAKING_METERS / POINT_SPACING_METERS))
        return compute_safe_speed(self.circuit, self.circuit.curvatures.take(indices, mode="wrap"))

    @concurrent_cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.circuit, self.rig)

    def render_view(self, camera: int = 0) -> BgrImage:
        return self._renderer.render_view(self.position, self.heading, camera)

    def apply_action(self, action: Action, seconds: float = FRAME_SECONDS) -> RolloutStep:
        """Advances by `seconds`. Without a throttle, the car holds its speed."""
        reference_steering = self.reference_steering
        substep_count = max(1, math.ceil(seconds / _PHYSICS_STEP_SECONDS - 1e-9))
        for _ in range(substep_count):
            if action.throttle is not None:
                self._update_speed(action.throttle, seconds / substep_count)
            self._update_pose(action.steering, seconds / substep_count)
            offset = self.offset
            clearance = self.circuit.half_width - _HALF_CAR_WIDTH_METERS - abs(offset)
            is_departure = clearance < -self._VERGE_METERS
            if is_departure:
                self._reset_to_centerline()
                break
        location = f"circuit {self.circuit.seed}, {self.meters:.0f} m"
        return RolloutStep(
            seconds, offset, clearance, action.steering, reference_steering, self.speed, is_departure, location
        )

    def _reset_to_centerline(self) -> None:
        index = self._point_index % len(self.circuit.points)
        self.position = self.circuit.points[index].copy()
        self.heading = float(self.circuit.headings[index])
        self.offset = 0.0
        self._wheel_steering = self.reference_steering

    def _update_pose(self, steering: float, seconds: float) -> None:
        lag = max(self.circuit.steering_lag, self.rig.steering_delay)
        self._wheel_steering += (steering - self._wheel_steering) * seconds / (lag + seconds)
        meters_per_second = self.speed * METERS_PER_SECOND_PER_MPH
        # Beyond its grip, the car understeers.
        max_curvature = self.circuit.grip / max(meters_per_second**2, 1e-6)
        curvature = min(max_curvature, max(-max_curvature, self.rig.compute_curvature(self._wheel_steering)))
        self.heading += meters_per_second * seconds * curvature
        self.position += meters_per_second * seconds * np.array([math.cos(self.heading), math.sin(self.heading)])
        self._point_index, self.offset = self.circuit.find_nearest_point(self.position, self._point_index)

    def _update_speed(self, throttle: float, seconds: float) -> None:
        """As in the simulator, a negative throttle brakes a moving car and reverses a slow one."""
        if throttle < 0 and self.speed > _MAX_REVERSING_MPH:
            acceleration = -_BRAKE_MPH_PER_SECOND * min(1, -throttle / _SATURATING_BRAKE)
        else:
            acceleration = _THROTTLE_MPH_PER_SECOND * throttle - _DRAG_PER_SECOND * self.speed
        [slope] = self.circuit.compute_elevations(self.position, self.heading, np.ones(1))
        speed = self.speed + (acceleration - _GRAVITY_MPH_PER_SECOND * slope) * seconds
        self.speed = min(MAX_SPEED_MPH, max(-MAX_SPEED_MPH, speed))


def record_laps(
    directory: Path,
    rig: Rig,
    circuit_count: int = DEFAULT_CIRCUIT_COUNT,
    lap_count: float = DEFAULT_LAP_COUNT,
    is_hard: bool = False,
    first_seed: int = 0,
) -> None:
    """Writes a recording of the expert driving `lap_count` laps on each of `circuit_count` consecutive circuits."""

    def drive_circuit(seed: int) -> list[tuple[list[bytes], float, float, float]]:
        lap = Lap(Circuit(seed, is_hard), rig, lap_count)
        lap.speed = lap.safe_speed
        rows = []
        while not lap.is_finished:
            target_offset = _EXPERT_OFFSET_AMPLITUDE_METERS * math.sin(lap.meters / 20 + seed)
            steering = compute_expert_steering(rig, lap.lane_pose, target_offset)
            speed_error = lap.safe_speed - lap.speed
            throttle = 1.0 if speed_error >= 0 else max(-1, _EXPERT_BRAKE_PER_MPH * speed_error)
            frames = [encode_jpeg(lap.render_view(camera), _SIMULATOR_JPEG_QUALITY) for camera in range(len(CAMERAS))]
            rows.append((frames, steering, throttle, lap.speed))
            lap.apply_action(Action(steering, throttle))
        return rows

    seeds = range(first_seed, first_seed + circuit_count)
    timestamp = _RECORDING_START_TIME
    with closing(RecordingWriter(directory, DriverType.EXPERT)) as writer:
        # Batches bound the number of frames in memory.
        for start in range(0, circuit_count, DEFAULT_CIRCUIT_COUNT):
            for rows in map_parallel(drive_circuit, seeds[start : start + DEFAULT_CIRCUIT_COUNT], chunk_size=1):
                timestamp += timedelta(minutes=1)
                for row in rows:
                    timestamp += timedelta(seconds=FRAME_SECONDS)
                    writer.write_row(timestamp, *row)
