"""The optimizers and learning rate schedules that a recipe can select."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf
from tensorflow.python.framework import ops

from pipeline.recipe import OptimizationConfig

_WARMUP_FRACTION = 0.12
_STEP_DECAY_FACTOR = 0.1
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 4
_MUON_STEP_RMS = 0.25


class RecipeSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """The learning rate by step: inverse time decay by --rate_decay, multiplied by the --schedule."""

    def __init__(self, config: OptimizationConfig, steps_per_epoch: int) -> None:
        self._config = config
        self._steps_per_epoch = steps_per_epoch

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        config = self._config
        step = tf.cast(step, tf.float32)
        rate = config.learning_rate / (1 + config.rate_decay * step)
        if config.schedule == "step":
            return rate * _STEP_DECAY_FACTOR ** (step // (config.step_epochs * self._steps_per_epoch))
        if config.schedule == "cosine":
            progress = (step + 0.5) / (config.epochs * self._steps_per_epoch)
            decay_progress = tf.maximum(progress - _WARMUP_FRACTION, 0) / (1 - _WARMUP_FRACTION)
            return rate * tf.minimum(progress / _WARMUP_FRACTION, 1) * (1 + tf.cos(math.pi * decay_progress)) / 2
        return rate


class ConvolutionalMuon(keras.optimizers.Adam):
    """Muon (Jordan et al. 2024) for convolution kernels, which Keras's Muon excludes, and Adam for other weights."""

    def update_step(self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor) -> None:
        if len(variable.shape) != 4:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self._momentums[self._get_variable_index(variable)]
        new_momentum = self.beta_1 * momentum + gradient
        self.assign(momentum, new_momentum)
        direction = tf.reshape(gradient + self.beta_1 * new_momentum, [-1, variable.shape[-1]])
        # The update has the magnitude of an Adam step, so that one learning rate serves both.
        scale = _MUON_STEP_RMS * math.sqrt(max(direction.shape))
        self.assign_sub(variable, learning_rate * scale * tf.reshape(_orthogonalize_matrix(direction), variable.shape))


def build_optimizer(config: OptimizationConfig, steps_per_epoch: int, precision: str) -> keras.Optimizer:
    """Returns the optimizer that `config` selects, with loss scaling if `precision` is "mixed_float16"."""
    schedule = RecipeSchedule(config, steps_per_epoch)
    weight_decay = config.weight_decay or None
    if config.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(schedule, config.momentum, nesterov=True, weight_decay=weight_decay)
    else:
        # Keras's Adam decouples its weight decay, which makes it AdamW.
        optimizer_class = ConvolutionalMuon if config.optimizer == "muon" else keras.optimizers.Adam
        optimizer = optimizer_class(schedule, config.momentum, weight_decay=weight_decay)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return keras.optimizers.LossScaleOptimizer(optimizer) if precision == "mixed_float16" else optimizer


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable]
) -> None:
    """Calls `optimizer.apply` without leaking the graph that is being traced.

    Keras sums the gradients over the replicas, even if there is one, inside `tf.custom_gradient`. That adds a closure
    over the graph to a global registry, which has no public way to remove it. Nothing differentiates the update.
    """
    registry = ops._gradient_registry._registry
    previous_names = set(registry)
    optimizer.apply(gradients, variables)
    for name in registry.keys() - previous_names:
        if name.startswith("CustomGradient-"):
            registry.pop(name, None)


def _orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Moves every singular value of `matrix` toward 1 by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix /= tf.norm(matrix) + 1e-12
    identity = tf.eye(matrix.shape[1])
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix @= linear * identity + cubic * gram + quintic * gram @ gram
    return matrix
