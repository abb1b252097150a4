"""The simulators and rigs of the verdict benchmark, and the imperfect scripted driver that records them."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.metadrive.road import WHEELBASE_METERS, MetaDriveRoad, build_camera_config
from benchmarks.metadrive.simulator import MetaDrive
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from pipeline.tasks.steering.sim.circuit import FIRST_TEST_SEED, Circuit
from pipeline.tasks.steering.sim.environment import Action, DelayedEnvironment, Policy, Rollout, run_rollout
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, Lap, compute_expert_steering
from roadcraft.images import encode_jpeg
from roadcraft.recording_writer import DriverType, RecordingWriter

RECORDING_SECONDS = 475
RECORDING_SPEED_MPH = 22
TEST_DRIVE_SECONDS = 180
RIGS = {
    "udacity": Rig(),
    "dashcam": Rig(bonnet_row=160, focal_length=250, horizon_row=88, camera_height=1.6, full_lock=40),
    "small": Rig(160, 120, bonnet_row=120, focal_length=90, horizon_row=50, camera_height=1.5, full_lock=30),
}

_SECONDS_PER_CIRCUIT = 20
_RECORDING_START_TIME = datetime(2021, 6, 1)
_PAUSE_BETWEEN_ROADS_SECONDS = 60
_RECORDED_THROTTLE = 0.5
_JPEG_QUALITY = 75
# The driver's target offset from the lane center is a mean-reverting random walk.
_OFFSET_DECAY_FRAMES = 25
_OFFSET_NOISE_STD_METERS = 0.13
_KEYBOARD_STEERING_STEP = 0.15
_MAX_DECELERATION_MPH_PER_FRAME = 1
_MAX_ACCELERATION_MPH_PER_FRAME = 0.5


class Scenario(NamedTuple):
    """A road type with one of RIGS.

    "easy" and "hard" are the built-in circuits. "tub" is MetaDrive with what a tub holds: one camera and no speed.
    """

    road_type: Literal["metadrive", "tub", "easy", "hard"]
    rig_name: str

    def __str__(self) -> str:
        return f"{self.road_type}-{self.rig_name}"

    @property
    def is_metadrive(self) -> bool:
        return self.road_type in ("metadrive", "tub")

    @property
    def rig(self) -> Rig:
        """The ground-truth rig."""
        rig = RIGS[self.rig_name]
        return dataclasses.replace(rig, wheelbase=WHEELBASE_METERS) if self.is_metadrive else rig

    def generate_roads(
        self, metadrive_python: Path, seconds: float, speed: float, *, is_unseen: bool
    ) -> Iterator[MetaDriveRoad | Lap]:
        """Yields roads, each of which must be driven before the next is requested.

        Args:
            metadrive_python: The interpreter that `install_metadrive` returns.
            seconds: The approximate total driving time.
            speed: The initial speed in mph.
            is_unseen: Whether to use road seeds that no recording contains.
        """
        first_seed = FIRST_TEST_SEED if is_unseen else 0
        if self.is_metadrive:
            with MetaDrive(metadrive_python, build_camera_config(self.rig), self.rig.full_lock) as simulator:
                yield MetaDriveRoad(simulator, self.rig, first_seed, speed, seconds)
            return
        for index in range(math.ceil(seconds / _SECONDS_PER_CIRCUIT)):
            circuit = Circuit(first_seed + index, is_hard=self.road_type == "hard")
            lap_fraction = _SECONDS_PER_CIRCUIT * speed * METERS_PER_SECOND_PER_MPH / circuit.length
            yield Lap(circuit, self.rig, lap_fraction, speed)

    def drive_unseen_roads(self, metadrive_python: Path, policy: Policy, speed: float) -> Rollout:
        """Drives `policy` for TEST_DRIVE_SECONDS at a constant `speed` in mph.

        The drive is in simulated time, at 10 frames per second, and each command takes effect 100 ms after its frame.
        """
        roads = self.generate_roads(metadrive_python, TEST_DRIVE_SECONDS, speed, is_unseen=True)
        return Rollout([run_rollout([DelayedEnvironment(road)], policy).steps for road in roads])

    def write_recording(
        self, metadrive_python: Path, output_directory: Path, seconds: float = RECORDING_SECONDS
    ) -> None:
        """Records `seconds` of a driver who drifts around the lane center into `output_directory`.

        With the "udacity" rig, the recording has three cameras and its steering is quantized like a keyboard's.
        """
        rng = np.random.default_rng(0)
        timestamp = _RECORDING_START_TIME
        is_udacity = self.rig_name == "udacity"
        camera_count = 3 if is_udacity else 1
        with closing(RecordingWriter(output_directory, DriverType.HUMAN)) as writer:
            for road in self.generate_roads(metadrive_python, seconds, RECORDING_SPEED_MPH, is_unseen=False):
                target_offset = 0.0
                quantization_error = 0.0
                previous_seed = None
                while not road.is_finished:
                    seed = road.road_seed if isinstance(road, MetaDriveRoad) else road.circuit.seed
                    interval = FRAME_SECONDS if seed == previous_seed else _PAUSE_BETWEEN_ROADS_SECONDS
                    timestamp += timedelta(seconds=interval)
                    previous_seed = seed
                    target_offset += -target_offset / _OFFSET_DECAY_FRAMES + rng.normal(0, _OFFSET_NOISE_STD_METERS)
                    steering = compute_expert_steering(road.rig, road.lane_pose, target_offset)
                    if is_udacity:
                        steering, quantization_error = _quantize_steering(quantization_error + steering)
                    if isinstance(road, Lap) and self.road_type == "hard":
                        _approach_safe_speed(road)
                    frames = [encode_jpeg(road.render_view(camera), _JPEG_QUALITY) for camera in range(camera_count)]
                    writer.write_row(timestamp, frames, steering, _RECORDED_THROTTLE, road.speed)
                    road.apply_action(Action(steering))


def _quantize_steering(steering: float) -> tuple[float, float]:
    """Returns the keyboard value nearest to `steering`, and the error to carry into the next frame."""
    quantized = float(np.clip(round(steering / _KEYBOARD_STEERING_STEP) * _KEYBOARD_STEERING_STEP, -1, 1))
    return quantized, steering - quantized


def _approach_safe_speed(lap: Lap) -> None:
    speed_error = min(RECORDING_SPEED_MPH, lap.safe_speed) - lap.speed
    lap.speed += np.clip(speed_error, -_MAX_DECELERATION_MPH_PER_FRAME, _MAX_ACCELERATION_MPH_PER_FRAME)
