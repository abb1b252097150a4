"""Tests of the pilot in isolation, with a stub model."""

import math
from types import SimpleNamespace

import grpc
import pytest

from bridge.pilot import Pilot
from bridge.speed_control import SpeedController
from bridge.status import StatusReporter
from bridge.vehicle import UdacityVehicle
from roadcraft.control_protocol import PilotState
from serving.client import Prediction, ServingError
from tests.bridge.car import Car, make_telemetry


class StubModel:
    result = 0.1

    def __call__(self, image):
        if isinstance(self.result, Exception):
            raise self.result
        return Prediction(1, {"steering": [self.result]})


@pytest.fixture
def model():
    return StubModel()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("bridge.pilot.time", clock)
    return clock


@pytest.fixture
def pilot(model, clock):
    return Pilot(model, UdacityVehicle(SpeedController(20)), StatusReporter(print))


@pytest.fixture(params=[(0.02, 1), (0.02, 2), (0.05, 3), (0.1, 2), (0.1, 3)], ids=str)
def simulate_drive(pilot, clock, request):
    """Drives a car with the pilot, at several frame rates and with one to three frames in flight."""
    frame_seconds, frames_in_flight = request.param

    def get_throttle(frame):
        clock.now += frame_seconds
        return pilot.handle_telemetry(frame).throttle

    return lambda car, seconds: car.simulate_drive(get_throttle, seconds, frame_seconds, frames_in_flight)


def wind_up_integral(pilot, clock):
    for _ in range(50):
        clock.now += 0.1
        pilot.handle_telemetry(make_telemetry(18))
    assert pilot.handle_telemetry(make_telemetry(20)).throttle > 0.2


@pytest.mark.parametrize("result", [math.nan, ServingError(grpc.StatusCode.UNAVAILABLE, "down")])
def test_model_error_brakes_holds_steering_and_clears_integral(pilot, clock, model, result):
    wind_up_integral(pilot, clock)
    model.result = result
    assert pilot.handle_telemetry(make_telemetry(20)) == (0.1, -1)
    assert pilot.state is PilotState.BRAKING
    model.result = -0.1
    assert pilot.handle_telemetry(make_telemetry(20)) == (-0.1, 0)
    assert pilot.state is PilotState.DRIVING


def test_manual_mode_clears_integral(pilot, clock):
    wind_up_integral(pilot, clock)
    pilot.enter_manual_mode()
    assert pilot.handle_telemetry(make_telemetry(20)).throttle == 0
    assert pilot.state is PilotState.DRIVING


def test_stopping_state_is_final(pilot):
    pilot.set_state(PilotState.STOPPING)
    pilot.enter_manual_mode()
    payloads = [make_telemetry(10), "malformed", make_telemetry(3)]
    assert [pilot.handle_telemetry(payload).throttle for payload in payloads] == [-1, 0, 0]
    assert pilot.state is PilotState.STOPPING


def test_unexpected_exception_brakes_and_logs_traceback_once(pilot, model, capsys):
    model.result = KeyError("oops")
    assert [pilot.handle_telemetry(make_telemetry(20)).throttle for _ in range(3)] == [-1] * 3
    output = capsys.readouterr().out
    assert output.count("a bug in Roadcraft") == 1
    assert "KeyError: 'oops'" in output
    assert "telemetry has no valid" not in output


@pytest.mark.parametrize("speed", [-22, -30])
def test_car_rolling_backward_above_target_speed_recovers(simulate_drive, speed):
    speeds = simulate_drive(Car(speed, slope=-4), 20)
    assert min(speeds) > speed - 5
    assert speeds[-1] == pytest.approx(20, abs=1)


@pytest.mark.parametrize("speed", [-8, -30])
@pytest.mark.parametrize("state", [PilotState.BRAKING, PilotState.STOPPING])
def test_emergency_brake_is_released_when_rolling_backward(pilot, simulate_drive, model, state, speed):
    model.result = math.nan
    pilot.set_state(state)
    speeds = simulate_drive(Car(speed), 30)
    assert min(speeds) > speed - 6
    assert -3 < speeds[-1] <= 0


def test_brake_works_again_once_car_moves_forward(simulate_drive, model):
    model.result = math.nan
    car = Car(-8)
    simulate_drive(car, 2)
    car.slope = 3
    assert 3 < max(simulate_drive(car, 20)) < 8


@pytest.mark.parametrize("slope", [0, 6])
def test_acceleration_during_command_latency_is_not_mistaken_for_reversing(simulate_drive, model, slope):
    car = Car(5, slope)
    simulate_drive(car, 0.5)
    model.result = math.nan
    assert max(simulate_drive(car, 10)[-20:]) < 9


@pytest.mark.parametrize("speed", [20, 30])
def test_steep_descent_is_not_mistaken_for_reversing(simulate_drive, speed):
    speeds = simulate_drive(Car(speed, slope=8), 20)
    assert max(speeds[len(speeds) // 4 :]) < 24


def test_idle_timeout_ends_drive_but_excludes_prediction_time(model, clock, tmp_path):
    def predict_slowly(image):
        clock.now += 60
        pilot.check_idle_timeout()
        return model(image)

    pilot = Pilot(predict_slowly, UdacityVehicle(SpeedController(20)), StatusReporter(print), tmp_path)
    for idle_seconds, expected_state in [(1, PilotState.DRIVING), (6, PilotState.IDLE), (1, PilotState.DRIVING)]:
        pilot.handle_telemetry(make_telemetry(10))
        clock.now += idle_seconds
        pilot.check_idle_timeout()
        assert pilot.state is expected_state
    pilot.close()
    assert sorted(len(log.read_bytes().splitlines()) for log in tmp_path.glob("*/*.csv")) == [1, 2]
