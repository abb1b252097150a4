"""Drives Udacity's simulator or the Donkey simulator with a steering model on TF Serving or the local server."""

import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from bridge.control_service import ControlService
from bridge.donkey_client import DonkeyClient
from bridge.donkey_vehicle import DonkeyVehicle
from bridge.pilot import Pilot
from bridge.socket_server import (
    SimulatorServer,
    create_http_app,
    run_in_background,
    run_in_thread,
    sleep_cooperatively,
    start_http_server,
)
from bridge.speed_control import FixedThrottle, SpeedController
from bridge.status import NonBlockingConsole, StatusReporter
from bridge.vehicle import UdacityVehicle, Vehicle
from roadcraft.cli import run_command
from roadcraft.control_protocol import MAX_TARGET_SPEED
from roadcraft.errors import UserError
from roadcraft.flags import option
from roadcraft.signals import defer_stop_signals
from serving.card import CAR_MODEL_NAME
from serving.client import DEFAULT_SERVER, Client, Prediction


class _SimulatorDefaults(NamedTuple):
    model_name: str
    speed: float


_DEFAULTS = {"udacity": _SimulatorDefaults("steering", 20.0), "donkey": _SimulatorDefaults(CAR_MODEL_NAME, 2.5)}
_DEFAULT_DONKEY_ADDRESS = "127.0.0.1:9091"
_MAX_PORT = 65535


@dataclass(frozen=True)
class BridgeConfig:
    """The flags of `python -m bridge`."""

    simulator: Literal["udacity", "donkey"] = option("udacity", "The simulator to drive.")
    simulator_address: str = option("", f"HOST:PORT of the Donkey simulator; by default {_DEFAULT_DONKEY_ADDRESS}.")
    scene: str = option("generated_track", "The scene to load if the Donkey simulator is in its menu.")
    server: str = option(DEFAULT_SERVER, "HOST:PORT of the model server.")
    model_name: str = option("", "NAME for exports/NAME. By default steering, or car for the Donkey simulator.")
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(4567, "The port of Udacity's simulator, /control and /metrics; 0 picks one.", high=_MAX_PORT)
    speed: float | None = option(
        None,
        "Target speed in mph, reduced for curves. By default 20 (the top speed is 30), or 2.5 in the Donkey simulator.",
        high=MAX_TARGET_SPEED,
    )
    throttle: float | None = option(None, "A fixed throttle, used instead of --speed.", high=1)
    timeout: float = option(0.25, "Seconds to wait for the model before braking.", low=0.01, flag_name="deadline")
    record_dir: str = option("", "Saves each drive as a recording in a new subdirectory of this directory.")
    corrections_dir: str = option(
        "recordings/corrections", "Saves each drive's takeovers in a new subdirectory of this directory."
    )

    def __post_init__(self) -> None:
        if self.simulator_address and self.simulator != "donkey":
            raise UserError("--simulator_address needs --simulator=donkey; Udacity's simulator connects to --port")


def _parse_simulator_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", address, re.ASCII)
    if not match or not 0 < int(match[2]) <= _MAX_PORT:
        raise UserError(f"--simulator_address takes HOST:PORT, such as {_DEFAULT_DONKEY_ADDRESS}; got {address!r}")
    return match[1], int(match[2])


def main(config: BridgeConfig) -> None:
    """Drives until a stop signal arrives."""
    donkey_address = _parse_simulator_address(config.simulator_address or _DEFAULT_DONKEY_ADDRESS)
    model_name = config.model_name or _DEFAULTS[config.simulator].model_name
    speed = _DEFAULTS[config.simulator].speed if config.speed is None else config.speed
    record_directory = Path(config.record_dir).expanduser() if config.record_dir else None
    if record_directory:
        record_directory.mkdir(parents=True, exist_ok=True)
    corrections_directory = Path(config.corrections_dir).expanduser() if config.corrections_dir else None
    with (
        Client(config.server) as client,
        closing(NonBlockingConsole()) as console,
        defer_stop_signals() as stop_request,
    ):
        reporter = StatusReporter(console.write, console.is_terminal)
        target_speed = speed if config.throttle is None else None
        control = ControlService(config.simulator, model_name, target_speed, sleep_cooperatively)

        def predict_steering(image: bytes) -> Prediction:
            return run_in_thread(client.predict, model_name, [image], timeout=config.timeout)

        def create_controller() -> SpeedController | FixedThrottle:
            return SpeedController(speed) if config.throttle is None else FixedThrottle(config.throttle)

        def create_pilot(vehicle: Vehicle) -> Pilot:
            return Pilot(
                predict_steering, vehicle, reporter, record_directory, corrections_directory, run_in_background
            )

        def create_udacity_pilot() -> Pilot:
            return create_pilot(UdacityVehicle(create_controller()))

        def create_donkey_pilot() -> tuple[Pilot, DonkeyVehicle]:
            vehicle = DonkeyVehicle(create_controller())
            return create_pilot(vehicle), vehicle

        if config.simulator == "udacity":
            SimulatorServer(create_udacity_pilot, reporter, stop_request, control).serve(config.host, config.port)
        else:
            port = start_http_server(create_http_app(reporter, control), config.host, config.port)
            reporter.log_message(f"Connecting to the Donkey simulator. Listening on {config.host}:{port}")
            DonkeyClient(create_donkey_pilot, reporter, stop_request, control, config.scene).drive(*donkey_address)


if __name__ == "__main__":
    run_command(main, BridgeConfig())
