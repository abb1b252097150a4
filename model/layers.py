"""The custom layers and blocks of the built-in networks.

Users' files store the class names and the config keys of these layers.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from model.preprocessing import center_images
from model.sampling import make_grid, sample_bilinear, sample_bilinear_by_matmul

WINDOW_PARAMETER_COUNT = 6
# The side of a window whose log width and log height are 0, as a fraction of the image's side. GTSRB's signs fill
# about this fraction of their images.
_DEFAULT_WINDOW_FRACTION = 0.85
_VARIANCE_EPSILON = 1e-3


@keras.saving.register_keras_serializable("roadcraft")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """Batch normalization that trains with TensorFlow's fused kernel, which is much faster on a CPU than Keras 3's."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            inputs,
            self.gamma,
            self.beta,
            self.moving_mean,
            self.moving_variance,
            epsilon=self.epsilon,
            exponential_avg_factor=1 - self.momentum,
        )
        self.moving_mean.assign(mean)
        self.moving_variance.assign(variance)
        return outputs


def apply_conv_block(features: Any, width: int, name: str, *, stride: int = 1, pool: bool = False) -> Any:
    """Applies a 3x3 convolution with `width` filters, 2x2 max pooling if `pool`, batch normalization and ReLU."""
    features = keras.layers.Conv2D(width, 3, stride, padding="same", use_bias=False, name=name)(features)
    if pool:
        # Pooling first leaves a quarter of the pixels to normalize.
        features = keras.layers.MaxPooling2D()(features)
    features = FusedBatchNormalization(momentum=0.9, name=f"{name}_norm")(features)
    return keras.layers.ReLU()(features)


def _crop_to_window(
    images: tf.Tensor, window: tf.Tensor, side: int, sampler: Callable[..., tf.Tensor] = sample_bilinear
) -> tf.Tensor:
    x, y = make_grid((side, side))
    parameters = ops.split(ops.expand_dims(window, -1), WINDOW_PARAMETER_COUNT, axis=1)
    center_x, center_y, log_width, log_height, shear_x, shear_y = parameters
    cropped = sampler(
        images,
        center_x + _DEFAULT_WINDOW_FRACTION * ops.exp(log_width) * (shear_x * y + x),
        center_y + _DEFAULT_WINDOW_FRACTION * ops.exp(log_height) * (shear_y * x + y),
    )
    # The crop is standardized again, because a bright sky outside the window leaves a dark sign with little contrast.
    centered, variance = center_images(cropped)
    return centered * ops.rsqrt(variance + _VARIANCE_EPSILON)


_crop_to_window_with_xla = tf.function(_crop_to_window, jit_compile=True, autograph=False)


@keras.saving.register_keras_serializable("roadcraft")
class CropToWindow(keras.layers.Layer):
    """A spatial transformer's sampler, which crops one affine window from each image and standardizes it.

    No gradient flows to `window`. Training it with its own loss is faster and more accurate than backpropagating
    through the sampler.

    Args:
        side: The output has the shape [n, side, side, channels].

    Call arguments:
        images: [n, height, width, channels].
        window: [n, 6]: the center's x and y (from -1 to 1), the log width, the log height, and the x and y shears.
    """

    def __init__(self, side: int, **kwargs: Any) -> None:
        # 16-bit floats are too coarse for pixel coordinates.
        super().__init__(**kwargs | {"dtype": "float32"})
        self.side = side

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"side": self.side}

    def compute_output_shape(self, images_shape: tuple[int, ...], window_shape: Any) -> tuple[int, ...]:
        return (images_shape[0], self.side, self.side, images_shape[-1])

    def call(self, images: tf.Tensor, window: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        # TF Serving runs without XLA, so only training may compile.
        crop = _crop_to_window_with_xla if training else _crop_to_window
        return crop(images, tf.stop_gradient(window), self.side)

    def call_with_keras_ops(self, images: Any, window: Any) -> Any:
        """Computes `call` on symbolic tensors with `keras.ops`, for a model that must load without this class."""
        return _crop_to_window(images, window, self.side, sample_bilinear_by_matmul)
