"""The photometric augmentations that all tasks share."""

import numpy as np
import pytest
import tensorflow as tf

from pipeline.augment import RANDOM_VALUES_PER_EXAMPLE, Batch, augment_on_host, make_device_augmentation
from pipeline.recipe import PhotometricConfig
from roadcraft.flags import replace_flags

BATCH_SIZE = 64


def apply_host_augmentation(images, seed=(0, 0), **config_values):
    batch = Batch(tf.constant(images, tf.uint8), {})
    return augment_on_host(batch, PhotometricConfig(**config_values), tf.constant(seed)).images.numpy()


@pytest.mark.parametrize(
    "flag_name", ["brightness", "gamma", "saturation", "hue", "colour_cast", "greyscale", "invert", "shadows", "erase"]
)
def test_photometric_augmentation_changes_images_and_keeps_labels(flag_name):
    images = tf.tile(tf.constant([[[[200.0, 90.0, 40.0]]]]), [BATCH_SIZE, 24, 80, 1])
    config = replace_flags(PhotometricConfig(), **{flag_name: 90.0 if flag_name == "hue" else 0.5})
    augment = make_device_augmentation(lambda batch, sampler: batch, config)
    random_values = tf.random.stateless_uniform([BATCH_SIZE, RANDOM_VALUES_PER_EXAMPLE], [0, 0])
    augmented = augment(Batch(images, {"label": tf.fill([BATCH_SIZE], 0.3)}), random_values)
    assert 30 < np.abs(augmented.images - images).max() <= 255
    assert augmented.labels["label"].numpy() == pytest.approx(0.3)


def test_clahe_raises_the_contrast_of_its_fraction_of_the_batch():
    images = np.random.default_rng(0).integers(100, 120, (4, 32, 32, 3), np.uint8)
    augmented = apply_host_augmentation(images, clahe=0.5)
    assert augmented[:2].std() > 1.5 * images.std()
    assert np.array_equal(augmented[2:], images[2:])


def test_degradation_differs_by_image_and_seed_and_keeps_the_channel_order():
    image = np.zeros((48, 48, 3), np.uint8)
    image[12:36, 12:36, 0] = 200
    images = np.stack([image] * 4)
    augmented = apply_host_augmentation(images, degrade=0.5)
    with_other_seed = apply_host_augmentation(images, seed=(0, 1), degrade=0.5)
    assert np.array_equal(augmented[:2], images[:2])
    assert len({pixels.tobytes() for pixels in (image, *augmented[2:], *with_other_seed[2:])}) == 5
    assert list(augmented[2:, 24, 24].argmax(axis=1)) == [0, 0]
    assert np.array_equal(augmented, apply_host_augmentation(images, degrade=0.5))
