"""Tests of the bridge against a stand-in for the Donkey simulator, with a stub model server."""

import math
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest

from bridge.donkey_protocol import parse_message
from bridge.donkey_vehicle import DonkeyVehicle
from bridge.speed_control import METERS_PER_SECOND_PER_MPH, SpeedController
from pipeline.tasks.steering.data.reader import read_recordings
from roadcraft.concurrency import ServiceProcess
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import DriverInput, HandBack, SetSpeed, TakeOver
from roadcraft.recording_writer import DriverType
from serving import messages
from tests.bridge.donkey_simulator import DonkeySimulator, format_message
from tests.support import WINDOWS, render_frame, run_module, wait_until

LOCALES = ["english", "german", "swedish"]
DRIVING_COMMAND = (0.25, 0.3, 0)
BRAKING_COMMAND = (0.25, 0, 1)


@pytest.fixture
def model():
    """A model server that answers every request with `steering`."""
    model = SimpleNamespace(steering=0.25, requested_names=set())

    def predict_steering(request, context):
        model.requested_names.add(request.model_spec.name)
        return messages.PredictResponse(outputs=[{"key": "steering", "value": {"float_val": [model.steering]}}])

    handler = grpc.unary_unary_rpc_method_handler(
        predict_steering, messages.PredictRequest.FromString, messages.PredictResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", {"Predict": handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    model.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield model
    server.stop(None)


@pytest.fixture
def simulator():
    with closing(DonkeySimulator()) as simulator:
        yield simulator


@pytest.fixture
def bridge(model, simulator, tmp_path):
    flags = ("--simulator=donkey", f"--simulator_address={simulator.address}", f"--corrections_dir={tmp_path}")
    with ServiceProcess("bridge", *flags, f"--server={model.address}", "--throttle=0.3", "--deadline=20") as bridge:
        bridge.wait_for_output("Waiting for the Donkey simulator")
        simulator.accept_bridge()
        yield bridge


@pytest.mark.parametrize("locale", LOCALES)
def test_numbers_are_parsed_in_every_locale_and_strings_are_unchanged(locale):
    fields = {"cte": -1.25, "speed": 0.015, "hit": 'wall:1,5 "a":2,5', "time": 3.0, "activeNode": 7, "vel_z": -0.002}
    assert parse_message(format_message(locale, **fields)) == fields


@pytest.mark.parametrize("line", [b"[]", b'{"cte":1,2,3}', b'{"image":"abc', b"\xff", b"[" * 100_000])
def test_malformed_line_is_not_a_message(line):
    assert parse_message(line) is None


def test_controller_holds_a_model_cars_speed_and_stops_it():
    vehicle = DonkeyVehicle(SpeedController(2.5))
    speed = 0.0  # m/s
    for _ in range(400):
        throttle = vehicle.compute_throttle(vehicle.read_speed({"speed": speed}, 0.05), 0, 0.05, ())
        speed += (2 * throttle - 0.4 * speed) * 0.05
    assert speed / METERS_PER_SECOND_PER_MPH == pytest.approx(2.5, abs=0.05)
    assert vehicle.read_speed({"speed": 1.0, "vel_z": -1.0}, 0.05) < 0
    assert vehicle.get_brake_throttle(0.1) == -1


@pytest.mark.slow
@pytest.mark.parametrize("address", ["localhost", "http://localhost:9091", "localhost:0", "a..b:1"])
def test_malformed_simulator_address_is_refused(address):
    assert "takes HOST:PORT" in run_module("bridge", "--simulator=donkey", f"--simulator_address={address}").stderr


@pytest.mark.slow
def test_simulator_address_needs_the_donkey_simulator():
    assert "needs --simulator=donkey" in run_module("bridge", "--simulator_address=localhost:9091").stderr


@pytest.mark.slow
def test_bridge_loads_a_scene_drives_and_reports_scores(bridge, simulator, model):
    simulator.send_message("scene_selection_ready")
    assert simulator.receive_message() == {"msg_type": "load_scene", "scene_name": "generated_track"}
    simulator.send_message("car_loaded")
    for simulator.locale in LOCALES:
        wait_until(lambda: simulator.exchange_frame(cte=-1.5) == DRIVING_COMMAND)
    assert model.requested_names == {"car"}
    simulator.send_message("collision_with_starting_line", timeStamp=2.5)
    frames = [simulator.format_telemetry(hit=hit, cte=1.5) for hit in ("wall", "wall", "none", "cone")]
    simulator.connection.sendall(b"".join([*frames, b"{}\n", simulator.format_telemetry(cte=99.0)]))
    simulator.send_message("collision_with_starting_line", timeStamp=20.0)
    bridge.wait_for_output(r"Lap: 17\.50 s\. So far: mean cross-track error 1\.50, collisions 2")
    with closing(ControlClient(bridge.port, timeout_seconds=60)) as client:
        state = client.get_state()
    assert (state.simulator, state.model_name) == ("donkey", "car")
    assert (state.car.scores.lap_seconds, state.car.scores.last_collision) == ((17.5,), "cone")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"bridge_frames_total" in opener.open(f"http://{bridge.address}/metrics").read()


@pytest.mark.slow
def test_bridge_brakes_on_faults_and_reconnects(bridge, simulator, model):
    def wait_for_command(command, **fields):
        wait_until(lambda: simulator.exchange_frame(**fields) == command)

    wait_for_command(DRIVING_COMMAND)
    assert simulator.receive_control() == BRAKING_COMMAND  # Telemetry has stopped.
    simulator.connection.sendall(b'{"msg_type":"telem\n')
    assert simulator.receive_control() == BRAKING_COMMAND
    assert simulator.exchange_frame(speed="fast") == BRAKING_COMMAND
    model.steering = math.nan
    assert simulator.exchange_frame() == BRAKING_COMMAND
    model.steering = 0.25
    simulator.accept_bridge()
    wait_for_command(DRIVING_COMMAND)
    bridge.stop()
    assert simulator.receive_control() == BRAKING_COMMAND
    assert WINDOWS or bridge.process.returncode == 0


@pytest.mark.slow
def test_takeover_is_recorded_and_brakes_without_input(bridge, simulator, tmp_path):
    frame = render_frame()
    wait_until(lambda: simulator.exchange_frame(frame=frame) == DRIVING_COMMAND)
    with closing(ControlClient(bridge.port, timeout_seconds=60)) as client:
        client.send_request(TakeOver())

        def send_input(throttle):
            client.send_request(DriverInput(-0.5, throttle))
            return simulator.exchange_frame(frame=frame)

        wait_until(lambda: send_input(0.7) == (-0.5, 0.7, 0))
        client.send_request(SetSpeed(10))
        wait_until(lambda: send_input(None) == (-0.5, 1, 0))
        wait_until(lambda: simulator.exchange_frame(frame=frame) == (-0.5, 0, 1))
        client.send_request(HandBack())
    recording = read_recordings([str(tmp_path)])
    assert recording.driver[-1] is DriverType.HUMAN
    assert recording.speed[-1] == pytest.approx(0.5 / METERS_PER_SECOND_PER_MPH)
