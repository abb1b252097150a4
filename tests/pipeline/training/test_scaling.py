"""The statistics of the network's inputs under each --scaling, as the trainer configures it."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st

from model.preprocessing import LUMA_WEIGHTS, STD_EPSILON
from tests.pipeline.training.support import IMAGE_SIZE, BrightnessTask, make_trainer

pytestmark = pytest.mark.slow
# Each example builds a trainer.
few_examples = settings(max_examples=6)
scalings = st.sampled_from(["none", "per_image", "dataset", "unit"])


def make_pixels(seed, value_ranges):
    """Returns one image of uniform noise for each (lowest value, range) pair."""
    rng = np.random.default_rng(seed)
    return np.stack([rng.integers(low, low + span, (*IMAGE_SIZE, 3), np.uint8) for low, span in value_ranges])


value_ranges = st.lists(st.tuples(st.integers(0, 128), st.integers(16, 128)), min_size=2, max_size=6)
image_batches = st.builds(make_pixels, st.integers(0, 1000), value_ranges)
EXAMPLE_PIXELS = make_pixels(0, [(0, 128), (100, 64)])


def normalize_through_trainer(pixels, stage_scaling, top_level_scaling, color_space="rgb"):
    task = BrightnessTask(pixels, scaling=top_level_scaling, colour=color_space, stage=(f"--scaling={stage_scaling}",))
    return make_trainer(task).get_preprocessing(0).normalize(tf.constant(pixels)).numpy()


def compute_expected_std(pixels, color_space, axis=None):
    """Returns the standard deviation after standardization, which `STD_EPSILON` keeps slightly below 1."""
    values = pixels / 255
    if color_space == "grey":
        values = (values @ LUMA_WEIGHTS)[..., None]
    std = values.std(axis=axis)
    return std / (std + STD_EPSILON)


@few_examples
@given(image_batches, scalings, st.sampled_from(["rgb", "grey"]))
@example(EXAMPLE_PIXELS, "none", "rgb")
@example(EXAMPLE_PIXELS, "per_image", "grey")
@example(EXAMPLE_PIXELS, "dataset", "rgb")
def test_dataset_scaling_standardizes_the_training_set(pixels, top_level_scaling, color_space):
    inputs = normalize_through_trainer(pixels, "dataset", top_level_scaling, color_space)
    assert inputs.mean() == pytest.approx(0, abs=1e-4)
    assert inputs.std() == pytest.approx(compute_expected_std(pixels, color_space), abs=1e-3)


@few_examples
@given(image_batches, scalings, st.sampled_from(["rgb", "grey"]))
def test_per_image_scaling_standardizes_each_image(pixels, top_level_scaling, color_space):
    inputs = normalize_through_trainer(pixels, "per_image", top_level_scaling, color_space)
    image_axes = (1, 2, 3)
    assert inputs.mean(axis=image_axes) == pytest.approx(0, abs=1e-4)
    assert inputs.std(axis=image_axes) == pytest.approx(compute_expected_std(pixels, color_space, image_axes), abs=1e-3)


@few_examples
@given(image_batches, scalings)
def test_unit_scaling_divides_by_255(pixels, top_level_scaling):
    assert normalize_through_trainer(pixels, "unit", top_level_scaling) == pytest.approx(pixels / 255, abs=1e-6)


@few_examples
@given(image_batches, scalings)
def test_no_scaling_keeps_pixel_values(pixels, top_level_scaling):
    assert normalize_through_trainer(pixels, "none", top_level_scaling) == pytest.approx(np.float32(pixels), abs=1e-4)
