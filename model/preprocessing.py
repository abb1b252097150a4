"""Converts encoded images to a network's input. Training and the export call the same functions."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf
from keras import ops

from model.decoding import (
    compute_decoded_size,
    decode_frame,
    decode_frames,
    decode_image,
    decode_images,
    read_declared_size,
)

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_YUV_FROM_RGB = (LUMA_WEIGHTS, (-0.147, -0.289, 0.436), (0.615, -0.515, -0.100))
# One gray level, which prevents a division by zero for a uniform image.
STD_EPSILON = 0.004


def mix_channels(images: tf.Tensor, weights: tuple[float, ...]) -> tf.Tensor:
    """Returns the sum of the red, green and blue channels of `images`, weighted by `weights`: [..., 1]."""
    red, green, blue = ops.split(images, 3, axis=-1)
    return weights[0] * red + weights[1] * green + weights[2] * blue


def center_images(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `images` minus each image's mean over all pixels and channels, and the variances as [n, 1, 1, 1]."""
    centered = images - ops.mean(images, (1, 2, 3), keepdims=True)
    return centered, ops.mean(ops.square(centered), (1, 2, 3), keepdims=True)


class Crop(NamedTuple):
    """The rows of a camera's frames that a network receives."""

    frame_size: tuple[int, int]  # height, width
    rows: tuple[int, int]  # the first row and the exclusive end row


@dataclass(frozen=True)
class Preprocessing:
    """The steps from encoded images to a network's input: `decode_request`, `crop_and_resize` and `normalize`.

    Training caches and augments the output of `crop_and_resize`.

    Attributes:
        size: The height and width of the network's input.
        crop: The rows to keep of a camera frame. If None, an image of any aspect ratio is resized uncropped.
        color_space: "rgb", "grey" or "yuv".
        scaling: "per_image" or "dataset" to standardize, "unit" for 0 to 1, or "none" for 0 to 255.
        dataset_mean: The mean for "dataset" scaling, of values that were divided by 255.
        dataset_std: The standard deviation for "dataset" scaling, in the same units.
    """

    size: tuple[int, int]
    crop: Crop | None = None
    color_space: str = "rgb"
    scaling: str = "unit"
    dataset_mean: float = 0.0
    dataset_std: float = 1.0

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The height, width and channel count of the network's input."""
        return (*self.size, 1 if self.color_space == "grey" else 3)

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width of an uncropped image: the camera's frame size, or `size` if there is no crop."""
        return self.crop.frame_size if self.crop else self.size

    @property
    def downscale_factor(self) -> int:
        """The ratio of `image_size` to the size at which an image is decoded."""
        return 2 if self.crop and self.size[1] <= self.crop.frame_size[1] // 2 else 1

    @property
    def decoded_size(self) -> tuple[int, int]:
        """The height and width at which an image is decoded."""
        return compute_decoded_size(self.image_size, self.downscale_factor)

    def decode_request(self, images: tf.Tensor) -> tf.Tensor:
        """Checks the encoded `images` against the request limits and decodes them.

        Returns:
            Uncropped uint8 RGB, [n, height, width, 3], at `decoded_size`.
        """
        if not self.crop:
            return decode_images(images, self.size)
        return decode_frames(images, self.crop.frame_size, self.downscale_factor)

    def get_crop_rows(self, height: int) -> slice:
        """Returns the rows to keep of a frame that has been scaled to `height` rows."""
        if not self.crop:
            return slice(None)
        first_row, end_row = (row * height // self.crop.frame_size[0] for row in self.crop.rows)
        return slice(first_row, end_row)

    def crop_and_resize(self, pixels: tf.Tensor) -> tf.Tensor:
        """Converts uncropped RGB at any scale, [..., height, width, 3] from 0 to 255, to uint8 images of `size`."""
        if self.crop:
            pixels = pixels[..., self.get_crop_rows(pixels.shape[-3]), :, :]
        return self._resize_to_uint8(pixels)

    def decode_and_resize(self, encoded: tf.Tensor) -> tf.Tensor:
        """Computes `decode_request` and `crop_and_resize` for one image, without decoding the cropped-off rows."""
        declared_size = read_declared_size(encoded)
        if not self.crop:
            return decode_image(encoded, declared_size, self.size)
        rows = self.get_crop_rows(self.decoded_size[0])
        pixels = decode_frame(encoded, declared_size, self.crop.frame_size, self.downscale_factor, rows)
        return self._resize_to_uint8(pixels)

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        """Applies `color_space` and `scaling` to RGB `images`, [n, height, width, 3] from 0 to 255.

        It uses only `keras.ops`, so that it can also be part of a Keras model.
        """
        images = ops.cast(images, "float32") / 255
        if self.color_space == "grey":
            images = mix_channels(images, LUMA_WEIGHTS)
        elif self.color_space == "yuv":
            images = ops.concatenate([mix_channels(images, weights) for weights in _YUV_FROM_RGB], axis=-1)
        if self.scaling == "per_image":
            centered, variance = center_images(images)
            return centered / (ops.sqrt(variance) + STD_EPSILON)
        if self.scaling == "dataset":
            return (images - self.dataset_mean) / (self.dataset_std + STD_EPSILON)
        return images * 255 if self.scaling == "none" else images

    def _resize_to_uint8(self, pixels: tf.Tensor) -> tf.Tensor:
        if pixels.shape[-3:-1] == self.size and pixels.dtype == tf.uint8:
            return pixels
        return tf.cast(tf.image.resize(pixels, self.size, method="area") + 0.5, tf.uint8)
