"""Connects to the Donkey simulator, which listens on TCP and pushes telemetry without waiting for replies."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from bridge.control_service import ControlService
from bridge.donkey_protocol import format_control, format_message, parse_message
from bridge.donkey_vehicle import DonkeyVehicle
from bridge.pilot import Pilot
from bridge.socket_server import MAX_MESSAGE_BYTES, open_connection, sleep_cooperatively
from bridge.status import StatusReporter
from roadcraft.control_protocol import PilotState
from roadcraft.signals import StopRequest

_POLL_SECONDS = 0.05
_CONNECT_TIMEOUT_SECONDS = 1
_RECONNECT_SECONDS = 0.5
# The simulator holds its last command, so the car is braked if telemetry stops for this long.
_TELEMETRY_TIMEOUT_SECONDS = 0.5
_SCENE_TIMEOUT_SECONDS = 20


class DonkeyClient:
    """Drives one car, and reconnects whenever the connection fails.

    Args:
        create_pilot: Creates the pilot and the vehicle for a newly loaded car.
        reporter: Receives messages and holds the metrics.
        stop_request: Ends `drive` once it is set.
        control: Serves the control protocol.
        scene: The scene to load if the simulator is in its menu.
    """

    def __init__(
        self,
        create_pilot: Callable[[], tuple[Pilot, DonkeyVehicle]],
        reporter: StatusReporter,
        stop_request: StopRequest,
        control: ControlService,
        scene: str,
    ) -> None:
        self._create_pilot = create_pilot
        self._reporter = reporter
        self._stop_request = stop_request
        self._control = control
        self._scene = scene
        self._car: tuple[Pilot, DonkeyVehicle] | None = None
        self._telemetry_deadline: float | None = None
        self._scene_deadline: float | None = None
        reporter.simulator_gauge.set_function(lambda: bool(self._car and self._car[0].state is not PilotState.IDLE))

    def drive(self, host: str, port: int) -> None:
        """Drives the simulator at `host` and `port` until a stop is requested."""
        while not self._stop_request.is_requested:
            try:
                with contextlib.closing(open_connection(host, port, _CONNECT_TIMEOUT_SECONDS)) as connection:
                    self._reporter.log_message("Simulator connected.")
                    self._serve_connection(connection)
            except OSError as error:
                cause = error.strerror or error
                self._reporter.log_message(f"Waiting for the Donkey simulator at {host}:{port} ({cause}).")
                sleep_cooperatively(_RECONNECT_SECONDS)

    def _serve_connection(self, connection: Any) -> None:
        partial_line = b""
        self._scene_deadline = None
        try:
            while not self._stop_request.is_requested:
                *lines, partial_line = (partial_line + _receive_available(connection)).split(b"\n")
                if len(partial_line) > MAX_MESSAGE_BYTES:
                    raise ConnectionError(f"it sent a message of over {MAX_MESSAGE_BYTES:,} bytes")
                self._handle_lines(connection, lines)
                self._check_timeouts(connection)
                self._reporter.refresh_status_line()
                sleep_cooperatively(0)  # A socket that always has data would never yield.
        finally:
            if self._car:
                self._car[0].set_state(PilotState.STOPPING)
                with contextlib.suppress(OSError):
                    connection.sendall(format_control(self._car[0].get_brake_command()))
            self._remove_car()

    def _handle_lines(self, connection: Any, lines: list[bytes]) -> None:
        """Scores every frame, but steers only the newest, so that a slow model builds no backlog."""
        latest_telemetry: dict[str, Any] | None = None
        for message in map(parse_message, filter(bytes.strip, lines)):
            if message is None:
                latest_telemetry = {} if self._car else None  # The pilot brakes, as for any invalid telemetry.
                continue
            match message:
                case {"msg_type": "telemetry"}:
                    self._get_car()[1].score_telemetry(message)
                    latest_telemetry = message
                case {"msg_type": "collision_with_starting_line"}:
                    self._report_lap(message)
                case {"msg_type": "scene_selection_ready"}:
                    self._remove_car()
                    latest_telemetry = None
                    connection.sendall(format_message("load_scene", scene_name=self._scene))
                    self._scene_deadline = time.perf_counter() + _SCENE_TIMEOUT_SECONDS
                case {"msg_type": "car_loaded"}:
                    self._scene_deadline = None
                case {"msg_type": "scene_names", "scene_names": list(names)} if self._scene not in names:
                    names_text = ", ".join(map(str, names))
                    self._reporter.log_message(f"--scene must be one of {names_text}; got {self._scene!r}")
        if latest_telemetry is not None:
            connection.sendall(format_control(self._get_car()[0].handle_telemetry(latest_telemetry)))
            self._telemetry_deadline = time.perf_counter() + _TELEMETRY_TIMEOUT_SECONDS

    def _check_timeouts(self, connection: Any) -> None:
        now = time.perf_counter()
        if self._scene_deadline and now > self._scene_deadline:
            self._scene_deadline = None
            self._reporter.log_message(f"The simulator has not loaded --scene={self._scene}.")
            connection.sendall(format_message("get_scene_names"))
        if not self._car:
            return
        pilot, _ = self._car
        pilot.check_idle_timeout()
        if self._telemetry_deadline and now > self._telemetry_deadline:
            self._telemetry_deadline = None
            connection.sendall(format_control(pilot.get_brake_command()))

    def _report_lap(self, message: dict[str, Any]) -> None:
        _, vehicle = self._get_car()
        if lap_seconds := vehicle.score_line_crossing(message):
            scores = vehicle.scores
            self._reporter.log_message(
                f"Lap: {lap_seconds:.2f} s. So far: mean cross-track error {scores.mean_cross_track_error or 0:.2f}, "
                f"collisions {scores.collision_count}."
            )

    def _get_car(self) -> tuple[Pilot, DonkeyVehicle]:
        if not self._car:
            self._car = self._create_pilot()
            self._control.add_pilot(self._car[0])
        return self._car

    def _remove_car(self) -> None:
        if self._car:
            self._control.remove_pilot(self._car[0])
            self._car[0].close()
        self._car = None
        self._telemetry_deadline = None


def _receive_available(connection: Any) -> bytes:
    """Returns the bytes that have arrived, after waiting up to `_POLL_SECONDS` for any."""
    connection.settimeout(_POLL_SECONDS)
    try:
        data = connection.recv(MAX_MESSAGE_BYTES)
    except TimeoutError:
        return b""
    finally:
        connection.settimeout(_CONNECT_TIMEOUT_SECONDS)
    if not data:
        raise ConnectionError("it closed the connection")
    return data
