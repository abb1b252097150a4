"""The replay: a virtual car follows a recorded drive, and sees the nearest real camera re-projected to its pose.

This is the resimulation of NVIDIA's PilotNet paper (Bojarski et al. 2016), at a chosen speed, with delayed commands,
and against the road's measured edges.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.steering.calibration.measurement import compute_interval_means
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH
from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.sim.environment import Action, RolloutStep
from pipeline.tasks.steering.sim.road_edges import RoadEdges, measure_road_edges
from roadcraft.concurrency import concurrent_cached_property
from roadcraft.images import BgrImage

# The mean age of the command in effect: 100 ms of latency, half a frame at 10 Hz, and a margin of a third.
_COMMAND_AGE_SECONDS = 0.2
# Longer driving is cut into segments, which are replayed in parallel.
_MAX_SEGMENT_ROWS = 300
_MIN_SEGMENT_ROWS = 5
_MIN_PATH_LENGTH_RATIO = 0.3


class Segment:
    """Consecutive `rows` of `recording` in which the car moves, and the path that it took."""

    def __init__(self, recording: Recording, rows: NDArray[np.int64]) -> None:
        self.recording = recording
        self.rows = rows
        self.rig = recording.get_rig(rows[0])
        times = recording.seconds[rows]
        command_times = times - self.rig.steering_delay
        steering = compute_interval_means(times, recording.steering[rows], command_times[:-1], command_times[1:])
        # These two have a value for each step from one row to the next.
        self.step_meters = recording.speed[rows[:-1]] * METERS_PER_SECOND_PER_MPH * np.diff(times)
        self.curvatures = self.rig.compute_curvature(steering)
        self.meters = float(self.step_meters.sum())

    @concurrent_cached_property
    def edges(self) -> RoadEdges:
        distances = np.r_[0, np.cumsum(self.step_meters)]
        headings = np.r_[0, np.cumsum(self.step_meters * self.curvatures)]
        return measure_road_edges(self.read_frame, distances, headings, self.rig)

    def read_frame(self, index: int, camera: int = CENTER) -> BgrImage:
        """Returns the frame of `camera` at `index` within the segment, with the center camera's bonnet.

        A side camera's own bonnet would tell a network its offset, which nothing does when it drives.
        """
        frame = self.recording.read_frame(self.rows[index], camera)
        if camera != CENTER and self.rig.bonnet_row < self.rig.height:
            frame[self.rig.bonnet_row :] = self._bonnet
        return frame

    @concurrent_cached_property
    def _bonnet(self) -> BgrImage:
        # The median also removes whatever the road showed beside the bonnet in any one frame.
        rows = self.rows[:: max(1, len(self.rows) // 9)]
        strips = [self.recording.read_frame(row)[self.rig.bonnet_row :] for row in rows]
        return np.median(strips, axis=0).astype(np.uint8)


class ReplayEnvironment:
    """Drives `segment` at a constant `speed` in mph. After a departure, the car is put back on the driver's path.

    The steps' offsets are relative to a target line that is `target_offset` meters right of the road's center.
    """

    def __init__(self, segment: Segment, speed: float, target_offset: float = 0) -> None:
        self.speed = speed
        self._target_offset = target_offset
        self._segment = segment
        self._rig = segment.rig
        self._index = 0
        # The pose relative to the recorded car, in meters and radians to the right.
        self._offset = 0.0
        self._yaw = 0.0
        self._time = 0.0
        self._commands: deque[tuple[float, float]] = deque(maxlen=64)  # (time, steering)

    @property
    def is_finished(self) -> bool:
        return self._index >= len(self._segment.step_meters)

    @property
    def reference_steering(self) -> float:
        return float(self._segment.recording.steering[self._segment.rows[self._index]])

    def render_view(self) -> BgrImage:
        segment = self._segment
        residual_offsets = self._offset - self._rig.camera_offsets
        has_image = segment.recording.images[segment.rows[self._index]] != ""
        camera = int(np.where(has_image, np.abs(residual_offsets), np.inf).argmin())
        return self._rig.synthesize_view(segment.read_frame(self._index, camera), residual_offsets[camera], self._yaw)

    def apply_action(self, action: Action) -> RolloutStep:
        """Advances to the next row. The throttle is ignored."""
        segment = self._segment
        row = int(segment.rows[self._index])
        reference_steering = self.reference_steering
        meters = float(segment.step_meters[self._index])
        seconds = meters / (self.speed * METERS_PER_SECOND_PER_MPH)
        steering = self._delay_steering(action.steering, seconds)
        recorded_curvature = segment.curvatures[self._index]
        # On the outside of a curve, the car travels further than the driver did.
        own_meters = meters * max(_MIN_PATH_LENGTH_RATIO, 1 - recorded_curvature * self._offset)
        self._yaw += own_meters * self._rig.compute_curvature(steering) - meters * recorded_curvature
        self._offset += own_meters * math.sin(self._yaw)
        self._index += 1

        left = float(segment.edges.left[self._index])
        right = float(segment.edges.right[self._index])
        clearance = min(left + self._offset, right - self._offset)
        step = RolloutStep(
            seconds=seconds,
            offset=self._offset - (right - left) / 2 - self._target_offset,
            clearance=clearance,
            steering=action.steering,
            reference_steering=reference_steering,
            speed=self.speed,
            is_departure=clearance < 0,
            location=segment.recording.format_location(row),
            row=row,
        )
        if step.is_departure:
            self._offset = 0.0
            self._yaw = 0.0
            self._commands.clear()
        return step

    def _delay_steering(self, steering: float, seconds: float) -> float:
        """Queues `steering`, and returns the mean of the commands that are in effect during this step."""
        # Holding a command for a step already ages it by half a step.
        delay = _COMMAND_AGE_SECONDS + max(0, self._rig.steering_delay) - seconds / 2
        self._commands.append((self._time, steering))
        start_time = self._time - delay
        self._time += seconds
        if delay <= 0:
            return steering
        # This is `compute_interval_means` for one interval, without NumPy's overhead. The oldest command extends back.
        integral = 0.0
        end_time = start_time + seconds
        for command_time, command in reversed(self._commands):
            if command_time <= start_time:
                break
            if command_time < end_time:
                integral += command * (end_time - command_time)
                end_time = command_time
        return (integral + command * (end_time - start_time)) / seconds


def compute_target_offset(segments: Sequence[Segment]) -> float:
    """Returns the driver's median meters right of the road's center, which is not 0 if they keep to a lane."""
    return float(np.median(np.concatenate([segment.edges.left - segment.edges.right for segment in segments]))) / 2


def find_replay_segments(recording: Recording, is_included: NDArray[np.bool_] | None = None) -> list[Segment]:
    """Returns the segments in which the car moves, within the row mask `is_included` if it is given."""
    is_moving = np.zeros(len(recording), bool)
    for log_name, rig in recording.rigs.items():
        is_moving |= (recording.log_name == log_name) & (recording.speed > rig.profile.min_moving_mph)
    segments = []
    for rows in recording.find_segments(is_moving if is_included is None else is_moving & is_included):
        # Equal parts leave no short remainder, which evaluation would skip.
        parts = np.array_split(rows, math.ceil(len(rows) / _MAX_SEGMENT_ROWS))
        segments += [Segment(recording, part) for part in parts if len(part) >= _MIN_SEGMENT_ROWS]
    return segments
