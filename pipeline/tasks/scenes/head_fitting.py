"""Fits the linear head of a scene export, which classifies the trained detector's proposals and calibrates them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.decoding import decode_scene, read_declared_size
from pipeline.evaluation.metrics import log_softmax
from pipeline.report.page import select_evenly
from pipeline.tasks.scenes.data.annotations import Scene
from pipeline.tasks.scenes.inference import (
    Head,
    ProposalFunction,
    Proposals,
    build_head_features,
    classify_proposals,
)
from pipeline.tasks.scenes.matching import DetectionMatches, match_detections
from roadcraft.boxes import Detections
from roadcraft.concurrency import map_parallel
from serving.card import SignCard

_MAX_SCENES = 600
# The sign classifier's own logits are used if it has all of the data's classes, and at least this accuracy.
_MIN_CLASSIFIER_ACCURACY = 0.9
# This is added to the classifier's threshold, which gives a class to too many of the unknown signs in other countries.
_LOG_ODDS_MARGIN = 0.5

_LDA_SHRINKAGE = 0.05
# The total weights in the covariance, so that the many background proposals do not outweigh the few signs.
_LDA_SIGN_WEIGHT = 0.8
_LDA_BACKGROUND_WEIGHT = 0.2
# The first is used without calibration scenes.
_LDA_TEMPERATURES = (8, 1, 2, 4, 16, 32, 64, 128, 256)
_ABSENT_CLASS_LOGIT = -1e4

# Gaussian priors of the confidence weights, as rows of means and precisions. That of the classifier's logits is strong,
# because calibration scenes have few of the worn, oblique or foreign signs that an export meets. An LDA has a
# background class, so it needs no penalty for false positives.
_CLASSIFIER_CONFIDENCE_PRIOR = np.array([[1.2, 0.7, -1.5, -3.5], [30, 30, 4, 2]])
_LDA_CONFIDENCE_PRIOR = np.array([[1.2, 1.1, 0, -2], [4, 4, 4, 0.3]])
# A false proposal counts toward `Head.false_positive_counts` from these log-odds of its class, which are about the
# lowest at which the included classifier gives a class.
_MIN_FALSE_POSITIVE_LOG_ODDS = 4
# With a mean of about one per class, some class has this many by chance. Only the excess counts.
_CHANCE_FALSE_POSITIVE_COUNT = 3
_NEWTON_ITERATIONS = 200


class _SceneProposals(NamedTuple):
    """A scene and its proposals, with their boxes in the same pixels."""

    scene: Scene
    proposals: Proposals


def fit_head(
    compute_proposals: ProposalFunction,
    training_scenes: Sequence[Scene],
    calibration_scenes: Sequence[Scene],
    class_names: Sequence[str],
    classifier_card: SignCard,
) -> Head:
    """Fits the head's classification and confidence weights. It never sees the scenes that score the model.

    Classification reuses the sign classifier's logits if they are accurate enough. Otherwise it adds the detector's
    log-probabilities to a linear discriminant analysis (LDA) of the classifier's embeddings.

    Args:
        compute_proposals: The trained detector with the sign classifier.
        training_scenes: The detector's training set, on which the LDA is fitted if one is needed.
        calibration_scenes: Scenes that the detector has not seen, on which the LDA's temperature and the confidence
            weights are fitted. Without any, both keep their priors.
        class_names: The data's classes.
        classifier_card: The sign classifier's card.
    """
    graph_function = tf.function(
        lambda encoded: compute_proposals(decode_scene(encoded, read_declared_size(encoded))), autograph=False
    ).get_concrete_function(tf.TensorSpec([], tf.string))
    class_count = len(class_names)
    calibration = _collect_proposals(graph_function, calibration_scenes)
    # The training scenes take several times as long, so they are only run when they are needed.
    samples = calibration or _collect_proposals(graph_function, training_scenes)
    classification = _try_reuse_classifier(samples, class_names, classifier_card)
    if classification is None:
        training = _collect_proposals(graph_function, training_scenes) if calibration else samples
        features, labels = _build_labeled_features(training, class_count)
        lda_weights = _fit_lda(features, labels, len(classifier_card.class_names), class_count)
        classification = _combine_with_detector(lda_weights, calibration, class_count)
        prior = _LDA_CONFIDENCE_PRIOR
        min_log_odds = 0.0
    else:
        prior = _CLASSIFIER_CONFIDENCE_PRIOR
        threshold = classifier_card.confidence_threshold
        min_log_odds = math.log(threshold / (1 - threshold)) + _LOG_ODDS_MARGIN

    head = Head(classification, prior[0], np.zeros(class_count), min_log_odds)
    features, matches = _match_classified_proposals(samples, head)
    is_counted = ~matches.is_correct & (features[:, 1] > _MIN_FALSE_POSITIVE_LOG_ODDS)
    counts = np.bincount(matches.category_ids[is_counted], minlength=class_count)
    head = head._replace(false_positive_counts=np.maximum(counts - _CHANCE_FALSE_POSITIVE_COUNT, 0))
    features, matches = _match_classified_proposals(calibration, head)
    return head._replace(confidence=_fit_logistic_regression(features, matches.is_correct, *prior))


def _collect_proposals(graph_function: Any, scenes: Sequence[Scene]) -> list[_SceneProposals]:
    """Runs `graph_function` on the bytes of up to `_MAX_SCENES` of `scenes`."""

    def process_scene(scene: Scene) -> _SceneProposals:
        image = scene.load_image()
        return _SceneProposals(scene.rescale_labels(image.encoded_size), graph_function(tf.constant(image.encoded)))

    sampled_scenes = [scenes[index] for index in select_evenly(np.arange(len(scenes)), _MAX_SCENES)]
    return map_parallel(process_scene, sampled_scenes, chunk_size=1)


def _build_labeled_features(
    samples: Sequence[_SceneProposals], class_count: int
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Returns each proposal's head features, and the class of the sign that it matches, or `class_count` for none."""
    ground_truth = [scene.labels for scene, _ in samples]
    scene_features = [build_head_features(proposals).numpy() for _, proposals in samples]
    detections = []
    for _, proposals in samples:
        boxes, class_ids, _ = proposals.candidates.detections
        # Logits give the same ranking as confidences, without the ties of a saturated sigmoid.
        detections.append(Detections(boxes.numpy(), class_ids.numpy(), proposals.candidates.objectness_logits.numpy()))
    # With all classes in one category, only the boxes decide a match.
    matches = match_detections(ground_truth, detections, np.zeros(class_count, int))

    features = []
    labels = []
    for scene_index, detection_index, label_index in zip(
        matches.scene_indices, matches.detection_indices, matches.label_indices, strict=True
    ):
        features.append(scene_features[scene_index][detection_index])
        labels.append(ground_truth[scene_index].class_ids[label_index] if label_index >= 0 else class_count)
    return np.reshape(features, (-1, scene_features[0].shape[1])).astype(float), np.array(labels, int)


def _try_reuse_classifier(
    samples: Sequence[_SceneProposals], class_names: Sequence[str], card: SignCard
) -> NDArray[Any] | None:
    """Returns weights that reorder the classifier's logits, or None if it lacks a class or is too inaccurate.

    The classifier's classes that the data lacks become the background classes.
    """
    if not set(class_names) <= set(card.class_names):
        return None
    features, labels = _build_labeled_features(samples, len(class_names))
    class_columns = [card.class_names.index(name) for name in class_names]
    background_columns = sorted(set(range(len(card.class_names))) - set(class_columns))
    weights = np.eye(features.shape[1])[:, [*class_columns, *background_columns]] / card.temperature
    is_sign = labels < len(class_names)
    correct_count = np.count_nonzero((features @ weights).argmax(axis=1)[is_sign] == labels[is_sign])
    return weights if correct_count >= _MIN_CLASSIFIER_ACCURACY * is_sign.sum() else None


def _fit_lda(features: NDArray[Any], labels: NDArray[np.int64], embedding_start: int, class_count: int) -> NDArray[Any]:
    """Fits an LDA to the embeddings, which start at column `embedding_start` of `features`.

    Returns:
        Weights of [features, class_count + 1], whose last column is the background class.
    """
    embedding_columns = slice(embedding_start, features.shape[1] - class_count - 1)
    embeddings = features[:, embedding_columns]
    counts = np.bincount(labels, minlength=class_count + 1)
    means = np.zeros((class_count + 1, embeddings.shape[1]))
    np.add.at(means, labels, embeddings / counts[labels, None])

    is_sign = labels < class_count
    sample_weights = np.where(
        is_sign, _LDA_SIGN_WEIGHT / max(1, is_sign.sum()), _LDA_BACKGROUND_WEIGHT / max(1, counts[-1])
    )
    residuals = embeddings - means[labels]
    covariance = (residuals.T * sample_weights) @ residuals
    covariance += (_LDA_SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-6) * np.eye(len(covariance))

    weights = np.zeros((features.shape[1], class_count + 1))
    weights[embedding_columns] = np.linalg.solve(covariance, means.T)
    weights[-1] = np.where(counts, -0.5 * np.sum(means.T * weights[embedding_columns], axis=0), _ABSENT_CLASS_LOGIT)
    return weights


def _combine_with_detector(
    lda_weights: NDArray[Any], samples: Sequence[_SceneProposals], class_count: int
) -> NDArray[Any]:
    """Adds the detector's log-probabilities to the LDA's logits, at the temperature that minimizes cross-entropy."""
    detector_weights = np.zeros_like(lda_weights)
    detector_weights[-1 - class_count : -1, :-1] = np.eye(class_count)
    candidates = [lda_weights / temperature + detector_weights for temperature in _LDA_TEMPERATURES]
    if not samples:
        return candidates[0]
    features, labels = _build_labeled_features(samples, class_count)

    def compute_cross_entropy(weights: NDArray[Any]) -> float:
        return -log_softmax(features @ weights)[np.arange(len(labels)), labels].sum()

    return min(candidates, key=compute_cross_entropy)


def _match_classified_proposals(
    samples: Sequence[_SceneProposals], head: Head
) -> tuple[NDArray[Any], DetectionMatches]:
    """Returns the confidence features and the match of each detection that `head` makes of `samples`."""
    detections = []
    scene_features = []
    for _, proposals in samples:
        outputs, features = tf.nest.map_structure(np.asarray, classify_proposals(proposals, head))
        is_kept = outputs["sign_confidence"] > 0
        detections.append(Detections(outputs["box"], outputs["class_id"], outputs["confidence"]).select_rows(is_kept))
        scene_features.append(features[is_kept])
    class_ids = np.arange(len(head.false_positive_counts))
    matches = match_detections([scene.labels for scene, _ in samples], detections, class_ids)
    indices = zip(matches.scene_indices, matches.detection_indices, strict=True)
    rows = [scene_features[scene_index][detection_index] for scene_index, detection_index in indices]
    return np.reshape(rows, (-1, len(head.confidence))), matches


def _fit_logistic_regression(
    features: NDArray[Any], labels: NDArray[np.bool_], prior_means: NDArray[Any], prior_precisions: NDArray[Any]
) -> NDArray[Any]:
    """Returns the weights of the highest posterior, by damped Newton steps."""
    weights = prior_means
    for _ in range(_NEWTON_ITERATIONS):
        # The sigmoid, in a form that cannot overflow.
        probabilities = (1 + np.tanh(features @ weights / 2)) / 2
        gradient = features.T @ (probabilities - labels) + prior_precisions * (weights - prior_means)
        hessian = (features.T * (probabilities * (1 - probabilities))) @ features + np.diag(prior_precisions)
        step = np.linalg.solve(hessian, gradient)
        weights = weights - step / max(1, 4 * np.abs(step).max())
    return weights
