"""The steering task's examples, loss, export and promotion rules."""

import math
from collections.abc import Callable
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
from pipeline.data.duplicates import compute_training_hashes
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.recipe import Recipe, restore_model_config
from pipeline.report.summary import EvaluationSummary
from pipeline.tasks.steering.augment import warp_frames
from pipeline.tasks.steering.calibration.calibrate import RigSource
from pipeline.tasks.steering.calibration.rig import Rig
from pipeline.tasks.steering.config import SteeringConfig, SteeringLossConfig
from pipeline.tasks.steering.data.discovery import has_model_car_format
from pipeline.tasks.steering.data.recording import CENTER, Recording
from pipeline.tasks.steering.data.takeovers import RowRole
from pipeline.tasks.steering.dataset import SteeringDataset
from pipeline.tasks.steering.description import describe_dataset
from pipeline.tasks.steering.evaluation import (
    RankingMetric,
    RecordingEvaluation,
    evaluate_on_recordings,
    find_regression,
)
from pipeline.tasks.steering.formatting import format_rig_difference
from pipeline.tasks.steering.models import SteeringExport
from pipeline.tasks.steering.outputs import PATH_UNITS, SteeringHead
from pipeline.tasks.steering.report import format_regression, summarize_recording_evaluation
from pipeline.tasks.steering.sampling import (
    PATH_STEP_COUNT,
    PATH_STEP_METERS,
    RowSplit,
    compute_curve_slowdown,
    compute_path_headings,
    compute_steering_labels,
    compute_throttle_range,
    split_rows,
)
from pipeline.training.input_pipeline import count_samples_per_epoch
from pipeline.training.model_factory import RestoredModel
from pipeline.training.task import Examples, PreviewConfig
from roadcraft.flags import replace_flags
from roadcraft.recording_writer import DriverType
from serving.card import CorrectionGains, ModelCard, SteeringCard, narrow_card, read_card

# The preview shows a frame with about this much steering, so that a flip changes its label.
_PREVIEW_STEERING = 0.2
_HUBER_DELTA = 0.3
# The export of recipes/steer-pretraining.flags.
_PRETRAINED_EXPORT = Path(__file__).with_name("pretrained")
# The calibrated values of these flags identify the rig of an interrupted run.
_RIG_FLAGS = ("focal_length", "horizon_row", "camera_height", "left_camera", "right_camera", "wheelbase", "full_lock")


class SteeringTask:
    """Implements `Task` for regressing the steering, and optionally the throttle and the path, from frames."""

    make_serving_function = staticmethod(make_serving_function)

    def __init__(self, dataset: SteeringDataset, recipe: Recipe[SteeringConfig]) -> None:
        config = recipe.task_config
        recording = dataset.recording
        rig = dataset.get_shared_rig()
        incidents = dataset.incidents if config.rows.skips_incidents else []
        split = split_rows(recording, recipe.sampling.validation_fraction, config.rows, incidents)
        self._dataset = dataset
        self._rig = rig
        self._is_validation = split.is_validation
        self._crop_rows = _get_inherited_crop_rows(recipe, rig) or config.crop.resolve_rows(rig)
        self._head = _build_head(recording.select(split.weights > 0), config.loss, rig)
        self._correction_images = recording.images[(recording.role == RowRole.CORRECTION) & (split.weights > 0), CENTER]
        self._is_synthetic = bool(np.all(recording.driver == DriverType.EXPERT))

        self.crop: Crop | None = Crop(rig.frame_size, self._crop_rows)
        self.dataset_summary = describe_dataset(dataset, recipe)
        self.output_count = self._head.column_count
        self.examples = _build_examples(recording, split, config, rig, self._head)
        self.training_hashes = compute_training_hashes(recording.images[split.weights > 0, CENTER])

        rig_flags = {name: getattr(rig, name) for name in _RIG_FLAGS}
        self.recipe = replace_flags(recipe, crop_rows=self._crop_rows, **rig_flags)
        self.pretrained_export = _find_pretrained_export(recipe)
        if self.pretrained_export and not recipe.sampling.samples_per_epoch:
            sample_count = count_samples_per_epoch(self.examples, recipe)
            self.recipe = replace_flags(self.recipe, samples_per_epoch=math.ceil(sample_count / 2))

    def initialize_head(self, base_model: RestoredModel, network: keras.Model) -> None:
        """Copies the steering and path columns. The throttle's is relative to one driver's range, so it starts anew."""
        base_columns = SteeringHead.from_card(narrow_card(base_model.card, SteeringCard)).columns
        column_mapping: dict[int, int] = {}
        for name, columns in self._head.columns.items():
            if name != "throttle" and name in base_columns:
                column_mapping.update(zip(columns, base_columns[name], strict=True))
        base_model.copy_head_to(network, column_mapping)

    def warp_batch(self, batch: Batch, sampler: RandomSampler, stage: Recipe[SteeringConfig]) -> Batch:
        poses = stage.task_config.poses.scale_to_rig(self._rig)
        return warp_frames(batch, sampler, stage.geometric, poses, self._rig, self._crop_rows)

    def compute_loss(self, targets: Tensors, outputs: Tensors) -> tf.Tensor:
        config = self.recipe.task_config.loss
        columns = self._head.split_prediction(outputs["prediction"])
        errors = columns["steering"][:, 0] - targets["steering"]
        loss = tf.square(errors)
        if config.pair_weight:
            loss += config.pair_weight * _compute_pair_loss(errors)
        if "throttle" in columns:
            loss += config.throttle_weight * _compute_pseudo_huber_loss(
                columns["throttle"], targets["throttle"][:, None]
            )
        if "path" in columns:
            loss += config.path_weight * _compute_pseudo_huber_loss(columns["path"], targets["path"] / PATH_UNITS)
        return loss

    def compute_validation_metrics(self, predictions: NDArray[Any]) -> dict[str, float]:
        recorded = self._dataset.recording.steering[self._is_validation]
        return {
            "validation_loss": float(np.mean((np.clip(predictions[:, 0], -1, 1) - recorded) ** 2)),
            "always_straight": float(np.mean(recorded**2)),
        }

    def write_assets(self, export: Path) -> None:
        """Writes nothing, because the export is the network alone."""

    def make_signatures(self, predict_validation_set: Callable[[], NDArray[Any]]) -> Signatures:
        return {
            "serving_default": lambda tensors: self._head.compute_outputs(tensors["prediction"]),
            "activations": lambda tensors: {name: values for name, values in tensors.items() if name != "prediction"},
        }

    def extend_card(self, card: ModelCard) -> SteeringCard:
        config = self.recipe.task_config
        poses = config.poses
        # A tub is from a model car even if its rig could not be measured, unless it has the simulator's cameras.
        is_from_simulator = self._dataset.main_calibration.source is RigSource.SIMULATOR
        is_from_model_car = not is_from_simulator and has_model_car_format(card.data)
        return SteeringCard(
            **msgspec.structs.asdict(card),
            **self._head._asdict(),
            rig=self._rig.to_json(),
            crop_rows=self._crop_rows,
            gains=CorrectionGains(
                poses.side_correction, poses.side_stiffening, poses.yaw_correction, config.loss.pair_weight
            ),
            full_scale=config.calibration.full_scale,
            is_on_board=self._rig.profile.is_on_board or is_from_model_car,
            is_synthetic=self._is_synthetic,
        )

    def evaluate(self, export: ExportedModel) -> RecordingEvaluation:
        return evaluate_on_recordings(SteeringExport(export), self._dataset, self._is_validation)

    def summarize(self, result: RecordingEvaluation) -> EvaluationSummary:
        return summarize_recording_evaluation(result)

    def find_conflict(self, current_model: ExportedModel) -> str | None:
        return find_card_conflict(self._rig, self._is_synthetic, narrow_card(current_model.card, SteeringCard))

    def find_regression(self, new_result: RecordingEvaluation, current_result: RecordingEvaluation) -> str | None:
        regression = find_regression(new_result, current_result)
        # The validation set cannot show what corrections gained, and a takeover outranks a cross-track error.
        is_cross_track = regression and regression.metric is RankingMetric.CROSS_TRACK_ERROR
        if is_cross_track and self.has_new_corrections(current_result.model.card):
            return None
        return format_regression(regression, self._rig) if regression else None

    def has_new_corrections(self, card: ModelCard | None) -> bool:
        hashes = compute_training_hashes(self._correction_images)
        return not set(hashes.split()) <= set(card.training_hashes.split() if card else ())

    def get_preview(self) -> PreviewConfig:
        indices = self.examples.validation_indices
        differences = np.abs(np.abs(self.examples.labels["steering"][indices]) - _PREVIEW_STEERING)
        top, bottom = self._crop_rows
        return PreviewConfig(
            candidates=indices[differences == differences.min()],
            size=(bottom - top, self._rig.width),
            layout="frames",
            format_caption=lambda targets: f"steer {targets['steering']:+.2f}",
        )


def find_card_conflict(rig: Rig, is_synthetic: bool, current_card: SteeringCard) -> str | None:
    """Returns a clause on why a model for `rig` cannot replace the current one, whatever its metrics, or None."""
    if is_synthetic and not current_card.is_synthetic:
        return "it was trained on generated laps, and the live model on real driving"
    current_rig = Rig.from_json(current_card.rig)
    # A car's first model is published without a verdict, often for a guessed rig, and must not block later ones.
    if current_card.is_on_board and current_card.status == "unknown" and rig.has_shape_of(current_rig):
        return None
    if difference := rig.find_difference(current_rig):
        return f"it is for another car or camera than the live model ({format_rig_difference(difference)})"
    return None


def _find_pretrained_export(recipe: Recipe[SteeringConfig]) -> Path | None:
    """Returns the included export if --pretrained applies: its weights fit only its own network and input."""
    if recipe.run.init_from or not recipe.task_config.initialization.pretrained:
        return None
    pretrained_config = replace(restore_model_config(read_card(_PRETRAINED_EXPORT)), dropout=recipe.model.dropout)
    return _PRETRAINED_EXPORT if recipe.model == pretrained_config else None


def _get_inherited_crop_rows(recipe: Recipe[SteeringConfig], rig: Rig) -> tuple[int, int] | None:
    """Returns the crop of the --init_from model if it is for the same rig and --crop_rows is empty."""
    if not recipe.run.init_from or recipe.task_config.crop.crop_rows:
        return None
    card = narrow_card(read_card(Path(recipe.run.init_from).expanduser()), SteeringCard)
    base_rig = Rig.from_json(card.rig)
    return card.crop_rows if base_rig.frame_size == rig.frame_size and not base_rig.find_difference(rig) else None


def _build_head(training_rows: Recording, config: SteeringLossConfig, rig: Rig) -> SteeringHead:
    has_path = config.path_weight and np.isfinite(training_rows.speed).any()
    throttle_range = compute_throttle_range(training_rows.throttle) if config.throttle_weight else None
    path_step_meters = round(PATH_STEP_METERS * rig.profile.longitudinal_scale, 3) if has_path else None
    curve_slowdown = None
    if throttle_range and path_step_meters:
        curve_slowdown = compute_curve_slowdown(throttle_range, compute_path_headings(training_rows, path_step_meters))
    return SteeringHead(throttle_range, path_step_meters, curve_slowdown)


def _build_examples(
    recording: Recording, split: RowSplit, config: SteeringConfig, rig: Rig, head: SteeringHead
) -> Examples:
    """Returns an example for each camera of each training row, and for the center camera of each validation row."""
    steering = recording.steering.copy()
    # The training rows are smoothed alone, so that no validation label leaks into them.
    training_rows = recording.select(split.is_training)
    steering[split.is_training] = compute_steering_labels(training_rows, config.rows.smoothing_seconds)
    for log_name, log_rig in recording.rigs.items():
        steering[recording.log_name == log_name] -= log_rig.steering_trim
    has_image = recording.images != ""
    has_image[:, 1:] &= config.rows.side_cameras
    is_example = has_image & (split.weights > 0)[:, None]
    is_example[:, CENTER] |= split.is_validation
    rows, cameras = np.nonzero(is_example)
    camera_counts = has_image.sum(axis=1)[rows]
    labels = {
        "steering": steering[rows],
        "camera_offset": rig.camera_offsets[cameras],
        # Without side cameras, warping alone must spread the car as far across the road.
        "extra_offset_variance": np.where(camera_counts > 1, 0, rig.camera_offsets.var()),
    }
    if head.throttle_range:
        labels["throttle"] = head.normalize_throttle(recording.throttle[rows])
    if head.path_step_meters:
        headings = np.full((len(recording), PATH_STEP_COUNT), np.nan)
        for mask in (split.is_training, split.is_validation):
            headings[mask] = compute_path_headings(recording.select(mask), head.path_step_meters)
        labels["path"] = headings[rows]
    weights = split.weights[rows] / camera_counts
    validation_indices = np.flatnonzero(split.is_validation[rows])
    partner_indices = _find_other_cameras(rows) if config.loss.pair_weight else None
    images = recording.images[is_example]
    return Examples(images, True, labels, weights, validation_indices, partner_indices)


def _find_other_cameras(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns [examples, 2]: the next two examples with the same value in the sorted `rows`, cyclically."""
    starts = np.searchsorted(rows, rows)[:, None]
    counts = np.searchsorted(rows, rows, side="right")[:, None] - starts
    return starts + (np.arange(len(rows))[:, None] - starts + (1, 2)) % counts


def _compute_pair_loss(errors: tf.Tensor) -> tf.Tensor:
    """Returns the squared difference between each example's error and its partner's.

    A driver's position on the road is a noisy guide to their steering, but that noise is the same for all cameras of a
    row. It cancels in the difference, which leaves the response to a real lateral offset.
    """
    pair_count = tf.shape(errors)[0] // 2
    differences = tf.square(errors[:pair_count] - errors[pair_count : 2 * pair_count])
    return tf.concat([differences, differences, tf.zeros_like(errors[2 * pair_count :])], axis=0)


def _compute_pseudo_huber_loss(predicted: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Returns the mean over the columns, which is the squared error while that is small. A NaN target costs 0."""
    error = predicted - tf.where(tf.math.is_nan(target), tf.stop_gradient(predicted), target)
    return tf.reduce_mean(2 * _HUBER_DELTA * (tf.sqrt(tf.square(error) + _HUBER_DELTA**2) - _HUBER_DELTA), axis=1)
