"""Matches detections to labels, and computes average precision and the confusion matrix.

Matching and `compute_coco_metrics` follow COCO's definitions, and the tests compare them with pycocotools.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL
from roadcraft.boxes import Detections, compute_areas, compute_intersection_areas, compute_iou
from serving.tracking import UNKNOWN_CLASS_ID

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
# The last row and column of a confusion matrix.
BACKGROUND_INDEX = -1
# Its column for detections of an unknown kind.
UNKNOWN_INDEX = -2

_MAX_DETECTIONS_PER_CLASS = 100  # in one scene
_NO_MATCH = -1
_IN_IGNORED_REGION = -2

# For each scene, the class of each of its ignored regions, in the order of its labels.
RegionClassIds = Sequence[Sequence[int]]


class DetectionMatches(NamedTuple):
    """One row for each evaluated detection of all scenes, by descending confidence.

    Attributes:
        scene_indices: The detection's scene.
        detection_indices: Its row in that scene's detections.
        category_ids: The category of its class.
        confidences: Its confidence.
        label_indices: The row that it matches in that scene's labels, or -1 for a false positive.
    """

    scene_indices: NDArray[np.int64]
    detection_indices: NDArray[np.int64]
    category_ids: NDArray[np.int64]
    confidences: NDArray[np.float64]
    label_indices: NDArray[np.int64]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        """Whether each detection is a true positive."""
        return self.label_indices != _NO_MATCH

    @property
    def precision_curve(self) -> NDArray[np.float64]:
        """The precision at each row's confidence."""
        return np.cumsum(self.is_correct) / np.arange(1, len(self.confidences) + 1)

    @property
    def precision_envelope(self) -> NDArray[np.float64]:
        """The highest precision at each row's confidence or a lower one."""
        return np.maximum.accumulate(self.precision_curve[::-1])[::-1]

    def select_rows(self, rows: NDArray[Any]) -> "DetectionMatches":
        """Returns the rows that a boolean mask or an array of indices selects."""
        return DetectionMatches(*(column[rows] for column in self))

    def filter_by_confidence(self, min_confidence: float) -> "DetectionMatches":
        """Returns the rows whose confidence is at least `min_confidence`."""
        return self.select_rows(self.confidences >= min_confidence)

    def compute_average_precision(self, category_id: int, sign_count: int) -> float:
        """Returns the exact area under the precision envelope of a category that has `sign_count` signs.

        This is the definition of PASCAL VOC and GTSDB. COCO samples the envelope instead.
        """
        matches = self.select_rows(self.category_ids == category_id)
        return float(matches.precision_envelope[matches.is_correct].sum() / sign_count)

    def sample_precision(self, category_id: int, sign_count: int) -> NDArray[np.float64]:
        """Returns a category's precision envelope at each of `RECALL_LEVELS`, and 0 at those that it never reaches."""
        matches = self.select_rows(self.category_ids == category_id)
        recall_curve = np.cumsum(matches.is_correct) / sign_count
        return np.append(matches.precision_envelope, 0)[np.searchsorted(recall_curve, RECALL_LEVELS)]


@dataclass(frozen=True)
class CocoMetrics:
    """Precision-recall curves and their means. A mean is None if no class has a sign.

    Attributes:
        precisions: For each class that has a sign, by id: [`IOU_THRESHOLDS`, `RECALL_LEVELS`].
    """

    precisions: dict[int, NDArray[np.float64]]

    @property
    def ap50_by_class(self) -> dict[int, float]:
        return {class_id: float(precision[0].mean()) for class_id, precision in self.precisions.items()}

    @property
    def ap50_95_by_class(self) -> dict[int, float]:
        return {class_id: float(precision.mean()) for class_id, precision in self.precisions.items()}

    @property
    def map50(self) -> float | None:
        return compute_mean(list(self.ap50_by_class.values()))

    @property
    def map50_95(self) -> float | None:
        return compute_mean(list(self.ap50_95_by_class.values()))


def compute_mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None


def match_detections(
    labels: Sequence[Detections],
    detections: Sequence[Detections],
    class_categories: NDArray[np.int64],
    region_class_ids: RegionClassIds | None = None,
) -> DetectionMatches:
    """Matches each detection, by descending confidence, to the best unmatched label of its category at IoU 0.5.

    A detection that matches none and lies in an ignored region is omitted.

    Args:
        labels: The ground truth of each scene.
        detections: The detections of each scene.
        class_categories: The category id of each class. Classes in one category match each other.
        region_class_ids: Limits each ignored region to the category of its class. By default it applies to all.
    """
    return _match_at_thresholds(labels, detections, class_categories, region_class_ids, IOU_THRESHOLDS[:1])[0]


def compute_coco_metrics(
    labels: Sequence[Detections],
    detections: Sequence[Detections],
    class_count: int,
    region_class_ids: RegionClassIds | None = None,
) -> CocoMetrics:
    """Evaluates classes below `class_count`, with each as its own category. See `match_detections` for the rest."""
    detections = [_limit_detections(scene_detections) for scene_detections in detections]
    matches_by_iou = _match_at_thresholds(labels, detections, np.arange(class_count), region_class_ids, IOU_THRESHOLDS)
    class_ids, sign_counts = np.unique(np.concatenate([item.class_ids for item in labels]), return_counts=True)
    return CocoMetrics(
        {
            class_id: np.stack([matches.sample_precision(class_id, sign_count) for matches in matches_by_iou])
            for class_id, sign_count in zip(class_ids.tolist(), sign_counts.tolist(), strict=True)
            if class_id != IGNORE_LABEL
        }
    )


def _limit_detections(detections: Detections) -> Detections:
    order = np.lexsort((-detections.confidences, detections.class_ids))
    class_ids = detections.class_ids[order]
    ranks = np.arange(len(order)) - np.searchsorted(class_ids, class_ids)
    return detections.select_rows(order[ranks < _MAX_DETECTIONS_PER_CLASS])


def _fill_region_classes(labels: Detections, region_class_ids: Sequence[int]) -> NDArray[np.int64]:
    class_ids = labels.class_ids.copy()
    class_ids[class_ids == IGNORE_LABEL] = region_class_ids
    return class_ids


def _match_at_thresholds(
    labels: Sequence[Detections],
    detections: Sequence[Detections],
    class_categories: NDArray[np.int64],
    region_class_ids: RegionClassIds | None,
    iou_thresholds: NDArray[np.float64],
) -> list[DetectionMatches]:
    label_indices = [np.zeros((len(iou_thresholds), 0), np.int64)]
    for scene_index, (scene_labels, scene_detections) in enumerate(zip(labels, detections, strict=True)):
        class_ids = scene_labels.class_ids
        if region_class_ids is not None:
            class_ids = _fill_region_classes(scene_labels, region_class_ids[scene_index])
        is_eligible = class_categories[scene_detections.class_ids, None] == class_categories[class_ids]
        is_eligible |= class_ids == IGNORE_LABEL
        order = np.argsort(-scene_detections.confidences, kind="stable")
        label_indices.append(_match_scene(scene_labels, scene_detections.boxes, order, is_eligible, iou_thresholds))

    box_counts = np.array([item.box_count for item in detections], np.int64)
    scene_indices = np.repeat(np.arange(len(detections)), box_counts)
    detection_indices = np.arange(len(scene_indices)) - np.searchsorted(scene_indices, scene_indices)
    category_ids = class_categories[np.concatenate([np.zeros(0, np.int64), *(item.class_ids for item in detections)])]
    confidences = np.concatenate([np.zeros(0), *(item.confidences for item in detections)])
    order = np.argsort(-confidences, kind="stable")
    return [
        DetectionMatches(scene_indices, detection_indices, category_ids, confidences, indices).select_rows(
            order[indices[order] != _IN_IGNORED_REGION]
        )
        for indices in np.concatenate(label_indices, axis=1)
    ]


def _match_scene(
    labels: Detections,
    boxes: NDArray[Any],
    order: NDArray[np.int64],
    is_eligible: NDArray[np.bool_],
    iou_thresholds: NDArray[np.float64],
) -> NDArray[np.int64]:
    """Matches `boxes` greedily in `order`, among the pairs that `is_eligible`, [boxes, labels], allows.

    Returns:
        [thresholds, boxes]: a label's index, `_IN_IGNORED_REGION` or `_NO_MATCH`.
    """
    boxes = boxes.astype(np.float64)
    is_region = labels.class_ids == IGNORE_LABEL
    iou = np.where(is_eligible & ~is_region, compute_iou(np, boxes, labels.boxes), 0)
    intersections = np.where(is_eligible & is_region, compute_intersection_areas(np, boxes, labels.boxes), 0)
    region_fractions = intersections.max(axis=1, initial=0) / np.maximum(compute_areas(boxes), np.finfo(float).tiny)
    label_indices = np.where(region_fractions >= iou_thresholds[:, None], _IN_IGNORED_REGION, _NO_MATCH)

    is_unmatched = np.ones((len(iou_thresholds), labels.box_count), bool)
    # Only the few boxes that overlap a label depend on each other.
    for index in order[iou.max(axis=1, initial=0)[order] >= iou_thresholds.min()]:
        available_iou = iou[index] * is_unmatched
        # Among labels with equal IoU, COCO takes the last.
        best_labels = labels.box_count - 1 - available_iou[:, ::-1].argmax(axis=1)
        is_match = available_iou.max(axis=1) >= iou_thresholds
        label_indices[is_match, index] = best_labels[is_match]
        is_unmatched[is_match, best_labels[is_match]] = False
    return label_indices


def compute_confusion_matrix(
    labels: Sequence[Detections],
    signs: Sequence[Detections],
    labeled_class_ids: NDArray[np.int64],
    class_count: int,
    region_class_ids: RegionClassIds,
) -> NDArray[np.int64]:
    """Counts each pair of a label's class and a detection's class, at IoU 0.5.

    The true positives are matched first, so that they are the diagonal. The remaining labels are matched regardless of
    class, to classified detections before those of an unknown kind.

    Args:
        labels: The ground truth of each scene.
        signs: The detections of each scene at a confidence threshold. A class id may be `UNKNOWN_CLASS_ID`.
        labeled_class_ids: The classes that the data labels. An unmatched detection of another class is not counted.
        class_count: The number of classes.
        region_class_ids: As for `match_detections`.

    Returns:
        [class_count + 1, class_count + 2]: a row for each label's class and `BACKGROUND_INDEX`; a column for each
        detection's class, `UNKNOWN_INDEX` and `BACKGROUND_INDEX`.
    """
    confusion = np.zeros((class_count + 1, class_count + 2), np.int64)
    for scene_labels, scene_signs, region_ids in zip(labels, signs, region_class_ids, strict=True):
        is_sign = scene_labels.class_ids != IGNORE_LABEL
        is_unknown = scene_signs.class_ids == UNKNOWN_CLASS_ID
        order = np.lexsort((-scene_signs.confidences, is_unknown))
        is_eligible = scene_signs.class_ids[:, None] == _fill_region_classes(scene_labels, region_ids)
        is_eligible |= is_unknown[:, None] & ~is_sign
        [by_class] = _match_scene(scene_labels, scene_signs.boxes, order, is_eligible, IOU_THRESHOLDS[:1])
        is_eligible = (by_class < 0)[:, None] & is_sign
        is_eligible[:, by_class[by_class >= 0]] = False
        [by_box] = _match_scene(scene_labels, scene_signs.boxes, order, is_eligible, IOU_THRESHOLDS[:1])
        label_indices = np.where(by_box >= 0, by_box, by_class)

        columns = np.where(is_unknown, UNKNOWN_INDEX, scene_signs.class_ids)
        label_columns = np.full(scene_labels.box_count, BACKGROUND_INDEX)
        label_columns[label_indices[label_indices >= 0]] = columns[label_indices >= 0]
        np.add.at(confusion, (scene_labels.class_ids[is_sign], label_columns[is_sign]), 1)
        is_counted = is_unknown | np.isin(scene_signs.class_ids, labeled_class_ids)
        np.add.at(confusion[BACKGROUND_INDEX], columns[is_counted & (label_indices == _NO_MATCH)], 1)
    return confusion
