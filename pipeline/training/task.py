"""The interface between a task and the shared training code."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.preprocessing import Crop, Preprocessing
from model.saved_model import ServingFunction, Signatures, Tensors
from pipeline.augment import Batch, RandomSampler
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status
from pipeline.recipe import Recipe
from pipeline.report.page import Layout
from pipeline.report.summary import DatasetSummary, EvaluationSummary
from pipeline.training.model_factory import RestoredModel
from serving.card import ModelCard


@dataclass(frozen=True)
class Examples:
    """A task's training and validation examples, as parallel arrays."""

    images: NDArray[np.object_]  # file paths if `is_on_disk`, otherwise encoded image bytes
    is_on_disk: bool
    labels: dict[str, NDArray[Any]]  # each [examples, ...], as `Task.warp_batch` takes them
    weights: NDArray[np.float64]  # relative sampling probabilities; 0 excludes an example from training
    validation_indices: NDArray[np.int64]
    # [examples, candidates]. If given, the second half of each batch has one candidate for each example of the first
    # half, with the same random augmentations, so that a loss can compare them.
    partner_indices: NDArray[np.int64] | None = None
    # Identifies the data, if the examples are generated from it. Their own bytes vary with the libraries and the CPU.
    source_digest: str | None = None


class PreviewConfig(NamedTuple):
    """How the report previews each augmentation."""

    candidates: NDArray[np.int64]  # indices of examples whose labels make an augmentation's effect visible
    size: tuple[int, int]  # height and width in pixels
    layout: Layout
    format_caption: Callable[[dict[str, Any]], str]  # takes one example's targets


class EvaluationResult(Protocol):
    """A task's metrics of one export on the validation set: numbers and enums, without text."""

    @property
    def status(self) -> Status: ...


ResultT = TypeVar("ResultT", bound=EvaluationResult)


class Task(Protocol[ResultT]):
    """One task's data, loss, export and evaluation for a single training run."""

    recipe: Recipe[Any]  # with the flags that depend on the data resolved
    examples: Examples
    output_count: int  # the width of the network's "prediction" output
    crop: Crop | None
    pretrained_export: Path | None  # has the initial weights, if not --init_from
    dataset_summary: DatasetSummary
    training_hashes: str  # of the training images, for the card

    def initialize_head(self, base_model: RestoredModel, network: keras.Model, /) -> None:
        """Initializes the head of `network` for fine-tuning. Its other weights are already those of `base_model`."""

    def warp_batch(self, batch: Batch, sampler: RandomSampler, stage: Recipe[Any], /) -> Batch:
        """Applies the geometric augmentations of `stage`, and converts the labels to the loss's targets."""

    def compute_loss(self, targets: Tensors, outputs: Tensors, /) -> tf.Tensor:
        """Returns the loss of each example: [batch]."""

    def compute_validation_metrics(self, predictions: NDArray[Any], /) -> dict[str, float]:
        """Returns one epoch's metrics from the predictions on the validation set.

        "validation_loss" is required. The report gives every other "validation_NAME" its own chart, and plots the
        remaining keys as baselines in the loss chart.
        """

    def make_serving_function(self, network: keras.Model, preprocessing: Preprocessing, /) -> ServingFunction:
        """Returns the function with which the export runs `network` on a request's images."""

    def write_assets(self, export: Path, /) -> None:
        """Writes the files that rebuild what `make_serving_function` added to the network, into the new `export`."""

    def make_signatures(self, predict_validation_set: Callable[[], NDArray[Any]], /) -> Signatures:
        """Returns the export's signatures. `predict_validation_set` runs the exported weights, for calibration."""

    def extend_card(self, card: ModelCard, /) -> ModelCard:
        """Returns `card` as the task's card type. It is called after `make_signatures`."""

    def evaluate(self, export: ExportedModel, /) -> ResultT:
        """Evaluates `export` on the validation set, from encoded images."""

    def summarize(self, result: ResultT, /) -> EvaluationSummary:
        """Formats `result` for the terminal, the card and the report."""

    def find_conflict(self, current_model: ExportedModel, /) -> str | None:
        """Returns a clause on why the new model cannot replace `current_model` whatever its metrics, or None."""

    def find_regression(self, new_result: ResultT, current_result: ResultT, /) -> str | None:
        """Returns a phrase with the deciding metric of both results if the new model is worse, and otherwise None."""

    def has_new_corrections(self, card: ModelCard, /) -> bool:
        """Returns whether the training set has a person's corrections that the model of `card` was not trained on."""

    def get_preview(self) -> PreviewConfig:
        """Returns how the report previews this task's augmentations."""


def build_preprocessing(task: Task[Any]) -> Preprocessing:
    """Returns the preprocessing that the task's recipe specifies, without dataset statistics."""
    config = task.recipe.model
    return Preprocessing(config.input_size, task.crop, config.color_space, config.scaling)
