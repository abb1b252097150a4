"""The evaluation code that all tasks share."""

import numpy as np
import pytest
from PIL import Image

from pipeline.evaluation.metrics import compute_calibration_error, compute_confidence_threshold, fit_temperature
from tests.support import encode_image


def test_fit_temperature_recovers_a_known_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (5000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(2 * logits, labels) == pytest.approx(2, rel=0.1)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    assert compute_calibration_error(np.full(10, 0.9), np.arange(10) < 6) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("confidence", "sample_count", "expected"), [(0.999, 20, 0.9), (0.999, 2000, 0.99), (0.3, 2000, 0.5)]
)
def test_confidence_threshold_is_highest_for_large_samples_without_outlier_exposure(confidence, sample_count, expected):
    confidences = np.full(sample_count, confidence)
    assert compute_confidence_threshold(confidences) == pytest.approx(expected)
    assert compute_confidence_threshold(confidences, has_outlier_exposure=True) == pytest.approx(min(expected, 0.97))


@pytest.mark.slow
def test_images_that_exceed_the_request_limit_are_predicted_in_batches(steering_model):
    large_image = encode_image(Image.new("RGB", (4096, 2048), "gray"), "JPEG")
    assert len(steering_model.predict([large_image] * 33, "steering")) == 33
