"""Compares training on an expert's corrections with training on the same expert's plain laps.

The bridge's pilot drives the built-in track in simulated time, so the results do not depend on the machine's load. The
expert acts only through the control protocol.
"""

import base64
import contextlib
import io
import itertools
import math
import shutil
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, make_server

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks.measure import BenchmarkConfig
from bridge.control_service import ControlService
from bridge.pilot import Pilot
from bridge.speed_control import SpeedController
from bridge.status import StatusReporter
from bridge.telemetry import ControlCommand
from bridge.vehicle import UdacityVehicle
from pipeline import api
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from pipeline.tasks.steering.sim.circuit import POINT_SPACING_METERS, Circuit, generate_test_circuits
from pipeline.tasks.steering.sim.endless import RESET_PAUSE_SECONDS, EndlessLap
from pipeline.tasks.steering.sim.environment import Action
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, Lap, record_laps
from roadcraft.control_client import ControlClient
from roadcraft.control_protocol import DriverInput, HandBack, SetSpeed, TakeOver
from roadcraft.filesystem import create_temp_directory
from roadcraft.images import encode_jpeg
from serving import repository
from serving.client import Prediction

_BASE_LAP_COUNT = 4
_ROUND_COUNT = 3
_CIRCUITS_PER_ROUND = 6
_FIRST_TRAINING_SEED = 100
_TEST_CIRCUIT_COUNT = 10
_PLAIN_TIME_FACTORS = (2, 5)
_TARGET_MPH = 30.0
_MAX_LAP_SECONDS = 300

_REACTION_SECONDS = 0.3
# From what the expert sees to the turn of the wheels: the reaction, a frame of latency and the steering's lag.
_PREVIEW_SECONDS = 0.5
_LOOKAHEAD_SECONDS = 1.5
_MIN_LOOKAHEAD_METERS = 9.0
_BRAKE_PER_MPH = 0.02
# The expert takes over if the car's heading will carry it this far toward the edge within this time...
_TAKEOVER_OFFSET_FRACTION = 0.6
_OFFSET_HORIZON_SECONDS = 0.5
# ...or if it must brake harder than this, in m/s^2, to take a curve at one of these distances within its grip.
_TAKEOVER_DECELERATION = 2.5
_CURVE_DISTANCES = np.arange(8, 30, 2)
# They hand back once the car has been near the center, and out of any sharp curve, for this long.
_HAND_BACK_SECONDS = 0.5
_HAND_BACK_OFFSET_FRACTION = 0.25
_HAND_BACK_RADIUS_METERS = 25


class DrivingTime(NamedTuple):
    """The seconds for which the expert drove, and those for which they drove or watched the model."""

    driven: float
    attended: float


class SimulatedDrive:
    """A car and the bridge's pilot on one simulated clock. Each command takes effect one frame late."""

    def __init__(self, lap: Lap, corrections_directory: Path | None = None) -> None:
        self.lap = lap
        self.seconds = 0.0
        self.departure_count = 0
        self.pilot = Pilot(
            lambda _: self._prediction,
            UdacityVehicle(SpeedController(_TARGET_MPH)),
            StatusReporter(lambda _: None),
            corrections_directory=corrections_directory,
            clock=lambda: self.seconds,
        )
        self._prediction = Prediction(1, {})
        self._command = ControlCommand(0, 0)

    @property
    def is_lap_complete(self) -> bool:
        if self.seconds > _MAX_LAP_SECONDS:
            raise SystemExit(f"no lap of circuit {self.lap.circuit.seed} after {_MAX_LAP_SECONDS} s")
        return self.lap.meters >= self.lap.circuit.length

    def answer_frame(self, frame: bytes, prediction: Prediction) -> None:
        self._prediction = prediction
        payload = {"speed": f"{abs(self.lap.speed):.4f}", "image": base64.b64encode(frame).decode()}
        reply = self.pilot.handle_telemetry(payload)
        step = self.lap.apply_action(Action(*self._command))
        self._command = reply
        self.departure_count += step.is_departure
        self.seconds += FRAME_SECONDS + (RESET_PAUSE_SECONDS if step.is_departure else 0)


def advance_drives(drives: Sequence[SimulatedDrive], model: ExportedModel) -> None:
    """Advances each of `drives` by a frame. The model runs on all of their frames as one batch."""
    frames = [encode_jpeg(drive.lap.render_view()) for drive in drives]
    outputs = model.loaded_model.predict(frames)
    for index, drive in enumerate(drives):
        prediction = Prediction(1, {name: values[index].ravel().tolist() for name, values in outputs.items()})
        drive.answer_frame(frames[index], prediction)


class _Decision(NamedTuple):
    needs_takeover: bool
    is_settled: bool
    speed: float
    driver_input: DriverInput


def _decide_response(lap: Lap) -> _Decision:
    """Returns the expert's response to the car's current pose, and to the road that they see ahead."""

    def get_curvatures(meters_ahead: ArrayLike) -> NDArray[np.float64]:
        indices = np.round(np.add(lap.meters, meters_ahead) / POINT_SPACING_METERS).astype(int)
        return lap.circuit.curvatures.take(indices, mode="wrap")

    speed = lap.speed * METERS_PER_SECOND_PER_MPH
    pose = lap.lane_pose
    lookahead = max(_MIN_LOOKAHEAD_METERS, _LOOKAHEAD_SECONDS * speed)
    curvature = get_curvatures(_PREVIEW_SECONDS * speed) - 2 * (pose.offset + lookahead * pose.yaw) / lookahead**2
    steering = float(np.clip(lap.rig.compute_steering(np, curvature), -1, 1))
    excess_speed = lap.speed - lap.safe_speed
    throttle = float(-_BRAKE_PER_MPH * excess_speed) if excess_speed > 1 else None

    offset_fraction = abs(pose.offset + _OFFSET_HORIZON_SECONDS * speed * pose.yaw) / lap.circuit.half_width
    radii = 1 / np.abs(get_curvatures(_CURVE_DISTANCES)).clip(1e-6)
    deceleration = np.max((speed**2 - lap.circuit.grip * radii) / (2 * _CURVE_DISTANCES))
    is_out_of_curve = min(radii.min(), 1 / max(abs(pose.curvature), 1e-6)) > _HAND_BACK_RADIUS_METERS
    return _Decision(
        needs_takeover=offset_fraction > _TAKEOVER_OFFSET_FRACTION or deceleration > _TAKEOVER_DECELERATION,
        is_settled=offset_fraction < _HAND_BACK_OFFSET_FRACTION and is_out_of_curve,
        speed=lap.safe_speed,
        driver_input=DriverInput(steering, throttle),
    )


class _SilentRequestHandler(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def _connect_client(pilot: Pilot) -> Iterator[ControlClient]:
    service = ControlService("udacity", "steering", _TARGET_MPH)
    service.add_pilot(pilot)
    with make_server("127.0.0.1", 0, service, handler_class=_SilentRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield ControlClient(server.server_port, timeout_seconds=60)
        finally:
            server.shutdown()
            pilot.close()


def record_expert(model: ExportedModel, circuit: Circuit, directory: Path, plain_seconds: float | None) -> DrivingTime:
    """Records the expert on at most one lap of `circuit`, with `directory` as the bridge's --corrections_dir.

    Without `plain_seconds`, `model` drives until the expert has corrected it once. Otherwise the expert drives from the
    start, for that long.
    """
    drive = SimulatedDrive(EndlessLap(circuit, Rig()), directory)
    drive.lap.speed = drive.lap.safe_speed
    decisions = deque([_decide_response(drive.lap)], maxlen=round(_REACTION_SECONDS / FRAME_SECONDS) + 1)
    driven_seconds = 0.0
    settled_seconds = 0.0
    with _connect_client(drive.pilot) as client:
        while not drive.is_lap_complete and driven_seconds < (plain_seconds or math.inf):
            decisions.append(_decide_response(drive.lap))
            decision = decisions[0]
            settled_seconds = settled_seconds + FRAME_SECONDS if decision.is_settled else 0
            if plain_seconds or decision.needs_takeover:
                settled_seconds = 0
                client.send_request(TakeOver())
            elif driven_seconds and settled_seconds > _HAND_BACK_SECONDS:
                client.send_request(HandBack())
                break
            if drive.pilot.is_taken_over:
                client.send_request(SetSpeed(decision.speed))
                client.send_request(decision.driver_input)
                driven_seconds += FRAME_SECONDS
            advance_drives([drive], model)
    return DrivingTime(driven_seconds, drive.seconds)


def count_departures(model: ExportedModel, circuits: Sequence[Circuit]) -> list[int]:
    """Returns the departures in one lap of each of `circuits`, from rest."""
    drives = [SimulatedDrive(Lap(circuit, Rig(), speed=0)) for circuit in circuits]
    while active_drives := [drive for drive in drives if not drive.is_lap_complete]:
        advance_drives(active_drives, model)
    return [drive.departure_count for drive in drives]


def _train_quietly(data: Sequence[Path], export_directory: Path, **flags: Path | bool) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        api.train(data, run_dir=export_directory.with_name("runs"), export_dir=export_directory, **flags)


def _load_live_model(export_directory: Path) -> ExportedModel:
    return ExportedModel(repository.resolve_export(str(export_directory / "steering")))


def _run_rounds(
    base_directory: Path, circuits_per_round: int, plain_seconds: float | None = None
) -> Iterator[tuple[ExportedModel, DrivingTime]]:
    """Yields the live model and the total time after each round of recording and fine-tuning with default flags."""
    directory = create_temp_directory()
    exports = shutil.copytree(base_directory / "exports", directory / "exports")
    recordings = directory / "recordings"
    data = [base_directory / "laps", *([recordings] if circuits_per_round else [])]
    seeds = itertools.count(_FIRST_TRAINING_SEED)
    total = DrivingTime(0, 0)
    model = _load_live_model(exports)
    for _ in range(_ROUND_COUNT):
        for seed in itertools.islice(seeds, circuits_per_round):
            time = record_expert(model, Circuit(seed, is_hard=True), recordings, plain_seconds)
            total = DrivingTime(total.driven + time.driven, total.attended + time.attended)
        _train_quietly(data, exports, init_from=exports / "steering")
        model = _load_live_model(exports)
        yield model, total


def benchmark_corrections(config: BenchmarkConfig) -> Iterator[str]:
    """Counts the departures on unseen hard circuits of a model of one easy circuit, after each kind of new driving."""
    test_circuits = generate_test_circuits(_TEST_CIRCUIT_COUNT, is_hard=True)

    def format_result(name: str, model: ExportedModel, time: DrivingTime) -> str:
        counts = count_departures(model, test_circuits)
        return (
            f"{name}: {sum(counts)} departures, on {np.count_nonzero(counts)} of {len(counts)} circuits; version "
            f"{model.path.name}; the expert drove {time.driven:.0f} s of the {time.attended:.0f} s that they attended"
        )

    base_directory = create_temp_directory()
    record_laps(base_directory / "laps", Rig(), circuit_count=1, lap_count=_BASE_LAP_COUNT)
    # The pretrained weights know hard circuits, which would leave little to correct.
    _train_quietly([base_directory / "laps"], base_directory / "exports", pretrained=False)
    yield format_result("base model", _load_live_model(base_directory / "exports"), DrivingTime(0, 0))
    for round_number, (model, time) in enumerate(_run_rounds(base_directory, _CIRCUITS_PER_ROUND), start=1):
        yield format_result(f"corrections, round {round_number}", model, time)

    seconds_per_circuit = time.driven / (_ROUND_COUNT * _CIRCUITS_PER_ROUND)
    baselines = {
        "no new driving": (0, None),
        "one plain lap a round": (1, math.inf),
        **{
            f"plain driving on the same circuits, {factor} times as long": (
                _CIRCUITS_PER_ROUND,
                factor * seconds_per_circuit,
            )
            for factor in _PLAIN_TIME_FACTORS
        },
    }
    for name, arguments in baselines.items():
        *_, (model, time) = _run_rounds(base_directory, *arguments)
        yield format_result(name, model, time)
