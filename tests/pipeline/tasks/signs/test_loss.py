"""The terms of the sign task's loss."""

import math

import numpy as np
import pytest
import tensorflow as tf

from pipeline.synthetic.signs import OOD_LABEL
from pipeline.tasks.signs.augment import NO_CLASS, NO_PAIR
from pipeline.tasks.signs.data.dataset import read_signs
from pipeline.tasks.signs.fine_tuning import compute_contrastive_loss
from pipeline.tasks.signs.task import SignTask
from tests.support import make_blank_recipe

PROBABILITIES = np.float32([0.7, 0.2, 0.1])
CROSS_ENTROPIES = -np.log(PROBABILITIES)


@pytest.fixture(scope="module")
def dataset(shapes):
    return read_signs([str(shapes)], ["train"])


@pytest.fixture(autouse=True)
def blank_backgrounds(monkeypatch):
    """Skips generating the backgrounds, which is slow and does not affect the loss."""
    monkeypatch.setattr("pipeline.tasks.signs.task.generate_backgrounds", lambda size: np.zeros((1, *size, 3)))


def compute_loss(dataset, class_id, **flags):
    """Returns the loss of predicting PROBABILITIES and a window that is 0.5 too far to the right."""
    targets = {"class_id": tf.constant([float(class_id)]), "window": tf.zeros([1, 4])}
    outputs = {"prediction": tf.math.log([PROBABILITIES]), "window": tf.constant([[0.5, 0, 0, 0, 9, 9]])}
    return float(SignTask(dataset, make_blank_recipe("signs", **flags)).compute_loss(targets, outputs)[0])


def test_default_loss_is_cross_entropy(dataset):
    assert compute_loss(dataset, 1) == pytest.approx(-math.log(0.2))


def test_label_smoothing_spreads_its_fraction_over_all_classes(dataset):
    assert compute_loss(dataset, 0, label_smoothing=0.3) == pytest.approx(CROSS_ENTROPIES @ [0.8, 0.1, 0.1])


def test_window_loss_is_weighted_squared_error(dataset):
    assert compute_loss(dataset, 0, window_loss=4) == pytest.approx(CROSS_ENTROPIES[0] + 1)


def test_background_has_uniform_target_and_no_window_loss(dataset):
    assert compute_loss(dataset, NO_CLASS, window_loss=4) == pytest.approx(CROSS_ENTROPIES.mean())


@pytest.mark.parametrize(("class_id", "expected_weight"), [(0, 1), (2, 4)])
def test_class_weights_compensate_for_rare_class(dataset, class_id, expected_weight):
    # The training set has 12 of the 14 images of classes 0 and 1, and 3 of the 4 of class 2.
    rows = np.r_[np.flatnonzero(dataset.labels != 2), np.flatnonzero(dataset.labels == 2)[:4]]
    loss = compute_loss(dataset.select_rows(rows), class_id, class_weights=True)
    assert loss == pytest.approx(CROSS_ENTROPIES[class_id] * expected_weight)


@pytest.mark.parametrize(
    ("embedding_ids", "expected_penalized"),
    [([0, 0, 1, 1, 2], []), ([0, 1, 0, 1, 2], [0, 1, 2, 3]), ([0, 0, 1, 1, 1], [4])],
)
def test_contrastive_loss_matches_outlier_to_its_pair_and_known_sign_to_none(embedding_ids, expected_penalized):
    targets = {"class_id": tf.constant([*[OOD_LABEL] * 4, 0.0]), "pair": tf.constant([0, 0, 1, 1, NO_PAIR], tf.float32)}
    outputs = {"features": 8 * tf.one_hot(embedding_ids, 16), "prediction": tf.constant([[0, 0]] * 4 + [[6, 0.0]])}
    assert list(np.flatnonzero(compute_contrastive_loss(targets, outputs) > 1)) == expected_penalized
