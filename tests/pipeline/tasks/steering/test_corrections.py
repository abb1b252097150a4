"""Tests of training on recordings in which a person took over from a model."""

import dataclasses
from contextlib import closing
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.data.duplicates import compute_training_hashes
from pipeline.tasks.steering.calibration.calibrate import Calibration, RigSource
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.data.discovery import has_model_car_format
from pipeline.tasks.steering.data.marks import add_mark
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.tasks.steering.data.recording import diagnose_recording
from pipeline.tasks.steering.data.takeovers import RowRole
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.evaluation import RankingMetric, Regression
from pipeline.tasks.steering.sampling import compute_steering_labels, split_rows
from pipeline.tasks.steering.sim.incidents import find_incidents
from pipeline.tasks.steering.task import SteeringTask
from roadcraft.errors import UserError
from roadcraft.images import encode_jpeg
from roadcraft.recording_writer import DRIVERS_FILENAME, DriverType, RecordingWriter
from tests.pipeline.data.trees import make_tub_record, write_tub
from tests.support import make_recipe, make_recording

MODEL = DriverType.MODEL
HUMAN = DriverType.HUMAN
ROW_CONFIG = make_recipe().task_config.rows


def write_drive(directory, drivers, steering=0.2, failure_index=None, start=datetime(2027, 1, 1), size=(160, 320)):
    """Writes a row for each of `drivers`, 0.1 s apart. None is a gap. No two drives have the same frames."""
    frame = encode_jpeg(np.full((*size, 3), 90, np.uint8))
    with closing(RecordingWriter(directory, MODEL)) as writer:
        for index, (driver, value) in enumerate(zip(drivers, np.broadcast_to(steering, len(drivers)), strict=True)):
            if driver:
                frames = [frame + f"{directory.name} {index}".encode()]
                timestamp = start + timedelta(seconds=index / 10)
                writer.write_row(timestamp, frames, value, 0.5, 25, driver, index == failure_index)
    return str(directory)


@pytest.mark.parametrize("has_drivers_file", [True, False])
def test_roles_follow_from_the_drivers(tmp_path, has_drivers_file):
    write_drive(tmp_path, [HUMAN] * 3 + [MODEL] * 5 + [HUMAN] * 120)
    if not has_drivers_file:
        (tmp_path / DRIVERS_FILENAME).unlink()
    roles = read_recordings([str(tmp_path)]).role.tolist()
    assert roles[:100] == [RowRole.TAKEOVER] * 3 + [RowRole.LEAD_IN] * 5 + [RowRole.CORRECTION] * 92
    assert set(roles[110:]) == {RowRole.TAKEOVER}


def test_logs_of_earlier_releases_still_train_on_a_models_rows(tmp_path):
    model_log = write_drive(tmp_path / "model", [MODEL] * 30)
    joined_log = write_drive(tmp_path / "joined", [MODEL] * 15 + [None] * 20 + [HUMAN] * 15)
    (tmp_path / "joined" / DRIVERS_FILENAME).unlink()
    for log in (model_log, joined_log):
        recording = read_recordings([log])
        assert set(recording.role) == {RowRole.ORDINARY}
        assert split_rows(recording, 0.15, ROW_CONFIG).weights[:5].all()


def test_marking_the_persons_rows_does_not_expose_the_lead_in(tmp_path):
    write_drive(tmp_path, [MODEL] * 30 + [HUMAN] * 5)
    add_mark(tmp_path, 31, 35)
    with pytest.raises(UserError, match="a model steered all 30 rows"):
        split_rows(read_recordings([str(tmp_path)]), 0.15, ROW_CONFIG)


def test_failure_is_reported_and_not_trained_on(tmp_path):
    recording = read_recordings([write_drive(tmp_path, [MODEL] * 10, failure_index=9)])
    assert recording.is_lead_in.all()
    assert any("interrupted the model after line 10" in diagnostic.what for diagnostic in diagnose_recording(recording))


def test_corrections_are_all_trained_on_and_leave_the_validation_set_alone(laps, tmp_path):
    corrections = write_drive(tmp_path, [MODEL] * 30 + [HUMAN] * 15)
    laps_split = split_rows(read_recordings([str(laps)]), 0.15, ROW_CONFIG)
    split = split_rows(read_recordings([str(laps), corrections]), 0.15, ROW_CONFIG)
    assert split.is_validation.tolist() == [*laps_split.is_validation, *[False] * 45]
    assert not split.weights[-45:-15].any()
    assert split.weights[-15:].min() > split.weights[:-45].max()


def test_corrections_have_the_same_weight_in_one_log_or_several(laps, tmp_path):
    takeover = [MODEL] * 5 + [HUMAN] * 10
    write_drive(tmp_path / "one", takeover * 3)
    for index in range(3):
        write_drive(tmp_path / f"several/{index}", takeover)
    one, several = (
        split_rows(read_recordings([str(laps), str(tmp_path / name)]), 0.15, ROW_CONFIG).weights
        for name in ("one", "several")
    )
    assert several == pytest.approx(one)


def test_only_a_corrections_labels_are_advanced_by_the_reaction_time():
    recording = make_recording(np.arange(12) / 100, np.arange(12) / 10)
    assert compute_steering_labels(recording, 0).tolist() == recording.steering.tolist()
    roles = np.array([RowRole.LEAD_IN] * 2 + [RowRole.CORRECTION] * 6 + [RowRole.LEAD_IN] * 4)
    labels = compute_steering_labels(dataclasses.replace(recording, role=roles), 0)
    assert 100 * labels[2:8] == pytest.approx([5, 6, 7, 7, 7, 7])


def test_recovery_is_not_an_incident(tmp_path):
    steering = [0] * 300 + [0.8] * 5 + [-0.8] * 5 + [0] * 20
    for name, first_driver, incident_count in [("alone", HUMAN, 1), ("takeover", MODEL, 0)]:
        path = write_drive(tmp_path / name, [HUMAN] * 280 + [first_driver] * 20 + [HUMAN] * 30, steering, size=(16, 32))
        assert len(find_incidents(read_recordings([path]))) == incident_count


def test_corrections_keep_a_tubs_recipe(tmp_path):
    tub = str(write_tub(tmp_path / "tub", [make_tub_record(0)]))
    assert has_model_car_format([tub, write_drive(tmp_path / "corrections", [MODEL, HUMAN])])
    assert not has_model_car_format([tub, write_drive(tmp_path / "drive", [MODEL])])
    assert not has_model_car_format([str(tmp_path / "corrections")])


def test_corrections_take_a_model_cars_rig_and_scale(tmp_path, monkeypatch):
    calibration = Calibration(Rig(160, 120, 120, 75, 28, nominal_speed=13), RigSource.MEASURED)
    calibrated_logs = []

    def calibrate_log(recording, config):
        calibrated_logs.append(recording.log_name[0])
        return calibration

    monkeypatch.setattr("pipeline.tasks.steering.dataset.calibrate_log", calibrate_log)
    old = write_drive(tmp_path / "old", [DriverType.EXPERT] * 30, size=(120, 160))
    corrections = write_drive(tmp_path / "corrections", [MODEL] * 5 + [HUMAN] * 5, size=(120, 160))
    dataset = load_dataset([corrections, old], CalibrationConfig())
    assert calibrated_logs == [str(tmp_path / "old/driving_log.csv")]
    assert set(dataset.recording.rigs.values()) == {calibration.rig}
    assert dataset.recording.speed[:10].tolist() == [13] * 10
    assert list(dataset.select_reference().calibrations) == calibrated_logs


@pytest.mark.slow
def test_task_has_examples_of_the_persons_rows_only(laps, tmp_path):
    corrections = write_drive(tmp_path, [MODEL] * 30 + [HUMAN] * 15, [-1] * 30 + [0.3] * 15)
    examples = SteeringTask(load_dataset([str(laps), corrections], CalibrationConfig()), make_recipe()).examples
    is_correction = np.array([path.startswith(str(tmp_path.resolve())) for path in examples.images])
    assert examples.labels["steering"][is_correction] == pytest.approx([0.3] * 15)


@pytest.mark.slow
def test_only_new_corrections_outrank_only_the_cross_track_error(laps, tmp_path, monkeypatch):
    corrections = write_drive(tmp_path, [MODEL] * 5 + [HUMAN] * 5)
    task = SteeringTask(load_dataset([str(laps), corrections], CalibrationConfig(False)), make_recipe())

    def is_rejected(metric, current_hashes):
        monkeypatch.setattr("pipeline.tasks.steering.task.find_regression", lambda *_: Regression(metric, 2, 1))
        current_result = SimpleNamespace(model=SimpleNamespace(card=SimpleNamespace(training_hashes=current_hashes)))
        return task.find_regression(None, current_result) is not None

    assert [metric for metric in RankingMetric if not is_rejected(metric, "")] == [RankingMetric.CROSS_TRACK_ERROR]
    assert is_rejected(RankingMetric.CROSS_TRACK_ERROR, task.training_hashes)
    # The laps are new to this model, but the corrections are not.
    assert is_rejected(RankingMetric.CROSS_TRACK_ERROR, compute_training_hashes(map(str, tmp_path.rglob("*.jpg"))))
