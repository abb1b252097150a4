"""Training that starts from the included pretrained weights."""

import numpy as np
import pytest

from pipeline.tasks.registry import parse_recipe
from pipeline.tasks.steering.config import CalibrationConfig
from pipeline.tasks.steering.dataset import load_dataset
from pipeline.tasks.steering.task import SteeringTask
from serving.card import read_card
from tests.pipeline.training.support import make_trainer
from tests.support import EXPORTS, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build_task(laps):
    dataset = load_dataset([str(laps)], CalibrationConfig()).select_usable()
    return lambda *flags: SteeringTask(dataset, parse_recipe([f"--data={laps}", *flags]))


def test_default_recipe_steers_before_its_first_step_and_has_half_the_samples(build_task):
    pretrained, untrained = (make_trainer(build_task(*flags)) for flags in ((), ("--nopretrained",)))
    steering = pretrained.task.examples.labels["steering"][pretrained.task.examples.validation_indices]
    assert np.corrcoef(pretrained.predict_validation_set(0)[:, 0], steering)[0, 1] > 0.8
    assert not untrained.predict_validation_set(0).any()
    assert (pretrained.steps_per_epoch, untrained.steps_per_epoch) == (64, 128)


@pytest.mark.parametrize(
    "flag",
    [
        "--widths=16,32,48,32",
        "--input_size=32,80",
        "--colour=yuv",
        "--scaling=unit",
        "--network=nvidia",
        f"--init_from={EXPORTS / 'steering'}",
        f"--flagfile={ROOT / 'car.flags'}",
    ],
)
def test_another_network_or_start_gets_neither_the_weights_nor_shorter_epochs(build_task, flag):
    task = build_task(flag)
    assert task.pretrained_export is None
    assert task.recipe.sampling.samples_per_epoch == 0


def test_explicit_epoch_size_and_dropout_are_kept(build_task):
    task = build_task("--samples_per_epoch=640", "--dropout=0.3")
    assert task.pretrained_export
    assert task.recipe.sampling.samples_per_epoch == 640


def test_weights_are_of_their_recipe_and_of_no_frame_that_a_user_records(build_task):
    task = build_task()
    card = read_card(task.pretrained_export)
    recipe = parse_recipe([f"--flagfile={ROOT / 'recipes/steer-pretraining.flags'}"])
    assert list(card.flags) == recipe.serialize_flags()
    assert task.training_hashes
    assert set(card.training_hashes.split()).isdisjoint(task.training_hashes.split())
