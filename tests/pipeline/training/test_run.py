"""What a run produces after training: the export, the published version and the report."""

import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from model.saved_model import make_inference_function
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.report.summary import EvaluationSummary
from pipeline.tasks import jobs
from pipeline.tasks.registry import parse_recipe
from pipeline.training.run import export_checkpoint, run_training
from roadcraft.errors import UserError
from roadcraft.flags import replace_flags
from serving import repository
from serving.card import read_card
from tests.pipeline.training.support import BrightnessTask, build_task, make_distribution, make_trainer, run_all_epochs
from tests.support import ROOT, make_recipe

pytestmark = pytest.mark.slow
SHORT_RUN_FLAGS = ("--samples_per_epoch=16", "--batch_size=8", "--epochs=2")


def train_and_export(recipe, export):
    """Returns the trainer and its export, without evaluating or publishing it."""
    trainer = make_trainer(build_task(recipe))
    run_all_epochs(trainer)
    export_checkpoint(recipe, trainer, trainer.create_checkpoint(), export)
    return trainer, ExportedModel(export)


def get_validation_images(trainer):
    examples = trainer.task.examples
    return examples.images[examples.validation_indices]


@pytest.fixture(scope="module")
def default_steering_run(laps, tmp_path_factory):
    flags = (f"--data={laps}", "--nomeasure_rig", "--samples_per_epoch=64", "--batch_size=16")
    recipe = make_recipe("steering", *flags, epochs=3, dropout=0.3)
    return train_and_export(recipe, tmp_path_factory.mktemp("default_steering_run") / "export")


def test_default_steering_export_matches_the_trained_network(default_steering_run):
    trainer, model = default_steering_run
    expected = trainer.predict_validation_set(0)[:, 0]
    assert np.ptp(expected) > 1e-3
    assert model.predict(get_validation_images(trainer), "steering") == pytest.approx(expected, abs=1e-5)


def test_inference_function_on_pixels_matches_the_export(default_steering_run):
    trainer, model = default_steering_run
    paths = trainer.task.examples.images[::10]
    predict = make_inference_function(trainer.network, trainer.get_preprocessing(0))
    pixels = np.float32([Image.open(path) for path in paths])
    steering = predict(tf.constant(pixels))["prediction"].numpy()[:, 0]
    assert np.abs(steering - model.predict(paths, "steering")).max() < 0.1 * np.ptp(steering)


@pytest.mark.parametrize(
    ("flagfile", "flags"),
    [
        # Recipe A ends here on dataset scaling, whose statistics the export must then contain.
        ("a-staged-clahe.flags", ["--stage=--epochs=16 --scaling=dataset"]),
        ("b-pooled-nvidia.flags", []),
    ],
)
def test_published_steering_recipe_export_matches_the_trained_network(flagfile, flags, laps, tmp_path):
    data_flags = (f"--data={laps}", "--nomeasure_rig")
    recipe = parse_recipe([f"--flagfile={ROOT / 'recipes' / flagfile}", *data_flags, *SHORT_RUN_FLAGS, *flags])
    trainer, model = train_and_export(recipe, tmp_path / "export")
    steering = model.predict(get_validation_images(trainer), "steering")
    assert steering == pytest.approx(trainer.predict_validation_set(1)[:, 0].clip(-1, 1), abs=1e-4)
    assert np.ptp(steering) > 0
    assert np.array_equal(steering, model.predict(get_validation_images(trainer), "steering"))


def test_published_sign_recipe_export_matches_the_trained_network(shapes, tmp_path):
    flagfile = ROOT / "recipes/c-signs-six-convolutions.flags"
    recipe = parse_recipe([f"--flagfile={flagfile}", f"--data={shapes}", *SHORT_RUN_FLAGS])
    trainer, model = train_and_export(recipe, tmp_path / "export")
    probabilities = model.predict(get_validation_images(trainer), "probabilities")
    expected = tf.nn.softmax(trainer.predict_validation_set(1) / model.card.temperature).numpy()
    assert probabilities == pytest.approx(expected, abs=1e-4)
    assert np.ptp(probabilities, axis=0).max() > 0
    assert np.array_equal(probabilities, model.predict(get_validation_images(trainer), "probabilities"))
    # The published count is for 43 classes; each of the 40 that this dataset lacks has 513 parameters.
    assert trainer.network.count_params() + 40 * 513 == 571_147


class BestInSecondEpochTask(BrightnessTask):
    """Records the true validation loss of each epoch, and reports one that is lowest in the second."""

    def __init__(self, **flag_values):
        super().__init__(**flag_values)
        self.true_losses = []

    def compute_validation_metrics(self, predictions):
        self.true_losses.append(self.compute_mse(predictions))
        return {"validation_loss": (len(self.true_losses) - 2) ** 2}


def run_task(task):
    return run_training(task.recipe, task, make_distribution(), time.monotonic())


@pytest.mark.parametrize(("export_from", "expected_epoch"), [("best", 1), ("latest", 3)])
def test_export_from_selects_the_checkpoint(tmp_path, export_from, expected_epoch):
    task = BestInSecondEpochTask(epochs=4, export_from=export_from, run_dir=str(tmp_path), export_dir=str(tmp_path))
    outcome = run_task(task)
    card = read_card(tmp_path / "brightness/1")
    errors = np.abs(np.array(task.true_losses) - card.metrics["mse"])
    assert errors.argmin() == expected_epoch
    assert errors.min() < 1e-6
    assert len(card.history) == 4
    assert outcome.report.is_file()


def test_model_is_published_when_the_report_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(EvaluationSummary, "build_page", lambda *args, **kwargs: 1 / 0)
    outcome = run_task(BrightnessTask(run_dir=str(tmp_path), export_dir=str(tmp_path)))
    assert outcome.version == tmp_path / "brightness/1"
    assert not repository.find_export_corruption(outcome.version)
    assert "No report was written" in capsys.readouterr().err


@pytest.mark.parametrize(("learning_rate", "reason"), [(0, "no better than the trivial"), (1e30, "diverged")])
def test_failed_model_is_kept_but_not_published(laps, tmp_path, learning_rate, reason):
    flags = (f"--data={laps}", f"--run_dir={tmp_path / 'runs'}", f"--export_dir={tmp_path / 'exports'}")
    recipe = make_recipe("steering", *flags, "--nopretrained", "--epochs=1", "--samples_per_epoch=256")
    with pytest.raises(UserError, match=reason) as error:
        jobs.train(replace_flags(recipe, learning_rate=learning_rate))
    assert "\n" not in str(error.value)
    assert repository.list_versions(tmp_path / "exports/steering") == {}
    assert list(tmp_path.glob("runs/*/checkpoints/latest.npz"))
