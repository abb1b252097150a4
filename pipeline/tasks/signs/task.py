"""The sign classification task as the trainer uses it, and the outputs of its exports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import msgspec
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.preprocessing import Crop
from model.saved_model import Signatures, Tensors, make_serving_function
from pipeline.augment import Batch, RandomSampler
from pipeline.conversion.formats import FileOutputs
from pipeline.data import gtsrb
from pipeline.data.duplicates import compute_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import compute_confidence_threshold, fit_temperature, log_softmax
from pipeline.recipe import Recipe
from pipeline.report.summary import EvaluationSummary
from pipeline.synthetic.signs import OOD_LABEL, SyntheticSigns, generate_backgrounds, generate_synthetic_signs
from pipeline.tasks.signs.augment import NO_CLASS, insert_synthetic_signs, warp_signs
from pipeline.tasks.signs.config import SignConfig
from pipeline.tasks.signs.data.dataset import ClassificationDataset
from pipeline.tasks.signs.evaluation import SignEvaluation, evaluate_classifier
from pipeline.tasks.signs.fine_tuning import BaseClassifier, align_class_ids, compute_contrastive_loss
from pipeline.tasks.signs.report import explain_live_conflict, summarize_dataset, summarize_evaluation
from pipeline.training.input_pipeline import compute_steps_per_epoch
from pipeline.training.model_factory import RestoredModel
from pipeline.training.task import Examples, PreviewConfig
from roadcraft.flags import replace_flags
from serving.card import ModelCard, SignCard, narrow_card

_MAX_EXTRA_NEGATIVE_WEIGHT = 4
_SAMPLES_PER_DESIGN = 20
_SHORT_RUN_DESIGN_COUNT = 1000
# Counted over one view of each design. All views together then take 200 MB.
_MAX_SYNTHETIC_PIXELS = 22_000_000
_SPECIAL_LABEL_CAPTIONS = {NO_CLASS: "no sign", OOD_LABEL: "out-of-distribution"}


class SignTask:
    """Implements `pipeline.training.task.Task` for classifying cropped traffic signs.

    Args:
        dataset: The labeled images, which the task splits into a training set and a validation set.
        recipe: The run's configuration.

    Raises:
        UserError: If `dataset` cannot be trained on.
    """

    crop: Crop | None = None
    pretrained_export: Path | None = None
    make_serving_function = staticmethod(make_serving_function)

    def __init__(self, dataset: ClassificationDataset, recipe: Recipe[SignConfig]) -> None:
        self._config = recipe.task_config.training
        self.dataset_summary = summarize_dataset(dataset)
        if recipe.run.init_from:
            self._base_classifier = BaseClassifier(Path(recipe.run.init_from).expanduser())
            dataset = align_class_ids(dataset, self._base_classifier.class_names, self._config.add_classes)
        self._class_names = dataset.class_names
        self.output_count = len(dataset.class_names)
        # When classes are added, only their columns of the head may change, so that nothing is forgotten.
        self.recipe = replace_flags(recipe, weight_decay=0.0) if dataset.has_added_classes else recipe

        validation_mask = dataset.make_validation_mask(recipe.sampling.validation_fraction)
        self._training_set = dataset.select_rows(~validation_mask)
        self._validation_set = dataset.select_rows(validation_mask)
        self.training_hashes = compute_training_hashes(self._training_set.images)
        counts = np.maximum(self._training_set.counts(), 1)
        self._class_weights = counts.max() / counts if self._config.class_weights else np.ones(len(counts))
        mirrored_ids = _find_mirrored_class_ids(self._class_names)
        self.examples = Examples(
            images=dataset.images,
            is_on_disk=dataset.is_on_disk,
            labels={"class_id": dataset.labels, "mirrored_class_id": mirrored_ids[dataset.labels]},
            weights=np.where(validation_mask, 0, counts[dataset.labels] ** -self._config.class_balance),
            validation_indices=np.flatnonzero(validation_mask),
        )

        input_size = recipe.model.input_size
        self._backgrounds = tf.constant(generate_backgrounds(input_size))
        design_count = _compute_design_count(recipe, compute_steps_per_epoch(self.examples, recipe))
        synthetic = generate_synthetic_signs(self._class_names, input_size, design_count)
        self._synthetic_signs = SyntheticSigns(tf.constant(synthetic.images), tf.constant(synthetic.class_ids))

    def initialize_head(self, base_model: RestoredModel, network: keras.Model) -> None:
        """Initializes the head of `network` from `base_model`, and adds any diagnostics to `dataset_summary`."""
        diagnostics = self._base_classifier.initialize_head(base_model, network, self._training_set)
        diagnostics += self.dataset_summary.diagnostics
        self.dataset_summary = replace(self.dataset_summary, diagnostics=diagnostics)

    def warp_batch(self, batch: Batch, sampler: RandomSampler, stage: Recipe[SignConfig]) -> Batch:
        """Mixes synthetic signs into `batch` and applies `warp_signs`, with the augmentations of `stage`."""
        config = stage.task_config.augmentation
        class_ids = tf.cast(batch.labels["class_id"], tf.int32)
        class_flags = {
            label: tf.gather(tf.constant([name in names for name in self._class_names], tf.float32), class_ids)
            for label, names in (
                ("upright_only", gtsrb.UPRIGHT_ONLY_CLASSES),
                ("may_be_amber", gtsrb.RED_RIMMED_CLASSES),
            )
        }
        batch = batch._replace(labels=batch.labels | class_flags)
        if config.synthetic_fraction:
            batch = insert_synthetic_signs(batch, sampler, config.synthetic_fraction, self._synthetic_signs)
        return warp_signs(batch, sampler, stage.geometric, config, self._backgrounds)

    def compute_loss(self, targets: Tensors, outputs: Tensors) -> tf.Tensor:
        """Returns each example's weighted cross-entropy, plus the window and contrastive losses where they apply."""
        one_hot = tf.one_hot(tf.cast(targets["class_id"], tf.int32), self.output_count)
        has_sign = tf.cast(targets["class_id"] != NO_CLASS, tf.float32)
        # The probability that smoothing takes from the true class is spread uniformly. With no class, all of it is.
        soft_labels = one_hot * (1 - self._config.label_smoothing)
        soft_labels += (1 - tf.reduce_sum(soft_labels, axis=1, keepdims=True)) / self.output_count
        weights = 1 + tf.reduce_sum(one_hot * tf.constant(self._class_weights - 1, tf.float32), axis=1)
        if self._training_set.has_added_classes:
            base_count = self._training_set.base_class_count
            base_logits, added_logits = tf.split(outputs["prediction"], [base_count, -1], axis=1)
            outputs = {"prediction": tf.concat([tf.stop_gradient(base_logits), added_logits], axis=1)}
            weights *= tf.where(targets["class_id"] < base_count, self._compute_negative_weight(), 1.0)
        loss = weights * tf.nn.softmax_cross_entropy_with_logits(soft_labels, outputs["prediction"])
        if "window" in outputs:
            window_error = tf.reduce_sum(tf.square(outputs["window"][:, :4] - targets["window"]), axis=1)
            loss += self._config.window_loss_weight * has_sign * window_error
        if "pair" in targets and "features" in outputs:
            loss += compute_contrastive_loss(targets, outputs)
        return loss

    def _compute_negative_weight(self) -> float:
        """Returns the loss weight of the examples that belong to no added class.

        It grows with the added classes' fraction of the batches. Otherwise those would attract every similar sign.
        """
        is_added = self.examples.labels["class_id"] >= self._training_set.base_class_count
        return 1 + _MAX_EXTRA_NEGATIVE_WEIGHT * float(np.average(is_added, weights=self.examples.weights))

    def compute_validation_metrics(self, predictions: NDArray[Any]) -> dict[str, float]:
        """Returns the loss and the accuracy of `predictions`, the logits for the validation set."""
        labels = self._validation_set.labels
        # The loss is taken after calibration, as in the export. Otherwise it mostly measures the label smoothing.
        log_probabilities = log_softmax(predictions / fit_temperature(predictions, labels))
        return {
            "validation_loss": float(-log_probabilities[np.arange(len(labels)), labels].mean()),
            "validation_accuracy": float(np.mean(predictions.argmax(axis=1) == labels)),
        }

    def write_assets(self, export: Path) -> None:
        """Writes nothing, because the export is the network alone."""

    def make_signatures(self, predict_validation: Callable[[], NDArray[Any]]) -> Signatures:
        """Calibrates the model on the logits that `predict_validation` returns, and returns the export's signatures."""
        self._temperature, self._confidence_threshold = self._calibrate_confidence(predict_validation)
        return make_sign_signatures(self._class_names, self._temperature, self._confidence_threshold)

    def _calibrate_confidence(self, predict_validation: Callable[[], NDArray[Any]]) -> tuple[float, float]:
        """Returns the temperature and the confidence threshold."""
        if self._training_set.has_added_classes:
            # A few new images must not override a calibration that was fitted on thousands.
            return self._base_classifier.temperature, self._base_classifier.confidence_threshold
        logits = predict_validation()
        temperature = fit_temperature(logits, self._validation_set.labels)
        confidence = np.exp(log_softmax(logits / temperature).max(axis=1))
        has_outlier_exposure = len(self._synthetic_signs.class_ids) > 0
        return temperature, compute_confidence_threshold(confidence, has_outlier_exposure=has_outlier_exposure)

    def extend_card(self, card: ModelCard) -> SignCard:
        """Returns `card` with the class names and the calibration that `make_signatures` fitted."""
        return SignCard(
            **msgspec.structs.asdict(card),
            class_names=self._class_names,
            # Rounded to float32, as the graph holds them.
            temperature=float(np.float32(self._temperature)),
            confidence_threshold=float(np.float32(self._confidence_threshold)),
        )

    def evaluate(self, export: ExportedModel) -> SignEvaluation:
        """Evaluates `export` on the validation images of the classes that it has."""
        class_count = len(narrow_card(export.card, SignCard).class_names)
        return evaluate_classifier(export, self._validation_set.select_rows(self._validation_set.labels < class_count))

    def summarize(self, result: SignEvaluation) -> EvaluationSummary:
        """Formats `result` for the terminal, the card and the report."""
        return summarize_evaluation(result, self.recipe.task_config.report.image_paths)

    def find_conflict(self, live: ExportedModel) -> str | None:
        """Returns why this task's classes do not allow replacing `live`, or None if they do."""
        return explain_live_conflict(self._validation_set, narrow_card(live.card, SignCard).class_names)

    def find_regression(self, new_result: SignEvaluation, current_result: SignEvaluation) -> str | None:
        """Compares on the current model's classes only, so that an added class cannot offset errors in those."""
        current_count = sum(current_result.correct_by_class)
        new_count = sum(new_result.correct_by_class[: len(current_result.correct_by_class)])
        return f"{new_count:,} images correct against {current_count:,}" if new_count < current_count else None

    def has_new_corrections(self, card: ModelCard) -> bool:
        return False

    def get_preview(self) -> PreviewConfig:
        """Returns the validation examples that best show the augmentations, and how to caption them."""
        indices = self.examples.validation_indices
        class_ids = self.examples.labels["class_id"][indices]
        mirrored_ids = self.examples.labels["mirrored_class_id"][indices]
        # Best is a sign that mirroring turns into another class, then a symmetric one.
        ranks = np.select([mirrored_ids == NO_CLASS, mirrored_ids == class_ids], [2, 1], default=0)

        def format_caption(targets: dict[str, Any]) -> str:
            class_id = int(targets["class_id"])
            return _SPECIAL_LABEL_CAPTIONS.get(class_id) or self._class_names[class_id]

        return PreviewConfig(indices[ranks == ranks.min()], self.recipe.model.input_size, "signs", format_caption)


def make_sign_signatures(class_names: Sequence[str], temperature: float, confidence_threshold: float) -> Signatures:
    """Returns the "serving_default" and "ranking" signatures of an export whose logits are divided by `temperature`."""

    def serving_default(outputs: Tensors) -> Tensors:
        probabilities = tf.nn.softmax(outputs["prediction"] / temperature)
        class_id = tf.argmax(probabilities, axis=1)
        return {
            "class_id": class_id,
            "label": tf.gather(tf.constant(class_names), class_id),
            "confidence": tf.reduce_max(probabilities, axis=1),
            "probabilities": probabilities,
        }

    def ranking(outputs: Tensors) -> Tensors:
        # These are in one response, so that a client never pairs one version's names with another's probabilities.
        return {
            "probabilities": serving_default(outputs)["probabilities"],
            "class_names": tf.constant(class_names),
            "sure_above": tf.constant([confidence_threshold], tf.float32),
        }

    return {"serving_default": serving_default, "ranking": ranking}


def make_file_outputs(card: SignCard) -> FileOutputs:
    """Returns the outputs of a model that is converted to a single file: the calibrated probabilities."""
    return FileOutputs(lambda logits: {"probabilities": keras.ops.softmax(logits / card.temperature)}, card.class_names)


def _find_mirrored_class_ids(class_names: Sequence[str]) -> NDArray[np.int64]:
    """Returns the id of each class's mirror image, or NO_CLASS if that is not among `class_names`."""
    ids_by_name: dict[str | None, int] = {name: class_id for class_id, name in enumerate(class_names)}
    return np.array([ids_by_name.get(gtsrb.MIRRORED_CLASSES.get(name), NO_CLASS) for name in class_names])


def _compute_design_count(recipe: Recipe[SignConfig], steps_per_epoch: int) -> int:
    """Returns the number of synthetic sign designs that a run of `recipe` needs."""
    fraction_sum = sum(stage.task_config.augmentation.synthetic_fraction for stage in recipe.get_epoch_recipes())
    sample_count = fraction_sum * steps_per_epoch * recipe.optimization.batch_size
    design_count = math.ceil(max(sample_count / _SAMPLES_PER_DESIGN, min(sample_count / 2, _SHORT_RUN_DESIGN_COUNT)))
    return min(design_count, _MAX_SYNTHETIC_PIXELS // math.prod(recipe.model.input_size))
