"""The part's decisions, with a stub detector whose frames are lists of signs. The drive loop runs at 10 Hz."""

import itertools
import threading
from unittest import mock

import pytest

from pipeline.conversion import donkeycar_part
from pipeline.conversion.donkeycar_part import Sign, TrafficSignPart
from tests.support import wait_until

STOP = [Sign("Stop", 0.9, 0.2)]
THROTTLE = 0.5


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    stub = mock.Mock(labels=["Stop", "Limit 30", "End"], detect_signs=mock.Mock(side_effect=list))
    monkeypatch.setattr(donkeycar_part, "SignDetector", lambda model_path: stub)
    return stub


def drive_frames(frames, modes=(), **options):
    """Returns the (throttle, frame count) of each run of equal throttles. `modes` is followed by full autopilot."""
    part = TrafficSignPart("", clock=(index / 10 for index in itertools.count()).__next__, **options)
    all_modes = itertools.chain(modes, itertools.repeat("local"))
    throttles = [part.run(frame, mode, THROTTLE) for frame, mode in zip(frames, all_modes, strict=False)]
    return [(throttle, len(list(run))) for throttle, run in itertools.groupby(throttles)]


def count_stops(frames):
    return sum(throttle == 0 for throttle, _ in drive_frames(frames))


def test_car_stops_once_while_the_sign_stays_in_view():
    assert drive_frames([STOP] * 200) == [(THROTTLE, 1), (0, 30), (THROTTLE, 169)]


@pytest.mark.parametrize(
    ("gap", "expected_count"),
    [
        ([[]] * 15, 1),
        ([[Sign("Stop", 0.1, 0.2)]] * 50, 1),
        ([[]] * 25, 2),
        ([[Sign("Stop", 0.9, 0.05)]] * 25, 2),
    ],
    ids=["briefly missed", "low confidence", "next lap", "next sign in the distance"],
)
def test_car_stops_again_only_after_the_sign_has_left_the_view(gap, expected_count):
    assert count_stops([STOP] * 40 + gap + [STOP] * 10) == expected_count


def test_sign_that_is_missed_during_the_stop_causes_no_second_stop():
    assert count_stops([STOP] * 3 + [[]] * 35 + [STOP] * 10) == 1


@pytest.mark.parametrize(
    "frames",
    [
        [STOP, [], [], []],
        [[Sign("Stop", 0.05, 0.2)]],
        [[Sign("Stop", 0.9, 0.02)]],
        [[Sign("Stop", 0.85, 0.7)]],
        [[Sign("End", 1, 1)]],
        [None],
    ],
    ids=["flicker", "low confidence", "distant", "uncertain close-up", "other class", "no frame"],
)
def test_car_does_not_stop(frames):
    assert count_stops(frames * 10) == 0


@pytest.mark.parametrize("sign", [Sign("Stop", 0.25, 0.2), Sign("Stop", 0.95, 0.7)], ids=["uncertain", "close-up"])
def test_car_stops(sign):
    assert count_stops([[sign]] * 10) == 1


@pytest.mark.parametrize("mode", ["user", "local_angle"])
def test_manual_throttle_cancels_a_stop_and_skips_detection(detector, mode):
    assert drive_frames([STOP] * 60, ["local"] * 5 + [mode] * 5) == [(THROTTLE, 1), (0, 4), (THROTTLE, 55)]
    assert detector.detect_signs.call_count == 55


def test_brake_is_applied_only_at_the_start_of_a_stop():
    assert drive_frames([STOP] * 10, brake_throttle=-0.4) == [(THROTTLE, 1), (-0.4, 3), (0, 6)]


def test_throttle_cap_holds_until_the_next_listed_sign():
    frames = [[Sign("Limit 30", 0.9, 0.2)]] * 5 + [[Sign("End", 0.3, 0.2)]] * 50 + [[Sign("End", 0.9, 0.2)]] * 5
    assert drive_frames(frames, throttle_caps={"Limit 30": 0.2, "End": 1}) == [(THROTTLE, 1), (0.2, 55), (THROTTLE, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_label": "stop"}, "no class 'stop'"),
        ({"throttle_caps": {"Limit 50": 0.3}}, "no class 'Limit 50'"),
        ({"throttle_caps": {"Limit 30": 30}}, "from 0 to 1; got 30"),
        ({"brake_throttle": 0.5}, "brake_throttle"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        TrafficSignPart("", **options)


def test_threaded_part_stops_and_raises_the_error_of_its_thread(detector):
    part = TrafficSignPart("")
    thread = threading.Thread(target=part.update, daemon=True)
    thread.start()
    wait_until(lambda: part.run_threaded(STOP, "local", THROTTLE) == 0)
    detector.detect_signs.side_effect = RuntimeError("inference failed")
    with pytest.raises(RuntimeError, match="inference failed"):
        wait_until(lambda: part.run_threaded(STOP, "local", THROTTLE) is None)
    thread.join()
