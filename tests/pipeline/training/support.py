"""A minimal task, and constructors for the training tests."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from model.saved_model import make_serving_function
from pipeline.augment import Batch
from pipeline.data.diagnostics import InvalidImages
from pipeline.evaluation.metrics import Status
from pipeline.recipe import Recipe, RunConfig
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.tasks.definition import NoFlags
from pipeline.tasks.registry import TASKS
from pipeline.training.distribution import Distribution
from pipeline.training.task import Examples, PreviewConfig
from pipeline.training.trainer import Trainer
from roadcraft.flags import replace_flags
from tests.support import encode_image

IMAGE_SIZE = (8, 8)


class BrightnessResult(NamedTuple):
    model_path: Path
    mse: float
    status: Status = Status.GOOD


class BrightnessTask:
    """Implements `Task` for regressing the mean brightness of tiny images, which trains in a few seconds.

    Args:
        pixels: The uint8 images, [images, 8, 8, 3]. They are both the training and the validation set.
        **flag_values: Changes to the recipe.
    """

    output_count = 1
    crop = None
    pretrained_export = None
    training_hashes = ""
    dataset_summary = DatasetSummary({}, {}, [], InvalidImages(), list)

    def __init__(self, pixels=None, **flag_values):
        if pixels is None:
            rng = np.random.default_rng(0)
            pixels = np.stack([rng.integers(0, high, (*IMAGE_SIZE, 3), np.uint8) for high in range(16, 256, 16)])
        defaults = {"input_size": IMAGE_SIZE, "widths": (2,), "batch_size": 4, "learning_rate": 0.01}
        blank_recipe = Recipe(run=RunConfig(task="brightness"), task_config=NoFlags())
        self.recipe = replace_flags(blank_recipe, **defaults | flag_values)
        self._brightness = pixels.mean(axis=(1, 2, 3)) / 255
        self.examples = Examples(
            images=np.array([encode_image(Image.fromarray(image)) for image in pixels], object),
            is_on_disk=False,
            labels={"brightness": self._brightness},
            weights=np.ones(len(pixels)),
            validation_indices=np.arange(len(pixels)),
        )

    def warp_batch(self, batch, sampler, stage):
        return Batch(tf.cast(batch.images, tf.float32), batch.labels)

    def compute_loss(self, targets, outputs):
        return tf.square(outputs["prediction"][:, 0] - targets["brightness"])

    def compute_mse(self, predictions):
        return float(np.mean((predictions[:, 0] - self._brightness) ** 2))

    def compute_validation_metrics(self, predictions):
        return {"validation_loss": self.compute_mse(predictions)}

    def make_serving_function(self, network, preprocessing):
        return make_serving_function(network, preprocessing)

    def write_assets(self, export):
        pass

    def make_signatures(self, predict_validation_set):
        return {"serving_default": lambda outputs: {"brightness": outputs["prediction"]}}

    def extend_card(self, card):
        return card

    def evaluate(self, export):
        return BrightnessResult(export.path, self.compute_mse(export.predict(self.examples.images, "brightness")))

    def summarize(self, result):
        return EvaluationSummary(
            result.model_path, {"mse": result.mse}, {}, "Evaluated.", result.status, [], InvalidImages(), list
        )

    def get_preview(self):
        return PreviewConfig(self.examples.validation_indices, IMAGE_SIZE, "frames", lambda targets: "brightness")


def build_task(recipe):
    """Returns the registered task of `recipe`, with the data that its --data names."""
    definition = TASKS[recipe.run.task]
    return definition.build_task(definition.read_training_data(recipe), recipe)


def make_distribution(precision="float32"):
    return Distribution(tf.distribute.get_strategy(), precision, "CPU")


def make_trainer(task, precision="float32"):
    return Trainer(task, make_distribution(precision))


def run_all_epochs(trainer):
    """Trains to the end, and returns the metrics of the epochs that it ran."""
    return list(trainer.run_epochs(lambda step_count: None))
