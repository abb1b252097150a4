"""Geometric augmentation of tiles, and the assignment of their boxes to the detector's cells.

Tile labels are tensors of [batch, boxes]: the centers `x` and `y` from -1 to 1, `width` and `height` in fractions of
the tile, and `class_id`.
"""

import tensorflow as tf

from model.detector import CELL_SIZE, MAX_SIGN_SIZE, MIN_SIGN_SIZE, encode_box_deltas
from model.sampling import make_grid, sample_bilinear
from model.saved_model import Tensors
from pipeline.augment import AffineTransform, Batch, RandomSampler
from pipeline.recipe import GeometricConfig
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL
from pipeline.tasks.scenes.tiles import PADDING_LABEL, UNCLASSIFIED_LABEL

# Signs between these sizes are positives. Others are ignored, except that from `_MIN_NEGATIVE_SIZE` they are negatives.
_MIN_POSITIVE_SIZE = 0.8 * MIN_SIGN_SIZE
_MAX_POSITIVE_SIZE = 1.2 * MAX_SIGN_SIZE
_MIN_NEGATIVE_SIZE = 1.6 * MAX_SIGN_SIZE

# Distances from a box's center, in fractions of its width and height.
_POSITIVE_RADIUS = 0.2
_SIGN_IGNORE_RADIUS = 0.4
_REGION_IGNORE_RADIUS = 0.5
_MIN_EDGE_DISTANCE = 0.25
# Over half a cell, so that every sign has a positive cell.
_MIN_POSITIVE_RADIUS_PIXELS = 0.6 * CELL_SIZE


def warp_tiles(batch: Batch, sampler: RandomSampler, config: GeometricConfig) -> Batch:
    """Applies a random affine transform and flip to each tile, and returns the images with their cell targets."""
    tile_shape = batch.images.shape[1:3]
    aspect_ratio = tile_shape[1] / tile_shape[0]
    transform = AffineTransform.sample(sampler, config)
    flip_sign = tf.where(sampler.bernoulli(0.5 * config.flip), -1.0, 1.0)
    source_x, source_y = transform.to_source_coordinates(*make_grid(tile_shape), aspect_ratio)
    images = sample_bilinear(batch.images, source_x * flip_sign, source_y)

    # The transform's parameters are [batch, 1, 1], so the labels get a middle axis.
    labels = {name: values[:, None] for name, values in batch.labels.items()}
    x = labels["x"] * flip_sign * aspect_ratio
    y = labels["y"]
    sine = tf.sin(transform.rotation)
    cosine = tf.cos(transform.rotation)
    determinant = 1 + sine * transform.shear
    # A box follows its inscribed ellipse. Following its corners would make the box of a rotated sign too large.
    width = labels["width"] * aspect_ratio
    height = labels["height"]
    warped_width = tf.sqrt((width * cosine) ** 2 + (height * (sine + transform.shear)) ** 2) / aspect_ratio
    warped_height = tf.sqrt((height * cosine) ** 2 + (width * sine) ** 2)
    warped_boxes = {
        "x": transform.x + transform.width * (x * cosine - y * (sine + transform.shear)) / determinant / aspect_ratio,
        "y": transform.y + transform.height * (y * cosine + x * sine) / determinant,
        "width": transform.width * warped_width / determinant,
        "height": transform.height * warped_height / determinant,
    }
    warped_labels = batch.labels | {name: values[:, 0] for name, values in warped_boxes.items()}
    targets = assign_cell_targets(warped_labels, tile_shape)
    # A flipped sign is still a sign, but possibly of another class.
    targets["class_id"] = tf.where(flip_sign < 0, float(UNCLASSIFIED_LABEL), targets["class_id"])
    return Batch(images, targets)


def assign_cell_targets(labels: Tensors, tile_shape: tuple[int, int]) -> Tensors:
    """Assigns the boxes in `labels` to the cells of tiles whose height and width are `tile_shape`.

    Returns:
        Tensors of [batch, rows, columns, ...]:
        `positive_weight`, which sums to 1 over the cells that must detect one sign, and is 0 elsewhere;
        `negative_mask`, which is 1 at the cells that must detect nothing;
        `box_deltas` and `class_id` of the sign that a positive cell must detect.
    """
    height, width = tile_shape
    tile_size = tf.constant([width, height], tf.float32)
    # The axes are batch, row, column, box, and x or y.
    centers = (tf.stack([labels["x"], labels["y"]], axis=-1)[:, None, None] + 1) * (tile_size / 2)
    sizes = tf.stack([labels["width"], labels["height"]], axis=-1)[:, None, None] * tile_size
    class_ids = labels["class_id"][:, None, None]
    longer_sides = tf.reduce_max(sizes, axis=-1)
    columns = tf.range(width // CELL_SIZE, dtype=tf.float32)
    rows = tf.range(height // CELL_SIZE, dtype=tf.float32)
    cell_indices = tf.stack(tf.meshgrid(columns, rows), axis=-1)
    offsets = centers - (cell_indices[None, :, :, None] + 0.5) * CELL_SIZE

    def is_within(radius: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.abs(offsets) <= radius, axis=-1)

    is_in_tile = tf.reduce_all(tf.abs(centers - tile_size / 2) < tile_size / 2 - _MIN_EDGE_DISTANCE * sizes, axis=-1)
    has_positive_size = (longer_sides >= _MIN_POSITIVE_SIZE) & (longer_sides <= _MAX_POSITIVE_SIZE)
    is_sign = (class_ids >= 0) | (class_ids == UNCLASSIFIED_LABEL)
    is_target = is_sign & is_in_tile & has_positive_size
    is_positive = is_target & is_within(tf.maximum(_POSITIVE_RADIUS * sizes, _MIN_POSITIVE_RADIUS_PIXELS))

    is_region = class_ids == IGNORE_LABEL
    suppresses_negatives = (class_ids != PADDING_LABEL) & ((longer_sides < _MIN_NEGATIVE_SIZE) | is_region)
    ignore_radius = tf.where(is_region[..., None], _REGION_IGNORE_RADIUS, _SIGN_IGNORE_RADIUS) * sizes
    is_not_negative = suppresses_negatives & is_within(tf.maximum(ignore_radius, CELL_SIZE))

    nearest_box = tf.argmin(tf.where(is_positive, tf.reduce_sum(tf.square(offsets), axis=-1), 1e9), axis=-1)
    assignment = tf.one_hot(nearest_box, class_ids.shape[-1]) * tf.cast(is_positive, tf.float32)
    # Each sign has the same total weight, however many cells are assigned to it.
    weights = assignment / tf.maximum(tf.reduce_sum(assignment, [1, 2], keepdims=True), 1)
    box_deltas = encode_box_deltas(offsets, tf.broadcast_to(sizes, tf.shape(offsets)))
    return {
        "positive_weight": tf.reduce_sum(weights, axis=-1),
        "negative_mask": tf.cast(~tf.reduce_any(is_not_negative, axis=-1), tf.float32),
        "box_deltas": tf.reduce_sum(assignment[..., None] * box_deltas, axis=-2),
        "class_id": tf.reduce_sum(assignment * class_ids, axis=-1),
    }
