"""Training on real, mixed recordings: the driver's incidents, source balancing, and the path ahead."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from pipeline.tasks.steering.calibration.rig import METERS_PER_SECOND_PER_MPH, Rig
from pipeline.tasks.steering.config import RowSamplingConfig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import CENTER
from pipeline.tasks.steering.description import describe_dataset
from pipeline.tasks.steering.outputs import PATH_UNITS, SteeringHead
from pipeline.tasks.steering.sampling import PATH_STEP_COUNT, compute_path_headings, split_rows
from pipeline.tasks.steering.sim.circuit import Circuit
from pipeline.tasks.steering.sim.environment import Action
from pipeline.tasks.steering.sim.incidents import IncidentType, find_incidents
from pipeline.tasks.steering.sim.track import FRAME_SECONDS, Lap
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from tests.support import make_recipe, make_recording, make_steering_dataset, replace_rows


@pytest.fixture(scope="module")
def recording(laps):
    return read_recordings([str(laps)])


@pytest.fixture
def crash_dataset(recording):
    return make_steering_dataset(replace_rows(recording, "speed", np.s_[40:60], 0))


def compute_jungle_fraction(**config_values):
    """Returns the fraction of the sampling weight that goes to a log with a tenth of the rows."""
    log_names = np.repeat(np.array(["laps/lake", "laps/jungle"], object), [9000, 1000])
    rigs = dict.fromkeys(log_names, Rig())
    recording = dataclasses.replace(make_recording(np.zeros(10_000)), log_name=log_names, rigs=rigs)
    weights = split_rows(recording, 0.15, RowSamplingConfig(**config_values)).weights
    return weights[log_names == "laps/jungle"].sum() / weights.sum()


@pytest.mark.slow
def test_expert_driving_has_no_incidents(recording):
    assert find_incidents(recording) == []


@pytest.mark.slow
@pytest.mark.parametrize("incident_type", IncidentType, ids=lambda incident_type: incident_type.name)
def test_incident_is_found_with_its_leading_rows(recording, tmp_path, incident_type):
    grass_path = tmp_path / "grass.jpg"
    grass_path.write_bytes(encode_jpeg(np.full((160, 320, 3), (40, 130, 90), np.uint8)))
    decelerating = replace_rows(recording, "speed", np.s_[:60], np.interp(np.arange(60), [0, 38], [30, 1]))
    recordings = {
        IncidentType.CRASH: replace_rows(recording, "speed", np.s_[40:60], 0),
        IncidentType.STUCK: replace_rows(decelerating, "steering", np.s_[34:56], 1),
        IncidentType.OFF_ROAD: replace_rows(recording, "images", np.s_[40:48, CENTER], str(grass_path)),
        IncidentType.SWERVE: replace_rows(recording, "steering", np.s_[40:48], np.repeat([0.9, -0.9], 4)),
    }
    [incident] = find_incidents(recordings[incident_type])
    assert incident.type is incident_type
    assert incident.rows[0] < 30
    assert 40 <= incident.rows[-1] < 65


@pytest.mark.slow
def test_incident_has_no_sampling_weight(crash_dataset):
    config = RowSamplingConfig()
    assert split_rows(crash_dataset.recording, 0.15, config).weights[30:41].any()
    assert not split_rows(crash_dataset.recording, 0.15, config, crash_dataset.incidents).weights[30:41].any()


@pytest.mark.slow
def test_incident_is_shown_in_the_description(crash_dataset):
    summary = describe_dataset(crash_dataset, make_recipe())
    [section] = [section for section in summary.build_sections() if section.title == "Excluded from training"]
    assert section.figures[0].caption.endswith("a crash")
    assert [incident["kind"] for incident in summary.metrics["mishaps"]] == ["a crash"]


@pytest.mark.parametrize(
    ("config_values", "expected_fraction"),
    [({}, 0.1), ({"balances_sources": True}, 0.25), ({"balances_sources": True, "weights": ("jungle:3",)}, 0.5)],
)
def test_balancing_and_weights_raise_the_fraction_of_a_short_log(config_values, expected_fraction):
    assert compute_jungle_fraction(**config_values) == pytest.approx(expected_fraction, abs=0.02)


@pytest.mark.parametrize(
    ("weight", "message"),
    [("desert:2", "matches none of the logs"), ("jungle", "as in jungle:3"), ("jungle:-1", "a number")],
)
def test_invalid_weight_is_rejected(weight, message):
    with pytest.raises(UserError, match=message):
        compute_jungle_fraction(weights=(weight,))


def test_path_label_matches_the_driven_trajectory():
    speed = 14
    lap = Lap(Circuit(4, is_hard=True), Rig(), 0.6, speed)
    lap.circuit.steering_lag = 0
    steering = []
    positions = []
    headings = []
    while not lap.is_finished:
        steering.append(lap.reference_steering)
        positions.append(lap.position.copy())
        headings.append(lap.heading)
        lap.apply_action(Action(steering[-1]))
    rows_per_step = 8
    step_meters = rows_per_step * speed * METERS_PER_SECOND_PER_MPH * FRAME_SECONDS
    labels = compute_path_headings(make_recording(steering, speed=speed), step_meters)

    row = int(np.argmax(np.abs(steering[30:-60]))) + 10  # 20 rows before the sharpest curve
    prediction = tf.constant([[0, 0, *labels[row] / PATH_UNITS[1:]]], tf.float32)
    [path] = SteeringHead(path_step_meters=step_meters).compute_outputs(prediction)["path"].numpy()
    sine = np.sin(headings[row])
    cosine = np.cos(headings[row])
    displacements = np.array(positions[row::rows_per_step][: PATH_STEP_COUNT + 1]) - positions[row]
    expected_path = displacements @ [[-sine, cosine], [cosine, sine]]
    assert np.abs(expected_path[:, 0]).max() > 5
    assert path == pytest.approx(expected_path, abs=0.5)
    assert np.isnan(labels[-rows_per_step:]).all()
