"""The scene task's tiles, targets and training."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from model.detector import decode_boxes
from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, RandomSampler
from pipeline.data.diagnostics import InvalidImages
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.recipe import GeometricConfig
from pipeline.synthetic import drawing
from pipeline.tasks.scenes import pasting
from pipeline.tasks.scenes.augment import warp_tiles
from pipeline.tasks.scenes.data.annotations import Scene
from pipeline.tasks.scenes.data.dataset import DetectionDataset, read_scenes
from pipeline.tasks.scenes.definition import SCENES
from pipeline.tasks.scenes.evaluation import evaluate_scenes
from pipeline.tasks.scenes.tiles import UNCLASSIFIED_LABEL, crop_tiles
from pipeline.training.model_factory import restore_model
from roadcraft.boxes import Detections, compute_centers, compute_intersection_areas
from roadcraft.errors import UserError
from tests.scenes import CLASS_NAMES, write_scenes, write_yolo_config, write_yolo_labels
from tests.support import EXPORTS, MARKUP, make_recipe


def compute_bounding_box(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def test_tile_box_encloses_its_sign(tmp_path):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[10:40, 250:290] = 255
    path = tmp_path / "scene.png"
    Image.fromarray(pixels).save(path)
    labels = Detections.from_rows([(250, 10, 290, 40, 2)])
    scene = Scene(path.name, str(path), (300, 200), labels, digest=0, descriptor=np.zeros(1, np.float32))
    tiles = crop_tiles(scene, (64, 96), tiles_per_sign=12, background_tile_count=4)
    labeled_tiles = [tile for tile in tiles if tile.labels.class_ids[0] == 2]
    assert len(labeled_tiles) >= 12
    for tile in labeled_tiles:
        expected_box = compute_bounding_box(tf.io.decode_jpeg(tile.jpeg).numpy()[..., 1] > 128)
        box = np.clip(tile.labels.boxes[0], 0, 1) * (96, 64, 96, 64)
        assert np.abs(box - expected_box).max() <= 1.5


def test_pasted_sign_fills_its_box_and_covers_no_label(monkeypatch):
    monkeypatch.setattr(pasting, "_DISTRACTOR_PROBABILITY", 0)
    monkeypatch.setattr(drawing, "_POLE_PROBABILITY", 0)
    occupied_box = np.array([[0, 0, 30, 30]])
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(60):
        pixels, boxes = pasting.paste_signs(np.full((96, 128, 3), (255, 0, 255), np.uint8), occupied_box, rng)
        assert not compute_intersection_areas(np, boxes, occupied_box).any()
        if len(boxes) == 1:
            pasted_box = compute_bounding_box(np.abs(pixels - np.array([255, 0, 255])).max(axis=2) > 90)
            errors.append(np.abs(pasted_box - np.clip(boxes[0], 0, (128, 96, 128, 96))).max())
    assert len(errors) >= 10
    assert np.median(errors) <= 1.5


def make_dataset(class_ids, sign_side, location_ids=slice(None)):
    """Returns a data set of scenes with one sign each. Only those with the same location id look alike."""
    descriptors = np.eye(len(class_ids), dtype=np.float32)[location_ids]
    scenes = [
        Scene(f"{index}.jpg", "", (99, 99), Detections.from_rows([(0, 0, sign_side, sign_side, class_id)]), index, row)
        for index, (class_id, row) in enumerate(zip(class_ids, descriptors, strict=True))
    ]
    return DetectionDataset(("a", "b"), scenes, np.zeros(len(scenes), bool), "train", InvalidImages(), [], {})


def test_few_scenes_outside_a_dominant_location_are_not_the_whole_validation_set():
    dataset = make_dataset([0] * 400, 20, location_ids=[0] * 390 + [1] * 10)
    assert dataset.compute_validation_mask(0.15).sum() == 60


def test_calibration_set_needs_enough_signs_and_never_takes_a_rare_class():
    assert not make_dataset([0] * 100, 20).compute_calibration_mask().any()
    mask = make_dataset([0] * 400, 20).compute_calibration_mask()
    assert mask.sum() == 40
    is_rare = mask & (np.cumsum(mask) <= 10)
    assert make_dataset(is_rare.astype(int), 20).compute_calibration_mask().tolist() == (mask & ~is_rare).tolist()


@pytest.mark.parametrize(("sign_side", "expected_upscale"), [(16, 1), (14, 1.6), (5, 2)])
def test_only_data_with_small_signs_is_upscaled(sign_side, expected_upscale):
    assert make_dataset([0] * 3, sign_side).upscale == expected_upscale


def test_cell_targets_follow_the_warp():
    images = np.zeros((16, 64, 96, 3), np.float32)
    images[:, 14:38, 22:46] = 255
    labels = {"x": 34 / 48 - 1, "y": 26 / 32 - 1, "width": 24 / 96, "height": 24 / 64, "class_id": 1.0}
    batch = Batch(tf.constant(images), {name: tf.fill([16, 1], value) for name, value in labels.items()})
    config = GeometricConfig(flip=True, rotation=20, shift_x=0.05, shift_y=0.05, zoom=0.2, stretch=0.1, shear=0.2)
    sampler = RandomSampler(tf.random.stateless_uniform([16, RANDOM_VALUES_PER_EXAMPLE], [0, 1]))
    warped = warp_tiles(batch, sampler, config)
    for index, image in enumerate(warped.images.numpy()):
        targets = {name: values[index].numpy() for name, values in warped.labels.items()}
        rows, columns = np.nonzero(targets["positive_weight"])
        boxes = decode_boxes(targets["box_deltas"][rows, columns], np.float32([columns, rows]).T).numpy()
        expected_center = compute_centers(compute_bounding_box(image[..., 0] > 128))
        is_flipped = expected_center[0] >= 48
        assert np.abs(compute_centers(boxes) - expected_center).max() <= 1
        assert targets["positive_weight"].sum() == pytest.approx(1)
        assert set(targets["class_id"][rows, columns]) == {UNCLASSIFIED_LABEL if is_flipped else 1}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A YOLO data set with custom classes, and a test split."""
    directory = tmp_path_factory.mktemp("custom_scenes")
    for split, first_index, count in (("train", 0, 40), ("test", 40, 20)):
        labels = write_scenes(directory / "images" / split, count, first_index)
        write_yolo_labels(directory / "labels" / split, labels)
    write_yolo_config(directory)
    return directory


@pytest.fixture(scope="module")
def outcome(data_directory, tmp_path_factory):
    """The result of a short training run on `data_directory`."""
    directory = tmp_path_factory.mktemp("scene_run")
    paths = [f"--data={data_directory}", f"--export_dir={directory / 'exports'}", f"--run_dir={directory / 'runs'}"]
    flags = "--tiles=1200 --input_size=64,64 --epochs=1 --samples_per_epoch=6400 --batch_size=32 --widths=8,16,24"
    return SCENES.train(make_recipe("scenes", *paths, *flags.split(), "--precision=float32"))


@pytest.fixture(scope="module")
def trained_model(outcome):
    return ExportedModel(outcome.version)


@pytest.mark.slow
def test_trained_model_detects_and_classifies_custom_classes(data_directory, outcome, trained_model):
    [summary] = SCENES.evaluate([outcome.version], [str(data_directory)], SCENES.evaluate_config)
    assert summary.metrics["split"] == "test"
    assert summary.metrics["signs"] == 40
    assert summary.metrics["recall"] >= 0.85
    assert summary.metrics["precision"] >= 0.85

    outputs = trained_model.loaded_model.predict([(data_directory / "images/test/scene42.jpg").read_bytes()])
    assert set(outputs["label"][0, :2]) == {name.encode() for name in CLASS_NAMES[:2]}
    assert restore_model(outcome.version).output_count == 5 + len(CLASS_NAMES)
    assert not trained_model.card.candidates.blurs_large_crops

    report = (outcome.run_folder / "report.html").read_text("utf-8")
    assert "Missed signs" in report
    assert MARKUP not in report


@pytest.mark.slow
def test_permuted_class_names_get_a_bad_status(data_directory, trained_model):
    dataset = read_scenes([str(data_directory)], ["test"])
    result = evaluate_scenes(trained_model, replace(dataset, class_names=(*CLASS_NAMES[1:], CLASS_NAMES[0])))
    assert result.status == Status.BAD
    assert result.counts.recall < 0.1


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--input_size=90,96", "multiple of 16"),
        ("--network=compact", "--network=detector"),
        (f"--sign_model={EXPORTS / 'steering'}", "takes a sign model"),
    ],
)
def test_invalid_recipe_is_rejected_before_training(flag, expected_message):
    with pytest.raises(UserError, match=expected_message):
        SCENES.read_training_data(make_recipe("scenes", flag))
