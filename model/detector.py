"""The sign detector: a small fully convolutional network, its box encoding, and multiscale inference in the graph.

The network predicts one box for each cell of a grid, for signs from `MIN_SIGN_SIZE` to `MAX_SIGN_SIZE` pixels across.
Larger signs are detected on the coarser levels of an image pyramid.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from model.layers import FusedBatchNormalization, apply_conv_block
from roadcraft.boxes import Detections, compute_iou, compute_sizes
from serving.card import CandidateConfig

# The output stride: the side, in input pixels, of one cell of the output grid.
CELL_SIZE = 8
MIN_SIGN_SIZE = 14
MAX_SIGN_SIZE = 52
# The objectness logit and four box deltas. The class logits follow them.
BOX_OUTPUT_COUNT = 5
MAX_DETECTIONS = 64

# The network's input height and width must be multiples of this.
_INPUT_SIZE_MULTIPLE = 2 * CELL_SIZE
_ANCHOR_SIZE = 28
# Intensities below this, on a scale from 0 to 1, are mostly noise.
_NOISE_FLOOR = 0.02
# This roughly centers the logarithms of the intensities.
_LOG_OFFSET = 1.5
# Few cells contain a sign. This prior saves the training steps that would learn that.
_OBJECTNESS_PRIOR_LOGIT = -4.0

# The last level detects a sign that fills the largest image that is searched.
_MAX_PYRAMID_LEVELS = 7
# The size bonus grows from this size in pixels, for this many doublings.
_MIN_BONUS_SIZE = 40
_MAX_BONUS_DOUBLINGS = 2
# The objectness logit of a row that only pads a result. Its probability is 0 in float32.
_PADDING_LOGIT = -200.0
_MIN_DOWNSCALED_SIGN_SIZE = 0.38 * MAX_SIGN_SIZE
_CELLS_PER_CANDIDATE = 16
_NMS_IOU_THRESHOLD = 0.4
# The count is odd, so that no two rows that are kept overlap.
_NMS_ITERATIONS = 3
_VOTING_IOU_THRESHOLD = 0.5


class DetectorOutputs(NamedTuple):
    """The network's output for some cells, split by meaning.

    Attributes:
        objectness_logits: [...], the logit of a sign's center being near the cell.
        box_deltas: [..., 4], that sign's box as `encode_box_deltas` encodes it.
        class_logits: [..., classes].
    """

    objectness_logits: tf.Tensor
    box_deltas: tf.Tensor
    class_logits: tf.Tensor

    @classmethod
    def from_prediction(cls, prediction: tf.Tensor) -> "DetectorOutputs":
        """Splits the last axis of the network's `prediction`, and adds the objectness prior."""
        # The gradient of a split is several times as fast as those of three slices.
        sizes = [1, BOX_OUTPUT_COUNT - 1, prediction.shape[-1] - BOX_OUTPUT_COUNT]
        objectness, box_deltas, class_logits = tf.split(tf.cast(prediction, tf.float32), sizes, axis=-1)
        return cls(tf.squeeze(objectness, -1) + _OBJECTNESS_PRIOR_LOGIT, box_deltas, class_logits)


class Candidates(NamedTuple):
    """The detector's result for one image, by descending objectness. Rows with probability 0 may pad it.

    Attributes:
        detections: The boxes in pixels, with the detector's own class and objectness probability.
        objectness_logits: [candidates], with the size bonus.
        class_log_probabilities: [candidates, classes].
    """

    detections: Detections
    objectness_logits: tf.Tensor
    class_log_probabilities: tf.Tensor


def build_detector(images: Any, widths: Sequence[int], output_count: int) -> Any:
    """Applies the detector's layers to `images`.

    Args:
        images: [batch, height, width, 3], RGB from 0 to 1.
        widths: The channel counts at strides 4, 8 and 16.
        output_count: `BOX_OUTPUT_COUNT` plus the number of classes.

    Returns:
        [batch, height / CELL_SIZE, width / CELL_SIZE, output_count], which `DetectorOutputs.from_prediction` splits.
    """
    patch_width, fine_width, coarse_width = widths
    # On a logarithmic scale, a sign in shadow has the same contrast as one in sunlight.
    features = keras.ops.log(images + _NOISE_FLOOR) + _LOG_OFFSET
    features = layers.Conv2D(patch_width, 4, 4, use_bias=False, name="patches")(features)
    features = layers.ReLU()(FusedBatchNormalization(momentum=0.9, name="patches_norm")(features))
    fine = apply_conv_block(features, fine_width, "fine1", stride=2)
    fine = apply_conv_block(fine, fine_width, "fine2")
    coarse = apply_conv_block(fine, coarse_width, "coarse1", stride=2)
    coarse = apply_conv_block(coarse, coarse_width, "coarse2")
    features = layers.Add()([fine, layers.Conv2DTranspose(fine_width, 2, 2, use_bias=False, name="enlarge")(coarse)])
    features = apply_conv_block(features, fine_width, "merged")
    return layers.Conv2D(output_count, 1, kernel_initializer="zeros", name="prediction")(features)


def encode_box_deltas(offsets: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """Returns regression targets, [..., 4], for boxes of `sizes` whose centers are `offsets` from their cells' centers.

    Both arguments are [..., 2], x then y, in pixels.
    """
    return tf.concat([offsets / _INPUT_SIZE_MULTIPLE, tf.math.log(sizes / _ANCHOR_SIZE)], axis=-1)


def compute_box_error(box_deltas: tf.Tensor, target_deltas: tf.Tensor) -> tf.Tensor:
    """Returns the L1 error, [...], of the center in fractions of the target's size, plus that of the log size.

    Both terms are proportional to the loss of IoU, whatever the box's size and aspect ratio.
    """
    errors = tf.abs(box_deltas - target_deltas)
    center_scales = tf.exp(-target_deltas[..., 2:]) * (_INPUT_SIZE_MULTIPLE / _ANCHOR_SIZE)
    return tf.reduce_sum(errors[..., :2] * center_scales + errors[..., 2:] / 2, axis=-1)


def decode_boxes(box_deltas: tf.Tensor, cell_indices: tf.Tensor) -> tf.Tensor:
    """Inverts `encode_box_deltas`: returns boxes in pixels, given each cell's column and row as floats, [..., 2]."""
    centers = (cell_indices + 0.5) * CELL_SIZE + box_deltas[..., :2] * _INPUT_SIZE_MULTIPLE
    half_sizes = tf.exp(box_deltas[..., 2:]) * (_ANCHOR_SIZE / 2)
    return tf.concat([centers - half_sizes, centers + half_sizes], axis=-1)


def make_detector_function(network: keras.Model, config: CandidateConfig) -> Callable[[tf.Tensor, int], Candidates]:
    """Returns a function that runs `network` on an image pyramid.

    The function takes one image, [height, width, 3] RGB from 0 to 255, and the maximum number of candidates. If the
    image's shape is static, so are all other shapes, as LiteRT needs. Otherwise only the cells that respond are
    processed.
    """
    any_size_network = _build_inference_network(network)
    min_cell_logit = config.min_logit - _MAX_BONUS_DOUBLINGS * config.size_bonus

    def detect_level(pixels: tf.Tensor, scale: int, max_cell_count: int, is_static: bool) -> tf.Tensor:
        """Returns a row for each cell that responds: its box in the first level's pixels, then its outputs."""
        prediction = any_size_network(tf.math.log(pixels + 255 * _NOISE_FLOOR), training=False)
        column_count = tf.shape(prediction)[2]
        cells = tf.reshape(prediction, [-1, prediction.shape[-1]])

        logits = cells[:, 0] + _OBJECTNESS_PRIOR_LOGIT
        indices, logits = _select_top_rows(logits, min_cell_logit, max_cell_count, is_static)
        outputs = DetectorOutputs.from_prediction(tf.gather(cells, indices))
        unpadded_indices = tf.cast(tf.stack([indices % column_count, indices // column_count], axis=1) - 1, tf.float32)
        boxes = decode_boxes(outputs.box_deltas, unpadded_indices)
        if scale > 1:
            # A sign that is small on this level was detected more accurately on the previous one.
            is_large = tf.reduce_max(compute_sizes(boxes), axis=1) >= _MIN_DOWNSCALED_SIGN_SIZE
            logits = tf.where(is_large, logits, _PADDING_LOGIT)
        return tf.concat([boxes * scale, logits[:, None], outputs.class_logits], axis=1)

    def detect_candidates(image: tf.Tensor, max_count: int) -> Candidates:
        is_static = image.shape.is_fully_defined()
        level_count = _MAX_PYRAMID_LEVELS
        if is_static:
            level_count = 1 + max(0, math.ceil(math.log2(max(image.shape[:2]) / MAX_SIGN_SIZE)))
        max_cell_count = _CELLS_PER_CANDIDATE * max_count
        pixels = tf.cast(_add_border(image[None], CELL_SIZE), tf.float32)
        level_rows = []
        for level in range(level_count):
            level_rows.append(detect_level(pixels, 2**level, max_cell_count, is_static))
            # Halving bilinearly equals average pooling, which takes twice as long. It also halves the border.
            pixels = _add_border(tf.image.resize(pixels, _get_image_size(pixels) // 2), CELL_SIZE // 2)
        rows = tf.concat(level_rows, axis=0)
        indices, logits = _select_top_rows(rows[:, 4], min_cell_logit, max_cell_count, is_static)
        rows = tf.gather(rows, indices)
        return _apply_box_voting(rows[:, :4], logits, rows[:, 5:], config, max_count, is_static)

    return detect_candidates


def _get_image_size(images: tf.Tensor) -> Any:
    """Returns the height and width of `images`, as constants if they are static."""
    return np.array(images.shape[1:3]) if images.shape.is_fully_defined() else tf.shape(images)[1:3]


def _add_border(images: tf.Tensor, width: int) -> tf.Tensor:
    """Adds a black border, like that of a close-up in training, and extends it to a size that the network takes."""
    end_widths = width + -(_get_image_size(images) + 2 * width) % _INPUT_SIZE_MULTIPLE
    return tf.pad(images, [[0, 0], [width, end_widths[0]], [width, end_widths[1]], [0, 0]])


def _build_inference_network(network: keras.Model) -> keras.Model:
    """Returns the prediction of `network` as a model of any input size, with its constant operations folded.

    Its input is the logarithm of pixels from 0 to 255, after the noise floor is added on that scale.
    """
    norms = {layer.name.removesuffix("_norm"): layer for layer in network.layers if layer.name.endswith("_norm")}
    first_layer = network.get_layer("patches")

    def clone_layer(layer: keras.Layer) -> keras.Layer:
        if layer in norms.values():
            return layers.Identity(name=layer.name)
        if layer.name not in norms:
            return layer
        [kernel] = layer.get_weights()
        gamma, beta, mean, variance = norms[layer.name].get_weights()
        if layer is first_layer:
            mean = mean - (_LOG_OFFSET - math.log(255)) * kernel.sum(axis=(0, 1, 2))
        scale = gamma / np.sqrt(variance + norms[layer.name].epsilon)
        folded = layers.Conv2D.from_config(layer.get_config() | {"use_bias": True})
        folded.build(layer.input.shape)
        folded.set_weights([kernel * scale, beta - mean * scale])
        return folded

    body = keras.Model(first_layer.input, network.output["prediction"])
    return keras.models.clone_model(body, keras.Input((None, None, 3)), clone_layer)


def compute_nms_mask(is_overlapping: tf.Tensor) -> tf.Tensor:
    """Returns which boxes non-maximum suppression keeps, by matrix operations (Cluster-NMS, Zheng et al. 2021).

    Args:
        is_overlapping: [boxes, boxes], for boxes by descending score.
    """
    indices = tf.range(tf.shape(is_overlapping)[0])
    suppressions = tf.cast(is_overlapping & (indices[:, None] < indices), tf.float32)
    is_kept = indices >= 0
    for _ in range(_NMS_ITERATIONS):
        is_kept = tf.reduce_sum(suppressions * tf.cast(is_kept, tf.float32)[:, None], axis=0) < 0.5
    return is_kept


def _select_top_rows(
    logits: tf.Tensor, min_logit: float, max_count: int, is_static: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the indices and values of the highest objectness `logits`, padded to one row or a static count."""
    if is_static:
        count = min(max_count, logits.shape[0])
    else:
        count = tf.clip_by_value(tf.math.count_nonzero(logits >= min_logit, dtype=tf.int32), 1, max_count)
    values, indices = tf.math.top_k(logits, count)
    return indices, tf.where(values >= min_logit, values, _PADDING_LOGIT)


def _apply_box_voting(
    boxes: tf.Tensor,
    objectness_logits: tf.Tensor,
    class_logits: tf.Tensor,
    config: CandidateConfig,
    max_count: int,
    is_static: bool,
) -> Candidates:
    """Keeps one cell per sign by non-maximum suppression, with the weighted mean of the cells that overlap it."""
    iou = compute_iou(tf, boxes, boxes)
    is_kept = compute_nms_mask(iou > _NMS_IOU_THRESHOLD)
    sizes = tf.maximum(tf.reduce_max(compute_sizes(boxes), axis=1), _MIN_BONUS_SIZE)
    doublings = tf.minimum(tf.math.log(sizes / _MIN_BONUS_SIZE) / math.log(2), _MAX_BONUS_DOUBLINGS)
    logits = tf.where(is_kept, objectness_logits + config.size_bonus * doublings, _PADDING_LOGIT)
    kept, kept_logits = _select_top_rows(logits, config.min_logit, max_count, is_static)
    # With `<`, a box of area 0, whose IoU with itself is NaN, keeps its own vote.
    votes = tf.where(tf.gather(iou, kept) < _VOTING_IOU_THRESHOLD, 0.0, tf.sigmoid(objectness_logits) ** 2 + 1e-12)
    votes /= tf.reduce_sum(votes, axis=1, keepdims=True)
    class_log_probabilities = tf.nn.log_softmax(votes @ class_logits)
    detections = Detections(votes @ boxes, tf.argmax(class_log_probabilities, axis=1), tf.sigmoid(kept_logits))
    return Candidates(detections, kept_logits, class_log_probabilities)
