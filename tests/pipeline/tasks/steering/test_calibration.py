"""Measuring a rig from frames, and rejecting a log that its frames contradict."""

import dataclasses
import functools

import numpy as np
import pytest

from pipeline.tasks.steering.calibration.calibrate import RigSource
from pipeline.tasks.steering.calibration.checks import CalibrationIssueType
from pipeline.tasks.steering.calibration.ground_match import estimate_horizon_from_flow
from pipeline.tasks.steering.calibration.rig import SIMULATOR_RIG, Rig
from pipeline.tasks.steering.config import CalibrationConfig, RigFlags
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.dataset import calibrate_log, load_dataset
from pipeline.tasks.steering.formatting import format_calibration_issue
from pipeline.tasks.steering.sim.track import record_laps
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from tests.support import make_recording

pytestmark = pytest.mark.slow
DASHCAM_RIG = Rig(bonnet_row=160, focal_length=250, horizon_row=88, camera_height=1.6, full_lock=40)
SMALL_RIG = Rig(160, 120, 104, focal_length=110, horizon_row=40, camera_height=1.1, full_lock=18, steering_trim=0.08)
UNRELIABLE_ISSUE_TYPES = (CalibrationIssueType.GROUND_NOT_TRACKED, CalibrationIssueType.STEERING_NOT_CORRELATED)


@pytest.fixture(scope="module")
def dashcam_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dashcam") / "laps"
    record_laps(directory, DASHCAM_RIG, circuit_count=2, lap_count=0.25)
    return str(directory)


@pytest.fixture(scope="module", params=["synthetic", "real"])
def recording(request, laps):
    directory = laps if request.param == "synthetic" else request.getfixturevalue("shared") / "udacity-sample"
    return read_recordings([str(directory)])


@pytest.fixture(scope="module")
def calibrate_rig(tmp_path_factory):
    """A cached function that records laps with a rig, and returns their calibration."""

    @functools.cache
    def record_and_calibrate(rig):
        directory = tmp_path_factory.mktemp("rig") / "laps"
        record_laps(directory, rig, circuit_count=2, lap_count=0.3)
        return load_dataset([str(directory)], CalibrationConfig()).main_calibration

    return record_and_calibrate


def calibrate_with_columns(recording, **columns):
    return calibrate_log(dataclasses.replace(recording, **columns), CalibrationConfig())


def calibrate_with_flags(directory, **flag_values):
    return calibrate_log(read_recordings([directory]), CalibrationConfig(rig_flags=RigFlags(**flag_values)))


def render_corridor(rig, position):
    """Returns the view from `position` meters along a corridor with checkered walls and a textureless floor."""
    right, down, ahead = rig.unproject_pixel(np.arange(rig.width) + 0.5, np.arange(rig.height)[:, None] + 0.5)
    depths = 1.0 / np.abs(right)  # The walls are 1 m to each side.
    drops = down * depths
    cells = np.floor([(position + ahead * depths) / 0.7, drops / 0.45]).astype(int)
    brightness = np.random.default_rng(0).integers(30, 226, (97, 31))[cells[0] % 97, cells[1] % 31]
    is_wall = (drops < rig.camera_height) & (depths < 12)
    return np.dstack([np.where(is_wall, brightness, 128)] * 3).astype(np.uint8)


def test_simulator_is_recognized_and_keeps_its_known_values(recording):
    calibration = calibrate_with_columns(recording)
    assert calibration.rig == SIMULATOR_RIG
    assert calibration.source is RigSource.SIMULATOR
    assert calibration.uncertainty is None
    assert calibration.inconsistency is None
    assert abs(calibration.steering_delay) < 0.1


@pytest.mark.parametrize("expected", [DASHCAM_RIG, SMALL_RIG], ids=["dashcam", "small"])
def test_other_rig_is_measured(calibrate_rig, expected):
    calibration = calibrate_rig(expected)
    rig = calibration.rig
    assert calibration.source is RigSource.MEASURED
    assert calibration.uncertainty is None
    assert calibration.inconsistency is None
    assert rig.horizon_row == pytest.approx(expected.horizon_row, abs=3)
    assert rig.bonnet_row == pytest.approx(expected.bonnet_row, abs=3)
    assert rig.road_scale == pytest.approx(expected.road_scale, rel=0.15)
    assert rig.steering_trim == pytest.approx(expected.steering_trim, abs=0.02)


@pytest.mark.parametrize(
    ("expected", "tolerance"),
    [
        (DASHCAM_RIG, 0.15),
        (SMALL_RIG, 0.2),
        pytest.param(
            SMALL_RIG,
            0.15,
            marks=pytest.mark.xfail(
                strict=True, reason="the assumed focal length is 22% short, which the fit offsets with its lever arm"
            ),
        ),
    ],
)
def test_turn_scale_is_measured(calibrate_rig, expected, tolerance):
    assert calibrate_rig(expected).rig.turn_scale == pytest.approx(expected.turn_scale, rel=tolerance)


def test_steering_delay_is_measured(recording):
    calibration = calibrate_with_columns(recording, steering=np.roll(recording.steering, -4))
    assert calibration.steering_delay == pytest.approx(0.42, abs=0.1)
    assert calibration.rig.steering_delay == calibration.steering_delay


@pytest.mark.parametrize(
    ("corrupt_columns", "message"),
    [
        (lambda log: {"steering": -log.steering}, "sign is flipped"),
        (lambda log: {"images": log.images[:, [0, 2, 1]]}, "left and right cameras are swapped"),
        (lambda log: {"images": log.images[:, [1, 0, 2]]}, "left camera's frames were not taken left"),
        (lambda log: {"images": log.images[:, [0, 0, 0]]}, "left camera's frames were not taken left"),
        (lambda log: {"steering": log.throttle, "throttle": log.steering}, "turns with the throttle column"),
        (lambda log: {"steering": np.random.default_rng(0).permutation(log.steering)}, "not as the steering column"),
        (lambda log: {"speed": log.speed * 1.609}, "as in km/h"),
        (lambda log: {"speed": log.speed * 0.447}, "as in m/s"),
    ],
)
def test_log_that_contradicts_its_frames_is_inconsistent(recording, corrupt_columns, message):
    calibration = calibrate_with_columns(recording, **corrupt_columns(recording))
    assert message in format_calibration_issue(calibration.inconsistency)


@pytest.mark.parametrize(
    ("corrupt_columns", "expected_types"),
    [
        (lambda log: {"images": np.random.default_rng(0).permutation(log.images)}, UNRELIABLE_ISSUE_TYPES),
        (lambda log: {"speed": log.speed * 0}, [CalibrationIssueType.TOO_LITTLE_DRIVING]),
    ],
    ids=["shuffled frames", "stationary"],
)
def test_unmeasurable_rig_is_assumed_and_uncertain(recording, corrupt_columns, expected_types):
    calibration = calibrate_with_columns(recording, **corrupt_columns(recording))
    assert calibration.rig == SIMULATOR_RIG
    assert calibration.source is RigSource.ASSUMED
    assert calibration.uncertainty.type in expected_types
    assert calibration.inconsistency is None


def test_horizon_comes_from_optical_flow_when_the_ground_has_no_texture(tmp_path):
    rig = Rig(160, 120, 120, focal_length=90, horizon_row=62, camera_height=0.6)
    recording = make_recording(0.2 * np.sin(np.arange(60) / 3), speed=np.nan, sides=False)
    for row in range(len(recording)):
        path = tmp_path / f"{row}.jpg"
        path.write_bytes(encode_jpeg(render_corridor(rig, 0.15 * row)))
        recording.images[row, 0] = str(path)
    calibration = calibrate_with_columns(recording, rigs={"log": SIMULATOR_RIG.resize_frame(*rig.frame_size)})
    assert calibration.uncertainty.type in UNRELIABLE_ISSUE_TYPES
    assert calibration.rig.horizon_row == pytest.approx(rig.horizon_row, abs=3)


@pytest.mark.parametrize("vertical_shifts", [[0], [1], [-1, 1]], ids=["stationary", "pitching", "vibrating"])
def test_optical_flow_without_forward_motion_gives_no_horizon(vertical_shifts):
    rig = Rig(160, 120, 120, focal_length=90, horizon_row=45, camera_height=0.6)
    frames = [render_corridor(rig, 0.15 * index) for index in range(40)]
    shifts = np.resize(vertical_shifts, len(frames))
    shifted_frames = [np.roll(frame, shift, axis=0) for frame, shift in zip(frames, shifts, strict=True)]
    assert estimate_horizon_from_flow(frames, shifted_frames) is None


def test_correct_flags_are_kept_and_determine_the_other_values(dashcam_directory):
    calibration = calibrate_with_flags(dashcam_directory, focal_length=250, full_lock=40)
    assert calibration.uncertainty is None
    assert calibration.inconsistency is None
    assert calibration.rig.focal_length == 250
    assert calibration.rig.full_lock == 40
    assert calibration.rig.camera_height == pytest.approx(DASHCAM_RIG.camera_height, rel=0.15)
    assert calibration.rig.wheelbase == pytest.approx(DASHCAM_RIG.wheelbase, rel=0.15)


def test_slightly_wrong_flag_is_kept_but_uncertain(dashcam_directory):
    calibration = calibrate_with_flags(dashcam_directory, horizon_row=78)
    assert calibration.rig.horizon_row == 78
    assert "horizon at row 78" in format_calibration_issue(calibration.uncertainty)
    assert calibration.inconsistency is None


def test_flag_that_contradicts_the_frames_is_inconsistent(dashcam_directory):
    calibration = calibrate_with_flags(dashcam_directory, horizon_row=60.5)
    assert "horizon at row 60" in format_calibration_issue(calibration.inconsistency)


def test_logs_with_different_rigs_have_no_shared_rig(laps, dashcam_directory):
    with pytest.raises(UserError, match="for one car and camera"):
        load_dataset([str(laps), dashcam_directory], CalibrationConfig()).get_shared_rig()
