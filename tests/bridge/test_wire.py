"""Protocol tests of a real bridge and local server, through a client that reproduces the simulator's traffic."""

import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import socketio
import websocket

from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.sim.client import SimulatorSocket
from roadcraft.concurrency import ServiceProcess
from roadcraft.recording_writer import has_model_marker
from tests.support import render_frame, run_module

pytestmark = pytest.mark.slow

LEFT_FRAME = render_frame(-1.5)
RIGHT_FRAME = render_frame(1.5)


@pytest.fixture(scope="module")
def bridge(server):
    with ServiceProcess("bridge", f"--server={server}", "--deadline=20") as service:
        yield service


def connect_simulator(bridge, locale="english"):
    return closing(SimulatorSocket("127.0.0.1", bridge.port, locale, timeout=30))


def exchange_frame(simulator, image=LEFT_FRAME, speed=10.0):
    simulator.send_frame(image, speed)
    return simulator.receive()


@pytest.mark.parametrize("locale", ["english", "german", "french"])
def test_model_steering_arrives_in_every_locale(bridge, steering_model, locale):
    with connect_simulator(bridge, locale) as simulator:
        slow_reply = exchange_frame(simulator, LEFT_FRAME, 9.1234)
        fast_reply = exchange_frame(simulator, RIGHT_FRAME, 29.5)
        assert [slow_reply.steering, fast_reply.steering] == pytest.approx(
            steering_model.predict([LEFT_FRAME, RIGHT_FRAME], "steering"), abs=2e-4
        )
        assert slow_reply.throttle > 0
        assert fast_reply.throttle < 0
        assert simulator.pong_count == 1


def test_frames_in_flight_get_one_reply_each_in_order(bridge):
    with connect_simulator(bridge) as simulator:
        for image in (LEFT_FRAME, RIGHT_FRAME, LEFT_FRAME):
            simulator.send_frame(image)
        simulator.send_telemetry(None)
        first, second, third, manual = (simulator.receive() for _ in range(4))
    assert first.steering == third.steering
    assert first.steering > second.steering
    assert manual is None


def test_first_fragment_is_acknowledged_with_pong(bridge):
    with connect_simulator(bridge) as simulator:
        exchange_frame(simulator)
        web_socket = simulator._socket
        web_socket.send_frame(websocket.ABNF.create_frame('42["telemetry",', websocket.ABNF.OPCODE_TEXT, 0))
        assert web_socket.recv_frame().opcode == websocket.ABNF.OPCODE_PONG


@pytest.mark.parametrize(
    ("message", "throttle"),
    [
        ('42["telemetry",{"speed":"20.0","image":"!!"}]', -1),
        ('42["telemetry",{"speed":"20.0","image":"bm90IGEganBlZw=="}]', -1),
        ('42["telemetry",{"speed":"20.0"}]', -1),
        # At an unknown speed, the brake might act as reverse.
        ('42["telemetry",{"image":"AAAA"}]', 0),
        ('42["telemetry",[1]]', 0),
        ('42["telemetry",{"speed":"20.0","ima', 0),
        ("42[]", 0),
        ("42[[1]]", 0),
        ("47", 0),
    ],
)
def test_malformed_message_is_answered_and_drive_continues(bridge, message, throttle):
    with connect_simulator(bridge) as simulator:
        previous_reply = exchange_frame(simulator)
        simulator.send(message)
        assert simulator.receive() == (previous_reply.steering, throttle)
        assert exchange_frame(simulator).throttle > 0


def test_oversized_message_closes_only_its_connection(bridge):
    with connect_simulator(bridge) as simulator, pytest.raises((OSError, websocket.WebSocketException)):
        exchange_frame(simulator, bytes(4 * 2**20))
    with connect_simulator(bridge) as simulator:
        assert exchange_frame(simulator).throttle > 0


def test_concurrent_simulators_have_independent_replies_and_controllers(bridge):
    def collect_replies(image, speed):
        with connect_simulator(bridge) as simulator:
            replies = [exchange_frame(simulator, image, speed) for _ in range(30)]
        return {(reply.steering, reply.throttle > 0) for reply in replies}

    with ThreadPoolExecutor(4) as pool:
        slow, fast, second_slow, second_fast = pool.map(collect_replies, [LEFT_FRAME, RIGHT_FRAME] * 2, [1, 29] * 2)
    assert slow == second_slow
    assert fast == second_fast
    assert [is_accelerating for _, is_accelerating in slow] == [True]
    assert [is_accelerating for _, is_accelerating in fast] == [False]


def test_rapid_reconnects_are_handled_without_log_spam(bridge):
    initial_line_count = len(bridge.output)
    for index in range(200):
        simulator = SimulatorSocket("127.0.0.1", bridge.port)
        simulator.send_frame(LEFT_FRAME)
        if index % 2:
            simulator.close()
        else:
            simulator._socket.shutdown()
    with connect_simulator(bridge) as simulator:
        assert exchange_frame(simulator).throttle > 0
    assert len([line for line in bridge.output[initial_line_count:] if "frames/s" not in line]) <= 2


def test_modern_socket_io_client_is_supported(bridge):
    with socketio.SimpleClient() as client:
        client.connect(f"http://{bridge.address}", transports=["websocket"], wait_timeout=30)
        client.emit("telemetry", {})
        assert client.receive(30) == ["manual", {}]


@pytest.mark.parametrize("host", [None, "page.example"])
def test_cross_origin_connection_is_rejected(bridge, host):
    address = f"ws://{bridge.address}/socket.io/?EIO=4&transport=websocket"
    with pytest.raises(websocket.WebSocketBadStatusException):
        websocket.create_connection(address, origin="http://page.example", host=host, http_no_proxy=["*"])


def test_metrics_and_status_line_report_steered_frames(bridge):
    with connect_simulator(bridge) as simulator:
        exchange_frame(simulator)
        exchange_frame(simulator)
    metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{bridge.address}/metrics")
    assert b'bridge_frames_total{outcome="steered"}' in metrics.read()
    assert bridge.wait_for_output(r"mph +steering \S+ +model version \d+ +\d+ frames/s +latency")


def test_each_drive_is_recorded_separately(server, tmp_path):
    with ServiceProcess(
        "bridge", f"--server={server}", "--deadline=20", "--throttle=0.2", f"--record_dir={tmp_path}"
    ) as bridge:
        replies = []
        for offsets in ((-1.5, 1.5, 0), (-1, 1, 0.5)):
            with connect_simulator(bridge) as simulator:
                replies += [exchange_frame(simulator, render_frame(offset), 12.5) for offset in offsets]
    recording = read_recordings([str(tmp_path)])
    assert len(set(recording.log_name)) == 2
    assert recording.invalid_images.causes == {}
    assert recording.steering == pytest.approx([reply.steering for reply in replies], abs=1e-4)
    assert set(recording.throttle) == {0.2}
    assert set(recording.speed) == {12.5}
    assert all(map(has_model_marker, recording.images[:, 0]))


@pytest.mark.parametrize("module", ["bridge", "serving.local"])
def test_port_in_use_is_reported_in_one_line(module):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        result = run_module(module, f"--port={bound_socket.getsockname()[1]}")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "cannot listen" in result.stderr
