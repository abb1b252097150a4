"""Tests of the built-in track as a simulator for a person."""

import os
import socket
from contextlib import closing

import pytest

from bridge.speed_control import get_emergency_throttle
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.endless import EndlessLap
from pipeline.tasks.steering.sim.environment import Action
from roadcraft.concurrency import ServiceProcess
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import DriverInput, HandBack, PilotState, TakeOver
from roadcraft.recording_writer import DriverType
from tests.support import wait_until


def test_bridge_brake_stops_and_holds_the_car_on_hills():
    lap = EndlessLap(Circuit(1000, is_hard=True), Rig())
    for _ in range(20):
        lap.apply_action(Action(lap.reference_steering, 1))
    assert lap.speed > 15
    for _ in range(50):
        lap.apply_action(Action(lap.reference_steering, get_emergency_throttle(lap.speed)))
    assert lap.speed == 0
    assert lap.apply_action(Action(0, 1)).speed > 0


def test_car_is_put_back_only_beyond_the_verge():
    lap = EndlessLap(Circuit(1000), Rig())
    steps = [lap.apply_action(Action(0, 1)) for _ in range(150)]
    assert any(step.clearance < -2 and not step.is_departure for step in steps)
    assert -4 < next(step.clearance for step in steps if step.is_departure) < -3
    assert not lap.is_finished


@pytest.mark.slow
def test_person_records_the_endless_track_with_no_model_server(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        flags = (f"--server=127.0.0.1:{unused_socket.getsockname()[1]}", f"--corrections_dir={tmp_path}")
        with (
            ServiceProcess("bridge", *flags) as bridge,
            ServiceProcess("pipeline.drive", "--endless", f"--port={bridge.port}") as track,
            closing(ControlClient(bridge.port, timeout_seconds=60)) as client,
        ):
            wait_until(lambda: (car := client.get_state().car) and car.pilot_state is PilotState.BRAKING)
            client.send_request(TakeOver())
            wait_until(lambda: client.send_request(DriverInput(0)).car.speed > 8)
            client.send_request(HandBack())
            wait_until(lambda: abs(client.get_state().car.speed) == 0)
    assert track.process.returncode == 0 or os.name == "nt"
    recording = read_recordings([str(tmp_path)])
    assert set(recording.driver) == {DriverType.HUMAN}
    assert recording.speed.max() > 4
