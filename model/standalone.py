"""Builds one model of built-in Keras layers from a network and its preprocessing.

The result loads without Roadcraft and converts to LiteRT.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from numpy.typing import NDArray

from model.custom_models import LayerFunction, clone_graph, clone_layer
from model.layers import CropToWindow, FusedBatchNormalization
from model.preprocessing import Preprocessing

INPUT_NAME = "pixels"
# The model's name, which identifies a file as written by Roadcraft when it is read again.
PRODUCER_NAME = "roadcraft"
# A Donkeycar file's description, by the sign of its steering to the right. Release 0.2.0 wrote PRODUCER_NAME for both.
PILOT_DESCRIPTIONS = {1: f"{PRODUCER_NAME}, right positive", -1: f"{PRODUCER_NAME}, left positive"}


def build_standalone_model(
    network: keras.Model,
    preprocessing: Preprocessing,
    compute_outputs: Callable[[Any], dict[str, Any]],
    dynamic_size: bool,
) -> keras.Model:
    """Returns a model whose input is uncropped RGB images, float32 [n, height, width, 3] from 0 to 255.

    Args:
        network: The trained network, whose weights are copied.
        preprocessing: The preprocessing to include. If it has a crop, the input has the camera's frame size.
        compute_outputs: Maps the network's symbolic "prediction" to the model's named outputs.
        dynamic_size: Without a crop, whether the input may have any size rather than only the network's.
    """
    if preprocessing.crop:
        pixels = keras.Input((*preprocessing.image_size, 3), name=INPUT_NAME)
        resized = _crop_and_resize(pixels, preprocessing)
    elif dynamic_size:
        pixels = keras.Input((None, None, 3), name=INPUT_NAME)
        resized = layers.Resizing(*preprocessing.size, antialias=True)(pixels)
    else:
        pixels = keras.Input((*preprocessing.size, 3), name=INPUT_NAME)
        resized = pixels
    prediction = clone_graph(network, preprocessing.normalize(resized), _clone_as_builtin)["prediction"]
    return keras.Model(pixels, compute_outputs(prediction), name=PRODUCER_NAME)


def _clone_as_builtin(layer: keras.Layer) -> LayerFunction:
    if isinstance(layer, CropToWindow):
        return layer.call_with_keras_ops
    if isinstance(layer, FusedBatchNormalization):
        return clone_layer(layer, layers.BatchNormalization)
    return clone_layer(layer)


def _crop_and_resize(frames: Any, preprocessing: Preprocessing) -> Any:
    """Applies area resizing, which neither Keras nor LiteRT has, as one matrix product along each axis."""
    height, width = preprocessing.image_size
    downscale_factor = preprocessing.downscale_factor
    crop_rows = preprocessing.get_crop_rows(preprocessing.decoded_size[0])
    row_matrix = _compute_resize_matrix(height, downscale_factor, crop_rows, preprocessing.size[0])
    column_matrix = _compute_resize_matrix(width, downscale_factor, slice(None), preprocessing.size[1])

    used_rows = np.flatnonzero(row_matrix.any(axis=1))
    first_row = int(used_rows[0])
    end_row = int(used_rows[-1]) + 1
    frames = layers.Cropping2D(((first_row, height - end_row), (0, 0)))(frames)
    frames = layers.Permute((2, 3, 1))(frames)  # [n, width, channels, height]
    frames = _multiply_last_axis(frames, row_matrix[first_row:end_row], "resize_rows")
    frames = layers.Permute((3, 2, 1))(frames)  # [n, height, channels, width]
    frames = _multiply_last_axis(frames, column_matrix, "resize_columns")
    frames = layers.Permute((1, 3, 2))(frames)
    # Training and the export round the resized pixels half up to uint8, and the network is sensitive to the difference.
    return ops.floor(frames + 0.5)


def _compute_resize_matrix(
    input_length: int, downscale_factor: int, crop: slice, output_length: int
) -> NDArray[np.float32]:
    """Returns [input_length, output_length]: decoding at a reduced size, `crop` and area resizing along one axis."""
    decoded_indices = np.arange(input_length) // downscale_factor
    one_hot = np.eye(decoded_indices[-1] + 1, dtype=np.float32)[decoded_indices]
    downscale_matrix = (one_hot / np.bincount(decoded_indices))[:, crop]
    return tf.image.resize(downscale_matrix[..., None], (input_length, output_length), method="area").numpy()[..., 0]


def _multiply_last_axis(inputs: Any, matrix: NDArray[np.float32], name: str) -> Any:
    dense = layers.Dense(matrix.shape[1], use_bias=False, trainable=False, name=name)
    outputs = dense(inputs)
    dense.set_weights([matrix])
    return outputs
