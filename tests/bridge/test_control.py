import base64
import cmath
import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.speed_control import BrakeRelease, SpeedController, compute_speed_limit
from bridge.telemetry import ControlCommand, TelemetryError, parse_image, parse_speed
from tests.bridge.car import Car

JSON_VALUES = st.recursive(
    st.none() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["speed", "image"]), inner),
)


@given(st.integers(0, 999_999), st.sampled_from([".", ",", "\u066b", "/"]))
def test_speed_is_parsed_in_any_locale(value, separator):
    assert parse_speed({"speed": f"{value / 10_000:.4f}".replace(".", separator)}) == value / 10_000


@pytest.mark.slow
@given(JSON_VALUES)
def test_any_payload_is_parsed_or_rejected(payload):
    with contextlib.suppress(TelemetryError):
        assert 0 <= parse_speed(payload) < 1000
    with contextlib.suppress(TelemetryError):
        assert parse_image(payload)


@given(st.binary(min_size=1))
def test_image_is_decoded_unchanged(image):
    assert parse_image({"image": base64.b64encode(image).decode()}) == image


@given(st.floats(-1, 1))
def test_commands_have_no_decimal_separator(value):
    text = ControlCommand(value, 0).to_payload()["steering_angle"]
    assert set(text) <= set("-e0123456789")
    assert float(text) == pytest.approx(value, abs=5.1e-5)


def simulate_speeds(car, target, steering=0):
    controller = SpeedController(target)
    return car.simulate_drive(lambda frame: controller.compute_throttle(parse_speed(frame), steering, 0.04), 20, 0.04)


@pytest.mark.parametrize("target", [4, 15, 28])
def test_speed_settles_at_target_with_little_overshoot(target):
    speeds = simulate_speeds(Car(), target)
    assert speeds[-1] == pytest.approx(target, abs=0.2)
    assert max(speeds) < target + 2


@pytest.mark.parametrize("locking_pressure", [0.2, 0.03])
@pytest.mark.parametrize("slope", [0, 4])
def test_controller_slows_for_curve_without_locking_wheels(slope, locking_pressure):
    car = Car(28, slope, locking_pressure)
    speeds = simulate_speeds(car, 28, steering=0.5)
    assert speeds[75] < 21  # after three seconds
    assert speeds[-1] == pytest.approx(18.2, abs=1)
    assert car.locked_seconds == 0


@pytest.mark.parametrize("locking_pressure", [0.2, 0.03])
def test_controller_holds_target_downhill_without_locking_wheels(locking_pressure):
    car = Car(20, 6, locking_pressure)
    speeds = simulate_speeds(car, 20)
    assert speeds == pytest.approx([20] * len(speeds), abs=2)
    assert car.locked_seconds == 0


@pytest.mark.slow
@given(st.floats(0, 30), st.lists(st.tuples(st.floats(0, 35), st.floats(-1, 1), st.floats(0, 0.2))))
def test_controller_never_reverses(target, timesteps):
    controller = SpeedController(target)
    for speed, steering, seconds in timesteps:
        assert (0 if speed <= 5 else -1) <= controller.compute_throttle(speed, steering, seconds) <= 1


def test_stuck_brake_gets_one_release_pulse():
    release = BrakeRelease()
    throttles = [release.adjust_throttle(0.5, 0, 0.1) for _ in range(25)]
    assert [throttle for throttle in throttles if throttle != 0.5] == [-0.001]
    assert {release.adjust_throttle(0.5, 3, 0.1) for _ in range(50)} == {0.5}


def make_curved_path(meters_ahead, radius=10):
    """Returns seven waypoints 5 m apart, flattened as in the model's output."""
    headings = [max(0, 5 * step + 2.5 - meters_ahead) / radius for step in range(6)]
    points = itertools.accumulate((5j * cmath.exp(-1j * heading) for heading in headings), initial=0j)
    return [coordinate for point in points for coordinate in (point.real, point.imag)]


def test_path_triggers_braking_before_steering_begins():
    def compute_final_throttle(path):
        controller = SpeedController(30)
        return [controller.compute_throttle(28, 0, 0.1, path) for _ in range(5)][-1]

    assert compute_final_throttle(make_curved_path(15)) < 0
    assert compute_final_throttle(make_curved_path(99)) > 0
    assert compute_final_throttle(make_curved_path(99)) == compute_final_throttle(())


def test_speed_limit_is_lower_for_nearer_and_tighter_curves():
    curves = [(0, 6), (0, 10), (10, 10), (20, 10), (20, 40)]
    speeds = [compute_speed_limit(make_curved_path(meters_ahead, radius), 15) for meters_ahead, radius in curves]
    assert speeds == sorted(set(speeds))
    assert 15 < speeds[1] < 19
