"""Fine-tuning the shipped sign model with added or replaced classes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from model.networks import NetworkConfig, build_builtin_network
from model.saved_model import make_inference_function
from pipeline.data.gtsrb import CLASS_NAMES
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.tasks.registry import TASKS, parse_recipe
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.signs.fine_tuning import align_class_ids
from pipeline.tasks.signs.task import SignTask
from pipeline.training.model_factory import restore_model
from roadcraft.errors import UserError
from tests.support import EXPORTS, NO_ENTRY, draw_no_entry_sign, encode_image, write_signs

SHIPPED_EXPORT = EXPORTS / "signs/1"


def draw_hospital_sign(size):
    image = Image.new("RGB", (400, 400), (150, 150 + size, 120))
    draw = ImageDraw.Draw(image)
    draw.rectangle((50, 50, 350, 350), (30, 70, 170))
    draw.text((200, 200), "H", "white", anchor="mm", font_size=260, stroke_width=8)
    return image.resize((size, size), Image.Resampling.LANCZOS)


def write_class_directory(directory, draw_sign):
    directory.mkdir(parents=True)
    for size in range(40, 90, 10):
        draw_sign(size).save(directory / f"{size}.png")


@pytest.fixture
def two_class_directory(tmp_path):
    """A data set with a new class, and one of the shipped model's classes under another name."""
    write_class_directory(tmp_path / "Hospital", draw_hospital_sign)
    write_class_directory(tmp_path / "Wrong way", draw_no_entry_sign)
    return tmp_path


def initialize_from_shipped_model(data_directory, *flags):
    """Returns the task, and a function that gives the network's logits for an image before any training."""
    recipe = parse_recipe([f"--init_from={SHIPPED_EXPORT}", "--look_alikes=0", *flags])
    task = SignTask(read_signs([str(data_directory)], ["train"]), recipe)
    base_model = restore_model(SHIPPED_EXPORT)
    config = NetworkConfig("locating", (48, 48, 3), task.output_count, recipe.model.widths, recipe.model.pool_after)
    network = build_builtin_network(config)
    base_model.copy_body_to(network)
    task.initialize_head(base_model, network)
    run_inference = make_inference_function(network, base_model.preprocessing)
    return task, lambda image: run_inference(np.array(image)[None])["prediction"][0].numpy()


@pytest.mark.slow
def test_added_class_is_learned_and_base_weights_are_unchanged(tmp_path, sign_model):
    write_class_directory(tmp_path / "data/Hospital", draw_hospital_sign)
    flags = [f"--init_from={SHIPPED_EXPORT}", "--add_classes", f"--data={tmp_path / 'data'}", "--weight_decay=0.5"]
    flags += ["--samples_per_epoch=192", "--force_publish", f"--run_dir={tmp_path}", f"--export_dir={tmp_path}"]

    TASKS["signs"].train(parse_recipe(flags))

    model = ExportedModel(tmp_path / "signs/1")
    assert model.card.class_names == (*CLASS_NAMES, "Hospital")
    assert model.card.confidence_threshold == sign_model.card.confidence_threshold
    assert model.card.temperature == sign_model.card.temperature
    images = [encode_image(draw_hospital_sign(35)), encode_image(draw_no_entry_sign())]
    assert list(model.predict(images, "class_id")) == [43, NO_ENTRY]
    new_weights = restore_model(model.path).network.get_weights()
    base_weights = restore_model(SHIPPED_EXPORT).network.get_weights()
    for new, base in zip(new_weights, base_weights, strict=True):
        assert np.array_equal(new[..., : base.shape[-1]], base)


@pytest.mark.slow
def test_replacement_classes_are_imprinted_and_dropped_classes_are_reported(two_class_directory):
    task, predict_logits = initialize_from_shipped_model(two_class_directory)
    assert predict_logits(draw_hospital_sign(48)) @ [1, -1] > 3
    assert predict_logits(draw_no_entry_sign(48)) @ [-1, 1] > 3
    assert "forgets 43" in task.dataset_summary.diagnostics[0].what


@pytest.mark.slow
def test_adding_known_sign_under_another_name_is_reported(two_class_directory):
    task, _ = initialize_from_shipped_model(two_class_directory, "--add_classes")
    assert task.dataset_summary.diagnostics[0].what.endswith("added signs: 'Wrong way' as 'No entry'.")


@pytest.mark.parametrize(
    ("base_names", "add_classes", "expected"),
    [
        (["Yield", "Stop"], False, ("Yield", "Stop", "a")),
        (["Stop", "Other"], False, ("a", "stop", "yield")),
        (["Stop", "Other"], True, ("Stop", "Other", "a", "yield")),
    ],
)
def test_base_ids_are_kept_if_requested_or_if_data_has_every_class(tmp_path, base_names, add_classes, expected):
    dataset = read_signs([str(write_signs(tmp_path, ["a", "stop", "yield"], 2))], ["train"])
    aligned = align_class_ids(dataset, base_names, add_classes)
    original_names = [dataset.class_names[label] for label in dataset.labels]
    assert aligned.class_names == expected
    assert [expected[label].lower() for label in aligned.labels] == original_names


def test_add_classes_requires_new_class(tmp_path):
    dataset = read_signs([str(write_signs(tmp_path, ["Stop", "Yield"], 2))], ["train"])
    with pytest.raises(UserError, match="no new class"):
        align_class_ids(dataset, CLASS_NAMES, add_classes=True)


def test_add_classes_requires_base_model(tmp_path):
    write_signs(tmp_path, ["Stop", "Yield"], 2)
    with pytest.raises(UserError, match="needs a model"):
        TASKS["signs"].train(parse_recipe(["--task=signs", "--add_classes", f"--data={tmp_path}"]))
