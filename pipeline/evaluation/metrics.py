"""The status of an evaluation, and statistics for any task: confidence calibration and binomial intervals."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# The fraction of validation examples whose confidence should reach the threshold.
_CONFIDENT_FRACTION = 0.98
_MIN_CONFIDENCE_THRESHOLD = 0.5
# The threshold's upper limit is interpolated between these values by the size of the validation set.
_THRESHOLD_LIMITS = (0.9, 0.99)
_OUTLIER_EXPOSURE_THRESHOLD_LIMITS = (0.9, 0.97)
_THRESHOLD_LIMIT_SAMPLE_COUNTS = (50, 500)
_CANDIDATE_TEMPERATURES = np.geomspace(0.3, 5, 40)
_RELIABILITY_BIN_COUNT = 15
_Z_SCORE_95 = 1.96


class Status(enum.StrEnum):
    """The outcome of an evaluation. The values are those of `Result.tone`."""

    GOOD = "good"
    DOUBTFUL = "doubtful"
    UNKNOWN = "unknown"  # the data does not support a verdict
    BAD = "bad"  # no better than the trivial predictor


class ReliabilityBin(NamedTuple):
    """The examples in one confidence interval: their fraction of all examples, mean confidence and accuracy."""

    fraction: float
    confidence: float
    accuracy: float


def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Returns the log-probabilities for `logits` of shape [examples, classes]."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def fit_temperature(logits: NDArray[Any], labels: NDArray[Any]) -> float:
    """Returns the divisor of the logits that minimizes cross-entropy (temperature scaling, Guo et al. 2017).

    Args:
        logits: [examples, classes].
        labels: The class index of each example.
    """
    # Smoothing as if one more example were misclassified: a small set without errors does not prove certainty.
    smoothing = 1 / (len(labels) + 1)

    def compute_loss(temperature: float) -> float:
        log_probabilities = log_softmax(logits / temperature)
        label_log_probabilities = log_probabilities[np.arange(len(labels)), labels]
        return float(-(1 - smoothing) * label_log_probabilities.mean() - smoothing * log_probabilities.mean())

    return float(min(_CANDIDATE_TEMPERATURES, key=compute_loss))


def compute_confidence_threshold(confidence: NDArray[Any], has_outlier_exposure: bool = False) -> float:
    """Returns a threshold of at least 0.5 that most of the validation examples reach.

    Args:
        confidence: The top probability of each validation example. A small set cannot justify a high threshold.
        has_outlier_exposure: Whether the network was trained with outlier exposure, which allows a lower
            threshold.
    """
    limits = _OUTLIER_EXPOSURE_THRESHOLD_LIMITS if has_outlier_exposure else _THRESHOLD_LIMITS
    max_threshold = np.interp(len(confidence), _THRESHOLD_LIMIT_SAMPLE_COUNTS, limits)
    threshold = np.quantile(confidence, 1 - _CONFIDENT_FRACTION)
    return float(np.clip(threshold, _MIN_CONFIDENCE_THRESHOLD, max_threshold))


def compute_reliability_bins(confidence: NDArray[Any], is_correct: NDArray[Any]) -> list[ReliabilityBin]:
    """Groups the examples into equal intervals of `confidence`, and returns the non-empty bins in ascending order."""
    bin_indices = np.minimum((confidence * _RELIABILITY_BIN_COUNT).astype(int), _RELIABILITY_BIN_COUNT - 1)
    bins = []
    for bin_index in np.unique(bin_indices):
        mask = bin_indices == bin_index
        bins.append(ReliabilityBin(float(mask.mean()), float(confidence[mask].mean()), float(is_correct[mask].mean())))
    return bins


def compute_calibration_error(confidence: NDArray[Any], is_correct: NDArray[Any]) -> float:
    """Returns the expected calibration error: the mean of |confidence - accuracy| over bins, weighted by size."""
    bins = compute_reliability_bins(confidence, is_correct)
    return sum(fraction * abs(mean_confidence - accuracy) for fraction, mean_confidence, accuracy in bins)


def compute_wilson_interval(proportion: float, sample_count: float) -> tuple[float, float]:
    """Returns the bounds of the 95% Wilson score interval. `sample_count` may be an effective sample size."""
    correction = _Z_SCORE_95**2 / sample_count
    center = proportion + correction / 2
    half_width = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    return max(0.0, center - half_width) / (1 + correction), min(1.0, (center + half_width) / (1 + correction))
