"""Bilinear resampling, for augmentation and for the sign classifier's spatial transformer.

It is built from gathers because XLA cannot compile TensorFlow's warp op. When compiled, it is also faster than that op.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

# Coordinates are clipped to the side's length minus this, so that the next pixel is still inside the image.
_EDGE_MARGIN = 1.001


def make_grid(size: tuple[int, int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the normalized coordinates of the pixel centers of an image of `size` (height, width).

    Returns:
        x as [1, 1, width] and y as [1, height, 1]. The image's edges are at -1 and 1.
    """
    y, x = ((tf.range(length, dtype=tf.float32) + 0.5) * (2 / length) - 1 for length in size)
    return x[None, None, :], y[None, :, None]


def sample_bilinear(images: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Interpolates `images` at the given coordinates. A coordinate outside the image takes the nearest edge pixel.

    Args:
        images: [n, height, width, channels]. No gradient flows to it.
        x: Coordinates in the units of `make_grid`, broadcastable to [n, output height, output width].
        y: Like `x`.

    Returns:
        float32 [n, output height, output width, channels].
    """
    _, height, width, channels = images.shape
    column = tf.clip_by_value((x + 1) * (width / 2) - 0.5, 0, width - _EDGE_MARGIN)
    row = tf.clip_by_value((y + 1) * (height / 2) - 0.5, 0, height - _EDGE_MARGIN)
    left = tf.floor(column)
    top = tf.floor(row)
    right_weight = (column - left)[..., None]
    bottom_weight = (row - top)[..., None]
    image_offsets = tf.range(tf.shape(images)[0])[:, None, None] * (height * width)
    # This second clip keeps a diverged network's NaN from becoming an index.
    top_left = image_offsets + tf.clip_by_value(tf.cast(top * width + left, tf.int32), 0, (height - 1) * width - 2)
    pixels = tf.stop_gradient(tf.reshape(images, [-1, channels]))

    def interpolate_row(left_index: tf.Tensor) -> tf.Tensor:
        left_pixel, right_pixel = (tf.cast(tf.gather(pixels, left_index + step), tf.float32) for step in (0, 1))
        return left_pixel + (right_pixel - left_pixel) * right_weight

    top_row = interpolate_row(top_left)
    return top_row + (interpolate_row(top_left + width) - top_row) * bottom_weight


def sample_bilinear_by_matmul(images: Any, x: Any, y: Any) -> Any:
    """Computes `sample_bilinear` with `keras.ops` that every runtime has. It suits only small images."""
    _, height, width, channels = images.shape

    def compute_weights(coordinates: Any, length: int) -> Any:
        """Returns each sample's interpolation weight for each row or column: [n, samples, length]."""
        positions = ops.clip((coordinates + 1) * (length / 2) - 0.5, 0, length - _EDGE_MARGIN)
        positions = ops.reshape(positions, (-1, x.shape[1] * x.shape[2], 1))
        return ops.relu(1 - ops.abs(positions - np.arange(length, dtype=np.float32)))

    rows = ops.matmul(compute_weights(y, height), ops.reshape(images, (-1, height, width * channels)))
    rows = ops.reshape(rows, (-1, rows.shape[1], width, channels))
    samples = ops.sum(rows * ops.expand_dims(compute_weights(x, width), -1), axis=2)
    return ops.reshape(samples, (-1, *x.shape[1:], channels))
