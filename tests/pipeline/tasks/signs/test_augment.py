"""Sign augmentation and its effect on the labels, tested on images for which the result is known."""

import numpy as np
import pytest
import tensorflow as tf

from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, RandomSampler
from pipeline.synthetic.signs import OOD_LABEL, VIEWS_PER_DESIGN, SyntheticSigns
from pipeline.tasks.signs.augment import NO_CLASS, NO_PAIR, insert_synthetic_signs, warp_signs
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.signs.task import SignTask
from tests.support import make_blank_recipe, write_signs

BATCH_SIZE = 64
RED_CHANNEL = 0
GREEN_CHANNEL = 1


def make_sampler(batch_size):
    return RandomSampler(tf.random.stateless_uniform([batch_size, RANDOM_VALUES_PER_EXAMPLE], [1, 2]))


def warp_test_pattern(class_id, mirrored_class_id=NO_CLASS, **flags):
    """Warps images with a central 8x8 red square and a green bar to its right, and returns images and targets."""
    images = np.zeros((BATCH_SIZE, 48, 48, 3), np.uint8)
    images[:, 20:28, 20:28, RED_CHANNEL] = 255
    images[:, 20:28, 32:36, GREEN_CHANNEL] = 255
    labels = {
        "class_id": tf.fill([BATCH_SIZE], float(class_id)),
        "mirrored_class_id": tf.fill([BATCH_SIZE], float(mirrored_class_id)),
    }
    batch = Batch(tf.constant(images), labels)
    backgrounds = tf.zeros((4, 48, 48, 3), tf.uint8)
    recipe = make_blank_recipe("signs", **flags)
    warped, targets = warp_signs(
        batch, make_sampler(BATCH_SIZE), recipe.geometric, recipe.task_config.augmentation, backgrounds
    )
    return warped.numpy(), {name: values.numpy() for name, values in targets.items()}


def compute_centroid_x(images, channel):
    """Returns the horizontal centroid of `channel` in each image, from -1 to 1."""
    column_sums = images[..., channel].sum(axis=1)
    return (column_sums * (np.arange(48) + 0.5)).sum(axis=1) / column_sums.sum(axis=1) / 24 - 1


def test_mirrored_sign_gets_the_mirrored_class():
    images, targets = warp_test_pattern(38, mirrored_class_id=39, flip=True)
    assert set(targets["class_id"]) == {38, 39}
    np.testing.assert_array_equal(compute_centroid_x(images, GREEN_CHANNEL) < 0, targets["class_id"] == 39)


def test_sign_without_mirrored_class_is_never_mirrored():
    images, _ = warp_test_pattern(14, flip=True)
    assert (compute_centroid_x(images, GREEN_CHANNEL) > 0).all()


def test_window_target_matches_position_and_area_of_sign():
    images, targets = warp_test_pattern(14, reframe=1)
    area_ratios = images[..., RED_CHANNEL].sum(axis=(1, 2)) / 255 / 64
    assert targets["window"][:, 0] == pytest.approx(compute_centroid_x(images, RED_CHANNEL), abs=0.03)
    assert np.exp(targets["window"][:, 2:].sum(axis=1)) == pytest.approx(area_ratios, rel=0.3)


def test_background_image_has_no_class_and_no_sign():
    images, targets = warp_test_pattern(14, sign_free=0.5)
    assert set(targets["class_id"]) == {14, NO_CLASS}
    np.testing.assert_array_equal(images.max(axis=(1, 2, 3)) == 0, targets["class_id"] == NO_CLASS)


def test_synthetic_signs_fill_middle_of_batch_in_pairs_of_different_views():
    numbered_images = np.arange(1, 4 * VIEWS_PER_DESIGN + 1, dtype=np.uint8).reshape(4, VIEWS_PER_DESIGN, 1, 1, 1)
    synthetic = SyntheticSigns(numbered_images, np.float32([7, OOD_LABEL, OOD_LABEL, OOD_LABEL]))
    input_labels = dict.fromkeys(("class_id", "mirrored_class_id", "upright_only", "may_be_amber"), tf.ones(12))
    batch = Batch(tf.zeros([12, 1, 1, 1], tf.uint8), input_labels)

    images, labels = insert_synthetic_signs(batch, make_sampler(12), 2 / 3, synthetic)

    image_indices = images.numpy().ravel().astype(int) - 1
    design_indices = image_indices[2:10] // VIEWS_PER_DESIGN
    expected_pairs = np.where(design_indices == 0, NO_PAIR, np.arange(8) // 2)
    assert list(image_indices[[0, 1, 10, 11]]) == [-1] * 4
    assert len(set(image_indices[2:10])) == 8
    assert list(design_indices[::2]) == list(design_indices[1::2])
    assert list(labels["class_id"]) == [1, 1, *synthetic.class_ids[design_indices], 1, 1]
    assert list(labels["mirrored_class_id"]) == [1, 1, *[NO_CLASS] * 8, 1, 1]
    assert list(labels["pair"]) == [NO_PAIR, NO_PAIR, *expected_pairs, NO_PAIR, NO_PAIR]


@pytest.mark.slow
def test_only_red_rimmed_classes_are_tinted_amber(tmp_path):
    dataset = read_signs([str(write_signs(tmp_path, ["Yield", "Keep right", "mine"], 2))], ["train"])
    recipe = make_blank_recipe("signs", amber=1.0)
    class_ids = np.arange(6, dtype=np.float32) % 3
    labels = {"class_id": tf.constant(class_ids), "mirrored_class_id": tf.fill([6], float(NO_CLASS))}
    batch = Batch(tf.fill((6, 16, 16, 3), np.uint8(200)), labels)

    warped, targets = SignTask(dataset, recipe).warp_batch(batch, make_sampler(6), recipe)

    red, _, blue = warped.numpy()[:, 8, 8].T
    assert list(blue < 0.55 * red) == list(class_ids == dataset.class_names.index("Yield"))
    assert warped.numpy()[:, 0, 0] == pytest.approx(200)
    assert list(targets["class_id"]) == list(class_ids)


@pytest.mark.slow
def test_only_upright_only_classes_get_quarter_turns(tmp_path):
    dataset = read_signs([str(write_signs(tmp_path, ["Keep right", "Stop", "mine"], 2))], ["train"])
    recipe = make_blank_recipe("signs", turned=0.9)
    images = np.zeros((60, 8, 8, 3), np.uint8)
    images[:, :2, 3:5] = 255
    class_ids = np.arange(60, dtype=np.float32) % 3
    labels = {"class_id": tf.constant(class_ids), "mirrored_class_id": tf.fill([60], float(NO_CLASS))}

    warped, targets = SignTask(dataset, recipe).warp_batch(Batch(tf.constant(images), labels), make_sampler(60), recipe)

    is_rotated = warped.numpy()[:, 0, 3, 0] < 128
    assert set(class_ids[is_rotated]) == {1}
    assert list(targets["class_id"]) == list(np.where(is_rotated, OOD_LABEL, class_ids))
