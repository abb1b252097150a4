"""Image transforms for any task: affine, photometric, and those that run on the host because they have no GPU kernel.

The input pipeline derives all random values from the seed and the step, so each transform is a pure function: it
compiles with XLA, is reproducible, and is unaffected by resuming a run.

A batch is augmented in the order host, geometric, photometric, both in training and in the report's preview.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cv2
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.preprocessing import LUMA_WEIGHTS, mix_channels
from model.sampling import make_grid
from pipeline.recipe import GeometricConfig, PhotometricConfig
from roadcraft.images import decode_bgr, encode_jpeg

RANDOM_VALUES_PER_EXAMPLE = 56

# Matrices that right-multiply an RGB row vector: the projection onto gray, and a hue rotation by 90 degrees.
_GRAY_PROJECTION = np.outer(LUMA_WEIGHTS, np.ones(3)).astype(np.float32)
_HUE_QUARTER_TURN = np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]], np.float32) / math.sqrt(3)

_CLAHE_CLIP_LIMIT = 2.0
_CLAHE_MAX_TILES_PER_SIDE = 8
# A smaller tile has too few pixels for a histogram.
_CLAHE_MIN_TILE_SIDE = 16
_MIN_DEGRADED_SIDE = 25
# The sampled side may exceed the image's by this many pixels, so that a few images keep their size.
_DEGRADED_SIDE_MARGIN = 4
_JPEG_QUALITY_RANGE = (11, 45)


class RandomSampler:
    """Converts precomputed uniform values to samples of common distributions.

    Each call consumes one value per example, and returns [batch, 1, 1] to broadcast over rows and columns.

    Args:
        random_values: Uniform values from 0 to 1, [batch, maximum number of calls].
    """

    def __init__(self, random_values: tf.Tensor) -> None:
        self._columns = iter(tf.unstack(random_values[:, :, None, None], axis=1))

    def take_remaining_values(self) -> tf.Tensor:
        """Returns the unconsumed values, for another `RandomSampler`."""
        return tf.concat(list(self._columns), axis=1)[:, :, 0]

    def uniform(self, low: float, high: float) -> tf.Tensor:
        """Samples uniformly from `low` to `high`."""
        return low + (high - low) * next(self._columns)

    def symmetric(self, limit: float) -> tf.Tensor:
        """Samples uniformly from -`limit` to `limit`."""
        return self.uniform(-limit, limit)

    def log_uniform(self, max_change: float) -> tf.Tensor:
        """Samples a factor log-uniformly from 1 / (1 + `max_change`) to 1 + `max_change`."""
        return tf.exp(self.symmetric(math.log1p(max_change)))

    def normal(self, std: float | tf.Tensor) -> tf.Tensor:
        """Samples a zero-mean normal distribution, truncated at about 2.9 x `std`."""
        return std * tf.math.ndtri(self.uniform(0.002, 0.998))

    def bernoulli(self, probability: float) -> tf.Tensor:
        """Samples booleans that are True with `probability`."""
        return next(self._columns) < probability


class AffineTransform(NamedTuple):
    """The pose of each source image in its augmented image, in coordinates from -1 to 1. Fields are [batch, 1, 1]."""

    x: tf.Tensor
    y: tf.Tensor
    width: tf.Tensor
    height: tf.Tensor
    rotation: tf.Tensor  # radians
    shear: tf.Tensor

    @classmethod
    def sample(cls, sampler: RandomSampler, config: GeometricConfig) -> "AffineTransform":
        """Returns a random transform for each example, within the limits of `config`."""
        zoom = sampler.log_uniform(config.zoom)
        stretch = sampler.log_uniform(config.stretch)
        return cls(
            x=sampler.symmetric(2 * config.shift_x),
            y=sampler.symmetric(2 * config.shift_y),
            width=zoom * stretch,
            height=zoom / stretch,
            rotation=sampler.symmetric(math.radians(config.rotation)),
            shear=sampler.symmetric(config.shear),
        )

    def to_source_coordinates(self, x: tf.Tensor, y: tf.Tensor, aspect: float = 1) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps `x` and `y` in the augmented image to the source. `aspect` (width / height) keeps rotations rigid."""
        x = (x - self.x) / self.width * aspect
        y = (y - self.y) / self.height
        sine = tf.sin(self.rotation)
        cosine = tf.cos(self.rotation)
        return (x * cosine + y * (sine + self.shear)) / aspect, y * cosine - x * sine


def apply_photometric_transforms(images: tf.Tensor, sampler: RandomSampler, config: PhotometricConfig) -> tf.Tensor:
    """Changes the lighting and color of `images`, which are float RGB from 0 to 255, [batch, height, width, 3]."""
    x, y = make_grid(images.shape[1:3])
    if config.erase:
        images = _erase_rectangle(images, x, y, sampler, config.erase)
    if config.hue or config.saturation:
        hue_angle = sampler.symmetric(math.radians(config.hue))
        saturation_factor = 1 + sampler.symmetric(config.saturation)
        images = _adjust_hue_and_saturation(images, hue_angle, saturation_factor)
    if config.invert:
        images = tf.where(sampler.bernoulli(config.invert)[..., None], 255 - images, images)
    if config.gamma:
        exponent = tf.exp(sampler.symmetric(config.gamma))[..., None]
        images = 255 * tf.exp(exponent * tf.math.log(tf.maximum(images, 0.5) / 255))
    gain = tf.exp(sampler.symmetric(config.brightness))
    if config.shadows:
        gain *= _sample_shadow_gain(x, y, sampler, config.shadows)
    channel_gains = tf.stack([1 + sampler.symmetric(config.color_cast) for _ in range(3)], axis=-1)
    images = tf.clip_by_value(images * gain[..., None] * channel_gains, 0, 255)
    if config.grayscale:
        images = tf.where(sampler.bernoulli(config.grayscale)[..., None], mix_channels(images, LUMA_WEIGHTS), images)
    return images


def _erase_rectangle(
    images: tf.Tensor, x: tf.Tensor, y: tf.Tensor, sampler: RandomSampler, probability: float
) -> tf.Tensor:
    """Fills a random rectangle with a random multiple of the image's mean color."""
    is_erased = tf.abs(x - sampler.symmetric(1)) < sampler.uniform(0.1, 0.4)
    is_erased &= sampler.bernoulli(probability)
    is_erased &= tf.abs(y - sampler.symmetric(1)) < sampler.uniform(0.1, 0.4)
    fill_color = tf.reduce_mean(images, [1, 2], keepdims=True) * sampler.uniform(0.2, 1.8)[..., None]
    return tf.where(is_erased[..., None], fill_color, images)


def _adjust_hue_and_saturation(images: tf.Tensor, hue_angle: tf.Tensor, saturation_factor: tf.Tensor) -> tf.Tensor:
    """Rotates and scales each color's offset from gray.

    It is a matrix product, because per-channel arithmetic keeps XLA from vectorizing the transforms that follow.
    """
    rotations = (tf.eye(3) - _GRAY_PROJECTION) * tf.cos(hue_angle) + _HUE_QUARTER_TURN * tf.sin(hue_angle)
    matrices = _GRAY_PROJECTION + saturation_factor * rotations
    return tf.reshape(tf.reshape(images, [images.shape[0], -1, 3]) @ matrices, images.shape)


def _sample_shadow_gain(x: tf.Tensor, y: tf.Tensor, sampler: RandomSampler, probability: float) -> tf.Tensor:
    """Returns each pixel's brightness factor under a soft-edged band of shadow at a random angle."""
    angle = sampler.symmetric(math.pi)
    distance = x * tf.cos(angle) + y * tf.sin(angle) - sampler.symmetric(1.2)
    half_width = sampler.uniform(0.1, 1)
    edge_sharpness = sampler.uniform(4, 30)
    coverage = tf.clip_by_value((half_width - tf.abs(distance)) * edge_sharpness, 0, 1)
    opacity = tf.where(sampler.bernoulli(probability), sampler.uniform(0.3, 0.8), 0.0)
    return 1 - coverage * opacity


def apply_host_transforms(images: tf.Tensor, config: PhotometricConfig, seed: tf.Tensor) -> tf.Tensor:
    """Applies CLAHE to the first images of a batch, and JPEG degradation to the last ones.

    The batch is shuffled, so these slices are random samples.

    Args:
        images: uint8 RGB, [batch, height, width, 3].
        config: The fractions of the batch that get each transform.
        seed: A pair of integers that determines the degradation.
    """
    batch_size, height, width, _ = images.shape
    clahe_count = round(config.clahe * batch_size)
    degrade_count = round(config.degrade * batch_size)
    if not clahe_count and not degrade_count:
        return images
    # The side and the quality are log-uniform, because the degradation grows fastest at their low ends.
    max_side = max(_MIN_DEGRADED_SIDE, min(height, width) + _DEGRADED_SIDE_MARGIN)
    log_lows, log_highs = np.log([(_MIN_DEGRADED_SIDE, max_side), _JPEG_QUALITY_RANGE]).T

    def transform_images(inputs: NDArray[np.uint8], seed: NDArray[np.int64]) -> NDArray[np.uint8]:
        outputs = inputs.copy()
        if clahe_count:
            outputs[:clahe_count] = _apply_clahe(inputs[:clahe_count])
        rng = np.random.default_rng(np.abs(seed))
        parameters = np.exp(rng.uniform(log_lows, log_highs, (degrade_count, 2)))
        for image, (side, quality) in zip(outputs[batch_size - degrade_count :], parameters.tolist(), strict=True):
            image[:] = _degrade_image(image, side, quality)
        return outputs

    return tf.ensure_shape(tf.numpy_function(transform_images, [images, seed], tf.uint8, stateful=False), images.shape)


def _apply_clahe(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Equalizes the luma of each RGB image, and leaves its chroma unchanged."""
    _, height, width, _ = images.shape
    tile_grid = [min(_CLAHE_MAX_TILES_PER_SIDE, max(1, side // _CLAHE_MIN_TILE_SIDE)) for side in (width, height)]
    clahe = cv2.createCLAHE(_CLAHE_CLIP_LIMIT, tuple(tile_grid))
    ycrcb_rows = cv2.cvtColor(images.reshape(-1, width, 3), cv2.COLOR_RGB2YCrCb)
    for image in ycrcb_rows.reshape(images.shape):
        image[..., 0] = clahe.apply(np.ascontiguousarray(image[..., 0]))
    return np.asarray(cv2.cvtColor(ycrcb_rows, cv2.COLOR_YCrCb2RGB), np.uint8).reshape(images.shape)


def _degrade_image(image: NDArray[np.uint8], shorter_side: float, quality: float) -> NDArray[np.uint8]:
    """Downscales an RGB image to `shorter_side` pixels, compresses it as a JPEG, and restores its size."""
    scale = min(1.0, shorter_side / min(image.shape[:2]))
    downscaled = np.asarray(cv2.resize(image, None, fx=scale, fy=scale), np.uint8)
    # The codec functions take and return BGR.
    compressed = decode_bgr(encode_jpeg(downscaled[..., ::-1], round(quality)))[..., ::-1]
    return np.asarray(cv2.resize(compressed, image.shape[1::-1]))


class Batch(NamedTuple):
    """Images and their labels."""

    images: tf.Tensor  # [batch, height, width, 3], RGB from 0 to 255
    labels: dict[str, tf.Tensor]  # each [batch, ...], under the task's names


def augment_on_host(batch: Batch, config: PhotometricConfig, seed: tf.Tensor) -> Batch:
    """Applies the augmentations that have no GPU kernel, which come first. `seed` is a pair of integers."""
    return batch._replace(images=apply_host_transforms(batch.images, config, seed))


def make_device_augmentation(
    warp_batch: Callable[[Batch, RandomSampler], Batch],
    config: PhotometricConfig,
    compile_function: Callable[[Any], Any] = lambda function: function,
) -> Callable[[Batch, tf.Tensor], Batch]:
    """Returns a function that applies the geometric and then the photometric augmentations.

    Args:
        warp_batch: The task's geometric augmentation, which converts the labels to the targets of its loss.
        config: The photometric flags.
        compile_function: A decorator for each of the two steps, such as `tf.function`.

    Returns:
        A function of a batch and its uniform random values, [batch, RANDOM_VALUES_PER_EXAMPLE].
    """

    # Compiled as one function, XLA resamples the image for each use of a pixel, which is up to 13 times slower.
    @compile_function
    def augment_geometry(batch: Batch, random_values: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        sampler = RandomSampler(random_values)
        return warp_batch(batch, sampler), sampler.take_remaining_values()

    @compile_function
    def augment_colors(images: tf.Tensor, random_values: tf.Tensor) -> tf.Tensor:
        return apply_photometric_transforms(images, RandomSampler(random_values), config)

    def augment_batch(batch: Batch, random_values: tf.Tensor) -> Batch:
        batch, remaining_values = augment_geometry(batch, random_values)
        return batch._replace(images=augment_colors(batch.images, remaining_values))

    return augment_batch
