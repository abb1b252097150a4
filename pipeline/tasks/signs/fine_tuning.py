"""Fine-tuning a sign classifier with --init_from, and the loss that prepares a network for it.

A new class is initialized by weight imprinting (Qi, Brown and Lowe 2018): its column of the head is the normalized
mean embedding of its images. The contrastive loss trains the embeddings to support that, using synthetic signs.
"""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.saved_model import Tensors
from pipeline.data.class_names import match_class_names
from pipeline.data.diagnostics import Diagnostic, format_truncated_list
from pipeline.synthetic.signs import OOD_LABEL
from pipeline.tasks.signs.augment import NO_PAIR
from pipeline.tasks.signs.data.dataset import ClassificationDataset
from pipeline.training.input_pipeline import disable_autotune, do_not_convert
from pipeline.training.model_factory import RestoredModel
from roadcraft.errors import UserError
from serving.card import SignCard, narrow_card, read_card

_IMPRINT_SCALE = 2.0
_IMPRINT_BIAS = -4.0
_MASKED_LOGIT = -1e4
_HEAD_LAYER_NAME = "prediction"
_MAX_IMPRINT_IMAGES_PER_CLASS = 32
_EMBEDDING_BATCH_SIZE = 128


def imprint_weights(embeddings: tf.Tensor) -> tf.Tensor:
    """Returns the head's kernel, [width, classes], for classes that have these `embeddings`, [classes, width]."""
    centered = embeddings - tf.reduce_mean(embeddings, axis=1, keepdims=True)
    return _IMPRINT_SCALE * tf.transpose(tf.math.l2_normalize(centered, axis=1, epsilon=1e-4))


def compute_contrastive_loss(targets: Tensors, outputs: Tensors) -> tf.Tensor:
    """Returns a loss per example, [n], that makes the embeddings separate classes which the head does not have.

    Each out-of-distribution synthetic sign in the batch acts as a class that was imprinted from that one image. The
    other view of its pair must select that class, and no other sign may.

    Args:
        targets: "class_id" and "pair", each [n].
        outputs: The embeddings as "features", [n, width], and the logits as "prediction", [n, classes].
    """
    embeddings = tf.cast(outputs["features"], tf.float32)
    pair_ids = tf.where(targets["class_id"] == OOD_LABEL, targets["pair"], float(NO_PAIR))
    is_candidate = (pair_ids >= 0) & ~tf.eye(tf.shape(pair_ids)[0], dtype=tf.bool)
    # The real classes count as one. Requiring the correct one again would undo the label smoothing.
    real_class_logit = tf.reduce_logsumexp(outputs["prediction"], axis=1, keepdims=True)
    imprinted_logits = tf.where(is_candidate, embeddings @ imprint_weights(embeddings) + _IMPRINT_BIAS, _MASKED_LOGIT)
    logits = tf.concat([real_class_logit, imprinted_logits], axis=1)
    is_target = tf.concat([targets["class_id"][:, None] >= 0, is_candidate & (pair_ids[:, None] == pair_ids)], axis=1)
    return -tf.reduce_sum(tf.cast(is_target, tf.float32) * tf.nn.log_softmax(logits), axis=1)


def align_class_ids(
    dataset: ClassificationDataset, base_names: Sequence[str], add_classes: bool
) -> ClassificationDataset:
    """Returns `dataset` with the base model's class ids, if `add_classes` is set or it has all of `base_names`.

    Otherwise `dataset` is returned unchanged, and its classes replace the base model's.

    Raises:
        UserError: If `add_classes` is set and `dataset` has no new class.
    """
    class_ids = match_class_names(base_names, dataset.class_names)
    if add_classes and max(class_ids) < len(base_names):
        raise UserError(
            f"--add_classes found no new class: the model already has {format_truncated_list(dataset.class_names)}. "
            "To fine-tune those, pass images of all of its classes and omit --add_classes"
        )
    has_all_base_classes = set(class_ids) >= set(range(len(base_names)))
    return dataset.prepend_classes(base_names) if add_classes or has_all_base_classes else dataset


class BaseClassifier:
    """The classes and the calibration of the export in `directory`, from which a run is fine-tuned."""

    def __init__(self, directory: Path) -> None:
        card = narrow_card(read_card(directory), SignCard)
        self.class_names = card.class_names
        self.confidence_threshold = card.confidence_threshold
        self.temperature = card.temperature

    def initialize_head(
        self, base_model: RestoredModel, network: keras.Model, dataset: ClassificationDataset
    ) -> list[Diagnostic]:
        """Copies the head's columns for known classes from `base_model` to `network`, and imprints the new ones.

        If `dataset` adds classes to the base model's, every layer but the head is frozen.

        Returns:
            Diagnostics about base classes that are dropped, and added classes that duplicate a base class.
        """
        base_ids = match_class_names(self.class_names, dataset.class_names)
        base_count = len(self.class_names)
        known_ids = {class_id: base_id for class_id, base_id in enumerate(base_ids) if base_id < base_count}
        base_model.copy_head_to(network, known_ids)
        diagnostics = self._report_dropped_classes(base_ids)
        new_ids = [class_id for class_id in np.unique(dataset.labels).tolist() if class_id not in known_ids]
        head = network.get_layer(_HEAD_LAYER_NAME)
        if new_ids:
            embeddings = _compute_mean_embeddings(base_model, dataset, new_ids)
            kernel, bias = head.get_weights()
            kernel[:, new_ids] = imprint_weights(embeddings)
            bias[new_ids] = _IMPRINT_BIAS
            head.set_weights([kernel, bias])
            if dataset.has_added_classes:
                base_logits = base_model.network.get_layer(_HEAD_LAYER_NAME)(embeddings)
                new_names = [dataset.class_names[class_id] for class_id in new_ids]
                diagnostics += self._report_duplicate_classes(new_names, base_logits)
        if dataset.has_added_classes:
            for layer in network.layers:
                layer.trainable = layer is head
        return diagnostics

    def _report_dropped_classes(self, kept_ids: Sequence[int]) -> list[Diagnostic]:
        dropped_names = [name for class_id, name in enumerate(self.class_names) if class_id not in kept_ids]
        if not dropped_names:
            return []
        message = (
            f"The data's classes replace those of --init_from, so it forgets {len(dropped_names)}: "
            f"{format_truncated_list(dropped_names, max_count=3)}."
        )
        return [Diagnostic(message, "--add_classes keeps them, with their ids.")]

    def _report_duplicate_classes(self, new_names: Sequence[str], base_logits: tf.Tensor) -> list[Diagnostic]:
        probabilities = tf.nn.softmax(base_logits / self.temperature).numpy()
        duplicates = [
            f"{name!r} as {self.class_names[row.argmax()]!r}"
            for name, row in zip(new_names, probabilities, strict=True)
            if row.max() >= self.confidence_threshold
        ]
        if not duplicates:
            return []
        message = f"The base model confidently classifies some added signs: {format_truncated_list(duplicates, '; ')}."
        return [Diagnostic(message, "It may now confuse them. If they are the same sign, omit the new class.")]


def _compute_mean_embeddings(
    base_model: RestoredModel, dataset: ClassificationDataset, class_ids: Sequence[int]
) -> NDArray[np.float32]:
    """Returns the mean input of the base model's head over a sample of each of `class_ids`: [classes, width]."""
    preprocessing = base_model.preprocessing
    backbone = keras.Model(base_model.network.input, base_model.network.get_layer(_HEAD_LAYER_NAME).input)
    rng = np.random.default_rng(0)
    indices_by_class = [
        rng.permutation(np.flatnonzero(dataset.labels == class_id))[:_MAX_IMPRINT_IMAGES_PER_CLASS]
        for class_id in class_ids
    ]
    encoded_images = [dataset.read_image(index) for index in np.concatenate(indices_by_class)]
    images = tf.data.Dataset.from_tensor_slices(encoded_images).map(do_not_convert(preprocessing.decode_and_resize))
    batches = disable_autotune(images.batch(_EMBEDDING_BATCH_SIZE))
    embeddings = np.concatenate([backbone(preprocessing.normalize(batch)) for batch in batches])
    boundaries = np.cumsum([len(indices) for indices in indices_by_class])[:-1]
    return np.array([class_embeddings.mean(axis=0) for class_embeddings in np.split(embeddings, boundaries)])
