"""The files that each release stored still open completely and give the same outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from model.networks import NetworkConfig, build_builtin_network
from model.saved_model import read_weights
from pipeline import api
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks import jobs
from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.scenes.inference import restore_scene_model
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.data.reader import read_recordings
from pipeline.training.checkpoints import Checkpoint, get_network_variables
from pipeline.training.run_directory import RunDirectory
from roadcraft.recording_writer import DriverType
from serving.card import read_card
from tests.pipeline.training.support import build_task, make_trainer

FIRST_RELEASE = Path(__file__).parent / "0.1.0"
RELEASES = sorted(FIRST_RELEASE.parent.glob("*.*.*/"))
SCENES = FIRST_RELEASE.parent / "0.2.0/scenes"
# By task: the input images, and the name of the output that answers.json stores.
INPUTS = {
    "steering": (sorted(map(str, FIRST_RELEASE.glob("drive/IMG/*")))[::4], "steering"),
    "signs": (sorted(map(str, FIRST_RELEASE.glob("shapes/*/[01].png"))), "probabilities"),
    "scenes": ([str(SCENES / f"scene{index}.jpg") for index in range(2)], "confidence"),
}


def for_each_export(*tasks):
    """Parametrizes a test by `release` and `task`, for each of `tasks` that a release has."""
    pairs = [(release, task) for release in RELEASES for task in tasks if (release / "exports" / task).exists()]
    return pytest.mark.parametrize(
        ("release", "task"), pairs, ids=[f"{release.name} {task}" for release, task in pairs]
    )


def read_expected(release, key):
    return json.loads((release / "answers.json").read_text())[key]


def predict_outputs(export, task):
    return ExportedModel(export).predict(*INPUTS[task])


def enter_run_workspace(release, task, directory, monkeypatch):
    """Copies the interrupted run of `release` and its inputs to `directory`, enters that, and returns the run."""
    for source in (FIRST_RELEASE / "drive", FIRST_RELEASE / "shapes", SCENES, release / "runs"):
        shutil.copytree(source, directory / source.name)
    shutil.copytree(release / "exports/signs/1", directory / "sign_model")
    monkeypatch.chdir(directory)
    [run_directory] = Path("runs").glob(f"{task}-*")
    return run_directory


def test_bridge_recording_opens_completely():
    recording = read_recordings([str(FIRST_RELEASE / "drive")])
    statistics = {
        "rows": len(recording),
        "seconds": recording.compute_duration(),
        **{f"{column}_mean": getattr(recording, column).mean() for column in ("steering", "throttle", "speed")},
    }
    assert recording.invalid_images.causes == {}
    assert recording.diagnostics == []
    assert statistics == pytest.approx(read_expected(FIRST_RELEASE, "recording"))


def test_recording_keeps_its_drivers_and_marks():
    recording = read_recordings([str(FIRST_RELEASE.parent / "0.3.0/laps")])
    assert recording.line_number.tolist() == [1, 2, 5, 6, 7, 8, 9]
    assert set(recording.driver) == {DriverType.EXPERT}
    assert [mark.note for mark in recording.applied_marks] == ["hit the wall"]


@for_each_export(*INPUTS)
def test_export_gives_the_same_outputs(release, task):
    expected = np.array(read_expected(release, task))
    assert predict_outputs(release / "exports" / task / "1", task) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "data"), [("steering", "drive"), ("signs", "shapes")])
def test_export_is_evaluated_with_a_report(task, data, tmp_path):
    result = api.evaluate(FIRST_RELEASE / "exports" / task, FIRST_RELEASE / data, run_dir=tmp_path)
    assert "Conv2D" in result.report.read_text("utf-8")


@pytest.mark.slow
@for_each_export("steering", "signs")
def test_interrupted_run_resumes_and_matches_the_uninterrupted_one(release, task, tmp_path, monkeypatch, caplog):
    run_directory = enter_run_workspace(release, task, tmp_path, monkeypatch)
    jobs.train(parse_recipe([f"--flagfile={run_directory / 'recipe.flags'}", "--force_publish"]))
    assert "Resuming an interrupted run after epoch 2" in caplog.text

    history = read_card(tmp_path / "exports" / task / "1").history
    expected_history = read_card(release / "exports" / task / "1").history
    expected_outputs = np.array(read_expected(release, task))
    assert history[:2] == expected_history[:2]
    assert history[2] == pytest.approx(expected_history[2], rel=0.01)
    assert predict_outputs(run_directory / "export", task) == pytest.approx(expected_outputs, abs=2e-3)


@pytest.mark.slow
@for_each_export("scenes")
def test_interrupted_scene_run_resumes_although_its_tiles_have_changed(release, task, tmp_path, monkeypatch):
    interrupted_path = enter_run_workspace(release, task, tmp_path, monkeypatch)
    trainer = make_trainer(build_task(parse_recipe([f"--flagfile={interrupted_path / 'recipe.flags'}"])))
    run_directory = RunDirectory(trainer.task, trainer.network, [])
    run_directory.release_lock()
    assert run_directory.path.samefile(interrupted_path)
    trainer.restore_checkpoint(Checkpoint.from_bytes(run_directory.read_resume_checkpoint(), trainer.variables))
    expected_history = read_card(release / "exports/scenes/1").history[:2]
    assert trainer.history == [pytest.approx(metrics, abs=1e-5) for metrics in expected_history]


@pytest.mark.slow
def test_interrupted_scene_run_restarts_after_a_label_is_removed(tmp_path, monkeypatch):
    interrupted_path = enter_run_workspace(FIRST_RELEASE.parent / "0.3.0", "scenes", tmp_path, monkeypatch)
    labels_path = Path("scenes/gt.txt")
    labels_path.write_text(labels_path.read_text().partition("\n")[2])
    trainer = make_trainer(build_task(parse_recipe([f"--flagfile={interrupted_path / 'recipe.flags'}"])))
    run_directory = RunDirectory(trainer.task, trainer.network, [])
    run_directory.release_lock()
    assert not run_directory.path.samefile(interrupted_path)


@pytest.mark.slow
@for_each_export("scenes")
def test_scene_export_initializes_fine_tuning(release, task, tmp_path, monkeypatch):
    flagfile = enter_run_workspace(release, task, tmp_path, monkeypatch) / "recipe.flags"
    export = release / "exports/scenes/1"
    trainer = make_trainer(build_task(parse_recipe([f"--flagfile={flagfile}", f"--init_from={export}"])))
    np.testing.assert_equal(trainer.network.get_weights(), read_weights(export)[: len(trainer.network.weights)])


@pytest.mark.slow
def test_rebuilt_scene_model_matches_its_export():
    release = FIRST_RELEASE.parent / "0.3.0"
    model = restore_scene_model(release / "exports/scenes/1")
    images = tf.constant([Path(path).read_bytes() for path in INPUTS["scenes"][0]])
    expected = np.array(read_expected(release, "scenes"))
    # Run eagerly, the images would have static shapes, and so fewer candidates.
    outputs = tf.function(model.detect_request, autograph=False)(images)
    assert outputs["confidence"].numpy() == pytest.approx(expected, abs=1e-3)


def test_format_1_card_takes_its_rig_from_its_flags(tmp_path):
    stored = (FIRST_RELEASE / "exports/steering/1/card.json").read_text()
    (tmp_path / "card.json").write_text(stored.replace("--horizon_row=60.5", "--horizon_row=70"))
    assert Rig(**read_card(tmp_path).rig) == Rig(horizon_row=70)


@pytest.mark.parametrize(
    ("name", "stored"), json.loads((FIRST_RELEASE / "published_networks.json").read_text()).items()
)
def test_networks_keep_the_variable_order_of_format_1_checkpoints(name, stored):
    network = build_builtin_network(NetworkConfig(name, tuple(stored["input"]), 1, dropout=0.5))
    assert [list(variable.shape) for variable in get_network_variables(network).values()] == stored["variables"]
