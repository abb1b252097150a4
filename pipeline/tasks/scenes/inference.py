"""The graph of a scene export: a detector proposes boxes, a sign classifier embeds them, and a head scores them."""

import io
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import keras
import msgspec
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from model.decoding import decode_scene, validate_request
from model.detector import MAX_DETECTIONS, Candidates, compute_nms_mask, make_detector_function
from model.sampling import make_grid, sample_bilinear
from model.saved_model import Tensors
from pipeline.training.model_factory import RestoredModel, restore_model
from roadcraft.boxes import compute_areas, compute_centers, compute_intersection_areas, compute_sizes
from roadcraft.errors import UserError
from roadcraft.filesystem import write_file
from roadcraft.images import MAX_DETECTION_PIXELS
from serving.card import CARD_FILENAME, CandidateConfig, SceneCard, narrow_card, write_card
from serving.integrity import GRAPH_FILENAME

# These paths are relative to an export. TF Serving ignores them.
_CLASSIFIER_DIRECTORY = "assets.extra/sign_model"
_HEAD_FILENAME = "assets.extra/head.npz"

# A stored export is rebuilt with the constants of this module, so a change to one needs a migration.
# A fraction of the box's size. It is twice GTSRB's margin, so that the classifier can correct an inexact box.
_CROP_MARGIN = 0.25
# Two boxes whose intersection exceeds this fraction of the smaller one are the same sign, detected at two scales.
_NMS_OVERLAP_THRESHOLD = 0.6
_LOG_AREA_BONUS = 0.075
_MAX_CLASS_LOG_ODDS = 8.0
# The objectness logit at which a box is as likely to hold a sign of some kind as not. It cannot be fitted, because
# data sets label only their own classes.
_SIGN_LOGIT_THRESHOLD = 1.75
_MIN_OUTPUT_CONFIDENCE = 0.001
# With a static image shape, the classifier always runs on a fixed number of candidates, which grows with the area.
_PIXELS_PER_STATIC_CANDIDATE = 160 * 120
_STATIC_CANDIDATE_RANGE = (4, 16)


class Proposals(NamedTuple):
    """The detector's candidates for one image, with the sign classifier's outputs for their crops.

    Attributes:
        candidates: The candidates, with their boxes clipped to the image.
        classifier_logits: [proposals, classifier classes].
        embeddings: [proposals, embedding size], the input of the classifier's last layer.
    """

    candidates: Candidates
    classifier_logits: tf.Tensor
    embeddings: tf.Tensor


class Head(NamedTuple):
    """The linear head that turns proposals into detections.

    Attributes:
        classification: [features, classes + background classes], which maps `build_head_features` to logits.
        confidence: [4], which maps the confidence features to the logit of the box and the class being correct.
        false_positive_counts: [classes], how often a false proposal was confidently given each class, beyond chance.
            Lamps and girders resemble the signs that have no symbol, but hardly ever a stop sign.
        min_log_odds: Below these log-odds of its class, a detection's confidence is under 0.5, whatever its objectness.
            It rejects out-of-distribution signs, of which calibration scenes have too few to fit it.
    """

    classification: NDArray[Any]
    confidence: NDArray[Any]
    false_positive_counts: NDArray[Any]
    min_log_odds: float


# Takes one image, [height, width, 3] RGB from 0 to 255.
ProposalFunction = Callable[[tf.Tensor], Proposals]


class SceneModel:
    """Both stages of a scene model.

    Args:
        compute_proposals: The result of `make_proposal_function`.
        classifier: The sign classifier that it runs.
        head: Gives each proposal a class.
        class_names: The head's classes.
    """

    def __init__(
        self, compute_proposals: ProposalFunction, classifier: RestoredModel, head: Head, class_names: Sequence[str]
    ) -> None:
        self._compute_proposals = compute_proposals
        self._classifier = classifier
        self._head = head
        self._class_names = class_names

    def detect_pixels(self, image: tf.Tensor) -> Tensors:
        """Detects the signs in one image, [height, width, 3] RGB from 0 to 255.

        If the image's shape is static, so is the number of rows, and LiteRT has every operation built in.

        Returns:
            "box", "class_id", "confidence" and "sign_confidence", by descending confidence. Both confidences are 0 in
            a row that holds no detection.
        """
        outputs, _ = classify_proposals(self._compute_proposals(image), self._head)
        return outputs

    def detect_request(self, images: tf.Tensor) -> Tensors:
        """Returns the export's outputs for a batch of encoded images.

        Each image's outputs are padded to `MAX_DETECTIONS` rows with class id -1, so that a server can split a request
        and concatenate the results.
        """
        declared_shapes = validate_request(images, (1, 1))
        dtypes = {"box": tf.float32, "class_id": tf.int64, "confidence": tf.float32, "sign_confidence": tf.float32}
        # Processing one image at a time bounds the memory of a request.
        outputs = tf.map_fn(
            self._detect_encoded, (images, declared_shapes), fn_output_signature=dtypes, parallel_iterations=1
        )
        is_detection = outputs["sign_confidence"] > 0
        class_ids = tf.where(is_detection, outputs["class_id"], -1)
        return outputs | {
            "count": tf.math.count_nonzero(is_detection, axis=1),
            "class_id": class_ids,
            "label": tf.gather(tf.constant(["", *self._class_names]), class_ids + 1),
        }

    def write_second_stage(self, export: Path) -> None:
        """Stores the classifier's card and weights and the head in `export`, for `restore_scene_model`."""
        directory = export / _CLASSIFIER_DIRECTORY
        ignored = shutil.ignore_patterns(CARD_FILENAME, GRAPH_FILENAME, "assets*", "fingerprint.pb")
        shutil.copytree(self._classifier.path, directory, ignore=ignored, copy_function=shutil.copyfile)
        write_card(directory, msgspec.structs.replace(self._classifier.card, training_hashes="", metrics={}))
        buffer = io.BytesIO()
        np.savez(buffer, **self._head._asdict())
        write_file(export / _HEAD_FILENAME, buffer.getvalue())

    def _detect_encoded(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> Tensors:
        encoded, declared_shape = inputs
        image = decode_scene(encoded, declared_shape)
        outputs = self.detect_pixels(image)
        # A very large image is decoded below its declared size.
        outputs["box"] *= _get_extent(declared_shape) / _get_extent(tf.shape(image))
        kept = tf.where(outputs["sign_confidence"] > 0)
        row_indices = tf.range(tf.size(kept))[:, None]
        return {
            name: tf.scatter_nd(row_indices, tf.gather_nd(values, kept), [MAX_DETECTIONS, *values.shape[1:]])
            for name, values in outputs.items()
        }


def restore_scene_model(export: Path) -> SceneModel:
    """Rebuilds both stages of the scene export in the version directory `export`.

    Raises:
        UserError: If `export` does not store its second stage, or that is corrupt.
    """
    detector = restore_model(export)
    card = narrow_card(detector.card, SceneCard)
    if not (export / _CLASSIFIER_DIRECTORY).exists():
        raise UserError(
            f"{export} holds its classifier only inside its graph, as releases before 0.3.0 did, so it cannot be "
            f"converted. Fine-tune it on its data with --init_from={export}, and convert the result"
        )
    try:
        with np.load(export / _HEAD_FILENAME) as arrays:
            head = Head(**arrays)._replace(min_log_odds=float(arrays["min_log_odds"]))
        classifier = restore_model(export / _CLASSIFIER_DIRECTORY)
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile, tf.errors.OpError) as error:
        raise UserError(f"the classifier or the head in {export / 'assets.extra'} is corrupt: {error}") from None
    compute_proposals = make_proposal_function(detector.network, classifier, card.upscale, card.candidates)
    return SceneModel(compute_proposals, classifier, head, card.class_names)


def make_proposal_function(
    network: keras.Model, classifier: RestoredModel, upscale: float, candidate_config: CandidateConfig
) -> ProposalFunction:
    """Returns a function that runs the detector `network` on one image, and `classifier` on each candidate's crop.

    The detector sees the image enlarged by `upscale`, or by as much of that as `MAX_DETECTION_PIXELS` allows.
    """
    detect_candidates = make_detector_function(network, candidate_config)
    last_layer = classifier.network.get_layer("prediction")
    feature_extractor = keras.Model(classifier.network.input, [last_layer.output, last_layer.input])

    def compute_proposals(image: tf.Tensor) -> Proposals:
        max_count = MAX_DETECTIONS
        if image.shape.is_fully_defined():
            area = math.prod(image.shape[:2])
            max_count = int(np.clip(area // _PIXELS_PER_STATIC_CANDIDATE, *_STATIC_CANDIDATE_RANGE))
        searched = _upscale_image(image, upscale) if upscale > 1 else image
        candidates = detect_candidates(searched, max_count)
        extent = _get_extent(tf.shape(image))
        boxes = candidates.detections.boxes * (extent / _get_extent(tf.shape(searched)))
        crops = _crop_boxes(image, boxes, classifier.preprocessing.size)
        if candidate_config.blurs_large_crops:
            crops = _blur_large_crops(crops, boxes)
        logits, embeddings = feature_extractor(classifier.preprocessing.normalize(crops), training=False)
        detections = candidates.detections._replace(boxes=tf.clip_by_value(boxes, 0, extent))
        return Proposals(candidates._replace(detections=detections), logits, embeddings)

    return compute_proposals


def _upscale_image(image: tf.Tensor, upscale: float) -> tf.Tensor:
    is_static = image.shape.is_fully_defined()
    xp = np if is_static else tf
    size = np.array(image.shape[:2]) if is_static else tf.cast(tf.shape(image)[:2], tf.float32)
    scale = xp.minimum(upscale, (MAX_DETECTION_PIXELS / (size[0] * size[1])) ** 0.5)
    return tf.image.resize(image, tf.cast(xp.round(size * scale), tf.int32))


def _get_extent(shape: tf.Tensor) -> tf.Tensor:
    """Returns (width, height, width, height) as floats, for a `shape` that starts with the height and the width."""
    return tf.cast(tf.gather(shape, [1, 0, 1, 0]), tf.float32)


def _crop_boxes(image: tf.Tensor, boxes: tf.Tensor, crop_shape: tuple[int, int]) -> tf.Tensor:
    """Returns each of `boxes`, with a margin, resized to `crop_shape`: [boxes, height, width, 3]."""
    extent = _get_extent(tf.shape(image))
    sizes = compute_sizes(boxes)
    boxes = tf.clip_by_value(boxes + _CROP_MARGIN * tf.concat([-sizes, sizes], axis=1), 0.5, extent - 0.5)
    # Sampling at twice the size and averaging reduces aliasing in the crops of large signs.
    height, width = (2 * side for side in crop_shape)
    if image.shape.is_fully_defined():
        # LiteRT lacks `crop_and_resize`, whose outermost samples are on the box's edges.
        boxes = (2 * boxes / extent - 1)[:, None, None]
        centers = compute_centers(boxes)
        half_sizes = compute_sizes(boxes) / 2 * [width / (width - 1), height / (height - 1)]
        x, y = make_grid((height, width))
        points = centers + half_sizes * tf.stack(tf.meshgrid(x[0, 0], y[0, :, 0]), axis=-1)
        points = tf.reshape(points, [1, -1, width, 2])
        crops = tf.reshape(sample_bilinear(image[None], points[..., 0], points[..., 1]), [-1, height, width, 3])
    else:
        # `crop_and_resize` takes (top, left, bottom, right), where 0 and 1 are the centers of the outermost pixels.
        boxes = tf.gather((boxes - 0.5) / tf.maximum(extent - 1, 1), [1, 0, 3, 2], axis=1)
        crops = tf.image.crop_and_resize(image[None], boxes, tf.zeros_like(boxes[:, 0], tf.int32), [height, width])
    return tf.nn.avg_pool2d(crops, 2, 2, "VALID")


def _blur_large_crops(crops: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Applies a 3x3 box filter to each of `crops` whose box is larger than the crop in both dimensions.

    Such a crop is sharper than the classifier's training images, in which only a sign that was scaled down is sharp.
    Its spatial transformer therefore zooms in too far, such as on one letter of a stop sign.
    """
    is_large = tf.reduce_min(compute_sizes(boxes), axis=1) > max(crops.shape[1:3])
    return tf.where(is_large[:, None, None, None], tf.nn.avg_pool2d(crops, 3, 1, "SAME"), crops)


def build_head_features(proposals: Proposals) -> tf.Tensor:
    """Concatenates classifier logits, embeddings, detector log-probabilities and a bias: [proposals, features]."""
    bias = tf.ones_like(proposals.classifier_logits[:, :1])
    log_probabilities = proposals.candidates.class_log_probabilities
    return tf.concat([proposals.classifier_logits, proposals.embeddings, log_probabilities, bias], axis=1)


def classify_proposals(proposals: Proposals, head: Head) -> tuple[Tensors, tf.Tensor]:
    """Gives each proposal a class and its two confidences, and applies non-maximum suppression.

    Returns:
        The outputs of `SceneModel.detect_pixels`, and each row's confidence features, [rows, 4]: the objectness logit,
        the head's log-odds of the class, the logarithm of 1 plus that class's false positive count, and 1.
    """
    candidates = proposals.candidates
    class_count = candidates.class_log_probabilities.shape[1]
    logits = build_head_features(proposals) @ tf.cast(head.classification, tf.float32)
    class_ids = tf.argmax(logits[:, :class_count], axis=1)
    other_logits = tf.reduce_logsumexp(logits - 1e9 * tf.one_hot(class_ids, logits.shape[1]), axis=1)
    log_odds = tf.reduce_max(logits[:, :class_count], axis=1) - other_logits
    log_odds = tf.clip_by_value(log_odds, -_MAX_CLASS_LOG_ODDS, _MAX_CLASS_LOG_ODDS)
    log_counts = tf.gather(np.log1p(head.false_positive_counts, dtype=np.float32), class_ids)
    features = tf.stack([candidates.objectness_logits, log_odds, log_counts, tf.ones_like(log_odds)], axis=1)
    calibrated_logits = tf.reduce_sum(features * tf.cast(head.confidence, tf.float32), axis=1)
    confidences = tf.sigmoid(tf.minimum(calibrated_logits, log_odds - head.min_log_odds))
    sign_confidences = tf.maximum(confidences, tf.sigmoid(candidates.objectness_logits - _SIGN_LOGIT_THRESHOLD))

    boxes = candidates.detections.boxes
    areas = compute_areas(boxes)
    is_valid = (areas > 0) & (sign_confidences >= _MIN_OUTPUT_CONFIDENCE)
    # A classified sign suppresses an unknown one, such as the board on which it is mounted. Of two unknown ones with
    # similar scores, the smaller is usually a part of the larger, such as its face. A large box that is probably no
    # sign gets little of that bonus, so that it does not suppress the signs inside it.
    area_bonuses = _LOG_AREA_BONUS * sign_confidences * (1 - confidences) * tf.math.log(tf.maximum(areas, 1))
    order = _argsort_descending(tf.where(is_valid, confidences + sign_confidences + area_bonuses, -1.0))
    overlaps = compute_intersection_areas(tf, boxes, boxes) / tf.maximum(tf.minimum(areas[:, None], areas), 1e-6)
    is_overlapping = tf.gather(tf.gather(overlaps, order), order, axis=1) > _NMS_OVERLAP_THRESHOLD
    kept_mask = tf.cast(compute_nms_mask(is_overlapping), tf.float32) * tf.gather(tf.cast(is_valid, tf.float32), order)

    final_order = _argsort_descending(tf.gather(confidences, order) + (kept_mask - 1) * 2)
    rows = tf.gather(order, final_order)
    kept_mask = tf.gather(kept_mask, final_order)
    outputs = {
        "box": tf.gather(boxes, rows),
        "class_id": tf.gather(class_ids, rows),
        "confidence": tf.gather(confidences, rows) * kept_mask,
        "sign_confidence": tf.gather(sign_confidences, rows) * kept_mask,
    }
    return outputs, tf.gather(features, rows)


def _argsort_descending(values: tf.Tensor) -> tf.Tensor:
    return tf.math.top_k(values, tf.size(values)).indices
