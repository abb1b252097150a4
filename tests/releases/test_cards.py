"""Cards of formats 1 and 2 migrate to the values that their exports really use."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import tensorflow as tf

from model.saved_model import make_inference_function
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from serving.card import CARD_FORMAT, Architecture, SceneCard, read_card, write_card
from tests.support import draw_no_entry_sign, encode_image

RELEASES = Path(__file__).parent
EXPORTS = sorted(RELEASES.glob("*/exports/*/1"))
SIGN_EXPORTS = sorted(RELEASES.glob("*/exports/signs/1"))
DATASET_SCALING = RELEASES / "0.2.0/dataset_scaling"


def format_id(export):
    return export.relative_to(RELEASES).as_posix()


def predict_with_restored_model(export, images):
    restored = restore_model(export)
    pixels = restored.preprocessing.decode_request(tf.constant(images))
    return make_inference_function(restored.network, restored.preprocessing)(pixels)["prediction"]


@pytest.mark.parametrize("export", EXPORTS, ids=format_id)
def test_migration_keeps_every_stored_value(export, tmp_path):
    stored = json.loads((export / "card.json").read_text())
    copy = shutil.copytree(export, tmp_path / "1")
    write_card(copy, read_card(copy))
    migrated = json.loads((copy / "card.json").read_text())
    expected = {key: value for key, value in stored.items() if value is not None} | {"format": CARD_FORMAT}
    assert {key: migrated[key] for key in expected} == expected


@pytest.mark.parametrize("export", EXPORTS, ids=format_id)
def test_current_format_needs_neither_the_flags_nor_the_graph(export, tmp_path):
    card = msgspec.structs.replace(read_card(export), flags=(), checksums={})
    write_card(tmp_path, card)
    assert read_card(tmp_path) == card


@pytest.mark.parametrize("export", SIGN_EXPORTS, ids=format_id)
def test_migrated_sign_card_matches_the_running_export(export):
    images = [encode_image(draw_no_entry_sign())]
    card = read_card(export)
    outputs = ExportedModel(export).loaded_model.predict(images, "ranking")
    probabilities = tf.nn.softmax(predict_with_restored_model(export, images) / card.temperature)
    assert card.class_names == tuple(name.decode() for name in outputs["class_names"])
    assert card.confidence_threshold == outputs["sure_above"][0]
    assert probabilities.numpy() == pytest.approx(outputs["probabilities"], abs=1e-5)


def test_export_with_dataset_scaling_answers_as_before():
    expected = json.loads((RELEASES / "0.2.0/dataset_scaling_answers.json").read_text())
    images = [path.read_bytes() for path in sorted(RELEASES.glob("0.1.0/drive/IMG/*"))[::4]]
    preprocessing = read_card(DATASET_SCALING).preprocessing
    steering = predict_with_restored_model(DATASET_SCALING, images)[:, 0].numpy()
    assert preprocessing.scaling == "dataset"
    assert preprocessing.dataset_mean == pytest.approx(expected["dataset_mean"])
    assert preprocessing.dataset_std == pytest.approx(expected["dataset_std"])
    assert steering == pytest.approx(expected["steering"], abs=1e-6)


def test_migration_takes_the_scaling_of_the_best_epoch(tmp_path):
    card = json.loads((DATASET_SCALING / "card.json").read_text())
    card["flags"].append("--export_from=best")
    card["history"][0]["validation_loss"] = 0
    (tmp_path / "card.json").write_text(json.dumps(card))
    assert read_card(tmp_path).preprocessing.scaling == "per_image"


def test_scene_card_migrates():
    card = read_card(RELEASES / "0.2.0/exports/scenes/1")
    assert isinstance(card, SceneCard)
    assert card.architecture == Architecture("detector", (8, 8, 16), (), 32, 0.0)
    assert card.output_count == 5 + len(card.class_names)


def test_corrupt_graph_is_named_as_the_cause_of_a_failed_migration(tmp_path):
    copy = shutil.copytree(SIGN_EXPORTS[0], tmp_path / "1")
    (copy / "saved_model.pb").write_bytes(b"\xff" * 100)
    with pytest.raises(UserError, match=r"saved_model\.pb"):
        read_card(copy)
