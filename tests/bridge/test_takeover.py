"""Tests of the control protocol and of takeovers, with a stub model and a simulated clock."""

import io
import json
import math

import msgspec
import pytest

from bridge.control_service import ControlService
from bridge.pilot import Pilot
from bridge.speed_control import FixedThrottle
from bridge.status import StatusReporter
from bridge.vehicle import UdacityVehicle
from roadcraft.control_protocol import BridgeState, PilotState
from roadcraft.recording_writer import DRIVERS_FILENAME, LOG_FILENAME, has_model_marker
from serving.client import Prediction
from tests.bridge.car import make_telemetry

FRAME_SECONDS = 0.1
MODEL_STEERING = 0.2


class SimulatedBridge:
    def __init__(self, directory):
        self.directory = directory
        self.now = 0.0
        self.model_steering = MODEL_STEERING
        self.service = ControlService("udacity", "steering", None, sleep=lambda seconds: self.on_sleep())
        self.on_sleep = lambda: None
        self.pilot = self.connect_pilot()

    def connect_pilot(self, **arguments):
        pilot = Pilot(
            lambda _: Prediction(7, {"steering": [self.model_steering], "path": [0, 0, 0, 5]}),
            UdacityVehicle(FixedThrottle(0.3)),
            StatusReporter(lambda _: None),
            corrections_directory=self.directory,
            clock=lambda: self.now,
            **arguments,
        )
        self.service.add_pilot(pilot)
        return pilot

    def call_service(self, body=None, **overrides):
        environ = {"REQUEST_METHOD": "GET", "HTTP_HOST": "127.0.0.1:4567"}
        if body is not None:
            environ |= {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json", "CONTENT_LENGTH": str(len(body))}
            environ["wsgi.input"] = io.BytesIO(body)
        statuses = []
        [content] = self.service(environ | overrides, lambda status, headers: statuses.append(int(status[:3])))
        return statuses[0], content

    def get_state(self, **overrides):
        return msgspec.json.decode(self.call_service(**overrides)[1], type=BridgeState)

    def send_request(self, request_type, **fields):
        return self.get_state(body=json.dumps({"type": request_type, **fields}).encode())

    def drive_frames(self, frame_count, speed=20, **driver_input):
        commands = []
        for _ in range(frame_count):
            self.now += FRAME_SECONDS
            if driver_input:
                self.send_request("input", **driver_input)
            commands.append(self.pilot.handle_telemetry(make_telemetry(speed)))
        return commands

    def read_entries(self):
        [path] = self.directory.glob(f"*/{DRIVERS_FILENAME}")
        return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def bridge(tmp_path):
    bridge = SimulatedBridge(tmp_path / "corrections")
    yield bridge
    bridge.pilot.close()


def test_watcher_gets_only_the_latest_frame(bridge):
    bridge.drive_frames(1)
    first_index = bridge.get_state().car.frame_index
    bridge.drive_frames(5, speed=12)
    car = bridge.get_state(QUERY_STRING=f"after={first_index}").car
    assert car.frame_index == first_index + 5
    assert (car.frame, car.path, car.speed, car.model_version) == (b"frame", (0, 0, 0, 5), 12, 7)
    assert (car.steering, car.throttle, car.pilot_state) == (MODEL_STEERING, 0.3, PilotState.DRIVING)
    assert not bridge.directory.exists()


def test_watcher_waits_for_the_next_frame_or_times_out(bridge):
    bridge.drive_frames(1)
    index = bridge.get_state().car.frame_index
    assert bridge.get_state(QUERY_STRING=f"after={index}").car.frame_index == index
    bridge.on_sleep = lambda: bridge.drive_frames(1)
    assert bridge.get_state(QUERY_STRING=f"after={index}").car.frame_index == index + 1


def test_target_speed_replaces_fixed_throttle_for_current_and_later_cars(bridge):
    assert bridge.send_request("set_speed", speed=10).target_speed == 10
    assert bridge.drive_frames(3, speed=20)[-1].throttle < 0
    assert bridge.connect_pilot().handle_telemetry(make_telemetry(0)).throttle == 1


def test_steering_fades_at_takeover_and_hand_back(bridge):
    bridge.drive_frames(1)
    bridge.send_request("take_over")
    commands = bridge.drive_frames(3, steering=-0.6, throttle=0.9)
    assert [command.steering for command in commands] == pytest.approx([-0.2, -0.6, -0.6])
    assert commands[-1].throttle == 0.9
    assert bridge.drive_frames(1, steering=-0.8)[0].throttle == 0.3
    assert bridge.get_state().car.model_steering == MODEL_STEERING
    bridge.send_request("hand_back")
    commands = bridge.drive_frames(6, steering=1)  # Late input must not begin another takeover.
    assert [command.steering for command in commands] == pytest.approx([-0.6, -0.4, -0.2, 0, 0.2, 0.2], abs=1e-9)


@pytest.mark.parametrize("is_paused_by_request", [False, True])
def test_car_brakes_while_takeover_has_no_input(bridge, is_paused_by_request):
    bridge.send_request("take_over")
    bridge.drive_frames(3, steering=0.5)
    if is_paused_by_request:
        bridge.send_request("pause")
    else:
        bridge.drive_frames(5)
    assert set(bridge.drive_frames(100)) == {(0.5, -1)}
    assert bridge.get_state().car.pilot_state is PilotState.PAUSED
    assert bridge.drive_frames(1, speed=3) == [(0.5, 0)]
    assert bridge.drive_frames(3, steering=0)[-1] == (0, 0.3)


def test_takeover_never_waits_for_the_model(bridge):
    pending_predictions = []
    bridge.pilot = bridge.connect_pilot(run_in_background=pending_predictions.append)
    bridge.send_request("take_over")
    assert bridge.drive_frames(5, steering=0.5)[-1] == (0.5, 0.3)
    assert len(pending_predictions) == 1


def test_correction_is_saved_with_its_lead_in(bridge):
    bridge.drive_frames(100)
    bridge.send_request("take_over")
    bridge.drive_frames(2, steering=0.5)
    car = bridge.send_request("hand_back").car
    bridge.drive_frames(50)
    entries = bridge.read_entries()
    assert [entry["driver"] for entry in entries] == ["model"] * 30 + ["human"] * 2
    assert [has_model_marker(entry["center"]) for entry in entries] == [True] * 30 + [False] * 2
    assert car.corrected_seconds == pytest.approx(0.2)
    [log] = bridge.directory.glob(f"*/{LOG_FILENAME}")
    assert car.corrections_directory == str(log.parent)
    assert float(log.read_text().splitlines()[-1].split(",")[3]) == 0.5


def test_person_drives_and_records_without_a_model(bridge):
    bridge.model_steering = math.nan
    assert bridge.drive_frames(5)[-1].throttle == -1
    assert bridge.get_state().car.frame == b"frame"
    bridge.send_request("take_over")
    assert bridge.drive_frames(20, steering=0.5)[-1] == (0.5, 0.3)
    assert "NaN" in bridge.get_state().car.error
    assert [entry["driver"] for entry in bridge.read_entries()] == ["human"] * 20
    bridge.send_request("hand_back")
    assert bridge.drive_frames(1) == [(0.5, -1)]


def test_simulator_keys_mark_one_failure(bridge):
    bridge.drive_frames(10)
    for _ in range(5):
        bridge.pilot.enter_manual_mode()
    assert bridge.get_state().car.failure_count == 1
    assert [entry.get("failure", False) for entry in bridge.read_entries()] == [False] * 9 + [True]


def test_unwritable_corrections_directory_ends_only_the_recording(bridge):
    bridge.directory.write_text("")
    bridge.send_request("take_over")
    assert bridge.drive_frames(5, steering=0.5)[-1] == (0.5, 0.3)
    assert bridge.get_state().car.recording_error


def test_takeover_keeps_its_car_when_another_connects(bridge):
    bridge.send_request("take_over")
    other_pilot = bridge.connect_pilot()
    assert bridge.drive_frames(3, steering=0.5)[-1].steering == 0.5
    assert other_pilot.handle_telemetry(make_telemetry(5)).steering == MODEL_STEERING


def test_takeover_without_a_simulator_is_an_error(bridge):
    bridge.service.remove_pilot(bridge.pilot)
    assert bridge.call_service(b'{"type": "take_over"}')[0] == 409
    assert bridge.send_request("pause").car is None


@pytest.mark.parametrize(
    ("overrides", "expected_status"),
    [
        ({"HTTP_HOST": "example.com:4567"}, 403),
        ({"HTTP_HOST": "localhost.example.com"}, 403),
        ({"HTTP_ORIGIN": "http://127.0.0.1:8000"}, 403),
        ({"HTTP_ORIGIN": "null"}, 403),
        ({"HTTP_SEC_FETCH_SITE": "cross-site"}, 403),
        ({"CONTENT_TYPE": "text/plain"}, 415),
        ({"CONTENT_LENGTH": "-1"}, 400),
        ({"CONTENT_LENGTH": "100000"}, 400),
        ({"REQUEST_METHOD": "OPTIONS"}, 405),
        ({"REQUEST_METHOD": "GET", "QUERY_STRING": "after=x"}, 400),
    ],
)
def test_foreign_or_malformed_http_request_is_refused(bridge, overrides, expected_status):
    status, content = bridge.call_service(b'{"type": "take_over"}', **overrides)
    assert status == expected_status
    assert json.loads(content)["error"]
    assert not bridge.pilot.is_taken_over


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"type": "\xff"}', b'{"type": "input", "steering": 2}', b'{"type": "set_speed", "speed": NaN}'],
)
def test_invalid_message_is_refused(bridge, body):
    assert bridge.call_service(body)[0] == 400
