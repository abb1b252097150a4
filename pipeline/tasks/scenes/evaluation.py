"""Evaluates a scene export from encoded images: its metrics at the default threshold and over all thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data import gtsrb
from pipeline.data.class_names import match_class_names
from pipeline.data.diagnostics import InvalidImages, format_truncated_list
from pipeline.data.duplicates import has_training_overlap
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status, compute_calibration_error, compute_wilson_interval
from pipeline.tasks.scenes.data import gtsdb
from pipeline.tasks.scenes.data.annotations import Scene, remap_class_ids
from pipeline.tasks.scenes.data.dataset import DetectionDataset, count_signs_by_class
from pipeline.tasks.scenes.matching import (
    BACKGROUND_INDEX,
    UNKNOWN_INDEX,
    CocoMetrics,
    DetectionMatches,
    compute_coco_metrics,
    compute_confusion_matrix,
    compute_mean,
    match_detections,
)
from roadcraft.boxes import Detections
from roadcraft.concurrency import map_parallel
from roadcraft.errors import UserError
from serving.card import SceneCard, narrow_card
from serving.scenes import DEFAULT_MIN_CONFIDENCE, apply_threshold, unpack_detections

# A good model has at least this precision and recall, and their 95% intervals start at or above the lower bound.
_GOOD_PRECISION_AND_RECALL = 0.9
_GOOD_LOWER_BOUND = 0.8
_MIN_SIGN_COUNT = 10
# The many detections below this confidence are almost all false, and would understate the calibration error.
_MIN_CALIBRATION_CONFIDENCE = 0.05


@dataclass(frozen=True)
class DetectionCounts:
    """The labeled signs, and the true and false positives at the default confidence threshold. Each is [classes]."""

    signs: NDArray[np.int64]
    true_positives: NDArray[np.int64]
    false_positives: NDArray[np.int64]

    @property
    def errors(self) -> NDArray[np.int64]:
        """The false negatives plus the false positives of each class."""
        return self.signs - self.true_positives + self.false_positives

    @property
    def sign_count(self) -> int:
        return int(self.signs.sum())

    @property
    def true_positive_count(self) -> int:
        return int(self.true_positives.sum())

    @property
    def false_positive_count(self) -> int:
        return int(self.false_positives.sum())

    @property
    def detection_count(self) -> int:
        return self.true_positive_count + self.false_positive_count

    @property
    def precision(self) -> float | None:
        """The precision over all classes, or None if there is no detection."""
        return self.true_positive_count / self.detection_count if self.detection_count else None

    @property
    def recall(self) -> float | None:
        """The recall over all classes, or None if there is no sign."""
        return self.true_positive_count / self.sign_count if self.sign_count else None

    @property
    def recall_interval(self) -> tuple[float, float]:
        """The 95% interval of the recall. It needs at least one sign."""
        return compute_wilson_interval(self.true_positive_count / self.sign_count, self.sign_count)

    @property
    def status(self) -> Status:
        """BAD if detecting nothing would make no more errors, and UNKNOWN if there are too few signs to decide."""
        if self.sign_count and self.true_positive_count <= self.false_positive_count:
            return Status.BAD
        if self.sign_count < _MIN_SIGN_COUNT:
            return Status.UNKNOWN
        if self.true_positive_count < _GOOD_PRECISION_AND_RECALL * max(self.sign_count, self.detection_count):
            return Status.DOUBTFUL
        min_recall, _ = self.recall_interval
        min_precision, _ = compute_wilson_interval(
            self.true_positive_count / self.detection_count, self.detection_count
        )
        return Status.GOOD if min(min_recall, min_precision) >= _GOOD_LOWER_BOUND else Status.UNKNOWN


class ClassMapping(NamedTuple):
    """How a data set's classes correspond to a model's.

    Attributes:
        model_ids: The model's id of each of the data's classes, and further ids, in order, for those it lacks.
        unknown_names: The data's classes that the model lacks.
        is_by_number: Whether the data's class names are only numbers, which were assumed to be the model's ids.
    """

    model_ids: NDArray[np.int64]
    unknown_names: list[str]
    is_by_number: bool


class Outcomes(NamedTuple):
    """How many labeled signs were given a class, right or wrong, were reported as an unknown kind, and were missed."""

    classified: int
    unknown: int
    missed: int

    @classmethod
    def from_confusion_rows(cls, rows: NDArray[np.int64]) -> "Outcomes":
        totals = rows.sum(axis=0).tolist()
        return cls(sum(totals[:UNKNOWN_INDEX]), totals[UNKNOWN_INDEX], totals[BACKGROUND_INDEX])


@dataclass(frozen=True)
class SceneEvaluation:
    """The result of one export on one set of scenes. All class ids index `all_class_names`.

    Attributes:
        model_path: The export's directory.
        class_names: The model's classes.
        class_mapping: How the data's classes were mapped to them.
        scenes: The scenes, with their labels in the same pixels as the detections.
        detections: The evaluated detections of each scene, at any confidence.
        signs: What a client reports for each scene at the default threshold, including signs of an unknown kind.
        matches: `detections` matched to the labels, with each class as its own category.
        counts: The counts of the model's classes at the default threshold.
        coco_metrics: The average precisions of the model's classes.
        confusion: The result of `compute_confusion_matrix` for `signs`.
        category_average_precisions: By GTSDB category; empty unless each category has a sign.
        calibration_error: The expected calibration error, or None if there is no detection.
        has_training_overlap: Whether the model was trained on any of the scenes.
        invalid_images: The images that were left out.
    """

    model_path: Path
    class_names: Sequence[str]
    class_mapping: ClassMapping
    scenes: Sequence[Scene]
    detections: Sequence[Detections]
    signs: Sequence[Detections]
    matches: DetectionMatches
    counts: DetectionCounts
    coco_metrics: CocoMetrics
    confusion: NDArray[np.int64]
    category_average_precisions: dict[str, float]
    calibration_error: float | None
    has_training_overlap: bool
    invalid_images: InvalidImages

    @property
    def all_class_names(self) -> list[str]:
        """The model's classes, then the data's classes that the model lacks."""
        return [*self.class_names, *self.class_mapping.unknown_names]

    @property
    def category_map(self) -> float | None:
        """The mAP over GTSDB's categories, or None unless each has a sign."""
        return compute_mean(list(self.category_average_precisions.values()))

    @property
    def known_class_outcomes(self) -> Outcomes:
        """The outcomes of the labeled signs whose class the model has."""
        return Outcomes.from_confusion_rows(self.confusion[: len(self.class_names)])

    @property
    def unknown_class_outcomes(self) -> Outcomes:
        """The outcomes of the labeled signs whose class the model lacks."""
        return Outcomes.from_confusion_rows(self.confusion[len(self.class_names) : BACKGROUND_INDEX])

    @property
    def status(self) -> Status:
        return self.counts.status


def evaluate_scenes(model: ExportedModel, dataset: DetectionDataset) -> SceneEvaluation:
    """Runs `model` on every scene of `dataset`. Classes are matched by name, and those in both are evaluated.

    Raises:
        UserError: If the model has none of the data's classes.
    """
    class_names = narrow_card(model.card, SceneCard).class_names
    class_count = len(class_names)
    class_mapping = _map_classes(dataset.class_names, class_names)
    all_class_names = [*class_names, *class_mapping.unknown_names]

    def detect_scene(scene: Scene) -> tuple[Scene, Detections, Detections]:
        image = scene.load_image()
        rows, sign_confidences = unpack_detections(model.loaded_model.predict([image.encoded]))
        signs = apply_threshold(rows, sign_confidences, DEFAULT_MIN_CONFIDENCE)
        return remap_class_ids(scene, class_mapping.model_ids).rescale_labels(image.encoded_size), rows, signs

    scenes, rows, signs = zip(*map_parallel(detect_scene, dataset.scenes, chunk_size=1), strict=True)
    labels = [scene.labels for scene in scenes]
    region_class_ids = [scene.region_class_ids for scene in scenes]
    all_class_ids = np.arange(len(all_class_names))
    # A class that the data never labels may still appear in its images, so its detections are not evaluated.
    detections = [item.select_rows(np.isin(item.class_ids, class_mapping.model_ids)) for item in rows]
    matches = match_detections(labels, detections, all_class_ids, region_class_ids)
    confident = matches.filter_by_confidence(DEFAULT_MIN_CONFIDENCE)
    counts = DetectionCounts(
        signs=count_signs_by_class(scenes, class_count)[:class_count],
        true_positives=np.bincount(confident.category_ids[confident.is_correct], minlength=class_count),
        false_positives=np.bincount(confident.category_ids[~confident.is_correct], minlength=class_count),
    )
    precisions = compute_coco_metrics(labels, detections, len(all_class_names), region_class_ids).precisions
    return SceneEvaluation(
        model_path=model.path,
        class_names=class_names,
        class_mapping=class_mapping,
        scenes=scenes,
        detections=detections,
        signs=signs,
        matches=matches,
        counts=counts,
        coco_metrics=CocoMetrics({key: value for key, value in precisions.items() if key < class_count}),
        confusion=compute_confusion_matrix(
            labels, signs, class_mapping.model_ids, len(all_class_names), region_class_ids
        ),
        category_average_precisions=_compute_category_average_precisions(scenes, detections, all_class_names),
        calibration_error=_compute_match_calibration_error(matches),
        has_training_overlap=has_training_overlap(model.card, (scene.path for scene in scenes)),
        invalid_images=dataset.invalid_images,
    )


def _map_classes(data_names: Sequence[str], model_names: Sequence[str]) -> ClassMapping:
    class_count = len(model_names)
    model_ids = np.array(match_class_names(model_names, data_names), np.int64)
    is_by_number = all(map(str.isdecimal, data_names)) and bool((model_ids >= class_count).all())
    if is_by_number:
        numbers = [str(class_id) for class_id in range(class_count)]
        model_ids = np.array(match_class_names(numbers, data_names), np.int64)
    is_unknown = model_ids >= class_count
    if is_unknown.all():
        raise UserError(
            f"the model's classes ({format_truncated_list(model_names)}) are none of the data's "
            f"({format_truncated_list(data_names)})"
        )
    unknown_names = [data_names[class_id] for class_id in np.flatnonzero(is_unknown).tolist()]
    return ClassMapping(model_ids, unknown_names, is_by_number)


def _compute_match_calibration_error(matches: DetectionMatches) -> float | None:
    matches = matches.filter_by_confidence(_MIN_CALIBRATION_CONFIDENCE)
    return compute_calibration_error(matches.confidences, matches.is_correct) if len(matches.confidences) else None


def get_gtsdb_categories(class_names: Sequence[str]) -> NDArray[np.int64]:
    """Returns each class's index in `gtsdb.CATEGORIES`. All other classes form one more category."""
    category_ids_by_name = {
        gtsrb.CLASS_NAMES[class_id]: category_id
        for category_id, class_ids in enumerate(gtsdb.CATEGORIES.values())
        for class_id in class_ids
    }
    return np.array([category_ids_by_name.get(name, len(gtsdb.CATEGORIES)) for name in class_names])


def _compute_category_average_precisions(
    scenes: Sequence[Scene], detections: Sequence[Detections], class_names: Sequence[str]
) -> dict[str, float]:
    """Computes GTSDB's own metric, for which a detection needs only the correct category, not the exact class."""
    category_count = len(gtsdb.CATEGORIES)
    class_categories = get_gtsdb_categories(class_names)
    sign_class_ids = np.concatenate([scene.signs.class_ids for scene in scenes])
    sign_counts = np.bincount(class_categories[sign_class_ids], minlength=category_count)
    if not sign_counts[:category_count].all():
        return {}
    region_class_ids = [scene.region_class_ids for scene in scenes]
    matches = match_detections([scene.labels for scene in scenes], detections, class_categories, region_class_ids)
    return {
        category: matches.compute_average_precision(category_id, sign_counts[category_id])
        for category_id, category in enumerate(gtsdb.CATEGORIES)
    }
