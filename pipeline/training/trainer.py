"""The training loop, for every task, on one device or many.

Keras's `fit` is not used, because it cannot change the preprocessing between stages and fails on multiple workers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.preprocessing import Preprocessing
from pipeline.augment import Batch
from pipeline.training.checkpoints import Checkpoint, get_network_variables, get_optimizer_variables
from pipeline.training.distribution import Distribution
from pipeline.training.input_pipeline import (
    compute_steps_per_epoch,
    make_batch_transform,
    make_train_dataset,
    open_image_cache,
)
from pipeline.training.model_factory import RestoredModel, build_network, restore_model
from pipeline.training.optimizers import apply_gradients, build_optimizer
from pipeline.training.task import Task, build_preprocessing
from roadcraft.errors import UserError

# Steps between returns to Python: few enough that Ctrl-C and the progress bar stay responsive.
_STEPS_PER_CALL = 10


class Trainer:
    """Builds a task's network, optimizer and input pipeline, and trains one epoch at a time.

    Attributes:
        base_model: The export of --init_from, or None when training from scratch.
        variables: The network's and the optimizer's variables, by their names in a checkpoint.
        history: The metrics of each finished epoch.
    """

    def __init__(self, task: Task[Any], distribution: Distribution) -> None:
        recipe = task.recipe
        self.task = task
        self.distribution = distribution
        self.config = recipe.optimization
        if self.config.batch_size % distribution.replica_count:
            raise UserError(
                f"--batch_size must be divisible by the replica count, {distribution.replica_count}; "
                f"got {self.config.batch_size}"
            )
        self.base_model: RestoredModel | None = None
        if recipe.run.init_from:
            self.base_model = restore_model(Path(recipe.run.init_from).expanduser(), recipe.model.network)
        initial_model = restore_model(task.pretrained_export) if task.pretrained_export else self.base_model
        keras.utils.set_random_seed(recipe.run.seed)
        self._epoch_recipes = recipe.get_epoch_recipes()
        self._preprocessing = build_preprocessing(task)
        self.steps_per_epoch = compute_steps_per_epoch(task.examples, recipe)

        with distribution.strategy.scope():
            self.network = self.create_network(distribution.precision)
            if initial_model:
                initial_model.copy_body_to(self.network)
                task.initialize_head(initial_model, self.network)
            self.optimizer = build_optimizer(self.config, self.steps_per_epoch, distribution.precision)
            self.optimizer.build(self.network.trainable_variables)
        self.variables = {**get_network_variables(self.network), **get_optimizer_variables(self.optimizer)}

        self.image_cache = open_image_cache(task.examples, self._preprocessing, recipe)
        if self.base_model and self.base_model.preprocessing.scaling == "dataset":
            self._preprocessing = dataclasses.replace(self.base_model.preprocessing, crop=task.crop)
        elif any(stage.model.scaling == "dataset" for stage in self._epoch_recipes):
            mean, std = self._compute_dataset_statistics()
            self._preprocessing = dataclasses.replace(self._preprocessing, dataset_mean=mean, dataset_std=std)
        self._predict = _make_predict_function(self.network)
        self.history: list[dict[str, float]] = []

    @property
    def best_epoch(self) -> int:
        """The zero-based epoch with the lowest validation loss."""
        losses = [metrics["validation_loss"] for metrics in self.history]
        return int(np.argmin(np.nan_to_num(losses, nan=np.inf)))

    @property
    def has_diverged(self) -> bool:
        return not all(math.isfinite(value) for metrics in self.history for value in metrics.values())

    @property
    def is_finished(self) -> bool:
        return len(self.history) >= self.config.epochs or self._has_stalled() or self.has_diverged

    def create_network(self, precision: str) -> keras.Model:
        """Returns a newly initialized network whose layers use the Keras dtype policy `precision`."""
        base_export = self.base_model.path if self.base_model else None
        input_shape = self._preprocessing.input_shape
        return build_network(self.task.recipe.model, input_shape, self.task.output_count, precision, base_export)

    def get_preprocessing(self, epoch: int) -> Preprocessing:
        """Returns the preprocessing with the --scaling of the zero-based `epoch`."""
        return dataclasses.replace(self._preprocessing, scaling=self._epoch_recipes[epoch].model.scaling)

    def run_epochs(self, on_steps: Callable[[int], object]) -> Iterator[dict[str, float]]:
        """Trains from the end of `history` until `is_finished`, and yields each epoch's metrics.

        Args:
            on_steps: Called after every few steps with the number of steps since its previous call.
        """
        stage = None
        while not self.is_finished:
            epoch = len(self.history)
            if self._epoch_recipes[epoch] is not stage:
                stage = self._epoch_recipes[epoch]
                run_steps = self._make_train_function(epoch)
            loss_sum = 0.0
            for first_step in range(0, self.steps_per_epoch, _STEPS_PER_CALL):
                step_count = min(_STEPS_PER_CALL, self.steps_per_epoch - first_step)
                loss_sum += run_steps(step_count)
                on_steps(step_count)
                if not math.isfinite(loss_sum):
                    break
            self.distribution.average_variables(self.network.non_trainable_weights)
            validation_metrics = self.task.compute_validation_metrics(self.predict_validation_set(epoch))
            self.history.append({"loss": loss_sum / self.steps_per_epoch, **validation_metrics})
            yield self.history[-1]

    def make_step_and_dataset(self, epoch: int) -> tuple[Callable[..., tf.Tensor], Callable[..., tf.data.Dataset]]:
        """Returns one replica's training step and its input, for the stage that starts at `epoch`.

        Returns:
            The step function, which returns the replica's part of the loss, and a function from an optional
            `tf.distribute.InputContext` to a dataset of the step's arguments.
        """
        stage = self._epoch_recipes[epoch]
        transform = make_batch_transform(self.task, stage, self.get_preprocessing(epoch))
        make_dataset = functools.partial(make_train_dataset, self.image_cache, self.task.examples, stage, epoch)
        if self.distribution.device_type == "GPU":
            return lambda batch, random_values: self._train_step(transform(batch, random_values)), make_dataset
        # One step cannot keep every core busy, so a CPU augments the next batch concurrently.
        return self._train_step, functools.partial(
            make_dataset, transform=lambda batch, random_values: (transform(batch, random_values),)
        )

    def predict_validation_set(self, epoch: int, network: keras.Model | None = None) -> NDArray[Any]:
        """Returns the predictions of `network` (default: the one in training) with the preprocessing of `epoch`."""
        predict = _make_predict_function(network) if network else self._predict
        preprocessing = self.get_preprocessing(epoch)
        batches = self.image_cache.iterate_batches(self.task.examples.validation_indices)
        return np.concatenate([predict(preprocessing.normalize(images)) for images in batches])

    def create_checkpoint(self) -> Checkpoint:
        """Returns a copy of the current variables and history."""
        arrays = {name: variable.numpy() for name, variable in self.variables.items()}
        return Checkpoint(arrays, list(self.history))

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Sets the variables and the history, so that `run_epochs` continues after the checkpoint's last epoch."""
        checkpoint.assign_to(self.variables)
        self.history = list(checkpoint.history)

    def _has_stalled(self) -> bool:
        if not self.config.patience or not self.history:
            return False
        return len(self.history) - 1 - self.best_epoch >= self.config.patience

    def _compute_dataset_statistics(self) -> tuple[float, float]:
        """Returns the mean and standard deviation of the training images, over all pixels and channels."""
        # Dataset scaling is applied to values in [0, 1], whatever the recipe's top-level --scaling is.
        unit_preprocessing = dataclasses.replace(self._preprocessing, scaling="unit")
        value_count = 0
        value_sum = 0.0
        square_sum = 0.0
        for images in self.image_cache.iterate_batches(np.flatnonzero(self.task.examples.weights)):
            values = unit_preprocessing.normalize(images).numpy()
            value_count += values.size
            value_sum += values.sum(dtype=np.float64)
            square_sum += np.square(values).sum(dtype=np.float64)
        mean = value_sum / value_count
        variance = max(0, square_sum / value_count - mean**2)
        return float(mean), math.sqrt(variance)

    def _train_step(self, batch: Batch) -> tf.Tensor:
        with tf.GradientTape() as tape:
            example_losses = self.task.compute_loss(batch.labels, self.network(batch.images, training=True))
            loss = tf.reduce_sum(example_losses) / self.config.batch_size
            # The penalties of a custom network's regularizers.
            loss += sum(self.network.losses) / self.distribution.replica_count
            scaled_loss = self.optimizer.scale_loss(loss)
        variables = self.network.trainable_variables
        apply_gradients(self.optimizer, tape.gradient(scaled_loss, variables), variables)
        return loss

    def _make_train_function(self, epoch: int) -> Callable[[int], float]:
        """Returns a function that runs a number of steps of the stage starting at `epoch`, and sums their losses."""
        strategy = self.distribution.strategy
        train_step, make_dataset = self.make_step_and_dataset(epoch)
        iterator = iter(strategy.distribute_datasets_from_function(make_dataset))

        def run_step(step: tf.Tensor, loss_sum: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return step + 1, loss_sum + strategy.reduce("SUM", strategy.run(train_step, next(iterator)), axis=None)

        @tf.function(input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)
        def run_steps(step_count: tf.Tensor) -> tf.Tensor:
            _, loss_sum = tf.while_loop(lambda step, _: step < step_count, run_step, (0, 0.0), parallel_iterations=1)
            return loss_sum

        return lambda step_count: float(run_steps(step_count))


def _make_predict_function(network: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    return tf.function(
        lambda images: network(images, training=False)["prediction"],
        input_signature=[tf.TensorSpec(network.input.shape)],
        autograph=False,
    )
