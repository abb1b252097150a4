"""The image cache and the training dataset."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from model.preprocessing import Crop, Preprocessing
from pipeline.training.input_pipeline import ImageCache, compute_steps_per_epoch, make_train_dataset, open_image_cache
from roadcraft.flags import replace_flags
from tests.pipeline.training.support import build_task
from tests.support import make_recipe

pytestmark = pytest.mark.slow
RECIPE = make_recipe(batch_size=16, least_samples_per_epoch=0, measure_rig=False)
PREPROCESSING = Preprocessing((24, 80), Crop((160, 320), (64, 136)))


@pytest.fixture(scope="module")
def examples(laps):
    return build_task(replace_flags(RECIPE, data=(str(laps),))).examples


@pytest.fixture(scope="module")
def full_cache(examples):
    image_cache = open_image_cache(examples, PREPROCESSING, RECIPE)
    image_cache.fill_thread.join()
    return image_cache


def load_image(path):
    return PREPROCESSING.decode_and_resize(tf.io.read_file(path))


def serialize_first_batches(dataset, batch_count=3):
    """Returns the bytes of the images, steering labels and random values of each batch, as one flat list."""
    arrays = []
    for batch, random_values in dataset.take(batch_count).as_numpy_iterator():
        arrays += [batch.images, batch.labels["steering"], random_values]
    return [array.tobytes() for array in arrays]


def test_seed_determines_the_batches(full_cache, examples):
    def sample_batches(seed):
        return serialize_first_batches(make_train_dataset(full_cache, examples, replace_flags(RECIPE, seed=seed)))

    batches = sample_batches(0)
    assert batches == sample_batches(0)
    assert set(batches).isdisjoint(sample_batches(1))


def test_partial_cache_gives_the_same_batches_as_a_full_one(full_cache, examples):
    partial_cache = ImageCache(examples.images, load_image, max_bytes=10**6)
    assert 0 < partial_cache.capacity < partial_cache.image_count
    assert full_cache.capacity == partial_cache.image_count
    expected = serialize_first_batches(make_train_dataset(full_cache, examples, RECIPE))
    assert serialize_first_batches(make_train_dataset(partial_cache, examples, RECIPE)) == expected


def test_missing_file_stops_the_cache_and_raises_only_when_gathered(full_cache, examples):
    sources = np.array([*examples.images, "missing.jpg"], object)
    image_cache = ImageCache(sources, load_image, max_bytes=10**9)
    image_cache.fill_thread.join()
    valid_indices = tf.constant([0, len(sources) - 2], tf.int64)
    assert np.array_equal(image_cache.gather_images(valid_indices), full_cache.gather_images(valid_indices))
    with pytest.raises(tf.errors.NotFoundError, match=r"missing\.jpg"):
        image_cache.gather_images(valid_indices + 1)


def test_encoded_images_and_batches_in_flight_count_against_the_memory_budget(examples):
    def get_capacity(images, **flag_values):
        in_memory_examples = dataclasses.replace(examples, images=images, is_on_disk=False)
        return open_image_cache(in_memory_examples, PREPROCESSING, replace_flags(RECIPE, **flag_values)).capacity

    encoded_images = np.array([Path(path).read_bytes() for path in examples.images], object)
    padded_images = encoded_images + b"x" * (30 * 10**6 // len(encoded_images))
    assert get_capacity(encoded_images, memory_gb=2) == len(encoded_images)
    assert get_capacity(encoded_images, memory_gb=1.73, batch_size=8192) == 1
    assert get_capacity(padded_images, memory_gb=1.73) == 1


def test_epoch_samples_each_image_by_its_weight_and_no_validation_image(full_cache, examples):
    indexed_examples = dataclasses.replace(examples, labels={"index": np.arange(len(examples.images))})
    epoch = make_train_dataset(full_cache, indexed_examples, RECIPE).take(compute_steps_per_epoch(examples, RECIPE))
    indices = np.concatenate([batch.labels["index"] for batch, _ in epoch]).astype(int)
    counts = np.bincount(indices, minlength=len(examples.images))
    expected_counts = examples.weights / examples.weights.sum() * len(indices)
    assert np.abs(counts - expected_counts).max() < 1
    assert not counts[examples.validation_indices].any()


def test_workers_get_different_batches_and_random_values(full_cache, examples):
    def sample_batches(worker_index):
        context = tf.distribute.InputContext(2, worker_index, 2)
        return serialize_first_batches(make_train_dataset(full_cache, examples, RECIPE, context=context))

    assert set(sample_batches(0)).isdisjoint(sample_batches(1))


def test_second_half_of_a_paired_batch_has_partners_with_the_same_random_values(full_cache, examples):
    indices = np.arange(len(examples.images))
    partner_indices = (indices[:, None] + (1, 2)) % len(indices)
    paired_examples = dataclasses.replace(examples, labels={"index": indices}, partner_indices=partner_indices)
    [(batch, random_values)] = make_train_dataset(
        full_cache, paired_examples, replace_flags(RECIPE, batch_size=41)
    ).take(1)
    first_indices, second_indices = np.split(batch.labels["index"].numpy()[:40], 2)
    assert set((second_indices - first_indices) % len(indices)) == {1, 2}
    np.testing.assert_array_equal(random_values[:20], random_values[20:40])
