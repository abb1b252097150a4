"""--init_from: restoring an export's network, and the recipe that fine-tunes it."""

import numpy as np
import pytest
import tensorflow as tf

from model.saved_model import make_inference_function
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import restore_model_config
from pipeline.tasks.registry import TASKS, parse_recipe
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from serving.card import read_card
from tests.pipeline.training.support import build_task, make_trainer
from tests.support import EXPORTS, ROOT, draw_no_entry_sign, encode_image, render_frame

RELEASED_EXPORTS = ROOT / "tests/releases/0.1.0/exports"
INIT_FROM_SHIPPED = f"--init_from={EXPORTS / 'steering'}"


def predict_with_restored_model(export, images):
    restored = restore_model(export)
    pixels = restored.preprocessing.decode_request(tf.constant(images))
    return make_inference_function(restored.network, restored.preprocessing)(pixels)["prediction"].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("export", [EXPORTS / "steering/1", RELEASED_EXPORTS / "steering/1"], ids=["shipped", "0.1.0"])
def test_restored_steering_network_matches_its_export(export):
    frames = [render_frame(-1), render_frame(1)]
    expected = ExportedModel(export).predict(frames, "steering")
    assert predict_with_restored_model(export, frames)[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("export", "expected"), [(EXPORTS / "steering", 3), (RELEASED_EXPORTS / "steering", 0)])
def test_fine_tuning_keeps_the_paired_loss_of_its_base_model(export, expected):
    assert parse_recipe([f"--init_from={export}"]).task_config.loss.pair_weight == expected


@pytest.mark.slow
def test_restored_sign_network_has_the_top_three_classes_of_its_export(sign_model):
    images = [encode_image(draw_no_entry_sign())]
    ranking = np.argsort(-predict_with_restored_model(sign_model.path, images))[0]
    expected_ranking = np.argsort(-sign_model.predict(images, "probabilities"))[0]
    assert list(ranking[:3]) == list(expected_ranking[:3])


@pytest.mark.slow
def test_trainer_starts_with_the_predictions_of_the_base_model(laps):
    export = RELEASED_EXPORTS / "steering/1"
    task = build_task(
        parse_recipe([f"--init_from={export}", "--crop_rows=64,136", f"--data={laps}", "--nomeasure_rig"])
    )
    expected = ExportedModel(export).predict(task.examples.images[task.examples.validation_indices], "steering")
    assert make_trainer(task).predict_validation_set(0)[:, 0] == pytest.approx(expected, abs=1e-4)


def test_base_model_sets_the_task_the_version_and_the_network():
    recipe = parse_recipe([f"--init_from={RELEASED_EXPORTS / 'signs'}"])
    assert recipe.run.task == "signs"
    assert recipe.run.init_from == str(RELEASED_EXPORTS / "signs/1")
    assert recipe.model == restore_model_config(read_card(RELEASED_EXPORTS / "signs/1"))
    assert recipe.model.widths == (4, 4)


def test_fine_tuning_defaults_override_the_default_flagfile():
    fine_tuning_config = parse_recipe([INIT_FROM_SHIPPED]).optimization
    assert fine_tuning_config != TASKS["steering"].load_default_recipe().optimization
    assert parse_recipe([INIT_FROM_SHIPPED, "--flagfile", str(ROOT / "steer.flags")]).optimization == fine_tuning_config


def test_custom_flagfile_overrides_the_fine_tuning_defaults(tmp_path):
    flagfile = tmp_path / "custom.flags"
    flagfile.write_text("--epochs=77")
    assert parse_recipe([INIT_FROM_SHIPPED, f"--flagfile={flagfile}"]).optimization.epochs == 77


def test_override_equal_to_the_default_recipe_survives_in_the_saved_flagfile(tmp_path):
    default_epochs = TASKS["steering"].load_default_recipe().optimization.epochs
    recipe = parse_recipe([INIT_FROM_SHIPPED, f"--epochs={default_epochs}"])
    flagfile = tmp_path / "saved.flags"
    flagfile.write_text("\n".join(recipe.serialize_flags()))
    assert recipe.optimization.epochs == default_epochs
    assert parse_recipe([f"--flagfile={flagfile}"]).serialize_flags() == recipe.serialize_flags()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--widths=3,3", "--widths cannot change"),
        ("--task=signs", "is a steering model"),
        ("--init_from=x", "no export"),
    ],
)
def test_flag_that_contradicts_the_base_model_is_rejected(flag, message):
    with pytest.raises(UserError, match=message):
        parse_recipe([INIT_FROM_SHIPPED, flag])
