"""Evaluates an exported sign classifier on encoded images. The results are numbers and enums; report.py words them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.duplicates import has_training_overlap
from pipeline.evaluation.exported_model import ExportedModel
from pipeline.evaluation.metrics import Status, compute_calibration_error, compute_wilson_interval
from pipeline.tasks.signs.data.dataset import ClassificationDataset
from serving.card import SignCard, narrow_card

GOOD_ACCURACY = 0.95
# A good model's confidence interval starts here or higher. With no errors, that takes 35 tracks.
_GOOD_LOWER_BOUND = 0.9
_MIN_TRACKS_FOR_DOUBTFUL = 10


class AccuracyEstimate(NamedTuple):
    """An accuracy and the bounds of its 95% confidence interval. A track is all frames of one physical sign."""

    correct_count: int
    image_count: int
    track_count: int
    lower_bound: float
    upper_bound: float

    @property
    def value(self) -> float:
        return self.correct_count / self.image_count

    def get_status(self, baseline_accuracy: float) -> Status:
        """Rates the accuracy against GOOD_ACCURACY and `baseline_accuracy`. UNKNOWN means too small a sample."""
        if self.value <= baseline_accuracy:
            return Status.BAD
        has_good_lower_bound = self.lower_bound >= _GOOD_LOWER_BOUND
        if self.value >= GOOD_ACCURACY:
            return Status.GOOD if has_good_lower_bound and self.lower_bound > baseline_accuracy else Status.UNKNOWN
        is_conclusive = has_good_lower_bound or self.upper_bound < GOOD_ACCURACY
        return Status.DOUBTFUL if is_conclusive and self.track_count >= _MIN_TRACKS_FOR_DOUBTFUL else Status.UNKNOWN


@dataclass(frozen=True, eq=False)
class SignEvaluation:
    """The metrics of one sign classifier on one data set.

    Attributes:
        model: The model that was evaluated.
        dataset: The images that it was evaluated on.
        probabilities: The model's output, [images, model classes].
        accuracy: The top-1 accuracy.
        correct_by_class: The number of correctly classified images for each of the model's classes.
        majority_class_accuracy: The accuracy of always predicting the most frequent class in `dataset`.
        calibration_error: The expected calibration error.
        confidence_threshold: The confidence from which the model reports a prediction as confident.
        confident_fraction: The fraction of images whose confidence reaches `confidence_threshold`.
        has_training_overlap: Whether the model was trained on any of the images.
        status: The overall rating.
    """

    model: ExportedModel
    dataset: ClassificationDataset
    probabilities: NDArray[Any]
    accuracy: AccuracyEstimate
    correct_by_class: tuple[int, ...]
    majority_class_accuracy: float
    calibration_error: float
    confidence_threshold: float
    confident_fraction: float
    has_training_overlap: bool
    status: Status


def estimate_accuracy(is_correct: NDArray[np.bool_], tracks: NDArray[Any]) -> AccuracyEstimate:
    """Returns the mean of `is_correct` with its Wilson interval.

    The frames of a track may all be right or wrong together, so each distinct value of `tracks` counts as one sample.
    """
    track_sizes = np.unique(tracks, return_counts=True)[1]
    # Kish's effective sample size: the number of tracks, or less if they differ in length.
    sample_size = float(track_sizes.sum() ** 2 / np.sum(track_sizes**2))
    lower_bound, upper_bound = compute_wilson_interval(float(is_correct.mean()), sample_size)
    return AccuracyEstimate(int(is_correct.sum()), len(is_correct), len(track_sizes), lower_bound, upper_bound)


def evaluate_classifier(model: ExportedModel, dataset: ClassificationDataset) -> SignEvaluation:
    """Runs `model` on `dataset`, whose labels must be the model's class ids, and returns the metrics."""
    card = narrow_card(model.card, SignCard)
    class_count = len(card.class_names)
    probabilities = model.predict(dataset.images, "probabilities")
    is_correct = probabilities.argmax(axis=1) == dataset.labels
    confidence = probabilities.max(axis=1)
    accuracy = estimate_accuracy(is_correct, dataset.tracks)
    image_counts = dataset.counts()
    majority_class_accuracy = float(image_counts.max() / len(dataset))
    # No model beats the majority class on images that all have one class, so the baseline there is a uniform guess.
    baseline_accuracy = majority_class_accuracy if np.count_nonzero(image_counts) > 1 else 1 / class_count
    return SignEvaluation(
        model=model,
        dataset=dataset,
        probabilities=probabilities,
        accuracy=accuracy,
        correct_by_class=tuple(np.bincount(dataset.labels[is_correct], minlength=class_count).tolist()),
        majority_class_accuracy=majority_class_accuracy,
        calibration_error=compute_calibration_error(confidence, is_correct),
        confidence_threshold=card.confidence_threshold,
        confident_fraction=float(np.mean(confidence >= card.confidence_threshold)),
        has_training_overlap=has_training_overlap(model.card, dataset.images),
        status=accuracy.get_status(baseline_accuracy),
    )
