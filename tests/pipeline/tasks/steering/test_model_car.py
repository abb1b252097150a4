"""A model car's tub: no speed, a fisheye lens, delayed and biased steering, and a tight track that turns one way."""

import dataclasses
import math
import shutil

import numpy as np
import pytest

from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.steering.calibration.calibrate import RigSource
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, Rig
from pipeline.tasks.steering.config import CalibrationConfig, RigFlags
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.dataset import calibrate_log, load_dataset
from pipeline.tasks.steering.definition import STEERING
from pipeline.tasks.steering.models import SteeringExport, make_policy
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.closed_loop import compute_recovery_failure_rate
from pipeline.tasks.steering.sim.environment import Action, run_rollout
from pipeline.tasks.steering.sim.replay import find_replay_segments
from pipeline.tasks.steering.sim.track import Lap, compute_expert_steering
from roadcraft.flags import replace_flags
from roadcraft.images import encode_jpeg
from tests.pipeline.data.trees import make_tub_record, write_tub
from tests.support import EXPORTS

pytestmark = pytest.mark.slow
# For a camera this high, a hard circuit is as tight as an indoor track is for a Donkeycar.
CAR_RIG = Rig(
    160, 120, 104, 75, 32, camera_height=2.3, wheelbase=3.2, steering_trim=0.1, steering_delay=0.2, barrel=0.28
)
SPEED_MPH = 15
FRAME_SECONDS = 0.05
STATIONARY_ROWS = range(400, 440)


@pytest.fixture(scope="module")
def tub(tmp_path_factory):
    lap = Lap(Circuit(2, is_hard=True), CAR_RIG, 1.4, SPEED_MPH)
    frames = []
    records = []
    while not lap.is_finished:
        steering = compute_expert_steering(CAR_RIG, lap.lane_pose, 0.7 * math.sin(lap.meters / 9))
        throttle = max(0.3, 0.4 - 2 * abs(lap.lane_pose.curvature))
        records.append(make_tub_record(len(records), **{"user/angle": steering, "user/throttle": throttle}))
        frames.append(encode_jpeg(lap.render_view()))
        if len(records) not in STATIONARY_ROWS:
            lap.apply_action(Action(steering), FRAME_SECONDS)
    directory = write_tub(tmp_path_factory.mktemp("car") / "data", records)
    for index, frame in enumerate(frames):
        (directory / "images" / f"{index}_cam.jpg").write_bytes(frame)
    return str(directory)


@pytest.fixture(scope="module")
def dataset(tub):
    return load_dataset([tub], CalibrationConfig())


@pytest.fixture(scope="module")
def outcome(tub, tmp_path_factory):
    """The result of training on `tub`, into a repository that has the shipped model."""
    directory = tmp_path_factory.mktemp("car_run")
    shutil.copytree(EXPORTS / "steering/1", directory / "steering/1")
    recipe = parse_recipe([f"--data={tub}", f"--run_dir={directory}", f"--export_dir={directory}"])
    return STEERING.train(replace_flags(recipe, epochs=3, batch_size=64))


@pytest.fixture(scope="module")
def model(outcome):
    return SteeringExport(ExportedModel(outcome.version))


def test_rig_is_measured_with_a_normalized_scale(dataset):
    calibration = dataset.main_calibration
    rig = calibration.rig
    expected = dataclasses.replace(CAR_RIG, nominal_speed=SPEED_MPH).scale_to_camera_height(Rig.camera_height)
    assert calibration.source is RigSource.MEASURED
    assert calibration.uncertainty is None
    assert rig.camera_height == Rig.camera_height
    assert rig.horizon_row == pytest.approx(expected.horizon_row, abs=5)
    assert rig.bonnet_row == pytest.approx(expected.bonnet_row, abs=5)
    assert rig.steering_trim == pytest.approx(expected.steering_trim, abs=0.02)
    assert rig.steering_delay == pytest.approx(expected.steering_delay, abs=0.1)
    assert rig.barrel == pytest.approx(expected.barrel, abs=0.1)
    # Frames determine the ground's flow and the view's turn rate better than they determine the lens.
    speed_ratio = rig.nominal_speed / expected.nominal_speed
    assert rig.road_scale / speed_ratio == pytest.approx(expected.road_scale, rel=0.25)
    assert rig.turn_scale * speed_ratio == pytest.approx(expected.turn_scale, rel=0.25)


def test_inferred_speed_is_not_reported_as_recorded(tub):
    assert STEERING.describe([tub], STEERING.describe_config).metrics["speed_mean"] is None


def test_stationary_rows_are_detected(dataset):
    stationary_rows = set(np.flatnonzero(dataset.recording.speed == 0))
    assert stationary_rows >= set(STATIONARY_ROWS[6:-6])
    assert stationary_rows <= set(range(STATIONARY_ROWS.start - 6, STATIONARY_ROWS.stop + 6))


@pytest.mark.parametrize(("logged_speed", "camera_height"), [(1.1, None), (None, 0.17)])
def test_real_speed_or_camera_height_gives_the_same_rig(tub, dataset, logged_speed, camera_height):
    recording = read_recordings([tub])
    if logged_speed:
        recording = dataclasses.replace(recording, speed=np.where(dataset.recording.speed > 0, logged_speed, 0))
    calibration = calibrate_log(recording, CalibrationConfig(rig_flags=RigFlags(camera_height=camera_height)))
    assert calibration.uncertainty is None
    assert calibration.inconsistency is None
    assert calibration.rig.camera_height == Rig.camera_height
    assert calibration.rig.nominal_speed == pytest.approx(dataset.main_calibration.rig.nominal_speed, rel=0.05)


def test_negated_steering_is_inconsistent_and_the_message_names_the_flag(tub):
    assert "--full_scale" in load_dataset([tub], CalibrationConfig(full_scale=-1)).format_inconsistency()


def test_simulator_is_recognized_without_a_speed_column(laps):
    recording = read_recordings([str(laps)])
    calibration = calibrate_log(dataclasses.replace(recording, speed=recording.speed * np.nan), CalibrationConfig())
    assert calibration.source is RigSource.SIMULATOR
    assert calibration.rig == SIMULATOR_RIG
    assert np.median(calibration.speeds) == pytest.approx(np.median(recording.speed), rel=0.15)


def test_uniformly_weak_correction_fails_the_recovery_test(dataset):
    segments = find_replay_segments(dataset.recording)[:1]

    def compute_failure_rate(correction):
        # The views of each frame are from the left, the center and the right.
        steering = [correction, 0, -correction]
        return compute_recovery_failure_rate(segments, lambda views: np.resize(steering, len(views)))

    assert compute_failure_rate(0.03) > 0.5
    assert compute_failure_rate(0.6) == 0


def test_tub_has_its_own_default_recipe_which_flags_override(tub, laps):
    def parse_hue(*flags):
        return parse_recipe(list(flags)).photometric.hue

    assert parse_hue(f"--data={tub}") == 25
    assert parse_hue(f"--data={tub}", "--hue=90") == 90
    assert parse_hue(f"--data={laps}") == 180
    assert parse_hue("--data=nonexistent") == 180


def test_model_is_published_under_its_own_name_and_deployed_on_board(outcome):
    assert outcome.published
    assert outcome.version.parts[-2:] == ("car", "1")
    assert "--format=donkeycar" in STEERING.format_deploy_command(outcome.version)


def test_card_has_no_speed_in_mph(model):
    assert "mph" not in model.card.verdict + str(model.card.summary)


def test_model_drives_the_true_car_in_both_directions(model):
    circuit = Circuit(2, is_hard=True)
    reversed_circuit = Circuit(2, is_hard=True)
    reversed_circuit.points = circuit.points[::-1]
    reversed_circuit.normals = -circuit.normals[::-1]
    reversed_circuit.headings = circuit.headings[::-1] + math.pi
    reversed_circuit.curvatures = -circuit.curvatures[::-1]
    laps = [Lap(circuit, CAR_RIG, 0.5, SPEED_MPH), Lap(reversed_circuit, CAR_RIG, 0.5, SPEED_MPH)]
    assert len(run_rollout(laps, make_policy(model)).departures) == 0


def test_throttle_follows_the_recording_within_its_range(model, dataset):
    throttle = model.predict(dataset.recording.images[:, CENTER])["throttle"]
    assert throttle.min() >= 0.3 - 1e-6
    assert throttle.max() <= 0.4 + 1e-6
    assert np.corrcoef(throttle, dataset.recording.throttle)[0, 1] > 0.5
