"""Training of the scene task: its examples, its loss, its export and its publishing rules."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import msgspec
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.detector import BOX_OUTPUT_COUNT, DetectorOutputs, compute_box_error
from model.preprocessing import Crop, Preprocessing
from model.saved_model import ServingFunction, Signatures, Tensors
from pipeline.augment import Batch, RandomSampler
from pipeline.data.class_names import find_class_conflict
from pipeline.data.duplicates import compute_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import Recipe
from pipeline.report.page import select_evenly
from pipeline.report.summary import EvaluationSummary
from pipeline.tasks.scenes.augment import assign_cell_targets, warp_tiles
from pipeline.tasks.scenes.config import SceneConfig, TilingConfig
from pipeline.tasks.scenes.data.annotations import Scene
from pipeline.tasks.scenes.data.dataset import DetectionDataset
from pipeline.tasks.scenes.evaluation import SceneEvaluation, evaluate_scenes
from pipeline.tasks.scenes.head_fitting import fit_head
from pipeline.tasks.scenes.inference import SceneModel, make_proposal_function
from pipeline.tasks.scenes.report import summarize_dataset, summarize_evaluation
from pipeline.tasks.scenes.tiles import SceneTile, crop_tiles
from pipeline.training.model_factory import RestoredModel, restore_model
from pipeline.training.task import Examples, PreviewConfig
from roadcraft.concurrency import map_parallel
from serving.card import CandidateConfig, ClassifierOrigin, ModelCard, SceneCard, SignCard, narrow_card

_NEGATIVE_LOSS_WEIGHT = 4.0
_BOX_LOSS_WEIGHT = 1.0
_CLASS_LOSS_WEIGHT = 0.1

# The fraction of the tiles that are cropped around signs. --sign_share sets how often those are sampled.
_SIGN_TILE_FRACTION = 0.25
_MAX_TILES_PER_SIGN = 40
_MAX_VALIDATION_SCENES = 100
_VALIDATION_TILES_PER_SIGN = 4
_VALIDATION_BACKGROUND_TILES = 8
# With 0, classes are sampled at their frequency in the data; with 1, uniformly.
_CLASS_BALANCE_EXPONENT = 0.5

# Each coarser level of the pyramid has a quarter of the cells, and so of the false positives. A large box therefore
# needs less evidence.
_EXPORT_CANDIDATES = CandidateConfig(min_logit=-0.7, size_bonus=0.7)
# The head is also fitted on weaker candidates, which are too slow to serve but show what clutter is mistaken for.
_FITTING_MIN_LOGIT = -1.4


def compute_detection_loss(targets: Tensors, prediction: tf.Tensor) -> tf.Tensor:
    """Returns the loss of each tile, [batch], given the targets of `assign_cell_targets`.

    Objectness has a focal loss (Lin et al. 2017), so that the many easy cells do not outweigh the few hard ones.
    That of a negative cell is bounded, so that a sign that the data leaves unlabeled does not unlearn its whole kind.
    Boxes have an L1 loss relative to their size, and classes cross-entropy.
    """
    outputs = DetectorOutputs.from_prediction(prediction)
    probabilities = tf.sigmoid(outputs.objectness_logits)
    objectness_loss = (1 - probabilities) * tf.nn.softplus(-outputs.objectness_logits)
    negative_loss = _NEGATIVE_LOSS_WEIGHT * tf.square(probabilities) * probabilities
    box_loss = compute_box_error(outputs.box_deltas, targets["box_deltas"])
    # Only cells with a class are gathered: cross-entropy at every cell would take longer than the network.
    labeled_cells = tf.where((targets["positive_weight"] > 0) & (targets["class_id"] >= 0))
    class_ids = tf.cast(tf.gather_nd(targets["class_id"], labeled_cells), tf.int32)
    class_logits = tf.gather_nd(outputs.class_logits, labeled_cells)
    cross_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(class_ids, class_logits)
    class_loss = tf.scatter_nd(labeled_cells, cross_entropy, tf.shape(probabilities, tf.int64))
    positive_loss = objectness_loss + _BOX_LOSS_WEIGHT * box_loss + _CLASS_LOSS_WEIGHT * class_loss
    return tf.reduce_sum(targets["positive_weight"] * positive_loss + targets["negative_mask"] * negative_loss, [1, 2])


def _compute_sampling_weights(
    tiles: Sequence[SceneTile], class_counts: NDArray[np.int64], sign_fraction: float
) -> NDArray[np.float64]:
    """Returns the probability of sampling each tile. The sign tiles sum to `sign_fraction`, and favor rare classes."""
    is_background = np.array([tile.sign_class_id is None for tile in tiles])
    class_ids = np.array([tile.sign_class_id or 0 for tile in tiles])
    sign_weights = np.where(is_background, 0, np.maximum(class_counts, 1)[class_ids] ** -_CLASS_BALANCE_EXPONENT)
    sign_probabilities = sign_fraction * sign_weights / sign_weights.sum()
    background_probabilities = (1 - sign_fraction) * is_background / is_background.sum()
    return sign_probabilities + background_probabilities


def _stack_labels(tiles: Sequence[SceneTile]) -> dict[str, NDArray[Any]]:
    """Returns the labels of `tiles` in the form that `warp_tiles` takes."""
    left, top, right, bottom = np.moveaxis(np.stack([tile.labels.boxes for tile in tiles]), -1, 0)
    return {
        "x": left + right - 1,
        "y": top + bottom - 1,
        "width": right - left,
        "height": bottom - top,
        "class_id": np.stack([tile.labels.class_ids for tile in tiles]),
    }


def _compute_dataset_digest(dataset: DetectionDataset) -> str:
    """Returns a SHA-256 digest of the images' content, their labels and their splits."""
    scenes = [(scene.digest, scene.labels.boxes.tolist(), scene.labels.class_ids.tolist()) for scene in dataset.scenes]
    return hashlib.sha256(json.dumps([scenes, dataset.in_validation_split.tolist()]).encode()).hexdigest()


class SceneTask:
    """Trains a detector on tiles, and exports it with a sign classifier. It implements `pipeline.training.task.Task`.

    Args:
        dataset: The training split, from which the validation and the calibration scenes are held out.
        sign_model_path: The sign export that classifies the detector's candidates.
        recipe: The training flags.
    """

    crop: Crop | None = None
    pretrained_export: Path | None = None

    def __init__(self, dataset: DetectionDataset, sign_model_path: Path, recipe: Recipe[SceneConfig]) -> None:
        self.recipe = recipe
        self.output_count = BOX_OUTPUT_COUNT + len(dataset.class_names)
        self._class_names = dataset.class_names
        self._tile_shape = recipe.model.input_size
        self._classifier = restore_model(sign_model_path)
        self._classifier_card = narrow_card(self._classifier.card, SignCard)
        # The head of other classes is fitted on the data's own crops, from which blurring would only remove detail.
        has_known_classes = set(dataset.class_names) <= set(self._classifier_card.class_names)
        self._candidates = msgspec.structs.replace(_EXPORT_CANDIDATES, blurs_large_crops=has_known_classes)
        self.dataset_summary = summarize_dataset(dataset)

        validation_mask = dataset.compute_validation_mask(recipe.sampling.validation_fraction)
        self._validation_set = dataset.select_scenes(validation_mask)
        fitted_set = dataset.select_scenes(~validation_mask)
        calibration_mask = fitted_set.compute_calibration_mask()
        self._calibration_set = fitted_set.select_scenes(calibration_mask)
        self._training_set = fitted_set.select_scenes(~calibration_mask)
        self.training_hashes = compute_training_hashes(scene.path for scene in fitted_set.scenes)
        self._upscale = dataset.upscale
        self.examples = self._build_examples(recipe.task_config.tiling, _compute_dataset_digest(dataset))
        validation_labels = {
            name: tf.constant(values[self.examples.validation_indices], tf.float32)
            for name, values in self.examples.labels.items()
        }
        self._validation_targets = assign_cell_targets(validation_labels, self._tile_shape)

    def _crop_scenes(
        self, scenes: Sequence[Scene], tiles_per_sign: int, background_tile_count: int, synthetic_fraction: float = 0
    ) -> list[SceneTile]:
        tiles_by_scene = map_parallel(
            lambda scene: crop_tiles(
                scene, self._tile_shape, tiles_per_sign, background_tile_count, synthetic_fraction, self._upscale
            ),
            scenes,
            chunk_size=4,
        )
        return [tile for scene_tiles in tiles_by_scene for tile in scene_tiles]

    def _build_examples(self, config: TilingConfig, source_digest: str) -> Examples:
        scenes = self._training_set.scenes
        class_counts = self._training_set.class_counts
        sign_tile_count = config.tile_count * _SIGN_TILE_FRACTION
        tiles_per_sign = int(np.clip(sign_tile_count / class_counts.sum(), 1, _MAX_TILES_PER_SIGN))
        background_tile_count = max(1, int(config.tile_count * (1 - _SIGN_TILE_FRACTION) / len(scenes)))
        training_tiles = self._crop_scenes(scenes, tiles_per_sign, background_tile_count, config.synthetic_fraction)
        weights = _compute_sampling_weights(training_tiles, class_counts, config.sign_fraction)

        scene_indices = select_evenly(np.flatnonzero(self._validation_set.sign_counts), _MAX_VALIDATION_SCENES)
        validation_scenes = [self._validation_set.scenes[index] for index in scene_indices]
        validation_tiles = self._crop_scenes(
            validation_scenes, _VALIDATION_TILES_PER_SIGN, _VALIDATION_BACKGROUND_TILES
        )

        tiles = training_tiles + validation_tiles
        return Examples(
            images=np.array([tile.jpeg for tile in tiles], object),
            is_on_disk=False,
            labels=_stack_labels(tiles),
            weights=np.pad(weights, (0, len(validation_tiles))),
            validation_indices=np.arange(len(training_tiles), len(tiles)),
            source_digest=source_digest,
        )

    def initialize_head(self, base_model: RestoredModel, network: keras.Model) -> None:
        """Copies the box outputs of `base_model`, and its outputs for the classes that have the same name."""
        base_names = narrow_card(base_model.card, SceneCard).class_names
        base_columns = {column: column for column in range(BOX_OUTPUT_COUNT)}
        for class_id, name in enumerate(self._class_names):
            if name in base_names:
                base_columns[BOX_OUTPUT_COUNT + class_id] = BOX_OUTPUT_COUNT + base_names.index(name)
        base_model.copy_head_to(network, base_columns)

    def warp_batch(self, batch: Batch, sampler: RandomSampler, stage: Recipe[SceneConfig]) -> Batch:
        return warp_tiles(batch, sampler, stage.geometric)

    def compute_loss(self, targets: Tensors, outputs: Tensors) -> tf.Tensor:
        return compute_detection_loss(targets, outputs["prediction"])

    def compute_validation_metrics(self, predictions: NDArray[Any]) -> dict[str, float]:
        return {"validation_loss": float(np.mean(compute_detection_loss(self._validation_targets, predictions)))}

    def make_serving_function(self, network: keras.Model, preprocessing: Preprocessing) -> ServingFunction:
        """Fits the head to the trained `network`, and returns the two-stage function of encoded images."""
        fitting_candidates = msgspec.structs.replace(self._candidates, min_logit=_FITTING_MIN_LOGIT)
        head = fit_head(
            make_proposal_function(network, self._classifier, self._upscale, fitting_candidates),
            training_scenes=self._training_set.scenes,
            calibration_scenes=self._calibration_set.scenes,
            class_names=self._class_names,
            classifier_card=self._classifier_card,
        )
        compute_proposals = make_proposal_function(network, self._classifier, self._upscale, self._candidates)
        self._model = SceneModel(compute_proposals, self._classifier, head, self._class_names)
        return self._model.detect_request

    def write_assets(self, export: Path) -> None:
        self._model.write_second_stage(export)

    def make_signatures(self, predict_validation_set: Callable[[], NDArray[Any]]) -> Signatures:
        """Returns one signature, which passes on the serving function's outputs unchanged."""
        return {"serving_default": dict}

    def extend_card(self, card: ModelCard) -> SceneCard:
        classifier_card = self._classifier_card
        return SceneCard(
            **msgspec.structs.asdict(card),
            class_names=self._class_names,
            sign_model=ClassifierOrigin(classifier_card.created, classifier_card.data, classifier_card.parameter_count),
            upscale=self._upscale,
            candidates=self._candidates,
        )

    def evaluate(self, export: ExportedModel) -> SceneEvaluation:
        return evaluate_scenes(export, self._validation_set)

    def summarize(self, result: SceneEvaluation) -> EvaluationSummary:
        return summarize_evaluation(result)

    def find_conflict(self, current_model: ExportedModel) -> str | None:
        return find_class_conflict(self._class_names, narrow_card(current_model.card, SceneCard).class_names)

    def find_regression(self, new_result: SceneEvaluation, current_result: SceneEvaluation) -> str | None:
        """Compares errors in the current model's classes only, so that an added class cannot compensate for them."""
        current_errors = current_result.counts.errors
        error_count = new_result.counts.errors[: len(current_errors)].sum()
        return (
            f"{error_count:,} errors against {current_errors.sum():,}" if error_count > current_errors.sum() else None
        )

    def has_new_corrections(self, card: ModelCard) -> bool:
        return False

    def get_preview(self) -> PreviewConfig:
        """Selects the validation tiles that have a sign near their center, or all of them if none has."""

        def format_caption(targets: dict[str, Any]) -> str:
            sign_count = round(float(targets["positive_weight"].sum()))
            return f"{sign_count} to detect" if sign_count else "nothing to detect"

        indices = self.examples.validation_indices
        first_box = {name: values[indices, 0] for name, values in self.examples.labels.items()}
        has_central_sign = (first_box["class_id"] >= 0) & (np.hypot(first_box["x"], first_box["y"]) < 0.5)
        if has_central_sign.any():
            indices = indices[has_central_sign]
        return PreviewConfig(indices, self._tile_shape, "signs", format_caption)
