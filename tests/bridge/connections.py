"""Tests of silent, abandoned and flooding connections. The server runs in a thread, with a stub model.

test_connections.py runs these in a separate process.
"""

import contextlib
import gc
import socket
import threading
from contextlib import closing

import pytest
import socketio
from websocket import ABNF

from bridge.control_service import ControlService
from bridge.pilot import Pilot
from bridge.socket_server import SimulatorServer, sleep_cooperatively
from bridge.speed_control import FixedThrottle
from bridge.status import StatusReporter
from bridge.vehicle import UdacityVehicle
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import DriverInput, TakeOver
from roadcraft.errors import UserError
from roadcraft.recording_writer import RecordingWriter
from roadcraft.signals import StopRequest
from serving.client import Prediction
from tests.support import assert_within_budget, wait_until

# Collecting a stopped server's green sockets from another thread would block forever on its event loop.
gc.disable()


class ThreadedBridge:
    def __init__(self, record_directory):
        messages = []
        self.stop_request = StopRequest()
        self.reporter = StatusReporter(messages.append)

        def create_pilot():
            vehicle = UdacityVehicle(FixedThrottle(0.3))
            return Pilot(lambda _: Prediction(1, {"steering": [0.25]}), vehicle, self.reporter, record_directory)

        control = ControlService("udacity", "steering", None, sleep_cooperatively)
        self.thread = threading.Thread(
            target=lambda: SimulatorServer(create_pilot, self.reporter, self.stop_request, control).serve(
                "127.0.0.1", 0
            ),
            daemon=True,
        )
        self.thread.start()
        self.port = int(wait_until(lambda: messages)[0].rsplit(":")[-1])

    def connect(self):
        return closing(SimulatorSocket("127.0.0.1", self.port, timeout=30))

    def get_metric(self, name, **labels):
        return self.reporter.registry.get_sample_value(f"bridge_{name}", labels) or 0

    def close(self):
        self.stop_request.request_stop()
        self.thread.join()


@pytest.fixture
def bridge(tmp_path):
    with closing(ThreadedBridge(tmp_path)) as bridge:
        yield bridge


def exchange_frame(simulator, speed=0):
    simulator.send_frame(b"frame", speed)
    return simulator.receive()


def test_only_silent_simulator_receives_initial_event(bridge):
    with bridge.connect() as normal_simulator:
        assert exchange_frame(normal_simulator) == (0.25, 0.3)
        with bridge.connect() as silent_simulator:
            assert silent_simulator.receive() is None
            assert exchange_frame(silent_simulator) == (0.25, 0.3)
            assert exchange_frame(normal_simulator) == (0.25, 0.3)


def test_idle_timeout_closes_recording_and_keeps_connection(bridge, monkeypatch, tmp_path):
    close_calls = []
    original_close = RecordingWriter.close
    monkeypatch.setattr(RecordingWriter, "close", lambda writer: close_calls.append(original_close(writer)))
    with bridge.connect() as simulator:
        exchange_frame(simulator)
        assert bridge.get_metric("simulators") == 1
        monkeypatch.setattr("bridge.pilot._IDLE_TIMEOUT_SECONDS", 0)
        wait_until(lambda: bridge.get_metric("simulators") == 0)
        wait_until(lambda: close_calls)
        assert exchange_frame(simulator) == (0.25, 0.3)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("frame_count", [0, 1])
def test_idle_socket_is_closed_even_if_it_answers_pings(bridge, monkeypatch, frame_count):
    monkeypatch.setattr("bridge.socket_server._IDLE_TIMEOUT_SECONDS", 0.5)
    with bridge.connect() as simulator:
        for _ in range(frame_count):
            exchange_frame(simulator)

        def is_disconnected():
            try:
                simulator.send("3")
            except OSError:
                return True
            return False

        wait_until(is_disconnected, 20)
        simulator.go_to_menu()
    wait_until(lambda: bridge.get_metric("simulators") == 0)


def test_modern_client_gets_no_initial_event_or_idle_timeout(bridge, monkeypatch):
    monkeypatch.setattr("bridge.socket_server._IDLE_TIMEOUT_SECONDS", 1)
    with socketio.SimpleClient(reconnection=False) as client:
        client.connect(f"http://127.0.0.1:{bridge.port}", wait_timeout=30)
        with pytest.raises(socketio.exceptions.TimeoutError):
            client.receive(1.5)
        client.emit("telemetry", {})
        assert client.receive(30) == ["manual", {}]


def test_flooding_client_does_not_starve_others(bridge):
    """Delay is measured in the flooding client's frames, so the machine's speed does not matter."""
    burst = ABNF.create_frame('42["telemetry",null]', ABNF.OPCODE_TEXT).format() * 20_000
    with bridge.connect() as flooder, bridge.connect() as simulator:
        exchange_frame(simulator)
        raw_socket = flooder._socket.sock

        def flood_socket():
            with contextlib.suppress(OSError):
                while True:
                    raw_socket.sendall(burst)

        thread = threading.Thread(target=flood_socket, daemon=True)
        thread.start()
        initial_count = wait_until(lambda: bridge.get_metric("frames_total", outcome="manual"))
        assert {exchange_frame(simulator) for _ in range(5)} == {(0.25, 0.3)}
        assert bridge.get_metric("frames_total", outcome="manual") - initial_count < 10_000
        raw_socket.shutdown(socket.SHUT_RDWR)
        thread.join()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("is_crash", [False, True])
def test_stop_or_crash_brakes_and_then_releases_brake(bridge, is_crash):
    with bridge.connect() as simulator:
        exchange_frame(simulator, 15)
        if is_crash:
            bridge.reporter.refresh_status_line = lambda: 1 / 0
        else:
            bridge.stop_request.request_stop()
        assert simulator.receive() == (0.25, -1)
        assert exchange_frame(simulator, 4) == (0.25, 0)
        assert simulator.receive() == (0.25, 0)


def format_fragments(payloads):
    """Returns the bytes of a text message with one fragment for each of `payloads`."""
    opcodes = [ABNF.OPCODE_TEXT] + [ABNF.OPCODE_CONT] * (len(payloads) - 1)
    return b"".join(
        ABNF.create_frame(payload, opcode, fin=int(index == len(payloads) - 1)).format()
        for index, (payload, opcode) in enumerate(zip(payloads, opcodes, strict=True))
    )


def test_fragmented_message_within_the_limit_is_answered(bridge):
    with bridge.connect() as simulator:
        exchange_frame(simulator)
        simulator._socket.sock.sendall(format_fragments([b'42["telemetry",', *[b" " * 1_000_000] * 4, b"null]"]))
        assert simulator.receive() is None


@pytest.mark.parametrize(("fragment_bytes", "fragment_count"), [(2**20, 30), (3 * 2**20, 2), (0, 17_000)])
def test_fragmented_message_over_the_limit_is_refused_in_bounded_memory_and_time(
    bridge, monkeypatch, fragment_bytes, fragment_count
):
    monkeypatch.setattr("bridge.pilot._IDLE_TIMEOUT_SECONDS", 60)  # Only a disconnection then changes the metric.
    message = format_fragments([b" " * fragment_bytes] * fragment_count)
    with bridge.connect() as simulator:
        exchange_frame(simulator)
        with assert_within_budget(max_seconds=10, max_bytes=6 * 2**20):
            with contextlib.suppress(OSError):
                simulator._socket.sock.sendall(message)
            wait_until(lambda: bridge.get_metric("simulators") == 0, 10)
    with bridge.connect() as simulator:
        assert exchange_frame(simulator) == (0.25, 0.3)


def test_control_client_watches_and_steers(bridge):
    with closing(ControlClient(bridge.port)) as client:
        with pytest.raises(UserError, match="no simulator is connected"):
            client.send_request(TakeOver())
        with bridge.connect() as simulator:
            exchange_frame(simulator, 15)
            assert client.get_state(0).car.frame == b"frame"
            client.send_request(TakeOver())

            def send_input():
                client.send_request(DriverInput(-0.5, 0.7))
                return exchange_frame(simulator, 15)

            wait_until(lambda: send_input() == (-0.5, 0.7))
            wait_until(lambda: exchange_frame(simulator, 15) == (-0.5, -1))
        wait_until(lambda: client.get_state().car is None)


def test_watcher_that_never_reads_does_not_block_commands(bridge):
    with bridge.connect() as simulator, socket.create_connection(("127.0.0.1", bridge.port)) as watcher:
        simulator.send_frame(bytes(500_000))
        simulator.receive()
        watcher.sendall(b"GET /control HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n" * 200)
        assert watcher.recv(12) == b"HTTP/1.1 200"
        assert {exchange_frame(simulator) for _ in range(20)} == {(0.25, 0.3)}
