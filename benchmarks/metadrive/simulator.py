"""Controls MetaDrive in a child process. Offsets, angles and steering are positive to the right.

A request is one line of JSON: the name of a method of the worker's `Simulation`, followed by its arguments. A response
is one line with a byte count, followed by that many bytes.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple, Self

from benchmarks.metadrive.environment import MetaDriveError, find_xvfb_run

_WORKER_PATH = Path(__file__).with_name("worker.py")
_TICK_SECONDS = 0.01
_MAX_FULL_LOCK_DEGREES = 40
_MAX_SPEED_MPH = 49  # MetaDrive applies no engine force above 80 km/h.
_EXIT_TIMEOUT_SECONDS = 5
_LOG_TAIL_CHARACTERS = 4000
# MetaDrive writes to stdout, and some versions of xvfb-run merge stderr into stdout. This script therefore moves the
# response pipe to file descriptor 3, and appends stdout and stderr to the file in $0.
_REDIRECT_SCRIPT = 'exec "$@" 3>&1 >>"$0" 2>&1'


class CameraConfig(NamedTuple):
    """A row of identical cameras above the car's center, which do not pitch or roll with the suspension."""

    width: int
    height: int
    focal_length: float  # pixels
    horizon_row: float  # for a level road; set by pitching the camera, with the principal point at the image center
    camera_height: float  # meters above the road
    lateral_offsets: tuple[float, ...]  # meters right of the car's centerline, one per camera


class VehicleState(NamedTuple):
    """The car's state relative to its lane, after a reset or a step."""

    offset: float  # meters right of the lane center
    yaw: float  # radians right of the lane direction
    curvature: float  # of the lane 2 m ahead, in 1/meters
    speed: float  # mph, measured from the car's velocity
    distance: float  # meters along the road since the reset
    has_departed: bool  # the car's center left the lane in this step; it was recentered and aligned, at the same speed
    is_finished: bool  # the car has reached the end of the road


class MetaDrive:
    """Simulates one car on an empty road. The worker exits when its stdin closes, so also if this process is killed.

    Args:
        python: The interpreter that `install_metadrive` returns.
        camera: The geometry of the cameras.
        full_lock: The wheel angle in degrees at a steering value of 1.
    """

    def __init__(self, python: Path, camera: CameraConfig, full_lock: float) -> None:
        if not 0 < full_lock <= _MAX_FULL_LOCK_DEGREES:
            raise ValueError(f"full_lock must be in (0, {_MAX_FULL_LOCK_DEGREES}] degrees; got {full_lock}")
        if min(camera.width, camera.height, camera.focal_length, camera.camera_height) <= 0:
            raise ValueError(f"camera must have a positive width, height, focal_length and camera_height; got {camera}")
        if not camera.lateral_offsets:
            raise ValueError(f"camera.lateral_offsets must not be empty; got {camera}")
        self._camera = camera
        self._full_lock = full_lock
        self._has_road = False
        xvfb_command = [find_xvfb_run(), "--auto-servernum", "--server-args=-screen 0 64x64x24"]
        self._log_file = tempfile.NamedTemporaryFile(prefix="metadrive-", suffix=".log")  # noqa: SIM115
        with Path(self._log_file.name).open("ab") as stderr_file:
            self._process = subprocess.Popen(
                [*xvfb_command, "sh", "-c", _REDIRECT_SCRIPT, self._log_file.name, python, "-I", _WORKER_PATH],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                start_new_session=True,  # Ctrl-C would terminate xvfb-run before it has stopped its X server.
            )
        assert self._process.stdin
        assert self._process.stdout
        self._request_pipe = self._process.stdin
        self._response_pipe = self._process.stdout
        self._call_worker(
            "mount_camera", camera.width, camera.height, camera.focal_length, camera.horizon_row, camera.camera_height
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_worker()
        self._log_file.close()

    def reset(self, road_seed: int, speed: float) -> VehicleState:
        """Places the car at the start of the road generated from `road_seed`, on the lane center, at `speed` mph."""
        if not 0 <= speed <= _MAX_SPEED_MPH:
            raise ValueError(f"speed must be in [0, {_MAX_SPEED_MPH}] mph; got {speed}")
        response = self._call_worker("reset", int(road_seed), float(speed))
        self._has_road = True
        return VehicleState(**json.loads(response))

    def render_frame(self, camera_index: int = 0) -> bytes:
        """Returns the current frame of the camera at `camera_index` as a JPEG."""
        self._require_road()
        return self._call_worker("render_frame", self._camera.lateral_offsets[camera_index])

    def step(self, steering: float, throttle: float | None, seconds: float) -> VehicleState:
        """Advances the simulation and returns the new state.

        Args:
            steering: The fraction of full lock, clipped to [-1, 1].
            throttle: Clipped to [-1, 1]. A negative value brakes, and None holds the speed that `reset` was given.
            seconds: The simulated duration, a positive multiple of 0.01.
        """
        self._require_road()
        tick_count = round(seconds / _TICK_SECONDS)
        if tick_count < 1 or not math.isclose(tick_count * _TICK_SECONDS, seconds, abs_tol=1e-6):
            raise ValueError(f"seconds must be a positive multiple of {_TICK_SECONDS}; got {seconds}")
        wheel_degrees = _clip_control("steering", steering) * self._full_lock
        if throttle is not None:
            throttle = _clip_control("throttle", throttle)
        response = self._call_worker("step", wheel_degrees, throttle, tick_count)
        return VehicleState(**json.loads(response))

    def _require_road(self) -> None:
        if not self._has_road:
            raise ValueError("no road is loaded; call reset() first")

    def _call_worker(self, method_name: str, *arguments: object) -> bytes:
        if self._request_pipe.closed:
            raise MetaDriveError(f"cannot call {method_name}: the MetaDrive worker has been stopped")
        try:
            with contextlib.suppress(BrokenPipeError):
                self._request_pipe.write(json.dumps([method_name, *arguments], default=float).encode() + b"\n")
                self._request_pipe.flush()
                if header := self._response_pipe.readline():
                    byte_count = int(header)
                    response = self._response_pipe.read(byte_count)
                    if len(response) == byte_count:
                        return response
        except BaseException:
            self._stop_worker()  # An unread response would be returned for the next request.
            raise
        self._stop_worker()
        log_tail = Path(self._log_file.name).read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:].strip()
        self._log_file.close()
        raise MetaDriveError(f"MetaDrive exited with status {self._process.returncode}. Its output:\n{log_tail}")

    def _stop_worker(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._request_pipe.close()
        self._response_pipe.close()
        try:
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def _clip_control(name: str, value: float) -> float:
    if math.isnan(value):
        raise ValueError(f"{name} must be a number; got NaN")
    return max(-1.0, min(1.0, float(value)))
