"""Drives an environment through a bridge in real time, with the wire behavior of Udacity's simulator."""

import base64
import contextlib
import json
import math
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
import websocket
from websocket import ABNF

from pipeline.tasks.steering.sim.environment import Action, PhysicsEnvironment, Rollout, RolloutStep
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg

# In these locales, .NET parses a "." as a decimal mark, as a thousands separator, and as an error.
Locale = Literal["english", "german", "french"]

_FRAGMENT_BYTES = 1016
_PING_INTERVAL_SECONDS = 25
_MIN_FRAME_SECONDS = 1 / 30
# A longer step means that the process was suspended.
_MAX_STEP_SECONDS = 10
_STATIONARY_TIMEOUT_SECONDS = 10


class SimulatorCommand(NamedTuple):
    """A reply as the simulator parses it."""

    steering: float
    throttle: float


class InvalidReplyError(Exception):
    """The simulator would drop this reply and send no more frames."""


class SimulatorSocket:
    """A client that reproduces the simulator's protocol, including its defects.

    It never sends socket.io's CONNECT, pings as the older protocol did, writes each message as small fragments with
    Nagle's algorithm on, and formats and parses numbers in `locale`. Receiving before sending a frame imitates a
    simulator that missed its "open" events.
    """

    def __init__(self, host: str, port: int, locale: Locale = "english", timeout: float = 10) -> None:
        self._locale = locale
        self._socket = websocket.create_connection(
            f"ws://{host}:{port}/socket.io/?EIO=4&transport=websocket",
            timeout=timeout,
            header=["User-Agent: websocket-sharp/1.0"],
            suppress_origin=True,
            sockopt=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)],
            http_no_proxy=["*"],
            skip_utf8_validation=True,
        )
        self.pong_count = 0
        self._next_ping_time = math.inf
        self.send("2")

    def send(self, message: str) -> None:
        """Sends `message` as the simulator's fragments."""
        data = message.encode()
        for start in range(0, len(data), _FRAGMENT_BYTES):
            opcode = ABNF.OPCODE_CONT if start else ABNF.OPCODE_TEXT
            is_last = start + _FRAGMENT_BYTES >= len(data)
            self._socket.send_frame(ABNF.create_frame(data[start : start + _FRAGMENT_BYTES], opcode, is_last))

    def send_telemetry(self, payload: Any) -> None:
        """Sends a telemetry event. The simulator sends a `payload` of None while its user drives."""
        self.send("42" + json.dumps(["telemetry", payload], separators=(",", ":")))

    def send_frame(self, jpeg: bytes, speed: float = 0, degrees: float = 0, throttle: float = 0) -> None:
        """Sends telemetry with the frame, the speed in mph, and the wheel angle and throttle in effect."""
        decimal_mark = "." if self._locale == "english" else ","
        numbers = {"steering_angle": degrees, "throttle": throttle, "speed": abs(speed)}
        fields = {name: f"{value:.4f}".replace(".", decimal_mark) for name, value in numbers.items()}
        self.send_telemetry(fields | {"image": base64.b64encode(jpeg).decode()})

    def receive(self) -> SimulatorCommand | None:
        """Waits for the next reply, and returns None if it is the "manual" event."""
        while True:
            if time.perf_counter() > self._next_ping_time:
                self._next_ping_time = math.inf
                self.send("2")
            message = str(self._socket.recv())
            if message in ("", "1"):
                raise ConnectionError("the bridge closed the connection")
            if message == "2":
                self.send("3")
            elif message == "3":
                self.pong_count += 1
                self._next_ping_time = time.perf_counter() + _PING_INTERVAL_SECONDS
            elif message.startswith("42"):
                event, *arguments = json.loads(message[2:])
                if not arguments or not isinstance(arguments[0], dict):
                    raise InvalidReplyError(message)
                if event == "steer":
                    values = (arguments[0].get(key) for key in ("steering_angle", "throttle"))
                    return SimulatorCommand(*map(self._parse_number, values))
                if event == "manual":
                    return None

    def go_to_menu(self) -> None:
        """Imitates Esc: sends no more events, and answers pings until the bridge closes the connection."""
        self._next_ping_time = math.inf
        with contextlib.suppress(ConnectionError, websocket.WebSocketConnectionClosedException):
            while True:
                self.receive()

    def close(self) -> None:
        with contextlib.suppress(OSError, websocket.WebSocketException):
            self.send("41")
            self.send("1")
        self._socket.close(timeout=0)
        self._socket.shutdown()

    def _parse_number(self, text: Any) -> float:
        if not isinstance(text, str) or (self._locale == "french" and "." in text) or "n" in text.lower():
            raise InvalidReplyError(repr(text))
        return float(text if self._locale == "english" else text.replace(".", "").replace(",", "."))


def drive_through_bridge(
    environments: Sequence[PhysicsEnvironment], address: tuple[str, int], delay: float = 0
) -> Rollout:
    """Drives all `environments` at once, each as a separate simulator that keeps its last command while it waits.

    Args:
        environments: The cars to drive.
        address: The bridge's host and port.
        delay: Seconds that are added between taking a frame and acting on its reply.
    """
    for environment in environments:
        # The first view generates the circuit's textures, which must not happen while the other cars are moving.
        environment.render_view()

    def drive_environment(environment: PhysicsEnvironment) -> list[RolloutStep]:
        with connect_simulator(address) as simulator:
            return _run_episode(environment, simulator, delay)

    with ThreadPoolExecutor(len(environments)) as pool:
        return Rollout(list(pool.map(drive_environment, environments)))


@contextlib.contextmanager
def connect_simulator(address: tuple[str, int]) -> Iterator[SimulatorSocket]:
    """Yields a connection to the bridge at `address`, and converts its failures to UserError."""
    try:
        with contextlib.closing(SimulatorSocket(*address)) as simulator:
            yield simulator
    except (OSError, websocket.WebSocketException, InvalidReplyError) as error:
        raise UserError(f"no answer from a bridge at {address[0]}:{address[1]} ({error})") from None


def stream_steps(environment: PhysicsEnvironment, simulator: SimulatorSocket, delay: float) -> Iterator[RolloutStep]:
    """Yields the steps of `environment` in real time. Its clock stands still while the caller handles a step."""
    command = SimulatorCommand(0, 0)
    # The simulator's "open" event fires twice, so it starts with two frames in flight.
    simulator.send_frame(encode_jpeg(environment.render_view()))
    while not environment.is_finished:
        start_time = time.perf_counter()
        frame = encode_jpeg(environment.render_view())
        simulator.send_frame(frame, environment.speed, command.steering * environment.rig.full_lock, command.throttle)
        reply = simulator.receive() or command
        time.sleep(max(delay, start_time + _MIN_FRAME_SECONDS - time.perf_counter()))
        seconds = min(time.perf_counter() - start_time, _MAX_STEP_SECONDS)
        yield environment.apply_action(Action(*command), seconds)._replace(frame=frame)
        command = SimulatorCommand(*np.clip(reply, -1, 1).tolist())


def _run_episode(environment: PhysicsEnvironment, simulator: SimulatorSocket, delay: float) -> list[RolloutStep]:
    steps = []
    stationary_seconds = 0.0
    for step in stream_steps(environment, simulator, delay):
        steps.append(step)
        stationary_seconds = 0 if environment.speed > 1 else stationary_seconds + step.seconds
        if stationary_seconds > _STATIONARY_TIMEOUT_SECONDS:
            raise UserError(f"the car has not moved for {_STATIONARY_TIMEOUT_SECONDS} s; see the bridge's output")
    return steps
