"""Crops scenes into the small tiles on which the detector is trained.

A full scene is mostly road and sky. Tiles show each sign at many scales, and the salient parts of the background.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from model.detector import MAX_SIGN_SIZE, MIN_SIGN_SIZE
from pipeline.tasks.scenes.data.annotations import IGNORE_LABEL, Scene
from pipeline.tasks.scenes.pasting import add_ignored_blue_regions, paste_signs
from roadcraft.boxes import Detections, compute_areas, compute_centers, compute_sizes

# The class id of the rows that pad a tile's labels to `_MAX_BOXES`.
PADDING_LABEL = -2
# The class id of a sign that is to be detected, but from which no class is learned.
UNCLASSIFIED_LABEL = -3

_MAX_BOXES = 6
_PADDING_BOX = np.array([0, 0, 1, 1], np.float32)
# A sign of which a tile shows less than this is ignored.
_MIN_VISIBLE_FRACTION = 0.7
_MAX_UPSCALE = 1.7
_CLOSE_UP_PROBABILITY = 0.08
_OVERSIZED_PROBABILITY = 0.08
_MIN_BACKGROUND_TILE_LIMIT = 8
_JPEG_QUALITY = 95
_SALIENCY_STRIDE = 4
# The rows are red minus green, blue minus green, and a little brightness.
_OPPONENT_COLOR_MATRIX = np.array([[1, -1, 0], [0, -0.7, 0.7], [0.08, 0.08, 0.08]], np.float32)


class SceneTile(NamedTuple):
    """One training example of the detector.

    Attributes:
        jpeg: The encoded image.
        labels: `_MAX_BOXES` rows, in fractions of the tile's size. A class id may be `IGNORE_LABEL`,
            `PADDING_LABEL` or `UNCLASSIFIED_LABEL`.
        sign_class_id: The class of the sign around which the tile was cropped, or None for a background tile.
    """

    jpeg: bytes
    labels: Detections
    sign_class_id: int | None


def crop_tiles(
    scene: Scene,
    tile_shape: tuple[int, int],
    tiles_per_sign: int,
    background_tile_count: int,
    synthetic_fraction: float = 0,
    upscale: float = 1,
) -> list[SceneTile]:
    """Crops the background tiles and then the sign tiles of one scene. The scene's digest seeds all random choices.

    Args:
        scene: The scene to crop.
        tile_shape: The height and width of a tile.
        tiles_per_sign: The number of tiles around each sign.
        background_tile_count: The maximum number of tiles at salient points.
        synthetic_fraction: The probability of pasting synthetic signs into a background tile.
        upscale: The factor by which the export enlarges an image.
    """
    image = scene.load_image().decode()
    scene = scene.rescale_labels(image.size)
    if synthetic_fraction:
        scene = replace(scene, labels=add_ignored_blue_regions(image, scene.labels))
    rng = np.random.default_rng(scene.digest)
    tile_size = np.array(tile_shape[::-1])
    image_box = np.array([0, 0, *image.size])

    def crop_tile(center: NDArray[Any], scale: float, visible_box: NDArray[Any], class_id: int | None) -> SceneTile:
        half_size = tile_size / scale / 2
        window = np.round([*(center - half_size), *(center + half_size)]).astype(int)
        visible_box = _clip_boxes(visible_box, window).round()
        pixels = _render_window(image, window, visible_box, tile_shape)
        labels = _crop_labels(scene.labels, window, visible_box)
        if class_id is None and rng.random() < synthetic_fraction:
            pixel_labels = labels.rescale_boxes((1, 1), tile_shape[::-1])
            pixels, boxes = paste_signs(pixels, pixel_labels.boxes, rng)
            all_boxes = np.vstack([labels.boxes, boxes / np.tile(tile_size, 2)])
            all_class_ids = np.append(labels.class_ids, [UNCLASSIFIED_LABEL] * len(boxes))
            labels = Detections(all_boxes, all_class_ids, np.ones(len(all_boxes)))
        return SceneTile(simplejpeg.encode_jpeg(pixels, _JPEG_QUALITY), _pad_labels(labels), class_id)

    # A small image has no more content than the few tiles that cover it.
    background_limit = _MIN_BACKGROUND_TILE_LIMIT + math.prod(image.size) // math.prod(tile_shape)
    background_windows = _sample_background_windows(image, tile_size, min(background_tile_count, background_limit), rng)
    tiles = [crop_tile(center, scale * upscale, image_box, None) for center, scale in background_windows]
    for box, class_id in zip(scene.signs.boxes, scene.signs.class_ids, strict=True):
        sign_windows = _sample_sign_windows(box, image_box, tile_size, tiles_per_sign, upscale, rng)
        for center, scale, visible_box in sign_windows:
            tiles.append(crop_tile(center, scale, visible_box, class_id))
    return tiles


def _sample_sign_windows(
    box: NDArray[Any],
    image_box: NDArray[Any],
    tile_size: NDArray[Any],
    count: int,
    upscale: float,
    rng: np.random.Generator,
) -> Iterator[tuple[NDArray[Any], float, NDArray[Any]]]:
    """Yields the center, scale and visible region of `count` tiles, in which the sign's size is log-uniform."""
    sign_size = compute_sizes(box).max()
    max_target_size = np.clip(sign_size * upscale * _MAX_UPSCALE, MIN_SIGN_SIZE, MAX_SIGN_SIZE)
    for quantile in (np.arange(count) + rng.random(count)) / count:
        target_size = MIN_SIGN_SIZE * (max_target_size / MIN_SIGN_SIZE) ** quantile
        if sign_size > MAX_SIGN_SIZE and rng.random() < _OVERSIZED_PROBABILITY:
            # Teaches that a part of a large sign, such as the ring of a 0, is not a small sign.
            target_size = rng.uniform(1.5, 3) * MAX_SIGN_SIZE
        scale = target_size / sign_size
        center = compute_centers(box) + rng.uniform(-0.45, 0.45, 2) * np.abs(tile_size - target_size) / scale
        close_up_box = _clip_boxes(box + rng.uniform(0, 0.4, 4) * sign_size * [-1, -1, 1, 1], image_box)
        is_close_up = rng.random() < _CLOSE_UP_PROBABILITY
        yield center, scale, close_up_box if is_close_up else image_box


def _sample_background_windows(
    image: Image.Image, tile_size: NDArray[Any], count: int, rng: np.random.Generator
) -> Iterator[tuple[NDArray[Any], float]]:
    """Yields the center and scale of `count` tiles, near points that are sampled in proportion to their saliency."""
    saliency = _compute_saliency(image)
    cumulative_weights = np.cumsum(saliency.ravel().astype(np.float64) + 0.1 * saliency.mean() + 1e-9)
    flat_indices = np.searchsorted(cumulative_weights, rng.random(count) * cumulative_weights[-1])
    rows, columns = np.unravel_index(flat_indices, saliency.shape)
    # Large scales are favored, because most cells of the export's image pyramid are on its first level.
    min_scale = min(0.5, float((tile_size / image.size).min()))
    scales = 1.2 * np.exp(math.log(min_scale) * rng.random(count) ** 3)
    for column, row, scale in zip(columns, rows, scales, strict=True):
        jitter = rng.uniform(-0.35, 0.35, 2) * tile_size / scale
        yield np.array([column, row]) * _SALIENCY_STRIDE + jitter, scale


def _compute_saliency(image: Image.Image) -> NDArray[Any]:
    """Returns the center-surround contrast, mainly of color, for every `_SALIENCY_STRIDE` pixels."""
    log_pixels = np.log(np.asarray(image.reduce(_SALIENCY_STRIDE), np.float32) + 8)
    opponent_colors = np.abs(cv2.transform(log_pixels, _OPPONENT_COLOR_MATRIX))
    contrast = np.square(opponent_colors - cv2.blur(opponent_colors, (9, 9))).sum(axis=2)
    return cv2.blur(contrast, (5, 5))


def _clip_boxes(boxes: NDArray[Any], window: NDArray[Any]) -> NDArray[Any]:
    return np.clip(boxes, np.tile(window[:2], 2), np.tile(window[2:], 2))


def _normalize_boxes(boxes: NDArray[Any], window: NDArray[Any]) -> NDArray[Any]:
    """Converts `boxes` from image pixels to fractions of `window`."""
    return (boxes - np.tile(window[:2], 2)) / np.tile(compute_sizes(window), 2)


def _render_window(
    image: Image.Image, window: NDArray[Any], visible_box: NDArray[Any], tile_shape: tuple[int, int]
) -> NDArray[np.uint8]:
    """Resizes `window` to an image of `tile_shape` that is black outside `visible_box`, like the export's padding."""
    target_box = _normalize_boxes(visible_box, window) * np.tile(tile_shape[::-1], 2)
    left, top, right, bottom = np.round(target_box).astype(int)
    pixels = np.zeros((*tile_shape, 3), np.uint8)
    if right > left and bottom > top:
        size = (right - left, bottom - top)
        region = image.resize(size, Image.Resampling.BICUBIC, tuple(visible_box), reducing_gap=2)
        pixels[top:bottom, left:right] = np.asarray(region)
    return pixels


def _crop_labels(labels: Detections, window: NDArray[Any], visible_box: NDArray[Any]) -> Detections:
    """Returns the labels that are visible in the tile at `window`, by descending visible fraction."""
    visible_fractions = compute_areas(_clip_boxes(labels.boxes, visible_box)) / compute_areas(labels.boxes)
    order = np.argsort(-visible_fractions)[: np.count_nonzero(visible_fractions)]
    class_ids = np.where(visible_fractions < _MIN_VISIBLE_FRACTION, IGNORE_LABEL, labels.class_ids)
    return Detections(_normalize_boxes(labels.boxes, window), class_ids, labels.confidences).select_rows(order)


def _pad_labels(labels: Detections) -> Detections:
    """Returns `labels` in exactly `_MAX_BOXES` rows."""
    boxes = np.tile(_PADDING_BOX, (_MAX_BOXES, 1))
    boxes[: labels.box_count] = labels.boxes[:_MAX_BOXES]
    class_ids = np.full(_MAX_BOXES, PADDING_LABEL)
    class_ids[: labels.box_count] = labels.class_ids[:_MAX_BOXES]
    if labels.box_count > _MAX_BOXES:
        # The last row becomes an ignored region that encloses all boxes without a row of their own.
        excess_boxes = labels.boxes[_MAX_BOXES - 1 :]
        boxes[-1] = np.concatenate([excess_boxes[:, :2].min(axis=0), excess_boxes[:, 2:].max(axis=0)])
        class_ids[-1] = IGNORE_LABEL
    return Detections(boxes, class_ids, np.ones(_MAX_BOXES))
